//! `weir viflet new` and `weir viflet test`, and the example viflets under simulated time.

use std::process::Command;

use serde_json::{Value, json};

use crate::scene::{Scene, assert_one_message};

fn flow(result: &Value, port: u16) -> &Value {
    let is_it = |flow: &&Value| flow["flow"].as_str().unwrap().ends_with(&format!(":{port}"));
    result["flows"].as_array().unwrap().iter().find(is_it).unwrap()
}

/// The compilers are the developer's, so they run outside the lab.
fn a_new_project_builds_a_queue(language: &str) {
    let scene = Scene::new();
    scene.host(&format!("weir viflet new mine --lang {language}")).run();
    scene.host(&format!("weir viflet new mine --lang {language}")).fails_with("mine");
    let project = std::env::temp_dir().join(format!("netweir-new-{language}-{}", std::process::id()));
    let script =
        "cp -r \"$0\" \"$1\" && make -C \"$1\" && cp \"$1/viflet.wasm\" \"$0\"; status=$?; rm -rf \"$1\"; exit $status";
    let made = Command::new("sh").args(["-c", script]).args([scene.lab.path("mine"), project]).output().unwrap();
    assert!(
        made.status.success(),
        "{}{}",
        String::from_utf8_lossy(&made.stdout),
        String::from_utf8_lossy(&made.stderr)
    );
    let result = scene.json("viflet test mine/viflet.wasm:limit=10 --rate 1mbit --offered 10gbit --packets 20");
    assert_eq!((&result["order"], &result["dropped"]), (&json!((1..=11).collect::<Vec<_>>()), &json!(9)));
}

#[test]
fn a_new_project_in_c_builds_a_queue() {
    a_new_project_builds_a_queue("c");
}

#[test]
fn a_new_project_in_rust_builds_a_queue() {
    a_new_project_builds_a_queue("rust");
}

#[test]
fn a_new_project_in_java_builds_a_queue() {
    a_new_project_builds_a_queue("java");
}

#[test]
fn the_priority_viflet_in_java_runs_in_a_server() {
    let scene = Scene::new();
    scene.modules("priority-java");
    let mut guest = scene.guest_with("--viflet priority-java.wasm:port=7000");
    let mut server = scene.server_on(7000, &mut guest);
    guest.pours_into(&mut server, 3_000_000);
    let viflet = scene.viflet();
    assert!(viflet["counters"]["urgent"].as_u64() > Some(2000) && viflet["state"] == "running", "{viflet:#}");
}

#[test]
fn the_schedulers_do_what_their_names_say() {
    let scene = Scene::new();
    scene.modules("priority codel drr queue-c");
    let test = |words: &str| scene.json(&format!("viflet test {words} --rate 12mbit"));

    let priority = test("priority.wasm:port=80,port=22 --offered 10gbit --packets 9 --port 5 --port 22 --port 80");
    assert_eq!(priority["order"], json!([1, 2, 3, 6, 9, 5, 8, 4, 7]));
    assert_eq!((&priority["overtaken"], &priority["reordered"]), (&json!(4), &json!(0)));

    let [plain, codel] =
        ["queue-c.wasm", "codel.wasm"].map(|module| test(&format!("{module} --offered 12.3mbit --packets 20000")));
    assert_eq!(
        (&plain["dropped"], plain["duration_us"].as_f64().map(|us| (us / 1e4).round())),
        (&json!(0), Some(2000.0))
    );
    let delays = [&plain, &codel].map(|result| result["delay"]["median_us"].as_f64().unwrap());
    assert!(
        delays[0] > 200_000.0 && delays[1] < 20_000.0 && codel["counters"]["dropped"] == codel["dropped"],
        "{delays:?}"
    );

    // The first offers three times as much as the second, and both more than half the rate.
    let fair = test("drr.wasm:limit=20 --offered 48mbit --packets 4000 --port 1 --port 1 --port 1 --port 2");
    let shares = [1, 2].map(|port| flow(&fair, port)["out"].as_u64().unwrap());
    assert!(shares[0].abs_diff(shares[1]) < 10 && shares[0] > 490, "{shares:?}");
}

#[test]
fn a_trace_is_replayed_in_either_format_and_comes_out_the_same() {
    let scene = Scene::new();
    scene.modules("wayward");
    let _echoes = scene.echoes(&["$REMOTE 7000"]);
    let mut guest = scene.guest_with("--capture trace.pcapng");
    guest.datagram_gets("$REMOTE 7000", "hello");
    guest.does("send go");
    guest.answers("recv", "go");
    guest.exits();
    scene.host("editcap -F pcap trace.pcapng trace.pcap; editcap -F pcap -s 44 trace.pcapng short.pcap; head -c -5 trace.pcap >cut.pcap").run();
    for file in ["trace.pcapng", "trace.pcap", "short.pcap", "- <trace.pcap"] {
        let result = scene.json(&format!("viflet test wayward.wasm:does=delay,dir=up {file} --each"));
        assert_eq!((&result["in"], &result["delay"]["max_us"]), (&json!(2), &json!(300_000.0)), "{file}");
        assert_eq!((&result["packets"][1]["fate"], &flow(&result, 7000)["bytes"]), (&json!("left"), &json!(63)));
    }
    let forged = scene.json("viflet test wayward.wasm:does=forge,other=$SPARE:9,dir=up trace.pcap");
    assert_eq!((&forged["out"], &forged["forged"]), (&json!(1), &json!(1)));
    let failed = scene.host("weir viflet test wayward.wasm:does=hoard trace.pcap").outcome();
    assert!(
        failed.status.code() == Some(1) && failed.stdout.contains("4 in, 2 out, 0 dropped, 2 still held"),
        "{failed:#?}"
    );
    assert_one_message(&failed, "past max-hold=10s");
    scene.host("weir viflet test wayward.wasm cut.pcap").fails_with("it ends within a packet");
    scene.host("weir viflet test wayward.wasm wayward.wasm").fails_with("it is not a pcap or pcapng file");
}
