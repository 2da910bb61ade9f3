//! The three kinds of `--block`, and `weir flows kill` on an impaired link.

use crate::paths::{PLACES, Place, ping_times};
use crate::scene::{Peer, Scene, eventually, in_both_families};

/// A guest of `/a/b` and its server.
struct Pair {
    guest: Peer,
    server: Peer,
}

/// A connection, a UDP conversation, and a guest that has not yet called its server's port 7000.
struct Cast {
    tcp: Pair,
    udp: Pair,
    new: Pair,
    call: String,
}

/// Plays a story after `/a` has been blocked in this way.
fn blocked(kind: &str, story: impl Fn(&Scene, &mut Cast)) {
    for place in PLACES {
        in_both_families(|scene| {
            scene.host("weir vif add /a; weir vif add /a/b").run();
            let pair = || Pair { guest: scene.guest_with("--vif /a/b"), server: scene.peer_at(place) };
            let address = place.address();
            let mut cast = Cast { tcp: pair(), udp: pair(), new: pair(), call: format!("connect {address} 7000") };
            cast.tcp.guest.connects_to(&mut cast.tcp.server, address);
            cast.udp.guest.greets(&mut cast.udp.server, address);
            cast.new.server.does(&format!("listen {address} 7000"));
            scene.host(&format!("weir vif set /a --block={kind}")).runs_silently();
            story(scene, &mut cast);
        });
    }
}

impl Pair {
    fn both_send_and_neither_hears(&mut self) {
        self.guest.does("send up");
        self.server.does("send down");
        self.guest.hears_nothing();
        self.server.answers("hears_within 0", "nothing");
    }

    fn both_hear(&mut self) {
        self.server.answers("recv", "up");
        self.guest.answers("recv", "down");
    }
}

impl Cast {
    /// Lifts the block, after which TCP goes on as if nothing had happened.
    fn all_is_silent_until_lifted(&mut self, scene: &Scene) {
        self.new.guest.begins(&self.call);
        self.tcp.both_send_and_neither_hears();
        self.udp.both_send_and_neither_hears();
        self.new.server.answers("waiting", "nobody");
        scene.host("weir vif set /a --no-block").runs_silently();
        self.tcp.both_hear();
        self.new.guest.ends_with("ok");
    }
}

#[test]
fn under_hold_everything_waits_and_then_goes_on() {
    blocked("hold", |scene, cast| {
        cast.all_is_silent_until_lifted(scene);
        cast.udp.both_hear();
        assert_eq!(["up", "down"].map(|direction| scene.drops("/a", direction)), [0, 0]);
    });
}

#[test]
fn under_drop_packets_vanish_and_tcp_sends_them_again() {
    blocked("drop", |scene, cast| {
        // The datagrams must have vanished before the block is lifted.
        cast.udp.both_send_and_neither_hears();
        eventually("both are counted", || scene.drops("/a", "up") > 0 && scene.drops("/a", "down") > 0);
        cast.all_is_silent_until_lifted(scene);
        cast.udp.guest.talks_with(&mut cast.udp.server);
    });
}

#[test]
fn under_refuse_connections_are_reset_and_new_ones_fail() {
    blocked("refuse", |scene, cast| {
        cast.tcp.guest.answers("recv", "ECONNRESET");
        cast.tcp.server.answers("recv", "ECONNRESET");
        cast.new.guest.answers(&cast.call, "ECONNREFUSED");
        cast.new.server.answers("waiting", "nobody");
        cast.udp.guest.does("send up");
        let error = cast.udp.guest.ask("recv");
        assert!(error.starts_with('E') && error != "EOF", "{error}");
        cast.udp.server.hears_nothing();

        scene.host("weir vif set /a --no-block").runs_silently();
        cast.new.guest.does(&cast.call);
        cast.new.server.ask("accept");
        cast.new.guest.talks_with(&mut cast.new.server);
    });
}

#[test]
fn every_block_stops_a_ping_and_spares_other_vifs() {
    in_both_families(|scene| {
        for kind in ["hold", "drop", "refuse"] {
            scene.host(&format!("weir vif add /{kind} --block={kind}")).run();
            let ping = scene.host(&format!("weir run --vif /{kind} -- ping -c1 -W0.3 $REMOTE")).outcome();
            assert!(ping.status.code() == Some(1) && ping.stdout.contains(" 0 received"), "{ping:#?}");
        }
        assert_eq!(ping_times(&scene.host("weir run --vif / -- ping -c1 $REMOTE").run()).len(), 1);
    });
}

#[test]
fn nobody_reaches_a_blocked_guest() {
    for kind in ["hold", "drop", "refuse"] {
        let scene = Scene::new();
        let (mut guest, mut client) = (scene.guest_with(&format!("--block={kind}")), scene.far_peer());
        guest.does("listen $ANY 7000");
        client.does("patience 0.5");
        // The host's kernel may answer the handshake.
        client.ask("connect $HOST 7000");
        guest.hears_nothing();
    }
}

#[test]
fn one_direction_can_be_held() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name it");
    let mut server = scene.server_for(&mut guest);
    scene.host("weir vif set it:/ --dir down --block").run();
    server.does("send down");
    guest.does("send up");
    server.answers("recv", "up");
    guest.hears_nothing();
    scene.host("weir vif set it:/ --no-block").run();
    guest.answers("recv", "down");
}

#[test]
fn kill_resets_connections_that_are_delayed_or_held() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--name it");
        for (place, policy) in
            [(Place::Far, "--delay 20ms"), (Place::Localhost, "--delay 20ms"), (Place::Far, "--block")]
        {
            let mut server = scene.peer_at(place);
            guest.connects_to(&mut server, place.address());
            scene
                .host(&format!("weir vif set it:/ {policy}; weir flows kill it:/ --match tcp"))
                .prints("killed 1 flow");
            server.answers("recv", "ECONNRESET");
            guest.answers("recv", "ECONNRESET");
            eventually("the flow has gone", || scene.listed("flows", "flows").is_empty());
        }
    });
}
