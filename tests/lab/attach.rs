//! `weir attach`.

use crate::scene::{Peer, Scene, assert_refused, eventually, in_both_families};
use crate::server::parse;

fn attach(scene: &Scene, flags: &str) -> (Peer, Peer, u32) {
    let (guest, pid) = scene.namespace();
    let (helper, helpers_pid) = scene.helper(&format!("weir attach --ready-fd 3 {flags} --pid {pid}"));
    (guest, helper, helpers_pid)
}

#[test]
fn a_namespace_gets_the_hosts_addresses_and_its_loopback() {
    in_both_families(|scene| {
        let ((mut guest, _helper, _), mut host) = (attach(scene, "-p 8080:7003"), scene.host_peer());
        guest.answers("source_for $REMOTE", "$HOST");
        guest.reaches_far(scene);
        host.does("listen $LOOPBACK 7002");
        guest.does("connect $LOOPBACK 7002");
        host.answers("accept", "$LOOPBACK");
        guest.talks_with(&mut host);

        let mut client = scene.far_peer();
        for (inside, outside) in [(7003, 8080), (7004, 7004)] {
            guest.does(&format!("listen $ANY {inside}"));
            client.soon_answers(&format!("connect $HOST {outside}"), "ok");
            guest.answers("accept", "$FAR");
            client.talks_with(&mut guest);
        }
    });
}

#[test]
fn it_ends_with_its_process_whose_last_bytes_arrive() {
    let scene = Scene::new();
    let (mut guest, helper, _) = attach(&scene, "--rate 20mbit --report report.json");
    let mut server = scene.server_for(&mut guest);
    server.begins("drain");
    guest.begins("pour_and_exit 2000000");
    server.ends_with("2000000 bytes, EOF");
    assert_eq!(helper.exits().stderr, "");
    assert_eq!(parse(&scene.host("cat report.json").run())["hosts"][0]["up_bytes"], 2_000_000);
    scene.await_no_weir();
}

#[test]
fn it_ends_when_its_path_is_removed_or_unmounted() {
    for removal in ["umount -l /run/netns/box; rm /run/netns/box", "umount -l /run/netns/box"] {
        let scene = Scene::new();
        scene.root("touch /run/netns/box; unshare --net=/run/netns/box true").run();
        let helper = scene.root("weir attach --ready-fd 3 --netns box 3> >(read -rn1 && echo ready)").peer();
        let _server = scene.far("echo ready; exec python3 -m http.server 7000 >/dev/null").peer();
        scene
            .root("nsenter --net=/run/netns/box curl -sf --retry 9 --retry-connrefused -o /dev/null $REMOTE:7000")
            .run();
        scene.root(removal).run();
        helper.exits();
        scene.await_no_weir();
    }
}

#[test]
fn its_death_ends_the_network_and_leaves_the_namespace_as_it_was() {
    let scene = Scene::new();
    let (mut guest, _helper, pid) = attach(&scene, "--delay 1ms");
    let mut server = scene.server_for(&mut guest);
    guest.talks_with(&mut server);
    scene.host(&format!("kill -9 {pid}")).run();
    server.answers("recv", "ECONNRESET");
    scene.await_no_weir();
    guest.soon_answers("sh ip -o link | wc -l", "1");
    guest.answers("connect $LOOPBACK 9", "ECONNREFUSED");

    let _again = scene.helper(&format!("weir attach --ready-fd 3 --pid {}", guest.number("pid")));
    guest.does("connect $REMOTE 7000");
}

#[test]
fn on_the_shared_server_its_death_touches_no_other_guest() {
    let scene = Scene::new();
    scene.host("weir vif add /pods --rate 100mbit").run();
    let ((mut doomed, _one, pid), (mut other, _two, _)) =
        (attach(&scene, "--vif /pods"), attach(&scene, "--vif /pods --name other"));
    let mut server = scene.server_for(&mut other);
    doomed.does("connect $REMOTE 7000");
    scene.host(&format!("kill -9 {pid}")).run();
    doomed.answers("recv", "ECONNRESET");
    eventually("only one guest is left", || scene.status()["guests"].as_array().unwrap().len() == 1);
    doomed.soon_answers("sh ip -o link | wc -l", "1");
    other.talks_with(&mut server);
    scene.host(&format!("weir nice 1mbit {}", other.number("pid"))).run();
    assert_eq!(scene.json("vif ls /pods")["vifs"][1]["up"]["rate"], 1_000_000);
}

#[test]
fn its_connections_outlive_each_of_the_servers_processes_and_an_upgrade() {
    let scene = Scene::new();
    let (mut guest, _helper, _) = attach(&scene, "");
    let (mut server, mut havoc) = (scene.server_for(&mut guest), scene.havoc());
    for role in ["worker", "controller", "keeper"] {
        havoc.kills(role);
        guest.talks_with(&mut server);
    }
    scene.host("cp /run/lab/bin/weir new; echo >>new; ./new upgrade").run();
    guest.talks_with(&mut server);
    guest.exits();
    server.answers("recv", "EOF");
    scene.await_no_weir();
}

#[test]
fn what_cannot_be_attached_is_refused() {
    let scene = Scene::new();
    let ((mut guest, _helper, _), (mut routed, routed_pid), (_bare, bare)) =
        (attach(&scene, ""), scene.namespace(), scene.namespace());
    routed
        .ask("sh ip link add v0 type veth peer v1; ip link set v0 up; ip link set v1 up; ip route add default dev v0");
    for (flags, word) in [
        ("--pid 99999".into(), "No such process"),
        ("--pid $$".into(), "weir itself is in"),
        ("--netns /etc/hosts".into(), "not a network namespace"),
        ("--netns nowhere".into(), "/run/netns/nowhere"),
        (format!("--pid {}", guest.number("pid")), "from weir already"),
        (format!("--pid {routed_pid}"), "a network already, on v0"),
        (format!("--pid {bare} --pids"), "--pids"),
        (format!("--pid {bare} --path sockets"), "--path sockets"),
        (format!("--pid {bare} -p 80"), "privilege"),
    ] {
        assert_refused(&scene.host(&format!("weir attach {flags}")).outcome(), word);
    }
}
