//! `--path sockets`: which sockets are handed over, and that programs cannot tell.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use crate::placing::{CRAWL, TOO_MUCH};
use crate::scene::{
    Peer, Scene, as_native, as_native_in_both_families, assert_one_message, eventually, in_both_families,
};
use crate::server::{LogOnFailure, parse};

const DROP_SYNS: &str = "tcp dport 7001 drop";
const DROP_NOTHING: &str = "accept";

impl Scene {
    pub fn is_native(&self) -> bool {
        self.expand("$WEIR").is_empty()
    }

    /// A shell line that runs `command` on sockets with these flags, unless the story is being played natively.
    pub fn on_sockets(&self, flags: &str, command: &str) -> String {
        let weir =
            if self.is_native() { String::new() } else { format!("weir run --path sockets --name g {flags} --") };
        format!("exec {weir} {command}")
    }

    /// A peer that also takes the steps of `caller.py`, in the guest `g`.
    #[track_caller]
    fn caller(&self, flags: &str) -> Peer {
        self.host(&self.on_sockets(flags, "caller.py")).peer()
    }

    #[track_caller]
    pub fn far_listener(&self, port: u16) -> Peer {
        let mut server = self.far_peer();
        server.does(&format!("listen $REMOTE {port} reuseaddr=1"));
        server
    }

    /// The flows that have this port at either end.
    #[track_caller]
    fn flows_at(&self, port: u16) -> Vec<Value> {
        let has_port = |end: &Value| end.as_str().unwrap().ends_with(&format!(":{port}"));
        let mut flows = self.listed("flows", "flows");
        flows.retain(|flow| has_port(&flow["local"]) || has_port(&flow["remote"]));
        flows
    }

    /// Requires that the only open flow at this port has this path and reason.
    #[track_caller]
    fn assert_path(&self, port: u16, path: &str, why: Option<&str>) {
        if !self.is_native() {
            let flows = self.flows_at(port);
            let open = flows.iter().filter(|flow| flow["state"] != "closing");
            let paths: Vec<_> = open.map(|flow| json!([flow["path"], flow["why"]])).collect();
            assert_eq!(paths, [json!([path, why])], "{flows:#?}");
        }
    }

    #[track_caller]
    fn assert_handed_over(&self, port: u16) {
        self.assert_path(port, "sockets", None);
    }

    #[track_caller]
    fn assert_on_frames(&self, port: u16, why: &str) {
        self.assert_path(port, "frames", Some(why));
    }

    /// Has `server` accept the guest's connection to this port, and requires that it works and is handed over.
    #[track_caller]
    fn completes(&self, guest: &mut Peer, server: &mut Peer, port: u16) {
        server.answers("accept", "$HOST");
        guest.does("block yes");
        guest.talks_with(server);
        self.assert_handed_over(port);
    }
}

/// A program in the tests' own `PATH`, which `scripts/test` extends.
#[track_caller]
pub fn installed(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&path).chain(["/usr/sbin".into()]).map(|directory| directory.join(name));
    candidates.find(|file| file.is_file()).unwrap_or_else(|| panic!("{name} is missing; scripts/test installs it"))
}

// Connecting

#[test]
fn connects_succeed_and_fail_as_they_do_natively() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = (scene.caller(""), scene.far_listener(7000));
        guest.does("open $REMOTE");
        guest.answers("dial $REMOTE 7009", "ECONNREFUSED");
        guest.does("dial $REMOTE 7000");
        guest.answers("dial $REMOTE 7009", "EISCONN");
        guest.answers("ends", "$HOST to $REMOTE 7000");
        scene.completes(&mut guest, &mut server, 7000);

        server.does("listen $REMOTE 7001");
        guest.does("open $REMOTE nonblocking");
        guest.answers("dial $REMOTE 7009", "EINPROGRESS");
        guest.answers("outcome", "ECONNREFUSED");
        guest.answers("dial $REMOTE 7001", "ECONNABORTED");
        guest.answers("dial $REMOTE 7001", "EINPROGRESS");
        guest.does("outcome");
        guest.does("dial $REMOTE 7001");
        guest.answers("dial $REMOTE 7001", "EISCONN");
        scene.completes(&mut guest, &mut server, 7001);
    });
}

#[test]
fn a_connection_to_the_hosts_loopback_is_handed_over() {
    in_both_families(|scene| {
        let (mut guest, mut server) = (scene.caller(""), scene.host_peer());
        server.does("listen $LOOPBACK 7000");
        guest.does("connect $LOOPBACK 7000");
        server.answers("accept", "$LOOPBACK");
        guest.talks_with(&mut server);
        scene.assert_handed_over(7000);
    });
}

#[test]
fn a_connect_goes_on_after_a_timeout_or_a_signal() {
    as_native(|scene| {
        let (mut guest, mut server) = (scene.caller(""), scene.far_listener(7001));
        scene.far_firewall(DROP_SYNS);
        guest.does("open $REMOTE");
        guest.does("send_timeout 50000");
        guest.answers("dial $REMOTE 7001", "EINPROGRESS");
        guest.answers("dial $REMOTE 7001", "EALREADY");
        guest.does("send_timeout 0");
        guest.does("pester interrupting");
        guest.answers("dial $REMOTE 7001", "EINTR");
        guest.answers("flags", "blocking inheritable=False");
        scene.far_firewall(DROP_NOTHING);
        guest.does("outcome");
        scene.completes(&mut guest, &mut server, 7001);
    });
}

#[test]
fn a_signal_ends_a_blocked_connect_or_accept_unless_its_handler_restarts_it() {
    as_native(|scene| {
        let (mut guest, mut far) = (scene.caller("-p 7000:7000"), scene.far_listener(7001));
        scene.far_firewall(DROP_SYNS);
        guest.does("open $REMOTE");
        guest.does("pester interrupting");
        guest.answers("dial $REMOTE 7001", "EINTR");
        guest.does("close");
        guest.does("open $REMOTE");
        guest.does("pester restarting");
        guest.answers("dial $REMOTE 7001", "pestered");
        scene.far_firewall(DROP_NOTHING);
        guest.ends_with("ok");
        scene.completes(&mut guest, &mut far, 7001);
        far.answers("waiting", "nobody");

        guest.does("listen $ANY 7000");
        guest.does("block yes");
        guest.does("pester interrupting");
        guest.answers("take", "EINTR");
        guest.does("pester restarting");
        guest.answers("take", "pestered");
        far.does("connect $HOST 7000");
        guest.ends_with("$FAR");
        guest.talks_with(&mut far);
        scene.assert_handed_over(7000);
    });
}

#[test]
fn flags_and_options_are_kept() {
    in_both_families(|scene| {
        let (mut guest, mut server) = (scene.caller(""), scene.far_peer());
        for (port, flags, result) in [(7000, "inheritable", "ok"), (7001, "nonblocking", "EINPROGRESS")] {
            server.does(&format!("listen $REMOTE {port}"));
            guest.does(&format!("open $REMOTE {flags}"));
            guest.does("set_unusual_options");
            let before = ["fd", "flags", "options"].map(|step| guest.ask(step));
            guest.answers(&format!("dial $REMOTE {port}"), result);
            guest.does("outcome");
            assert_eq!(["fd", "flags", "options"].map(|step| guest.ask(step)), before);
            scene.completes(&mut guest, &mut server, port);
        }
    });
}

#[test]
fn a_socket_that_was_added_to_epoll_before_it_connected_stays_there() {
    as_native(|scene| {
        let (mut guest, mut server) = (scene.caller(""), scene.far_listener(7000));
        guest.does("open $REMOTE nonblocking");
        guest.does("watch in out edge");
        guest.answers("dial $REMOTE 7000", "EINPROGRESS");
        guest.answers("events", "out");
        guest.answers("events 0", "nothing");
        server.answers("accept", "$HOST");
        scene.assert_handed_over(7000);
        server.does("send hello");
        guest.answers("events", "in out");
        guest.does("rewatch in");
        guest.answers("events", "in");
        guest.answers("events", "in");
        guest.does("unwatch");
        guest.answers("events 0", "nothing");
        guest.answers("unwatch", "ENOENT");
        guest.answers("recv", "hello");
    });
}

#[test]
fn a_socket_that_no_other_could_replace_takes_frames() {
    as_native(|scene| {
        let (mut guest, mut server) = (scene.caller(""), scene.far_peer());
        server.does("listen $REMOTE 7000");
        guest.does("open $REMOTE");
        guest.does("duplicate");
        guest.does("dial $REMOTE 7000");
        guest.does("use_duplicate");
        server.answers("accept", "$HOST");
        guest.talks_with(&mut server);
        scene.assert_on_frames(7000, "it is shared");

        server.does("listen $REMOTE 7001");
        guest.does("open $REMOTE");
        guest.does("bind $ANY 0");
        let port = guest.number("port");
        guest.does("dial $REMOTE 7001");
        assert!(port != 0 && guest.number("port") == port);
        server.answers("accept", "$HOST");
        guest.talks_with(&mut server);
        scene.assert_on_frames(7001, "it was bound first");

        server.does("listen $REMOTE 7002");
        guest.does("open $REMOTE");
        guest.does("connect_with_first_send");
        guest.does("dial $REMOTE 7002");
        guest.does("send hello");
        server.answers("accept", "$HOST");
        server.answers("recv", "hello");
        scene.assert_on_frames(7002, "a socket option");

        server.does("udp $REMOTE 7003");
        guest.does("udp $ANY 0");
        guest.does("aim $REMOTE 7003");
        guest.does("send hello");
        server.answers("recvfrom", "hello from $HOST");
        scene.assert_on_frames(7003, "it is not TCP");
    });
}

#[test]
fn a_guest_reaches_its_own_listener_on_port_0() {
    as_native(|scene| {
        let mut guest = scene.caller("");
        guest.does("listen $LOOPBACK 0");
        let port = guest.number("port");
        guest.does(&format!("connect $LOOPBACK {port}"));
        guest.does("send hello");
        guest.answers("accept", "$LOOPBACK");
        guest.answers("recv", "hello");
    });
}

#[test]
fn a_guests_own_network_namespace_is_closed_and_has_its_own_loopback() {
    as_native(|scene| {
        let mut server = scene.far_listener(7000);
        let command = "unshare -Urn sh -c 'ip link set lo up && exec caller.py'";
        let mut guest = scene.host(&scene.on_sockets("", command)).peer();
        guest.answers("connect $REMOTE 7000", "ENETUNREACH");
        server.answers("waiting", "nobody");
        guest.does("listen $LOOPBACK 80");
        guest.does("connect $LOOPBACK 80");
        guest.does("send hello");
        guest.answers("accept", "$LOOPBACK");
        guest.answers("recv", "hello");
    });
}

#[test]
fn a_guests_own_user_mount_and_pid_namespaces_do_not_keep_it_from_sockets() {
    let scene = Scene::new();
    let mut guest = scene.host(&scene.on_sockets("", "unshare -Ucmpf caller.py")).peer();
    let _server = scene.server_on(7000, &mut guest);
    scene.assert_handed_over(7000);
}

#[test]
fn a_nested_run_says_that_it_uses_frames() {
    let scene = Scene::new();
    let mut guest = scene.host(&scene.on_sockets("", "weir run --path sockets -- caller.py")).peer();
    let mut server = scene.server_on(7000, &mut guest);
    guest.pours_into(&mut server, 100_000);
    assert_one_message(&guest.exits(), "using frames");
}

// Accepting

#[test]
fn accepted_clients_are_handed_over() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut client) = (scene.caller("-p 7000:7000 -p 7001:7001"), scene.far_peer());
        guest.does("listen $ANY 7000");
        guest.does("block yes");
        guest.begins("take inheritable");
        client.does("connect $HOST 7000");
        guest.ends_with("$FAR");
        guest.answers("flags", "blocking inheritable=True");
        guest.answers("port", "7000");
        guest.talks_with(&mut client);
        scene.assert_handed_over(7000);
        guest.does("close");
        client.answers("recv", "EOF");

        guest.does("listen $ANY 7001");
        guest.does("set_unusual_options");
        let options = guest.ask("options");
        guest.answers("take", "EAGAIN");
        guest.does("watch in");
        guest.begins("take_when_ready nonblocking");
        client.does("connect $HOST 7001");
        client.does("send early");
        guest.ends_with("$FAR");
        guest.answers("flags", "nonblocking inheritable=False");
        guest.answers("options", &options);
        guest.does("block yes");
        guest.answers("recv", "early");
        scene.assert_handed_over(7001);
    });
}

#[test]
fn a_client_of_another_port_or_one_that_is_accepted_late_takes_frames() {
    const WHY: &str = "its port differs on the host, or it was accepted late";
    let scene = Scene::new();
    let (mut guest, mut client) = (scene.caller("-p 8080:7000 -p 7001:7001"), scene.far_peer());
    guest.does("listen $ANY 7000");
    guest.begins("accept");
    client.does("connect $HOST 8080");
    guest.ends_with("$FAR");
    guest.answers("port", "7000");
    guest.talks_with(&mut client);
    scene.assert_on_frames(7000, WHY);

    guest.does("listen $ANY 7001");
    client.does("connect $HOST 7001");
    client.does("send early");
    client.answers("hears_within 0.4", "nothing");
    guest.answers("accept", "$FAR");
    guest.answers("recv", "early");
    guest.talks_with(&mut client);
    scene.assert_on_frames(7001, WHY);
}

// Choosing

#[test]
fn a_policy_that_needs_packets_gets_them() {
    let scene = Scene::new();
    for (flags, why) in [
        ("--rate 100mbit", "a rate"),
        ("--background", "a rate"),
        ("--delay 1ms", "an impairment"),
        ("--filter 'not port 9'", "a filter"),
        ("--capture out.pcapng", "a capture"),
        ("--learn learnt", "--learn"),
    ] {
        let mut guest = scene.caller(flags);
        let mut server = scene.far_listener(7000);
        guest.does("connect $REMOTE 7000");
        server.answers("accept", "$HOST");
        guest.talks_with(&mut server);
        scene.assert_on_frames(7000, why);
        server.does("reset");
        server.exits();
        guest.exits();
        scene.await_guests(0);
    }
}

#[test]
fn vifs_and_programs_choose_the_path_of_single_sockets() {
    let scene = Scene::new();
    let mut guest = scene.caller("");
    scene
        .host(
            "weir vif add g:/slow --match 'port 7001' --rate 100mbit
             weir vif add g:/seen --match 'port 7002 or 7003' --path frames
             weir vif add g:/seen/fast --match 'port 7003' --path sockets",
        )
        .runs_silently();
    let _servers = [7000, 7001, 7002, 7003].map(|port| scene.server_on(port, &mut guest));
    scene.assert_handed_over(7000);
    scene.assert_on_frames(7001, "a rate");
    scene.assert_on_frames(7002, "its VIF chose it");
    scene.assert_handed_over(7003);
    assert_eq!(scene.flow_to(7003)["vif"], "g:/seen/fast");

    let mut server = scene.far_listener(7004);
    guest.does("open $REMOTE");
    guest.does("choose frames");
    guest.does("dial $REMOTE 7004");
    server.answers("accept", "$HOST");
    guest.talks_with(&mut server);
    scene.assert_on_frames(7004, "the program chose it");

    server.does("listen $REMOTE 7005");
    guest.does("open $REMOTE");
    guest.does("choose frames");
    guest.does("choose sockets");
    guest.does("dial $REMOTE 7005");
    scene.completes(&mut guest, &mut server, 7005);
}

// Real programs

#[test]
fn a_static_program_is_handed_its_socket() {
    let scene = Scene::new();
    scene.compile("upload");
    let mut server = scene.far_listener(7000);
    let upload = scene.host(&scene.on_sockets("", "./upload $REMOTE 7000 50000000")).start();
    server.answers("accept", "$HOST");
    scene.assert_handed_over(7000);
    server.does("reset");
    assert_eq!(upload.finish().status.code(), Some(1));
}

/// Requires that a program which joins a client of its port 8080 to far's port 7000 has both handed over.
#[track_caller]
fn relays_on_sockets(scene: &Scene, command: &str) {
    let (mut client, mut server) = (scene.far_peer(), scene.far_listener(7000));
    let _relay = scene.host(&scene.on_sockets("-p 8080:8080", command)).peer();
    client.does("connect $HOST 8080");
    server.answers("accept", "$HOST");
    client.talks_with(&mut server);
    scene.assert_handed_over(7000);
    scene.assert_handed_over(8080);
    client.pours_into(&mut server, 3_000_000);
}

#[test]
fn go_is_handed_its_sockets() {
    let scene = Scene::new();
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join("relay");
    let mut go = Command::new(installed("go"));
    // Without optimisation, the standard library builds sooner.
    go.args(["build", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w", "-o"]).arg(&built);
    go.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/relay.go"));
    go.env("GOCACHE", built.with_file_name("go-cache")).envs([("CGO_ENABLED", "0"), ("GOPROXY", "off")]);
    assert!(go.status().unwrap().success());
    scene.lab.install([built]).unwrap();
    relays_on_sockets(&scene, "relay 8080 $REMOTE:7000");
}

#[test]
fn node_is_handed_its_sockets() {
    relays_on_sockets(&Scene::new(), "node /run/lab/bin/relay.js 8080 $REMOTE 7000");
}

#[test]
fn asyncio_is_handed_its_sockets() {
    relays_on_sockets(&Scene::new(), "relay.py 8080 $REMOTE 7000");
}

#[test]
fn nginx_is_handed_its_sockets_as_a_proxy_and_for_sendfile() {
    let scene = Scene::new();
    scene.lab.install([installed("nginx")]).unwrap();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;"));
    let configuration = format!(
        "daemon off; pid nginx.pid; events {{}}
         http {{
             access_log off; sendfile on; {}
             server {{ listen 8080; root .; location /far {{ proxy_pass http://$REMOTE:7000; }} }}
         }}",
        temporary.join(" ")
    );
    fs::write(scene.lab.path("nginx.conf"), scene.expand(&configuration)).unwrap();
    scene.host("head -c 5000000 /dev/urandom >file; echo hello >page").run();
    let nginx = "nginx -e stderr -p $PWD -c nginx.conf";
    let _nginx = scene.host(&scene.on_sockets("-p 8080:8080", nginx)).start();
    eventually("nginx serves", || scene.far("curl -sf $HOST:8080/page").outcome().status.success());

    // curl keeps its connection for the second request, which waits for the server.
    let mut server = scene.far("exec caller.py").peer();
    server.does("listen $REMOTE 7000");
    let mut curl = scene.far("curl -sSf $HOST:8080/file -o copy $HOST:8080/far; cmp file copy").start();
    server.answers("accept", "$HOST");
    server.answers("recv_exactly 8", "GET /far");
    scene.assert_handed_over(7000);
    scene.assert_handed_over(8080);
    server.does("respond relayed");
    curl.ends_with("relayed");
    curl.exits();
}

// Accounts and later changes

/// Whether a count is that of the payload, with or without the headers of full packets.
fn is_about(count: &Value, payload: u64) -> bool {
    count.as_u64().is_some_and(|count| (payload..=payload + payload / 16).contains(&count))
}

#[test]
fn handed_over_connections_are_counted() {
    in_both_families(|scene| {
        let mut guest = scene.caller("--report report.json");
        let mut server = scene.server_for(&mut guest);
        guest.pours_into(&mut server, 1_000_000);
        let flow = || scene.flow_to(7000);
        eventually("the flow is counted", || is_about(&flow()["up_bytes"], 1_000_000));
        assert_eq!(flow()["path"], "sockets");
        server.pours_into(&mut guest, 3_000_000);
        guest.does("close");
        let carried = |lane: &str, payload| is_about(&scene.vif("g:/")[lane]["bytes"], payload);
        eventually("the VIF has the counts", || carried("up", 1_000_000) && carried("down", 3_000_000));

        // No listing sees this one while it is open.
        server.does("listen $REMOTE 7001");
        guest.does("connect $REMOTE 7001");
        server.answers("accept", "$HOST");
        server.begins("drain");
        guest.begins("pour_and_exit 500000");
        server.ends_with("500000 bytes, EOF");
        assert_eq!(guest.exits().stderr, "");
        let report = parse(&scene.host("cat report.json").run());
        for (port, up, down) in [(7000, 1_000_000, 3_000_000), (7001, 500_000, 0)] {
            let row = report["hosts"].as_array().unwrap().iter().find(|row| row["port"] == port);
            let row = row.unwrap_or_else(|| panic!("no port {port}: {report:#}"));
            assert_eq!(row["host"], scene.expand("$REMOTE"));
            assert!(is_about(&row["up_bytes"], up) && is_about(&row["down_bytes"], down), "{report:#}");
        }
    });
}

#[test]
fn the_source_address_holds() {
    in_both_families(|scene| {
        scene.root("ip address add $SPARE/$PREFIX dev eth0").run();
        let mut server = scene.far_listener(7000);
        for source in ["$HOST", "$SPARE"] {
            let mut guest = scene.caller(&format!("--source {source}"));
            guest.does("connect $REMOTE 7000");
            server.answers("accept", source);
            scene.assert_handed_over(7000);
            guest.exits();
            scene.await_guests(0);
        }
    });
}

#[test]
fn data_and_the_fin_pass_while_the_whole_server_is_stopped() {
    let scene = Scene::new();
    let (mut guest, mut havoc) = (scene.caller(""), scene.havoc());
    let mut server = scene.server_on(7000, &mut guest);
    scene.assert_handed_over(7000);
    havoc.does("stop");
    guest.talks_with(&mut server);
    guest.does("close");
    server.answers("recv", "EOF");
    havoc.does("resume");
}

#[test]
fn a_later_block_list_or_kill_resets_a_connection() {
    in_both_families(|scene| {
        let mut guest = scene.caller("");
        for (port, change, undo) in [
            (7000, "flows kill g:/", "vif ls"),
            (7001, "vif set g:/ --block=refuse", "vif set g:/ --no-block"),
            (7002, "vif set g:/ --allow $ELSEWHERE", "vif set g:/ --allow all"),
            (7003, "vif set g:/ --deny $REMOTE", "vif ls"),
        ] {
            let mut server = scene.server_on(port, &mut guest);
            scene.assert_handed_over(port);
            guest.begins("recv");
            scene.host(&format!("weir {change}")).run();
            server.answers("recv", "ECONNRESET");
            guest.ends_with("ECONNRESET");
            scene.host(&format!("weir {undo}")).run();
        }
        guest.answers("connect $REMOTE 7003", "ECONNREFUSED");
    });
}

#[test]
fn a_later_rate_warns_and_holds_for_new_connections() {
    let scene = Scene::new();
    let mut guest = scene.caller("");
    let mut server = scene.server_on(7000, &mut guest);
    scene.host("weir vif set g:/ --deny $ELSEWHERE").runs_silently();
    let change = scene.host(&format!("weir vif set g:/ --rate {CRAWL}")).outcome();
    assert!(change.status.success(), "{change:#?}");
    assert_one_message(&change, "already on sockets");
    scene.assert_handed_over(7000);
    guest.pours_into(&mut server, TOO_MUCH);
    let _server = scene.server_on(7001, &mut guest);
    scene.assert_on_frames(7001, "a rate");
}

// Faults

/// Requires that an open connection, a blocked `connect` and a blocked `accept` outlast a fault.
#[track_caller]
fn outlasts(fault: impl Fn(&mut Peer)) {
    let scene = Scene::new();
    let _log = LogOnFailure(&scene);
    let [mut open, mut connecting, mut accepting] = ["", "", "-p 7002:7002"]
        .map(|flags| scene.host(&format!("exec weir run --vif / --path sockets {flags} -- caller.py")).peer());
    let (mut server, mut far) = (scene.server_on(7000, &mut open), scene.far_listener(7001));
    scene.far_firewall(DROP_SYNS);
    accepting.does("listen $ANY 7002");
    accepting.does("block yes");
    accepting.begins("take");
    connecting.does("open $REMOTE");
    connecting.begins("dial $REMOTE 7001");
    eventually("the connection is in progress", || !scene.flows_at(7001).is_empty());

    fault(&mut scene.havoc());
    scene.far_firewall(DROP_NOTHING);
    open.talks_with(&mut server);
    scene.assert_handed_over(7000);
    connecting.ends_with("ok");
    scene.completes(&mut connecting, &mut far, 7001);
    far.answers("waiting", "nobody");
    far.does("connect $HOST 7002");
    accepting.ends_with("$FAR");
    accepting.talks_with(&mut far);
    scene.assert_handed_over(7002);

    scene.host("weir flows kill / --match 'port 7000'").prints("killed 1 flow");
    server.answers("recv", "ECONNRESET");
}

#[test]
fn calls_and_connections_outlast_the_worker() {
    outlasts(|havoc| havoc.kills("worker"));
}

#[test]
fn calls_and_connections_outlast_the_controller() {
    outlasts(|havoc| havoc.kills("controller"));
}

#[test]
fn calls_and_connections_outlast_an_upgrade() {
    outlasts(|havoc| havoc.does("upgrade weir"));
}

#[test]
fn an_accept_that_waits_is_stopped_killed_and_short_of_descriptors_as_natively() {
    let scene = Scene::new();
    let cases = [
        ("stopped_and_killed", "stopped\nECONNREFUSED"),
        ("out_of_descriptors", "EMFILE\nkept"),
        ("closed_meanwhile", "served"),
    ];
    for (case, expected) in cases {
        for wrapper in ["", "weir run --path sockets --"] {
            scene.host(&format!("{wrapper} waiters.py {case}")).prints(expected);
        }
    }
}

#[test]
fn an_inherited_socket_listens_where_it_was_bound() {
    let inner = "import socket; s = socket.socket(fileno=9); s.listen(); print(*s.getsockname())";
    let outer = "import os, socket, sys; s = socket.socket(); s.bind(('127.0.0.1', 7000)); os.dup2(s.fileno(), 9); os.execvp('weir', sys.argv[1:])";
    let line = format!(r#"python3 -c "{outer}" weir run --path sockets --allow none -- python3 -c "{inner}""#);
    Scene::new().host(&line).prints("127.0.0.1 7000");
}
