//! Bad networks on demand: delay, jitter, loss, reordering, queues, profiles and traces.
//!
//! A slow machine only adds time, so only the least delay is asserted.

use crate::paths::{PLACES, Place, ping_times, takes_at_least};
use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, assert_one_message, eventually, in_both_families};
use crate::server::LogOnFailure;

const ROUGH: &str = "--delay 3ms --jitter 2ms --loss 1% --reorder 3%";

/// Sends numbered datagrams one way through a new guest with this policy. Gives those that arrive,
/// once the VIF's drops account for the rest.
#[track_caller]
fn burst(scene: &Scene, place: Place, direction: &str, policy: &str, count: usize, size: usize) -> Vec<usize> {
    let (mut guest, mut server) = (scene.guest_with(""), scene.peer_at(place));
    let vif = format!("{}:/", guest.ask("pid"));
    guest.greets(&mut server, place.address());
    scene.host(&format!("weir vif set {vif} --dir {direction} {policy}")).run();
    let (sender, receiver) = if direction == "up" { (&mut guest, &mut server) } else { (&mut server, &mut guest) };
    sender.does(&format!("send_numbered {count} {size}"));
    eventually("each datagram arrives or is counted as dropped", || {
        receiver.numbers().len() + scene.drops(&vif, direction) == count
    });
    receiver.numbers()
}

fn every_way(story: impl Fn(&Scene, Place, &str)) {
    in_both_families(|scene| {
        for (place, direction) in PLACES.into_iter().flat_map(|place| [(place, "up"), (place, "down")]) {
            println!("--- {direction}");
            story(scene, place, direction);
        }
    });
}

#[test]
fn a_delay_is_in_every_round_trip() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--delay 25ms");
        for place in PLACES {
            let mut server = scene.peer_at(place);
            guest.connects_to(&mut server, place.address());
            guest.is_no_nearer_than(&mut server, 50.0);
            guest.greets(&mut server, place.address());
            guest.is_no_nearer_than(&mut server, 50.0);
        }
        let times = ping_times(&scene.host("weir run --delay 25ms -- ping -c3 -i0.2 $REMOTE").run());
        assert!(times.len() == 3 && times.iter().all(|time| *time >= 50.0), "{times:?}");
    });
}

#[test]
fn opening_refusing_and_closing_are_delayed_too() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--delay 60ms");
        for place in PLACES {
            let (mut server, address) = (scene.peer_at(place), place.address());
            server.does(&format!("listen {address} 7000"));
            takes_at_least(120, || guest.answers(&format!("connect {address} 7001"), "ECONNREFUSED"));
            takes_at_least(120, || guest.does(&format!("connect {address} 7000")));
            server.ask("accept");
            takes_at_least(60, || {
                server.does("shutdown");
                guest.answers("recv", "EOF");
            });
        }
    });
}

#[test]
fn those_who_call_the_guest_are_delayed() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--delay 25ms");
        for (place, address) in [(Place::Far, "$HOST"), (Place::Localhost, "$LOOPBACK")] {
            let mut client = scene.peer_at(place);
            guest.does(&format!("listen {address} 7000"));
            client.does(&format!("connect {address} 7000"));
            guest.ask("accept");
            client.is_no_nearer_than(&mut guest, 50.0);
        }
    });
}

#[test]
fn a_delay_can_be_for_one_direction() {
    let scene = Scene::new();
    // Longer than a peer's patience.
    let (mut guest, mut server) = (scene.guest_with("--delay 0ms,60s"), scene.far_peer());
    guest.greets(&mut server, "$REMOTE");
    server.does("send late");
    guest.hears_nothing();
}

#[test]
fn the_delays_of_a_vif_and_its_ancestors_add_up() {
    let scene = Scene::new();
    scene.host("weir vif set / --delay 10ms; weir vif add /a; weir vif add /a/b --delay 20ms").run();
    let mut guest = scene.guest_with("--vif /a/b --delay 5ms,15ms");
    let mut server = scene.server_for(&mut guest);
    guest.is_no_nearer_than(&mut server, 80.0);
}

#[test]
fn a_delay_reaches_a_connection_that_is_open_and_can_be_lifted() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--name it");
        for place in PLACES {
            let mut server = scene.peer_at(place);
            guest.connects_to(&mut server, place.address());
            guest.talks_with(&mut server);
            scene.host("weir vif set it:/ --delay 25ms").run();
            guest.is_no_nearer_than(&mut server, 50.0);
            // Were it left in force, these round trips would outlast the test's patience.
            scene.host("weir vif set it:/ --delay 0").run();
            guest.round_trips(&mut server, 1500);
        }
    });
}

#[test]
fn jitter_varies_the_delay_within_its_bound() {
    let scene = Scene::new();
    let (mut guest, mut server) = (scene.guest_with("--delay 20ms --jitter 15ms --seed 1"), scene.far_peer());
    for open in [Peer::connects_to, Peer::greets] {
        open(&mut guest, &mut server, "$REMOTE");
        let times = guest.round_trips(&mut server, 20);
        assert!(times[0] >= 10.0 && times[19] - times[0] >= 10.0 && times[19] >= 45.0, "{times:?}");
    }
}

#[test]
fn jitter_keeps_the_order() {
    let arrived = burst(&Scene::new(), Place::Far, "up", "--delay 20ms --jitter 20ms", 100, 8);
    assert_eq!(arrived, Vec::from_iter(0..100));
}

#[test]
fn the_same_seed_loses_the_same_datagrams() {
    every_way(|scene, place, direction| {
        let [first, second] = [(); 2].map(|()| burst(scene, place, direction, "--loss 30% --seed 7", 100, 8));
        assert!((50..=90).contains(&first.len()) && first.is_sorted(), "{first:?}");
        assert_eq!(first, second);
    });
}

#[test]
fn another_seed_or_none_loses_others() {
    let scene = Scene::new();
    let [a, b, c, d] = ["--seed 1", "--seed 2", "", ""]
        .map(|seed| burst(&scene, Place::Far, "up", &format!("--loss 50% {seed}"), 100, 8));
    assert!(a != b && c != d, "{a:?}\n{b:?}\n{c:?}\n{d:?}");
}

#[test]
fn ping_sees_loss() {
    in_both_families(|scene| {
        let line = "weir run --loss 30% --seed 3 -- ping -c40 -i0.01 -W0.5 $REMOTE";
        let answers = ping_times(&scene.host(line).run()).len();
        assert!((1..40).contains(&answers), "{answers} of 40 came back");
    });
}

#[test]
fn tcp_loses_packets_and_no_bytes() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--name it --loss 3% --seed 1");
        for place in PLACES {
            let mut server = scene.peer_at(place);
            let before = ["up", "down"].map(|direction| scene.drops("it:/", direction));
            guest.connects_to(&mut server, place.address());
            guest.pours_into(&mut server, 700_000);
            server.pours_into(&mut guest, 700_000);
            let after = ["up", "down"].map(|direction| scene.drops("it:/", direction));
            // Of some 500 packets each way, since a large frame counts as the packets that it stands for.
            assert!(after[0] >= before[0] + 4 && after[1] >= before[1] + 4, "{before:?}, then {after:?}");
        }
    });
}

#[test]
fn reordering_loses_nothing() {
    every_way(|scene, place, direction| {
        let mut arrived = burst(scene, place, direction, "--delay 100ms --reorder 25% --seed 1", 100, 8);
        assert!(!arrived.is_sorted());
        arrived.sort_unstable();
        assert_eq!(arrived, Vec::from_iter(0..100));
    });
}

#[test]
fn a_full_queue_drops_its_tail() {
    every_way(|scene, place, direction| {
        // Ten packets take a third of a second.
        takes_at_least(300, || {
            let arrived = burst(scene, place, direction, "--rate 256kbit --queue 10p", 60, 1000);
            assert!(arrived.starts_with(&Vec::from_iter(0..10)) && arrived.len() < 60, "{arrived:?}");
        });
    });
}

#[test]
fn a_transfer_fills_a_deep_queue_and_a_ping_waits_behind_it() {
    for direction in ["up", "down"] {
        let scene = Scene::new();
        scene.host("weir vif add /a --rate 2mbit --queue 400ms").run();
        let mut guest = scene.guest_with("--vif /a");
        let mut server = scene.server_for(&mut guest);
        let (sender, receiver) = if direction == "up" { (&mut guest, &mut server) } else { (&mut server, &mut guest) };
        receiver.begins("drain");
        sender.begins("pour 100000000");
        eventually("the VIF shows the wait", || scene.vif("/a")[direction]["queue_delay_us"].as_u64() > Some(150_000));
        eventually("a ping waits", || {
            let output = scene.host("weir run --vif /a -- ping -c1 -W2 $REMOTE").outcome().stdout;
            ping_times(&output).iter().any(|time| *time > 150.0)
        });
    }
}

#[test]
fn a_profile_is_a_whole_link_and_flags_override_it() {
    let scene = Scene::new();
    let mut server = scene.far_peer();
    for (flags, round_trip, megabits_up) in
        [("--profile dsl", 30.0, 1), ("--delay 40ms --profile dsl --up 2mbit", 80.0, 2)]
    {
        let mut guest = scene.guest_with(flags);
        guest.connects_to(&mut server, "$REMOTE");
        guest.is_no_nearer_than(&mut server, round_trip);
        let ceiling = Ceiling::from_now(megabits_up);
        guest.pours_into(&mut server, 350_000);
        ceiling.admits(350_000);
    }
}

#[test]
fn a_trace_is_a_ceiling() {
    in_both_families(|scene| {
        // 1500 bytes every 2 ms, and every 3 ms.
        scene.host("seq 2 2 100 >six.trace; echo 3 >four.trace").run();
        let mut guest = scene.guest_with("--trace six.trace,four.trace");
        let mut server = scene.server_for(&mut guest);
        let ceiling = Ceiling::from_now(6);
        guest.pours_into(&mut server, 600_000);
        ceiling.admits(600_000);
        let ceiling = Ceiling::from_now(4);
        server.pours_into(&mut guest, 500_000);
        ceiling.admits(500_000);
    });
}

#[test]
fn packets_wait_for_a_traces_next_chance() {
    let scene = Scene::new();
    scene.host("echo 100 >slow.trace").run();
    for (place, direction) in [(Place::Far, "up"), (Place::Localhost, "down")] {
        takes_at_least(700, || {
            assert_eq!(burst(&scene, place, direction, "--trace slow.trace", 9, 1400), Vec::from_iter(0..9));
        });
    }
}

#[test]
fn streams_are_intact_on_a_rough_link() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with(ROUGH);
        for place in PLACES {
            let mut server = scene.peer_at(place);
            guest.connects_to(&mut server, place.address());
            guest.pours_into(&mut server, 300_000);
            server.pours_into(&mut guest, 300_000);
        }
    });
}

/// A stream passes each way, on two connections, and is still under way when `disturb` has ended.
fn streams_outlast(scene: &Scene, place: Place, disturb: impl FnOnce()) {
    const BYTES: u32 = 20_000_000;
    let _log = LogOnFailure(scene);
    scene.host("weir vif add /a --rate 8mbit").run();
    let mut pairs = [true, false].map(|up| {
        let (mut guest, mut server) = (scene.guest_with("--vif /a"), scene.peer_at(place));
        guest.connects_to(&mut server, place.address());
        let (mut sender, mut receiver) = if up { (guest, server) } else { (server, guest) };
        receiver.begins("drain");
        sender.begins(&format!("pour_and_close {BYTES}"));
        (sender, receiver)
    });
    disturb();
    scene.host("weir vif set /a --profile none").run();
    for (sender, receiver) in &mut pairs {
        receiver.ends_with(&format!("{BYTES} bytes, EOF"));
        sender.ends_with("ok");
    }
}

#[test]
fn streams_are_intact_while_impairment_comes_and_goes() {
    for place in PLACES {
        in_both_families(|scene| {
            streams_outlast(scene, place, || {
                let (on, off) = (format!("weir vif set /a {ROUGH}"), "weir vif set /a --profile none --rate 8mbit");
                scene
                    .host(&format!(
                        "for pause in 0 0.01 0.02 0.05 0.1 0.2; do {on}; sleep $pause; {off}; sleep $pause; done"
                    ))
                    .run();
            });
        });
    }
}

#[test]
fn streams_are_intact_and_still_impaired_when_the_worker_is_killed() {
    for place in PLACES {
        in_both_families(|scene| {
            streams_outlast(scene, place, || {
                scene.host(&format!("weir vif set /a {ROUGH} --delay 10ms --jitter 0")).run();
                let (mut guest, mut server) = (scene.guest_with("--vif /a"), scene.peer_at(place));
                guest.connects_to(&mut server, place.address());
                let mut havoc = scene.havoc();
                for _ in 0..3 {
                    havoc.kills("worker");
                    guest.is_no_nearer_than(&mut server, 20.0);
                }
            });
        });
    }
}

#[test]
fn what_a_guest_wrote_before_it_left_still_crosses_the_delay() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--delay 50ms");
    let mut server = scene.server_for(&mut guest);
    server.begins("drain");
    guest.begins("pour_and_exit 200000");
    server.ends_with("200000 bytes, EOF");
    assert_eq!(guest.exits().stderr, "");
}

#[test]
fn an_impaired_run_that_carried_nothing_says_so() {
    let scene = Scene::new();
    scene.host("weir vif add /slow --delay 5ms").run();
    for flags in ["--delay 5ms", "--loss 1%", "--profile 3g", "--vif /slow"] {
        let finished = scene.host(&format!("weir run {flags} -- sh -c 'exit 3'")).outcome();
        assert_eq!(finished.status.code(), Some(3));
        assert_one_message(&finished, "no traffic");
        assert_one_message(&finished, "--loopback");
    }
    scene.host("weir run -- true; weir run --rate 1mbit -- true").runs_silently();
    scene.host("weir run --delay 5ms -- ping -c1 $REMOTE >/dev/null").runs_silently();
}
