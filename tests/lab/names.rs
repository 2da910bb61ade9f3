//! Host lookups, whatever the host's resolver is at that moment.

use crate::scene::{Scene, as_native, as_native_in_both_families};

fn use_resolver(scene: &Scene, address: &str) {
    scene.root(&format!("echo nameserver {address} >/etc/resolv.conf")).run();
}

#[test]
fn a_name_resolves_and_a_missing_one_does_not() {
    as_native_in_both_families(|scene| {
        let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
        use_resolver(scene, "$FAR");
        let mut guest = scene.guest();
        guest.answers("lookup site.test", "$REMOTE");
        guest.answers("lookup missing.test", "EAI_NONAME");
    });
}

#[test]
fn an_answer_too_long_for_udp_comes_over_tcp() {
    as_native_in_both_families(|scene| {
        let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
        use_resolver(scene, "$FAR");
        scene.guest().answers("count_addresses long.test", "200");
    });
}

#[test]
fn a_stub_on_the_hosts_loopback_answers_over_udp_and_tcp() {
    as_native_in_both_families(|scene| {
        let stub = scene.pick("127.0.0.53", "::1");
        let _resolver = scene.root(&format!("resolver.py {stub} $REMOTE")).peer();
        use_resolver(scene, stub);
        let mut guest = scene.guest();
        guest.answers("lookup site.test", "$REMOTE");
        guest.answers("count_addresses long.test", "200");
    });
}

#[test]
fn resolv_conf_may_link_into_the_directory_of_systemd_resolved() {
    as_native(|scene| {
        let _resolver = scene.root("resolver.py 127.0.0.53 $REMOTE").peer();
        scene
            .root(
                "mkdir -p /run/systemd/resolve
                 echo nameserver 127.0.0.53 >/run/systemd/resolve/stub-resolv.conf
                 ln -sf ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf",
            )
            .run();
        let mut guest = scene.guest();
        guest.answers("lookup site.test", "$REMOTE");

        let _next = scene.far("resolver.py $FAR $ELSEWHERE").peer();
        scene.root("cd /run/systemd/resolve; echo nameserver $FAR >new; mv new stub-resolv.conf").run();
        guest.soon_answers("lookup site.test", "$ELSEWHERE");
    });
}

#[test]
fn a_dangling_resolv_conf_means_localhost_until_its_target_appears() {
    as_native(|scene| {
        let _local = scene.root("resolver.py 127.0.0.1 $REMOTE").peer();
        let _far = scene.far("resolver.py $FAR $ELSEWHERE").peer();
        scene.root("ln -sf /run/later/resolv.conf /etc/").run();
        let mut guest = scene.guest();
        guest.answers("lookup site.test", "$REMOTE");

        scene.root("mkdir /run/later; echo nameserver $FAR >/run/later/resolv.conf").run();
        guest.soon_answers("lookup site.test", "$ELSEWHERE");
    });
}

#[test]
fn lookups_follow_a_resolv_conf_that_is_rewritten_or_replaced() {
    as_native(|scene| {
        let _first = scene.far("resolver.py $FAR 203.0.113.1").peer();
        let _second = scene.far("resolver.py $REMOTE 203.0.113.2").peer();
        let mut guest = scene.guest();
        guest.answers("lookup site.test", "203.0.113.1");

        use_resolver(scene, "$REMOTE");
        guest.soon_answers("lookup site.test", "203.0.113.2");

        scene.root("echo nameserver $FAR >/etc/new; mv /etc/new /etc/resolv.conf").run();
        guest.soon_answers("lookup site.test", "203.0.113.1");
    });
}

#[test]
fn a_name_in_etc_hosts_needs_no_resolver() {
    as_native_in_both_families(|scene| {
        scene.root("echo $REMOTE printer >>/etc/hosts").run();
        scene.guest().answers("lookup printer", "$REMOTE");
    });
}

#[test]
fn lookups_use_dns_where_nsswitch_names_only_resolve() {
    let scene = Scene::new();
    let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
    scene.root("sed -i 's/dns/resolve [!UNAVAIL=return]/' /etc/nsswitch.conf").run();
    scene.guest().answers("lookup site.test", "$REMOTE");
    scene.host("weir run -- id -un").prints("user");
    scene.host("grep -c resolve /etc/nsswitch.conf").prints("1");
}

#[test]
fn lookups_cannot_go_round_us_through_a_daemons_socket() {
    for socket in ["/run/nscd/socket", "/run/systemd/resolve/io.systemd.Resolve"] {
        let scene = Scene::new();
        let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
        scene.root("mkdir -p /run/nscd /run/systemd/resolve").run();
        let mut daemon = scene.root("peer.py").peer();
        daemon.does(&format!("listen_unix {socket}"));
        // Or the lab's own `setpriv` would wait for nscd's answers.
        daemon.does("hang_up_on_clients");

        let mut guest = scene.guest();
        guest.answers(&format!("connect_unix {socket}"), "unreachable");
        guest.answers("lookup site.test", "$REMOTE");
        scene.host("weir run -- id -un").prints("user");
    }
}
