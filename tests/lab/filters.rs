//! `--filter` and `--match`, with tcpdump's expressions and with its programs.

use serde_json::json;

use crate::placing::SHARED_SOCKET;
use crate::scene::{Scene, assert_refused, eventually, in_both_families};

/// Passes everything, and counts the packets in its last scratch word.
const COUNTER: &str = "4,96 0 0 15,4 0 0 1,2 0 0 15,6 0 0 1";

/// Shell words for the program that tcpdump makes of an expression. It needs a file for the link type.
fn program_of(scene: &Scene, expression: &str) -> String {
    let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1].map(u32::to_le_bytes);
    std::fs::write(scene.lab.path("ethernet.pcap"), header.as_flattened()).unwrap();
    format!("'{}'", scene.host(&format!("tcpdump -r ethernet.pcap -ddd '{expression}'")).run())
}

#[test]
fn a_filter_passes_only_what_it_matches() {
    in_both_families(|scene| {
        let expression = "port 7000 and not (udp and greater 200)";
        for filter in [format!("'{expression}'"), program_of(scene, expression)] {
            let (mut guest, mut forbidden) =
                (scene.guest_with(&format!("--name g --filter {filter}")), scene.far_peer());
            forbidden.does("listen $REMOTE 7001");
            guest.answers("connect $REMOTE 7001", "ECONNREFUSED");
            forbidden.answers("waiting", "nobody");
            let mut stream = scene.server_on(7000, &mut guest);
            guest.pours_into(&mut stream, 300_000);
            stream.pours_into(&mut guest, 300_000);

            let drops = || ["up", "down"].map(|way| scene.vif("g:/")[way]["drops"].as_u64().unwrap());
            let (mut server, long, before) = (scene.datagram_peer(7000, &mut guest), "x".repeat(200), drops());
            guest.does(&format!("send {long}"));
            guest.does("send ping");
            server.answers("recvfrom", "ping from $HOST");
            server.does(&format!("reply {long}"));
            server.does("reply pong");
            guest.answers("recv", "pong");
            assert_eq!(drops(), before.map(|count| count + 1));
            for peer in [stream, server, forbidden, guest] {
                peer.exits();
            }
            scene.await_guests(0);
        }
    });
}

#[test]
fn a_filter_reads_the_data_of_an_open_connection_until_it_is_removed() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g");
    let mut server = scene.server_on(7000, &mut guest);
    // The segment is "STOP". One without data has nothing to read there, which would drop it.
    let stop = "ip[2:2] - 20 - (tcp[12] >> 2) = 4 and tcp[(tcp[12] >> 2):4] = 0x53544f50";
    scene.host(&format!("weir vif set g:/ --dir up --filter 'not ({stop})'")).runs_silently();
    guest.talks_with(&mut server);
    server.does("send STOP");
    guest.answers("recv", "STOP");
    guest.does("send STOP");
    eventually("the segment is dropped", || scene.vif("g:/")["up"]["drops"] != 0);
    server.answers("hears_within 0", "nothing");
    scene.host("weir vif set g:/ --filter none").runs_silently();
    server.answers("recv", "STOP");
    assert_eq!(scene.vif("g:/")["up"]["filter"], json!(null));
}

#[test]
fn every_filter_on_the_way_must_pass_a_packet() {
    let scene = Scene::new();
    scene.host("weir vif add /a --filter 'not port 7001'; weir vif add /a/b --filter 'not port 7002'").run();
    let (mut below, mut above) = (scene.guest_with("--vif /a/b"), scene.guest_with("--vif /a"));
    let mut far = scene.far_peer();
    for port in 7000..7003 {
        far.does(&format!("listen $REMOTE {port}"));
    }
    for (port, answers) in [(7000, ["ok", "ok"]), (7001, ["ECONNREFUSED"; 2]), (7002, ["ECONNREFUSED", "ok"])] {
        assert_eq!([&mut below, &mut above].map(|guest| guest.ask(&format!("connect $REMOTE {port}"))), answers);
    }
    below.cannot("weir vif set . --filter none", "permission denied");
}

#[test]
fn scratch_words_are_counters_that_outlive_the_worker() {
    let scene = Scene::new();
    let (mut guest, mut havoc) = (scene.guest_with(&format!("--name g --filter '{COUNTER}'")), scene.havoc());
    let mut server = scene.datagram_peer(7000, &mut guest);
    let counts = || ["up", "down"].map(|way| scene.vif("g:/")[way]["filter_counters"][15].as_u64().unwrap());
    for round in 1..=2 {
        for _ in 0..3 {
            guest.does("send ping");
            server.answers("recvfrom", "ping from $HOST");
        }
        server.does("reply pong");
        guest.answers("recv", "pong");
        assert_eq!(counts(), [3 * round, round]);
        havoc.kills("worker");
    }
    scene.host("weir vif set g:/ --rate 1gbit").run();
    assert_eq!(counts(), [6, 2]);
}

#[test]
fn no_filtered_packet_passes_while_the_server_recovers() {
    let scene = Scene::new();
    let (mut guest, mut havoc) = (scene.guest_with("--filter 'not port 7001'"), scene.havoc());
    let (mut datagrams, mut streams) = (scene.far_peer(), scene.far_peer());
    datagrams.does("udp $REMOTE 7001");
    streams.does("listen $REMOTE 7001");
    let mut server = scene.server_on(7000, &mut guest);
    for role in ["worker", "controller", "worker"] {
        guest.begins("sh for i in $(seq 100); do for p in udp tcp; do echo x >/dev/$p/$REMOTE/7001 || :; done; done");
        havoc.kills(role);
        guest.ends_with("ok");
        guest.talks_with(&mut server);
    }
    datagrams.answers("hears_within 0", "nothing");
    streams.answers("waiting", "nobody");
}

#[test]
fn a_match_may_be_an_expression_or_a_program() {
    in_both_families(|scene| {
        let program = program_of(scene, "tcp dst port 7002");
        scene.host("weir vif add /expression --match 'len > 40 and tcp dst port 7001'").runs_silently();
        scene.host(&format!("weir vif add /program --match {program}")).runs_silently();
        let mut guest = scene.guest_with("--vif /");
        for (port, vif) in [(7000, "/"), (7001, "/expression"), (7002, "/program")] {
            let _server = scene.server_on(port, &mut guest);
            assert_eq!(scene.flow_to(port)["vif"], vif);
        }
    });
}

#[test]
fn a_bad_program_is_refused_by_the_command_and_by_the_server() {
    let scene = Scene::new();
    for (filter, cause) in [("tcp port", "syntax error"), ("2,5 0 0 4294967295,6 0 0 1", "jumps back"), ("", "empty")] {
        assert_refused(&scene.host(&format!("weir run --filter '{filter}' -- echo ran")).outcome(), cause);
    }
    scene.host("weir vif add /a --filter tcp").run();
    let policy = json!({"up": {"filter": {"text": "bad", "program": [[2, 0, 0, 16], [6, 0, 0, 1]]}}});
    let answer =
        scene.host_peer().requests(SHARED_SOCKET, json!({"request": "set_vif", "path": "/a", "policy": policy}));
    assert!(answer["error"].as_str().is_some_and(|error| error.contains("0 to 15")), "{answer}");
    assert_eq!(scene.vif("/a")["up"]["filter"], "tcp");
}

#[test]
fn without_libpcap_only_expressions_are_refused() {
    let scene = Scene::new();
    let program = program_of(&scene, "tcp port 7000");
    scene
        .root("for file in $(ldconfig -p | sed -n 's/.*libpcap.* => //p'); do mount --bind /dev/null $file; done")
        .run();
    assert_refused(&scene.host("weir run --filter tcp -- echo ran").outcome(), "libpcap0.8");
    scene.host("weir vif add /a --match 'tcp port 80'").runs_silently();
    scene.host("weir capture /a -w out tcp").fails_with("libpcap0.8");
    let (mut guest, mut far) = (scene.guest_with(&format!("--filter {program} --capture out")), scene.far_peer());
    scene.server_on(7000, &mut guest);
    far.does("listen $REMOTE 7001");
    guest.answers("connect $REMOTE 7001", "ECONNREFUSED");
}
