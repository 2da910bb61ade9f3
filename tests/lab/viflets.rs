//! Viflets on live VIFs: loading them, their order, and what they may and may not emit.

use std::path::Path;

use serde_json::{Value, json};

use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, assert_refused, eventually, in_both_families};

impl Scene {
    /// Puts example modules in the home directory. `wayward` is the test program.
    #[track_caller]
    pub fn modules(&self, names: &str) {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        for name in names.split_whitespace() {
            let (file, line) = match name {
                "wayward" => (
                    root.join("plugins/c/weir.h"),
                    "clang --target=wasm32 -O1 -nostdlib -Wl,--no-entry -o wayward.wasm /run/lab/bin/wayward.c".into(),
                ),
                _ => (root.join(format!("target/plugins/{name}.wasm")), format!("cp /run/lab/bin/{name}.wasm .")),
            };
            assert!(file.exists(), "{} is missing; run `make -C plugins`", file.display());
            self.lab.install([file]).unwrap();
            self.host(&line).run();
        }
    }

    /// The first viflet that is listed.
    #[track_caller]
    pub fn viflet(&self) -> Value {
        self.listed("viflet ls", "viflets").remove(0)
    }
}

impl Peer {
    /// Waits for just these numbered datagrams, in their order.
    #[track_caller]
    pub fn gets_numbers(&mut self, expected: impl Iterator<Item = usize>) {
        let expected: Vec<_> = expected.collect();
        eventually("all datagrams have come", || self.numbers().len() >= expected.len());
        assert_eq!(self.numbers(), expected);
    }
}

#[test]
fn streams_datagrams_and_pings_pass_a_viflet_unchanged() {
    in_both_families(|scene| {
        scene.modules("queue-c");
        let mut guest = scene.guest_with("--name g --viflet queue-c.wasm");
        let mut server = scene.server_on(7000, &mut guest);
        guest.pours_into(&mut server, 3_000_000);
        server.pours_into(&mut guest, 3_000_000);
        let mut local = scene.host_peer();
        local.does("echo_service $LOOPBACK 7002");
        guest.reaches("$LOOPBACK 7002");
        guest.datagram_gets("$LOOPBACK 7002", "hello");
        guest.is_refused("$REMOTE 7003");
        let mut server = scene.datagram_peer(7001, &mut guest);
        server.begins("echo_datagram_sizes");
        guest.does("try_datagram_sizes");
        server.ends_with("ok");
        guest.answers("sh ping -c1 $REMOTE | grep -c ttl", "1");
        let viflet = scene.viflet();
        assert!(viflet["received"].as_u64().unwrap() > 4000, "{viflet:#}");
        assert_eq!((&viflet["state"], &viflet["refused"]), (&json!("running"), &json!(0)));
        assert_eq!(scene.vif("g:/")["viflet"], "queue-c.wasm");
    });
}

#[test]
fn loading_replacing_and_removing_lose_nothing_that_is_held() {
    let scene = Scene::new();
    scene.modules("wayward queue-c");
    let mut guest = scene.guest_with("--name g --rate 400kbit");
    let mut echo = scene.far_peer();
    echo.does("udp $REMOTE 7001");

    guest.does("udp $ANY 0");
    guest.does("aim $REMOTE 7001");
    // Far more than the VIF's own queue would take.
    for (round, next) in ["queue-c.wasm", "none"].into_iter().enumerate() {
        scene.host("weir vif set g:/ --viflet wayward.wasm:does=hoard,max-hold=60s").runs_silently();
        guest.does("sendto $REMOTE 7009 go");
        guest.does("send_numbered 60 1000");
        eventually("all are held", || scene.viflet()["held"].as_u64() > Some(60));
        let start = std::time::Instant::now();
        scene.host(&format!("weir vif set g:/ --viflet {next}")).runs_silently();
        guest.does("send_numbered 5 1000");
        echo.gets_numbers((0..=round).flat_map(|_| (0..60).chain(0..5)));
        assert!(start.elapsed().as_millis() > 1000, "they left faster than the rate");
        if round == 0 {
            assert_eq!((&scene.viflet()["received"], &scene.viflet()["sent"]), (&json!(5), &json!(5)));
        }
    }
    assert_eq!(scene.vif("g:/")["up"]["drops"], 0);
    assert_eq!(scene.listed("viflet ls", "viflets"), [] as [Value; 0]);
}

#[test]
fn removing_a_viflet_gains_nothing_on_the_rate() {
    let scene = Scene::new();
    scene.modules("queue-c");
    let mut guest = scene.guest_with("--name g --rate 8mbit");
    let (mut server, ceiling) = (scene.server_on(7000, &mut guest), Ceiling::from_now(8));
    server.begins("pour_and_close 4000000");
    guest.begins("drain");
    for _ in 0..8 {
        scene.host("weir vif set g:/ --viflet queue-c.wasm; sleep 0.4; weir vif set g:/ --viflet none").runs_silently();
    }
    guest.ends_with("4000000 bytes, EOF");
    ceiling.admits(4_000_000);
}

#[test]
fn a_stream_stays_whole_while_viflets_come_and_go_and_workers_die() {
    let scene = Scene::new();
    scene.modules("queue-c drr");
    let mut guest = scene.guest_with("--name g --rate 40mbit");
    let (_echoes, mut havoc) = (scene.echoes(&["$REMOTE 7000"]), scene.havoc());
    guest.reaches("$REMOTE 7000");
    guest.begins("pour_and_drain 8000000");
    for module in ["queue-c.wasm", "drr.wasm", "none", "drr.wasm", "queue-c.wasm:limit=50"] {
        scene.host(&format!("weir vif set g:/ --viflet {module}")).runs_silently();
    }
    havoc.kills("worker");
    guest.ends_with("8000000 bytes, EOF");
    assert_eq!(scene.viflet()["state"], "running");
}

#[test]
fn a_priority_viflet_decides_who_gets_the_rate_each_way() {
    let scene = Scene::new();
    scene.modules("priority");
    scene.host("weir vif add /a --rate 8mbit --viflet priority.wasm:port=7001,port=7003,limit=64").runs_silently();
    for (port, way) in [(7000, "up_bytes"), (7002, "down_bytes")] {
        let [mut bulk, mut urgent] = [port, port + 1].map(|port| {
            let mut guest = scene.guest_with("--vif /a");
            let server = scene.server_on(port, &mut guest);
            if way == "up_bytes" { [guest, server] } else { [server, guest] }
        });
        let moved = || scene.flow_to(port)[way].as_u64().unwrap();
        bulk[1].begins("drain");
        bulk[0].begins("pour 50000000");
        eventually("the bulk stream flows", || moved() > 600_000);
        let (before, ceiling, [sender, reader]) = (moved(), Ceiling::from_now(8), &mut urgent);
        sender.pours_into(reader, 2_000_000);
        ceiling.admits(2_000_000);
        // With equal shares it would have had as much.
        assert!(moved() - before < 1_000_000, "the bulk stream moved {} bytes meanwhile", moved() - before);
        scene.host("weir flows kill /a").run();
    }
}

#[test]
fn a_viflet_can_rewrite_answer_and_wait() {
    in_both_families(|scene| {
        scene.modules("wayward rewrite");
        let _echoes = scene.echoes(&["$REMOTE 7000"]);
        let mut guest = scene.guest_with("--name g --viflet wayward.wasm:does=capitalise,dir=up");
        for open in ["connect $REMOTE 7000", "udp $ANY 0"] {
            guest.does(open);
            if open.starts_with("udp") {
                guest.does("aim $REMOTE 7000");
            }
            guest.does("send gone");
            guest.answers("recv", "GOne");
        }
        scene.host("weir vif set g:/ --dir up --viflet wayward.wasm:does=answer").runs_silently();
        guest.does("send go");
        guest.answers("recv", "no");
        guest.answers("recv", "go");
        scene.host("weir vif set g:/ --dir up --viflet wayward.wasm:does=delay").runs_silently();
        crate::paths::takes_at_least(300, || {
            guest.does("send go");
            guest.answers("recv", "go");
        });

        let (from, to) = (scene.endpoint("$ELSEWHERE", 53), scene.endpoint("$REMOTE", 7001));
        scene.host(&format!("weir vif set g:/ --viflet 'rewrite.wasm:ttl=9,from={from},to={to}'")).runs_silently();
        let mut server = scene.far_peer();
        server.does("udp $REMOTE 7001 recvttl=1");
        guest.does("udp $ANY 0");
        guest.does("sendto $ELSEWHERE 53 ping");
        server.answers("recvfrom", "ping from $HOST");
        server.answers("header_field", "9");
        server.does("reply pong");
        guest.answers("recvfrom", "pong from $ELSEWHERE");
    });
}

#[test]
fn a_forged_source_goes_nowhere() {
    in_both_families(|scene| {
        scene.modules("wayward");
        let other = scene.endpoint("$ELSEWHERE", 9);
        let mut guest = scene.guest_with(&format!("--name g --viflet 'wayward.wasm:does=forge,other={other}'"));
        let mut server = scene.datagram_peer(7000, &mut guest);
        guest.does("send go");
        guest.does("send after");
        server.answers("recvfrom", "after from $HOST");
        server.does("reply go");
        server.does("reply after");
        guest.answers("recv", "after");
        assert_eq!(scene.viflet()["refused"], 2);
        scene.assert_logged("was refused a packet with another's addresses");
        let mut stream = scene.server_on(7001, &mut guest);
        guest.does("send go");
        eventually("the segment is refused", || scene.viflet()["refused"].as_u64() > Some(2));
        stream.answers("hears_within 0", "nothing");
    });
}

#[test]
fn what_a_guests_viflet_emits_meets_the_lists_filters_and_matches_above() {
    let scene = Scene::new();
    scene.modules("wayward");
    scene
        .host("weir vif add /a --deny $ELSEWHERE:7001 --filter 'not port 7002 and not udp[8:2] = 0x6e6f'")
        .runs_silently();
    scene.host("weir vif add /a/barred --match 'port 7003' --block=drop").runs_silently();
    let mut guest = scene.guest_with("--vif /a");
    guest.does("sh weir vif add mine --match udp");
    let mut witness = scene.datagram_peer(7000, &mut guest);
    for (port, arrives) in [(7001, false), (7002, false), (7003, false), (7004, true)] {
        let mut target = scene.far_peer();
        target.does(&format!("udp $ELSEWHERE {port}"));
        guest.does(&format!("sh weir vif set mine --viflet wayward.wasm:does=redirect,other=$ELSEWHERE:{port}"));
        guest.does("send go");
        guest.does("send after");
        witness.answers("recvfrom", "after from $HOST");
        if arrives { target.answers("recvfrom", "go from $HOST") } else { target.hears_nothing() }
    }
    // The answer is "no", which the filter above forbids.
    guest.does("sh weir vif set mine --viflet wayward.wasm:does=answer,dir=up 2>/dev/null");
    guest.does("send go");
    witness.answers("recvfrom", "go from $HOST");
    witness.does("reply after");
    guest.answers("recv", "after");
}

#[test]
fn copies_keep_to_the_rate_above() {
    let scene = Scene::new();
    scene.modules("wayward");
    scene.host("weir vif add /a --rate 1mbit && weir vif add /a/b --viflet wayward.wasm:does=multiply").runs_silently();
    let mut guest = scene.guest_with("--vif /a/b");
    let mut server = scene.datagram_peer(7000, &mut guest);
    crate::paths::takes_at_least(1000 + 700, || {
        guest.does(&format!("send go{}", "x".repeat(998)));
        server.answers("count_flood", "100000");
    });
}

#[test]
fn a_guests_last_datagram_is_delivered_after_it_has_gone() {
    let scene = Scene::new();
    scene.modules("wayward");
    let mut server = scene.far_peer();
    server.does("udp $REMOTE 7000");
    scene
        .host("weir run --viflet wayward.wasm:does=delay -- bash -c 'printf go >/dev/udp/$REMOTE/7000'")
        .runs_silently();
    server.answers("recvfrom", "go from $HOST");
    scene.await_no_weir();
}

#[test]
fn viflets_start_again_after_any_death_and_after_an_upgrade_with_their_counters() {
    let scene = Scene::new();
    scene.modules("wayward");
    let _echoes = scene.echoes(&["$REMOTE 7000"]);
    let (mut guest, mut havoc) = (scene.guest_with("--name g --viflet wayward.wasm:does=capitalise"), scene.havoc());
    guest.datagram_gets("$REMOTE 7000", "hello");
    for (round, role) in ["worker", "controller", "keeper", "upgrade"].into_iter().enumerate() {
        if role == "upgrade" {
            drop(scene.host("weir upgrade").run())
        } else {
            havoc.kills(role)
        }
        guest.does("send go");
        guest.answers("recv", "GO");
        assert_eq!(scene.viflet()["counters"]["seen"], 4 + 2 * round, "after the {role}");
    }
}

#[test]
fn a_configuration_has_viflets_and_a_reload_leaves_them_running() {
    let scene = Scene::new();
    scene.modules("wayward");
    let write = |viflet: &str| {
        scene.host(&format!("mkdir -p .config/netweir; cp wayward.wasm .config/netweir/w.wasm; printf '[vif.\"/a\"]\\r\\n{viflet}\\r\\n' >.config/netweir/config.toml")).run()
    };
    write("viflet = \"w.wasm:does=nothing\"");
    let _echoes = scene.echoes(&["$REMOTE 7000"]);
    let mut guest = scene.guest_with("--vif /a");
    guest.datagram_gets("$REMOTE 7000", "hello");
    scene.host("weir reload").run();
    assert_eq!(scene.viflet()["counters"]["seen"], 2);
    write("viflet = \"w.wasm:does=never\"");
    scene.host("weir reload").fails_with("config.toml:1:6: /a: w.wasm ran too long");
    assert_eq!(scene.viflet()["counters"]["seen"], 2);
    write("");
    scene.host("weir reload").run();
    assert_eq!(scene.vif("/a")["viflet"], json!(null));
}

#[test]
fn a_bad_module_is_refused_and_the_old_one_stays() {
    let scene = Scene::new();
    scene.modules("queue-c echo");
    scene
        .host("weir vif add /a --viflet queue-c.wasm; head -c 200 queue-c.wasm >cut.wasm; echo '(module)' >text.wat")
        .run();
    scene
        .host(r"printf '\0asm\1\0\0\0' >empty.wasm; sed s/weir_interface_1/weir_interface_2/g queue-c.wasm >new.wasm")
        .run();
    scene.host(r"sed 's/weir\x04drop/weir\x04open/' queue-c.wasm >open.wasm").run();
    for (module, words) in [
        ("missing.wasm", "cannot read the module missing.wasm"),
        ("text.wat", "text.wat is not a WebAssembly binary"),
        ("/dev/zero", "is larger than 4 MiB"),
        ("cut.wasm", "cut.wasm is not a valid WebAssembly module"),
        ("empty.wasm", "does not export weir_interface_1"),
        ("new.wasm", "is for version 2 of the interface"),
        ("open.wasm", "weir::open"),
        ("echo.wasm", "is not a viflet: it does not export enqueue"),
        ("queue-c.wasm:limit=0", "refused to start: cannot use limit=0"),
        ("queue-c.wasm:max-memory=64KiB", "past max-memory=64KiB"),
        ("queue-c.wasm:on-failure=maybe", "on-failure: write queue or block"),
    ] {
        scene.host(&format!("weir vif set /a --rate 1mbit --viflet {module}")).fails_with(words);
    }
    assert_eq!((&scene.vif("/a")["viflet"], &scene.vif("/a")["up"]["rate"]), (&json!("queue-c.wasm"), &json!(null)));
    assert_refused(&scene.host("weir run --viflet cut.wasm -- echo ran").outcome(), "not a valid");
    scene.host("weir vif set /a --dir up --viflet none").fails_with("remove it without --dir");
    crate::scene::assert_one_message(
        &scene.host("weir vif set /a --dir up --viflet queue-c.wasm").outcome(),
        "no longer sees the other direction",
    );
    let warned = scene.host("weir vif set /a --viflet queue-c.wasm:limt=5").outcome();
    crate::scene::assert_one_message(&warned, "did not read limt=5");
}

#[test]
fn a_viflet_takes_connections_off_the_socket_path() {
    let scene = Scene::new();
    scene.modules("queue-c");
    let mut guest = scene.guest_with("--path sockets --viflet queue-c.wasm");
    let _server = scene.server_on(7000, &mut guest);
    assert_eq!((&scene.flow_to(7000)["path"], scene.viflet()["received"].as_u64() > Some(3)), (&json!("frames"), true));
}

#[test]
fn what_a_viflet_held_goes_on_from_its_place_and_never_to_a_strangers_vif() {
    let scene = Scene::new();
    scene.modules("wayward queue-c");
    scene
        .host("weir vif add /p; weir vif add /p/c --viflet queue-c.wasm:dir=up; weir vif add /p/c/t --match tcp")
        .runs_silently();
    let mut guest = scene.guest_with("--vif /p/c");
    let mut stream = scene.server_on(7000, &mut guest);
    scene.host("weir vif set /p --viflet wayward.wasm:does=hoard,dir=up").runs_silently();
    guest.does("send go");
    let mut server = scene.datagram_peer(7001, &mut guest);
    guest.does("send_numbered 10 100");
    eventually("all are held", || scene.viflet()["held"].as_u64() > Some(10));
    scene.host("weir vif rm /p/c/t; weir vif add /other --viflet queue-c.wasm").runs_silently();
    let received = |path: &str| scene.listed(&format!("viflet ls {path}"), "viflets")[0]["received"].as_u64().unwrap();
    let before = received("/p/c");
    scene.host("weir vif set /p --viflet none").runs_silently();
    server.gets_numbers(0..10);
    stream.answers("recv", "go");
    assert!(received("/p/c") < before + 10 && received("/other") == 0);
}
