//! `weir ls`, `flows`, `stats` and `log`, and the protocol under them.

use serde_json::json;

use crate::scene::{Scene, assert_one_message, eventually, in_both_families};
use crate::server::parse;

/// The words of each line that a command prints.
fn table(scene: &Scene, command: &str) -> Vec<Vec<String>> {
    scene.host(command).run().lines().map(|line| line.split_whitespace().map(String::from).collect()).collect()
}

#[test]
fn ls_and_log_show_a_restart() {
    let scene = Scene::new();
    let (_guest, mut havoc) = (scene.guest_with("--name backup"), scene.havoc());
    havoc.kills("worker");
    let rows = table(&scene, "weir ls");
    assert_eq!(rows.len(), 2, "{rows:?}");
    assert_eq!(rows[0][0], "NAME");
    assert_eq!(rows[1][0], "backup");
    let version = env!("CARGO_PKG_VERSION").into();
    assert!(rows[1].ends_with(&[havoc.ask("pid keeper"), havoc.ask("pid worker"), "1".into(), version]), "{rows:?}");

    let message = "the worker was killed by signal 9; starting another";
    scene.assert_logged(message);
    let log = scene.json("log backup")["log"].take();
    assert_eq!(log, json!([{"name": "backup", "time": log[0]["time"].as_u64().unwrap(), "message": message}]));
}

#[test]
fn a_name_that_no_guest_has_is_an_error() {
    let scene = Scene::new();
    let _guest = scene.guest_with("--name backup");
    for command in ["flows", "stats", "log", "upgrade"] {
        let run = scene.host(&format!("weir {command} other")).outcome();
        assert_eq!(run.status.code(), Some(1), "{run:#?}");
        assert_one_message(&run, "other");
    }
}

#[test]
fn flows_shows_each_conversation_with_its_payload() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--name backup");
        let mut server = scene.server_for(&mut guest);
        let local = scene.endpoint("$HOST", guest.ask("port").parse().unwrap());
        guest.talks_with(&mut server);
        guest.does("send more");
        server.answers("recv", "more");
        server.does("udp $FAR 7001");
        guest.does("udp $ANY 0");
        guest.does("sendto $FAR 7001 hello");
        server.answers("recvfrom", "hello from $HOST");

        let flow = |protocol: &str| {
            let flows = scene.json("flows backup:/")["flows"].take();
            assert_eq!(flows.as_array().unwrap().len(), 2, "{flows:#}");
            flows.as_array().unwrap().iter().find(|flow| flow["protocol"] == protocol).unwrap().clone()
        };
        eventually("the datagram is counted", || flow("udp")["up_bytes"] == 5);
        assert_eq!(flow("udp")["remote"], scene.endpoint("$FAR", 7001));
        let remote = scene.endpoint("$REMOTE", 7000);
        let expected = json!({
            "guest": "backup", "pid": guest.number("pid"), "vif": "backup:/", "protocol": "tcp", "local": local,
            "remote": remote, "path": "frames", "state": "open", "up_bytes": 8, "down_bytes": 4,
        });
        assert_eq!(flow("tcp"), expected);
        let rows = table(scene, "weir flows");
        assert!(
            rows.iter().any(|row| row[0] == "backup" && row[2..7] == ["backup:/", "tcp", &local, &remote, "open"]),
            "{rows:?}"
        );
    });
}

#[test]
fn stats_count_payload_exactly_and_bulk_tcp_is_not_copied() {
    let scene = Scene::new();
    let (mut guest, mut server) = scene.connection();

    guest.pours_into(&mut server, 1_000_000);
    server.pours_into(&mut guest, 2_000_000);
    eventually("the streams are counted", || scene.stats()["bytes"] == 3_000_000);
    let stats = scene.stats();
    // Only a run of short messages is copied.
    assert!(stats["copied_bytes"].as_u64().unwrap() < 300_000, "{stats:#}");
    let copied = stats["copied_bytes"].as_u64().unwrap();
    assert_eq!(stats["connections"], 1, "{stats:#}");
    assert!(stats["per_megabyte"]["system_calls"].as_f64().unwrap() > 0.0, "{stats:#}");

    server.does("udp $FAR 7001");
    guest.does("udp $ANY 0");
    guest.does("sendto $FAR 7001 hello");
    server.answers("recvfrom", "hello from $HOST");
    eventually("the datagram is counted", || scene.stats()["bytes"] == 3_000_005);
    assert!(scene.stats()["copied_bytes"].as_u64().unwrap() >= copied + 10);
    let text = scene.host("weir stats").run();
    assert!(text.contains("system calls") && !text.contains("LAYER"), "{text}");
}

#[test]
fn timed_stats_show_the_layers_of_that_period_only() {
    let scene = Scene::new();
    let (mut guest, mut server) = scene.connection();
    guest.talks_with(&mut server);
    eventually("the words are counted", || scene.stats()["bytes"] == 8);
    assert_eq!(scene.json("stats --time 50ms")["servers"][0]["bytes"], 0);
    assert!(scene.host("weir stats --time 10ms").run().contains("LAYER"));

    server.begins("drain");
    guest.begins("pour 1000000000000");
    eventually("each layer has taken time", || {
        let layers = scene.json("stats --time 200ms")["servers"][0]["layers"].take();
        ["guest", "flow", "uplink"].iter().all(|layer| layers[layer].as_u64().unwrap() > 0)
    });
}

#[test]
fn a_bad_request_gets_an_error_and_harms_nothing() {
    let scene = Scene::new();
    let (_guest, mut havoc) = (scene.guest_with("--name backup"), scene.havoc());
    let controller = havoc.ask("pid controller");
    let overlong = "x".repeat((16 << 20) + 1);
    for (request, words) in [
        (r#"{"version":2,"request":"status"}"#, "version 1, not 2"),
        (r#"{"version":2,"request":"novelty"}"#, "version 1, not 2"),
        (r#"{"version":1,"request":"novelty"}"#, "novelty"),
        (r#"{"request":"status"}"#, "version"),
        (r#"{"version":1,"request":"time","milliseconds":60001}"#, "at most"),
        (r"\xff\x00garbage", "cannot read the request"),
        (&overlong, "16777216 bytes"),
    ] {
        let answer = parse(&havoc.ask(&format!("request {request}\\n")));
        assert!(answer["error"].as_str().is_some_and(|error| error.contains(words)), "{words}: {answer}");
    }
    let answer = parse(&havoc.ask(r#"request {"version":1,"request":"status","novelty":1}\r\n"#));
    assert_eq!(answer["ok"]["name"], "backup");
    havoc.answers("pid controller", &controller);
}

#[test]
fn a_guest_may_look_at_its_own_server_and_change_nothing() {
    let scene = Scene::new();
    let _neighbour = scene.guest_with("--name neighbour");
    for prefix in ["", "env -u WEIR_SOCKET"] {
        let servers = parse(&scene.host(&format!("weir run -- {prefix} weir ls --json")).run())["servers"].take();
        assert_eq!(servers.as_array().unwrap().len(), 1, "{servers:#}");
        assert_ne!(servers[0]["name"], "neighbour");
        let upgrade = scene.host(&format!("weir run -- {prefix} weir upgrade")).outcome();
        assert_eq!(upgrade.status.code(), Some(1), "{upgrade:#?}");
        assert_one_message(&upgrade, "permission denied");
    }
    assert_eq!(scene.json("log neighbour")["log"], json!([]));
}
