//! `--summary`, `--report` and `weir ls`.

use serde_json::{Value, json};

use crate::scene::{Scene, assert_refused, eventually, in_both_families};

fn parse(text: &str) -> Value {
    text.parse().expect("valid JSON")
}

#[test]
fn the_report_counts_each_host_port_and_protocol() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--report report.json");
        let mut server = scene.server_for(&mut guest);
        guest.pours_into(&mut server, 1_000_000);
        server.pours_into(&mut guest, 3_000_000);
        server.does("udp $FAR 7001");
        guest.does("udp $ANY 0");
        guest.does("sendto $FAR 7001 hello");
        server.answers("recvfrom", "hello from $HOST");
        assert_eq!(guest.exits().stderr, "");

        let report = parse(&scene.host("cat report.json").run());
        assert_eq!(report["exit"], 0);
        assert_eq!(report["refusals"], json!([]));
        let hosts = report["hosts"].as_array().unwrap();
        assert_eq!(hosts.len(), 2, "{report:#}");
        let bytes = |host, port: u16, protocol: &str| {
            let row = hosts.iter().find(|row| row["port"] == port).unwrap();
            assert_eq!(row["host"], scene.expand(host));
            assert_eq!(row["protocol"], protocol);
            ["up_bytes", "down_bytes"].map(|key| row[key].as_u64().unwrap())
        };
        // Counts include headers.
        let [up, down] = bytes("$REMOTE", 7000, "tcp");
        assert!((1_000_000..1_250_000).contains(&up), "{report:#}");
        assert!((3_000_000..3_300_000).contains(&down), "{report:#}");
        let [up, down] = bytes("$FAR", 7001, "udp");
        assert!((5..100).contains(&up) && down == 0, "{report:#}");
    });
}

#[test]
fn the_report_has_the_status_of_a_command_that_failed() {
    let scene = Scene::new();
    let run = scene.host("weir run --report report.json -- sh -c 'exit 3'");
    assert_eq!(run.outcome().status.code(), Some(3));
    let report = parse(&scene.host("cat report.json").run());
    assert_eq!(report["exit"], 3);
    assert_eq!(report["hosts"], json!([]));
}

#[test]
fn a_report_that_cannot_be_written_is_refused_before_the_command_starts() {
    let scene = Scene::new();
    let run = scene.host("weir run --report missing/report.json -- echo started");
    assert_refused(&run.outcome(), "missing/report.json");
}

#[test]
fn the_summary_names_the_host_on_standard_error() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--summary");
    let mut server = scene.server_for(&mut guest);
    guest.talks_with(&mut server);
    let run = guest.exits();
    assert_eq!(run.stdout, "");
    let host = scene.expand("$REMOTE");
    let mut rows = run.stderr.lines();
    assert!(rows.any(|row| row.contains(&host) && row.contains("7000")), "{run:#?}");
}

#[test]
fn a_server_is_listed_while_its_guest_lives_and_then_ends() {
    let scene = Scene::new();
    let servers = || parse(&scene.host("weir ls --json").run())["servers"].take();
    assert_eq!(servers(), json!([]));

    let guest = scene.guest_with("--name backup");
    let server = servers()[0].take();
    assert_eq!(server["guests"][0]["name"], "backup");
    let processes =
        ["keeper_pid", "controller_pid", "worker_pid"].map(|role| scene.lab.path(format!("/proc/{}", server[role])));
    assert!(processes.iter().all(|process| process.exists()), "{server:#}");

    guest.exits();
    eventually("the server's processes end", || processes.iter().all(|process| !process.exists()));
    assert_eq!(servers(), json!([]));
}
