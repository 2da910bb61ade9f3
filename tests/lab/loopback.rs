//! `--loopback`: a client and a server in the same guest, as in a test suite.

use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, assert_one_message, assert_refused, in_both_families};

/// A guest that has echo servers of its own, on ports 7000 and 7001.
fn suite(scene: &Scene, flags: &str) -> Peer {
    let mut guest = scene.guest_with(flags);
    guest.does("echo_service $LOOPBACK 7000");
    guest.does("echo_service $LOOPBACK 7001");
    guest
}

fn open(guest: &mut Peer, protocol: &str, port: u16) {
    println!("--- {protocol} {port}");
    if protocol == "tcp" {
        return guest.does(&format!("connect $LOOPBACK {port}"));
    }
    guest.does("udp $LOOPBACK 0");
    guest.does(&format!("aim $LOOPBACK {port}"));
}

#[track_caller]
fn shortest_round_trip(guest: &mut Peer, count: u32) -> f64 {
    let answer = guest.ask(&format!("round_trips {count}"));
    let times: Vec<f64> = serde_json::from_str(&answer).unwrap_or_else(|_| panic!("no round trip: {answer}"));
    times.into_iter().fold(f64::INFINITY, f64::min)
}

#[test]
fn a_suite_on_localhost_is_delayed() {
    for ports in ["all", "80,6990-7000"] {
        in_both_families(|scene| {
            let mut guest = suite(scene, &format!("--loopback {ports} --delay 25ms"));
            for protocol in ["tcp", "udp"] {
                open(&mut guest, protocol, 7000);
                assert!(shortest_round_trip(&mut guest, 3) >= 50.0);
            }
            assert_eq!(guest.exits().stderr, "");
        });
    }
}

#[test]
fn other_ports_do_not_pass_the_vif() {
    in_both_families(|scene| {
        let mut guest = suite(scene, "--loopback 7000 --block=refuse");
        guest.answers("connect $LOOPBACK 7000", "ECONNREFUSED");
        for protocol in ["tcp", "udp"] {
            open(&mut guest, protocol, 7001);
            guest.does("send free");
            guest.answers("recv", "free");
        }
    });
}

#[test]
fn without_the_flag_a_suite_is_not_impaired_and_is_told() {
    let scene = Scene::new();
    let mut guest = suite(&scene, "--loss 100%");
    open(&mut guest, "tcp", 7000);
    guest.does("send free");
    guest.answers("recv", "free");
    assert_one_message(&guest.exits(), "--loopback");
}

#[test]
fn a_stream_on_localhost_is_limited_and_intact_under_loss() {
    in_both_families(|scene| {
        let mut guest = suite(scene, "--name it --loopback all --rate 8mbit --loss 2% --seed 1");
        open(&mut guest, "tcp", 7000);
        let ceiling = Ceiling::from_now(8);
        guest.answers("pour_and_drain 700000", "700000 bytes, EOF");
        ceiling.admits(700_000);
        assert!(scene.drops("it:/", "up") > 0 && scene.drops("it:/", "down") > 0);
    });
}

#[test]
fn a_closed_port_still_refuses() {
    in_both_families(|scene| {
        scene.guest_with("--loopback all --delay 5ms").answers("connect $LOOPBACK 7000", "ECONNREFUSED");
    });
}

#[test]
fn a_suite_impairs_a_child_vif_from_inside_and_undoes_it() {
    for flags in ["--loopback all", "--loopback all --vif /"] {
        in_both_families(|scene| {
            let mut guest = suite(scene, flags);
            for protocol in ["tcp", "udp"] {
                open(&mut guest, protocol, 7000);
                shortest_round_trip(&mut guest, 1);
                guest.does("sh weir vif add database --match 'port 7000' --delay 25ms");
                assert!(shortest_round_trip(&mut guest, 3) >= 50.0);
                guest.does("sh weir vif set database --block");
                guest.does("send held");
                guest.hears_nothing();
                guest.does("sh weir vif rm database");
                guest.answers("recv", "held");
                // Were the delay left in force, these would outlast the test's patience.
                shortest_round_trip(&mut guest, 1500);
            }
        });
    }
}

#[test]
fn a_suite_cuts_its_own_connections() {
    let scene = Scene::new();
    let mut guest = suite(&scene, "--loopback 7000");
    open(&mut guest, "tcp", 7000);
    guest.does("sh weir vif add database --match 'port 7000'");
    guest.answers("sh weir flows kill database", "killed 1 flow");
    guest.answers("recv", "ECONNRESET");
}

#[test]
fn a_bad_list_of_ports_is_refused() {
    let scene = Scene::new();
    for ports in ["0", "http", "9-8", "70000"] {
        assert_refused(&scene.host(&format!("weir run --loopback {ports} -- echo ran")).outcome(), "all");
    }
}
