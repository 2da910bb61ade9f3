//! `--learn`, `--fail-on-refusal`, and refusals in reports.

use serde_json::json;

use crate::firewall::knock;
use crate::scene::{Scene, assert_refused, in_both_families};
use crate::server::parse;

#[test]
fn a_learnt_list_allows_the_same_run_and_no_more() {
    in_both_families(|scene| {
        let (_resolver, _sites) = (scene.name_service("www.test=edge.cdn.test inner.test=$LOOPBACK"), scene.sites());
        let (_far, mut host) = (scene.echoes(&["$ELSEWHERE 7000", "$ELSEWHERE 7001"]), scene.host_peer());
        host.does("echo_service $LOOPBACK 7000");
        let work = |flags: &str| {
            let mut guest = scene.guest_with(flags);
            guest.answers("sh curl -sSk https://www.test", "www.test");
            guest.answers("sh curl -sS -H Host:second.test www.test", "second.test");
            guest.answers(&format!("sh {}", knock("inner.test", 7000)), "open");
            guest.answers("lookup only.test", "$REMOTE");
            guest.datagram_gets("$ELSEWHERE 7000", "hello");
            guest.does("sh ping -nc1 $FAR >/dev/null");
            guest
        };
        assert_eq!(work("--learn list").exits().stderr, "");
        let list = scene.host("cat list").run();
        assert!(list.contains("\nwww.test:443\n") && list.contains("\nonly.test/dns\n"), "{list}");
        assert_eq!(work("--allow-from list --fail-on-refusal --learn again").exits().stderr, "");
        scene.host("cat again").prints(&list);

        let mut guest = scene.guest_with("--allow-from list");
        guest.is_refused("$ELSEWHERE 7000");
        guest.datagram_gets("$ELSEWHERE 7001", "ECONNREFUSED");
    });
}

#[test]
fn the_list_replaces_its_file_at_exit_even_if_the_command_fails() {
    let scene = Scene::new();
    scene.host("mkdir lists; echo old >lists/real; chmod 600 lists/real; ln -s lists/real list").run();
    let finished =
        scene.host("weir run --learn list -- bash -c 'cat lists/*; ls -A lists; : </dev/tcp/$REMOTE/7'").outcome();
    assert_eq!((finished.status.code(), &*finished.stdout), (Some(1), "old\nreal\n"));
    scene.host("grep -v '^#' lists/real; stat -c %a lists/real; ls -A lists").prints("$REMOTE:7\n600\nreal");

    assert_eq!(scene.host("weir run --learn list -- no-such-program").outcome().status.code(), Some(127));
    scene.host("grep -v '^#' list").prints("$REMOTE:7");
    scene.host("weir run --learn >(cat) -- true").prints("# What true needed, for `weir run --allow-from`.");
}

#[test]
fn a_list_that_cannot_be_written_stops_the_run() {
    let scene = Scene::new();
    for file in ["missing/list", ".", "new/", "/proc/list", "-"] {
        assert_refused(&scene.host(&format!("weir run --learn {file} -- echo ran")).outcome(), "name a file");
    }
}

#[test]
fn only_what_an_allow_list_refuses_fails_a_run() {
    let scene = Scene::new();
    let _resolver = scene.name_service("");
    let status = |flags: &str, command: &str| {
        scene.host(&format!("weir run --allow site.test {flags} -- {command}")).outcome().status.code().unwrap()
    };
    let (other, site) = (knock("other.test", 80), knock("site.test", 80));
    assert_eq!(status("", &other), 0);
    assert_eq!(status("--fail-on-refusal", &other), 123);
    assert_eq!(status("--fail-on-refusal", &knock("$ELSEWHERE", 80)), 123);
    assert_eq!(status("--fail-on-refusal", "getent hosts other.test"), 2);
    assert_eq!(status("--fail-on-refusal", &site), 0);
    assert_eq!(status("--fail-on-refusal --deny other.test", &other), 0);
    assert_eq!(status("--fail-on-refusal --deny site.test:80", &site), 0);
}

#[test]
fn search_domains_neither_fail_a_run_nor_leave_the_host() {
    for dots in [1, 5] {
        let scene = Scene::new();
        let _resolver = scene.name_service("");
        scene.root(&format!("printf 'search corp.test lan\\noptions ndots:{dots}\\n' >>/etc/resolv.conf")).run();
        let mut guest = scene.guest_with("--allow site.test --allow missing.test --fail-on-refusal");
        guest.answers("lookup site.test", "$REMOTE");
        guest.answers("lookup missing.test", "EAI_NONAME");
        assert_eq!(guest.exits().stderr, "");
        scene.assert_seen("queries", "missing.test site.test");

        let finished =
            scene.host(&format!("weir run --allow none --fail-on-refusal -- {}", knock("other.test", 80))).outcome();
        assert_eq!(finished.stderr, "weir: refused a lookup of other.test; allow it with --allow other.test\n");
        assert_eq!(finished.status.code(), Some(123));
    }
}

#[test]
fn the_summary_and_the_report_list_refusals() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--allow none --deny $ELSEWHERE --summary --report report.json");
    guest.is_refused("$REMOTE 443");
    guest.is_refused("$REMOTE 443");
    guest.is_refused("$ELSEWHERE 25");
    guest.answers("lookup other.test", "EAI_NONAME");
    let summary = guest.exits().stderr.split_whitespace().collect::<Vec<_>>().join(" ");
    for row in
        ["$REMOTE 443 tcp not-allowed 2 $REMOTE:443", "$ELSEWHERE 25 tcp denied 1", "other.test - lookup not-allowed"]
    {
        assert!(summary.contains(&scene.expand(row)), "{summary}");
    }
    let report = parse(&scene.host("cat report.json").run());
    let wanted = json!({
        "host": "198.51.100.7", "port": 443, "protocol": "tcp", "reason": "not-allowed", "count": 2,
        "lookup": false, "rule": "198.51.100.7:443", "fails": true,
    });
    assert!(report["refusals"].as_array().unwrap().contains(&wanted), "{report:#}");
}

#[test]
fn a_list_on_standard_output_keeps_its_place_in_a_file() {
    let line = "{ echo before; weir run --learn /dev/stdout -- true; echo after; } >out; cut -c1-6 out";
    Scene::new().host(line).prints("before\n# What\nafter");
}
