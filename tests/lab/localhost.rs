//! With no flag, the guest and the host share their ports.

use crate::scene::{as_native, as_native_in_both_families};

/// Where a server binds, and where its client on the same machine then calls.
const ADDRESSES: [(&str, &str); 4] =
    [("$LOOPBACK", "$LOOPBACK"), ("$ANY", "$LOOPBACK"), ("$HOST", "$HOST"), ("$ANY", "$HOST")];

#[test]
fn the_guest_reaches_the_hosts_tcp_services() {
    as_native_in_both_families(|scene| {
        // The services start later than the guest.
        let (mut guest, mut service) = (scene.guest(), scene.host_peer());
        for (port, (bound, called)) in (7000..).zip(ADDRESSES) {
            service.does(&format!("listen {bound} {port}"));
            guest.does(&format!("connect {called} {port}"));
            service.answers("accept", called);
            guest.pours_into(&mut service, 1_000_000);
            service.pours_into(&mut guest, 1_000_000);
        }
    });
}

#[test]
fn the_host_reaches_a_guest_straight_after_it_listens() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut client) = (scene.guest(), scene.host_peer());
        for (port, (bound, called)) in (7000..7020).zip(ADDRESSES.iter().cycle()) {
            guest.does(&format!("listen {bound} {port}"));
            client.does(&format!("connect {called} {port}"));
            guest.answers("accept", called);
            client.talks_with(&mut guest);
        }
    });
}

#[test]
fn the_guest_reaches_the_hosts_udp_services() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut service) = (scene.guest(), scene.host_peer());
        for (port, (bound, called)) in (7000..).zip(ADDRESSES) {
            service.does(&format!("udp {bound} {port}"));
            guest.does("udp $ANY 0");
            guest.does(&format!("sendto {called} {port} question"));
            service.answers("recvfrom", &format!("question from {called}"));
            service.does("reply answer");
            guest.answers("recvfrom", &format!("answer from {called}"));
        }
    });
}

#[test]
fn the_host_reaches_a_guests_udp_port_straight_after_it_binds() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut client) = (scene.guest(), scene.host_peer());
        for (port, (bound, called)) in (7000..).zip(ADDRESSES) {
            client.does("udp $ANY 0");
            guest.does(&format!("udp {bound} {port}"));
            client.does(&format!("sendto {called} {port} question"));
            guest.answers("recvfrom", &format!("question from {called}"));
            guest.does("reply answer");
            client.answers("recvfrom", &format!("answer from {called}"));
        }
    });
}

#[test]
fn a_port_that_nobody_has_refuses() {
    as_native_in_both_families(|scene| {
        let mut guest = scene.guest();
        for address in ["$LOOPBACK", "$HOST"] {
            guest.answers(&format!("connect {address} 7000"), "ECONNREFUSED");
            guest.does("udp $ANY 0");
            guest.does(&format!("aim {address} 7000"));
            guest.does("send hello");
            guest.answers("recv", "ECONNREFUSED");
        }
    });
}

#[test]
fn a_port_that_is_busy_on_the_host_is_busy_for_the_guest() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut service) = (scene.guest(), scene.host_peer());
        for bind in ["listen", "udp"] {
            service.does(&format!("{bind} $LOOPBACK 7000"));
            guest.answers(&format!("{bind} $LOOPBACK 7000"), "EADDRINUSE");
            guest.answers(&format!("{bind} $ANY 7000"), "EADDRINUSE");
            service.does("close");
            guest.does(&format!("{bind} $LOOPBACK 7000"));
        }
    });
}

#[test]
fn a_guests_port_is_busy_on_the_host_until_the_guest_closes_it() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut service) = (scene.guest(), scene.host_peer());
        for bind in ["listen $LOOPBACK 7000", "udp $LOOPBACK 7000"] {
            guest.does(bind);
            service.answers(bind, "EADDRINUSE");
            guest.does("close");
            service.soon_answers(bind, "ok");
        }
    });
}

#[test]
fn a_guest_can_bind_a_port_again_straight_after_closing_it() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut client) = (scene.guest(), scene.host_peer());
        for _ in 0..10 {
            guest.does("close");
            guest.does("udp $LOOPBACK 7000");
            guest.does("listen $LOOPBACK 7000");
        }
        client.does("connect $LOOPBACK 7000");
        guest.answers("accept", "$LOOPBACK");
    });
}

#[test]
fn a_port_that_the_kernel_chose_is_reachable_from_the_host() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut client) = (scene.guest(), scene.host_peer());
        guest.does("listen $LOOPBACK 0");
        client.does(&format!("connect $LOOPBACK {}", guest.number("port")));
        guest.answers("accept", "$LOOPBACK");
        client.talks_with(&mut guest);

        guest.does("udp $LOOPBACK 0");
        client.does("udp $LOOPBACK 0");
        client.does(&format!("sendto $LOOPBACK {} hello", guest.number("port")));
        guest.answers("recvfrom", "hello from $LOOPBACK");
    });
}

#[test]
fn a_listener_on_loopback_is_hidden_from_the_network_and_a_wildcard_is_not() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut client) = (scene.guest(), scene.far_peer());
        guest.does("listen $LOOPBACK 7000");
        client.answers("connect $HOST 7000", "ECONNREFUSED");
        guest.does("listen $ANY 7001");
        client.does("connect $HOST 7001");
        guest.answers("accept", "$FAR");
    });
}

#[test]
fn an_ipv6_listener_takes_ipv4_unless_it_says_not_to() {
    as_native(|scene| {
        let (mut guest, mut client) = (scene.guest(), scene.host_peer());
        guest.does("listen :: 7000 v6only=0");
        client.does("connect 127.0.0.1 7000");
        guest.answers("accept", "::ffff:127.0.0.1");

        guest.does("listen :: 7001 v6only=1");
        client.answers("connect 127.0.0.1 7001", "ECONNREFUSED");
        guest.does("listen 0.0.0.0 7001");
    });
}

#[test]
fn a_privileged_port_is_refused_to_an_ordinary_user() {
    as_native(|scene| scene.guest().answers("listen $ANY 80", "EACCES"));
}

#[test]
fn a_guest_reaches_its_own_listener() {
    as_native_in_both_families(|scene| {
        let mut guest = scene.guest();
        for (port, (bound, called)) in (7000..).zip(ADDRESSES) {
            guest.does(&format!("listen {bound} {port}"));
            guest.does(&format!("connect {called} {port}"));
            guest.does("send hello");
            guest.answers("accept", called);
            guest.answers("recv", "hello");
        }
    });
}

#[test]
fn two_guests_meet_on_localhost() {
    as_native_in_both_families(|scene| {
        let (mut server, mut client) = (scene.guest(), scene.guest());
        server.does("listen $LOOPBACK 7000");
        client.does("connect $LOOPBACK 7000");
        server.answers("accept", "$LOOPBACK");
        client.talks_with(&mut server);
        client.does("reset");
        server.answers("recv", "ECONNRESET");
    });
}

#[test]
fn pythons_web_server_is_reachable_as_localhost() {
    as_native(|scene| {
        scene.host("echo hello >index.html").run();
        let mut server = scene.host("$WEIR python3 -um http.server").start();
        assert!(server.answer().starts_with("Serving HTTP"));
        scene.host("curl -fsS http://localhost:8000/").prints("hello");
    });
}
