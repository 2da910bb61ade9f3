//! The host's addresses and routes change under a running guest.

use crate::scene::{as_native, as_native_in_both_families};

#[test]
fn a_guest_started_offline_works_once_the_uplink_appears() {
    as_native_in_both_families(|scene| {
        scene.root("ip address flush dev eth0; ip link set eth0 down").run();
        let mut guest = scene.guest();
        guest.answers("connect $REMOTE 7000", "ENETUNREACH");

        scene
            .root(
                "ip link set eth0 up
                 ip address add $HOST/$PREFIX dev eth0
                 ip $IP route add default via $FAR",
            )
            .run();
        guest.soon_answers("source_for $REMOTE", "$HOST");
        let mut server = scene.server_for(&mut guest);
        guest.talks_with(&mut server);
    });
}

#[test]
fn a_guest_loses_the_network_with_the_host_and_regains_it() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        let mut newcomer = scene.guest();
        scene.root("ip $IP route del default").run();
        newcomer.soon_answers("connect $REMOTE 7001", "ENETUNREACH");

        scene.root("ip $IP route add default via $FAR").run();
        newcomer.soon_answers("connect $REMOTE 7001", "ECONNREFUSED");
        guest.talks_with(&mut server);
    });
}

#[test]
fn new_connections_use_the_address_of_a_new_wifi() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        scene
            .root(
                "ip address del $HOST/$PREFIX dev eth0
                 ip address add $SPARE/$PREFIX dev eth0
                 ip $IP route replace default via $FAR",
            )
            .run();
        guest.soon_answers("source_for $REMOTE", "$SPARE");
        guest.does("connect $REMOTE 7000");
        server.answers("accept", "$SPARE");
        guest.talks_with(&mut server);
    });
}

#[test]
fn new_connections_take_a_vpn_and_old_ones_go_on() {
    as_native_in_both_families(|scene| {
        let (mut old, mut old_server) = scene.connection();
        let (mut guest, mut server) = (scene.guest(), scene.far_peer());
        server.does("listen $ELSEWHERE 7000");

        let vpn = scene.add_vpn();
        scene.root(&format!("ip route add $ELSEWHERE via {}", vpn.far)).run();
        guest.soon_answers("source_for $ELSEWHERE", vpn.host);
        guest.does("connect $ELSEWHERE 7000");
        server.answers("accept", vpn.host);
        guest.talks_with(&mut server);
        old.talks_with(&mut old_server);
    });
}

#[test]
fn an_ipv6_only_host_has_ipv6_only_guests() {
    as_native(|scene| {
        scene.root("ip -4 address flush dev eth0; echo nameserver 2001:db8:1::2 >/etc/resolv.conf").run();
        let _resolver = scene.far("resolver.py 2001:db8:1::2 2001:db8:2::7").peer();
        let (mut guest, mut server) = (scene.guest(), scene.far_peer());
        guest.answers("connect 198.51.100.7 7000", "ENETUNREACH");
        guest.answers("lookup site.test", "2001:db8:2::7");

        server.does("listen 2001:db8:2::7 7000");
        guest.does("connect 2001:db8:2::7 7000");
        server.answers("accept", "2001:db8:1::1");
        guest.talks_with(&mut server);
    });
}

#[test]
fn a_host_with_ipv6_turned_off_still_serves_ipv4() {
    as_native(|scene| {
        scene.root("echo 1 | tee /proc/sys/net/ipv6/conf/*/disable_ipv6").run();
        let (mut guest, mut server) = scene.connection();
        guest.talks_with(&mut server);
        let error = guest.ask("connect 2001:db8:2::7 7000");
        assert!(["EADDRNOTAVAIL", "ENETUNREACH"].contains(&&*error), "{error}");
    });
}
