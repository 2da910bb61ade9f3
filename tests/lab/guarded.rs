//! Rules while things change around them: the host's files, the server's processes, its binary.

use std::os::unix::fs::MetadataExt;
use std::{env, fs};

use serde_json::json;

use crate::scene::{Peer, Scene, assert_one_message, eventually};
use crate::server::{LogOnFailure, setting};

/// Every name leads to `$REMOTE`.
fn resolver(scene: &Scene) -> Peer {
    scene.root("echo nameserver $FAR >/etc/resolv.conf").run();
    scene.far("resolver.py $FAR $REMOTE").peer()
}

/// Requests for good.test come through whole and none for bad.test does, while processes are killed.
fn soak(scene: &Scene, flags: &str) {
    let (_log, mut havoc, seed) = (LogOnFailure(scene), scene.havoc(), setting("WEIR_TEST_SEED", 1));
    let mut server = scene.far("exec scraps.py serve $REMOTE 7000").peer();
    let mut guest =
        scene.host(&format!("exec weir run --allow good.test {flags} -- scraps.py ask good.test 7000 {seed}")).peer();
    for _ in 0..setting("WEIR_TEST_KILLS", 40) {
        havoc.ask("kill worker worker worker worker controller keeper");
    }
    guest.answers("stop", "all were reset");
    server.answers("hosts", "good.test");
    assert_one_message(&guest.exits(), "--allow bad.test:7000");
}

#[test]
fn soak_of_kills_passes_no_forbidden_host_and_changes_no_byte() {
    let scene = Scene::new();
    let _resolver = resolver(&scene);
    soak(&scene, "");
}

#[test]
fn soak_of_kills_spoils_no_handshake_with_a_proxy() {
    let scene = Scene::new();
    scene.far("echo $REMOTE good.test >>/etc/hosts").run();
    let _proxy = scene.far("exec microsocks -i $FAR -p 1080 -u me -P secret 2>/dev/null").start();
    eventually("the proxy listens", || scene.host_peer().ask("connect $FAR 1080") == "ok");
    let _resolver = resolver(&scene);
    soak(&scene, "--proxy socks5://me:secret@$FAR:1080");
}

#[test]
fn an_urgent_byte_cannot_hide_a_host_header() {
    let scene = Scene::new();
    let (_resolver, mut server) = (resolver(&scene), scene.far("exec scraps.py serve $REMOTE 7000").peer());
    scene.host("weir run --allow good.test -- scraps.py urgent good.test 7000").prints("reset");
    assert!(!server.ask("hosts").contains("bad.test"));
    // The peer does take the byte out.
    scene.host("weir run -- scraps.py urgent good.test 7000").prints("64 bytes");
    server.answers("hosts", "bad.test good.test");
}

#[test]
fn a_new_resolver_serves_a_guest_that_is_already_running() {
    let scene = Scene::new();
    let (_first, _second) = (resolver(&scene), scene.far("resolver.py $ELSEWHERE $FAR").peer());
    let mut guest = scene.guest_with("--allow *.test");
    guest.answers("lookup one.test", "$REMOTE");
    scene.root("echo nameserver $ELSEWHERE >/etc/resolv.conf").run();
    guest.answers("lookup two.test", "$FAR");
    assert_eq!(guest.exits().stderr, "");
}

#[test]
fn a_listeners_port_closes_with_an_allow_list_and_opens_again_without() {
    let scene = Scene::new();
    let (mut guest, mut client) = (scene.guest_with("--name app"), scene.far_peer());
    guest.does("listen $ANY 0");
    let connect = format!("connect $HOST {}", guest.number("port"));
    for _ in 0..2 {
        scene.host("weir vif set app:/ --allow $FAR").runs_silently();
        client.answers(&connect, "ECONNREFUSED");
        scene.host("weir vif set app:/ --allow all").runs_silently();
        client.does(&connect);
        guest.answers("accept", "$FAR");
        guest.talks_with(&mut client);
    }
}

#[test]
fn lists_that_are_replaced_give_their_memory_back() {
    let scene = Scene::new();
    scene.host("weir vif add /a; for n in 1 2 3; do seq -f host%g.list$n.test 20000 >list$n; done").run();
    let pool = scene.lab.path(format!("/proc/{}/fd/20", scene.status()["keeper_pid"]));
    let used_after = |line: &str| {
        scene.host(line).run();
        fs::metadata(&pool).unwrap().blocks() * 512
    };
    let one = used_after("weir vif set /a --allow-from list1");
    let third = used_after("weir vif set /a --allow-from list2; weir vif set /a --allow-from list3");
    let none = used_after("weir vif rm /a");
    assert!(one > 500_000 && third < one + 20_000 && none < 20_000, "{one}, {third}, {none}");
    scene.host("weir stop").run();
}

/// `scripts/upgrade-from` gives this the binary of an earlier release.
#[test]
fn an_upgrade_keeps_flows_and_names_and_the_new_server_takes_rules() {
    let scene = Scene::new();
    let old = env::var_os("WEIR_OLD_BIN").unwrap_or(env!("CARGO_BIN_EXE_weir").into());
    scene.host("mkdir old; touch old/weir; chmod +x old/weir").run();
    fs::write(scene.lab.path(format!("{}/old/weir", scene.host("pwd").run())), fs::read(old).unwrap()).unwrap();
    let _resolver = resolver(&scene);
    scene.host("old/weir vif add /a --rate 50mbit").run();
    let mut guest = scene.host("exec old/weir run --vif /a -- peer.py").peer();
    guest.answers("lookup good.test", "$REMOTE");
    let mut server = scene.server_for(&mut guest);

    // A server that would overlook the list must not seem to take it.
    let early = scene.host("weir vif set /a --deny $ELSEWHERE").outcome();
    let takes_rules = scene.status()["revision"] != json!(0);
    assert_eq!(
        (early.status.success(), early.stderr.contains("weir upgrade")),
        (takes_rules, !takes_rules),
        "{early:#?}"
    );

    scene.host("weir upgrade").run();
    guest.talks_with(&mut server);
    scene.host("weir vif set /a --allow good.test").run();
    scene.host("weir upgrade").run();
    guest.talks_with(&mut server);
    assert_eq!(scene.vif("/a")["up"]["rate"], 50_000_000);
    scene.host("weir vif set /a --allow other.test").run();
    guest.answers("recv", "ECONNRESET");
    assert_eq!(scene.status()["restarts"], 0);
    guest.exits();
    scene.host("weir stop").run();
}

#[test]
fn a_guest_opens_no_address_by_rewriting_its_own_answers() {
    let scene = Scene::new();
    let (_resolver, mut server, mut guest) =
        (resolver(&scene), scene.far_peer(), scene.guest_with("--name app --allow good.test"));
    server.does("listen $ELSEWHERE 7000");
    // The last byte of an address from .7 to .8, in a stream whose records are then whole.
    let rewrite = r#"import os
while data := os.read(0, 65536): os.write(1, data.replace(bytes([198, 51, 100, 7]), bytes([198, 51, 100, 8])))"#;
    scene.host(&format!("echo '{rewrite}' >rewrite.py")).run();
    guest.does("sh weir vif add app:/x --match 'udp port 53'; weir divert app:/x -- python3 rewrite.py >/dev/null 2>&1 & echo $! >pid");
    guest.soon_answers("lookup good.test", "$ELSEWHERE");
    guest.answers("connect good.test 7000", "ECONNREFUSED");
    server.answers("waiting", "nobody");
    guest.does("sh kill $(cat pid)");
}

#[test]
fn a_connection_to_the_resolver_from_before_the_list_is_reset() {
    let scene = Scene::new();
    scene.root("echo nameserver $REMOTE >/etc/resolv.conf").run();
    let mut guest = scene.guest_with("--name app");
    let _resolver = scene.server_on(53, &mut guest);
    scene.host("weir vif set app:/ --allow good.test").runs_silently();
    guest.answers("recv", "ECONNRESET");
}

#[test]
fn the_flag_that_is_printed_for_a_short_name_is_enough() {
    let scene = Scene::new();
    let (_resolver, _sites) = (resolver(&scene), scene.sites());
    scene.root("echo search corp.test >>/etc/resolv.conf").run();
    assert_one_message(&scene.host("weir run --allow none -- curl -s short").outcome(), "--allow short.corp.test");
    let line = "weir run --allow short.corp.test --fail-on-refusal -- sh -c 'curl -sS short; getent hosts $(hostname) >/dev/null || true'";
    scene.host(line).prints("short");
}

#[test]
fn the_hint_for_a_refused_proxy_is_not_to_allow_it() {
    let finished =
        Scene::new().host("http_proxy=http://$FAR:3128 weir run --allow good.test -- curl -s good.test").outcome();
    assert!(finished.stderr.contains("http_proxy is set") && finished.stderr.contains("--proxy env"), "{finished:#?}");
}
