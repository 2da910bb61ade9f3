//! `--source`, `--interface` and `--dns`.

use crate::scene::{Scene, Vpn, assert_refused, in_both_families};

#[test]
fn traffic_leaves_from_the_source_address() {
    in_both_families(|scene| {
        scene.root("ip address add $SPARE/$PREFIX dev eth0").run();
        let mut server = scene.far_peer();
        // One of the two is not the kernel's own choice.
        for source in ["$HOST", "$SPARE"] {
            let mut guest = scene.guest_with(&format!("--source {source}"));
            server.does("listen $REMOTE 7000 reuseaddr=1");
            guest.does("connect $REMOTE 7000");
            server.answers("accept", source);

            server.does("udp $REMOTE 7000");
            guest.does("udp $ANY 0");
            guest.does("sendto $REMOTE 7000 hello");
            server.answers("recvfrom", &format!("hello from {source}"));
            server.does("close");
        }
    });
}

#[test]
fn listeners_bind_to_the_source_address() {
    in_both_families(|scene| {
        scene.root("ip address add $SPARE/$PREFIX dev eth0").run();
        let (mut guest, mut client) = (scene.guest_with("--source $SPARE"), scene.far_peer());
        guest.does("listen $ANY 7000");
        client.answers("connect $HOST 7000", "ECONNREFUSED");
        client.does("connect $SPARE 7000");
        guest.answers("accept", "$FAR");
    });
}

#[test]
fn a_source_that_the_host_lacks_is_refused() {
    in_both_families(|scene| {
        let run = scene.host("weir run --source $SPARE -- echo started");
        assert_refused(&run.outcome(), &scene.expand("$SPARE"));
    });
}

/// Adds a second way to far, which the host does not prefer.
fn add_spare_uplink(scene: &Scene) -> Vpn {
    let vpn = scene.add_vpn();
    let route = format!("ip $IP route add default via {} metric 2000", vpn.far);
    scene.root(&route).run();
    vpn
}

#[test]
fn traffic_leaves_by_the_interface() {
    in_both_families(|scene| {
        let vpn = add_spare_uplink(scene);
        scene.far_firewall("iifname eth0 drop");
        let (mut guest, mut server) = (scene.guest_with("--interface vpn0"), scene.far_peer());
        server.does("listen $REMOTE 7000");
        guest.does("connect $REMOTE 7000");
        server.answers("accept", vpn.host);
        guest.talks_with(&mut server);

        server.does("udp $REMOTE 7000");
        guest.does("udp $ANY 0");
        guest.does("sendto $REMOTE 7000 hello");
        server.answers("recvfrom", &format!("hello from {}", vpn.host));
    });
}

#[test]
fn nothing_leaves_another_way_while_the_interface_is_down_or_gone() {
    in_both_families(|scene| {
        add_spare_uplink(scene);
        scene.far_firewall("iifname eth0 th dport 7000 counter");
        let mut guest = scene.guest_with("--interface vpn0");
        guest.does("patience 1");
        for outage in ["ip link set vpn0 down", "ip link del vpn0"] {
            scene.root(outage).run();
            assert_ne!(guest.ask("connect $REMOTE 7000"), "ok");
            guest.does("udp $ANY 0");
            // Sending may fail or vanish. Waiting for a reply gives a leak time to show.
            guest.ask("sendto $REMOTE 7000 secret");
            guest.answers("recv", "no answer");
        }
        scene.far("nft list ruleset | grep -o 'packets [0-9]*'").prints("packets 0");
    });
}

#[test]
fn a_guest_started_while_the_interface_is_down_works_once_it_is_up() {
    in_both_families(|scene| {
        let vpn = add_spare_uplink(scene);
        scene.root("ip link set vpn0 down").run();
        let (mut guest, mut server) = (scene.guest_with("--interface vpn0"), scene.far_peer());
        server.does("listen $REMOTE 7000");
        guest.does("patience 1");
        assert_ne!(guest.ask("connect $REMOTE 7000"), "ok");
        server.answers("waiting", "nobody");

        scene
            .root(&format!(
                "ip link set vpn0 up
                 ip address replace {}/$PREFIX dev vpn0
                 ip $IP route add default via {} metric 2000",
                vpn.host, vpn.far
            ))
            .run();
        guest.soon_answers("connect $REMOTE 7000", "ok");
        server.answers("accept", vpn.host);
    });
}

#[test]
fn the_named_resolver_replaces_the_hosts() {
    in_both_families(|scene| {
        let _usual = scene.far("resolver.py 192.0.2.2 203.0.113.1").peer();
        let _named = scene.far("resolver.py $REMOTE $ELSEWHERE").peer();
        let mut guest = scene.guest_with("--dns $REMOTE");
        guest.answers("lookup site.test", "$ELSEWHERE");
        guest.answers("count_addresses long.test", "200");
        scene.host_peer().answers("lookup site.test", "203.0.113.1");
    });
}

#[test]
fn the_named_resolver_stays_when_the_host_replaces_resolv_conf() {
    let scene = Scene::new();
    let _usual = scene.far("resolver.py $FAR 203.0.113.1").peer();
    let _named = scene.far("resolver.py $REMOTE $ELSEWHERE").peer();
    let mut guest = scene.guest_with("--dns $REMOTE");
    scene.root("echo nameserver $FAR >/etc/new; mv /etc/new /etc/resolv.conf").run();
    guest.answers("lookup site.test", "$ELSEWHERE");
}
