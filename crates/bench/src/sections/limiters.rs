//! A rate's accuracy under `weir`, trickle and tc's HTB.
//!
//! The client is in C: trickle does not see a socket that is made with `SOCK_CLOEXEC`, as Rust's and
//! Python's are, and it breaks the `select` of iperf3's downloads.

use super::Report;
use super::rate::{GOODPUT_PERCENT, MOST_LINK_PERCENT};
use crate::agent::Request;
use crate::agent::link::{Direction, Transport};
use crate::agent::programs::last_line;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::findings::Findings;
use crate::testbed::{Testbed, server_address};
use crate::timeline::Timeline;
use crate::transfer::at_once;
use crate::verdict::Verdict;
use anyhow::{Context, Result, ensure};
use netweir_lab::Process;
use serde::Serialize;

const MBIT: [u32; 3] = [1, 8, 100];
const RAMP: f64 = 2.0;
const SECONDS: f64 = 8.0;
const GRACE: f64 = 5.0;

#[derive(Clone, Copy, PartialEq)]
enum Limiter {
    Weir,
    Trickle,
    Htb,
}

/// In percent of the rate.
#[derive(Serialize)]
struct Figures {
    goodput: f64,
    link_mean: f64,
    link_worst_second: f64,
}

pub fn run(field: &Field) -> Report {
    let mut findings =
        Findings::new(&["rate", "direction", "limiter", "goodput, %", "link, %", "link's worst second, %"]);
    let limiters = [("weir", Limiter::Weir), ("trickle", Limiter::Trickle), ("HTB", Limiter::Htb)];
    for mbit in MBIT {
        let cases: Vec<_> =
            Direction::BOTH.into_iter().flat_map(|way| limiters.map(|limiter| (way, limiter))).collect();
        for batch in cases.chunks(if mbit > 8 { limiters.len() } else { cases.len() }) {
            let results = at_once(batch, |(direction, (_, limiter))| measure(field, *limiter, mbit, *direction));
            for ((direction, (name, _)), result) in batch.iter().zip(results) {
                findings.add(&[&format!("{mbit}mbit"), direction.name(), name], result, |figures| {
                    let Figures { goodput, link_mean, link_worst_second } = *figures;
                    let held =
                        GOODPUT_PERCENT.contains(&goodput) && link_mean.max(link_worst_second) <= MOST_LINK_PERCENT;
                    let cells = [goodput, link_mean, link_worst_second].map(|percent| format!("{percent:.1}"));
                    (cells.into(), Some(Verdict::of_bound(held)))
                });
            }
        }
    }
    let method = format!(
        "One blocking TCP socket, 16 KiB a call, for {SECONDS} s, after {RAMP} s that are left out, in percent of the rate. All three are judged by\n\
         weir's targets: goodput of {}-{} %, and at most {MOST_LINK_PERCENT} % on the link in any second. A perfect limiter's goodput is\n\
         96.5 % if it counts IP bytes (weir), 95.6 % if Ethernet frames (HTB), and 100 % if payload (trickle). HTB needs root,\n\
         and an ifb device for downloads. trickle and HTB have their default settings.",
        GOODPUT_PERCENT.start(),
        GOODPUT_PERCENT.end(),
    );
    findings.report("Beside trickle and HTB", &method)
}

fn shape_with_htb(testbed: &Testbed, mbit: u32, direction: Direction) -> Result<()> {
    let (device, detour) = match direction {
        Direction::Up => ("eth0", ""),
        Direction::Down => (
            "ifb-down",
            "ip link add ifb-down up type ifb
             tc qdisc add dev eth0 ingress
             tc filter add dev eth0 ingress protocol ip u32 match u32 0 0 action mirred egress redirect dev ifb-down",
        ),
    };
    let script = format!(
        "{detour}
         tc qdisc add dev {device} root handle 1: htb default 1
         tc class add dev {device} parent 1: classid 1:1 htb rate {mbit}mbit"
    );
    let outcome = Process::run(testbed.lab.host_root("sh").args(["-ec", &script]))?;
    ensure!(outcome.status.success(), "this kernel lacks HTB, ifb, u32 or mirred: {}", last_line(&outcome.stderr));
    Ok(())
}

fn measure(field: &Field, limiter: Limiter, mbit: u32, direction: Direction) -> Result<Figures> {
    let (mut testbed, bits) = (Testbed::new(field)?, f64::from(mbit) * 1e6);
    let contender = match limiter {
        Limiter::Weir => field.weirs[0].limited_to(&format!("{mbit}mbit")),
        Limiter::Trickle => Contender::trickle(bits),
        Limiter::Htb => shape_with_htb(&testbed, mbit, direction).map(|()| Contender::native())?,
    };
    let server = server_address();
    std::fs::write(testbed.lab.path("blocking.c"), include_str!("blocking.c"))?;
    Process::run(testbed.lab.host("cc").args(["-o", "blocking", "blocking.c"]))?.succeeded()?;
    let mut guest = testbed.guest(&Contender::native())?;
    testbed.far.tell(Request::Listen { address: server })?;

    let from = clock::now() + RAMP;
    let until = from + SECONDS;
    let [ip, port, end] = [server.ip().to_string(), server.port().to_string(), until.to_string()];
    let argv = contender.wrap(&["./blocking", &ip, &port, direction.name(), &end]);
    guest.begin(Request::Run { argv, limit: RAMP + SECONDS + GRACE })?;
    testbed.observer.begin(Request::WatchLink { direction, transport: Transport::Tcp, until })?;
    let accepted = testbed.far.tell(Request::Accept { count: 1, until: from });
    let received: Timeline = match (accepted, direction) {
        (Err(error), _) => return Err(guest.answer::<Option<String>>().err().unwrap_or(error)),
        (_, Direction::Up) => testbed.far.ask(Request::Receive { until })?,
        (_, Direction::Down) => {
            testbed.far.begin(Request::Send { until: until + GRACE })?;
            reads(&guest.answer::<Option<String>>()?.context("the client did not end")?)
        }
    };
    let link: Timeline = testbed.observer.answer()?;
    Ok(Figures {
        goodput: 100.0 * received.mean_rate(from, until) / bits,
        link_mean: 100.0 * link.mean_rate(from, until) / bits,
        link_worst_second: 100.0 * link.peak_rate(from, until, 1.0) / bits,
    })
}

fn reads(output: &str) -> Timeline {
    let mut timeline = Timeline::default();
    let numbers: Vec<f64> = output.split_whitespace().flat_map(str::parse).collect();
    numbers.as_chunks().0.iter().for_each(|&[at, bytes]| timeline.record(at, bytes));
    timeline
}
