//! `weir capture` and `weir run --capture`, as tcpdump and tshark read them.

use std::collections::BTreeSet;

use crate::scene::{Line, Peer, Scene, assert_one_message, assert_refused, eventually, in_both_families};

/// `weir capture` or `weir divert`, in force. Its messages are its answers.
pub struct Tap {
    pub process: Peer,
    pub pid: String,
}

impl Scene {
    /// Runs `weir` with these words, and waits for its first message.
    #[track_caller]
    pub fn tap(&self, words: &str) -> Tap {
        let mut process = self.host(&format!("echo $$; exec 2>&1; exec weir {words}")).start();
        let (pid, first) = (process.answer(), process.answer());
        assert!(first.starts_with("weir: capturing ") || first.starts_with("weir: diverting "), "{first}");
        Tap { process, pid }
    }

    /// Connects a new datagram socket of `client` to a new peer on this port of far.
    #[track_caller]
    pub fn datagram_peer(&self, port: u16, client: &mut Peer) -> Peer {
        let mut server = self.far_peer();
        server.does(&format!("udp $REMOTE {port}"));
        client.does("udp $ANY 0");
        client.does(&format!("aim $REMOTE {port}"));
        server
    }

    /// A line for each packet, from a tcpdump that has no complaint.
    #[track_caller]
    pub fn tcpdump(&self, file: &str, flags: &str) -> Vec<String> {
        let finished = self.host(&format!("tcpdump -ntr {file} {flags}")).outcome();
        assert!(finished.status.success() && finished.stderr.lines().count() == 1, "{}", finished.stderr);
        finished.stdout.lines().map(String::from).collect()
    }

    /// The different values that these fields have together, from a tshark that has no complaint.
    #[track_caller]
    fn tshark(&self, file: &str, flags: &str, fields: &str) -> BTreeSet<String> {
        let fields = fields.replace(' ', " -e ");
        let finished = self.host(&format!("tshark -nr {file} {flags} -T fields -E separator=/s -e {fields}")).outcome();
        assert!(finished.status.success() && finished.stderr.is_empty(), "{}", finished.stderr);
        finished.stdout.lines().map(|line| line.trim().to_owned()).collect()
    }
}

impl Tap {
    /// Requires that it ends well on this signal, and returns its last messages.
    #[track_caller]
    pub fn ends_on(self, scene: &Scene, signal: &str) -> String {
        scene.host(&format!("kill -{signal} {}", self.pid)).run();
        self.process.exits().stdout
    }
}

fn set<const N: usize>(lines: [&str; N]) -> BTreeSet<String> {
    lines.map(String::from).into()
}

/// Requires that a file has as many packets as a message says, and ends in the drops that it says.
#[track_caller]
fn assert_counted(scene: &Scene, file: &str, said: &str) {
    let after = |word: &str| -> usize {
        let rest = said.split(word).nth(1).unwrap_or_else(|| panic!("no {word:?} in {said:?}"));
        rest.split(' ').next().unwrap().parse().unwrap()
    };
    assert_eq!(scene.tcpdump(file, "").len(), after("captured "));
    let bytes = std::fs::read(scene.lab.path(file)).unwrap();
    let statistics = bytes.last_chunk::<40>().unwrap();
    assert_eq!(
        [&statistics[..4], &statistics[24..32]],
        [&5u32.to_ne_bytes()[..], &(after("dropped ") as u64).to_ne_bytes()]
    );
}

#[test]
fn a_run_is_captured_with_direction_vif_process_and_right_checksums() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("--name g --capture out.pcapng");
        let process = format!("pid={} command={}", guest.ask("pid"), guest.ask("sh cat /proc/$PPID/comm"));
        let mut server = scene.server_on(7000, &mut guest);
        guest.pours_into(&mut server, 300_001);
        let mut server = scene.datagram_peer(7001, &mut guest);
        guest.does("send ping");
        server.answers("recvfrom", "ping from $HOST");
        server.does("reply pong");
        guest.answers("recv", "pong");
        assert_eq!(guest.exits().stderr, "");

        let checks = "-o tcp.check_checksum:true -o udp.check_checksum:true -o ip.check_checksum:true";
        let fields = "frame.interface_name frame.packet_flags_direction frame.comment";
        let wrong = "_ws.malformed || tcp.checksum.status != 1 || udp.checksum.status != 1 || ip.checksum.status != 1";
        let seen = scene.tshark("out.pcapng", &format!("{checks} -Y '(tcp.len > 0 || udp) && !({wrong})'"), fields);
        assert_eq!(seen, set([&format!("g:/ 0x00000001 {process}"), &format!("g:/ 0x00000002 {process}")]));
        assert_eq!(scene.tshark("out.pcapng", &format!("{checks} -Y '{wrong}'"), "frame.number"), set([]));

        let sent = scene.tcpdump("out.pcapng", "tcp dst port 7000");
        let sizes = sent.iter().map(|line| line.split("length ").nth(1).unwrap().parse::<u32>().unwrap());
        assert!(sizes.sum::<u32>() >= 300_005);
        for kind in ["'udp dst port 7001'", "'udp src port 7001'"] {
            assert_eq!(scene.tcpdump("out.pcapng", kind).len(), 1, "{kind}");
        }
        let openings = scene.tcpdump("out.pcapng", "").into_iter().filter(|line| line.contains("Flags [S"));
        assert_eq!(openings.count(), 2);
        scene.host("stat -c %a out.pcapng").prints("600");
    });
}

#[test]
fn refused_packets_are_marked() {
    let scene = Scene::new();
    let mut guest =
        scene.guest_with("--capture out.pcapng --allow $REMOTE --deny $REMOTE:7001 --filter 'not port 7002'");
    scene.server_on(7000, &mut guest);
    for place in ["$REMOTE 7001", "$REMOTE 7002", "$ELSEWHERE 7003"] {
        guest.answers(&format!("connect {place}"), "ECONNREFUSED");
    }
    guest.exits();
    let seen = scene.tshark("out.pcapng", "-Y 'frame.comment matches \"^refused\"'", "tcp.dstport frame.comment");
    let reasons: BTreeSet<_> = seen.iter().map(|line| line.split(" pid=").next().unwrap().to_owned()).collect();
    assert_eq!(reasons, set(["7001 refused=denied", "7002 refused=filter", "7003 refused=not-allowed"]));
}

#[test]
fn embedded_secrets_let_tshark_decrypt() {
    let scene = Scene::new();
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /tmp/key";
    scene.far(&format!("openssl req -x509 {key} -subj /CN=far -out /tmp/cert")).run();
    let mut server = scene.far("exec openssl s_server -www -no_dhe -accept 443 -key /tmp/key -cert /tmp/cert").start();
    server.ends_with("ACCEPT");
    let fetch = "curl -sko /dev/null https://$REMOTE";
    let command = format!("sh -c '{fetch}/first; sleep 0.4; {fetch}/last'");
    scene.host("echo old >out.pcapng; chmod 644 out.pcapng").run();
    scene.host(&format!("weir run --capture out.pcapng --capture-keys -- {command}")).runs_silently();
    assert_eq!(scene.tshark("out.pcapng", "-Y http.request", "http.request.uri"), set(["/first", "/last"]));
    scene.host("stat -c %a out.pcapng; find $XDG_RUNTIME_DIR -name '*.keys'").prints("600");
    scene.host("weir run --capture plain.pcapng -- sh -c 'echo ${SSLKEYLOGFILE-unset}'").prints("unset");
}

#[test]
fn a_capture_has_only_its_subtree_its_guest_or_its_expression() {
    let scene = Scene::new();
    scene.host("weir vif add /a; weir vif add /a/b; weir vif add /other").run();
    let mut guests = ["/a --name one", "/a/b", "/other", "/a"].map(|vif| scene.guest_with(&format!("--vif {vif}")));
    // This one is open before the captures begin.
    let mut early = scene.server_on(7000, &mut guests[0]);
    let taps = ["/a -w a", "one -w one", "/ -w some dst port 7002 or dst port 7001"];
    let taps = taps.map(|words| scene.tap(&format!("capture {words}")));
    assert_eq!(scene.vif("/")["captures"], 1);
    guests[0].talks_with(&mut early);
    let _servers = [1, 2, 3].map(|number| scene.server_on(7000 + number, &mut guests[usize::from(number)]));
    for tap in taps {
        assert!(tap.ends_on(&scene, "TERM").starts_with("weir: captured "));
    }
    let seen = |file| scene.tshark(file, "-Y 'tcp.dstport in {7000..7003}'", "tcp.dstport frame.interface_name");
    assert_eq!(seen("a"), set(["7000 /a", "7001 /a/b", "7003 /a"]));
    assert_eq!(seen("some"), set(["7001 /a/b", "7002 /other"]));
    for (file, others) in [("a", "port 7002"), ("one", "not port 7000"), ("some", "not dst portrange 7001-7002")] {
        assert_eq!(scene.tcpdump(file, others), [""; 0], "{file}");
    }
    assert!(scene.tcpdump("one", "").len() >= 2);
    eventually("the server has forgotten the capture", || scene.vif("/")["captures"] == 0);
    guests[0].talks_with(&mut early);
}

#[test]
fn a_capture_ends_with_its_guest_its_vif_its_count_or_its_reader() {
    let scene = Scene::new();
    let mut guest = scene.guest_with("--name g");
    let (whole, counted) = (scene.tap("capture g -w whole"), scene.tap("capture g:/ -c 2 -w counted"));
    let mut piped = scene.host("set -o pipefail; exec 2>&1; weir capture g -w - | tcpdump -c1 -r - &>first").start();
    piped.ends_with("weir: capturing g:/");
    let server = scene.server_on(7000, &mut guest);
    assert!(!piped.exits().stdout.contains("dropped"));
    scene.host("grep -c 'Flags .S.,' first").prints("1");
    assert_eq!(counted.process.exits().stdout, "weir: captured 2 packets\n");
    server.exits();
    guest.exits();
    whole.process.exits();
    assert!(scene.tcpdump("whole", "").len() >= 5);

    scene.host("weir vif add /a").run();
    let idle = scene.tap("capture /a -w idle");
    scene.host("weir vif rm /a").run();
    assert_eq!(idle.process.exits().stdout, "weir: captured 0 packets\n");
    assert_eq!(scene.tcpdump("idle", ""), [""; 0]);
}

#[test]
fn a_full_disk_costs_counted_drops_and_leaves_a_readable_file() {
    let scene = Scene::new();
    scene.root("mkdir /tmp/small; mount -t tmpfs -o size=256k,mode=777 small /tmp/small").run();
    let mut guest = scene.guest_with("--capture /tmp/small/out");
    let mut server = scene.server_on(7000, &mut guest);
    guest.pours_into(&mut server, 3_000_000);
    let said = guest.exits().stderr;
    assert_eq!(said.matches("No space left").count(), 1, "{said}");
    assert_counted(&scene, "/tmp/small/out", &said);
}

#[test]
fn a_slow_reader_costs_counted_drops_and_a_stuck_one_is_given_up() {
    let scene = Scene::new();
    let mut slow = scene.host("mkfifo slow; echo ready; exec 3<slow; read; cat <&3 >out").peer();
    let mut guest = scene.guest_with("--name g");
    let tap = scene.tap("capture g -w slow");
    let mut server = scene.server_on(7000, &mut guest);
    guest.pours_into(&mut server, 80_000_000);
    slow.begins("go on");
    let said = tap.ends_on(&scene, "INT");
    slow.exits();
    assert_counted(&scene, "out", &said);

    let _stuck = scene.host("mkfifo stuck; echo ready; exec 3<stuck; read").peer();
    let mut guest = scene.guest_with("--capture stuck");
    let mut server = scene.server_on(7001, &mut guest);
    guest.pours_into(&mut server, 1_000_000);
    assert_one_message(&guest.exits(), "dropped");
}

#[test]
fn the_file_is_readable_whoever_is_killed() {
    let scene = Scene::new();
    let mut far = scene.far_peer();
    far.does("echo_service $REMOTE 7000");
    for (victim, file) in [("$(ps -o ppid= PID)", "weir"), ("$(pgrep -nx capture-writer)", "writer")] {
        let mut guest = scene.guest_with(&format!("--rate 100mbit --capture {file} --capture-keys"));
        let victim = victim.replace("PID", &guest.ask("pid"));
        guest.does("connect $REMOTE 7000");
        guest.begins("pour_and_drain 5000000");
        eventually("packets are written", || scene.lab.path(file).metadata().unwrap().len() > 500_000);
        scene.host(&format!("kill -KILL {victim}")).run();
        let finished = guest.finish();
        if file == "writer" {
            assert_eq!(finished.stdout, "5000000 bytes, EOF\n");
            assert_one_message(&finished, "ends early");
        }
        assert!(scene.tcpdump(file, "").len() > 8);
        scene.host("find $XDG_RUNTIME_DIR -name '*.keys'").prints("");
    }
}

#[test]
fn a_capture_outlives_the_worker_and_the_controller() {
    let scene = Scene::new();
    let (mut guest, mut havoc) = (scene.guest_with("--capture out"), scene.havoc());
    let mut old = scene.server_on(7000, &mut guest);
    for role in ["worker", "controller"] {
        havoc.kills(role);
        guest.does(&format!("send after-{role}"));
        old.answers("recv", &format!("after-{role}"));
    }
    scene.server_on(7001, &mut guest);
    guest.exits();
    let text = scene.tcpdump("out", "-A").concat();
    for words in ["after-worker", "after-controller", ".7001: Flags [S]"] {
        assert!(text.contains(words), "no {words} in {text}");
    }
}

#[test]
fn mistakes_are_named_and_cost_no_file() {
    let scene = Scene::new();
    scene.host("weir vif add /a; echo precious >old").run();
    let _twins = [(); 2].map(|()| scene.guest_with("--vif /a --name twin"));
    let _busy = scene.tap("capture /a -w busy");
    for (words, cause) in [
        ("/absent -w old", "/absent"),
        ("/absent -w new", "/absent"),
        ("absent -w old", "no running guest"),
        ("twin -w old", "ambiguous"),
        ("/a -w old tcp port", "syntax error"),
        ("/a -w absent/new", "absent/new"),
        ("/a -w busy", "another capture"),
    ] {
        scene.host(&format!("weir capture {words}")).fails_with(cause);
    }
    for (flags, cause) in [
        ("--capture -", "standard output"),
        ("--capture absent/new", "absent/new"),
        ("--capture-keys", "--capture"),
        ("--capture old --vif /absent", "/absent"),
        ("--capture new --capture-keys --vif /absent", "/absent"),
    ] {
        assert_refused(&scene.host(&format!("weir run {flags} -- echo ran")).outcome(), cause);
    }
    scene.host("cat old; test ! -e new; find $XDG_RUNTIME_DIR -name '*.keys'").prints("precious");
}

#[test]
fn a_guest_captures_only_itself_and_diverts_no_vif_that_it_was_given() {
    let scene = Scene::new();
    scene.host("weir vif add /a; weir vif add /other").run();
    let (mut guest, mut neighbour) = (scene.guest_with("--vif /a"), scene.guest_with("--vif /a --name neighbour"));
    for line in ["capture / -w out", "capture /other -w out", "divert . -- cat", "divert /other --lift"] {
        guest.cannot(&format!("timeout 20 weir {line}"), "permission denied");
    }
    guest.cannot("env -u WEIR_VIF timeout 20 weir capture neighbour -w out", "");
    guest.does("sh test ! -e out; weir capture . -c 1 -w out &>said &");
    eventually("it captures", || scene.host("grep capturing said").outcome().status.success());
    let _servers = [scene.server_on(7000, &mut neighbour), scene.server_on(7001, &mut guest)];
    eventually("it has its packet", || scene.host("grep captured said").outcome().status.success());
    assert_eq!(scene.tcpdump("out", "port 7001").len(), 1);
}

#[test]
fn another_user_can_neither_capture_nor_divert() {
    let scene = Scene::new();
    if !scene.lab.require_real_root("to be several users") {
        return;
    }
    let public = "export WEIR_SOCKET=/tmp/public.sock";
    let _serve = scene.root(&format!("{public}; exec weir serve 2>&1")).serving();
    scene.root(&format!("{public}; weir vif add /mine --owner user; weir vif add /theirs --owner 1001")).run();
    let user = |line: &str| -> Line { scene.host(&format!("{public}; {line}")) };
    for words in ["capture /theirs -w out", "capture / -w out", "divert /theirs -- cat", "divert /theirs --lift"] {
        user(&format!("timeout 20 weir {words}")).fails_with("permission denied");
    }
    user("weir run --vif /mine --capture out -- peer.py <<<'connect '$REMOTE' 9'").prints("ready\nECONNREFUSED");
    assert!(!scene.tcpdump("out", "port 9").is_empty());
}

#[test]
fn tshark_lists_and_captures_a_vif_through_the_extcap_entry() {
    let scene = Scene::new();
    let entry = include_str!("../../packaging/extcap/weir");
    scene.host(&format!("mkdir extcap; cat >extcap/weir <<'END'\n{entry}END\nchmod +x extcap/weir")).run();
    let mut guest = scene.guest_with("--name g");
    let tshark = "WIRESHARK_EXTCAP_DIR=$HOME/extcap tshark";
    let live = scene.host(&format!("{tshark} -ni weir:g:/ -f 'dst port 7001' -c 2 -T fields -e tcp.dstport")).start();
    eventually("tshark captures", || scene.vif("g:/")["captures"] == 1);
    let _servers = [7000, 7001].map(|port| scene.server_on(port, &mut guest));
    assert_eq!(live.exits().stdout, "7001\n7001\n");
    scene.host("extcap/weir --extcap-interfaces | tail -1").prints("interface {value=weir:g:/}{display=Netweir g:/}");
    let check = "extcap/weir --extcap-interface weir:g:/ --extcap-capture-filter";
    scene.host(&format!("{check} tcp; {check} 'tcp port' | grep -c 'syntax error'")).prints("1");
}
