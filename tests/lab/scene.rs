//! What tests are told in: a lab, shell lines that run in it, and peers to direct.
//!
//! A scene has one address family. These variables stand for its addresses, in shell
//! lines, in a peer's steps and in expected answers:
//!
//! | variable | meaning |
//! |---|---|
//! | `$HOST`, `$FAR` | the two ends of the link |
//! | `$SPARE` | an address on the link that nobody has yet |
//! | `$REMOTE`, `$ELSEWHERE` | two more of far's, behind the default route |
//! | `$LOOPBACK`, `$ANY` | loopback and the wildcard |
//! | `$PREFIX`, `$IP` | the link's prefix length; `-4` or `-6` |
//! | `$WEIR` | `weir run --`, or nothing when the story is played natively |

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use netweir_lab::{FAR_V4, FAR_V6, Finished, HOST_V4, HOST_V6, Lab, PATIENCE, Process};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

/// Plays a story over IPv4 and over IPv6, each in a new lab.
pub fn in_both_families(story: impl Fn(&Scene)) {
    for family in [Family::V4, Family::V6] {
        story(&Scene::build(Lab::new(), family, true));
    }
}

/// Plays a story natively, which proves what it expects, then under `weir`.
pub fn as_native(story: impl Fn(&Scene)) {
    for wrapped in [false, true] {
        story(&Scene::build(Lab::new(), Family::V4, wrapped));
    }
}

/// [`as_native`], over IPv4 and over IPv6.
pub fn as_native_in_both_families(story: impl Fn(&Scene)) {
    for wrapped in [false, true] {
        for family in [Family::V4, Family::V6] {
            story(&Scene::build(Lab::new(), family, wrapped));
        }
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE / 2;
    while !condition() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Checks that `weir` printed exactly one line, and that it mentions `word`.
#[track_caller]
pub fn assert_one_message(finished: &Finished, word: &str) {
    let lines = finished.stderr.lines();
    let messages: Vec<_> = lines.filter(|line| line.starts_with("weir: ")).collect();
    assert!(
        matches!(messages[..], [message] if message.contains(word)),
        "expected one message with {word:?}: {finished:#?}"
    );
}

/// Checks that `weir` gave up, with one line, before its command could print.
#[track_caller]
pub fn assert_refused(finished: &Finished, word: &str) {
    assert_eq!(finished.status.code(), Some(125), "{finished:#?}");
    assert_eq!(finished.stdout, "", "{finished:#?}");
    assert_eq!(finished.stderr.lines().count(), 1, "{finished:#?}");
    assert_one_message(finished, word);
}

/// `unwrap`, keeping the line breaks of the error.
#[track_caller]
fn must<T>(result: io::Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

#[derive(Clone)]
struct Variables(Vec<(&'static str, &'static str)>);

impl Variables {
    fn new(family: Family, wrapped: bool) -> Self {
        let both = [
            ("HOST", HOST_V4, HOST_V6),
            ("FAR", FAR_V4, FAR_V6),
            ("SPARE", "192.0.2.9", "2001:db8:1::9"),
            ("REMOTE", "198.51.100.7", "2001:db8:2::7"),
            ("ELSEWHERE", "198.51.100.8", "2001:db8:2::8"),
            ("LOOPBACK", "127.0.0.1", "::1"),
            ("ANY", "0.0.0.0", "::"),
            ("PREFIX", "24", "64"),
            ("IP", "-4", "-6"),
        ];
        let chosen = both.map(|(name, v4, v6)| (name, if family == Family::V4 { v4 } else { v6 }));
        let weir = ("WEIR", if wrapped { "weir run --" } else { "" });
        Self(chosen.into_iter().chain([weir]).collect())
    }

    fn expand(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("${name}"), value))
    }
}

/// A lab with `weir` and the test programs in its `PATH`.
pub struct Scene {
    pub lab: Lab,
    family: Family,
    variables: Variables,
}

impl Scene {
    /// An IPv4 scene.
    pub fn new() -> Self {
        Self::build(Lab::new(), Family::V4, true)
    }

    /// An IPv4 scene whose link is slow to cross.
    pub fn with_round_trip(round_trip: Duration) -> Self {
        Self::build(Lab::with_round_trip(round_trip), Family::V4, true)
    }

    fn build(lab: io::Result<Lab>, family: Family, wrapped: bool) -> Self {
        // Shown if the test fails: the last such line is the scene that did.
        let how = if wrapped { "under weir" } else { "natively" };
        println!("--- {family:?}, {how}");
        let lab = must(lab);
        let weir = env::var_os("WEIR_BIN").unwrap_or(env!("CARGO_BIN_EXE_weir").into());
        let programs = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs");
        let programs = must(fs::read_dir(programs)).map(|entry| must(entry).path());
        let files = programs.filter(|path| path.is_file());
        must(lab.install(files.chain([PathBuf::from(weir)])));
        Self { lab, family, variables: Variables::new(family, wrapped) }
    }

    /// The value for this scene's family.
    pub fn pick<T>(&self, v4: T, v6: T) -> T {
        if self.family == Family::V4 { v4 } else { v6 }
    }

    /// `text` with its variables replaced.
    pub fn expand(&self, text: &str) -> String {
        self.variables.expand(text)
    }

    /// An address and a port, as a URL or `-p` spells them.
    pub fn endpoint(&self, address: &str, port: u16) -> String {
        self.expand(&self.pick(format!("{address}:{port}"), format!("[{address}]:{port}")))
    }

    /// A shell line on the host, as the ordinary user.
    pub fn host(&self, line: &str) -> Line {
        self.line(self.lab.host("bash"), line)
    }

    /// A shell line on the host, as root.
    pub fn root(&self, line: &str) -> Line {
        self.line(self.lab.host_root("bash"), line)
    }

    /// A shell line on the far host, as root.
    pub fn far(&self, line: &str) -> Line {
        self.line(self.lab.far("bash"), line)
    }

    /// A shell line on a further host, as root.
    pub fn on_host(&self, number: u8, line: &str) -> Line {
        self.line(self.lab.on_host(number, "bash"), line)
    }

    /// Writes a file in the home directory, with the variables replaced.
    #[track_caller]
    pub fn write(&self, name: &str, text: &str) {
        must(fs::write(self.lab.path(name), self.expand(text)));
    }

    fn line(&self, mut bash: Command, line: &str) -> Line {
        bash.args(["-ec", line]).envs(self.variables.0.clone());
        Line { command: bash, variables: self.variables.clone() }
    }

    /// The peer under test: in `weir run`, unless the story is being played natively.
    #[track_caller]
    pub fn guest(&self) -> Peer {
        self.host("exec $WEIR peer.py").peer()
    }

    /// A peer in `weir run` with these flags.
    #[track_caller]
    pub fn guest_with(&self, flags: &str) -> Peer {
        self.host(&format!("exec weir run {flags} -- peer.py")).peer()
    }

    /// A peer on the host, outside `weir`.
    #[track_caller]
    pub fn host_peer(&self) -> Peer {
        self.host("exec peer.py").peer()
    }

    /// A peer on the far host.
    #[track_caller]
    pub fn far_peer(&self) -> Peer {
        self.far("exec peer.py").peer()
    }

    /// Connects `client` to a new server on port 7000 of far, and returns the server.
    #[track_caller]
    pub fn server_for(&self, client: &mut Peer) -> Peer {
        let mut server = self.far_peer();
        server.does("listen $REMOTE 7000");
        client.does("connect $REMOTE 7000");
        server.answers("accept", "$HOST");
        server
    }

    /// A guest and the far server to which it has connected.
    #[track_caller]
    pub fn connection(&self) -> (Peer, Peer) {
        let mut guest = self.guest();
        let server = self.server_for(&mut guest);
        (guest, server)
    }

    /// Makes far's firewall apply this nftables rule, and no other, to all that arrives.
    #[track_caller]
    pub fn far_firewall(&self, rule: &str) {
        self.far(&format!(
            "nft 'flush ruleset; add table inet lab
                  add chain inet lab in {{ type filter hook input priority 0; }}
                  add rule inet lab in icmpv6 type {{ 135, 136 }} accept
                  add rule inet lab in {rule}'"
        ))
        .run();
    }

    /// Joins the hosts by a second link, `vpn0`, over which nothing is routed yet.
    #[track_caller]
    pub fn add_vpn(&self) -> Vpn {
        let (host, far) = self.pick(("203.0.113.1", "203.0.113.2"), ("2001:db8:3::1", "2001:db8:3::2"));
        self.root("ip link add vpn0 index 20 type veth peer name vpn0 index 21 netns far").run();
        let raise = |address| format!("ip address add {address}/$PREFIX dev vpn0; ip link set vpn0 up");
        self.far(&raise(far)).run();
        self.root(&raise(host)).run();
        eventually("the second link carries packets", || {
            let ping = self.host(&format!("ping -c1 -W1 {far}"));
            ping.outcome().status.success()
        });
        Vpn { host, far }
    }

    /// Builds a static `./NAME` from the test program `NAME.c`.
    #[track_caller]
    pub fn compile(&self, name: &str) {
        self.host(&format!("cc -static -o {name} /run/lab/bin/{name}.c")).run();
    }
}

/// The addresses at the ends of a second link.
pub struct Vpn {
    pub host: &'static str,
    pub far: &'static str,
}

/// A shell line that has not run yet. It stops at the first command that fails.
#[must_use]
pub struct Line {
    command: Command,
    variables: Variables,
}

impl Line {
    /// Runs it to its end, whatever that is.
    #[track_caller]
    pub fn outcome(mut self) -> Finished {
        must(Process::run(&mut self.command))
    }

    /// Runs it, requires success, and returns its output without the last newline.
    #[track_caller]
    pub fn run(self) -> String {
        must(self.outcome().succeeded()).stdout.trim_end().to_owned()
    }

    /// Runs it, and requires success and this output.
    #[track_caller]
    pub fn prints(self, expected: &str) {
        let expected = self.variables.expand(expected);
        assert_eq!(self.run(), expected);
    }

    /// Starts it, without waiting for anything.
    #[track_caller]
    pub fn start(mut self) -> Peer {
        Peer {
            process: must(Process::spawn(&mut self.command)),
            variables: self.variables,
            step: "start".to_owned(),
            patience: PATIENCE,
        }
    }

    /// Starts it, and waits until it prints "ready".
    #[track_caller]
    pub fn peer(self) -> Peer {
        let mut peer = self.start();
        peer.ends_with("ready");
        peer
    }
}

/// A program that answers each line with a line. The steps are those of `peer.py`.
pub struct Peer {
    process: Process,
    variables: Variables,
    step: String,
    /// How long a step may take.
    pub patience: Duration,
}

impl Peer {
    /// Starts a step that needs the other end to act before it can end.
    #[track_caller]
    pub fn begins(&mut self, step: &str) {
        self.step = self.variables.expand(step);
        must(self.process.write_line(&self.step));
    }

    /// Waits for the answer to the step that was begun.
    #[track_caller]
    pub fn answer(&mut self) -> String {
        match self.process.read_line(self.patience) {
            Ok(answer) => answer,
            Err(error) => panic!("during `{}`: {error}", self.step),
        }
    }

    /// Requires this answer to the step that was begun.
    #[track_caller]
    pub fn ends_with(&mut self, expected: &str) {
        let (answer, expected) = (self.answer(), self.variables.expand(expected));
        let stderr = self.process.stderr();
        assert_eq!(answer, expected, "after `{}`\n{stderr}", self.step);
    }

    /// Takes a step and returns its answer.
    #[track_caller]
    pub fn ask(&mut self, step: &str) -> String {
        self.begins(step);
        self.answer()
    }

    /// Takes a step whose answer is a number.
    #[track_caller]
    pub fn number(&mut self, step: &str) -> u32 {
        self.ask(step).parse().expect("the answer is a number")
    }

    /// Takes a step and requires this answer.
    #[track_caller]
    pub fn answers(&mut self, step: &str, expected: &str) {
        self.begins(step);
        self.ends_with(expected);
    }

    /// Takes a step and requires that it succeeds.
    #[track_caller]
    pub fn does(&mut self, step: &str) {
        self.answers(step, "ok");
    }

    /// Repeats a step until it has this answer.
    #[track_caller]
    pub fn soon_answers(&mut self, step: &str, expected: &str) {
        let expected = self.variables.expand(expected);
        eventually(&format!("`{step}` answers {expected}"), || self.ask(step) == expected);
    }

    /// Requires that a word passes each way over the two peers' connection.
    #[track_caller]
    pub fn talks_with(&mut self, other: &mut Self) {
        self.does("send ping");
        other.answers("recv", "ping");
        other.does("send pong");
        self.answers("recv", "pong");
    }

    /// Sends a stream of so many bytes, and requires that `reader` gets just that.
    #[track_caller]
    pub fn pours_into(&mut self, reader: &mut Self, bytes: u32) {
        reader.begins("drain");
        self.does(&format!("pour {bytes}"));
        self.does("shutdown");
        reader.ends_with(&format!("{bytes} bytes, EOF"));
    }

    /// Closes its input and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        must(self.process.finish(self.patience))
    }

    /// As [`Peer::finish`], and requires success.
    #[track_caller]
    pub fn exits(self) -> Finished {
        must(self.finish().succeeded())
    }
}
