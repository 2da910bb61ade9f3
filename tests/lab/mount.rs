//! `weir mount`.

use serde_json::json;

use crate::placing::{CRAWL, TOO_MUCH};
use crate::scene::{Line, Scene, eventually, in_both_families};

const WHY: &str = "for the setuid fusermount3";

/// The ordinary user's shared server, at `net`, with the VIF `/a`.
fn mount(scene: &Scene) -> Option<()> {
    scene.lab.require_real_root(WHY).then_some(())?;
    scene.host("mkdir net; weir mount net; mkdir net/a").runs_silently();
    Some(())
}

fn mounted() -> Option<Scene> {
    let scene = Scene::new();
    mount(&scene).map(|()| scene)
}

impl Line {
    /// Requires that it fails with this errno, as the C library words it.
    #[track_caller]
    fn gets(self, error: &str) {
        let finished = self.outcome();
        assert!(!finished.status.success() && finished.stderr.contains(error), "expected {error:?}: {finished:#?}");
    }
}

#[test]
fn a_directory_is_a_vif_whoever_made_it() {
    let Some(scene) = mounted() else { return };
    scene.host("mkdir -p net/a/b/c; weir vif add /a/rate; weir vif add /proc").runs_silently();
    assert_eq!(scene.paths(), ["/", "/a", "/a/b", "/a/b/c", "/a/rate", "/proc"]);
    scene.host("find net -type d | sort | xargs").prints("net net/a net/a/b net/a/b/c net/a/rate~ net/proc net/proc~");
    let _guest = scene.guest_with("--vif /a/b/c");
    scene.host("rmdir net/a").gets("not empty");
    scene.host("rmdir net/a/b/c").gets("busy");
    scene.host("mkdir net/a").gets("exists");
    scene.host("mkdir 'net/a b'").gets("Invalid");
    scene.host("echo 1 >net/a/rat").gets("No such file");
    scene.host("rm net/a/rate").gets("not permitted");
    scene.host("rmdir net/a/rate~; weir vif rm /proc; test ! -e net/proc~").runs_silently();
    scene.host("mkdir net/b; cat net/b/rate; weir vif rm /b; ! cat net/b/rate; weir vif add /b --rate 1mbit; cat net/b/rate").prints("none\n1mbit");
}

#[test]
fn each_policy_is_a_file_that_reads_as_it_was_written() {
    let Some(scene) = mounted() else { return };
    scene.host("echo 9mbit >net/rate; printf '1\\n2\\n' >ride").run();
    let values = "rate=2mbit up=1mbit down=3mbit min=500kbit weight=3 priority=-1,2 background=20ms block=drop delay=5ms \
        jitter=1ms loss=1% reorder=2% seed=7 queue=10p trace=ride path=frames match=udp allow=a.org deny=b.org owner=user";
    for (name, value) in values.split_whitespace().filter_map(|pair| pair.split_once('=')) {
        scene.host(&format!("echo {value} >net/a/{name}; cat net/a/{name}")).prints(value);
    }
    let vif = scene.vif("/a");
    assert_eq!(json!([vif["up"]["rate"], vif["down"]["priority"], vif["allow"]]), json!([1_000_000, 2, 1]));
    scene.host("cat net/a/type").prints("rate min weight priority background block impaired queue firewall");
    scene.host("mkdir net/b; cat net/b/type; echo 3g >net/b/profile; cat net/b/jitter").prints("plain\n10ms");
    scene.host(r"printf '\xef\xbb\xbf5 Mbit/s\r\n' >net/b/rate; cat net/b/rate").prints("5mbit");
}

#[test]
fn a_bad_write_has_an_errno_and_changes_nothing() {
    let Some(scene) = mounted() else { return };
    scene.host("echo 2mbit >net/a/rate; echo a.org | tee net/a/allow >net/a/deny; echo tcp >net/a/filter").run();
    let before = scene.vif("/a");
    for (line, error) in [
        ("echo 5M >rate", "Invalid"),
        ("echo >rate", "Invalid"),
        ("echo 3mbit >min", "Invalid"),
        (r"printf 'b.org\nc.org:x\nd.org\n' >allow", "Invalid"),
        ("echo 'tcp prot 80' >filter", "Invalid"),
        ("echo 1 >procs", "No such process"),
        ("echo 1 >counters", "denied"),
        ("cp /bin/true viflet", "format"),
        (r"printf '\0asm, or so' >../../bad; cp ../../bad viflet", "format"),
        (r"(printf '\0asm'; head -c 5000000 /dev/zero) >viflet", "too large"),
        ("echo limit >conf", "Invalid"),
        ("{ /bin/echo b.org; /bin/echo c.org:x; } >allow", "Invalid"),
        ("mkfifo ../../fifo; echo ../../fifo >trace", "Invalid"),
        ("echo port >trace", "Invalid"),
        ("cat nothing >deny", "No such file"),
        ("exec 3>rate; weir run -- bash -c 'echo none >&3'", "denied"),
        ("python3 -c \"import os; os.write(os.open('allow', 1), b'b.org'); os.abort()\" || cat killed", "No such file"),
        ("echo hello >port", "Invalid"),
    ] {
        scene.host(&format!("cd net/a; {line}")).gets(error);
    }
    assert_eq!(scene.vif("/a"), before);
    scene.host("cat net/a/allow; grep -o 'rate: bits or bytes' net/a/log").prints("a.org\nrate: bits or bytes");
}

#[test]
fn traces_are_found_through_the_mount_by_many_writers_at_once() {
    let Some(scene) = mounted() else { return };
    let each = "mkdir $n; for _ in {1..20}; do echo ../../ride >$n/trace; done";
    scene
        .host(&format!(
            "echo 1 >ride; cd net/a; for n in {{1..8}}; do ({each}) & done; wait; cat ?/trace | uniq -c | xargs"
        ))
        .prints("8 ride");
}

#[test]
fn a_list_is_replaced_whole_or_added_to() {
    let Some(scene) = mounted() else { return };
    scene
        .host(r"cd net/a; cat allow deny; echo b.org >>allow; echo a.org >>allow; cat allow")
        .prints("all\nnone\na.org\nb.org");
    scene.host("seq -f 'host-%g.example.org' 20000 >list; cp list net/a/deny; wc -l <net/a/deny").prints("20000");
    scene
        .host("echo none >net/a/deny; for n in {1..20}; do echo $n.org >>net/a/deny & done; wait; wc -l <net/a/deny")
        .prints("20");
    scene.host("echo all >net/a/allow; cat net/a/allow; cp /dev/null net/a/allow").prints("all");
    eventually("an empty list allows nothing", || scene.vif("/a")["allow"] == 0);
}

#[test]
fn a_write_holds_for_open_connections_and_counters_follow() {
    let Some(scene) = mounted() else { return };
    scene.host(&format!("echo {CRAWL} >net/a/rate")).run();
    let mut guest = scene.guest_with("--vif /a --name g");
    let mut server = scene.server_for(&mut guest);
    scene.host("cut -d' ' -f1,3,4,7,8 net/a/flows").prints("tcp $REMOTE:7000 open /a g");
    scene.host("echo none >net/a/rate").run();
    guest.pours_into(&mut server, TOO_MUCH);
    let bytes: u32 = scene.host("sed -n 's/^up_bytes //p' net/a/counters").run().parse().unwrap();
    assert!((TOO_MUCH..TOO_MUCH + TOO_MUCH / 10).contains(&bytes), "{bytes}");

    // It counts packets in its first scratch word.
    scene.host(r"printf '4\n96 0 0 0\n4 0 0 1\n2 0 0 0\n6 0 0 1\n' >net/a/filter").run();
    let mut server = scene.datagram_peer(7001, &mut guest);
    let up = || scene.host("awk '/up.counters/ { print $3 }' net/a/filter").run().parse::<u32>().unwrap();
    let before = up();
    guest.does("send one");
    server.answers("recvfrom", "one from $HOST");
    assert!(up() > before);
    scene.host("mkdir net/b; cp net/a/filter net/b; cmp <(head -1 net/a/filter) <(head -1 net/b/filter)").run();
}

#[test]
fn procs_attaches_and_a_link_attaches_until_it_is_removed() {
    let Some(scene) = mounted() else { return };
    scene.host("mkdir net/b net/c; ln -s net short").run();
    let mut guest = scene.guest_with("--vif /a");
    let (_first, first) = (scene.server_on(7000, &mut guest), guest.number("fd"));
    let (_second, pid) = (scene.server_on(7001, &mut guest), guest.number("pid"));
    let places = || json!([7000, 7001].map(|port| scene.flow_to(port)["vif"].take()));
    scene.host(&format!("echo {pid} >net/b/procs; cat net/a/procs net/b/procs")).prints(&pid.to_string());
    assert_eq!(places(), json!(["/b", "/b"]));

    scene.host(&format!("ln -s ../c net/proc/{pid}:{first}; ls net/proc")).prints(&format!("{pid}:{first}"));
    assert_eq!(places(), json!(["/c", "/b"]));
    scene.host(&format!("rm net/proc/{pid}:{first}; ls net/proc")).prints("");
    assert_eq!(places(), json!(["/b", "/b"]));

    scene
        .host(&format!("ln -s ~/short/a net/proc/{pid}; readlink net/proc/{pid}; cat net/proc/{pid}/type"))
        .prints("../a\nplain");
    assert_eq!(places(), json!(["/a", "/a"]));
    scene.host(&format!("rm net/proc/{pid}")).run();
    assert_eq!(places(), json!(["/b", "/b"]));

    scene.host(&format!("ln -s /tmp net/proc/{pid}")).gets("Invalid");
    scene.host(&format!("ln -s ../d net/proc/{pid}")).gets("No such file");
    scene.host("ln -s ../a net/proc/1").gets("No such process");
    scene.host(&format!("ln -s ../c net/proc/{pid}")).run();
    guest.exits();
    eventually("the link goes with its process", || scene.host("ls net/proc").run().is_empty());
}

#[test]
fn tcpdump_reads_the_port_and_can_be_interrupted() {
    let Some(scene) = mounted() else { return };
    let mut guest = scene.guest_with("--vif /a");
    let mut tcpdump = scene.host("exec tcpdump -lnr net/a/port -c1 udp 2>&1").start();
    assert!(tcpdump.answer().starts_with("reading from"));
    let _server = scene.datagram_peer(7000, &mut guest);
    guest.does("send seen");
    assert!(tcpdump.answer().contains("198.51.100.7.7000"));
    tcpdump.exits();
    scene.host("timeout 0.3 cat net/a/port | wc -c").prints("24");
    eventually("the captures have ended", || scene.vif("/a")["captures"] == 0);

    scene.host("mkdir net/b").run();
    let reader = scene.host("exec 3<net/b/port; echo ready; wc -c <&3").peer();
    scene.host("rmdir net/b").run();
    assert_eq!(reader.exits().stdout, "24\n");
}

#[test]
fn a_datagram_that_is_written_to_the_port_goes_either_way_and_passes_the_rules() {
    in_both_families(|scene| {
        let Some(()) = mount(scene) else { return };
        let (mut guest, mut server) = (scene.guest_with("--vif /a"), scene.far_peer());
        guest.does("udp $ANY 5000");
        server.does("udp $REMOTE 7000");
        scene.host("forge.py udp $HOST 5000 $REMOTE 7000 up >net/a/port").runs_silently();
        server.answers("recvfrom", "up from $HOST");
        scene.host("forge.py udp $ELSEWHERE 53 $HOST 5000 down >net/port").runs_silently();
        guest.answers("recvfrom", "down from $ELSEWHERE");
        scene.host("forge.py udp $SPARE 5000 $REMOTE 7000 forged >net/a/port").gets("assign requested address");
        scene
            .host("mkdir net/b; forge.py udp $HOST 5000 $REMOTE 7000 stray >net/b/port")
            .gets("assign requested address");
        scene.host("echo '*:7000' >net/deny; forge.py udp $HOST 5000 $REMOTE 7000 denied >net/a/port").run();
        server.answers("hears_within 0.2", "nothing");
    });
}

#[test]
fn a_capture_can_be_replayed_and_a_segment_put_in_a_connection() {
    let Some(scene) = mounted() else { return };
    let mut guest = scene.guest_with("--vif /a");
    let record = |filter: &str| {
        scene.host(&format!("exec 3<net/a/port; echo ready; tcpdump -r - -c1 -w one.pcap '{filter}' <&3")).peer()
    };
    let mut server = scene.datagram_peer(7000, &mut guest);
    let recorder = record("udp");
    guest.does("send again");
    server.answers("recvfrom", "again from $HOST");
    recorder.exits();
    scene.host("cp one.pcap net/a/port").runs_silently();
    server.answers("recvfrom", "again from $HOST");

    for (port, up) in [(7001, true), (7002, false)] {
        let mut server = scene.server_on(port, &mut guest);
        let (sender, receiver) = if up { (&mut guest, &mut server) } else { (&mut server, &mut guest) };
        let recorder = record(&format!("port {port} and tcp[tcpflags] & tcp-push != 0"));
        sender.does("send real");
        receiver.answers("recv", "real");
        recorder.exits();
        eventually("the capture has ended", || scene.vif("/a")["captures"] == 0);
        scene.host("forge.py tcp one.pcap made >net/a/port").runs_silently();
        receiver.answers("recv", "made");
    }
}

#[test]
fn a_module_is_copied_in_and_has_its_settings_in_conf() {
    let Some(scene) = mounted() else { return };
    scene.modules("queue");
    scene
        .host("echo limit=7 >net/a/conf; cp queue.wasm net/a/viflet; cmp queue.wasm net/a/viflet; cat net/a/type")
        .prints("viflet");
    let settings = || scene.listed("viflet ls", "viflets")[0]["settings"].take();
    assert_eq!(settings(), json!([["limit", "7"]]));
    scene.host("echo max-packets=99 >>net/a/conf; cat net/a/conf").prints("limit=7\nmax-packets=99");
    scene.host("echo limit=many >bad; cp bad net/a/conf").gets("Invalid");
    assert_eq!(settings(), json!([["limit", "7"], ["max-packets", "99"]]));
    scene.server_on(7000, &mut scene.guest_with("--vif /a"));
    scene.host("echo none >net/a/viflet; cat net/a/viflet net/a/type").prints("plain");
}

#[test]
fn a_guest_cannot_lift_its_limit_through_the_mount() {
    let Some(scene) = mounted() else { return };
    scene.host("echo 1mbit >net/a/rate; mkdir net/b; cat net/b/procs").run();
    for line in [
        "echo none >net/a/rate",
        "echo $$ >net/b/procs",
        "ln -s ../b net/proc/$$",
        "rmdir net/b",
        "mkdir net/c",
        "cat net/port",
        "ls net",
    ] {
        scene.host(&format!("weir run --vif /a -- sh -c '{line}'")).gets("denied");
    }
    assert_eq!((scene.paths().len(), scene.vif("/a")["up"]["rate"].take()), (3, json!(1_000_000)));
}

#[test]
fn owners_and_modes_show_who_may_do_what() {
    let scene = Scene::new();
    if !scene.lab.require_real_root(WHY) {
        return;
    }
    let public = "export WEIR_SOCKET=/tmp/public.sock";
    let _serve = scene.root(&format!("{public}; exec weir serve 2>&1")).serving();
    scene
        .root(&format!("{public}; mkdir all; weir mount all; mkdir all/mine all/roots; chown user all/mine"))
        .runs_silently();
    let stat = "stat -c '%U %a' {mine,roots}{,/rate,/port,/counters} | xargs";
    scene
        .root(&format!("cd all; {stat}"))
        .prints("user 775 user 664 user 660 user 444 root 755 root 644 root 600 root 444");
    scene
        .host(&format!("{public}; mkdir net; weir mount net; cd net; {stat}"))
        .prints("user 755 user 644 user 600 user 444 root 755 root 644 root 600 root 444");
    scene
        .host("cd net; echo 1mbit >mine/rate; mkdir mine/a; test -w mine/rate -a ! -w roots/rate -a -r roots/rate")
        .run();
    for line in ["echo 1mbit >roots/rate", "mkdir roots/a", "rmdir roots", "cat roots/port", "chown root mine"] {
        scene.host(&format!("cd net; {line}")).gets("denied");
    }
}

#[test]
fn a_mount_outlives_its_server_and_is_mended_after_its_own_death() {
    let Some(scene) = mounted() else { return };
    scene.host("weir mount net").fails_with("mounted already");
    scene.host("weir mount .").fails_with("it has files");
    scene.host("weir mount nowhere").fails_with("mkdir");
    scene.host("weir mount -u .").fails_with("mounted nothing");
    scene.host("weir stop; cat net/rate").gets("refused");
    scene.host("weir vif add /b --rate 1mbit; cat net/b/rate; weir mount -u net; ls net").prints("1mbit");

    for signal in ["KILL", "TERM"] {
        let mut mount = scene.host("echo $$; exec weir mount -f --vif /b net 2>&1").start();
        let pid = mount.answer();
        mount.ends_with("weir: mounted /b at /tmp/home/net");
        scene.host(&format!("cat net/rate; kill -{signal} {pid}")).prints("1mbit");
        assert_eq!(mount.finish().status.success(), signal == "TERM");
    }
    scene.host("ls net").prints("");
}
