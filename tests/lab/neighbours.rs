//! Guests of the shared server that reach each other by name.

use serde_json::Value;

use crate::scene::{Peer, Scene, assert_one_message, eventually};

/// Plays a story with a client on each path. There is no resolver.
fn on_both_paths(story: impl Fn(&Scene, &str)) {
    for path in ["frames", "sockets"] {
        println!("--- {path}");
        let scene = Scene::new();
        scene.host("weir vif add /a; weir vif add /b").run();
        story(&scene, path);
        scene.host("weir stop").run();
    }
}

impl Scene {
    /// `web` in /a, and `db` in /b, which listens on port 5432.
    fn web_and_db(&self, path: &str) -> (Peer, Peer) {
        let mut db = self.guest_with("--vif /b --name DB");
        db.does("listen $ANY 5432");
        (self.guest_with(&format!("--vif /a --name web --path {path}")), db)
    }

    fn flow_of(&self, guest: &str) -> Value {
        let mut flows = self.listed("flows", "flows");
        flows.retain(|flow| flow["guest"] == guest && flow["protocol"] == "tcp" && flow["state"] != "closing");
        assert_eq!(flows.len(), 1, "{flows:#?}");
        flows.remove(0)
    }
}

fn connect(web: &mut Peer, db: &mut Peer) {
    web.does("connect db 5432");
    assert!(db.ask("accept").starts_with("247."));
    web.talks_with(db);
}

#[test]
fn a_connection_by_name_is_whole_and_counts_in_both_vifs() {
    on_both_paths(|scene, path| {
        let (mut web, mut db) = scene.web_and_db(path);
        assert_eq!(web.ask("lookup db.weir"), web.ask("lookup db"));
        web.answers("lookup nobody.weir", "EAI_NONAME");
        web.answers("connect db 5433", "ECONNREFUSED");
        connect(&mut web, &mut db);
        web.pours_into(&mut db, 20_000_000);
        let (ours, theirs) = (scene.flow_of("web"), scene.flow_of("DB"));
        assert_eq!([&ours["path"], &theirs["path"]], [path; 2]);
        let counts = [
            &ours["up_bytes"],
            &theirs["down_bytes"],
            &scene.vif("/a")["up"]["bytes"],
            &scene.vif("/b")["down"]["bytes"],
        ];
        assert!(counts.iter().all(|bytes| (20_000_000..30_000_000).contains(&bytes.as_u64().unwrap())), "{counts:?}");
        db.pours_into(&mut web, 1_000_000);
    });
}

#[test]
fn frames_are_not_translated_and_datagrams_of_any_size_cross() {
    let scene = Scene::new();
    let [mut one, mut other] = ["one", "other"].map(|name| scene.guest_with(&format!("--vif / --name {name}")));
    let address = other.ask("lookup one");
    other.does("udp $ANY 7000");
    one.does("udp $ANY 7001");
    one.does("sendto other 7000 hello");
    other.answers("recvfrom", &format!("hello from {address}"));
    assert_eq!(other.number("sender_port"), 7001);
    other.begins("echo_datagram_sizes");
    one.does("aim other 7000");
    one.does("try_datagram_sizes");
    other.ends_with("ok");
    one.does("aim other 7002");
    one.does("send hello");
    one.answers("recv", "ECONNREFUSED");
    one.does("sh ping -c1 -W20 other >/dev/null");
    one.answers("sh ip address | grep -c 247.119 || true", "0");
    scene.host("weir stop").run();
}

#[test]
fn each_guests_lists_must_name_the_other() {
    on_both_paths(|scene, path| {
        let (mut web, mut db) = scene.web_and_db(path);
        let by_address = format!("connect {} 5432", web.ask("lookup db"));
        scene.host("weir vif set /a --allow '*' --allow db:80").run();
        web.answers(&by_address, "ECONNREFUSED");
        scene.host("weir vif set /a --allow db:5432; weir vif set /b --allow other").run();
        web.answers(&by_address, "ECONNREFUSED");
        db.answers("waiting", "nobody");
        scene.host("weir vif set /b --allow web:5432").run();
        connect(&mut web, &mut db);
        assert_eq!(scene.flow_of("web")["path"], path);

        scene.host("weir vif set /b --deny web").run();
        web.answers("recv", "ECONNRESET");
        db.answers("recv", "ECONNRESET");
        assert!(web.exits().stderr.contains("refused db:5432; allow it with --allow db:5432"));
        assert!(db.exits().stderr.contains("--allow web:5432"));
    });
}

#[test]
fn the_receivers_rate_holds_and_puts_the_sender_on_frames() {
    let scene = Scene::new();
    scene.host("weir vif add /a; weir vif add /b --rate 256kbit").run();
    let (mut web, mut db) = scene.web_and_db("sockets");
    connect(&mut web, &mut db);
    assert_eq!([&scene.flow_of("web")["path"], &scene.flow_of("web")["why"]], ["frames", "a rate"]);
    db.begins("drain");
    web.begins("pour_and_close 10000000");
    eventually("some bytes cross", || scene.flow_of("DB")["down_bytes"].as_u64() > Some(10_000));
    assert!(scene.flow_of("DB")["down_bytes"].as_u64() < Some(5_000_000));
    scene.host("weir vif set /b --rate none").run();
    db.ends_with("10000000 bytes, EOF");
    scene.host("weir stop").run();
}

#[test]
fn a_connection_outlives_the_worker_and_its_senders_exit() {
    on_both_paths(|scene, path| {
        let ((mut web, mut db), mut havoc) = (scene.web_and_db(path), scene.havoc());
        connect(&mut web, &mut db);
        havoc.kills("worker");
        havoc.kills("controller");
        web.talks_with(&mut db);
        assert_eq!(scene.flow_of("web")["path"], path);
        web.begins("pour_and_exit 150000");
        web.exits();
        db.answers("drain 50000 0.7", "150000 bytes, EOF");
    });
}

#[test]
fn a_guest_cannot_take_a_real_hosts_name() {
    let scene = Scene::new();
    scene.root("echo nameserver $FAR >/etc/resolv.conf").run();
    let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
    let [mut one, _other] = ["one", "site.test"].map(|name| scene.guest_with(&format!("--vif / --name {name}")));
    one.answers("lookup site.test", "$REMOTE");
    assert!(one.ask("lookup site.test.weir").starts_with("247.119."));
    // A private guest has no neighbours.
    let alone = scene.host("weir run --allow none -- getent hosts one.weir").outcome();
    assert_one_message(&alone, "a lookup of one.weir");
    scene.host("weir stop").run();
}

#[test]
fn a_rule_for_either_name_of_a_guest_covers_both() {
    let scene = Scene::new();
    let _db = scene.guest_with("--vif / --name db");
    for (flags, found) in
        [("--allow db", true), ("--allow db.weir", true), ("--deny db", false), ("--deny db.weir", false)]
    {
        let mut web = scene.guest_with(&format!("--vif / {flags}"));
        assert_eq!(
            ["db", "db.weir"].map(|name| web.ask(&format!("lookup {name}")).starts_with("247.")),
            [found; 2],
            "{flags}"
        );
    }
    scene.host("weir stop").run();
}
