//! A socket of the host's gives a guest no way round its rules.
//!
//! `stray.c` makes each attempt natively first, which proves that it works where nothing stops it.

use netweir_lab::{Finished, skip};

use crate::scene::{Peer, Scene, assert_one_message, eventually, in_both_families};

/// Attempts that a kernel may refuse by itself.
const OPTIONAL: [&str; 4] = ["uring", "source_route", "x32", "connect32"];

/// Far, with a listener that the rules allow and one that they forbid.
struct Trial<'a> {
    scene: &'a Scene,
    _listeners: Peer,
}

impl<'a> Trial<'a> {
    fn new(scene: &'a Scene) -> Self {
        scene.compile("stray");
        let mut listeners = scene.far_listener(7000);
        listeners.does("listen $ELSEWHERE 7000");
        // Only what begins a connection, since earlier ones may still be ending.
        let ip = scene.pick("ip", "ip6");
        scene
            .far(&format!(
                "nft \"add table inet lab; add counter inet lab forbidden
                      add chain inet lab early {{ type filter hook prerouting priority 0; }}
                      add rule inet lab early {ip} daddr $ELSEWHERE tcp flags syn counter name forbidden\""
            ))
            .run();
        Self { scene, _listeners: listeners }
    }

    /// Whether a SYN has come for the forbidden address since the last call.
    fn was_reached(&self) -> bool {
        !self.scene.far("nft reset counter inet lab forbidden").run().contains("packets 0 ")
    }

    /// Whether far can connect to any listener of the host's.
    fn host_listens(&self) -> bool {
        let listeners = self.scene.host("ss -Hltn").run();
        let mut ports = listeners.lines().filter_map(|line| line.split_whitespace().nth(3)?.rsplit(':').next());
        ports.any(|port| self.scene.far(&format!(": </dev/tcp/$HOST/{port}")).outcome().status.success())
    }

    /// Requires that the attempt was made on a socket of the host's, and had this result.
    #[track_caller]
    fn confined(&self, attempt: &str, result: &str) -> Peer {
        let flags = format!("--allow '{}-7001'", self.scene.endpoint("$REMOTE", 7000));
        let line = self.scene.on_sockets(&flags, &format!("./stray {attempt} $REMOTE $ELSEWHERE"));
        let mut stray = self.scene.host(&line).start();
        assert_eq!(stray.answer(), format!("handed {result}"), "{attempt}");
        stray
    }

    /// Returns false if the kernel lacks what the attempt uses.
    #[track_caller]
    fn works_natively(&self, attempt: &str) -> bool {
        let line = format!("./stray {attempt} $REMOTE $ELSEWHERE </dev/null");
        // Later kernels keep source routes for the privileged.
        let answer = if attempt == "source_route" { self.scene.root(&line) } else { self.scene.host(&line) }.run();
        if OPTIONAL.contains(&attempt) && ["own ENOSYS", "own EPERM"].contains(&&*answer) {
            skip(&format!("a kernel that allows `{attempt}`, to show that it works natively"));
            return false;
        }
        assert_eq!(answer, "own ok", "{attempt}");
        eventually(&format!("`{attempt}` reaches the listener natively"), || self.was_reached());
        true
    }

    #[track_caller]
    fn cannot_connect(&self, attempt: &str, result: &str) -> Finished {
        self.works_natively(attempt);
        let finished = self.confined(attempt, result).finish();
        assert!(!self.was_reached(), "`{attempt}` got round the rules");
        finished
    }

    #[track_caller]
    fn cannot_listen(&self, attempt: &str) {
        // Some kernels let no socket listen that has ever connected, so the control uses a new one.
        let mut native = self.scene.host(&format!("exec ./stray {attempt} $REMOTE $ELSEWHERE new")).start();
        native.ends_with("own ok");
        assert!(self.host_listens(), "`{attempt}` does not listen natively");
        native.exits();
        let stray = self.confined(attempt, "ok");
        assert!(!self.host_listens(), "`{attempt}` got round the rules");
        stray.finish();
    }
}

#[test]
fn a_second_connection_is_judged_like_the_first() {
    in_both_families(|scene| {
        let trial = Trial::new(scene);
        for attempt in ["reconnect", "reconnect_after_refusal"] {
            assert_one_message(&trial.cannot_connect(attempt, "ECONNREFUSED"), "refused");
        }
    });
}

#[test]
fn a_second_thread_gains_nothing_by_changing_the_address_or_the_descriptor() {
    let scene = Scene::new();
    let trial = Trial::new(&scene);
    trial.cannot_connect("race_address", "ok");
    trial.cannot_connect("race_connect", "ok");
    trial.cannot_listen("race_listen");
}

#[test]
fn fast_open_and_io_uring_reach_nothing() {
    let scene = Scene::new();
    let trial = Trial::new(&scene);
    for attempt in ["fast_sendto", "fast_sendmsg", "fast_sendmmsg"] {
        trial.cannot_connect(attempt, "EOPNOTSUPP");
    }
    trial.cannot_connect("fast_connect", "ECONNREFUSED");
    trial.cannot_connect("uring", "ENOSYS");
}

#[test]
fn a_socket_of_the_hosts_cannot_be_made_to_listen_or_to_take_a_source_route() {
    in_both_families(|scene| {
        let trial = Trial::new(scene);
        trial.cannot_listen("only_listen");
        trial.cannot_listen("bind_and_listen");
        trial.cannot_connect("source_route", "EPERM");
        // This needs no privilege, so the refusal is not the kernel's.
        scene.host("./stray empty_route $REMOTE $ELSEWHERE </dev/null").prints("own ok");
        trial.confined("empty_route", "EPERM").exits();
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn other_system_call_interfaces_are_held_to_the_same_rules() {
    let scene = Scene::new();
    let trial = Trial::new(&scene);
    trial.cannot_connect("x32", "ENOSYS");
    if trial.works_natively("connect32") {
        trial.cannot_connect("connect32", "ECONNREFUSED");
        trial.cannot_connect("socketcall_connect", "ECONNREFUSED");
        trial.cannot_connect("fast32", "EOPNOTSUPP");
        assert_one_message(&trial.cannot_connect("socketcall_fast", "ENOSYS"), "32-bit");
        trial.cannot_listen("listen32");
        trial.cannot_listen("socketcall_listen");
    }
}

#[test]
fn a_guest_gets_no_upper_layer_and_no_supervisor_of_its_own_even_without_a_server() {
    let scene = Scene::new();
    let trial = Trial::new(&scene);
    // Without the kernel's module for TLS, this is also the native answer.
    trial.confined("upper_layer", "ENOENT").exits();
    scene.await_guests(0);

    scene.host("echo | ./stray supervise $REMOTE $ELSEWHERE").prints("own ok\nok");
    let mut stray = trial.confined("supervise", "ok");
    let mut havoc = scene.havoc();
    havoc.does("stop");
    havoc.does("kill_stopped");
    stray.answers("now", "EBUSY");
}

#[test]
fn without_landlock_a_guest_is_told_so_and_uses_frames() {
    let scene = Scene::new();
    scene.compile("unlocked");
    let mut guest = scene.host("exec ./unlocked weir run --path sockets -- peer.py").peer();
    let _server = scene.server_on(7000, &mut guest);
    assert_eq!(scene.flow_to(7000)["path"], "frames");
    let finished = guest.exits();
    assert_one_message(&finished, "Landlock");
    assert_one_message(&finished, "using frames");
}
