//! Plug-ins that trap, loop or hoard, and those who would load too many.

use serde_json::json;

use crate::scene::{Scene, assert_one_message, eventually};

#[test]
fn a_viflet_that_misbehaves_is_removed_and_its_packets_go_on() {
    let scene = Scene::new();
    scene.modules("wayward");
    let _echoes = scene.echoes(&["$REMOTE 7000"]);
    scene.host("weir vif add /a").run();
    let mut guest = scene.guest_with("--vif /a");
    guest.datagram_gets("$REMOTE 7000", "hello");
    for (deed, reason) in [
        ("trap", "trapped: wasm `unreachable`"),
        ("loop", "past max-call=10ms"),
        ("churn", "past max-call=10ms"),
        ("recurse", "used up its stack of 256 KiB"),
        ("grow", "past max-memory=16MiB"),
        ("stray", "out of bounds memory access"),
        ("overrun", "outside its memory"),
        ("breed", "past max-packets=4096"),
        ("guess", "which it does not hold"),
        ("escape", "called connect, which is not for a viflet"),
        ("hoard,max-hold=200ms", "gave up none, past max-hold=200ms"),
        ("burn,max-cpu=5%", "used all of max-cpu=5%"),
    ] {
        scene.host(&format!("weir vif set /a --dir up --viflet wayward.wasm:does={deed}")).runs_silently();
        guest.does("send go");
        guest.answers("recv", "go");
        eventually(&format!("{deed} fails"), || scene.viflet()["state"] == "failed");

        let failure = scene.viflet()["failure"].as_str().unwrap().to_owned();
        assert!(reason.split(": ").all(|part| failure.contains(part)), "{deed}: {failure}");
        scene.assert_logged(&format!("/a: viflet wayward.wasm {failure}; it is removed"));
        guest.is_echoed();
    }
    assert_eq!(scene.status()["restarts"], 0);
    assert_eq!(guest.exits().stderr.matches("its packets now pass without it").count(), 12);
}

#[test]
fn a_failed_firewall_blocks_until_it_is_loaded_again_even_after_a_workers_death() {
    let scene = Scene::new();
    scene.modules("wayward");
    let _echoes = scene.echoes(&["$REMOTE 7000"]);
    let flag = "--viflet wayward.wasm:does=trap,on-failure=block";
    let (mut guest, mut havoc) = (scene.guest_with(&format!("--name g {flag}")), scene.havoc());
    guest.datagram_gets("$REMOTE 7000", "hello");
    guest.does("send go");
    eventually("it fails", || scene.viflet()["state"] == "failed");
    havoc.kills("worker");
    guest.does("send lost");
    guest.answers("sh timeout 0.5 bash -c ': </dev/tcp/$REMOTE/7000' || echo $?", "124");
    guest.hears_nothing();
    assert_eq!(scene.viflet()["state"], "failed");
    scene.host(&format!("weir vif set g:/ {flag}")).runs_silently();
    guest.is_echoed();
    assert_one_message(&guest.exits(), "its packets are now dropped");
}

#[test]
fn a_plug_ins_lines_are_few_and_stay_text() {
    let scene = Scene::new();
    scene.modules("wayward");
    let mut guest = scene.guest_with("--viflet wayward.wasm:does=shout");
    let mut server = scene.datagram_peer(7000, &mut guest);
    guest.does("send go");
    server.answers("recvfrom", "go from $HOST");
    let log = scene.viflet()["log"].take();
    assert_eq!((log.as_array().unwrap().len(), &log[0]["message"]), (20, &json!("one\\ntwo \\u{1b}[2J")));
    scene.assert_logged("viflet wayward.wasm: one\\ntwo");
}

#[test]
fn a_guest_has_few_plug_ins_below_its_vif_and_cannot_raise_their_limits() {
    let scene = Scene::new();
    scene.modules("queue-c echo");
    scene.host("weir vif add /a --viflet queue-c.wasm:limit=77").runs_silently();
    let mut guest = scene.guest_with("--vif /a");
    guest.cannot("weir vif set /a --viflet none", "cannot change its own VIF");
    guest.cannot("weir service add e echo.wasm --packets udp --vif /a", "cannot change its own VIF");
    guest.cannot("weir vif add x --viflet queue-c.wasm:max-cpu=50%", "only the server's owner may raise it");
    guest.answers("sh weir viflet ls | grep -c limit || true", "0");
    guest.does("sh for n in 1 2 3; do weir vif add x$n --viflet queue-c.wasm; done");
    guest.cannot(
        "weir service add e echo.wasm --udp 7000 --vif x1",
        "only the server's owner may give a service a port",
    );
    guest.does("sh weir service add e echo.wasm --packets udp --vif x1");
    guest.cannot("weir vif add x4 --viflet queue-c.wasm", "may have 4 viflets and services");
    guest.cannot("weir service add f echo.wasm --packets udp --vif x1", "may have 4 viflets and services");
    guest.does("sh weir vif set x2 --viflet queue-c.wasm:limit=5");
    guest.exits();
    eventually("its plug-ins have gone with it", || scene.paths() == ["/", "/a"]);
    assert_eq!((scene.listed("viflet ls", "viflets").len(), scene.listed("service ls", "services").len()), (1, 0));
}

#[test]
fn requests_are_answered_while_a_module_compiles_and_a_dead_compiler_is_an_error() {
    let scene = Scene::new();
    scene.modules("queue-java");
    scene.host("weir vif add /a").run();
    let mut loader = scene.host("weir vif set /a --viflet queue-java.wasm 2>&1 || true").start();
    let compiler = scene.host("until pid=$(pgrep -x weir-compiler) && grep -q ^Seccomp:.2 /proc/$pid/status; do :; done; kill -STOP $pid; echo $pid").run();
    scene.host("weir vif set /a --rate 1mbit").runs_silently();
    scene.host(&format!("kill -KILL {compiler}")).run();
    assert!(loader.answer().contains("queue-java.wasm ended the compiler"));
    assert_eq!(scene.vif("/a")["viflet"], json!(null));
}

#[test]
fn a_thread_that_swarms_the_loop_is_removed() {
    let scene = Scene::new();
    scene.modules("wayward");
    scene.host("weir service add s wayward.wasm:does=swarm,max-packets=64 --udp 7000").runs_silently();
    scene.host("printf go >/dev/udp/$HOST/7000").run();
    eventually("it fails", || scene.host("weir service ls").run().contains("than max-packets=64 allows"));
}
