//! Weights, priorities and minimums, between guests of the shared server.
//!
//! Rates are low and senders have seconds of data queued in the kernel, so a slow machine does not
//! change who has something to send. The benchmark measures how exact the shares are.

use std::time::Duration;

use crate::placing::CRAWL;
use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, assert_one_message, eventually};

const DIRECTIONS: [&str; 2] = ["up", "down"];

/// A sender and a receiver, of which one is a guest of this VIF.
fn ends(scene: &Scene, vif: &str, direction: &str) -> (Peer, Peer) {
    let (mut guest, mut server) = (scene.guest_with(&format!("--vif {vif}")), scene.far_peer());
    guest.connects_to(&mut server, "$REMOTE");
    if direction == "up" { (guest, server) } else { (server, guest) }
}

/// A transfer that goes on until the scene ends.
fn saturate(scene: &Scene, vif: &str, direction: &str) -> (Peer, Peer) {
    let (mut sender, mut receiver) = ends(scene, vif, direction);
    receiver.begins("drain");
    sender.begins("pour 10000000000");
    (sender, receiver)
}

/// The part of a megabyte that `/a` carries, while it and `/b` both want all of the root.
fn share_of_a(scene: &Scene, direction: &str) -> f64 {
    let read = || {
        let vifs = scene.listed("vif ls /", "vifs");
        let bytes = |path| vifs.iter().find(|vif| vif["path"] == path).unwrap()[direction]["bytes"].as_f64().unwrap();
        (bytes("/a"), bytes("/a") + bytes("/b"))
    };
    let after = |bytes: f64| {
        eventually("the root carries traffic", || read().1 >= bytes);
        read()
    };
    let first = after(read().1 + 300_000.0);
    let last = after(first.1 + 1_000_000.0);
    (last.0 - first.0) / (last.1 - first.1)
}

fn contest(a: &str, b: &str, story: impl Fn(&Scene, &str)) {
    for direction in DIRECTIONS {
        println!("--- {direction}");
        let scene = Scene::new();
        scene.host(&format!("weir vif set / --rate 8mbit; weir vif add /a {a}; weir vif add /b {b}")).runs_silently();
        let _loads = ["/a", "/b"].map(|vif| saturate(&scene, vif, direction));
        story(&scene, direction);
    }
}

#[track_caller]
fn assert_share(scene: &Scene, direction: &str, due: f64) {
    let share = share_of_a(scene, direction);
    assert!((share - due).abs() < 0.1, "/a has {share:.3} of the root, where {due} is due");
}

#[test]
fn weights_divide_the_rate_and_can_be_changed() {
    contest("--weight 3", "", |scene, direction| {
        assert_share(scene, direction, 0.75);
        scene.host("weir vif set /b --weight 9").runs_silently();
        assert_share(scene, direction, 0.25);
    });
}

#[test]
fn more_connections_win_no_larger_share() {
    contest("", "", |scene, direction| {
        let _more = [(); 3].map(|()| saturate(scene, "/b", direction));
        assert_share(scene, direction, 0.5);
    });
}

#[test]
fn a_priority_takes_all_but_a_minimum() {
    contest("--priority 1", "", |scene, direction| {
        assert_share(scene, direction, 1.0);
        scene.host("weir vif set /b --min 3mbit").runs_silently();
        assert_share(scene, direction, 0.625);
    });
}

#[test]
fn what_a_priority_may_not_use_goes_to_the_others() {
    contest("--priority 1 --rate 2mbit", "", |scene, direction| assert_share(scene, direction, 0.25));
}

#[test]
fn an_idle_vifs_share_is_lent_and_the_root_still_holds() {
    let scene = Scene::new();
    scene.host("weir vif set / --rate 8mbit; weir vif add /idle --weight 10000 --min 7900kbit; weir vif add /a").run();
    for direction in DIRECTIONS {
        let (mut sender, mut receiver) = ends(&scene, "/a", direction);
        // At what the minimum leaves, this would outlast the test's patience.
        let ceiling = Ceiling::from_now(8);
        sender.pours_into(&mut receiver, 1_000_000);
        ceiling.admits(1_000_000);
    }
}

#[test]
fn the_lowest_ceiling_on_the_way_holds() {
    let scene = Scene::new();
    scene.host("weir vif add /a --rate 1gbit; weir vif add /a/b --rate 8mbit; weir vif add /a/b/c").run();
    for direction in DIRECTIONS {
        let (mut sender, mut receiver) = ends(&scene, "/a/b/c --rate 100mbit --priority 9", direction);
        let ceiling = Ceiling::from_now(8);
        sender.pours_into(&mut receiver, 1_000_000);
        ceiling.admits(1_000_000);
    }
}

#[test]
fn a_sparse_flow_does_not_wait_for_a_bulk_one_to_end() {
    let scene = Scene::new();
    scene.host(&format!("weir vif add /a --rate {CRAWL}")).run();
    let _loads = DIRECTIONS.map(|direction| saturate(&scene, "/a", direction));
    let (mut guest, mut server) = (scene.guest_with("--vif /a"), scene.far_peer());
    for open in [Peer::connects_to, Peer::greets] {
        open(&mut guest, &mut server, "$REMOTE");
        assert_eq!(guest.round_trips(&mut server, 5).len(), 5);
    }
}

#[test]
fn a_background_transfer_needs_no_rate_and_ends() {
    let scene = Scene::with_round_trip(Duration::from_millis(10));
    let mut guest = scene.guest_with("--background");
    let mut server = scene.server_for(&mut guest);
    guest.pours_into(&mut server, 1_000_000);
    server.pours_into(&mut guest, 1_000_000);
    assert_eq!(guest.exits().stderr, "");
}

#[test]
fn a_run_whose_share_divides_nothing_is_warned_and_runs() {
    let scene = Scene::new();
    for flags in ["--priority 1", "--vif / --weight 2", "--vif / --priority -1 --rate 1mbit"] {
        let finished = scene.host(&format!("weir run {flags} -- echo ran")).outcome();
        assert!(finished.status.success() && finished.stdout == "ran\n", "{finished:#?}");
        assert_one_message(&finished, "rate");
    }
    scene.host("weir vif set / --rate 8mbit; weir run --vif / --weight 2 -- true").runs_silently();
}
