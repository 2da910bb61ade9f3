//! The worker's confinement, its shelf, and its work without each optimisation.

use std::fs;

use crate::scene::{Scene, assert_one_message};
use crate::server::{LogOnFailure, parse};

const NET_BIND_SERVICE: u64 = 1 << 10;
const NET_RAW: u64 = 1 << 13;

#[track_caller]
fn assert_confined(scene: &Scene, worker: &str, allowed: u64) {
    let status = fs::read_to_string(scene.lab.path(format!("/proc/{worker}/status"))).unwrap();
    let field = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
        u64::from_str_radix(value.unwrap(), 16).unwrap()
    };
    assert_eq!([field("Seccomp"), field("NoNewPrivs")], [2, 1], "{status}");
    for set in ["CapEff", "CapPrm", "CapInh", "CapAmb"] {
        assert_eq!(field(set) & !allowed, 0, "{set} in {status}");
    }
}

#[test]
fn the_worker_and_its_successor_are_confined() {
    let scene = Scene::new();
    let ((mut guest, mut server), mut havoc) = (scene.connection(), scene.havoc());
    assert_confined(&scene, &havoc.ask("pid worker"), 0);
    havoc.kills("keeper");
    guest.talks_with(&mut server);
    assert_confined(&scene, &havoc.ask("pid worker"), 0);
}

#[test]
fn roots_worker_keeps_only_low_ports_and_ping() {
    let scene = Scene::new();
    let mut guest = scene.root("exec weir run -- peer.py").peer();
    let _server = scene.server_for(&mut guest);
    let worker = parse(&scene.root("weir ls --json").run())["servers"][0]["worker_pid"].to_string();
    assert_confined(&scene, &worker, NET_BIND_SERVICE | NET_RAW);
}

#[test]
fn shelved_connections_survive_kills_and_the_quota_refuses_only_new_ones() {
    let scene = Scene::new();
    let mut guest = scene.host("ulimit -n 1024; exec weir run -- peer.py").peer();
    let (mut server, mut havoc) = (scene.far_peer(), scene.havoc());
    let _log = LogOnFailure(&scene);
    server.does("listen $REMOTE 7000");
    guest.does("connect_crowd $REMOTE 7000 400");
    server.does("accept_crowd 400");
    let mut all_answer_after = |step: &str, answer: &str| {
        havoc.answers(step, answer);
        server.begins("echo_crowd");
        guest.answers("call_crowd", "400");
        server.ends_with("ok");
    };
    all_answer_after("pause", "ok");
    assert!(scene.stats()["shelved"].as_u64().unwrap() > 0);
    all_answer_after("kill worker", "worker");
    all_answer_after("kill_shelf 0", "ok");
    all_answer_after("kill_shelf 1", "ok");
    all_answer_after("kill keeper", "keeper");

    for _ in 400..512 {
        guest.does("connect $REMOTE 7000");
    }
    for _ in 0..3 {
        guest.answers("connect $REMOTE 7000", "ECONNREFUSED");
    }
    server.begins("echo_crowd");
    guest.answers("call_crowd", "400");
    assert_eq!(scene.stats()["refused_over_quota"], 3);
    assert_one_message(&guest.exits(), "512 connections");
}

#[test]
fn traffic_is_intact_without_each_optimisation() {
    for disabled in ["quiet", "batch", "cache", "splice", "template", "poll"] {
        let scene = Scene::new();
        println!("without {disabled}");
        let mut guest = scene.host(&format!("WEIR_DISABLE={disabled} exec weir run -- peer.py")).peer();
        let mut server = scene.server_for(&mut guest);
        guest.pours_into(&mut server, 3_000_000);
        server.pours_into(&mut guest, 3_000_000);
        server.does("udp $REMOTE 7000");
        guest.does("udp $ANY 0");
        guest.does("aim $REMOTE 7000");
        server.begins("echo_datagram_sizes");
        guest.does("try_datagram_sizes");
        server.ends_with("ok");
        assert_eq!(scene.status()["restarts"], 0);
    }
}
