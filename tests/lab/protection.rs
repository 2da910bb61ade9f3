//! The four rules that make the tree safe to hand out, for guests and between users.

use serde_json::json;

use crate::placing::SHARED_SOCKET;
use crate::rates::Ceiling;
use crate::scene::{Line, Peer, Scene, assert_refused, eventually};
use crate::server::parse;

const DENIED: &str = "permission denied";

/// A shared server with a limited guest in `/a`, and a free VIF beside it.
fn limited_guest(scene: &Scene) -> Peer {
    scene.host("weir vif add /a --rate 8mbit; weir vif add /a/given; weir vif add /free").run();
    scene.guest_with("--vif /a")
}

#[track_caller]
fn assert_limited(scene: &Scene, guest: &mut Peer) {
    let mut server = scene.server_on(7999, guest);
    let ceiling = Ceiling::from_now(8);
    guest.pours_into(&mut server, 1_000_000);
    ceiling.admits(1_000_000);
}

#[test]
fn only_a_leaf_without_guests_is_removed() {
    let scene = Scene::new();
    scene.host("weir vif add /a; weir vif add /a/b").run();
    let guest = scene.guest_with("--vif /a/b");
    scene.host("weir vif rm /a").fails_with("children");
    scene.host("weir vif rm /a/b").fails_with("guest");
    assert_eq!(scene.paths(), ["/", "/a", "/a/b"]);
    guest.exits();
    scene.await_guests(0);
    scene.host("weir vif rm /a/b; weir vif rm /a").runs_silently();
}

#[test]
fn a_guest_subdivides_its_vif_and_stays_within_it() {
    let scene = Scene::new();
    let mut guest = limited_guest(&scene);
    let pid = guest.ask("pid");
    guest.does("sh weir vif add mine --rate 1mbit; weir vif add mine/deeper; weir vif rm mine/deeper");
    guest.does(&format!("sh weir vif set mine --rate 1gbit --priority 9; weir vif move {pid} mine"));
    let _server = scene.server_on(7000, &mut guest);
    assert_eq!(scene.flow_to(7000)["vif"], "/a/mine");
    assert_limited(&scene, &mut guest);
    guest.does(&format!("sh weir vif move {pid} ."));
    guest.does("sh weir vif rm mine");
}

#[test]
fn a_guest_neither_raises_nor_leaves_its_vif_by_our_commands() {
    let scene = Scene::new();
    let (mut guest, mut neighbour) = (limited_guest(&scene), scene.guest_with("--vif /a"));
    neighbour.does("sh weir vif add neighbours; touch empty.toml");
    guest.does("sh weir vif add mine");
    let (pid, other, before) = (guest.ask("pid"), neighbour.ask("pid"), scene.json("vif ls"));
    for line in [
        "vif set /a --rate none",
        "vif set .. --rate 1gbit",
        "vif set given --weight 9",
        "vif set neighbours --block",
        "vif set mine --owner root",
        "vif add /b",
        "vif add /free/b",
        "vif rm given",
        "vif rm /free",
        &format!("vif move {pid} /free"),
        &format!("vif move {pid} /"),
        &format!("vif move {pid} neighbours"),
        "flows kill /",
        "reload --config empty.toml",
        "stop",
        "upgrade",
    ] {
        guest.cannot(&format!("weir {line}"), DENIED);
    }
    guest.cannot(&format!("weir vif move {other} mine"), "no guest has");
    guest.cannot(&format!("weir nice 1kbit {other}"), "no guest has");
    assert_eq!(scene.json("vif ls"), before);
    guest.ask(&format!("sh weir nice none {pid}"));
    assert_limited(&scene, &mut guest);
}

#[test]
fn a_guest_neither_raises_nor_leaves_its_vif_by_the_protocol() {
    let scene = Scene::new();
    let mut guest = limited_guest(&scene);
    let _server = scene.server_on(7000, &mut guest);
    let (fd, lifted) = (guest.number("fd"), json!({"up": {"rate": 0}, "down": {"rate": 0}}));
    for request in [
        json!({"request": "set_vif", "path": "/a", "policy": lifted}),
        json!({"request": "set_vif", "path": "/a/given/..", "policy": lifted}),
        json!({"request": "add_vif", "path": "/a/../b"}),
        json!({"request": "add_vif", "path": "/ab"}),
        json!({"request": "move", "path": "/free"}),
        json!({"request": "move", "fd": fd, "path": "/free"}),
        json!({"request": "configure", "file": "/c.toml", "vifs": [{"path": "/a", "policy": lifted}]}),
        json!({"request": "stop"}),
    ] {
        let answer = guest.requests(SHARED_SOCKET, request.clone());
        assert!(answer["error"].is_string(), "{request}: {answer}");
    }
    assert_eq!(scene.paths(), ["/", "/a", "/a/given", "/free"]);
    assert_eq!(scene.flow_to(7000)["vif"], "/a");
    assert_limited(&scene, &mut guest);
}

#[test]
fn a_private_guest_does_not_lift_its_limit() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name own --rate 8mbit");
    guest.cannot("weir vif set own:/ --rate none", DENIED);
    guest.ask("sh weir nice none $PPID; weir nice 1gbit $PPID");
    assert_limited(&scene, &mut guest);
}

#[test]
fn our_commands_do_not_undo_what_was_done_to_a_process_from_outside() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--vif /");
    guest.does("sh weir vif add mine");
    guest.does("fork");
    scene.host(&format!("weir nice 8mbit {}", guest.ask("pid"))).runs_silently();
    for attempt in ["nice none $PPID", "vif move $PPID /", "vif move $PPID /mine"] {
        guest.cannot(&format!("weir {attempt}"), DENIED);
    }
    assert_limited(&scene, &mut guest);
}

#[test]
fn a_process_that_sheds_its_own_vif_is_still_in_its_guests() {
    let scene = Scene::new();
    limited_guest(&scene).exits();
    let line = "weir vif add mine; weir vif move $$ mine; ulimit -Sx unlimited; exec peer.py";
    let mut guest = scene.host(&format!("exec weir run --vif /a -- bash -ec '{line}'")).peer();
    let _server = scene.server_on(7000, &mut guest);
    assert_eq!(scene.flow_to(7000)["vif"], "/a");
    assert_limited(&scene, &mut guest);
}

#[test]
fn a_nested_run_stays_within_the_outer_vif() {
    let scene = Scene::new();
    let mut outer = limited_guest(&scene);
    outer.cannot("weir run --vif /free -- true", DENIED);
    outer.cannot("env -u WEIR_VIF weir run --vif / -- true", DENIED);
    for inner in ["weir run --rate none", "weir run --vif . --rate 1gbit"] {
        let scene = Scene::new();
        limited_guest(&scene).exits();
        assert_limited(&scene, &mut scene.guest_with(&format!("--vif /a -- {inner}")));
    }
}

#[test]
fn a_nested_run_puts_its_command_in_a_child_vif() {
    let scene = Scene::new();
    let line = "weir vif add child; exec weir run --vif child -- peer.py";
    let mut guest = scene.host(&format!("exec weir run --name outer -- sh -ec '{line}'")).peer();
    let _server = scene.server_on(7000, &mut guest);
    assert_eq!(scene.flow_to(7000)["vif"], "outer:/child");
    guest.answers("sh printenv WEIR_VIF", "outer:/child");
}

#[test]
fn a_guest_neither_starts_nor_uses_a_shared_server_that_is_not_its_own() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name private");
    for command in ["weir vif add /a", "env -u WEIR_VIF weir vif add /a", "weir run --vif / -- true", "weir serve"] {
        guest.cannot(command, "a guest cannot start");
    }
    assert_eq!(scene.paths(), ["private:/"]);
    scene.host("weir vif add /a").run();
    for command in ["weir vif set /a --block", "weir vif ls /", "weir run --vif /a -- true", "weir stop"] {
        guest.cannot(command, DENIED);
    }
}

#[test]
fn a_client_in_an_unknown_network_has_no_rights() {
    let scene = Scene::new();
    let mut guest = limited_guest(&scene);
    guest.cannot("unshare -Urn env WEIR_SOCKET=/run/user/1000/netweir/shared.sock weir vif set /a --rate none", DENIED);
    scene.host(&format!("WEIR_SOCKET={SHARED_SOCKET} unshare -Urn weir vif add /b")).fails_with(DENIED);
}

#[test]
fn a_guest_that_makes_vifs_without_end_leaves_room_for_others() {
    let scene = Scene::new();
    let (mut guest, mut neighbour) = (limited_guest(&scene), scene.guest_with("--vif /a"));
    let mut add = |number| guest.requests(SHARED_SOCKET, json!({"request": "add_vif", "path": format!("/a/{number}")}));
    assert!((0..20_000).any(|number| add(number)["error"].is_string()));
    neighbour.does("sh weir vif add mine");
    scene.host("weir vif add /b").runs_silently();
}

#[test]
fn a_guest_over_its_quota_of_flows_leaves_room_for_others() {
    let scene = Scene::new();
    scene.host("ulimit -n 1000; weir vif add /a").run();
    let (mut greedy, mut neighbour) = (scene.guest_with("--vif /a"), scene.guest_with("--vif /a"));
    let _first = scene.server_on(7002, &mut greedy);
    let mut server = scene.far_peer();
    server.does("listen $REMOTE 7000");
    assert_eq!(greedy.ask("connect_crowd $REMOTE 7000 600"), "ECONNREFUSED");
    scene.server_on(7001, &mut neighbour);
    assert_eq!(scene.flow_to(7002)["state"], "open");
    scene.host("weir vif add /b").runs_silently();
}

/// A server that several users share.
struct Commons {
    scene: Scene,
    _serve: Peer,
}

const PUBLIC: &str = "export WEIR_SOCKET=/tmp/public.sock";

impl Commons {
    /// `/mine` belongs to the ordinary user, and `/theirs` to the stranger.
    fn served_by(who: fn(&Scene, &str) -> Line) -> Option<Commons> {
        let scene = Scene::new();
        scene.lab.require_real_root("to be several users").then_some(())?;
        let serve = who(&scene, &format!("{PUBLIC}; exec weir serve 2>&1")).serving();
        let vifs = "weir vif set / --rate 8mbit; weir vif add /mine --owner user; weir vif add /theirs --owner 1001";
        who(&scene, &format!("{PUBLIC}; {vifs}")).runs_silently();
        Some(Commons { scene, _serve: serve })
    }

    fn user(&self, line: &str) -> Line {
        self.scene.host(&format!("{PUBLIC}; {line}"))
    }

    fn stranger(&self, line: &str) -> Line {
        let setpriv = "setpriv --reuid=1001 --regid=1001 --clear-groups";
        self.scene.root(&format!("{PUBLIC}; cd /; exec {setpriv} bash -ec '{line}'"))
    }
}

#[test]
fn only_a_vifs_owner_or_the_servers_changes_it() {
    for who in [Scene::root, Scene::host] {
        let Some(commons) = Commons::served_by(who) else { return };
        commons.stranger("weir vif add /theirs/a --rate 1mbit; weir vif set /theirs/a --rate 2mbit").runs_silently();
        let vifs = parse(&commons.stranger("weir vif ls /theirs --json").run())["vifs"].take();
        assert_eq!(json!([vifs[0]["owner"], vifs[1]["owner"]]), json!(["1001", "1001"]));
        for line in [
            "vif set / --rate none",
            "vif set /mine --block",
            "vif set /mine --owner 1001",
            "vif add /mine/a",
            "vif add /a",
            "vif rm /mine",
            "flows kill /mine",
            "reload --config /dev/null",
            "stop",
            "upgrade",
        ] {
            commons.stranger(&format!("weir {line}")).fails_with(DENIED);
        }
        who(&commons.scene, &format!("{PUBLIC}; weir vif set /theirs/a --block; weir vif rm /theirs/a"))
            .runs_silently();
    }
}

#[test]
fn a_users_guest_joins_and_is_moved_only_where_that_user_owns() {
    let Some(commons) = Commons::served_by(Scene::root) else { return };
    for vif in ["/", "/theirs"] {
        assert_refused(&commons.user(&format!("weir run --vif {vif} -- echo ran")).outcome(), DENIED);
    }
    let mut guest = commons.user("exec weir run --vif /mine -- peer.py").peer();
    let pid = guest.ask("pid");
    commons.user(&format!("weir vif move {pid} /theirs")).fails_with(DENIED);
    commons.stranger(&format!("weir vif move {pid} /theirs")).fails_with("no guest has");
    commons.stranger(&format!("weir nice 1kbit {pid}")).fails_with("no guest has");
    commons.user(&format!("weir vif add /mine/a; weir vif move {pid} /mine/a")).runs_silently();
    let _server = commons.scene.server_on(7000, &mut guest);
    assert_eq!(parse(&commons.user("weir flows --json").run())["flows"][0]["vif"], "/mine/a");
    assert_eq!(parse(&commons.stranger("weir flows --json").run()), json!({"flows": []}));
    assert_limited(&commons.scene, &mut guest);
}

#[test]
fn roots_server_lends_a_guest_no_privilege() {
    let Some(commons) = Commons::served_by(Scene::root) else { return };
    let scene = &commons.scene;
    assert_refused(&commons.user("weir run --vif /mine -p 80 -- echo ran").outcome(), "privilege");
    let mut guest = commons.user("exec weir run --vif /mine -- peer.py").peer();
    guest.answers("sh id -u", "1000");
    guest.answers("listen $ANY 80", "EACCES");
    guest.answers("udp $ANY 80", "EACCES");
    guest.does("listen $ANY 8000");
    let mut server = scene.server_on(7000, &mut guest);
    server.does("udp $FAR 7001");
    guest.does("udp $ANY 8001");
    guest.does("sendto $FAR 7001 hello");
    server.answers("recvfrom", "hello from $HOST");
    eventually("the host's sockets are listed", || scene.root("ss -Htuan").run().lines().count() >= 3);
    let sockets = scene.root("ss -Htuane").run();
    assert!(sockets.lines().all(|socket| socket.contains("uid:1000")), "{sockets}");
}

#[test]
fn an_ordinary_users_server_takes_no_strangers_guest() {
    let Some(commons) = Commons::served_by(Scene::host) else { return };
    assert_refused(&commons.stranger("weir run --vif /theirs -- echo ran").outcome(), "root");
}

#[test]
fn a_user_takes_no_flows_from_the_vif_above_theirs() {
    let Some(commons) = Commons::served_by(Scene::root) else { return };
    commons.user("weir vif set /mine --match tcp").fails_with(DENIED);
    commons.user("weir vif add /mine/a --match tcp; weir vif set /mine/a --match udp").runs_silently();
}

#[test]
fn promises_below_do_not_keep_a_limit_above_from_being_lowered() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g --rate 50mbit");
    guest.does("sh weir vif add k --min 50mbit");
    guest.cannot("weir vif add more --min 1mbit", "cannot guarantee");
    scene.host("weir vif set g:/ --rate 8mbit").runs_silently();
    assert_limited(&scene, &mut guest);

    let Some(commons) = Commons::served_by(Scene::root) else { return };
    let root = |line: &str| commons.scene.root(&format!("{PUBLIC}; {line}"));
    root("weir vif set /mine --min 4mbit").runs_silently();
    commons.user("weir vif add /mine/a --min 4mbit").runs_silently();
    root("weir vif set /mine --min 1mbit").runs_silently();
}

#[test]
fn guests_in_one_vif_may_choose_the_same_name_and_so_may_a_reload() {
    let scene = Scene::new();
    let mut guests = [scene.guest_with("--vif /"), scene.guest_with("--vif /")];
    for (guest, rate) in guests.iter_mut().zip(["1mbit", "2mbit"]) {
        guest.does(&format!("sh weir vif add db; weir vif set db --rate {rate}"));
    }
    assert_eq!([&scene.vif("/db")["up"]["rate"], &scene.vif("/db-2")["up"]["rate"]], [1_000_000, 2_000_000]);

    scene.host(r#"printf '[vif."/db"]\nmatch = "port 7000"' >a.toml; weir reload --config a.toml"#).runs_silently();
    let _server = scene.server_on(7000, &mut guests[1]);
    assert_eq!(scene.flow_to(7000)["vif"], "/db");
    guests.iter_mut().for_each(|guest| guest.does("sh weir vif rm db"));
    assert_eq!(scene.paths(), ["/", "/db"]);
}

#[test]
fn a_guest_cannot_fill_the_pool_of_traces() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--vif /");
    guest.does("sh seq 1500000 >a; seq 1500001 >b; weir vif add a --trace a");
    guest.cannot("weir vif add b --trace b", "one guest");
    scene.host("weir vif add /b --trace b").runs_silently();
}
