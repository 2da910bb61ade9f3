//! `weir script`, on one host.

use std::path::Path;

use serde_json::json;

use crate::scene::{Line, Peer, Scene, eventually};

impl Scene {
    /// A line that runs this script.
    fn script(&self, flags: &str, source: &str) -> Line {
        self.write("s.js", source);
        self.host(&format!("exec weir script {flags} s.js"))
    }

    /// Gives the path in the lab of one of `examples/scripts`.
    pub fn example(&self, name: &str) -> String {
        self.lab.install([Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/scripts").join(name)]).unwrap();
        format!("{}/{name}", netweir_lab::BIN)
    }

    fn start_example(&self, name: &str, arguments: &str) -> Peer {
        self.host(&format!("exec weir script {} {arguments}", self.example(name))).start()
    }
}

#[test]
fn the_tree_is_objects_whose_properties_are_the_policy() {
    let scene = Scene::new();
    let source = r#"
        const a = weir.root.add("a", { rate: "8mbit", up: 1e6, delay: ["1ms", null], allow: ["b.org", "a.org:80"] });
        a.down = a.down / 2;
        const b = a.add("b", { weight: 2 });
        a.add("b", { block: true }).match = "udp";
        console.log(a.rate, a.delay, a.allow, a.deny, b.allow, b.rate, b.weight, b.block, b.match, b.owner);
        console.log(a.children, b.parent, weir.vif("/a/b").name, b.child(".."), weir.vif("c"), weir.root.parent, weir.args);
        for (const mistake of [() => a.rat = 1, () => a.set({ rate: 2e6, los: 1 }), () => a.rate = NaN, () => a.loss = 1, () => a.remove()]) {
            try { mistake(); console.log("accepted"); } catch {}
        }
        a.add("gone").remove();"#;
    scene.write("s.js", source);
    scene.host("weir script s.js x --y").prints(
        "[1000000,4000000] 1ms,none [\"a.org:80\",\"b.org\"] [] null null 2 hold udp user\n[\"/a/b\"] /a b /a null null [\"x\",\"--y\"]",
    );
    assert_eq!((scene.paths().len(), scene.vif("/a")["down"]["rate"].take()), (3, json!(4_000_000)));
}

#[test]
fn timers_and_promises_run_in_order_until_none_is_left() {
    let source = r#"
        const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
        clearTimeout(setTimeout(() => console.log("never"), 1));
        setTimeout(console.log, 1, "first");
        let count = 0;
        await new Promise((done) => { const id = setInterval(() => ++count === 3 && done(clearInterval(id)), 2); });
        await sleep(10);
        await Promise.reject(1).catch(() => console.log(count, "\x1b[2J"));
        const tuple = weir.tuple("alone");
        const stop = tuple.onChange(() => { console.log(tuple.size, tuple.values(), tuple.first, tuple.connected); stop(); });
        tuple.value = { a: null };"#;
    let scene = Scene::new();
    scene.script("--member me", source).prints("first\n3 \\u{1b}[2J\n1 [{\"a\":null}] me true");
    assert_eq!(scene.json("ls"), json!({"servers": []}));
    let exited = scene.script("", "setInterval(() => { try { weir.exit(7) } catch {} for (;;); })").outcome();
    assert_eq!((exited.status.code(), &*exited.stderr), (Some(7), ""));
}

#[test]
fn an_error_names_its_line_and_caps_cannot_be_caught() {
    let scene = Scene::new();
    for (source, words) in [
        ("\u{feff}// a\r\n\r\nlet = = 1", "s.js:3:"),
        ("\nsetTimeout(() => {\n  nothing();\n})", "s.js:3:3: ReferenceError"),
        ("async function f() {\n  await 1;\n  weir.root.rate = '5M';\n}\nf()", "s.js:3:"),
        ("weir.root.rate = '5M'", "rate: bits or bytes"),
        ("throw 'plain'", "s.js: plain"),
        ("throw null", "null was thrown"),
        ("await new Promise(() => {})", "awaits something"),
        ("weir.root.rat = 1", "no property rat"),
        ("weir.on('gust', () => {})", "choose from guest"),
        ("import 'fs'", "fs"),
        ("const f = () => f() + 1; f()", "stack"),
        ("\nfor (;;) try { for (;;) Math.abs(1); } catch {}", "s.js:2:"),
        ("setTimeout(() => { for (;;) try { weir.root.rate } catch {} })", "--max-time"),
        ("const f = () => Promise.resolve().then(f); f()", "--max-"),
        ("/^(a+)+$/.test('a'.repeat(99) + 'b')", "--max-time"),
        ("const all = []; for (;;) all.push(new ArrayBuffer(1 << 20))", "--max-memory"),
        ("weir.tuple('a').value = 'x'.repeat(5000)", "4096 bytes"),
        ("\n\0", "s.js:2: there is a zero byte"),
    ] {
        scene.script("--max-time 300ms --max-memory 16MiB", source).fails_with(words);
    }
    scene.host("weir script missing.js").fails_with("cannot read the script");
}

#[test]
fn even_the_shortest_guests_and_flows_are_events() {
    let scene = Scene::new();
    let mut server = scene.far_peer();
    server.does("echo_service $REMOTE 7000");
    scene.host("weir vif add /a; weir vif add /a/udp --match udp; weir vif add /other").run();
    let source = r#"
        for (const kind of ["guest", "guest_end"]) weir.on(kind, (guest) => console.log(kind, guest.name, guest.vif));
        weir.on("flow", (flow) => console.log(flow.guest, flow.vif, flow.protocol, flow.remote, flow.inbound));
        console.log("ready");"#;
    let mut script = scene.script("--vif /a", source).peer();
    scene.host("weir run --vif /other -- bash -c ': >/dev/tcp/$REMOTE/7000'").run();
    for (flags, protocol, vif) in [("", "tcp", "/a"), ("", "udp", "/a/udp"), ("--path sockets", "tcp", "/a")] {
        let talk = format!("exec 3<>/dev/{protocol}/$REMOTE/7000; echo >&3; read <&3");
        scene.host(&format!("weir run --vif /a --name g {flags} -- bash -c '{talk}'")).run();
        script.ends_with("guest g /a");
        script.ends_with(&format!(r#"g {vif} {protocol} {{"address":"$REMOTE","port":7000}} false"#));
        script.ends_with("guest_end g /a");
    }
    scene.host("weir stop").run();
    assert!(script.finish().stderr.contains("cannot follow the server's events"));
}

#[test]
fn a_script_moves_guests_and_kills_flows_of_a_private_server_too() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g");
    let (_spared, _killed) = (scene.server_on(7000, &mut guest), scene.server_on(7001, &mut guest));
    let source = r#"
        weir.guests()[0].move(weir.root.add("slow"));
        console.log(weir.vif("slow").guests().length, weir.root.counters.up.bytes > 0);
        console.log(weir.flows().find((flow) => flow.remote.port === 7001).kill());"#;
    scene.script("--vif g:/", source).prints("1 true\n1");
    guest.answers("recv", "ECONNRESET");
    assert_eq!(scene.flow_to(7000)["vif"], "g:/slow");
}

#[test]
fn the_night_lifts_the_limit() {
    let scene = Scene::new();
    for (hours, words, rate) in
        [([-1, 1], "night: /a has no limit", json!(null)), ([1, -1], "day: /a has 2mbit", json!(2_000_000))]
    {
        let [from, until] = hours.map(|hours| format!("$(date -d '{hours} hour' +%H:%M)"));
        let line = format!("export TZ=XYZ-7; exec weir script {} /a 2mbit {from} {until}", scene.example("night.js"));
        scene.host(&line).start().ends_with(words);
        assert_eq!(scene.vif("/a")["down"]["rate"], rate);
    }
}

#[test]
fn a_days_data_runs_out() {
    let scene = Scene::new();
    let mut script = scene.start_example("cap.js", "/a 1MB");
    script.ends_with("/a has 1MB for today");
    let mut guest = scene.guest_with("--vif /a");
    let mut server = scene.server_for(&mut guest);
    guest.pours_into(&mut server, 900_000);
    let mut server = scene.server_on(7001, &mut guest);
    server.does("pour 100000");
    script.ends_with("/a has used its 1MB");
    assert_eq!(scene.vif("/a")["up"]["block"], "refuse");
}

#[test]
fn each_client_gets_a_vif_for_all_its_connections() {
    let scene = Scene::new();
    let mut script = scene.start_example("clients.js", "/web 8mbit");
    eventually("the script has begun", || scene.host("weir vif ls /web | grep 8mbit").outcome().status.success());
    let mut guest = scene.guest_with("--vif /web");
    guest.does("echo_service $ANY 8080");
    let connect = |from: &str| {
        let code = "import socket, sys; s = socket.create_connection(('$HOST', 8080), 9, (sys.argv[1], 0)); print('ready', flush=True); input()";
        scene.far(&format!("exec python3 -c \"{code}\" {from}")).peer()
    };
    let _clients = ["$REMOTE", "$REMOTE", "$ELSEWHERE"].map(connect);
    script.ends_with("$REMOTE has a share");
    script.ends_with("$ELSEWHERE has a share");
    let flows = ["$REMOTE", "$ELSEWHERE"]
        .map(|client| scene.vif(&scene.expand(&format!("/web/client-{client}")))["flows"].take());
    assert_eq!(json!(flows), json!([2, 1]));
}
