//! `weir vm` and `weir passt`, with synthetic machines: the host's kernel behind a driver of ours.

use crate::scene::{Scene, assert_refused, eventually, in_both_families};

const DIALECTS: [&str; 2] = ["stream", "vhost-user"];

fn with_each_dialect(story: impl Fn(&Scene, &str)) {
    for dialect in DIALECTS {
        let scene = Scene::new();
        if scene.has_machines() {
            story(&scene, dialect);
        }
    }
}

#[test]
fn a_machine_comes_online_and_reaches_far() {
    for dialect in DIALECTS {
        in_both_families(|scene| {
            if scene.has_machines() {
                let (_resolver, _vm) = (scene.far("resolver.py 192.0.2.2 $REMOTE").peer(), scene.vm(dialect, ""));
                let mut machine = scene.machine(dialect);
                machine.answers("lookup site.test", "$REMOTE");
                machine.reaches_far(scene);
                machine.answers("sh ping -c1 -q $REMOTE | grep -c ' 0% packet loss'", "1");
                let stats = scene.stats();
                assert_eq!((&stats["forged_frames"], &stats["malformed_frames"]), (&0.into(), &0.into()));
            }
        });
    }
}

#[test]
fn a_driver_may_lack_any_offload() {
    // No offloads; nor merged buffers; nor event indexes.
    for lacking in [0x1983u64, 0x9983, 0x2000_0000] {
        let scene = Scene::new();
        if scene.has_machines() {
            let _vm = scene.vm("vhost-user", "");
            scene
                .host(&format!("LACKING_FEATURES={lacking} exec synthetic vhost-user vm.sock online.sh eth0 peer.py"))
                .peer()
                .reaches_far(&scene);
        }
    }
}

#[test]
fn ports_lead_in_and_the_gateway_leads_to_the_hosts_loopback() {
    with_each_dialect(|scene, dialect| {
        let _vm = scene.vm(dialect, "-p 8080:80 -p 8080:80/udp");
        let (mut machine, mut host, mut far) = (scene.machine(dialect), scene.host_peer(), scene.far_peer());
        machine.does("listen $ANY 80 reuseaddr=1");
        for (asked, seen) in [("127.0.0.1", "10.0.2.2"), ("::1", "10.0.2.2"), ("$HOST", "$HOST")] {
            host.does(&format!("connect {asked} 8080"));
            machine.answers("accept", seen);
            host.talks_with(&mut machine);
        }
        machine.does("udp $ANY 80");
        far.does("udp $FAR 0");
        far.does("sendto $HOST 8080 question");
        machine.answers("recvfrom", "question from $FAR");
        machine.does("reply answer");
        far.answers("recvfrom", "answer from $HOST");
        host.does("listen ::1 7000");
        machine.does("connect fd00::2 7000");
        host.answers("accept", "::1");

        // At the address that it has made for itself.
        machine.does("close");
        machine.does("listen :: 80 reuseaddr=1");
        eventually("the server knows that address", || {
            far.does("connect 2001:db8:1::1 8080");
            machine.ask("sh sleep 0.2; ss -Htn state established sport 80 | wc -l") != "0"
        });
        machine.answers("accept", "2001:db8:1::2");
    });
}

#[test]
fn a_forged_source_is_dropped_and_counted() {
    with_each_dialect(|scene, dialect| {
        let (vm, mut machine, mut server) = (scene.vm(dialect, "--one-off"), scene.machine(dialect), scene.far_peer());
        server.does("udp $REMOTE 7000");
        machine.ask("sh ip address add 10.0.2.16/24 dev eth0");
        for (source, text) in [("10.0.2.16", "forged"), ("10.0.2.16", "forged"), ("10.0.2.15", "honest")] {
            machine.does(&format!("udp {source} 0"));
            machine.does(&format!("sendto $REMOTE 7000 {text}"));
        }
        server.answers("recvfrom", "honest from $HOST");
        eventually("both are counted", || scene.stats()["forged_frames"] == 2);
        assert_eq!(scene.status()["vifs"][0]["up"]["drops"], 2);
        machine.exits();
        assert_eq!(vm.exits().stderr.matches("from 10.0.2.16").count(), 1);
        scene.host("test ! -e vm.sock").run();
    });
}

#[test]
fn a_stream_is_whole_though_workers_and_pumps_are_killed() {
    with_each_dialect(|scene, dialect| {
        let (_vm, mut machine) = (scene.vm(dialect, ""), scene.machine(dialect));
        let (mut server, mut havoc) = (scene.server_for(&mut machine), scene.havoc());
        server.begins("echo");
        machine.begins("pour_and_drain 300000000");
        for _ in 0..10 {
            havoc.kills("worker");
            scene.host("until pump=$(ps -eo pid=,stat=,comm= | awk '$2 !~ /Z/ && $3 == \"weir-pump\" { print $1 }') && [ \"$pump\" ]; do sleep 0.01; done; kill -9 $pump").run();
        }
        server.ends_with("ok");
        server.does("shutdown");
        machine.ends_with("300000000 bytes, EOF");
        assert_eq!(scene.stats()["malformed_frames"], 0);
    });
}

#[test]
fn every_policy_holds_for_a_machine() {
    with_each_dialect(|scene, dialect| {
        let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
        let _vm = scene.vm(dialect, "--allow site.test --delay 20ms --loss 1% --seed 1 --filter 'not port 7009'");
        let (mut machine, mut far) = (scene.machine(dialect), scene.far_peer());
        far.does("echo_service $ANY 7009");
        machine.answers("connect $REMOTE 7009", "ECONNREFUSED");
        machine.answers("lookup other.test", "EAI_NONAME");
        machine.soon_answers("lookup site.test", "$REMOTE");
        machine.answers("connect $REMOTE 7009", "ECONNREFUSED");
        machine.answers("connect 10.0.2.2 22", "ECONNREFUSED");
        let mut server = scene.server_for(&mut machine);
        server.begins("echo_messages 5");
        let times: Vec<f64> = serde_json::from_str(&machine.ask("round_trips 5")).unwrap();
        assert!(times.len() == 5 && times.iter().all(|&time| time >= 40.0), "{times:?}");
        server.ends_with("ok");
        server.pours_into(&mut machine, 300_000);
    });
}

#[test]
fn the_next_machine_resets_the_connections_of_the_last() {
    with_each_dialect(|scene, dialect| {
        let (_vm, mut machine) = (scene.vm(dialect, ""), scene.machine(dialect));
        let mut server = scene.server_for(&mut machine);
        machine.talks_with(&mut server);
        machine.ask("sh ip link set eth0 down");
        machine.exits();
        let mut machine = scene.machine(dialect);
        machine.does("connect $REMOTE 7000");
        server.answers("recv", "ECONNRESET");
        server.answers("accept", "$HOST");
        machine.talks_with(&mut server);
    });
}

#[test]
fn a_real_dhcpv6_client_gets_its_lease() {
    let scene = Scene::new();
    if scene.has_machines() {
        let (_vm, mut machine) = (scene.vm("stream", ""), scene.machine("stream"));
        let lease = machine.ask("sh dhclient -6 -1 -sf /usr/bin/env -lf /dev/null -pf /dev/null eth0 >lease 2>&1; grep -E '^new_(ip6_address|dhcp6_name_servers)' lease | sort | xargs");
        assert_eq!(lease, "new_dhcp6_name_servers=fd00::3 new_ip6_address=fd00::15");
    }
}

#[test]
fn libvirts_line_for_passt_copies_the_host_and_ends_with_its_machine() {
    with_each_dialect(|scene, dialect| {
        let _resolver =
            scene.root("echo nameserver 127.0.0.53 >/etc/resolv.conf; exec resolver.py 127.0.0.53 $REMOTE").peer();
        let mode = if dialect == "stream" { "" } else { "--vhost-user" };
        let flags =
            "--mtu 9000 --interface eth0 --log-file log --hostname vm --tcp-ports 127.0.0.1/2222-2224:22-24,~2223";
        scene.host(&format!("weir passt {mode} --one-off --socket vm.sock --pid pid {flags} 2>&1 | cat")).prints("");
        let (mut machine, mut host) = (scene.machine(dialect), scene.host_peer());
        machine.answers("source_for $REMOTE", "$HOST");
        machine.answers("lookup site.test", "$REMOTE");
        machine.answers("sh ip -o link show eth0 | grep -o 'mtu [0-9]*'", "mtu 9000");
        machine.reaches_far(scene);
        machine.does("listen $ANY 24");
        host.answers("connect $LOOPBACK 2223", "ECONNREFUSED");
        host.does("connect $LOOPBACK 2224");
        machine.answers("accept", "$FAR");
        machine.exits();
        scene.await_no_weir();
    });
}

#[test]
fn qemus_line_for_passt_takes_a_connected_socket() {
    let qemu = "import socket, subprocess
ours, theirs = socket.socketpair()
subprocess.run(['weir', 'passt', '--quiet', '--pid', 'pid', '--fd', str(theirs.fileno())], pass_fds=[theirs.fileno()], check=True)
print(ours.recv(99)[4 + 54])";
    let scene = Scene::new();
    // The first frame is a router advertisement.
    scene.host(&format!("python3 -c \"{qemu}\"")).prints("134");
    scene.await_no_weir();
}

#[test]
fn a_burst_of_datagrams_keeps_its_boundaries_and_its_order() {
    with_each_dialect(|scene, dialect| {
        let (_vm, mut machine, mut server) = (scene.vm(dialect, ""), scene.machine(dialect), scene.far_peer());
        server.does("udp $REMOTE 7000");
        machine.does("udp $ANY 0");
        machine.does("aim $REMOTE 7000");
        machine.does("send first");
        server.answers("recv", "first");
        // The pump then finds them all at once.
        let (signal, burst) = (
            |name| scene.host(&format!("kill -{name} $(pgrep -x weir-pump)")).run(),
            ["aaa", "bbb", "c", "d", "eeee", "ffff"],
        );
        signal("STOP");
        burst.iter().for_each(|word| machine.does(&format!("send {word}")));
        signal("CONT");
        burst.iter().for_each(|word| server.answers("recv", word));
    });
}

#[test]
fn a_message_that_trickles_in_ends_its_connection() {
    let scene = Scene::new();
    let vm = scene.vm("vhost-user", "--one-off");
    let trickle = r"import socket, time
s = socket.socket(socket.AF_UNIX); s.connect('vm.sock'); s.send(bytes([1, 0, 0, 0, 1, 0, 0, 0, 0, 16, 0, 0]))
for _ in range(4000): s.send(b'x'); time.sleep(0.5)";
    assert!(scene.host(&format!("python3 -c \"{trickle}\"")).outcome().stderr.contains("Error"));
    vm.exits();
}

#[test]
fn a_lying_driver_hurts_only_itself() {
    let scene = Scene::new();
    let (vm, pid) = scene.helper("weir vm --ready-fd 3 --vhost-user vm.sock");
    let mut driver = scene.host("exec front_end.py vm.sock").peer();
    driver.answers("connect 2000000", "ConnectionResetError");
    driver.does("connect");
    // Outside the memory, across its end, a loop, a table of tables, writable, too short, too long.
    let lies = [
        "0x200000 60 0",
        "0xffff0 60 0",
        "0x10000 60 1 0",
        "0x1000 16 4",
        "0x10000 60 2",
        "0x10000 20 0",
        "0x10000 0x20000 0",
    ];
    lies.iter().for_each(|lie| driver.does(&format!("send_descriptor {lie}")));
    driver.answers("ask_for_gateway", "2 10.0.2.2");
    eventually("each is counted", || scene.stats()["malformed_frames"] == lies.len());
    let status = scene.host("grep -h -E '^(Seccomp|CapEff):' /proc/$(pgrep -x weir-pump)/status | xargs");
    status.prints("CapEff: 0000000000000000 Seccomp: 2");
    driver.does("overrun");
    eventually("the pump has stopped", || scene.host("pgrep -cx weir-pump || true").run() == "0");
    for step in ["close", "connect", "shrink", "connect"] {
        driver.does(step);
    }
    driver.answers("ask_for_gateway", "2 10.0.2.2");
    assert_eq!(scene.status()["restarts"], 0);
    scene.host(&format!("kill {pid}")).run();
    let said = vm.exits().stderr;
    assert!(
        ["larger than its file", "corrupted its virtqueue", "keeps failing"].iter().all(|words| said.contains(words)),
        "{said}"
    );
}

#[test]
fn a_socket_is_taken_only_if_it_is_stale_and_a_wrong_dialect_is_named() {
    let scene = Scene::new();
    assert_refused(&scene.host("echo mine >file; weir vm --stream file").outcome(), "cannot listen on file");
    let (_killed, pid) = scene.helper("weir vm --ready-fd 3 --stream vm.sock");
    scene.host(&format!("kill -9 {pid}")).run();
    scene.await_no_weir();
    let vm = scene.vm("stream", "--one-off");
    assert_refused(&scene.host("weir vm --stream vm.sock").outcome(), "in use");
    scene.host("exec front_end.py vm.sock").peer().ask("connect");
    assert!(vm.exits().stderr.contains("use --vhost-user"));
}
