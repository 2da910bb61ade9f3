//! `weir divert`.

use serde_json::json;

use crate::scene::{Peer, Scene, eventually, in_both_families};

fn drops(scene: &Scene, direction: &str) -> u64 {
    scene.vif("g:/")[direction]["drops"].as_u64().unwrap()
}

/// Requires that a datagram is dropped, and counted.
#[track_caller]
fn assert_dropped(scene: &Scene, guest: &mut Peer, server: &mut Peer) {
    let before = drops(scene, "up");
    guest.does("send lost");
    eventually("the drop is counted", || drops(scene, "up") > before);
    server.answers("hears_within 0", "nothing");
}

#[test]
fn through_tee_everything_arrives_and_is_seen() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--name g");
        let mut early = scene.server_on(7000, &mut guest);
        let tap = scene.tap("divert g -- tee seen.pcap");
        assert_eq!(scene.vif("g:/")["divert"], "");
        guest.talks_with(&mut early);
        let mut server = scene.server_on(7001, &mut guest);
        guest.pours_into(&mut server, 1_000_000);
        server.pours_into(&mut guest, 1_000_000);
        let mut server = scene.datagram_peer(7002, &mut guest);
        let long = "x".repeat(4000);
        guest.does(&format!("send {long}"));
        server.answers("recvfrom", &format!("{long} from $HOST"));
        server.does(&format!("reply {long}"));
        guest.answers("recv", &long);

        assert_eq!(tap.ends_on(scene, scene.pick("INT", "TERM")), "");
        assert_eq!(scene.vif("g:/")["divert"], json!(null));
        scene.server_on(7003, &mut guest);
        for (expression, least) in
            [("port 7000", 2), ("udp and greater 4000", 2), ("dst port 7001", 680), ("src port 7001", 680)]
        {
            assert!(scene.tcpdump("seen.pcap", expression).len() >= least, "{expression}");
        }
        assert_eq!(scene.tcpdump("seen.pcap", "'(tcp and greater 1515) or port 7003'"), [""; 0]);
        assert!(!scene.tcpdump("seen.pcap", "-vv tcp").concat().contains("incorrect"));
    });
}

#[test]
fn a_program_changes_and_drops_only_what_matches_in_its_subtree() {
    let scene = Scene::new();
    scene.host("weir vif add /a; weir vif add /a/b; weir vif add /other").run();
    let (mut guest, mut outsider) = (scene.guest_with("--vif /a/b"), scene.guest_with("--vif /other"));
    let _tap = scene.tap("divert /a --match 'udp port 7000' -- diverter.py shout");
    assert_eq!(scene.vif("/a")["divert"], "udp port 7000");
    let mut server = scene.datagram_peer(7000, &mut guest);
    guest.does("send drop");
    guest.does("send ping");
    server.answers("recvfrom", "PING from $HOST");
    server.does("reply pong");
    guest.answers("recv", "PONG");

    outsider.does("udp $ANY 0");
    outsider.does("sendto $REMOTE 7000 ping");
    server.answers("recvfrom", "ping from $HOST");
    guest.does("udp $ANY 0");
    server.does("udp $REMOTE 7001");
    guest.does("sendto $REMOTE 7001 ping");
    server.answers("recvfrom", "ping from $HOST");
    scene.server_on(7000, &mut guest);
}

#[test]
fn forged_sources_are_dropped_and_counted() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g");
    let _tap = scene.tap("divert g --match udp -- diverter.py forge $SPARE");
    let mut server = scene.far_peer();
    server.does("udp $REMOTE 7000");
    // Not connected, so it would take a datagram from anyone.
    guest.does("udp $ANY 0");
    guest.does("sendto $REMOTE 7000 ping");
    server.answers("recvfrom", "ping from $HOST");
    server.does("reply pong");
    guest.answers("recvfrom", "pong from $REMOTE");
    assert_eq!([drops(&scene, "up"), drops(&scene, "down")], [1, 1]);
}

#[test]
fn what_comes_back_still_meets_the_rules() {
    for (above, own) in [("--deny $REMOTE:7001", ""), ("--filter 'not port 7001'", ""), ("", "--allow $REMOTE:7000")] {
        let scene = Scene::new();
        scene.host(&format!("weir vif add /a {above}; weir vif add /a/b {own}")).run();
        let (mut guest, mut forbidden) = (scene.guest_with("--vif /a/b"), scene.far_peer());
        forbidden.does("udp $REMOTE 7001");
        let mut server = scene.datagram_peer(7000, &mut guest);
        let _tap = scene.tap("divert /a/b --match udp -- diverter.py redirect 7001");
        guest.does("udp $ANY 0");
        guest.does("sendto $REMOTE 7000 move");
        guest.does("sendto $REMOTE 7000 stay");
        server.answers("recvfrom", "stay from $HOST");
        forbidden.answers("hears_within 0.1", "nothing");

        scene.host("weir vif set /a --filter none --deny none; weir vif set /a/b --allow $REMOTE").run();
        guest.does("sendto $REMOTE 7000 move");
        forbidden.answers("recvfrom", "move from $HOST");
    }
}

#[test]
fn without_the_program_or_weir_packets_are_dropped_until_lifted() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g");
    let mut server = scene.datagram_peer(7000, &mut guest);
    for (program, cause) in [("sh -c 'exit 3'", "exit status: 3"), ("sh -c 'echo hello; cat'", "other than pcap")] {
        let finished = scene.tap(&format!("divert g --match udp -- {program}")).process.finish();
        assert_eq!(finished.status.code(), Some(1));
        assert!(
            finished.stdout.contains(cause) && finished.stdout.contains("`weir divert g:/ --lift`"),
            "{finished:#?}"
        );
        assert_dropped(&scene, &mut guest, &mut server);
    }
    let tap = scene.tap("divert g --match udp -- cat");
    guest.does("send again");
    server.answers("recv", "again");
    scene.host(&format!("kill -KILL {}", tap.pid)).run();
    tap.process.finish();
    eventually("the server notices", || {
        guest.does("send lost");
        drops(&scene, "up") > 2
    });
    scene.host("weir divert g:/ --lift").runs_silently();
    guest.does("send lifted");
    server.answers("recv", "lifted");
}

#[test]
fn a_stuck_program_holds_up_nothing_else() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g");
    let tap = scene.tap("divert g --match udp -- sleep 50");
    let mut server = scene.datagram_peer(7000, &mut guest);
    eventually("the ring overflows", || {
        guest.does("send_numbered 3000 1400");
        drops(&scene, "up") > 0
    });
    scene.server_on(7001, &mut guest);
    server.answers("hears_within 0", "nothing");
    assert_eq!(tap.ends_on(&scene, "TERM"), "");
    assert_eq!(scene.vif("g:/")["divert"], json!(null));
}

#[test]
fn a_diversion_stands_alone_and_ends_when_it_is_lifted_or_its_guest_goes() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g");
    let ended = "weir: the diversion of g:/ has ended\n";
    let first = scene.tap("divert g -- cat");
    scene.host("weir divert g -- cat").fails_with("end that one first");
    scene.server_on(7000, &mut guest).exits();
    scene.host("weir divert g --lift").runs_silently();
    assert_eq!(first.process.exits().stdout, ended);
    let second = scene.tap("divert g -- cat");
    guest.exits();
    assert_eq!(second.process.exits().stdout, ended);
}

#[test]
fn a_diversion_outlives_the_worker_and_nothing_slips_past_it() {
    let scene = Scene::new();
    let (mut guest, mut havoc) = (scene.guest_with("--name g"), scene.havoc());
    let _tap = scene.tap("divert g --match udp -- diverter.py shout");
    let mut server = scene.datagram_peer(7000, &mut guest);
    for role in ["worker", "controller", "worker"] {
        guest.begins("sh for i in $(seq 300); do printf drop >/dev/udp/$REMOTE/7000; done");
        havoc.kills(role);
        guest.ends_with("ok");
        guest.does("send ping");
        server.answers("recvfrom", "PING from $HOST");
        server.does("reply pong");
        guest.answers("recv", "PONG");
    }
}

#[test]
fn a_mistake_diverts_nothing() {
    let scene = Scene::new();
    scene.host("weir vif add /a").run();
    for (words, cause) in [
        ("/a -- ./absent", "cannot run ./absent"),
        ("/a --match 'udp port' -- cat", "syntax error"),
        ("/a --match none -- cat", "would divert nothing"),
        ("/absent -- cat", "/absent"),
        ("absent -- cat", "no running guest"),
    ] {
        scene.host(&format!("weir divert {words}")).fails_with(cause);
    }
    assert_eq!(scene.vif("/a")["divert"], json!(null));
}
