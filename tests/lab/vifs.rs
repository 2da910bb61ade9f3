//! `weir vif`, `weir nice` and `weir flows kill`: building the tree, and attaching to it.

use serde_json::json;

use crate::placing::{CRAWL, SHARED_SOCKET, TOO_MUCH};
use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, assert_one_message, assert_refused, eventually, in_both_families};

#[test]
fn a_vif_is_added_changed_listed_and_removed() {
    let scene = Scene::new();
    scene.host("weir vif add /a --rate 8mbit; weir vif add //a/b/ --weight 3 --match 'tcp port 80'").runs_silently();
    assert_eq!(scene.paths(), ["/", "/a", "/a/b"]);
    scene.host("weir vif set /a --dir up --rate 2mbit --delay 5ms").runs_silently();
    let a = scene.vif("/a");
    assert_eq!(json!([a["owner"], a["up"]["rate"], a["down"]["rate"]]), json!(["user", 2_000_000, 8_000_000]));
    assert_eq!(json!([a["up"]["delay_us"], a["down"]["delay_us"]]), json!([5000, 0]));
    let table = scene.host("weir vif ls /a").run();
    assert!(table.contains("delay=5ms,none") && table.ends_with("weight=3 match='tcp port 80'"), "{table}");

    scene.host("weir vif set /a/b --match none").runs_silently();
    let b = scene.vif("/a/b");
    assert_eq!(json!([b["match"], b["up"]["weight"]]), json!([null, 3]));
    scene.host("weir vif rm /a/b; weir vif rm /a").runs_silently();
    assert_eq!(scene.paths(), ["/"]);
}

#[test]
fn every_flag_reaches_the_server_and_can_be_undone() {
    let scene = Scene::new();
    scene
        .host(
            "seq 1 100 >link.trace
             weir vif set / --rate 9mbit
             weir vif add /a --rate 8mbit --min 1mbit --weight 2 --priority -3 --background --block=drop \
                 --delay 4ms,5ms --jitter 1ms --loss 0.5% --reorder 2% --seed 7 --queue 50p --trace link.trace",
        )
        .runs_silently();
    let table = scene.host("weir vif ls /a").run();
    let words = "min=1mbit weight=2 priority=-3 background=15ms block=drop delay=4ms,5ms jitter=1ms loss=0.5% \
                 reorder=2% seed=7 queue=50p trace=link.trace";
    assert!(table.ends_with(words), "{table}");
    scene.host("weir vif set /a --profile none --min none --weight 1 --priority 0 --no-background --no-block").run();
    scene.host("weir vif ls /a | tail -1 | xargs").prints("/a user 0 0 none none 0 B 0 B 0");
}

#[test]
fn a_long_trace_is_taken() {
    let scene = Scene::new();
    scene.host("seq 1 1000000 >long.trace; weir vif add /a --trace long.trace").runs_silently();
    assert_eq!(scene.vif("/a")["down"]["trace"], "long.trace");
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let scene = Scene::new();
    scene.host("weir vif add /a --rate 2mbit; printf '5\n4\n' >bad.trace").run();
    let before = scene.json("vif ls");
    for (line, words) in [
        ("vif add /a", "exists already"),
        ("vif add /x/y", "/x"),
        ("vif add '/a/new\nline'", "name"),
        ("vif add b", "write /b"),
        ("vif add /a/b --min 3mbit", "min"),
        ("vif add /b --queue 100p", "rate"),
        ("vif add /b --trace bad.trace", "bad.trace:2"),
        ("vif set /x --rate 1mbit", "/x"),
        ("vif set /a", "nothing to change"),
        ("vif set /a --dir up --down 1mbit", "--dir"),
        ("vif set nobody:/ --rate 1mbit", "nobody"),
        ("vif rm /x", "/x"),
        ("vif rm /", "root"),
        ("vif ls /x", "/x"),
        ("vif move 1 /a", "no guest has"),
        ("nice 1mbit 1", "no guest has"),
        ("flows /x", "/x"),
        ("flows kill /x", "/x"),
    ] {
        scene.host(&format!("weir {line}")).fails_with(words);
    }
    for (line, words) in [
        ("vif add /b --match 'port 99999'", "not a port"),
        ("vif add /b --owner stranger", "no user"),
        ("vif add /b --loss 5", "5%"),
        ("vif move x /a", "4242:3"),
        ("nice 5 1", "bits or bytes"),
        ("run --vif /x -- echo ran", "/x"),
    ] {
        assert_refused(&scene.host(&format!("weir {line}")).outcome(), words);
    }
    assert_eq!(scene.json("vif ls"), before);
}

#[test]
fn a_share_with_no_rate_above_it_gets_a_warning() {
    let scene = Scene::new();
    let added = scene.host("weir vif add /a --priority 1").outcome();
    assert!(added.status.success(), "{added:#?}");
    assert_one_message(&added, "rate");
    scene.host("weir vif set / --rate 8mbit; weir vif add /b --priority 1").runs_silently();
}

#[test]
fn a_change_applies_to_an_open_connection() {
    let scene = Scene::new();
    scene.host("weir vif add /a").run();
    let mut guest = scene.guest_with("--vif /a");
    let mut server = scene.server_on(7000, &mut guest);
    scene.host("weir vif set /a --rate 8mbit").run();
    let ceiling = Ceiling::from_now(8);
    server.pours_into(&mut guest, 1_500_000);
    ceiling.admits(1_500_000);

    scene.host(&format!("weir vif set /a --rate {CRAWL}")).run();
    server.begins("drain");
    guest.begins(&format!("pour_and_close {TOO_MUCH}"));
    eventually("the upload has begun", || scene.flow_to(7000)["up_bytes"].as_u64() > Some(10_000));
    scene.host("weir vif set /a --rate none").run();
    server.ends_with(&format!("{TOO_MUCH} bytes, EOF"));
}

#[test]
fn a_private_server_is_named_by_its_guests_name_or_pid() {
    let scene = Scene::new();
    let mut first = scene.guest_with("--name twin");
    scene.host("weir vif set twin:/ --rate 1mbit; weir vif add twin://a").runs_silently();
    assert_eq!(scene.paths(), ["twin:/", "twin:/a"]);

    let mut second = scene.guest_with("--name twin");
    let pids = [first.ask("pid"), second.ask("pid")];
    scene.host("weir vif set twin:/ --rate 2mbit").fails_with(&pids.join(", "));
    scene.host(&format!("weir vif set {}:/ --rate 2mbit", pids[1])).runs_silently();
    assert_eq!(pids.map(|pid| scene.vif(&format!("{pid}:/"))["up"]["rate"].take()), [1_000_000, 2_000_000]);
    second.does("sh weir vif add ${WEIR_VIF}/b; weir vif add b/c");
    assert_eq!(scene.paths(), ["twin:/", "twin:/", "twin:/a", "twin:/b", "twin:/b/c"]);
}

#[test]
fn a_guest_is_moved_with_its_open_connections() {
    let scene = Scene::new();
    scene.host(&format!("weir vif add /slow --rate {CRAWL}; weir vif add /free")).run();
    let mut guest = scene.guest_with("--vif /slow");
    let mut server = scene.server_on(7000, &mut guest);
    scene.host(&format!("weir vif move {} /free", guest.ask("pid"))).runs_silently();
    assert_eq!(scene.status()["guests"][0]["vif"], "/free");
    assert_eq!(scene.flow_to(7000)["vif"], "/free");
    guest.pours_into(&mut server, TOO_MUCH);
    scene.host("weir vif rm /slow").runs_silently();
}

#[test]
fn a_process_is_moved_with_its_future_children_and_without_its_parent() {
    let scene = Scene::new();
    scene.host("weir vif add /a; weir vif add /a/b").run();
    let mut guest = scene.guest_with("--vif /a");
    guest.does("fork");
    let _open = scene.server_on(7000, &mut guest);
    let pid = guest.ask("pid");
    scene.host(&format!("weir vif move {pid} /a/b")).runs_silently();
    let _later = scene.server_on(7001, &mut guest);
    guest.does("fork");
    let _childs = scene.server_on(7002, &mut guest);
    assert_eq!([7000, 7001, 7002].map(|port| scene.flow_to(port)["vif"].take()), ["/a/b"; 3]);

    guest.does("leave");
    scene.host(&format!("weir vif move {pid} /a")).runs_silently();
    assert_eq!(scene.flow_to(7001)["vif"], "/a");
    scene.host(&format!("weir vif move {pid} /a/b")).runs_silently();
    guest.does("leave");
    let _parents = scene.server_on(7003, &mut guest);
    assert_eq!(scene.flow_to(7003)["vif"], "/a");
}

#[test]
fn one_socket_is_moved() {
    in_both_families(|scene| {
        scene.host("weir vif add /a; weir vif add /a/b --rate 8mbit").run();
        let mut guest = scene.guest_with("--vif /a");
        let _other = scene.server_on(7000, &mut guest);
        let mut server = scene.server_on(7001, &mut guest);
        let (pid, fd) = (guest.ask("pid"), guest.ask("fd"));
        scene.host(&format!("weir vif move {pid}:{fd} /a/b")).runs_silently();
        assert_eq!([7000, 7001].map(|port| scene.flow_to(port)["vif"].take()), ["/a", "/a/b"]);
        let ceiling = Ceiling::from_now(8);
        guest.pours_into(&mut server, 1_000_000);
        ceiling.admits(1_000_000);
        scene.host(&format!("weir vif move {pid}:0 /a/b")).fails_with("socket");
        scene.host(&format!("weir vif move {pid}:999 /a/b")).fails_with("999");
    });
}

#[test]
fn a_program_moves_its_own_sockets_by_the_protocol() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--vif /");
    let added = guest.requests(SHARED_SOCKET, json!({"request": "add_vif", "path": "/mine"}));
    assert_eq!(added["ok"]["path"], "/mine", "{added}");
    let mut server = scene.server_on(7000, &mut guest);
    let move_last = |guest: &mut Peer| {
        let request = json!({"request": "move", "fd": guest.number("fd"), "path": "/mine"});
        let answer = guest.requests(SHARED_SOCKET, request);
        assert_eq!(answer["ok"]["path"], "/mine", "{answer}");
    };
    move_last(&mut guest);
    server.does("udp $FAR 7001");
    guest.does("udp $ANY 0");
    move_last(&mut guest);
    guest.does("sendto $FAR 7001 hello");
    server.answers("recvfrom", "hello from $HOST");
    assert_eq!([7000, 7001].map(|port| scene.flow_to(port)["vif"].take()), ["/mine"; 2]);
}

#[test]
fn nice_limits_a_running_guest_on_any_server() {
    let scene = Scene::new();
    let guests = [scene.guest_with("--name private"), scene.guest_with("--vif /")];
    let mut bystander = scene.guest_with("--vif /");
    for (port, mut guest) in (7000..).zip(guests) {
        let mut server = scene.server_on(port, &mut guest);
        let pid = guest.ask("pid");
        scene.host(&format!("weir nice 8mbit {pid}")).runs_silently();
        let ceiling = Ceiling::from_now(8);
        guest.pours_into(&mut server, 1_000_000);
        ceiling.admits(1_000_000);

        scene.host(&format!("weir nice {CRAWL} {pid}")).runs_silently();
        let mut other = scene.server_on(port + 100, &mut bystander);
        bystander.pours_into(&mut other, TOO_MUCH);
        scene.host(&format!("weir nice none {pid}")).runs_silently();
        server.pours_into(&mut guest, TOO_MUCH);
    }
}

#[test]
fn a_match_takes_flows_by_port_address_name_and_protocol() {
    in_both_families(|scene| {
        let _resolver = scene.far("resolver.py $FAR $ELSEWHERE").peer();
        scene.root("echo nameserver $FAR >/etc/resolv.conf").run();
        scene
            .host(
                "weir vif add /port --match 'tcp dst port 7001'
                 weir vif add /address --match \"tcp and host $FAR\"
                 weir vif add /name --match 'host *.site.test'
                 weir vif add /udp --match 'udp and not port 53'
                 weir vif add /udp/deeper --match 'port 7004'",
            )
            .runs_silently();
        let (mut guest, mut server) = (scene.guest_with("--vif /"), scene.far_peer());
        guest.answers("lookup www.site.test", "$ELSEWHERE");
        for (address, port, vif) in [
            ("$REMOTE", 7000, "/"),
            ("$REMOTE", 7001, "/port"),
            ("$FAR", 7002, "/address"),
            ("$ELSEWHERE", 7003, "/name"),
        ] {
            server.does(&format!("listen {address} {port}"));
            guest.does(&format!("connect {address} {port}"));
            assert_eq!(scene.flow_to(port)["vif"], vif);
        }
        server.does("udp $FAR 7004");
        guest.does("udp $ANY 0");
        guest.does("sendto $FAR 7004 hello");
        server.answers("recvfrom", "hello from $HOST");
        assert_eq!(scene.flow_to(7004)["vif"], "/udp/deeper");
    });
}

#[test]
fn a_match_takes_flows_by_interface_and_by_who_opened_them() {
    let scene = Scene::new();
    let vpn = scene.add_vpn();
    scene
        .host(
            "weir vif add /vpn --match 'interface vpn0'
             weir vif add /lo --match 'interface lo'
             weir vif add /in --match 'dst port 8000'",
        )
        .run();
    let (mut guest, mut far, mut host) = (scene.guest_with("--vif /"), scene.far_peer(), scene.host_peer());
    far.does("listen $ANY 7000");
    guest.does("connect $FAR 7000");
    far.does("listen $ANY 7001");
    guest.does(&format!("connect {} 7001", vpn.far));
    host.does("listen $LOOPBACK 7002");
    guest.does("connect $LOOPBACK 7002");
    host.answers("accept", "$LOOPBACK");
    guest.does("listen $ANY 8000");
    far.does("connect $HOST 8000");
    guest.answers("accept", "$FAR");
    let ports = [7000, 7001, 7002, far.ask("port").parse().unwrap()];
    assert_eq!(ports.map(|port| scene.flow_to(port)["vif"].take()), ["/", "/vpn", "/lo", "/in"]);
}

#[test]
fn an_open_connection_follows_a_match_that_comes_and_goes() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--vif /");
    let mut server = scene.server_on(7000, &mut guest);
    for (line, vif) in [
        (&*format!("add /a --rate {CRAWL} --match 'port 7000'"), "/a"),
        ("set /a --match none", "/"),
        ("set /a --match tcp", "/a"),
        ("rm /a", "/"),
    ] {
        scene.host(&format!("weir vif {line}")).runs_silently();
        assert_eq!(scene.flow_to(7000)["vif"], vif, "{line}");
    }
    guest.pours_into(&mut server, TOO_MUCH);
}

#[test]
fn with_pids_every_flow_has_its_process() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--pids");
    let mut server = scene.server_on(7000, &mut guest);
    server.does("udp $FAR 7001");
    let sender = guest.number("sh echo $$; echo -n brief >/dev/udp/$FAR/7001");
    server.answers("recvfrom", "brief from $HOST");
    assert_eq!([7000, 7001].map(|port| scene.flow_to(port)["pid"].take()), [guest.number("pid"), sender]);
}

#[test]
fn kill_resets_the_flows_that_match_at_both_ends() {
    let scene = Scene::new();
    scene.host("weir vif add /a").run();
    let (mut guest, mut bystander) = (scene.guest_with("--vif /a --name one"), scene.guest_with("--vif /"));
    let _spared = scene.server_on(7000, &mut guest);
    let mut killed = scene.server_on(7001, &mut guest);
    let mut outside = scene.server_on(7002, &mut bystander);
    assert_eq!(["flows /a", "flows one", "flows /"].map(|command| scene.listed(command, "flows").len()), [2, 2, 3]);

    scene.host("weir flows kill /a --match 'port 7001 or 7002'").prints("killed 1 flow");
    guest.answers("recv", "ECONNRESET");
    killed.answers("recv", "ECONNRESET");
    scene.host("weir flows kill /a; weir flows kill /a").prints("killed 1 flow\nkilled 0 flows");
    bystander.talks_with(&mut outside);
}

#[test]
fn each_listed_profile_is_what_the_flag_sets() {
    let scene = Scene::new();
    let profiles = scene.listed("profiles", "profiles");
    assert_eq!(profiles.len(), 4);
    for profile in profiles {
        scene.host(&format!("weir vif set / --profile {}", profile["name"])).runs_silently();
        let root = scene.vif("/");
        for direction in ["up", "down"] {
            for (key, value) in profile[direction].as_object().unwrap() {
                assert_eq!(root[direction][key], *value, "{key} of {profile}");
            }
        }
    }
}

#[test]
fn a_flow_keeps_the_name_that_its_peer_had_when_it_began() {
    let scene = Scene::new();
    let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
    scene.root("echo nameserver $FAR >/etc/resolv.conf").run();
    scene.host("weir vif add /name --match 'host first.test'").runs_silently();
    let mut guest = scene.guest_with("--vif /");
    guest.answers("lookup first.test", "$REMOTE");
    let _first = scene.server_on(7000, &mut guest);
    guest.answers("lookup second.test", "$REMOTE");
    scene.host("weir vif add /other --match 'host second.test'").runs_silently();
    assert_eq!(scene.flow_to(7000)["vif"], "/name");
    let _second = scene.server_on(7001, &mut guest);
    assert_eq!(scene.flow_to(7001)["vif"], "/other");
}

#[test]
fn nice_says_which_matches_it_passes_by_and_none_undoes_it() {
    let scene = Scene::new();
    scene.host("weir vif add /slow --match 'port 7000' --rate 2mbit").runs_silently();
    let mut guest = scene.guest_with("--vif /");
    let (pid, _server) = (guest.ask("pid"), scene.server_on(7000, &mut guest));
    crate::scene::assert_one_message(&scene.host(&format!("weir nice 50mbit {pid}")).outcome(), "/slow");
    scene.host(&format!("weir nice none {pid}")).runs_silently();
    assert_eq!(scene.flow_to(7000)["vif"], "/slow");
    assert_eq!(scene.paths(), ["/", "/slow"]);
}

#[test]
fn a_guest_whose_last_datagram_is_blocked_still_leaves() {
    let scene = Scene::new();
    let script = "weir vif add k --match udp --block; echo hello >/dev/udp/$FAR/9";
    scene.host(&format!("weir vif add /g; weir run --vif /g -- bash -ec '{script}'")).runs_silently();
    crate::scene::eventually("its VIF has gone", || scene.paths() == ["/", "/g"]);
}

#[test]
fn flags_that_would_silently_do_nothing_are_refused() {
    let scene = Scene::new();
    scene.guest().cannot("weir run --vif . --loopback all --delay 50ms -- true", "--loopback");
    for line in ["weir vif set / --block refuse", "weir run --block drop -- true"] {
        crate::scene::assert_one_message(&scene.host(line).outcome(), "--block=drop");
    }
}
