//! Many kills and upgrades of a busy server. `scripts/soak` runs these at length.

use std::fs;

use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, in_both_families};
use crate::server::{LogOnFailure, setting};

/// Bytes on their way in each connection.
const WINDOW: u32 = 256 << 10;
/// Small enough to drain soon under a rate.
const SMALL_WINDOW: u32 = 8 << 10;

fn faults() -> u32 {
    setting("WEIR_TEST_KILLS", 100)
}

/// 100 busy connections, and short ones that keep opening: out, in, and to the host's loopback.
struct Load<'a> {
    _log: LogOnFailure<'a>,
    guest: Peer,
    far: Peer,
    host: Peer,
}

impl<'a> Load<'a> {
    fn start(scene: &'a Scene, flags: &str, window: u32) -> Self {
        let mut guest = scene.host(&format!("exec weir run -p 8080:7002 {flags} -- load.py")).peer();
        let (mut far, mut host) = (scene.far("exec load.py").peer(), scene.host("exec load.py").peer());
        far.does("serve $REMOTE 7000");
        host.does("serve $LOOPBACK 7001");
        guest.does("serve $ANY 7002");
        guest.does(&format!("hold $REMOTE 7000 60 {window}"));
        guest.does(&format!("hold $LOOPBACK 7001 20 {window}"));
        far.does(&format!("hold $HOST 8080 20 {window}"));
        guest.does("churn $REMOTE 7000");
        guest.does("churn $LOOPBACK 7001");
        far.does("churn $HOST 8080");
        Self { _log: LogOnFailure(scene), guest, far, host }
    }

    fn bytes_up(&mut self) -> u32 {
        self.far.number("served") + self.host.number("served") + self.far.number("echoed")
    }

    fn bytes_down(&mut self) -> u32 {
        self.guest.number("served") + self.guest.number("echoed")
    }

    /// Requires that every connection ends well, at both of its ends.
    #[track_caller]
    fn ends_intact(&mut self, scene: &Scene) {
        self.guest.does("stop");
        self.far.does("stop");
        self.guest.does("stop");
        self.host.does("stop");
        let stats = scene.stats();
        assert!(stats["connections"].as_u64().unwrap() > 112, "no connection opened meanwhile: {stats:#}");
    }
}

#[test]
fn streams_survive_kills_of_the_worker() {
    in_both_families(|scene| {
        let mut havoc = scene.havoc();
        let mut load = Load::start(scene, "", WINDOW);
        for _ in 0..faults() {
            havoc.answers("kill worker", "worker");
        }
        load.ends_intact(scene);
        assert_eq!(scene.status()["restarts"], faults());
    });
}

#[test]
fn short_messages_survive_kills_of_the_worker() {
    let scene = Scene::new();
    let mut havoc = scene.havoc();
    let mut load = Load::start(&scene, "", 500);
    for _ in 0..faults() {
        havoc.answers("kill worker", "worker");
    }
    load.ends_intact(&scene);
    assert_eq!(scene.status()["restarts"], faults());
    let stats = scene.stats();
    assert!(stats["copied_bytes"].as_u64().unwrap() > 500_000, "the trays were hardly used: {stats:#}");
}

#[test]
fn streams_survive_kills_of_any_process() {
    let scene = Scene::new();
    let mut havoc = scene.havoc();
    let mut load = Load::start(&scene, "", WINDOW);
    let victims = (0..faults()).map(|_| havoc.ask("kill keeper spare worker controller porter"));
    let restarts = victims.filter(|victim| victim == "keeper" || victim == "worker").count();
    load.ends_intact(&scene);
    assert_eq!(scene.status()["restarts"], restarts);
}

#[test]
fn sorted_and_delayed_streams_survive_kills_of_any_process_of_the_shared_server() {
    let scene = Scene::new();
    scene.host("weir vif add /a --rate 1gbit; weir vif add /a/far --match 'port 7000' --delay 1ms --weight 2").run();
    let mut havoc = scene.havoc();
    let mut load = Load::start(&scene, "--vif /a --pids", SMALL_WINDOW);
    for fault in 0..faults() {
        havoc.ask("kill keeper spare worker controller porter");
        if fault % 10 == 0 {
            scene.host("weir run --vif /a --delay 1ms -- ping -c1 -w10 $FAR").run();
        }
    }
    let vifs = scene.json("vif ls /a/far");
    assert!(vifs["vifs"][0]["flows"].as_u64() >= Some(60), "{vifs:#}");
    load.ends_intact(&scene);
}

#[test]
fn streams_survive_upgrades_between_two_builds() {
    let scene = Scene::new();
    scene.host("for build in a b; do mkdir $build; cp /run/lab/bin/weir $build; echo $build >>$build/weir; done").run();
    let mut havoc = scene.havoc();
    let mut load = Load::start(&scene, "", WINDOW);
    for (_, binary) in (0..faults()).zip(["a/weir", "b/weir"].iter().cycle()) {
        havoc.does(&format!("upgrade {binary}"));
        let running = fs::read_link(scene.lab.path(format!("/proc/{}/exe", havoc.ask("pid keeper")))).unwrap();
        assert!(running.ends_with(binary), "the keeper runs {running:?}, not {binary}");
    }
    load.ends_intact(&scene);
    let status = scene.status();
    assert_eq!(status["upgrades"], faults());
    assert_eq!(status["restarts"], 0);
}

/// Each way alone, because an echo is no faster than what it repeats.
#[test]
fn a_rate_holds_throughout_kills_of_the_worker() {
    for way in ["up", "down"] {
        let scene = Scene::new();
        let passed = if way == "up" { Load::bytes_up } else { Load::bytes_down };
        let mut havoc = scene.havoc();
        let ceiling = Ceiling::from_now(16);
        let mut load = Load::start(&scene, &format!("--{way} 16mbit"), SMALL_WINDOW);
        for _ in 0..faults() {
            havoc.answers("kill worker", "worker");
            ceiling.admits(passed(&mut load));
        }
        load.ends_intact(&scene);
        ceiling.admits(passed(&mut load));
        assert_eq!(scene.status()["restarts"], faults());
    }
}
