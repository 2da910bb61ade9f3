//! The view, from snapshots and keys to the screen.

use super::app::{App, Wish};
use super::watch::{News, Snapshot};
use netweir_control::protocol::{Changed, Flow, Guest, Lane, Vif};
use netweir_control::{Block, Policy, Rate, Transport};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Color;
use std::path::Path;
use std::time::{Duration, Instant};

struct View {
    app: App,
    start: Instant,
}

fn vif(path: &str, limit: Option<u64>, down_bytes: u64) -> Vif {
    let lane = |bytes| Lane { rate: Rate(limit), bytes, ..Lane::default() };
    Vif { path: path.into(), up: lane(down_bytes / 50), down: lane(down_bytes), ..Vif::default() }
}

fn flow(vif: &str, port: u16, down_bytes: u64) -> Flow {
    Flow {
        guest: "curl".into(),
        pid: Some(42),
        vif: vif.into(),
        protocol: Transport::Tcp,
        local: ([192, 0, 2, 1], port).into(),
        remote: ([198, 51, 100, 7], port).into(),
        path: "frames".into(),
        why: None,
        state: "open".into(),
        up_bytes: 0,
        down_bytes,
    }
}

impl View {
    fn empty() -> View {
        View { app: App::new(true), start: Instant::now() }
    }

    /// After three seconds of a download at 5 Mbit/s.
    fn busy() -> View {
        let mut view = View::empty();
        for second in 0..4 {
            let bytes = second * 625_000;
            let mut vifs = vec![
                vif("/", Some(20_000_000), bytes),
                vif("/bulk", Some(5_000_000), bytes),
                vif("/bulk-2", None, 0),
                vif("/bulk/apt", None, bytes),
            ];
            (vifs[1].down.queue_delay_us, vifs[1].down.drops, vifs[1].down.weight) = (4200, second, 3);
            (vifs[2].up.block, vifs[3].flows) = (Block::Hold, 2);
            view.hear("a", second, vifs, vec![flow("/bulk/apt", 80, 100), flow("/bulk/apt", 443, bytes)]);
        }
        view
    }

    fn hear(&mut self, server: &str, second: u64, vifs: Vec<Vif>, flows: Vec<Flow>) {
        let guests = vec![Guest { id: 1, name: "curl".into(), pid: 42, vif: "/bulk/apt".into() }];
        let time = self.start + Duration::from_secs(second);
        self.tell(server, News::Snapshot(Snapshot { time, regular: true, restarts: 0, guests, vifs, flows }));
    }

    fn tell(&mut self, server: &str, news: News) {
        self.app.hear(Path::new(server), news);
        self.app.lay_out();
    }

    /// Gives the changes that the keys ask for.
    fn keys(&mut self, keys: &str) -> Vec<(String, Policy)> {
        let code = |key| match key {
            '\n' => KeyCode::Enter,
            '\t' => KeyCode::Tab,
            '\x08' => KeyCode::Backspace,
            '\x1b' => KeyCode::Esc,
            key => KeyCode::Char(key),
        };
        let change = |wish| match wish {
            Wish::Change(_, change) => (change.path, change.policy),
            other => panic!("{other:?}"),
        };
        keys.chars().filter_map(|key| self.app.press(code(key).into())).map(change).collect()
    }

    fn rates(&mut self, keys: &str) -> Vec<[Option<u64>; 2]> {
        self.keys(keys).into_iter().map(|(_, policy)| [policy.up.rate, policy.down.rate]).collect()
    }

    fn buffer(&mut self, width: u16, height: u16) -> Buffer {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| super::draw::draw(frame, &mut self.app)).unwrap().buffer.clone()
    }

    fn screen(&mut self, width: u16, height: u16) -> String {
        let buffer = self.buffer(width, height);
        let line = |y| (0..width).map(|x| buffer[(x, y)].symbol()).collect::<String>().trim_end().to_owned() + "\n";
        (0..height).map(line).collect()
    }

    #[track_caller]
    fn shows(&mut self, text: &str) {
        let screen = self.screen(160, 24);
        assert!(screen.contains(text), "{text} is not in\n{screen}");
    }
}

#[test]
fn the_tree_at_80_columns() {
    let screen = View::busy().screen(80, 13);
    let expected = "\
1 server, 4 VIFs, 1 guest, 2 flows
VIF                UP bit/s             DOWN bit/s             QUEUE DROPS FLOWS
/                  100k/20M        ▁▁▁   5.00M/20M        ▂▂▂      0     0     2
├ bulk              100k/5M        ▁▁▁    5.00M/5M        ███  4.2ms     3     2
│ └ apt                100k        ███       5.00M        ███      0     0     2
│   └ curl [42]
└ bulk-2            blocked                      0                 0     0     0

/ ──────────────────────────────────────────────────────────────────────────────
GUEST VIF       PROTO REMOTE           STATE          UP  DOWN     SENT RECEIVED
curl  /bulk/apt tcp   198.51.100.7:443 open            0 5.00M      0 B   1.9 MB
curl  /bulk/apt tcp   198.51.100.7:80  open            0     0      0 B    100 B
r rate  u up  d down  +/- step  n no limit  b block  Tab flows  ? help  q quit
";
    assert_eq!(screen, expected, "\n{screen}");
}

#[test]
fn a_narrow_terminal_keeps_names_rates_and_limits() {
    let screen = View::busy().screen(40, 13);
    let expected = "\
1 server, 4 VIFs, 1 guest, 2 flows
VIF                UP bit/s  DOWN bit/s
/                  100k/20M   5.00M/20M
├ bulk              100k/5M    5.00M/5M
│ └ apt                100k       5.00M
│   └ curl [42]
└ bulk-2            blocked           0

/ ──────────────────────────────────────
GUEST PROTO REMOTE              UP  DOWN
curl  tcp   198.51.100.7:443     0 5.00M
curl  tcp   198.51.100.7:80      0     0
r rate  +/-  b block  ? help  q quit
";
    assert_eq!(screen, expected, "\n{screen}");
}

#[test]
fn every_size_is_filled_in_every_mode() {
    for keys in ["", "G\t", "?", "r5\n", "jh"] {
        let mut view = View::busy();
        view.keys(keys);
        for (width, height) in (0..130).step_by(3).flat_map(|width| [0, 1, 2, 3, 5, 12].map(|height| (width, height))) {
            assert_eq!(view.screen(width, height).trim().is_empty(), width == 0 || height == 0, "{width}x{height}");
        }
    }
}

#[test]
fn a_typed_rate_goes_to_the_selected_vif_and_a_bad_one_can_be_mended() {
    let mut view = View::busy();
    assert_eq!(view.keys("jd5M\n"), []);
    view.shows("write 5mbit for bits or 5MB/s for bytes");
    view.shows("down of /bulk: 5M");
    let changes = view.keys("\x08kbit\n");
    assert_eq!((&*changes[0].0, changes[0].1.up.rate, changes[0].1.down.rate), ("/bulk", None, Some(5000)));
    assert_eq!(view.rates("r1mbit\x1bu1mbit\nn"), [[Some(1_000_000), None], [Some(0); 2]]);
}

#[test]
fn keys_pressed_before_the_answer_add_up() {
    let mut view = View::busy();
    assert_eq!(view.rates("j++-"), [6_000_000, 8_000_000, 6_000_000].map(|rate| [Some(rate); 2]));
    let blocks: Vec<_> = view.keys("bb").into_iter().map(|(_, policy)| policy.down.block).collect();
    assert_eq!(blocks, [Some(Block::Hold), Some(Block::None)]);
}

#[test]
fn without_a_limit_a_step_down_starts_from_the_traffic() {
    let mut view = View::busy();
    assert_eq!(view.rates("jj+-"), [[None, Some(4_000_000)]]);
    assert_eq!(view.keys("G-"), []);
    view.shows("/bulk-2 is unchanged: there is no limit or traffic to start from");
}

#[test]
fn the_servers_answers_are_shown() {
    let mut view = View::busy();
    view.keys("j+++");
    view.tell("a", News::Answer(Ok(Changed { path: "/bulk".into(), warnings: vec!["it is odd".into()] })));
    view.shows("/bulk: rate 6mbit; warning: it is odd");
    view.tell("a", News::Answer(Err("it is not yours".into())));
    view.shows("/bulk is unchanged: it is not yours");
    view.tell("a", News::Gone);
    view.shows("/bulk is unchanged: its server has ended");
    view.shows("No server is running");
}

#[test]
fn the_selection_and_the_prompt_keep_their_vif_while_servers_come_and_go() {
    let mut view = View::busy();
    view.keys("j");
    view.hear("0", 0, vec![vif("wget:/", None, 0)], vec![]);
    assert_eq!(view.keys("n")[0].0, "/bulk");
    view.keys("r1mbit");
    view.tell("a", News::Gone);
    assert_eq!(view.keys("\n"), []);
    view.shows("/bulk is unchanged: it has gone");
}

#[test]
fn a_silent_server_shows_no_old_rates() {
    let mut view = View::busy();
    view.tell("a", News::Trouble("the server does not answer".into()));
    view.shows("the server does not answer");
    assert!(!view.screen(160, 24).contains("5.00M"));
    view.tell("a", News::Gone);
    view.tell("b", News::Trouble("it is garbled".into()));
    view.shows("b: it is garbled");
    view.hear("b", 0, vec![vif("/", None, 0)], vec![]);
    assert!(!view.screen(160, 24).contains("garbled"));
}

#[test]
fn folding_hides_what_is_below() {
    let mut view = View::busy();
    view.keys("jh");
    view.shows("├ bulk +");
    assert_eq!(view.keys("jn")[0].0, "/bulk-2");
    view.shows("no flows");
    view.keys("kl");
    view.shows("curl [42]");
}

#[test]
fn the_last_of_ten_thousand_vifs_and_flows_can_be_reached() {
    let mut view = View::empty();
    let vifs = (0..10_000).map(|number| vif(&format!("/v{number:04}"), None, 0)).chain([vif("/", None, 0)]);
    view.hear("a", 0, vifs.collect(), (1..=10_000).map(|port| flow("/v9999", port, 0)).collect());
    view.keys("G\tG");
    view.shows("└ v9999");
    view.shows("198.51.100.7:10000");
}

#[test]
fn names_stay_text() {
    let (mut view, name) = (View::empty(), "\x1b[2J\u{202e}日本語\n:/");
    view.hear("a", 0, vec![vif(name, None, 0)], vec![flow(name, 1, 0)]);
    view.keys("n");
    view.tell("a", News::Answer(Err(name.into())));
    view.shows("\\u{1b}[2J\\u{202e}日");
    view.keys("r");
    let buffer = view.buffer(200, 24);
    assert!(!buffer.content.iter().any(|cell| cell.symbol().contains(['\x1b', '\n', '\u{202e}'])));
}

#[test]
fn no_color_leaves_only_the_terminals_own() {
    let mut view = View::busy();
    let coloured = |view: &mut View| view.buffer(160, 24).content.iter().any(|cell| cell.fg != Color::Reset);
    assert!(coloured(&mut view));
    view.app.colour = false;
    assert!(!coloured(&mut view));
}
