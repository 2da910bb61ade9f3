//! TCP between a guest and the far host.

use std::thread::sleep;
use std::time::Duration;

use crate::scene::{Scene, as_native_in_both_families, eventually};

const KEEP_ALIVE: &str = "keepalive=1 idle=1 interval=1 probes=2";
/// Longer than [`KEEP_ALIVE`] takes to give up.
const LONG_IDLE: Duration = Duration::from_secs(4);

#[test]
fn an_upload_survives_a_server_that_reads_in_bursts() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        server.begins("drain 40e6 0.25");
        guest.does("pour_and_close 200000000");
        server.ends_with("200000000 bytes, EOF");
    });
}

#[test]
fn a_sleepy_reader_gets_every_byte_from_a_server_that_has_closed() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        server.begins("pour_and_close 50000000");
        // The last pause falls just short of the end, when the server has closed.
        guest.answers("drain 16.6e6 0.25", "50000000 bytes, EOF");
        server.ends_with("ok");
    });
}

#[test]
fn a_long_reply_follows_the_guests_half_close() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        guest.pours_into(&mut server, 100);
        server.pours_into(&mut guest, 10_000_000);
    });
}

#[test]
fn a_long_upload_follows_the_servers_half_close() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        server.pours_into(&mut guest, 0);
        guest.pours_into(&mut server, 10_000_000);
    });
}

#[test]
fn all_that_a_command_wrote_arrives_though_it_exits_at_once() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        server.begins("drain 2e6 0.1");
        guest.begins("pour_and_exit 10000000");
        guest.exits();
        server.ends_with("10000000 bytes, EOF");
    });
}

#[test]
fn large_transfers_cross_a_long_link() {
    let scene = Scene::with_round_trip(Duration::from_millis(50));
    let (mut guest, mut server) = scene.connection();
    guest.pours_into(&mut server, 30_000_000);
    server.pours_into(&mut guest, 30_000_000);
}

#[test]
fn an_upload_survives_loss_on_the_link() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        scene.far_firewall("numgen inc mod 20 == 7 drop");
        guest.pours_into(&mut server, 3_000_000);
    });
}

#[test]
fn the_servers_reset_is_a_reset_for_the_guest() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        server.does("reset");
        guest.answers("recv", "ECONNRESET");
    });
}

#[test]
fn the_guests_reset_is_a_reset_for_the_server() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        guest.does("reset");
        server.answers("recv", "ECONNRESET");
    });
}

#[test]
fn the_servers_last_words_arrive_before_its_reset() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        server.does("pour_and_reset 1000");
        guest.answers("drain", "1000 bytes, ECONNRESET");
    });
}

#[test]
fn the_guests_last_words_arrive_before_its_reset() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        guest.does("pour_and_reset 1000");
        server.answers("drain", "1000 bytes, ECONNRESET");
    });
}

#[test]
fn a_reset_wakes_a_guest_that_is_blocked_in_a_write() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        guest.begins("pour 1000000000");
        sleep(Duration::from_millis(300));
        server.does("reset");
        guest.ends_with("ECONNRESET");
    });
}

#[test]
fn a_closed_port_refuses() {
    as_native_in_both_families(|scene| {
        let mut guest = scene.guest();
        guest.answers("connect $FAR 7000", "ECONNREFUSED");
        guest.answers("connect $REMOTE 7000", "ECONNREFUSED");
    });
}

#[test]
fn an_address_without_a_route_is_unreachable() {
    as_native_in_both_families(|scene| {
        scene.root("ip $IP route del default").run();
        scene.guest().answers("connect $REMOTE 7000", "ENETUNREACH");
    });
}

#[test]
fn a_routers_verdict_is_the_error_of_connect() {
    as_native_in_both_families(|scene| {
        let mut guest = scene.guest();
        scene.far_firewall("reject with icmpx no-route");
        guest.answers("connect $REMOTE 7000", "ENETUNREACH");
        scene.far_firewall("reject with icmpx host-unreachable");
        guest.answers("connect $REMOTE 7000", "EHOSTUNREACH");
    });
}

#[test]
fn an_absent_neighbour_is_unreachable() {
    as_native_in_both_families(|scene| {
        scene.root("echo 100 | tee /proc/sys/net/ipv[46]/neigh/eth0/retrans_time_ms").run();
        scene.guest().answers("connect $SPARE 7000", "EHOSTUNREACH");
    });
}

#[test]
fn connect_does_not_succeed_while_the_server_runs_silently() {
    as_native_in_both_families(|scene| {
        scene.far_firewall("drop");
        let mut guest = scene.guest();
        guest.does("patience 0.5");
        guest.answers("connect $REMOTE 7000", "no answer");
    });
}

#[test]
fn no_size_of_write_gets_stuck() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        guest.does("set nodelay=1");
        server.does("set nodelay=1");
        server.begins("echo");
        guest.does("try_write_sizes");
    });
}

#[test]
fn ten_thousand_connections_work_under_a_soft_limit_of_1024() {
    let scene = Scene::new();
    let hard_limit: u64 = scene.host("ulimit -Hn").run().parse().unwrap();
    if hard_limit < 20_000 {
        return netweir_lab::skip("a hard limit of 20000 open files");
    }
    let mut server = scene.far_peer();
    server.does("raise_descriptor_limit");
    server.does("listen $FAR 7000");
    let mut guest = scene.host("ulimit -Sn 1024; weir run -- peer.py").peer();
    guest.answers("descriptor_limit", "1024");
    guest.does("raise_descriptor_limit");

    server.begins("accept_crowd 10000");
    guest.does("connect_crowd $FAR 7000 10000");
    server.ends_with("ok");
    server.begins("echo_crowd");
    guest.answers("call_crowd", "10000");
}

#[test]
fn an_idle_connection_without_keep_alive_survives_a_blackout() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        scene.far_firewall("drop");
        sleep(LONG_IDLE);
        scene.far_firewall("accept");
        guest.talks_with(&mut server);
    });
}

#[test]
fn keep_alive_notices_a_dead_peer() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = scene.connection();
        guest.talks_with(&mut server);
        guest.does(&format!("set {KEEP_ALIVE}"));
        scene.far_firewall("drop");
        guest.answers("recv", "ETIMEDOUT");
    });
}

#[test]
fn keep_alive_probes_reach_a_live_peer_and_the_connection_stays_up() {
    as_native_in_both_families(|scene| {
        let (mut guest, mut server) = (scene.guest(), scene.far_peer());
        server.does("listen $REMOTE 7000");
        guest.does(&format!("connect $REMOTE 7000 {KEEP_ALIVE}"));
        server.answers("accept", "$HOST");

        let before = server.number("segments_received");
        eventually("more probes than may go unanswered", || server.number("segments_received") >= before + 3);
        guest.talks_with(&mut server);
    });
}

#[test]
fn urgent_data_stays_urgent_both_ways() {
    as_native_in_both_families(|scene| {
        let (guest, server) = scene.connection();
        let mut ends = [guest, server];
        for _ in 0..2 {
            let [sender, receiver] = &mut ends;
            sender.does("send before");
            sender.does("send_urgent !");
            sender.does("send after");
            receiver.does("await_urgent");
            receiver.answers("recv_exactly 6", "before");
            receiver.answers("at_mark", "True");
            receiver.answers("recv_urgent", "!");
            receiver.answers("recv_exactly 5", "after");
            ends.reverse();
        }
    });
}

#[test]
fn inline_urgent_data_keeps_its_place_both_ways() {
    as_native_in_both_families(|scene| {
        let (guest, server) = scene.connection();
        let mut ends = [guest, server];
        for _ in 0..2 {
            let [sender, receiver] = &mut ends;
            receiver.does("set oobinline=1");
            sender.does("send before");
            sender.does("send_urgent !");
            sender.does("send after");
            receiver.answers("recv_exactly 12", "before!after");
            ends.reverse();
        }
    });
}

#[test]
fn curl_downloads_a_file_intact() {
    as_native_in_both_families(|scene| {
        scene.far("head -c 5M /dev/urandom >/tmp/big.iso").run();
        let mut server = scene.far("python3 -um http.server -d /tmp -b $FAR").start();
        assert!(server.answer().starts_with("Serving HTTP"));
        let site = scene.endpoint("$FAR", 8000);
        scene.host(&format!("$WEIR curl -fsSgO http://{site}/big.iso; cmp big.iso /tmp/big.iso")).prints("");
    });
}

#[test]
fn a_connect_that_the_guest_gives_up_is_given_up_on_the_host_too() {
    let scene = Scene::new();
    scene.far_firewall("tcp dport 7000 drop");
    let give_up = "timeout 0.3 bash -c ': <>/dev/tcp/$FAR/7000' || weir flows | grep -c connecting";
    let mut guest = scene.host(&format!("exec weir run -- bash -c \"{give_up}; exec cat\"")).start();
    guest.ends_with("1");
    crate::scene::eventually("the host stops connecting", || scene.host("ss -Htn state syn-sent").run().is_empty());
}
