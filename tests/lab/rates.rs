//! `--rate`, `--up` and `--down`.
//!
//! Only ceilings and completeness are asserted, since a slow machine cannot break
//! them. The benchmark measures how close to its ceiling a guest gets.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::scene::{Peer, Scene, eventually, in_both_families};

/// A burst, and the first window of a connection, which cannot be slowed.
const ALLOWANCE: f64 = 200_000.0;

/// A rate, and the moment before anything was sent.
pub struct Ceiling {
    bytes_per_second: f64,
    start: Instant,
}

impl Ceiling {
    pub fn from_now(megabits: u32) -> Self {
        Self { bytes_per_second: f64::from(megabits) * 125_000.0, start: Instant::now() }
    }

    #[track_caller]
    pub fn admits(&self, bytes: u32) {
        let elapsed = self.start.elapsed();
        let most = 1.05 * self.bytes_per_second * elapsed.as_secs_f64() + ALLOWANCE;
        assert!(f64::from(bytes) <= most, "{bytes} bytes passed in {elapsed:?}; at most {most:.0} may");
    }
}

#[test]
fn a_rate_holds_each_way() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--rate 8mbit");
        let mut server = scene.server_for(&mut guest);
        let ceiling = Ceiling::from_now(8);
        guest.pours_into(&mut server, 1_500_000);
        ceiling.admits(1_500_000);

        let ceiling = Ceiling::from_now(8);
        server.pours_into(&mut guest, 1_500_000);
        ceiling.admits(1_500_000);
    });
}

/// At 256 kbit/s this would take five minutes, and outlast the test's patience.
const TOO_MUCH_TO_LIMIT: u32 = 10_000_000;

#[test]
fn up_limits_only_what_the_guest_sends() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--up 256kbit");
    let mut server = scene.server_for(&mut guest);
    server.pours_into(&mut guest, TOO_MUCH_TO_LIMIT);

    let mut guest = scene.guest_with("--up 8mbit");
    guest.does("connect $REMOTE 7000");
    server.answers("accept", "$HOST");
    let ceiling = Ceiling::from_now(8);
    guest.pours_into(&mut server, 1_500_000);
    ceiling.admits(1_500_000);
}

#[test]
fn down_limits_only_what_the_guest_receives() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--down 256kbit");
    let mut server = scene.server_for(&mut guest);
    guest.pours_into(&mut server, TOO_MUCH_TO_LIMIT);

    let mut guest = scene.guest_with("--down 8mbit");
    guest.does("connect $REMOTE 7000");
    server.answers("accept", "$HOST");
    let ceiling = Ceiling::from_now(8);
    server.pours_into(&mut guest, 1_500_000);
    ceiling.admits(1_500_000);
}

/// Watches a counter of the host's real interface while a stream passes at 1 Mbit/s.
fn watch_the_link(scene: &Scene, counter: &str, sender: &mut Peer, receiver: &mut Peer) {
    const BYTES: u32 = 600_000;
    let mut observer = scene.host_peer();
    let ceiling = Ceiling::from_now(1);
    receiver.begins("drain");
    sender.begins(&format!("pour_and_close {BYTES}"));
    eventually("the whole stream crosses the link", || {
        sleep(Duration::from_millis(100));
        let seen = observer.number(&format!("link_bytes {counter}"));
        ceiling.admits(seen);
        seen >= BYTES
    });
    receiver.ends_with(&format!("{BYTES} bytes, EOF"));
}

#[test]
fn an_upload_keeps_to_its_rate_on_the_real_link_from_the_start() {
    for scene in [Scene::new(), Scene::with_round_trip(Duration::from_millis(50))] {
        let mut guest = scene.guest_with("--rate 1mbit");
        let mut server = scene.server_for(&mut guest);
        watch_the_link(&scene, "sent", &mut guest, &mut server);
    }
}

#[test]
fn a_download_keeps_to_its_rate_on_the_real_link_from_the_start() {
    for scene in [Scene::new(), Scene::with_round_trip(Duration::from_millis(50))] {
        let mut guest = scene.guest_with("--rate 1mbit");
        let mut server = scene.server_for(&mut guest);
        watch_the_link(&scene, "received", &mut server, &mut guest);
    }
}

/// Runs a script under 8 Mbit/s that uploads 2 MB in all, over so many connections.
fn upload_two_megabytes(scene: &Scene, connections: u32) {
    scene.compile("upload");
    let mut server = scene.far_peer();
    server.does("listen $FAR 7000");
    server.begins(&format!("sink {connections}"));
    let each = 2_000_000 / connections;
    let script = format!("for _ in $(seq {connections}); do ./upload $FAR 7000 {each} & done; wait");
    let ceiling = Ceiling::from_now(8);
    scene.host(&format!("weir run --rate 8mbit -- sh -c '{script}'")).run();
    server.ends_with("2000000 bytes");
    ceiling.admits(2_000_000);
}

#[test]
fn a_rate_holds_for_a_static_binary() {
    upload_two_megabytes(&Scene::new(), 1);
}

#[test]
fn a_rate_holds_for_the_sum_of_twenty_children() {
    upload_two_megabytes(&Scene::new(), 20);
}

#[test]
fn a_rate_holds_for_fifty_uploads_across_a_long_link() {
    upload_two_megabytes(&Scene::with_round_trip(Duration::from_millis(50)), 50);
}

#[test]
fn a_rate_holds_for_fifty_downloads_across_a_long_link() {
    let scene = Scene::with_round_trip(Duration::from_millis(50));
    let mut server = scene.far_peer();
    server.does("listen $FAR 7000");
    server.begins("serve 50 60000");
    let script = "for _ in {1..50}; do cat </dev/tcp/$FAR/7000 & done | wc -c";
    let ceiling = Ceiling::from_now(8);
    scene.host(&format!("weir run --rate 8mbit -- bash -c '{script}'")).prints("3000000");
    ceiling.admits(3_000_000);
}

#[test]
fn a_rate_holds_for_udp_each_way() {
    in_both_families(|scene| {
        let (mut guest, mut server) = (scene.guest_with("--rate 1mbit"), scene.far_peer());
        server.does("udp $FAR 7000");
        guest.does("udp $ANY 0");
        guest.does("sendto $FAR 7000 hello");
        server.answers("recvfrom", "hello from $HOST");
        server.does("reply welcome");
        guest.answers("recvfrom", "welcome from $FAR");

        let mut ends = [guest, server];
        for _ in 0..2 {
            let [sender, receiver] = &mut ends;
            let ceiling = Ceiling::from_now(1);
            sender.begins("flood 1500");
            ceiling.admits(receiver.number("count_flood"));
            sender.ends_with("ok");
            ends.reverse();
        }
    });
}

#[test]
fn a_rate_holds_towards_the_hosts_loopback_and_through_a_published_port() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--rate 8mbit -p 8080:7001");
    let (mut service, mut client) = (scene.host_peer(), scene.far_peer());
    service.does("listen $LOOPBACK 7000");
    guest.does("connect $LOOPBACK 7000");
    service.answers("accept", "$LOOPBACK");
    let ceiling = Ceiling::from_now(8);
    guest.pours_into(&mut service, 1_500_000);
    ceiling.admits(1_500_000);

    guest.does("listen $ANY 7001");
    client.does("connect $HOST 8080");
    guest.answers("accept", "$FAR");
    let ceiling = Ceiling::from_now(8);
    client.pours_into(&mut guest, 1_500_000);
    ceiling.admits(1_500_000);
}

#[test]
fn the_lower_of_two_nested_rates_holds() {
    for (outer, inner) in [("8mbit", "1gbit"), ("1gbit", "8mbit")] {
        let scene = Scene::new();
        let mut guest = scene.guest_with(&format!("--rate {outer} -- weir run --rate {inner}"));
        let mut server = scene.server_for(&mut guest);
        let ceiling = Ceiling::from_now(8);
        guest.pours_into(&mut server, 1_500_000);
        ceiling.admits(1_500_000);
    }
}
