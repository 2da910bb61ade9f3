//! What survives one fault, and what happens when the server cannot go on.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Duration;

use netweir_lab::skip;
use serde_json::json;

use crate::scene::{Scene, assert_one_message, eventually, in_both_families};
use crate::server::{LogOnFailure, parse};

const STATE_VERSION_OFFSET: u64 = 8;

#[test]
fn a_connection_that_is_still_opening_survives() {
    in_both_families(|scene| {
        let (mut guest, mut server, mut havoc) = (scene.guest(), scene.far_peer(), scene.havoc());
        server.does("listen $REMOTE 7000");
        scene.far_firewall("tcp dport 7000 drop");
        guest.begins("connect $REMOTE 7000");
        eventually("the flow is connecting", || scene.json("flows")["flows"][0]["state"] == "connecting");
        havoc.kills("worker");
        scene.far_firewall("accept");
        guest.ends_with("ok");
        server.answers("accept", "$HOST");
        guest.talks_with(&mut server);
        server.answers("waiting", "nobody");
    });
}

#[test]
fn a_connection_half_closed_by_either_end_survives() {
    for guest_first in [true, false] {
        let scene = Scene::new();
        let ((guest, server), mut havoc) = (scene.connection(), scene.havoc());
        let (mut first, mut second) = if guest_first { (guest, server) } else { (server, guest) };
        first.pours_into(&mut second, 100_000);
        havoc.kills("worker");
        assert_eq!(scene.json("flows")["flows"][0]["state"], "half-closed");
        second.pours_into(&mut first, 1_000_000);
        eventually("the flow is forgotten", || scene.json("flows")["flows"] == json!([]));
    }
}

#[test]
fn a_reset_or_an_end_that_the_dead_worker_never_saw_is_passed_on() {
    for (step, outcome) in [("reset", "ECONNRESET"), ("close", "EOF")] {
        for guest_first in [true, false] {
            let scene = Scene::new();
            let ((guest, server), mut havoc) = (scene.connection(), scene.havoc());
            let (mut first, mut second) = if guest_first { (guest, server) } else { (server, guest) };
            first.talks_with(&mut second);
            havoc.does("stop worker");
            first.does(step);
            havoc.does("kill_stopped");
            second.answers("recv", outcome);
        }
    }
}

#[test]
fn a_udp_mapping_keeps_its_port() {
    in_both_families(|scene| {
        let (mut guest, mut server, mut havoc) = (scene.guest(), scene.far_peer(), scene.havoc());
        server.does("udp $REMOTE 7000");
        guest.does("udp $ANY 0");
        guest.does("sendto $REMOTE 7000 before");
        server.answers("recvfrom", "before from $HOST");
        let port = server.ask("sender_port");
        for role in ["worker", "keeper"] {
            havoc.kills(role);
            server.does("reply still");
            guest.answers("recvfrom", "still from $REMOTE");
            guest.does("sendto $REMOTE 7000 after");
            server.answers("recvfrom", "after from $HOST");
            server.answers("sender_port", &port);
        }
    });
}

#[test]
fn published_ports_survive_the_death_of_each_process() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("-p 8080:7000 -p 8081:7001/udp");
    let (mut client, mut havoc) = (scene.far_peer(), scene.havoc());
    guest.does("listen $ANY 7000");
    for role in ["worker", "controller", "porter", "spare", "keeper"] {
        havoc.kills(role);
        client.does("connect $HOST 8080");
        guest.answers("accept", "$FAR");
        client.talks_with(&mut guest);
    }
    guest.does("udp $ANY 7001");
    havoc.kills("worker");
    client.does("udp $FAR 0");
    client.does("sendto $HOST 8081 hello");
    guest.answers("recvfrom", "hello from $FAR");
}

#[test]
fn counters_and_the_reports_totals_survive() {
    let scene = Scene::new();
    let (mut guest, mut havoc) = (scene.guest_with("--report report.json"), scene.havoc());
    let mut server = scene.server_for(&mut guest);
    guest.pours_into(&mut server, 1_000_000);
    eventually("the bytes are counted", || scene.stats()["bytes"] == 1_000_000);
    havoc.kills("worker");
    server.pours_into(&mut guest, 3_000_000);
    eventually("the bytes are added", || scene.stats()["bytes"] == 4_000_000);
    havoc.kills("keeper");
    assert_eq!(scene.stats()["connections"], 1);
    assert!(scene.status()["vifs"][0]["down"]["bytes"].as_u64().unwrap() >= 3_000_000);
    assert_eq!(guest.exits().stderr, "");
    let report = parse(&scene.host("cat report.json").run());
    assert_eq!(report["hosts"][0]["up_bytes"], 1_000_000, "{report:#}");
    assert_eq!(report["hosts"][0]["down_bytes"], 3_000_000, "{report:#}");
}

#[test]
fn a_bind_that_waits_for_a_process_that_dies_is_answered() {
    let scene = Scene::new();
    let (mut guest, mut client, mut havoc) = (scene.guest(), scene.host_peer(), scene.havoc());
    let _log = LogOnFailure(&scene);
    for (port, role) in (7000..).zip(["controller", "worker", "porter"]) {
        havoc.does(&format!("stop {role}"));
        guest.begins(&format!("listen $LOOPBACK {port}"));
        havoc.does("pause");
        havoc.does("kill_stopped");
        guest.ends_with("ok");
        client.does(&format!("connect $LOOPBACK {port}"));
        guest.answers("accept", "$LOOPBACK");
        client.talks_with(&mut guest);
    }
}

#[test]
fn listening_works_while_the_controller_keeps_being_killed() {
    let scene = Scene::new();
    let script = "import os, socket
print('ready', flush=True)
port = 0
while not os.path.exists('enough'):
    port += 1
    socket.create_server(('127.0.0.1', 10000 + port % 20000)).close()
print(port > 1)";
    std::fs::write(scene.lab.path("binder.py"), script).unwrap();
    let (mut guest, mut havoc) = (scene.host("exec weir run -- python3 binder.py").peer(), scene.havoc());
    let _log = LogOnFailure(&scene);
    for _ in 0..40 {
        havoc.answers("kill controller", "controller");
    }
    scene.host("touch enough").run();
    guest.ends_with("True");
    assert_eq!(guest.exits().stderr, "");
}

#[test]
fn a_stopped_worker_is_replaced() {
    let scene = Scene::new();
    let ((mut guest, mut server), mut havoc) = (scene.connection(), scene.havoc());
    havoc.does("stop worker");
    guest.talks_with(&mut server);
    assert_eq!(scene.status()["restarts"], 1);
    scene.assert_logged("the worker hung");
}

#[test]
fn a_server_that_stood_still_as_a_whole_is_not_hung() {
    let scene = Scene::new();
    let ((mut guest, mut server), mut havoc) = (scene.connection(), scene.havoc());
    guest.talks_with(&mut server);
    let before = scene.status();
    havoc.does("stop");
    guest.does("send meanwhile");
    sleep(Duration::from_secs(3));
    havoc.does("resume");
    server.answers("recv", "meanwhile");
    // Past the keeper's next tick.
    sleep(Duration::from_millis(700));
    let after = scene.status();
    for field in ["restarts", "keeper_pid", "spare_pid", "worker_pid", "controller_pid", "porter_pid"] {
        assert_eq!(after[field], before[field], "{field}");
    }
}

#[test]
fn the_death_of_every_process_is_reported_and_blocks_nothing() {
    let scene = Scene::new();
    let flags = "--name web -p 8080:7000";
    let (mut guest, mut havoc) = (scene.guest_with(flags), scene.havoc());
    guest.does("listen $ANY 7000");
    let mut client = scene.far_peer();
    client.does("connect $HOST 8080");
    guest.answers("accept", "$FAR");
    client.talks_with(&mut guest);
    havoc.does("stop");
    havoc.does("kill_stopped");
    guest.answers("recv", "ECONNRESET");
    client.answers("recv", "ECONNRESET");

    let mut successor = scene.guest_with(flags);
    successor.does("listen $ANY 7000");
    client.does("connect $HOST 8080");
    successor.answers("accept", "$FAR");
    client.talks_with(&mut successor);
    let listing = scene.host("weir ls --json").outcome();
    assert_eq!(listing.stderr, "");
    let servers = parse(&listing.stdout)["servers"].take();
    assert_eq!(servers.as_array().unwrap().len(), 1, "{servers:#}");
    assert_eq!(servers[0]["name"], "web");
    assert_one_message(&guest.exits(), "the server died");
}

#[test]
fn a_flow_that_keeps_crashing_the_worker_is_reset_and_others_live() {
    if !cfg!(debug_assertions) || std::env::var_os("WEIR_BIN").is_some() {
        return skip("a debug build");
    }
    let scene = Scene::new();
    let mut guest = scene.host("WEIR_TEST_FATAL_PORT=7666 exec weir run -- peer.py").peer();
    let (mut server, mut fatal) = (scene.far_peer(), scene.far_peer());
    let _log = LogOnFailure(&scene);
    server.does("listen $REMOTE 7000");
    guest.does("connect_crowd $REMOTE 7000 3");
    server.does("accept_crowd 3");
    fatal.does("listen $REMOTE 7666");

    guest.does("connect $REMOTE 7666");
    fatal.answers("accept", "$HOST");
    guest.does("send fine");
    fatal.answers("recv", "fine");
    fatal.does("send poison");
    guest.answers("recv", "ECONNRESET");
    fatal.answers("recv", "ECONNRESET");

    server.begins("echo_crowd");
    guest.answers("call_crowd", "3");
    assert_eq!(scene.status()["restarts"], 3);
    scene.assert_logged(":7666: it crashed the worker");
    assert_one_message(&guest.exits(), ":7666: it crashed the worker");
}

#[test]
fn a_binary_that_cannot_read_the_state_is_refused_and_the_old_one_serves() {
    let scene = Scene::new();
    let ((mut guest, mut server), mut havoc) = (scene.connection(), scene.havoc());
    let worker = havoc.ask("pid worker");
    let state = scene.lab.path(format!("/proc/{}/fd/3", havoc.ask("pid keeper")));
    File::options().write(true).open(state).unwrap().write_all_at(&99u32.to_ne_bytes(), STATE_VERSION_OFFSET).unwrap();
    let upgrade = scene.host("weir upgrade").outcome();
    assert_eq!(upgrade.status.code(), Some(1), "{upgrade:#?}");
    assert_one_message(&upgrade, "has version 99, and this binary reads version ");
    havoc.answers("pid worker", &worker);
    guest.talks_with(&mut server);
    havoc.kills("worker");
    guest.talks_with(&mut server);
    assert_eq!(scene.status()["upgrades"], 0);
}

#[test]
fn an_upgrade_to_what_is_not_weir_is_refused() {
    let scene = Scene::new();
    let ((mut guest, mut server), mut havoc) = (scene.connection(), scene.havoc());
    let worker = havoc.ask("pid worker");
    for binary in ["/bin/true", "/missing", "/etc/hosts"] {
        let request = json!({"version": 1, "request": "upgrade", "binary": binary});
        let answer = parse(&havoc.ask(&format!("request {request}\\n")));
        assert!(answer["error"].as_str().is_some_and(|error| error.contains(binary)), "{answer}");
        havoc.answers("pid worker", &worker);
        guest.talks_with(&mut server);
    }
}
