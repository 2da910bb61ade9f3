//! `weir service`: on ports of the host, and on a VIF's packets.

use serde_json::{Value, json};

use crate::rates::Ceiling;
use crate::scene::{Peer, Scene, eventually, in_both_families};

impl Scene {
    /// The first service that is listed.
    #[track_caller]
    fn service(&self) -> Value {
        self.listed("service ls", "services").remove(0)
    }
}

impl Peer {
    /// The reset may come before `connect` has returned.
    #[track_caller]
    fn is_reset_at(&mut self, place: &str) {
        let answer = self.ask(&format!("connect {place}"));
        assert_eq!(if answer == "ok" { self.ask("recv") } else { answer }, "ECONNRESET");
    }
}

#[test]
fn an_echo_answers_every_size_from_the_address_that_was_asked() {
    in_both_families(|scene| {
        scene.modules("echo");
        scene.root("ip address add $SPARE/$PREFIX dev eth0 $([ $IP = -6 ] && echo nodad)").run();
        scene
            .host("weir service add u echo.wasm --udp 7000 && weir service add t echo.wasm --tcp 7000")
            .runs_silently();
        let mut client = scene.far_peer();
        for address in ["$HOST", "$SPARE"] {
            client.datagram_gets(&format!("{address} 7000"), "hello");
        }
        client.does("try_datagram_sizes");
        client.reaches("$HOST 7000");
        client.does("try_write_sizes");
        client.answers("pour_and_drain 5000000", "5000000 bytes, EOF");
        let mut guest = scene.guest();
        guest.reaches("$LOOPBACK 7000");
        scene.host("weir service rm t && weir service rm u").runs_silently();
        guest.answers("recv", "ECONNRESET");
        client.is_refused("$HOST 7000");
        client.datagram_gets("$HOST 7000", "ECONNREFUSED");
    });
}

#[test]
fn the_relay_fans_out_in_order_and_brings_answers_back() {
    let scene = Scene::new();
    scene.modules("relay");
    scene.host("weir service add r relay.wasm:to=$REMOTE:7001,'to=[2001:db8:2::7]:7002' --udp 7000").runs_silently();
    let [mut client, mut one, mut other] = [(); 3].map(|()| scene.far_peer());
    one.does("udp $REMOTE 7001");
    other.does("udp 2001:db8:2::7 7002");
    client.does("udp $ANY 0");
    client.does("aim $HOST 7000");
    client.does("send ping");
    one.answers("recvfrom", "ping from $HOST");
    other.answers("recv", "ping");
    one.does("reply pong");
    client.answers("recv", "pong");
    client.does("send_numbered 50 1200");
    one.gets_numbers(0..50);
    other.gets_numbers(0..50);
    assert_eq!(scene.service()["sent"], 103);
}

#[test]
fn the_forwarder_keeps_bytes_half_closes_and_resets_and_waits_for_a_slow_reader() {
    let scene = Scene::new();
    scene.modules("forward");
    scene.host("weir service add f forward.wasm:to=$REMOTE:7001,max-packets=64 --tcp 7000").runs_silently();
    let (mut client, mut server) = (scene.far_peer(), scene.far_peer());
    client.is_reset_at("$HOST 7000");
    server.does("listen $REMOTE 7001");
    client.does("connect $HOST 7000");
    server.answers("accept", "$HOST");
    server.begins("drain 4000000 0.2");
    client.does("pour 20000000");
    client.does("shutdown");
    server.ends_with("20000000 bytes, EOF");
    server.pours_into(&mut client, 3_000_000);
    client.does("connect $HOST 7000");
    server.answers("accept", "$HOST");
    client.talks_with(&mut server);
    server.does("reset");
    client.answers("recv", "ECONNRESET");

    server.does("close");
    server.does("listen $REMOTE 7001 reuseaddr=1");
    server.begins("accept_crowd 100");
    client.does("connect_crowd $HOST 7000 100");
    server.ends_with("ok");
    server.begins("echo_crowd");
    client.answers("call_crowd", "100");
    assert_eq!(
        (&scene.service()["state"], &scene.service()["counters"]["connections"]),
        (&json!("running"), &json!(103))
    );
}

#[test]
fn a_service_keeps_to_the_rates_and_blocks_above_it() {
    let scene = Scene::new();
    scene.modules("echo");
    scene.host("weir vif add /a --rate 8mbit && weir vif add /a/b").runs_silently();
    scene.host("for p in udp tcp; do weir service add $p echo.wasm --$p 7000 --vif /a/b; done").runs_silently();
    let (mut client, ceiling) = (scene.far_peer(), Ceiling::from_now(8));
    client.reaches("$HOST 7000");
    client.answers("pour_and_drain 1000000", "1000000 bytes, EOF");
    ceiling.admits(1_000_000);
    assert!(["up", "down"].iter().all(|way| scene.vif("/a")[way]["bytes"].as_u64() > Some(1_000_000)));

    scene.modules("queue-c");
    scene.host("weir vif set /a --viflet queue-c.wasm").runs_silently();
    let ceiling = Ceiling::from_now(8);
    client.reaches("$HOST 7000");
    client.answers("pour_and_drain 3000000", "3000000 bytes, EOF");
    ceiling.admits(3_000_000);

    scene.host("weir vif set /a --viflet none --rate none --up 400kbit").runs_silently();
    client.datagram_gets("$HOST 7000", "hello");
    crate::paths::takes_at_least(700, || {
        client.does("send_numbered 40 1000");
        client.gets_numbers(0..40);
    });
    scene.host("weir vif set /a --block").runs_silently();
    client.does("send held");
    client.hears_nothing();
    scene.host("weir vif set /a --no-block").runs_silently();
    client.answers("recv", "held");
    client.reaches("$HOST 7000");
    scene.host("weir vif set /a --block=refuse").runs_silently();
    client.answers("recv", "ECONNRESET");
    scene.host("weir vif rm /a/b").fails_with("it has a service");
}

#[test]
fn a_service_keeps_to_the_lists_and_filters_above_it() {
    let scene = Scene::new();
    scene.modules("wayward forward");
    let _echoes = scene.echoes(&["$REMOTE 7001"]);
    let (mut client, mut target) = (scene.far_peer(), scene.far_peer());
    target.does("udp $ELSEWHERE 7002");
    scene.host("weir service add u wayward.wasm:does=redirect,other=$ELSEWHERE:7002 --udp 7000").runs_silently();
    scene.host("weir service add t forward.wasm:to=$REMOTE:7001 --tcp 7000").runs_silently();
    let mut caller = scene.far_peer();
    caller.reaches("$HOST 7000");
    for (round, flags) in ["--allow none", "--allow all --filter 'not dst portrange 7001-7002'"].into_iter().enumerate()
    {
        scene.host(&format!("weir vif set / {flags}")).runs_silently();
        if round == 0 {
            caller.answers("recv", "ECONNRESET");
        }
        client.datagram_gets("$HOST 7000", "hello");
        client.does("send go");
        client.is_echoed();
        assert_eq!(scene.service()["refused"], round + 1);
        caller.is_reset_at("$HOST 7000");
    }
    target.hears_nothing();
    scene.host("weir vif set / --filter none").runs_silently();
    client.does("send go");
    target.answers("recvfrom", "go from $HOST");
    scene.host("weir vif set / --deny $FAR").runs_silently();
    client.does("send hello");
    client.hears_nothing();
}

#[test]
fn a_packet_service_answers_in_place_of_the_network() {
    in_both_families(|scene| {
        scene.modules("echo");
        let mut guest = scene.guest_with("--name g");
        let mut server = scene.server_on(7000, &mut guest);
        scene.host("weir service add e echo.wasm --vif g:/ --packets 'host '$SPARE' or tcp'").runs_silently();
        guest.pours_into(&mut server, 500_000);
        guest.datagram_gets("$SPARE 7", "hello");
        guest.answers("sh ping -c1 $SPARE | grep -c ttl", "1");

        guest.datagram_gets("$REMOTE 7", "ECONNREFUSED");
        assert!(scene.service()["received"].as_u64() > Some(300));
        scene.host("weir service rm e --vif g:/").runs_silently();
        guest.datagram_gets("$FAR 7", "ECONNREFUSED");
        assert_eq!(scene.listed("service ls", "services").len(), 0);
    });
}

#[test]
fn long_work_goes_on_in_a_thread_while_the_loop_answers() {
    let scene = Scene::new();
    scene.modules("wayward digest");
    scene
        .host("for p in udp tcp; do weir service add $p wayward.wasm:does=ponder,max-work=60s --$p 7000; done")
        .runs_silently();
    let mut client = scene.far_peer();
    client.does("connect $HOST 7000");
    client.does("send gone");
    client.does("shutdown");
    client.answers("recv", "GOne");
    client.datagram_gets("$HOST 7000", "hello");
    client.does("send go");
    client.answers("recv", "GO");
    assert_eq!(scene.service()["counters"]["seen"], 102);

    scene.host("weir service add udp wayward.wasm:does=ponder,max-work=5s --udp 7000 --replace").runs_silently();
    client.does("send go!");
    client.is_echoed();
    // Its code must stay while the thread runs it.
    scene.host("weir service rm tcp && weir service add udp digest.wasm:rounds=4000000000,max-work=50ms --udp 7000 --replace").runs_silently();
    client.does("send anything");
    eventually("it fails", || scene.service()["state"] == "failed");
    assert!(scene.service()["failure"].as_str().unwrap().contains("past max-work=50ms"));
    client.datagram_gets("$HOST 7000", "ECONNREFUSED");
    let worker = scene.status()["worker_pid"].take();
    eventually("the threads have ended", || scene.host(&format!("ls /proc/{worker}/task | wc -l")).run() == "1");
    assert_eq!(scene.status()["restarts"], 0);
}

#[test]
fn a_port_outlasts_the_worker_and_its_connections_are_reset() {
    let scene = Scene::new();
    scene.modules("wayward");
    scene.host("for p in udp tcp; do weir service add $p wayward.wasm --$p 7000; done").runs_silently();
    let (mut client, mut caller) = (scene.far_peer(), scene.far_peer());
    client.datagram_gets("$HOST 7000", "hello");
    for sequel in ["true", "weir upgrade"] {
        caller.reaches("$HOST 7000");
        let worker = scene.status()["worker_pid"].take();
        scene.host(&format!("kill -STOP {worker}")).run();
        client.does("send waiting");
        scene.host(&format!("kill -KILL {worker}")).run();
        client.answers("recv", "waiting");
        scene.host(sequel).run();
        caller.answers("recv", "ECONNRESET");
    }
    caller.reaches("$HOST 7000");
    assert_eq!(scene.service()["counters"]["seen"], 3);
}

#[test]
fn a_service_that_cannot_be_added_leaves_nothing() {
    let scene = Scene::new();
    scene.modules("echo queue-c");
    scene.host("weir service add e echo.wasm --udp 7000").runs_silently();
    for (words, cause) in [
        ("f echo.wasm --udp 7000", "f cannot have port 7000: it is in use"),
        ("f echo.wasm --tcp 80", "it needs privilege"),
        ("f echo.wasm --tcp $FAR:7000", "the host has no such address"),
        ("e echo.wasm --udp 7000", "use --replace"),
        ("e echo.wasm --udp 7001 --replace", "remove it first"),
        ("a/b echo.wasm --udp 7001", "a service's name"),
        ("f queue-c.wasm --udp 7001", "is not a UDP service"),
        ("f echo.wasm --udp 7001 --vif /none", "there is no VIF /none"),
        ("f echo.wasm --udp 7001 --cpu 1000", "may not use processor 1000"),
        ("f echo.wasm --udp 7001 --realtime", "ulimit -r 10"),
    ] {
        scene.host(&format!("weir service add {words}")).fails_with(cause);
    }
    scene.host("weir service rm f").fails_with("there is no service f");
    assert_eq!(scene.listed("service ls", "services").len(), 1);
    scene.far_peer().datagram_gets("$HOST 7000", "hello");
}

#[test]
fn the_worker_is_pinned_and_real_time_for_as_long_as_a_service_asks() {
    let scene = Scene::new();
    if !scene.lab.require_real_root("real-time scheduling") {
        return;
    }
    scene.modules("wayward");
    let root =
        |line: &str| scene.root(&format!("export XDG_RUNTIME_DIR=/tmp/root; mkdir -pm700 /tmp/root; {line}")).run();
    let worker = "$(weir ls --json | sed -n 's/.*worker_pid\": \\([0-9]*\\).*/\\1/p')";
    let look = || root(&format!("ps -Lo cls=,rtprio= -p {worker} | xargs; taskset -cp {worker} | sed 's/.* //'"));
    root("weir vif add /a");
    let (before, cpu) = (look(), root("taskset -cp $$ | sed 's/.*[ ,-]//'"));
    root(&format!("weir service add e wayward.wasm --udp 7000 --realtime=7 --cpu {cpu}"));
    assert_eq!(look(), format!("FF 7 TS -\n{cpu}"));
    root(&format!("kill -KILL {worker}"));
    scene.far_peer().datagram_gets("$HOST 7000", "hello");
    assert_eq!(look(), format!("FF 7 TS -\n{cpu}"));
    root("weir service rm e");
    eventually("all is as before", || look() == before);
}
