//! `--allow` and `--deny`.

use serde_json::json;

use crate::scene::{Peer, Scene, assert_one_message, assert_refused, in_both_families};

impl Scene {
    /// Makes a resolver on far the host's. Every name is `$REMOTE`, but for these `NAME=VALUE`.
    #[track_caller]
    pub fn name_service(&self, names: &str) -> Peer {
        self.root("echo nameserver $FAR >/etc/resolv.conf").run();
        self.far(&format!("exec resolver.py $FAR $REMOTE {names} --log queries")).peer()
    }

    /// HTTP and HTTPS on `$REMOTE`, for any name.
    #[track_caller]
    pub fn sites(&self) -> Peer {
        self.far("exec web.py serve $REMOTE").peer()
    }

    /// TCP and UDP echoes on far, each at `ADDRESS PORT`.
    #[track_caller]
    pub fn echoes(&self, places: &[&str]) -> Peer {
        let mut far = self.far_peer();
        places.iter().for_each(|place| far.does(&format!("echo_service {place}")));
        far
    }

    /// Requires that a log of `queries` or `visits` has just these names.
    #[track_caller]
    pub fn assert_seen(&self, log: &str, names: &str) {
        self.host(&format!("sort -u {log} | xargs")).prints(names);
    }
}

impl Peer {
    /// Requires that the connection or conversation that was opened last has an echo.
    #[track_caller]
    pub fn is_echoed(&mut self) {
        self.does("send hello");
        self.answers("recv", "hello");
    }

    #[track_caller]
    pub fn reaches(&mut self, place: &str) {
        self.does(&format!("connect {place}"));
        self.is_echoed();
    }

    #[track_caller]
    pub fn is_refused(&mut self, place: &str) {
        self.answers(&format!("connect {place}"), "ECONNREFUSED");
    }

    /// Requires this answer to a datagram: `hello` from an echo, or an error.
    #[track_caller]
    pub fn datagram_gets(&mut self, place: &str, answer: &str) {
        self.does("udp $ANY 0");
        self.does(&format!("aim {place}"));
        self.does("send hello");
        self.answers("recv", answer);
    }
}

/// A shell line that prints whether a TCP connection can be made. Unlike a peer's, it takes names in both families.
pub fn knock(host: &str, port: u16) -> String {
    format!("timeout 20 bash -c 'if (: </dev/tcp/{host}/{port}) 2>/dev/null; then echo open; else echo shut; fi'")
}

#[test]
fn an_allow_list_holds_for_connections_datagrams_and_pings() {
    in_both_families(|scene| {
        let _far = scene.echoes(&["$REMOTE 7000", "$REMOTE 7001", "$REMOTE 7002", "$ELSEWHERE 7000"]);
        let (both, tcp) = (scene.endpoint("$REMOTE", 7000), scene.endpoint("$REMOTE", 7001));
        let mut guest = scene.guest_with(&format!("--allow {both} --allow {tcp}/tcp --allow $FAR"));
        guest.reaches("$REMOTE 7000");
        guest.reaches("$REMOTE 7001");
        guest.is_refused("$REMOTE 7002");
        guest.is_refused("$ELSEWHERE 7000");
        guest.datagram_gets("$REMOTE 7000", "hello");
        guest.datagram_gets("$REMOTE 7001", "ECONNREFUSED");
        guest.datagram_gets("$ELSEWHERE 7000", "ECONNREFUSED");
        guest.does("sh ping -c1 $FAR >/dev/null");
        guest.answers("sh ping -c1 $REMOTE | grep -o '0 received, +1 errors'", "0 received, +1 errors");
    });
}

#[test]
fn a_lookup_of_another_name_never_leaves_the_host() {
    in_both_families(|scene| {
        let _resolver = scene.name_service("");
        let mut guest = scene.guest_with("--allow site.test:443 --allow '*.Wild.test.' --allow long.test");
        guest.answers("lookup SITE.test", "$REMOTE");
        guest.answers("lookup a.b.wild.test", "$REMOTE");
        guest.answers("count_addresses long.test", "200");
        for name in ["other.test", "wild.test", "below.site.test"] {
            guest.answers(&format!("lookup {name}"), "EAI_NONAME");
        }
        let over_tcp = "sh RES_OPTIONS=use-vc getent hosts";
        guest.answers(&format!("{over_tcp} tcp.wild.test"), "$REMOTE tcp.wild.test");
        guest.answers(&format!("{over_tcp} secret.test"), "failed:");
        scene.assert_seen("queries", "a.b.wild.test long.test site.test tcp.wild.test");
    });
}

#[test]
fn a_name_opens_its_addresses_however_it_was_looked_up() {
    in_both_families(|scene| {
        let _resolver = scene.name_service("tcp.test=$ELSEWHERE");
        let _far = scene.echoes(&["$REMOTE 7000", "$ELSEWHERE 7000", "$FAR 7000"]);
        scene.root("echo $FAR printer >>/etc/hosts").run();
        let mut guest = scene.guest_with("--allow site.test:7000 --allow tcp.test --allow printer");
        guest.is_refused("$REMOTE 7000");
        guest.answers("lookup site.test", "$REMOTE");
        guest.reaches("$REMOTE 7000");
        guest.datagram_gets("$REMOTE 7000", "hello");
        guest.does("sh RES_OPTIONS=use-vc getent hosts tcp.test >/dev/null");
        guest.reaches("$ELSEWHERE 7000");
        guest.reaches("$FAR 7000");
    });
}

#[test]
fn an_allowed_name_does_not_open_the_loopback_or_a_private_address() {
    in_both_families(|scene| {
        let private = scene.pick("10.1.2.3", "fd00::3");
        scene.far(&format!("ip address add {private} dev lo")).run();
        let _resolver = scene.name_service(&format!("home.test=$LOOPBACK inner.test={private}"));
        let _far = scene.echoes(&[&format!("{private} 7000")]);
        let mut host = scene.host_peer();
        host.does("echo_service $LOOPBACK 7000");
        let knocks = format!("{}; {}", knock("home.test", 7000), knock("inner.test", 7000));
        let run = |more: &str| scene.host(&format!("weir run --allow '*.test' {more} -- bash <<'END'\n{knocks}\nEND"));

        let refused = run("").outcome();
        assert_eq!(refused.stdout, "shut\nshut\n");
        assert!(refused.stderr.contains(&format!("--allow {}", scene.endpoint(private, 7000))), "{refused:#?}");
        run(&format!("--allow localhost:7000 --allow {private}")).prints("open\nopen");
    });
}

#[test]
fn an_alias_works_and_another_site_on_its_address_does_not() {
    in_both_families(|scene| {
        let (_resolver, _sites) = (scene.name_service("www.test=edge.cdn.test"), scene.sites());
        let mut guest = scene.guest_with("--allow www.test");
        for scheme in ["http", "https"] {
            guest.answers(&format!("sh curl -sSk {scheme}://www.test"), "www.test");
            let other = format!("sh curl -sk --connect-to ::www.test: {scheme}://other.test || echo refused");
            guest.answers(&other, "refused");
        }
        scene.assert_seen("visits", "www.test");
        let said = guest.exits().stderr;
        assert!(said.contains("--allow other.test:80\n") && said.contains("--allow other.test:443\n"), "{said}");
    });
}

#[test]
fn a_name_is_found_however_its_bytes_are_split() {
    let scene = Scene::new();
    let (_resolver, _sites) = (scene.name_service(""), scene.sites());
    for flags in ["--allow site.test", "--deny other.test"] {
        let mut guest = scene.guest_with(flags);
        guest.answers("sh web.py tls site.test site.test", "TLSv1.3");
        guest.answers("sh web.py tls site.test other.test", "refused");
        guest.answers("sh web.py http site.test other.test", "refused");
        guest.answers("sh web.py http site.test site.test site.test other.test", "site.test site.test refused");
    }
    scene.assert_seen("visits", "site.test");
}

#[test]
fn a_request_that_is_cut_short_does_not_slip_its_host_through() {
    let scene = Scene::new();
    let (_resolver, _sites) = (scene.name_service(""), scene.sites());
    scene.host("web.py cut site.test native.test").prints("HTTP/1.1");
    scene.host("weir run --allow site.test -- web.py cut site.test other.test").prints("refused");
    scene.assert_seen("visits", "native.test");
}

#[test]
fn streams_pass_whole_under_name_rules() {
    let scene = Scene::new();
    let (_resolver, _sites, _far) = (scene.name_service(""), scene.sites(), scene.echoes(&["$REMOTE 7000"]));
    let mut guest = scene.guest_with("--allow site.test");
    guest.does("connect site.test 7000");
    guest.answers("pour_and_drain 5000000", "5000000 bytes, EOF");
    guest.does("sh head -c 3000000 /dev/urandom >body");
    let upload = "sh curl -sSk -H Expect: --data-binary @body http://site.test/[1-2] https://site.test/[1-2]";
    guest.answers(upload, "site.test site.test site.test site.test");
}

#[test]
fn quic_is_refused_quietly_under_name_rules() {
    in_both_families(|scene| {
        let (_resolver, _far) = (scene.name_service(""), scene.echoes(&["$REMOTE 443", "$REMOTE 8443"]));
        for port in [443, 8443] {
            let line = format!("weir run --allow site.test --fail-on-refusal -- web.py quic site.test {port} 2>&1");
            scene.host(&line).prints("refused");
        }
        scene.host("weir run --allow site.test:443/udp -- web.py quic site.test 443").prints("1200");
        scene.host("weir run --allow $REMOTE -- web.py quic $REMOTE 443").prints("1200");
    });
}

#[test]
fn a_child_only_narrows_its_parent_and_deny_wins() {
    let scene = Scene::new();
    let _far = scene.echoes(&["$REMOTE 7000", "$REMOTE 7001", "$REMOTE 7002", "$ELSEWHERE 7000"]);
    scene.host("weir vif add /ci --allow $REMOTE --deny '*:7001'").run();
    let mut guest = scene.guest_with("--vif /ci --allow $REMOTE:7000-7001 --allow $ELSEWHERE");
    guest.reaches("$REMOTE 7000");
    for place in ["$REMOTE 7001", "$REMOTE 7002", "$ELSEWHERE 7000"] {
        guest.is_refused(place);
    }
    assert!(guest.ask("sh weir vif set . --allow all").starts_with("failed"));

    let mut guest = scene.guest_with("--deny 198.51.100.8/29");
    guest.reaches("$REMOTE 7001");
    guest.is_refused("$ELSEWHERE 7000");
}

#[test]
fn a_nested_run_keeps_its_rules_and_those_around_it() {
    let scene = Scene::new();
    let (_resolver, _far) = (scene.name_service(""), scene.echoes(&["$REMOTE 7000", "$REMOTE 7001", "$FAR 7000"]));
    for place in ["", "--vif ."] {
        let inner = format!("weir run {place} --allow site.test:7000 --allow $FAR --fail-on-refusal");
        let mut guest = scene.guest_with(&format!("--vif / --allow site.test -- {inner}"));
        guest.reaches("site.test 7000");
        guest.is_refused("site.test 7001");
        guest.is_refused("$FAR 7000");
        assert_eq!(guest.finish().status.code(), Some(123));
    }
}

#[test]
fn the_hosts_loopback_and_link_local_addresses_are_closed_unless_named() {
    in_both_families(|scene| {
        let (near, far, length) = scene.pick(("169.254.7.1", "169.254.7.2", 24), ("fe80::7:1", "fe80::7:2", 64));
        scene.root(&format!("ip address add {near}/{length} dev eth0")).run();
        scene.far(&format!("ip address add {far}/{length} dev eth0")).run();
        let (_far, mut host) = (scene.echoes(&["$ANY 7000"]), scene.host_peer());
        host.does("echo_service $LOOPBACK 7000");
        host.does("echo_service $LOOPBACK 7001");
        let link_local = format!("sh {}", knock(&format!("{far}{}", scene.pick("", "%eth0")), 7000));

        host.answers(&link_local, "open");
        let mut guest = scene.guest_with("--allow '*'");
        guest.reaches("$REMOTE 7000");
        guest.is_refused("$LOOPBACK 7000");
        guest.datagram_gets("$LOOPBACK 7000", "ECONNREFUSED");
        guest.answers(&link_local, "shut");
        guest.does("echo_service $LOOPBACK 7002");
        guest.reaches("$LOOPBACK 7002");

        let mut guest = scene.guest_with(&format!("--allow localhost:7000 --allow {far}"));
        guest.reaches("$LOOPBACK 7000");
        guest.is_refused("$LOOPBACK 7001");
        guest.answers(&link_local, "open");
    });
}

#[test]
fn only_ports_that_are_named_are_published() {
    in_both_families(|scene| {
        let (mut guest, mut far, mut host) =
            (scene.guest_with("--allow none -p 7001"), scene.far_peer(), scene.host_peer());
        guest.does("echo_service $ANY 7000");
        guest.does("echo_service $ANY 7001");
        far.is_refused("$HOST 7000");
        host.is_refused("$LOOPBACK 7000");
        far.reaches("$HOST 7001");
    });
}

#[test]
fn datagrams_from_strangers_are_dropped() {
    in_both_families(|scene| {
        let (mut guest, mut friend, mut stranger) =
            (scene.guest_with("--allow $REMOTE"), scene.far_peer(), scene.far_peer());
        friend.does("udp $REMOTE 7000");
        stranger.does("udp $ELSEWHERE 7000");
        guest.does("udp $ANY 0");
        guest.does("sendto $REMOTE 7000 hello");
        friend.answers("recvfrom", "hello from $HOST");
        let port = friend.number("sender_port");
        stranger.does(&format!("sendto $HOST {port} first"));
        friend.does("reply second");
        guest.answers("recvfrom", "second from $REMOTE");
        guest.answers("hears_within 0.1", "nothing");
    });
}

#[test]
fn tightening_ends_the_flows_that_it_forbids_and_no_others() {
    let scene = Scene::new();
    let _resolver = scene.name_service("other.test=$ELSEWHERE");
    let _far = scene.echoes(&["$REMOTE 7000", "$ELSEWHERE 7000"]);
    scene.host("weir vif add /ci --allow '*.test'").run();
    let [mut kept, mut ended, mut chatty] = [(); 3].map(|()| scene.guest_with("--vif /ci"));
    kept.reaches("site.test 7000");
    ended.reaches("other.test 7000");
    chatty.datagram_gets("other.test 7000", "hello");

    scene.host("weir vif set /ci --allow site.test").run();
    ended.answers("recv", "ECONNRESET");
    chatty.does("send hello");
    chatty.answers("recv", "ECONNREFUSED");
    kept.is_echoed();

    scene.host("weir vif set /ci --allow all --deny $REMOTE").run();
    kept.answers("recv", "ECONNRESET");
    ended.reaches("other.test 7000");
}

#[test]
fn each_destination_gets_one_line_with_its_flag() {
    in_both_families(|scene| {
        let _resolver = scene.name_service("");
        let mut guest = scene.guest_with("--allow site.test:80");
        guest.answers("lookup site.test", "$REMOTE");
        for _ in 0..3 {
            guest.is_refused("$REMOTE 443");
            guest.answers("lookup other.test", "EAI_NONAME");
            guest.is_refused("$ELSEWHERE 22");
        }
        let address = scene.endpoint("$ELSEWHERE", 22);
        let lines = format!(
            "weir: refused site.test:443; allow it with --allow site.test:443\n\
             weir: refused a lookup of other.test; allow it with --allow other.test\n\
             weir: refused {address}; allow it with --allow {address}\n"
        );
        assert_eq!(guest.exits().stderr, lines);
    });
}

#[test]
fn rules_and_learnt_names_outlive_the_worker() {
    let scene = Scene::new();
    let (_resolver, _sites, mut far) = (scene.name_service(""), scene.sites(), scene.echoes(&["$REMOTE 7000"]));
    far.does("udp $ELSEWHERE 7000");
    let (mut guest, mut havoc) = (scene.guest_with("--allow site.test"), scene.havoc());
    guest.reaches("site.test 7000");
    let forbidden = "echo >/dev/udp/$ELSEWHERE/7000; getent hosts secret.test; curl -s -H Host:other.test $REMOTE";
    guest.does(&format!("sh (set +e; until [ -e enough ]; do {forbidden}; done; touch ended) &>/dev/null &"));
    for _ in 0..10 {
        havoc.kills("worker");
        guest.is_echoed();
    }
    guest.does("sh touch enough; until [ -e ended ]; do sleep 0.01; done");
    guest.reaches("$REMOTE 7000");
    guest.is_refused("$ELSEWHERE 7000");
    far.answers("hears_within 0", "nothing");
    scene.assert_seen("queries", "site.test");
    scene.assert_seen("visits", "");
    assert!(guest.exits().stderr.contains("--allow other.test:80"));
}

#[test]
fn a_long_list_is_read_from_a_file_and_listed() {
    let scene = Scene::new();
    let (_resolver, _far) = (scene.name_service(""), scene.echoes(&["$REMOTE 7000"]));
    scene.host("seq -f 'host%g.test:7000 # why' 100000 >list; weir vif add /ci --allow-from list --deny '*:25'").run();
    let mut guest = scene.guest_with("--vif /ci");
    guest.reaches("host99999.test 7000");
    guest.answers("lookup host0.test", "EAI_NONAME");
    let vif = scene.vif("/ci");
    assert_eq!((&vif["allow"], &vif["deny"]), (&json!(100_000), &json!(1)));
    scene.host("weir vif rules /ci | sed -n '1p;$p'").prints("allow host1.test:7000\ndeny *:25");

    scene.host(": >list; weir vif set /ci --allow-from list --deny none; weir vif rules /ci").prints("allow none");
    guest.is_refused("$REMOTE 7000");
    assert_eq!(scene.json("vif rules /"), json!({ "allow": null, "deny": [] }));
}

#[test]
fn a_reload_lifts_what_was_taken_out_of_the_file() {
    let scene = Scene::new();
    let _far = scene.echoes(&["$REMOTE 7000"]);
    let keys = "allow-from = 'list'\nallow = ['a.test']\ndeny = '*:25'\nup.filter = 'udp'\nmatch = 'len > 0'";
    let file = ".config/netweir/config.toml";
    scene
        .host(&format!(
            "mkdir -p .config/netweir; echo b.test >.config/netweir/list; cat >{file} <<END\n[vif.'/ci']\n{keys}\nEND"
        ))
        .run();
    let mut guest = scene.guest_with("--vif /ci");
    scene
        .host("weir vif ls /ci | grep -o match.*")
        .prints("match='len > 0' allow=(2 rules) deny=(1 rule) up.filter='udp'");
    guest.is_refused("$REMOTE 7000");

    scene.host(&format!("sed -i 2,\\$d {file}; weir reload; weir vif rules /ci")).prints("allow all");
    assert_eq!(scene.vif("/ci")["match"], json!(null));
    guest.reaches("$REMOTE 7000");
}

#[test]
fn a_wrong_rule_stops_the_run_before_the_command() {
    let scene = Scene::new();
    scene.host("printf 'a.test\\r\\n\\r\\n.b.test\\r\\n' >list").run();
    for (flags, word) in [
        ("--allow https://site.test/simple", "write site.test:443"),
        ("--deny 10.0.0.1/8", "write 10.0.0.0/8"),
        ("--allow-from list", "list:3: write *.b.test"),
        ("--allow-from missing", "cannot read the allow-list missing"),
        ("--allow all --allow a.test", "stands alone"),
        ("--filter 'tcp port'", "--filter"),
    ] {
        assert_refused(&scene.host(&format!("weir run {flags} -- echo ran")).outcome(), word);
    }
    assert_one_message(&scene.host("weir vif set / --dir up --deny a.test").outcome(), "both directions");
}
