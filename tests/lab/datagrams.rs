//! UDP and ICMP between a guest and the far host.

use crate::scene::{Peer, Scene, as_native_in_both_families};

/// A guest's socket that is connected to a far one.
fn pair(scene: &Scene) -> (Peer, Peer) {
    let (mut guest, mut server) = (scene.guest(), scene.far_peer());
    server.does("udp $REMOTE 7000");
    guest.does("udp $ANY 0");
    guest.does("aim $REMOTE 7000");
    (guest, server)
}

#[test]
fn datagrams_from_empty_to_the_largest_arrive_whole_both_ways() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = pair(scene);
        server.begins("echo_datagram_sizes");
        guest.does("try_datagram_sizes");
        server.ends_with("ok");
    });
}

#[test]
fn a_datagram_that_may_not_be_fragmented_must_fit_the_link() {
    as_native_in_both_families(|scene| {
        let (mut guest, _server) = pair(scene);
        let fits = scene.pick(1472, 1452);
        guest.does("set mtu_discover=2");
        guest.does(&format!("send_zeros {fits}"));
        guest.answers(&format!("send_zeros {}", fits + 1), "EMSGSIZE");
    });
}

#[test]
fn a_datagram_arrives_though_its_sender_exits_at_once() {
    as_native_in_both_families(|scene| {
        let mut server = scene.far_peer();
        server.does("udp $REMOTE 7000");
        scene.host("$WEIR bash -c 'printf goodbye >/dev/udp/$REMOTE/7000'").run();
        server.answers("recvfrom", "goodbye from $HOST");
    });
}

#[test]
fn two_peers_see_one_socket_at_the_same_port() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = (scene.guest(), scene.far_peer());
        guest.does("udp $ANY 0");
        let seen = [("$REMOTE", 7000), ("$ELSEWHERE", 7001)].map(|(address, port)| {
            server.does(&format!("udp {address} {port}"));
            guest.does(&format!("sendto {address} {port} hello"));
            server.answers("recvfrom", "hello from $HOST");
            server.does("reply welcome");
            guest.answers("recvfrom", &format!("welcome from {address}"));
            server.number("sender_port")
        });
        assert_eq!(seen[0], seen[1]);
    });
}

#[test]
fn a_third_party_reaches_the_port_that_a_stun_server_saw() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut far) = (scene.guest(), scene.far_peer());
        far.does("udp $REMOTE 3478");
        guest.does("udp $ANY 0");
        guest.does("sendto $REMOTE 3478 hello");
        far.answers("recvfrom", "hello from $HOST");
        let port = far.number("sender_port");

        far.does("udp $ELSEWHERE 0");
        far.does(&format!("sendto $HOST {port} call"));
        guest.answers("recvfrom", "call from $ELSEWHERE");
    });
}

#[test]
fn a_closed_port_refuses() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = pair(scene);
        server.does("close");
        guest.does("send hello");
        guest.answers("recv", "ECONNREFUSED");

        server.does("udp $REMOTE 7000");
        guest.does("send again");
        server.answers("recvfrom", "again from $HOST");
    });
}

#[test]
fn an_icmp_error_reaches_the_error_queue_with_its_sender() {
    as_native_in_both_families(|scene| {
        scene.far_firewall("reject with icmpx host-unreachable");
        let mut guest = scene.guest();
        guest.does("udp $ANY 0 recverr=1");
        guest.does("sendto $FAR 7000 hello");
        guest.answers("recv_error", "EHOSTUNREACH from $FAR");
    });
}

#[test]
fn a_traceroute_probe_expires_at_the_first_router() {
    as_native_in_both_families(|scene| {
        scene.far("echo 1 | tee /proc/sys/net/ipv[46]/conf/all/forwarding").run();
        let beyond = scene.pick("203.0.113.1", "2001:db8:3::1");
        let mut guest = scene.guest();
        guest.does("udp $ANY 0 recverr=1 ttl=1");
        guest.does(&format!("sendto {beyond} 33434 probe"));
        guest.answers("recv_error", "EHOSTUNREACH from $FAR");
    });
}

#[test]
fn ttl_and_tos_are_kept_both_ways() {
    // 184 is expedited forwarding, and 2 is ECT(0).
    let fields = [("ttl", "7"), ("tos", "184"), ("tos", "2")];
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = (scene.guest(), scene.far_peer());
        for (port, (field, value)) in (7000..).zip(fields) {
            let options = format!("{field}={value} recv{field}=1");
            server.does(&format!("udp $FAR {port} {options}"));
            guest.does(&format!("udp $ANY 0 {options}"));
            guest.does(&format!("sendto $FAR {port} out"));
            server.answers("recvfrom", "out from $HOST");
            server.answers("header_field", value);
            let guest_port = server.number("sender_port");
            server.does(&format!("sendto $HOST {guest_port} back"));
            guest.answers("recvfrom", "back from $FAR");
            guest.answers("header_field", value);
        }
    });
}

#[test]
fn ping_is_answered_at_any_size() {
    as_native_in_both_families(|scene| {
        for size in [56, 4000] {
            let ping = format!("$WEIR ping -n -c2 -i0.2 -w30 -s{size} $REMOTE");
            let report = scene.host(&ping).run();
            let reply = scene.expand(&format!("{} bytes from $REMOTE", size + 8));
            assert!(report.matches(&reply).count() >= 2, "{report}");
            assert!(!report.contains("wrong data"), "{report}");
            assert!(!report.contains("DUP"), "{report}");
        }
    });
}

#[test]
fn ping_is_not_answered_for_a_silent_host() {
    as_native_in_both_families(|scene| {
        scene.far_firewall("drop");
        let ping = scene.host("$WEIR ping -n -c1 -W0.5 $FAR").outcome();
        assert!(ping.stdout.contains(" 0 received"), "{ping:#?}");
    });
}
