//! `-p`.

use std::time::Duration;
use std::{env, fs};

use crate::scene::{Scene, assert_refused, in_both_families};

#[test]
fn the_guest_sees_the_clients_real_address() {
    in_both_families(|scene| {
        let (mut guest, mut client) = (scene.guest_with("-p 8080:7000"), scene.far_peer());
        guest.does("listen $ANY 7000");
        client.does("connect $HOST 8080");
        guest.answers("accept", "$FAR");
        client.pours_into(&mut guest, 1_000_000);
        guest.pours_into(&mut client, 1_000_000);
    });
}

#[test]
fn a_published_port_is_reachable_on_the_hosts_loopback() {
    in_both_families(|scene| {
        let (mut guest, mut client) = (scene.guest_with("-p 8080:7000"), scene.host_peer());
        guest.does("listen $ANY 7000");
        client.does("connect $LOOPBACK 8080");
        guest.answers("accept", "$LOOPBACK");
        client.talks_with(&mut guest);
    });
}

#[test]
fn a_range_maps_port_by_port() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("-p 8080-8082:7000-7002");
    let mut client = scene.far_peer();
    for offset in 0..3 {
        guest.does(&format!("listen $ANY {}", 7000 + offset));
        client.does(&format!("connect $HOST {}", 8080 + offset));
        guest.answers("accept", "$FAR");
        client.talks_with(&mut guest);
    }
    client.answers("connect $HOST 8083", "ECONNREFUSED");
}

#[test]
fn a_port_published_on_one_address_is_closed_on_the_others() {
    in_both_families(|scene| {
        scene.root("ip address add $SPARE/$PREFIX dev eth0").run();
        let flags = format!("-p '{}:7000'", scene.endpoint("$SPARE", 8080));
        let (mut guest, mut client) = (scene.guest_with(&flags), scene.far_peer());
        guest.does("listen $ANY 7000");
        client.answers("connect $HOST 8080", "ECONNREFUSED");
        client.does("connect $SPARE 8080");
        guest.answers("accept", "$FAR");
    });
}

#[test]
fn a_udp_reply_comes_from_the_address_that_was_asked() {
    // A careful server picks its reply's source; a plain one leaves that to us.
    for options in ["pktinfo=1", ""] {
        in_both_families(|scene| {
            scene.root("ip address add $SPARE/$PREFIX dev eth0").run();
            let mut guest = scene.guest_with("-p 8080:7000/udp");
            let mut client = scene.far_peer();
            guest.does(&format!("udp $ANY 7000 {options}"));
            for asked in ["$HOST", "$SPARE"] {
                client.does("udp $FAR 0");
                client.does(&format!("sendto {asked} 8080 question"));
                guest.answers("recvfrom", "question from $FAR");
                guest.does("reply answer");
                client.answers("recvfrom", &format!("answer from {asked}"));
                client.answers("sender_port", "8080");
            }
        });
    }
}

#[test]
fn a_busy_port_is_refused_before_the_command_starts() {
    let scene = Scene::new();
    let mut service = scene.host_peer();
    service.does("listen $ANY 8080");
    service.does("udp $ANY 8081");
    for (flag, port) in [("8080", "8080"), ("8079-8081", "8080"), ("8081/udp", "8081")] {
        let run = scene.host(&format!("weir run -p {flag} -- echo started"));
        assert_refused(&run.outcome(), port);
    }
}

#[test]
fn a_privileged_port_is_refused_before_the_command_starts() {
    let scene = Scene::new();
    let run = scene.host("weir run -p 80 -- echo started").outcome();
    assert_refused(&run, "privilege");
}

#[test]
fn a_restarted_guest_gets_its_port_back_at_once() {
    let scene = Scene::new();
    let mut client = scene.far_peer();
    for _ in 0..5 {
        let mut guest = scene.guest_with("-p 8080:7000 -p 8080:7000/udp");
        guest.does("listen $ANY 7000 reuseaddr=1");
        client.does("connect $HOST 8080");
        guest.answers("accept", "$FAR");
        client.talks_with(&mut guest);
        // The client keeps its end open, so the old connection lingers.
        guest.exits();
    }
}

/// The sum of the peak resident sizes of the only server's processes, in kB.
fn peak_memory(scene: &Scene) -> u64 {
    let listing: serde_json::Value = scene.host("weir ls --json").run().parse().unwrap();
    let peak = |role| {
        let pid = listing["servers"][0][role].as_u64().expect("a pid");
        let status = fs::read_to_string(scene.lab.path(format!("/proc/{pid}/status"))).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:"));
        let size = line.and_then(|line| line.split_whitespace().nth(1));
        size.unwrap().parse::<u64>().unwrap()
    };
    peak("keeper_pid") + peak("controller_pid") + peak("worker_pid")
}

#[test]
fn memory_stays_flat_while_a_slow_reader_takes_a_huge_stream() {
    let gigabytes: u32 = env::var("WEIR_TEST_GIGABYTES").map_or(1, |size| size.parse().unwrap());
    let bytes = u64::from(gigabytes) * 1_000_000_000;
    let scene = Scene::new();
    let (mut guest, mut client) = (scene.guest_with("-p 8080:7000"), scene.far_peer());
    guest.does("listen $ANY 7000");
    client.does("connect $HOST 8080");
    guest.answers("accept", "$FAR");
    client.pours_into(&mut guest, 10_000_000);
    let before = peak_memory(&scene);

    client.does("connect $HOST 8080");
    guest.answers("accept", "$FAR");
    client.begins(&format!("pour_and_close {bytes}"));
    guest.patience = Duration::from_secs(120) * gigabytes;
    guest.answers("drain 50e6 0.1", &format!("{bytes} bytes, EOF"));
    let after = peak_memory(&scene);
    assert!(after <= before + 4096, "grew from {before} to {after} kB");
}

#[test]
fn a_published_port_is_reserved_before_the_guest_listens() {
    let scene = Scene::new();
    let _first = scene.guest_with("-p 8080:7000");
    assert_refused(&scene.host("weir run -p 8080:7001 -- true").outcome(), "already in use");
    assert_refused(&scene.host("weir run -p 8081 -p 8081:81 -- true").outcome(), "already in use");
}

#[test]
fn a_published_udp_port_is_free_at_once_though_datagrams_were_queued() {
    let send = "s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('', 7005)); [s.sendto(bytes(1000), ('$FAR', 9)) for _ in range(20)]";
    let first = format!("weir run --rate 8kbit -p 7005/udp -- python3 -c \"import socket; {send}\"");
    Scene::new().host(&format!("{first}; weir run -p 7005/udp -- echo free")).prints("free");
}

#[test]
fn clients_that_the_guest_does_not_accept_leave_it_its_own_connections() {
    let scene = Scene::new();
    let listen = "import os, socket; s = socket.create_server(('', 7001), backlog=1); s.set_inheritable(True); os.execvp('peer.py', ['peer.py'])";
    let mut guest = scene.host(&format!("ulimit -n 1024; exec weir run -- python3 -c \"{listen}\"")).peer();
    scene.far("for _ in {1..700}; do : <>/dev/tcp/$HOST/7001; done").run();
    let mut server = scene.server_for(&mut guest);
    guest.talks_with(&mut server);
    let connecting: u32 = scene.host("weir flows | grep -c connecting").run().parse().unwrap();
    assert!((1..=64).contains(&connecting), "{connecting}");
    assert_eq!(guest.exits().stderr, "");
}
