//! `weir nice` on processes that are in no guest.

use netweir_lab::ControlGroup;
use serde_json::json;

use crate::placing::{CRAWL, TOO_MUCH};
use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, eventually, in_both_families};

/// A peer on the host in the lab's control group, and its pid.
fn foreigner(scene: &Scene) -> Option<(ControlGroup, Peer, u32)> {
    scene.lab.require_real_root("for eBPF").then_some(())?;
    let group = scene.lab.control_group().unwrap();
    let mut peer = scene.root(&format!("{}; exec setpriv --reuid=1000 peer.py", ControlGroup::ENTER)).peer();
    let pid = peer.number("pid");
    Some((group, peer, pid))
}

#[track_caller]
fn assert_limited(sender: &mut Peer, receiver: &mut Peer) {
    let ceiling = Ceiling::from_now(8);
    sender.pours_into(receiver, 1_000_000);
    ceiling.admits(1_000_000);
}

const GROUPS: &str = "find /run/lab/cgroup -mindepth 1 -type d | wc -l";

#[test]
fn an_open_connection_is_limited_both_ways_and_listed() {
    in_both_families(|scene| {
        let Some((_group, mut peer, pid)) = foreigner(scene) else { return };
        let mut server = scene.server_on(7000, &mut peer);
        scene.root(&format!("weir nice 8mbit {pid}")).runs_silently();
        assert_limited(&mut peer, &mut server);
        assert_limited(&mut server, &mut peer);
        let listed = crate::server::parse(&scene.root("weir ls --json").run())["limited"][0].take();
        assert_eq!(json!([listed["name"], listed["pid"], listed["rate"]]), json!(["python3", pid, 8_000_000]));
        assert!(listed["down_bytes"].as_u64() > Some(1_000_000), "{listed}");
        scene.root("weir ls | awk '/kernel/ { print $2, $4 }'").prints(&format!("{pid} 8mbit"));
    });
}

#[test]
fn children_and_the_clients_of_an_open_listener_are_limited() {
    let scene = Scene::new();
    let Some((_group, mut peer, pid)) = foreigner(&scene) else { return };
    peer.does("listen $HOST 8080");
    peer.does("fork");
    scene.root(&format!("weir nice 8mbit {pid}")).runs_silently();
    let mut client = scene.far_peer();
    client.does("connect $HOST 8080");
    peer.answers("accept", "$FAR");
    assert_limited(&mut peer, &mut client);
    let child = peer.number("pid");
    scene.root(&format!("weir nice 1mbit {child}")).fails_with(&format!("under the limit of process {pid}"));
    // The child's own group keeps ours from being removed.
    let own = format!("/run/lab/cgroup/weir-nice-{pid}/own");
    scene
        .root(&format!("mkdir {own}; echo {child} >{own}/cgroup.procs; weir nice none {pid}; weir nice 8mbit {pid}"))
        .run();
    peer.does("fork");
    let mut server = scene.server_on(7000, &mut peer);
    assert_limited(&mut server, &mut peer);
}

#[test]
fn none_leaves_nothing_behind_and_neither_does_the_end_of_the_process() {
    let scene = Scene::new();
    let Some((_group, mut peer, pid)) = foreigner(&scene) else { return };
    let group = || scene.root(&format!("cat /proc/{pid}/cgroup")).run();
    let (before, mut server) = (group(), scene.server_on(7000, &mut peer));
    scene.root(&format!("weir nice 1mbit {pid}; weir nice {CRAWL} {pid}; weir ls | grep -c {CRAWL}")).prints("1");

    // A neighbour in the same group is not limited, and a datagram over the rate is no error.
    let mut neighbour = scene.root(&format!("{}; exec peer.py", ControlGroup::ENTER)).peer();
    let mut other = scene.server_on(7001, &mut neighbour);
    neighbour.pours_into(&mut other, TOO_MUCH);
    peer.does("fork");
    let _sink = scene.datagram_peer(7002, &mut peer);
    peer.does("send_numbered 100 1000");
    peer.does("leave");
    assert!(crate::server::parse(&scene.root("weir ls --json").run())["limited"][0]["drops"].as_u64() > Some(50));

    scene.root(&format!("weir nice none {pid}")).runs_silently();
    peer.pours_into(&mut server, TOO_MUCH);
    assert_eq!((group(), scene.root(GROUPS).run()), (before, "0".into()));
    scene.root("weir ls --json | grep -c limited || true").prints("0");

    scene.root(&format!("weir nice 1mbit {pid}; {GROUPS}")).prints("1");
    peer.exits();
    eventually("the limit is tidied up", || scene.root(&format!("{GROUPS}; weir ls | wc -l")).run() == "0\n1");
    eventually("its watcher has ended", || !scene.root("pgrep weir-nice").outcome().status.success());
}

#[test]
fn without_root_it_says_why_not_and_what_to_run() {
    let scene = Scene::new();
    let mut sleeper = scene.host("echo $$; exec grep 'a b'").start();
    let pid = sleeper.answer();
    eventually("it runs", || scene.host(&format!("cat /proc/{pid}/comm")).run() == "grep");
    let line = format!("weir nice 1mbit {pid}");
    scene.host(&line).fails_with(&format!("CAP_BPF and CAP_NET_ADMIN; run `sudo {line}`"));
    scene.host(&line).fails_with("weir run --rate 1mbit -- grep 'a b'");
    scene.root(&line).fails_with("control groups of version 2");
    scene.host("weir nice 1mbit 999999").fails_with("there is no process 999999");
}
