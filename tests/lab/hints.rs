//! Commands that cannot work as usual get one line with the cause.

use crate::scene::{Scene, as_native, assert_one_message};

/// Puts a shell script in `PATH`.
fn install_script(scene: &Scene, name: &str, body: &str) {
    let line = format!("cd /run/lab/bin; printf '#!/bin/sh\\n{body}\\n' >{name}; chmod +x {name}");
    scene.root(&line).run();
}

#[test]
fn a_setuid_program_runs_without_its_privilege() {
    let scene = Scene::new();
    if !scene.lab.require_real_root("to own a setuid program") {
        return;
    }
    scene.root("install -m 4755 /usr/bin/id /run/lab/bin/become").run();
    scene.host("become -u").prints("0");
    let run = scene.host("weir run -- become -u").outcome();
    assert_eq!(run.stdout, "1000\n");
    assert_one_message(&run, "setuid");
}

#[test]
fn a_snap_is_recognised() {
    let scene = Scene::new();
    install_script(&scene, "snap", "exit 1");
    scene.root("ln -s snap /run/lab/bin/player").run();
    assert_one_message(&scene.host("weir run -- player").outcome(), "snap");
}

#[test]
fn a_failure_is_explained_when_the_display_has_only_an_abstract_socket() {
    let scene = Scene::new();
    let mut display = scene.host_peer();
    display.does("listen_unix @/tmp/.X11-unix/X7");
    let run = scene.host("DISPLAY=:7 weir run -- false").outcome();
    assert_eq!(run.status.code(), Some(1));
    assert_one_message(&run, "X11");
    scene.host("DISPLAY=:7 weir run -- true 2>&1").prints("");
}

#[test]
fn a_display_with_a_socket_file_works_and_needs_no_hint() {
    as_native(|scene| {
        scene.host("mkdir /tmp/.X11-unix").run();
        let mut display = scene.host_peer();
        display.does("listen_unix /tmp/.X11-unix/X7");
        scene.guest().does("connect_unix /tmp/.X11-unix/X7");
        assert_eq!(scene.host("DISPLAY=:7 $WEIR false").outcome().stderr, "");
    });
}

#[test]
fn a_browser_that_exits_at_once_under_a_rate_may_have_handed_over() {
    let scene = Scene::new();
    for browser in ["firefox", "chromium"] {
        install_script(&scene, browser, "exit 0");
        let run = scene.host(&format!("weir run --rate 1mbit -- {browser}")).outcome();
        assert_eq!(run.status.code(), Some(0));
        assert_one_message(&run, "already running");
    }
}

#[test]
fn other_quick_commands_get_no_browser_hint() {
    let scene = Scene::new();
    install_script(&scene, "firefox", "exit 0");
    scene.host("weir run -- firefox 2>&1").prints("");
    scene.host("weir run --rate 1mbit -- true 2>&1").prints("");
}

#[test]
fn ping_on_a_host_that_forbids_ping_sockets_names_the_setting() {
    let scene = Scene::new();
    if !scene.lab.require_real_root("to name a second group") {
        return;
    }
    scene.root("echo 1 0 >/proc/sys/net/ipv4/ping_group_range").run();
    let run = scene.host("weir run -- ping -c2 -i0.2 -W0.5 $FAR").outcome();
    assert!(!run.status.success(), "{run:#?}");
    assert_one_message(&run, "ping_group_range");
}
