//! The command lines of pasta and slirp4netns, as their callers use them.

use crate::attaching::PODMAN_5;
use crate::scene::{Scene, assert_one_message, eventually, in_both_families};
use crate::server::parse;

#[test]
fn podman_5s_lines_give_a_network_that_ends_with_its_path() {
    let scene = Scene::new();
    scene.host("weir links install --dir bin").run();
    // podman runs its helper inside its own user and mount namespaces, and reads its output to the end.
    let mut podman = scene.host("exec unshare -rm peer.py").peer();
    podman.ask("sh touch ns; unshare --net=ns true");
    let ports = "-t 8080-8081:80-81 -u 127.0.0.1/5353-5353:53-53";
    let line = PODMAN_5.replace("-t none -u none", "").replace("--config-net", &format!("--config-net {ports}"));
    podman.answers(&format!("sh bin/pasta {line} --netns $PWD/ns --pid pid 2>&1 | cat; echo done"), "done");
    let inside = format!(
        "exec nsenter -t {} -U -m --preserve-credentials nsenter --net=/tmp/home/ns peer.py",
        podman.number("pid")
    );
    let (mut guest, mut client) = (scene.host(&inside).peer(), scene.far_peer());
    guest.answers("sh ip -br -4 address show eth0 | cut -c32-", "$HOST/24");
    guest.does("listen $ANY 81");
    client.does("connect $HOST 8081");
    guest.answers("accept", "$FAR");
    client.talks_with(&mut guest);
    assert_eq!(scene.status()["guests"][0]["pid"].to_string(), scene.host("cat pid").run());
    podman.ask("sh umount -l ns; rm ns");
    eventually("the helper has ended", || !scene.host("kill -0 $(cat pid)").outcome().status.success());
    client.answers("connect $HOST 8081", "ECONNREFUSED");
    scene.await_no_weir();
}

#[test]
fn behind_either_a_guest_reaches_far() {
    in_both_families(|scene| {
        scene.behind_pasta(PODMAN_5).reaches_far(scene);
        scene.behind_pasta("--config-net --mtu 1280 --ns-mac-addr 52:54:00:00:00:09 --delay 1ms").reaches_far(scene);
        scene.behind_slirp("-c -6 --mtu=65520").0.reaches_far(scene);
    });
}

#[test]
fn the_forwarder_leads_to_the_hosts_resolver_and_follows_it() {
    let scene = Scene::new();
    let _resolvers =
        [scene.root("resolver.py 127.0.0.53 $REMOTE").peer(), scene.far("resolver.py $FAR $ELSEWHERE").peer()];
    scene.root("echo nameserver 127.0.0.53 >/etc/resolv.conf").run();
    let (slirp, _helper) = scene.behind_slirp("-c");
    let mut guests =
        [(scene.behind_pasta(PODMAN_5), "169.254.1.1"), (slirp, "10.0.2.3")].map(|(mut guest, forwarder)| {
            guest.ask(&format!(
                "sh echo nameserver {forwarder} >{forwarder}; mount --bind {forwarder} /etc/resolv.conf"
            ));
            guest.answers("lookup site.test", "$REMOTE");
            guest.answers("count_addresses long.test", "200");
            guest
        });
    scene.root("echo nameserver $FAR >/etc/resolv.conf").run();
    guests.iter_mut().for_each(|guest| guest.soon_answers("lookup site.test", "$ELSEWHERE"));
}

#[test]
fn the_hosts_loopback_is_reached_only_by_the_names_that_were_given() {
    let scene = Scene::new();
    let mut host = scene.host_peer();
    host.does("echo_service $LOOPBACK 7000");
    host.does("echo_service $HOST 7001");
    let ((open, _one), (closed, _two)) = (scene.behind_slirp("-c"), scene.behind_slirp("-c --disable-host-loopback"));
    let (denied, _three) = scene.behind_slirp("-c --deny localhost");
    for (mut guest, reached, refused) in [
        (open, &["10.0.2.2 7000", "$HOST 7001"][..], &["$LOOPBACK 7000", "10.0.2.3 7000"][..]),
        (closed, &["$HOST 7001"], &["10.0.2.2 7000", "$LOOPBACK 7000"]),
        (denied, &[], &["10.0.2.2 7000"]),
        (
            scene.behind_pasta(PODMAN_5),
            &["169.254.1.2 7001"],
            &["$LOOPBACK 7000", "$FAR 7000", "$HOST 7001", "169.254.1.2 7000"],
        ),
        (scene.behind_pasta("--config-net -t none -u none"), &["$LOOPBACK 7000", "$FAR 7000"], &["$HOST 7001"]),
        (scene.behind_pasta(&format!("{PODMAN_5} -T 80:7000 -U 80:7000")), &["$LOOPBACK 80"], &["$LOOPBACK 7000"]),
    ] {
        for target in reached {
            guest.does(&format!("connect {target}"));
            guest.does("send hello");
            guest.answers("recv", "hello");
            guest.does("udp $ANY 0");
            guest.does(&format!("sendto {target} hello"));
            guest.answers("recvfrom", &format!("hello from {}", target.split(' ').next().unwrap()));
        }
        for target in refused {
            guest.answers(&format!("connect {target}"), "ECONNREFUSED");
            guest.does("udp $ANY 0 recverr=1");
            guest.does(&format!("aim {target}"));
            guest.does("send hello");
            assert!(["ECONNREFUSED", "ENETUNREACH", "EHOSTUNREACH"].contains(&&*guest.ask("recv")), "{target}");
        }
    }
}

#[test]
fn a_client_on_the_host_is_seen_by_an_address_that_can_be_answered() {
    for (flags, asked, bound, seen) in [
        (PODMAN_5, "$LOOPBACK", "$ANY", "$LOOPBACK"),
        (PODMAN_5, "$HOST", "$ANY", "169.254.1.2"),
        (PODMAN_5, "::1", "::", "2001:db8:1::1"),
        ("--config-net --host-lo-to-ns-lo", "$LOOPBACK", "$LOOPBACK", "$LOOPBACK"),
        ("--config-net --no-splice --no-map-gw", "$LOOPBACK", "$ANY", "$FAR"),
    ] {
        let scene = Scene::new();
        let (mut guest, mut client) =
            (scene.behind_pasta(&format!("{flags} -t 8080:80 -u 8080:80")), scene.host_peer());
        guest.does(&format!("listen {bound} 80"));
        client.does(&format!("connect {asked} 8080"));
        guest.answers("accept", seen);
        client.talks_with(&mut guest);
        guest.does(&format!("udp {bound} 80"));
        client.does(if bound == "::" { "udp :: 0" } else { "udp $ANY 0" });
        client.does(&format!("sendto {asked} 8080 question"));
        guest.answers("recvfrom", &format!("question from {seen}"));
        guest.does("reply answer");
        client.answers("recvfrom", &format!("answer from {asked}"));
    }
}

#[test]
fn localhost_over_ipv6_reaches_a_listener_that_has_only_ipv4() {
    let scene = Scene::new();
    let (mut guest, mut client) = (scene.behind_pasta(&format!("{PODMAN_5} -t 8080:80")), scene.host_peer());
    let unserved = client.ask("connect ::1 8080");
    assert_eq!(if unserved == "ok" { client.ask("recv") } else { unserved }, "ECONNRESET");
    guest.does("listen 0.0.0.0 80");
    client.does("connect ::1 8080");
    guest.answers("accept", "127.0.0.1");
    client.talks_with(&mut guest);
}

#[test]
fn rootlesskits_line_for_pasta_opens_the_guests_ports_by_itself() {
    let scene = Scene::new();
    scene.host("weir pasta --host-lo-to-ns-lo --version | cut -d' ' -f1").prints("pasta");
    let flags = "--stderr --ns-ifname=tap0 --mtu=65520 --config-net --address=10.0.2.100 --netmask=24 --gateway=10.0.2.2 \
        --dns-forward=10.0.2.3 --no-map-gw --ipv4-only --tcp-ports=auto --udp-ports=auto --host-lo-to-ns-lo";
    let (mut guest, mut client) = (scene.behind_pasta(flags), scene.far_peer());
    guest.answers("sh ip -o link show tap0 | grep -o 'mtu [0-9]*'", "mtu 65520");
    guest.answers("connect 2001:db8:2::7 80", "ENETUNREACH");
    guest.does("listen 10.0.2.100 7000");
    client.soon_answers("connect $HOST 7000", "ok");
    guest.answers("accept", "$FAR");
    guest.does("close");
    client.soon_answers("connect $HOST 7000", "ECONNREFUSED");
}

#[test]
fn what_a_namespace_forwards_from_its_bridge_is_carried_too() {
    let scene = Scene::new();
    let (mut router, _helper) = scene.behind_slirp("-c --mtu=65520");
    let pid = router.number("pid");
    let mut guest =
        scene.host(&format!("exec nsenter -t {pid} -U -n --preserve-credentials unshare -n peer.py")).peer();
    let link = format!(
        "ip link add v0 type veth peer v1 netns {}; ip address add 10.88.0.1/24 dev v0; ip link set v0 up",
        guest.number("pid")
    );
    let nat =
        "nft 'add table nat; add chain nat out { type nat hook postrouting priority 0; }; add rule nat out masquerade'";
    router.answers(&format!("sh {link}; echo 1 >/proc/sys/net/ipv4/ip_forward; {nat} && echo done"), "done");
    guest.ask("sh ip address add 10.88.0.2/24 dev v1; ip link set v1 up; ip route add default via 10.88.0.1");
    guest.reaches_far(&scene);

    // We cannot see its socket, which must keep its port all the same.
    let mut server = scene.far_peer();
    server.does("udp $REMOTE 7000");
    guest.does("udp $ANY 0");
    guest.does("sendto $REMOTE 7000 question");
    server.answers("recvfrom", "question from $HOST");
    server.ask("sh sleep 4.5");
    server.does("reply late");
    guest.answers("recvfrom", "late from $REMOTE");
}

#[test]
fn a_tap_device_gives_way_with_its_addresses_and_a_bare_guest_gets_dhcp() {
    let scene = Scene::new();
    if !scene.has_machines() {
        return;
    }
    let (mut guest, pid) = scene.namespace();
    guest.ask("sh ip tuntap add tap0 mode tap; ip link set tap0 up; ip address add 10.0.2.77/24 dev tap0; ip route add default via 10.0.2.2");
    let _helper = scene.helper(&format!("weir slirp4netns -r 3 {pid} tap0"));
    guest.answers("source_for $REMOTE", "10.0.2.77");
    guest.reaches_far(&scene);

    let (mut guest, _helper) = scene.behind_slirp("--cidr 10.9.0.0/16");
    guest.answers("connect $REMOTE 7000", "ENETUNREACH");
    guest.answers("sh online.sh tap0 cat /etc/resolv.conf", "nameserver 10.9.0.3");
    guest.answers("source_for $REMOTE", "10.9.0.100");
}

#[test]
fn the_api_adds_lists_and_removes_ports() {
    let scene = Scene::new();
    let ((mut guest, helper), mut host) =
        (scene.behind_slirp("-c --disable-host-loopback --api-socket api"), scene.host_peer());
    let ask = |request: &str| {
        let send = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('api'); s.send(sys.argv[1].encode()); s.shutdown(1); print(s.recv(9999).decode())";
        parse(&scene.host(&format!("python3 -c \"{send}\" '{request}'")).run())
    };
    let add = r#"{"execute": "add_hostfwd", "arguments": {"proto": "tcp", "host_addr": "", "host_port": 8080, "guest_port": 80}}"#;
    assert_eq!(ask(add), parse(r#"{"return": {"id": 1}}"#));
    let entry = r#"{"id": 1, "proto": "tcp", "host_addr": "0.0.0.0", "host_port": 8080, "guest_addr": "10.0.2.100", "guest_port": 80}"#;
    assert_eq!(ask(r#"{"execute": "list_hostfwd"}"#)["entries"][0], parse(entry));
    guest.does("listen $ANY 80");
    host.does("connect $LOOPBACK 8080");
    guest.answers("accept", "10.0.2.2");
    let remove = r#"{"execute": "remove_hostfwd", "arguments": {"id": 1}}"#;
    for (request, cause) in [
        (add, "already"),
        (&add.replace("8080", "80"), "privilege"),
        ("{", "JSON"),
        ("{}", "unknown execute"),
        (&" ".repeat(5000), "4096"),
    ] {
        assert!(ask(request)["error"]["desc"].as_str().unwrap().contains(cause), "{cause}");
    }
    assert_eq!(ask(remove), parse(r#"{"return": {}}"#));
    assert!(ask(remove)["error"].is_object());
    host.talks_with(&mut guest);
    host.answers("connect $LOOPBACK 8080", "ECONNREFUSED");
    guest.exits();
    helper.exits();
    scene.host("test ! -e api").run();
}

#[test]
fn slirp4netns_ends_with_its_exit_descriptor_and_shows_what_callers_look_for() {
    let scene = Scene::new();
    let (_guest, helper) = scene
        .behind_slirp("--disable-host-loopback --mtu=65520 --enable-sandbox --enable-seccomp --enable-ipv6 -c -e 0");
    helper.exits();
    scene.await_no_weir();
    let help = scene.host("ln -s /run/lab/bin/weir slirp4netns; ./slirp4netns --help").run();
    for flag in
        "disable-host-loopback mtu enable-sandbox enable-seccomp cidr outbound-addr enable-ipv6 netns-type api-socket"
            .split(' ')
    {
        assert!(help.contains(&format!("--{flag}")), "{flag}");
    }
    assert!(scene.host("./slirp4netns --version").run().starts_with("slirp4netns version 1.2.0"));
}

#[test]
fn a_policy_comes_from_the_arguments_and_from_the_environment() {
    let scene = Scene::new();
    let _resolver = scene.far("resolver.py $FAR $REMOTE other.test=$ELSEWHERE").peer();
    let mut server = scene.far_peer();
    server.does("echo_service $ANY 7000");
    let (mut guest, pid) = scene.namespace();
    let options = "WEIR_OPTIONS='--rate 1mbit --name \"box\" --allow site.test --log-file log'";
    scene
        .host(&format!(
            "{options} weir pasta {PODMAN_5} --rate 5mbit --trace --pcap out.pcapng --pid pid {pid} 2>&1 | cat >said"
        ))
        .run();
    guest.ask("sh echo nameserver 169.254.1.1 >conf; mount --bind conf /etc/resolv.conf");
    guest.answers("lookup site.test", "$REMOTE");
    guest.does("connect $REMOTE 7000");
    guest.answers("lookup other.test", "EAI_NONAME");
    guest.answers("connect $ELSEWHERE 7000", "ECONNREFUSED");
    assert_eq!(scene.json("vif ls box:/")["vifs"][0]["up"]["rate"], 5_000_000);
    guest.exits();
    scene.await_no_weir();
    scene.host("grep -q -- '--allow 198.51.100.8:7000' log; tcpdump -nr out.pcapng 2>&1 | grep -q site.test").run();
}

#[test]
fn traffic_leaves_from_the_outbound_address_and_a_protocol_can_be_off() {
    in_both_families(|scene| {
        scene.root("ip address add $SPARE/$PREFIX dev eth0").run();
        let (slirp, _helper) =
            scene.behind_slirp(scene.pick("-c --outbound-addr $SPARE", "-c -6 --outbound-addr6 $SPARE"));
        for mut guest in [slirp, scene.behind_pasta("--config-net -o $SPARE --outbound-if4 eth0 --no-map-gw")] {
            let mut server = scene.far_peer();
            server.does("listen $REMOTE 7000 reuseaddr=1");
            guest.does("connect $REMOTE 7000");
            server.answers("accept", "$SPARE");
            server.does("udp $REMOTE 7000");
            guest.does("udp $ANY 0");
            guest.does("sendto $REMOTE 7000 hello");
            server.answers("recvfrom", "hello from $SPARE");
            scene.behind_pasta("--config-net --no-tcp").answers("connect $REMOTE 7000", "ECONNREFUSED");
            server.exits();
        }
    });
}

#[test]
fn a_socket_that_is_open_on_the_host_leaves_by_the_outbound_address_too() {
    let scene = Scene::new();
    scene.root("ip address add $SPARE/$PREFIX dev eth0").run();
    let (mut guest, mut server) = (scene.behind_pasta("--config-net --source $SPARE --no-map-gw"), scene.far_peer());
    server.does("udp $REMOTE 7000");
    guest.does("udp $ANY 7001");
    eventually("its port is open", || scene.host("ss -Hnul sport = 7001").run().contains("7001"));
    guest.does("sendto $REMOTE 7000 hello");
    server.answers("recvfrom", "hello from $SPARE");
}

#[test]
fn a_protocol_that_is_off_leads_in_neither() {
    let scene = Scene::new();
    let mut guest = scene.behind_pasta("--config-net --no-tcp");
    guest.does("sh busybox httpd -p 7000");
    guest.does("udp $ANY 7001");
    eventually("its ports have been looked at", || scene.host("ss -Hnul sport = 7001").run().contains("7001"));
    scene.far_peer().answers("connect $HOST 7000", "ECONNREFUSED");
    assert_one_message(&scene.host("weir pasta --no-udp -u 7002 true").outcome(), "--no-udp");
}

#[test]
fn a_client_is_judged_by_its_real_address_not_by_what_the_guest_sees() {
    // The gateway is far, and to the guest its address stands for the host's loopback.
    for (rule, admitted) in [("--deny $FAR", false), ("--deny localhost", true)] {
        let scene = Scene::new();
        let (mut guest, mut client) =
            (scene.behind_pasta(&format!("--config-net -t 7000 -u 7000 {rule}")), scene.far_peer());
        guest.does("echo_service $ANY 7000");
        let connected = client.ask("connect $HOST 7000") == "ok" && client.ask("send hello") == "ok";
        assert_eq!(connected && client.ask("recv") == "hello", admitted, "{rule}");
        client.does("udp $ANY 0");
        client.does("sendto $HOST 7000 hello");
        if admitted {
            client.answers("recvfrom", "hello from $HOST");
        } else {
            eventually("it is refused", || scene.host("weir log").run().contains("192.0.2.2:7000/udp"));
        }
    }
}

#[test]
fn a_lookup_through_a_renumbered_port_is_judged() {
    let scene = Scene::new();
    let _resolver = scene.root("resolver.py 127.0.0.1 $REMOTE --log asked").peer();
    scene.root("echo nameserver 127.0.0.1 >/etc/resolv.conf").run();
    let ask = r#"exec 3<>/dev/tcp/127.0.0.1/5353; printf "\0\30\0\1\1\0\0\1\0\0\0\0\0\0\1$0\4test\0\0\1\0\1" >&3; head -c42 <&3 | wc -c"#;
    let line = |name| scene.host(&format!("weir pasta --config-net --allow a.test -T 5353:53 bash -c '{ask}' {name}"));
    line("a").run();
    assert!(line("b").outcome().stderr.contains("refused a lookup of b.test"));
    scene.host("cat asked").prints("a.test");
}

#[test]
fn slirp4netns_takes_our_ports_and_keeps_the_hosts_loopback_to_itself() {
    let scene = Scene::new();
    let ((mut guest, _helper), mut host) = (scene.behind_slirp("-c -p 8080:80"), scene.host_peer());
    guest.does("listen $ANY 80");
    scene.far_peer().does("connect $HOST 8080");
    guest.answers("accept", "$FAR");
    host.does("udp $LOOPBACK 7000");
    guest.does("udp $ANY 7001");
    guest.does("sendto 10.0.2.2 7000 hello");
    host.answers("recvfrom", "hello from $LOOPBACK");
    scene.host("ss -Hnua | awk '{ print $4 }' | cut -d: -f1 | uniq").prints("127.0.0.1");
}

#[test]
fn pasta_runs_a_command_as_root_of_a_new_namespace() {
    let scene = Scene::new();
    let outcome = scene
        .host("weir pasta --config-net -- sh -c 'id -u; ping -c1 -q $REMOTE | grep -c \" 0% packet loss\"; exit 7'")
        .outcome();
    assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(7), "0\n1\n"), "{outcome:?}");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let scene = Scene::new();
    let (_guest, pid) = scene.namespace();
    for (line, word) in [
        ("pasta --runas 0", "--runas"),
        ("pasta --freebind", "--freebind"),
        ("pasta --made-up", "--made-up"),
        ("pasta -M 52:54:00:00:00:01", "--mac-addr"),
        ("pasta -t %eth0/80", "%INTERFACE"),
        ("pasta -t 80", "privilege"),
        ("pasta -i eth9", "eth9"),
        ("pasta -o 192.0.2.77", "192.0.2.77"),
        ("pasta -m 1000", "--mtu"),
        ("pasta --pid /nowhere/pid", "/nowhere/pid"),
        ("slirp4netns --netns-type=tapfd", "tapfd"),
        ("slirp4netns --cidr 10.0.0.0/28", "--cidr"),
        ("slirp4netns -r 77", "--ready-fd"),
        ("slirp4netns --loopback all", "--loopback"),
        ("passt -t auto -s", "auto"),
        ("passt --repair-path x -s", "--repair-path"),
    ] {
        let outcome = scene.host(&format!("weir {line} {pid}")).outcome();
        assert!(!outcome.status.success(), "{line}");
        assert_one_message(&outcome, word);
    }
    assert_one_message(&scene.host(&format!("WEIR_OPTIONS=\\' weir pasta {pid}")).outcome(), "WEIR_OPTIONS");
    scene.await_no_weir();
}

#[test]
fn links_replace_only_their_own_kind() {
    let scene = Scene::new();
    assert_one_message(&scene.host("weir links install").outcome(), "PATH");
    scene
        .host("PATH=~/.local/bin:$PATH; weir links install 2>&1 | wc -l; passt --version | cut -d' ' -f1,2")
        .prints("3\npasst (Netweir)");
    let outcome = scene.host("rm ~/.local/bin/passt; echo mine >~/.local/bin/passt; weir links install").outcome();
    assert_one_message(&outcome, "is not weir");
    scene.host("weir links remove >/dev/null; cat ~/.local/bin/*").prints("mine");
}
