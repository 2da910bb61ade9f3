//! The configuration file, and `weir reload`.

use serde_json::json;

use crate::placing::{CRAWL, TOO_MUCH};
use crate::rates::Ceiling;
use crate::scene::{Scene, assert_one_message, assert_refused, eventually};

const DEFAULT: &str = ".config/netweir/config.toml";

fn write(scene: &Scene, file: &str, text: &str) {
    scene.host(&format!("mkdir -p $(dirname {file}); cat >{file} <<'END'\n{text}\nEND")).run();
}

#[test]
fn a_file_gives_what_the_flags_give() {
    let scene = Scene::new();
    write(&scene, "etc/link.trace", "1\n5");
    write(
        &scene,
        "etc/c.toml",
        r#"version = 1
           [vif."/"]
           rate = "20mbit"
           [vif."/a/b"]
           profile = "3g"
           up = "2mbit"
           weight = 3
           priority = -1
           background = true
           block = "drop"
           loss = "1%,2%"
           reorder = "3%"
           seed = 4
           match = "udp or port 80"
           owner = "nobody"
           down.trace = "link.trace"
           down.queue = "10p"
           [vif."/c"]
           min = "1mbit"
           delay = "5ms"
           jitter = "1ms"
           seed = 5"#,
    );
    let serve = scene.host("exec weir serve --config etc/c.toml 2>&1").serving();
    let configured = scene.host("weir vif ls; weir stop").run();
    serve.exits();
    scene
        .host(
            "weir vif set / --rate 20mbit
             weir vif add /a
             weir vif add /a/b --profile 3g --up 2mbit --weight 3 --priority -1 --background --block=drop \
                 --loss 1%,2% --reorder 3% --seed 4 --match 'udp or port 80' --owner nobody
             weir vif set /a/b --dir down --trace etc/link.trace --queue 10p
             weir vif add /c --min 1mbit --delay 5ms --jitter 1ms --seed 5
             weir vif ls",
        )
        .prints(&configured);
}

#[test]
fn a_server_that_starts_on_demand_has_the_default_file_before_anyone_joins() {
    let scene = Scene::new();
    write(&scene, DEFAULT, "[vif.'/home']");
    write(&scene, "xdg/netweir/config.toml", "[vif.'/xdg']");
    scene.host("seq 6 | xargs -P6 -I{} weir run --vif /home -- true; weir stop").runs_silently();
    scene.host("XDG_CONFIG_HOME=$PWD/xdg weir vif add /xdg/a").runs_silently();
    assert_eq!(scene.paths(), ["/", "/xdg", "/xdg/a"]);
}

#[test]
fn a_bad_file_leaves_no_server() {
    let scene = Scene::new();
    for (text, place) in [("[vif.'/a']\nrat = '1mbit'", ":2:1: "), ("\n[vif.'/a']\nqueue = '10p'", ":2:6: /a: ")] {
        write(&scene, DEFAULT, text);
        scene.host("weir serve").fails_with(place);
        scene.host("weir vif add /b").fails_with(place);
        assert_refused(&scene.host("weir run --vif / -- echo ran").outcome(), place);
        assert_eq!(scene.json("ls"), json!({"servers": []}));
    }
    scene.host("weir serve --config absent.toml").fails_with("absent.toml");
}

#[test]
fn a_reload_with_a_mistake_changes_nothing() {
    let scene = Scene::new();
    write(&scene, DEFAULT, "[vif.'/a']\nrate = '2mbit'\n[vif.'/old']");
    scene.host("weir vif add /by-hand").run();
    let before = scene.json("vif ls");
    for (mistake, place) in [
        ("[vif.'/b']\n  delay = '5'", "config.toml:5:11: delay"),
        ("[vif.'/b'", "config.toml:4:"),
        ("[vif.'/a/b']\nmin = '4mbit'", "config.toml:4:6: /a/b: "),
        ("[vif.\"/new\\nline\"]", "config.toml:4:6: "),
    ] {
        write(&scene, DEFAULT, &format!("[vif.'/new']\n[vif.'/a']\nrate = '3mbit'\n{mistake}"));
        scene.host("weir reload").fails_with(place);
        assert_eq!(scene.json("vif ls"), before);
    }
}

#[test]
fn a_check_needs_no_server_and_changes_none() {
    let scene = Scene::new();
    write(&scene, "good.toml", "[vif.'/a']");
    write(&scene, "bad.toml", "[vif.'/a']\nwieght = 2");
    scene.host("weir reload --check --config bad.toml").fails_with("bad.toml:2:1: unknown key \"wieght\"");
    scene.host("weir vif add /b; weir reload --check --config good.toml").runs_silently();
    assert_eq!(scene.paths(), ["/", "/b"]);
}

#[test]
fn a_reload_replaces_what_the_file_declared_and_keeps_the_rest() {
    let scene = Scene::new();
    write(&scene, "c.toml", "[vif.'/']\nrate = '9mbit'\n[vif.'/a']\nrate = '2mbit'\nmatch = 'udp'\n[vif.'/old/deep']");
    scene
        .host("weir vif add /by-hand --rate 1mbit; weir reload --config c.toml; weir vif set /a --block")
        .runs_silently();
    write(&scene, "c.toml", "[vif.'/a']\ndelay = '1ms'\n[vif.'/new']");
    scene.host("cd /; weir reload").runs_silently();
    assert_eq!(scene.paths(), ["/", "/a", "/by-hand", "/new"]);
    let a = scene.vif("/a");
    assert_eq!(
        json!([a["up"]["rate"], a["up"]["block"], a["up"]["delay_us"], a["match"]]),
        json!([null, "none", 1000, null])
    );
    assert_eq!(json!([scene.vif("/")["up"]["rate"], scene.vif("/by-hand")["up"]["rate"]]), json!([null, 1_000_000]));
}

#[test]
fn a_reload_drops_no_flow() {
    let scene = Scene::new();
    let with_child = |name| format!("[vif.'/a']\nrate = '{CRAWL}'\n[vif.'/a/{name}']\nmatch = 'tcp'");
    write(&scene, DEFAULT, &with_child(0));
    let mut guest = scene.guest_with("--vif /a");
    let mut server = scene.server_on(7000, &mut guest);
    server.begins("drain");
    guest.begins(&format!("pour {TOO_MUCH}"));
    for name in 1..10 {
        write(&scene, DEFAULT, &with_child(name));
        scene.host("weir reload").runs_silently();
        assert_eq!(scene.flow_to(7000)["vif"], format!("/a/{name}"));
    }
    write(&scene, DEFAULT, "[vif.'/a']\ndown = '8mbit'");
    scene.host("weir reload").runs_silently();
    guest.ends_with("ok");
    guest.does("shutdown");
    server.ends_with(&format!("{TOO_MUCH} bytes, EOF"));
    let ceiling = Ceiling::from_now(8);
    server.pours_into(&mut guest, 1_000_000);
    ceiling.admits(1_000_000);
}

#[test]
fn a_reload_does_not_take_a_vif_from_under_its_guest() {
    let scene = Scene::new();
    write(&scene, DEFAULT, "[vif.'/a']\nrate = '8mbit'");
    let mut guest = scene.guest_with("--vif /a");
    let mut server = scene.server_on(7000, &mut guest);
    write(&scene, DEFAULT, "");
    assert_one_message(&scene.host("weir reload").outcome(), "/a");
    guest.talks_with(&mut server);
    assert_eq!(scene.vif("/a")["up"]["rate"], 8_000_000);
}

#[test]
fn serve_reloads_on_sighup_and_outlives_a_mistake() {
    let scene = Scene::new();
    write(&scene, "c.toml", "[vif.'/a']");
    let mut serve = scene.host("echo $$ >pid; exec weir serve --config c.toml 2>&1").serving();
    scene.host("echo nonsense >c.toml; kill -HUP $(cat pid)").run();
    let message = serve.answer();
    assert!(message.contains("c.toml:1:"), "{message}");
    assert_eq!(scene.paths(), ["/", "/a"]);
    write(&scene, "c.toml", "[vif.'/b']");
    scene.host("kill -HUP $(cat pid)").run();
    eventually("the reload is reported", || serve.answer() == "weir: the configuration was reloaded");
    assert_eq!(scene.paths(), ["/", "/b"]);
}

#[test]
fn a_file_may_declare_ten_thousand_vifs() {
    let scene = Scene::new();
    scene.host(r#"printf '[vif."/all/%d"]\nrate = "1mbit"\n' $(seq 10000) >c.toml"#).run();
    let _serve = scene.host("exec weir serve --config c.toml 2>&1").serving();
    scene.host("weir reload; weir vif ls /all | wc -l").prints("10002");
}

#[test]
fn a_parent_that_the_file_only_implies_is_left_as_it_was_added() {
    let scene = Scene::new();
    let reload = r#"printf '[vif."/h/x"]\n[vif."/i/x"]' >a.toml; weir reload --config a.toml"#;
    scene.host(&format!("weir vif add /h --rate 3mbit; {reload}")).runs_silently();
    assert_eq!(scene.paths(), ["/", "/h", "/h/x", "/i", "/i/x"]);
    scene.host(": >a.toml; weir reload").runs_silently();
    assert_eq!(scene.paths(), ["/", "/h"]);
    assert_eq!(scene.vif("/h")["up"]["rate"], 3_000_000);
}
