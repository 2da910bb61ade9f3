//! The shared server: starting on demand, `weir serve`, `weir stop`, and guests that share a budget.

use serde_json::json;

use crate::placing::SHARED_SOCKET;
use crate::rates::Ceiling;
use crate::scene::{Scene, eventually};

fn await_no_server(scene: &Scene) {
    eventually("the server's processes have gone", || !scene.host("pgrep -f '^weir'").outcome().status.success());
    assert_eq!(scene.json("ls"), json!({"servers": []}));
}

/// All are stopped first, so that none can replace another.
fn kill_every_process(scene: &Scene) {
    let status = scene.status();
    let pids =
        ["keeper", "spare", "worker", "controller", "porter"].map(|role| status[format!("{role}_pid")].to_string());
    scene.host(&format!("kill -STOP {0}; kill -KILL {0} || true", pids.join(" "))).run();
}

#[test]
fn looking_and_removing_start_no_server() {
    let scene = Scene::new();
    scene.host("weir ls; weir vif ls; weir flows; weir profiles; weir stop").run();
    for command in ["vif ls /", "vif rm /a", "vif move 1 /", "flows /", "flows kill /", "reload"] {
        scene.host(&format!("weir {command}")).fails_with("not running");
    }
    scene.host("WEIR_SOCKET=absent.sock weir vif add /a").fails_with("WEIR_SOCKET");
    assert_eq!(scene.json("ls"), json!({"servers": []}));
}

#[test]
fn many_that_start_at_once_get_one_server() {
    let scene = Scene::new();
    for _ in 0..3 {
        scene.host("seq 8 | xargs -P8 -I{} weir vif add /{}").runs_silently();
        assert_eq!(scene.paths(), ["/", "/1", "/2", "/3", "/4", "/5", "/6", "/7", "/8"]);
        scene.host("weir stop").runs_silently();
    }
    await_no_server(&scene);
}

#[test]
fn a_server_that_was_killed_is_replaced_on_demand() {
    let scene = Scene::new();
    scene.host("weir vif add /old").run();
    kill_every_process(&scene);
    await_no_server(&scene);
    scene.host("weir vif add /new").runs_silently();
    assert_eq!(scene.paths(), ["/", "/new"]);
}

#[test]
fn guests_share_one_budget() {
    let scene = Scene::new();
    scene.host("weir vif add /a --rate 8mbit").run();
    let mut guests = [scene.guest_with("--vif /a"), scene.guest_with("--vif /a --rate 1gbit")];
    let mut server = scene.far_peer();
    server.does("listen $REMOTE 7000");
    server.begins("sink 2");
    let ceiling = Ceiling::from_now(8);
    for guest in &mut guests {
        guest.does("connect $REMOTE 7000");
        guest.begins("pour_and_close 1000000");
    }
    server.ends_with("2000000 bytes");
    ceiling.admits(2_000_000);
    assert!(scene.vif("/a")["up"]["bytes"].as_u64() > Some(2_000_000));
}

#[test]
fn a_guest_with_a_policy_has_a_vif_for_as_long_as_it_runs() {
    let scene = Scene::new();
    scene.host("weir vif add /a; weir ls | tail -1 | awk '{print $1, $2, $3}'").prints("shared - /");
    let mut plain = scene.guest_with("--vif /a --name plain");
    let mut limited = scene.guest_with("--vif /a --name limited --rate 1mbit");
    plain.answers("sh printenv WEIR_VIF", "/a");
    limited.answers("sh printenv WEIR_VIF", "/a/limited");
    let rows = format!("plain {} /a none\nlimited {} /a/limited 1mbit", plain.ask("pid"), limited.ask("pid"));
    scene.host("weir ls | awk 'NR > 1 {print $1, $2, $3, $4}'").prints(&rows);

    let mut namesake = scene.guest_with("--vif /a --name limited --rate 2mbit");
    assert_eq!(scene.vif(&namesake.ask("sh printenv WEIR_VIF"))["up"]["rate"], 2_000_000);
    assert_eq!(scene.vif("/a/limited")["up"]["rate"], 1_000_000);
    limited.does("sh weir vif add child");
    for guest in [plain, limited, namesake] {
        guest.exits();
    }
    eventually("the guests' VIFs have gone", || scene.paths() == ["/", "/a"]);
}

#[test]
fn the_guest_that_started_the_server_can_leave() {
    let scene = Scene::new();
    let first = scene.guest_with("--vif /");
    let mut second = scene.guest_with("--vif /");
    let mut server = scene.server_on(7000, &mut second);
    first.exits();
    scene.await_guests(1);
    second.pours_into(&mut server, 1_000_000);
    scene.server_on(7001, &mut second);
    scene.server_on(7002, &mut scene.guest_with("--vif /"));
}

#[test]
fn guests_keep_their_own_ports_and_exit_status() {
    let scene = Scene::new();
    let (mut one, mut other) = (scene.guest_with("--vif /"), scene.guest_with("--vif / -p 8080:80"));
    one.does("listen $ANY 8000");
    other.answers("listen $ANY 8000", "EADDRINUSE");
    other.does("listen $ANY 80");
    let mut client = scene.far_peer();
    client.does("connect $HOST 8080");
    other.answers("accept", "$FAR");
    other.talks_with(&mut client);
    other.does("connect $LOOPBACK 8000");
    one.answers("accept", "$LOOPBACK");
    one.talks_with(&mut other);

    other.exits();
    scene.host_peer().soon_answers("listen $ANY 8080 reuseaddr=1", "ok");
    assert_eq!(scene.host("weir run --vif / -- sh -c 'exit 7'").outcome().status.code(), Some(7));
}

#[test]
fn the_tree_and_its_flows_survive_crashes() {
    let scene = Scene::new();
    scene.host("weir vif add /a --rate 8mbit; weir vif add /a/b --match 'port 7000'").run();
    let mut guests = [scene.guest_with("--vif /a"), scene.guest_with("--vif /")];
    let mut servers = [scene.server_on(7000, &mut guests[0]), scene.server_on(7001, &mut guests[1])];
    let mut havoc = scene.havoc();
    for role in ["worker", "controller", "keeper"] {
        havoc.kills(role);
        guests.iter_mut().zip(&mut servers).for_each(|(guest, server)| guest.talks_with(server));
        assert_eq!([7000, 7001].map(|port| scene.flow_to(port)["vif"].take()), ["/a/b", "/"], "{role}");
        assert_eq!(scene.vif("/a")["up"]["rate"], 8_000_000);
    }
}

#[test]
fn the_tree_and_its_flows_survive_an_upgrade() {
    let scene = Scene::new();
    scene.host("weir vif add /a --delay 1ms; weir vif add /a/b --match 'port 7000'").run();
    let mut guest = scene.guest_with("--vif /a");
    let mut server = scene.server_on(7000, &mut guest);
    scene.host("weir upgrade").run();
    assert_eq!(scene.status()["upgrades"], 1);
    guest.talks_with(&mut server);
    assert_eq!(scene.flow_to(7000)["vif"], "/a/b");
    scene.server_on(7001, &mut scene.guest_with("--vif /a/b"));
}

#[test]
fn stop_ends_the_shared_server_and_no_other() {
    let scene = Scene::new();
    let (mut shared, mut private) = (scene.guest_with("--vif /"), scene.guest_with("--name private"));
    let mut server = scene.server_on(7000, &mut private);
    scene.host(&format!("weir stop; test ! -e {SHARED_SOCKET}")).runs_silently();
    shared.does("patience 1");
    assert_ne!(shared.ask("connect $REMOTE 7000"), "ok");
    private.talks_with(&mut server);
    assert_eq!(scene.paths(), ["private:/"]);
}

#[test]
fn serve_stays_until_it_is_stopped() {
    let scene = Scene::new();
    for ending in ["weir stop", "kill -TERM $(cat pid)", "kill -INT $(cat pid)"] {
        let serve = scene.host("echo $$ >pid; exec weir serve 2>&1").serving();
        scene.host("weir serve").fails_with("already running");
        scene.host("weir run --vif / -- true").runs_silently();
        scene.host(ending).runs_silently();
        assert_eq!(serve.exits().stdout, "weir: the server was stopped\n");
        await_no_server(&scene);
    }
}

#[test]
fn serve_fails_if_its_server_dies() {
    let scene = Scene::new();
    let serve = scene.host("exec weir serve 2>&1").serving();
    kill_every_process(&scene);
    let finished = serve.finish();
    assert!(finished.status.code() == Some(1) && finished.stdout.contains("has died"), "{finished:#?}");
}

#[test]
fn serve_tells_the_service_manager_once_it_is_configured() {
    let scene = Scene::new();
    let manager = r"
import os, socket, subprocess
manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
manager.bind(os.environ['NOTIFY_SOCKET'].replace('@', '\0'))
serve = subprocess.Popen(['weir', 'serve', '--config', 'c.toml'])
print(manager.recv(99).decode(), subprocess.call(['weir', 'vif', 'rm', '/a']))
serve.terminate()
print(serve.wait())";
    scene.host("echo \"[vif.'/a']\" >c.toml").run();
    for socket in ["/tmp/notify", "@notify"] {
        scene.host(&format!("NOTIFY_SOCKET={socket} python3 -c \"{manager}\"")).prints("READY=1 0\n0");
    }
}

#[test]
fn a_server_at_another_socket_is_apart_from_the_users_own() {
    let scene = Scene::new();
    let serve = scene.host("exec weir serve --socket other.sock 2>&1").serving();
    scene.host("weir vif add /own").run();
    let line = "export WEIR_SOCKET=$PWD/other.sock
                weir vif add /other
                weir run --vif /other -- weir vif ls . | awk 'NR > 1 {print $1}'
                weir run --name private -- weir vif add child
                weir stop";
    scene.host(line).prints("/other");
    serve.exits();
    eventually("only the user's own is left", || scene.paths() == ["/", "/own"]);
}

#[test]
fn serve_takes_nobodys_file_for_its_socket() {
    let scene = Scene::new();
    scene.host("echo precious >notes; weir serve --socket notes").fails_with("notes");
    scene.host("cat notes").prints("precious");
    scene.host("weir serve --socket absent/s.sock").fails_with("absent/s.sock");
}

#[test]
fn serve_has_metrics_or_does_not_start() {
    let scene = Scene::new();
    let mut occupant = scene.host_peer();
    occupant.does("listen $LOOPBACK 9000");
    scene.host("weir serve --metrics 9000").fails_with("127.0.0.1:9000");
    assert_eq!(scene.json("ls"), json!({"servers": []}));

    let serve = scene.host("echo $$ >pid; exec weir serve --metrics 9001 2>&1").serving();
    let page = scene.host("weir vif add /counted; curl -sSf http://127.0.0.1:9001/metrics").run();
    assert!(page.contains("\"/counted\""), "{page}");
    scene.host("kill $(cat pid)").run();
    serve.exits();
}
