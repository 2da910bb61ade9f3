//! `--proxy`, through tinyproxy and microsocks.
//!
//! They run on far, and only they can resolve names: the host's resolver knows none of far's.

use crate::firewall::knock;
use crate::scene::{Peer, Scene, assert_one_message, assert_refused, eventually, in_both_families};

const KINDS: [(&str, u16); 2] = [("http", 3128), ("socks5", 1080)];

/// Both kinds on `$FAR`, for the user `me` with the password `se.cret`.
fn proxies(scene: &Scene) -> [Peer; 2] {
    scene.far("echo $REMOTE site.test other.test >far-hosts").run();
    let with_names = |command: &str| {
        scene.far(&format!("exec unshare -m sh -ec \"mount --bind far-hosts /etc/hosts; exec {command}\"")).start()
    };
    scene
        .far("printf 'Port 3128\\nListen %s\\nBasicAuth me se.cret\\nLogLevel Critical\\n' $FAR >tinyproxy.conf")
        .run();
    let both = ["tinyproxy -d -c tinyproxy.conf", "microsocks -i $FAR -p 1080 -u me -P se.cret"].map(with_names);
    eventually("the proxies listen", || scene.far("ss -Hlt 'sport 3128 or sport 1080'").run().lines().count() == 2);
    both
}

fn url(scene: &Scene, (scheme, port): (&str, u16), user: &str) -> String {
    format!("{scheme}://{user}{}", scene.endpoint("$FAR", port))
}

#[test]
fn connections_leave_through_the_proxy_by_name_or_address() {
    in_both_families(|scene| {
        let (_proxies, _resolver, mut server) = (proxies(scene), scene.name_service(""), scene.far_peer());
        server.does("listen $REMOTE 7000");
        for kind in KINDS {
            let mut guest = scene.guest_with(&format!("--proxy {}", url(scene, kind, "me:se%2Ecret@")));
            let stand_in = guest.ask("lookup site.test");
            assert!(stand_in.starts_with("198.18.") || stand_in.starts_with("198.19."), "{stand_in}");
            for host in ["site.test", "$REMOTE"] {
                guest.does(&format!("connect {host} 7000"));
                assert_ne!(server.ask("accept"), scene.expand("$HOST"));
                server.does("send welcome");
                guest.answers("recv", "welcome");
                guest.talks_with(&mut server);
            }
            guest.pours_into(&mut server, 2_000_000);
            assert_eq!(guest.exits().stderr, "");
        }
        scene.assert_seen("queries", "");
    });
}

#[test]
fn rules_come_before_the_proxy() {
    let scene = Scene::new();
    let (_proxies, _sites) = (proxies(&scene), scene.sites());
    for kind in KINDS {
        let mut guest = scene.guest_with(&format!("--allow site.test --proxy {}", url(&scene, kind, "me:se.cret@")));
        guest.answers("sh curl -sSk http://site.test https://site.test", "site.test site.test");
        guest.answers("lookup other.test", "EAI_NONAME");
        guest.answers("sh web.py http site.test other.test", "refused");
        guest.is_refused("$REMOTE 80");
        guest.is_refused(&format!("$FAR {}", kind.1));
    }
    scene.assert_seen("visits", "site.test");
}

#[test]
fn nothing_goes_direct_when_the_proxy_refuses_or_is_dead() {
    let scene = Scene::new();
    let (_proxies, mut server) = (proxies(&scene), scene.far_peer());
    server.does("listen $REMOTE 7000");
    server.does("udp $REMOTE 7000");
    let wrong = KINDS.map(|kind| [url(&scene, kind, "me:mistaken@"), url(&scene, kind, "")]).concat();
    for url in wrong.into_iter().chain(["http://me:mistaken@$FAR:9".into()]) {
        let mut guest = scene.guest_with(&format!("--proxy {url}"));
        guest.answers(&format!("sh {}", knock("$REMOTE", 7000)), "shut");
        let listings = scene.host("weir ls --json; weir flows --json; weir vif ls --json; weir log").run();
        let finished = guest.exits();
        assert_one_message(&finished, "proxy");
        assert!(!listings.contains("mistaken") && !finished.stderr.contains("mistaken"), "{listings} {finished:#?}");
    }

    let mut guest = scene.guest_with(&format!("--proxy {}", url(&scene, KINDS[1], "me:se.cret@")));
    guest.datagram_gets("$REMOTE 7000", "ECONNREFUSED");
    guest.datagram_gets("site.test 7000", "ECONNREFUSED");
    guest.answers("sh ping -nc1 $REMOTE | grep -o '0 received, +1 errors'", "0 received, +1 errors");
    guest.is_refused("site.test 7001");
    server.answers("waiting", "nobody");
    server.answers("hears_within 0", "nothing");
}

#[test]
fn the_environment_names_the_proxy_and_its_exceptions_and_the_command_sees_neither() {
    let scene = Scene::new();
    let (_proxies, _resolver) = (proxies(&scene), scene.name_service("proxy.test=$FAR"));
    let (mut server, mut host) = (scene.far_peer(), scene.host_peer());
    server.does("listen $ANY 7000");
    host.does("echo_service $LOOPBACK 7000");
    let variables = "HTTPS_PROXY=me:se.cret@proxy.test:3128 Ftp_Proxy=x NO_PROXY='.corp.test, 198.51.100.8/29'";
    let mut guest = scene.host(&format!("{variables} exec weir run --proxy env -- peer.py")).peer();
    guest.answers("sh env | grep -ci _proxy= || true", "0");
    for (host, client) in [("wiki.corp.test", "$HOST"), ("$ELSEWHERE", "$HOST"), ("site.test", "$REMOTE")] {
        guest.does(&format!("connect {host} 7000"));
        server.answers("accept", client);
    }
    guest.reaches("$LOOPBACK 7000");
    scene.assert_seen("queries", "proxy.test wiki.corp.test");
}

#[test]
fn a_tunnel_on_the_hosts_loopback_needs_no_rule_and_outlives_the_worker() {
    let scene = Scene::new();
    let (_resolver, _far) = (scene.name_service(""), scene.echoes(&["$REMOTE 7000"]));
    let _tunnel = scene.host("exec microsocks -i 127.0.0.1 -p 1080").start();
    eventually("the proxy listens", || !scene.host("ss -Hlt sport 1080").run().is_empty());
    let mut guest = scene.guest_with("--allow site.test --proxy socks5h://localhost");
    let stand_in = guest.ask("lookup site.test");
    guest.reaches("site.test 7000");
    scene.havoc().kills("worker");
    guest.is_echoed();
    guest.reaches(&format!("{stand_in} 7000"));
    guest.is_refused("$LOOPBACK 1080");
}

#[test]
fn a_proxy_that_cannot_be_used_stops_the_run() {
    let scene = Scene::new();
    let _resolver = scene.name_service("");
    for (line, word) in [
        ("weir run --proxy env", "https_proxy"),
        ("all_proxy=socks4://me:hidden@$FAR weir run --proxy env", "all_proxy: weir speaks no SOCKS4"),
        ("weir run --proxy https://me:hidden@$FAR", "http://"),
        ("weir run --proxy http://me:hidden@missing.test:3128", "cannot find the proxy missing.test"),
        ("no_proxy=$(seq -s, -f host%g.test 2000) weir run --proxy $FAR:3128", "NO_PROXY"),
    ] {
        let finished = scene.host(&format!("{line} -- echo ran")).outcome();
        assert_refused(&finished, word);
        assert!(!finished.stderr.contains("hidden"), "{finished:#?}");
    }
}

#[test]
fn allowing_a_proxy_as_a_plain_host_gets_a_warning() {
    let scene = Scene::new();
    let run =
        |rule| scene.host(&format!("https_proxy=http://proxy.test:8080 weir run --allow {rule} -- true")).outcome();
    assert_one_message(&run("proxy.test"), "--proxy env");
    assert_one_message(&run("localhost:1080"), "--proxy URL");
    assert_eq!(run("site.test:8080").stderr, "");
}

#[test]
fn the_proxy_gets_the_name_that_was_meant_and_never_an_address_as_a_name() {
    let scene = Scene::new();
    let (_proxies, _sites) = (proxies(&scene), scene.sites());
    scene.root("printf 'search svc.cluster.test cluster.test\\noptions ndots:5\\n' >/etc/resolv.conf").run();
    let mut guest = scene.guest_with(&format!("--proxy {}", url(&scene, KINDS[0], "me:se.cret@")));
    guest.answers("sh curl -sS http://site.test", "site.test");
    guest.answers("lookup $REMOTE.", "EAI_NONAME");
}

#[test]
fn a_proxy_of_the_other_kind_is_named_as_such() {
    let scene = Scene::new();
    let _proxies = proxies(&scene);
    let finished = scene.host("weir run --proxy socks5://$FAR:3128 -- curl -s http://site.test").outcome();
    assert_one_message(&finished, "does not answer as one of its kind");
}
