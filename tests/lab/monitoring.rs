//! `weir top` in a real terminal, and `weir serve --metrics`.

use std::time::Instant;

use netweir_lab::PATIENCE;
use serde_json::json;

use crate::scene::{Scene, eventually};

fn scrape(scene: &Scene) -> String {
    scene.host("curl -sSf http://127.0.0.1:9464/metrics").run()
}

fn sample(page: &str, series: &str) -> Option<f64> {
    page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

#[test]
fn metrics_follow_the_tree_and_its_traffic() {
    let scene = Scene::new();
    let _serve = scene.host("exec weir serve --metrics 9464 2>&1").serving();
    scene.host("weir vif add /a --rate 80mbit; weir vif add /a/b; weir vif add /gone; weir vif rm /gone").run();
    let mut guest = scene.guest_with("--vif /a/b");
    let mut server = scene.server_for(&mut guest);
    server.pours_into(&mut guest, 1_000_000);
    scene.havoc().kills("worker");

    let page = scrape(&scene);
    for vif in ["/", "/a", "/a/b"] {
        let bytes = sample(&page, &format!(r#"weir_vif_bytes_total{{vif="{vif}",direction="down"}}"#));
        assert!(bytes.is_some_and(|bytes| (1e6..1.2e6).contains(&bytes)), "{page}");
    }
    for (series, value) in [
        (r#"weir_vif_rate_bytes_per_second{vif="/a",direction="up"}"#, Some(1e7)),
        (r#"weir_vif_rate_bytes_per_second{vif="/a/b",direction="up"}"#, None),
        (r#"weir_vif_flows{vif="/a/b"}"#, Some(1.0)),
        (r#"weir_vif_guests{vif="/a/b"}"#, Some(1.0)),
        (r#"weir_vif_guests{vif="/gone"}"#, None),
        ("weir_connections_total", Some(1.0)),
        ("weir_worker_restarts_total", Some(1.0)),
    ] {
        assert_eq!(sample(&page, series), value, "{series} in\n{page}");
    }
}

#[test]
fn metrics_outlast_the_controller_a_mute_client_and_wrong_requests() {
    let scene = Scene::new();
    let _serve = scene.host("exec weir serve --metrics 9464 2>&1").serving();
    let mut mute = scene.host_peer();
    mute.does("connect_crowd 127.0.0.1 9464 100");
    let status = "curl -so /dev/null -w '%{http_code} '";
    scene.host(&format!("{status} 127.0.0.1:9464/; {status} -d x 127.0.0.1:9464/metrics")).prints("404 405");
    scene.havoc().kills("controller");
    assert_eq!(sample(&scrape(&scene), "weir_vifs"), Some(1.0));
}

/// `weir top` in tmux, started from a shell.
struct Terminal<'a>(&'a Scene);

impl<'a> Terminal<'a> {
    fn open(scene: &'a Scene, prefix: &str) -> Self {
        scene.host("tmux new-session -d -x 120 -y 24 'bash --norc' </dev/null >/dev/null 2>&1").run();
        let terminal = Terminal(scene);
        terminal.types(&format!("'{prefix} weir top --interval 100ms' Enter"));
        terminal.shows(&["q quit"]);
        terminal
    }

    /// Keys as tmux names them.
    fn types(&self, keys: &str) {
        self.0.host(&format!("tmux send-keys -- {keys}")).run();
    }

    #[track_caller]
    fn until(&self, what: &str, holds: impl Fn(&str) -> bool) {
        let deadline = Instant::now() + PATIENCE / 2;
        loop {
            let screen = self.0.host("tmux capture-pane -p; sleep 0.02").run();
            if holds(&screen) {
                return;
            }
            assert!(Instant::now() < deadline, "the screen never had {what}:\n{screen}");
        }
    }

    /// Waits for a line with all these words.
    #[track_caller]
    fn shows(&self, words: &[&str]) {
        let has_all = |line: &str| words.iter().all(|word| line.contains(word));
        self.until(&format!("{words:?}"), |screen| screen.lines().any(has_all));
    }

    #[track_caller]
    fn is_given_back_with(&self, status: u8) {
        self.until("the shell again", |screen| !screen.contains("q quit"));
        self.types(r#"'echo status $? $(stty -a | grep -Eo " (icanon|echo) ")' Enter"#);
        self.shows(&[&format!("status {status} icanon echo")]);
        self.0.host("tmux display-message -p '#{cursor_flag} #{alternate_on}'").prints("1 0");
    }
}

#[test]
fn top_shows_servers_guests_and_flows_as_they_come_and_go() {
    let scene = Scene::new();
    let top = Terminal::open(&scene, "");
    top.shows(&["No server is running"]);
    scene.host("weir vif add /bulk --rate 2mbit").run();
    let mut guest = scene.guest_with("--vif /bulk --name fetcher");
    let pid = guest.ask("pid");
    let mut server = scene.server_for(&mut guest);
    guest.begins("drain");
    server.begins("pour 100000000");
    top.shows(&["bulk", "M/2M", "█"]);
    top.shows(&[&format!("fetcher [{pid}]")]);
    top.shows(&["fetcher", "tcp", "198.51.100.7:7000"]);

    let private = scene.guest_with("--name loner");
    top.shows(&["2 servers"]);
    top.shows(&["loner:/"]);
    private.exits();
    top.shows(&["1 server,"]);
    scene.host("tmux resize-window -x 40 -y 12").run();
    top.shows(&["r rate  +/-  b block  ? help  q quit"]);
    top.shows(&["bulk", "/2M"]);
    scene.host("weir stop").run();
    top.shows(&["No server is running"]);
    top.types("q");
    top.is_given_back_with(0);
}

#[test]
fn tops_keys_change_a_vif_on_either_kind_of_server() {
    for (flags, keys, vif) in [("--name it", "", "it:/"), ("--name it --vif / --up none", "Down", "/it")] {
        let scene = Scene::new();
        let _guest = scene.guest_with(flags);
        let top = Terminal::open(&scene, "");
        top.shows(&["it ["]);
        for (keys, expected) in [
            (&*format!("{keys} r 5mbit Enter"), json!([5_000_000, 5_000_000, "none"])),
            ("+ +", json!([8_000_000, 8_000_000, "none"])),
            ("u 100kB/s Enter b", json!([800_000, 8_000_000, "hold"])),
            ("b n", json!([null, null, "none"])),
        ] {
            top.types(keys);
            eventually(&format!("`{keys}` gives {expected}"), || {
                let vif = scene.vif(vif);
                json!([vif["up"]["rate"], vif["down"]["rate"], vif["up"]["block"]]) == expected
            });
        }
        top.shows(&[&format!("{vif}: rate none")]);
    }
}

#[test]
fn top_shows_the_servers_refusal() {
    let scene = Scene::new();
    scene.host("weir vif add /a --rate 1mbit").run();
    let top = Terminal::open(&scene, "weir run --vif /a --");
    top.shows(&["weir ["]);
    top.types("End n");
    top.shows(&["/a is unchanged: "]);
    assert_eq!(scene.vif("/a")["up"]["rate"], 1_000_000);
}

#[test]
fn top_gives_the_terminal_back_when_it_is_stopped_or_killed() {
    let scene = Scene::new();
    let top = Terminal::open(&scene, r#"sh -c "echo \$\$ >pid; exec \"\$@\"" -"#);
    top.types("C-z");
    top.is_given_back_with(148);
    top.types("fg Enter");
    top.shows(&["q quit"]);
    scene.host("kill $(cat pid)").run();
    top.is_given_back_with(143);
}

#[test]
fn top_needs_a_terminal() {
    Scene::new().host("weir top").fails_with("not a terminal");
}
