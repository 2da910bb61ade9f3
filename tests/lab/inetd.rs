//! `weir inetd`, and `weir hook`.

use serde_json::{Value, json};

use crate::rates::Ceiling;
use crate::scene::{Line, Peer, Scene, eventually};

/// With its pid. Its messages are its answers.
fn start(scene: &Scene, who: fn(&Scene, &str) -> Line, table: &str, words: &str) -> (Peer, String) {
    scene.write("inetd.conf", table);
    let mut inetd = who(scene, &format!("echo $$; exec weir inetd inetd.conf {words} 2>&1")).start();
    let (pid, said) = (inetd.answer(), inetd.answer());
    assert!(said.starts_with("weir: serving "), "{said}");
    (inetd, pid)
}

/// One that has been echoed.
fn client(scene: &Scene, to: &str) -> Peer {
    let mut client = scene.far_peer();
    client.does(&format!("connect {to}"));
    client.does("send hello");
    client.answers("recv", "hello");
    client
}

/// The VIF of each flow on this port, and its rate.
fn places(scene: &Scene, port: u16) -> Vec<(String, Value)> {
    let mut flows = scene.listed("flows", "flows");
    flows.retain(|flow| flow["local"].as_str().unwrap().ends_with(&format!(":{port}")));
    let vifs = flows.iter().map(|flow| flow["vif"].as_str().unwrap());
    vifs.map(|vif| (vif.to_owned(), scene.vif(vif)["up"]["rate"].take())).collect()
}

#[test]
fn each_connection_and_each_service_has_its_rate_or_its_vif() {
    let scene = Scene::new();
    scene.host("weir vif add /own").run();
    let table = "# services\r\n7001 stream tcp nowait user /bin/cat cat\r\n7002 tcp /bin/cat cat @8M\r\n\
                 7003 tcp46 /bin/cat cat @total=32K\r\n7004 tcp /bin/cat cat @/own\r\n7001 tcp6 /bin/cat cat\r\n";
    let (inetd, pid) = start(&scene, Scene::host, table, "@50M");
    let [_plain, mut first, _second, _total, _own] =
        [7001, 7002, 7002, 7003, 7004].map(|port| client(&scene, &format!("$HOST {port}")));
    assert_eq!(places(&scene, 7001), [("/inetd".into(), json!(50_000_000))]);
    assert_eq!(places(&scene, 7003), [("/inetd/7003".into(), json!(32_000))]);
    assert_eq!(places(&scene, 7004), [("/own".into(), json!(null))]);
    let [(one, rate), (other, same)] = &places(&scene, 7002)[..] else { panic!("there are not two flows") };
    assert!(one != other && one.starts_with("/inetd/7002/client-"), "{one}, {other}");
    assert_eq!([rate, same], [8_000_000; 2]);
    let ceiling = Ceiling::from_now(8);
    first.answers("pour_and_drain 1000000", "1000000 bytes, EOF");
    ceiling.admits(1_000_000);
    eventually("its VIF goes with it", || !scene.paths().contains(one) || !scene.paths().contains(other));
    let _over_ipv6 = [7001, 7003].map(|port| client(&scene, &format!("2001:db8:1::1 {port}")));

    scene.host(&format!("kill {pid}")).run();
    assert!(inetd.exits().stdout.contains("open connections go on in /inetd"));
    scene.far_peer().answers("connect $HOST 7001", "ECONNREFUSED");
}

#[test]
fn more_connections_come_and_go_than_a_guest_may_have_vifs() {
    let scene = Scene::new();
    let _inetd = start(&scene, Scene::host, "7001 tcp /bin/echo echo hello @1M", "");
    scene
        .far("for _ in {1..300}; do read -r line </dev/tcp/$HOST/7001; echo $line; done | grep -c hello")
        .prints("300");
}

#[test]
fn a_datagram_service_gets_its_socket_and_clients_over_a_limit_wait() {
    let scene = Scene::new();
    let echo = "import socket; s = socket.socket(fileno=0); s.sendto(*s.recvfrom(99))";
    let table = format!(
        "7001 dgram udp wait user /usr/bin/python3 python3 -c '{echo}' @1M\n7002 stream tcp nowait/1 user /bin/cat cat"
    );
    let (inetd, pid) = start(&scene, Scene::host, &table, "");
    let mut far = scene.far_peer();
    far.does("udp $FAR 0");
    for word in ["one", "two"] {
        far.does(&format!("sendto $HOST 7001 {word}"));
        far.answers("recvfrom", &format!("{word} from $HOST"));
    }
    let first = client(&scene, "$HOST 7002");
    far.does("connect $HOST 7002");
    far.does("send next");
    far.answers("hears_within 0.3", "nothing");
    first.exits();
    far.answers("recv", "next");
    far.exits();
    eventually("the connections have ended", || places(&scene, 7002).is_empty());
    scene.host(&format!("kill {pid}")).run();
    inetd.exits();
    assert_eq!(scene.paths(), ["/"]);
}

#[test]
fn sighup_changes_only_what_has_changed_and_a_mistake_nothing() {
    for words in ["", "--allow none"] {
        reloads(words);
    }
}

fn reloads(words: &str) {
    let scene = Scene::new();
    let (mut inetd, pid) = start(&scene, Scene::host, "7001 tcp /bin/cat cat\n7002 tcp /bin/cat cat", words);
    let mut open = client(&scene, "$HOST 7002");
    scene.write("inetd.conf", "7001 tcp /bin/cat cat\n7002 tcp /bin/nothing");
    scene.host(&format!("kill -HUP {pid}")).run();
    assert!(inetd.answer().starts_with("weir: inetd.conf:2: cannot run /bin/nothing"));
    scene.write("inetd.conf", "7002 tcp /bin/cat cat @/nowhere");
    scene.host(&format!("kill -HUP {pid}")).run();
    assert!(inetd.answer().ends_with("nothing has changed"));
    client(&scene, "$HOST 7001");
    scene.write("inetd.conf", "7002 tcp /bin/cat cat @total=1M");
    scene.host(&format!("kill -HUP {pid}")).run();
    inetd.ends_with("weir: serving 7002 in /inetd");
    let _new = client(&scene, "$HOST 7002");
    assert!(places(&scene, 7002).iter().any(|(_, rate)| rate == 1_000_000));
    if words.is_empty() {
        open.does("send still");
    }
    // An allow-list keeps no connection to a port that its guest no longer publishes.
    open.answers("recv", if words.is_empty() { "still" } else { "ECONNRESET" });
    scene.far_peer().answers("connect $HOST 7001", "ECONNREFUSED");

    scene.host(&format!("kill -KILL {pid}")).run();
    eventually("its listener ends with it", || scene.far_peer().ask("connect $HOST 7002") == "ECONNREFUSED");
}

#[test]
fn it_takes_over_the_vif_of_a_dead_predecessor_and_ends_with_its_server() {
    let scene = Scene::new();
    let (_, pid) = start(&scene, Scene::host, "7001 tcp /bin/cat cat", "@1M");
    scene.host(&format!("kill -KILL {pid}")).run();
    scene.await_guests(0);
    let (first, _) = start(&scene, Scene::host, "7001 tcp /bin/cat cat", "");
    let _second = start(&scene, Scene::host, "7002 tcp /bin/cat cat", "@2M");
    assert_eq!(json!(["/inetd", "/inetd-2"].map(|vif| scene.vif(vif)["up"]["rate"].take())), json!([null, 2_000_000]));
    scene.host("weir stop").run();
    let finished = first.finish();
    assert!(finished.status.code() == Some(1) && finished.stdout.contains("start inetd again"), "{finished:#?}");
}

#[test]
fn a_table_that_cannot_be_served_is_refused_by_its_line() {
    let scene = Scene::new();
    for (line, words) in [
        ("ftp tcp /bin/cat cat", "inetd.conf:2: cannot listen at 0.0.0.0:21"),
        ("7002 stream tcp nowait root /bin/cat cat", "inetd.conf:2: only root"),
        ("7002 tcp /bin/cat cat @/nowhere", "inetd.conf:2: there is no VIF"),
    ] {
        scene.write("inetd.conf", &format!("7001 tcp /bin/cat cat\n{line}"));
        scene.host("weir inetd inetd.conf").fails_with(words);
        assert_eq!(scene.paths(), ["/"]);
    }
}

#[test]
fn root_serves_low_ports_as_the_user_that_is_named() {
    let scene = Scene::new();
    if scene.lab.require_real_root("to be several users") {
        let table = "finger stream tcp nowait nobody:user /usr/bin/id id @32K
            7001 stream tcp nowait nobody /bin/grep grep SigBlk /proc/self/status
            7002 stream tcp nowait nobody /bin/sh sh -c 'echo $USER$XDG_RUNTIME_DIR; ls /proc/self/fd | xargs'";
        let _inetd = start(&scene, Scene::root, table, "9</dev/null");
        scene
            .far("cat </dev/tcp/$HOST/7001; cat </dev/tcp/$HOST/7002")
            .prints("SigBlk:\t0000000000000000\nnobody\n0 1 2 3");
        scene.far("cat </dev/tcp/$HOST/79").prints("uid=65534(nobody) gid=1000(user) groups=1000(user)");
    }
}

#[test]
fn at_the_prompt_a_rate_after_a_command_limits_it() {
    let scene = Scene::new();
    for (shell, flags) in [("bash", "--norc -i"), ("zsh", "-fi")] {
        let mut terminal = scene.host(&format!("exec terminal.py {shell} {flags}")).peer();
        terminal.does(&format!("type eval \"$(weir hook {shell})\"; way=down; echo hooked$?"));
        terminal.does("see hooked0");
        terminal.does("type sh -c \"weir vif ls . --json | grep -A30 $way\" @512Kbps | tr -d ' '");
        terminal.does("see \"rate\":512000");
        terminal.does("type echo \"$way");
        terminal.does("type b @1mbit");
        terminal.does("type \" | xargs");
        terminal.does("see down b @1mbit");
        terminal.does("type echo $way @8.8.8.8");
        terminal.does("see down @8.8.8.8");
    }
}
