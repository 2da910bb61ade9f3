//! What a `--background` transfer does to a program outside `weir`, on a bloated link that slows down.

use super::Report;
use crate::agent::Request;
use crate::agent::link::{Direction, Transport};
use crate::agent::probes::Probes;
use crate::agent::services::Service;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::findings::Findings;
use crate::markdown::figure;
use crate::testbed::Testbed;
use crate::transfer::{Transfer, at_once};
use crate::verdict::Verdict;
use anyhow::Result;
use serde::Serialize;
use std::time::Duration;

const MOST_RISE_MS: f64 = 25.0;
/// A transfer that takes less of the link than this has not given way, but given up.
const LEAST_USE: f64 = 0.5;
/// Before and after the fall.
const MBIT: [u32; 2] = [20, 5];
const QUEUE_BYTES: u64 = 500_000;
const ROUND_TRIP: Duration = Duration::from_millis(20);
const GAP: f64 = 0.01;
const IDLE: f64 = 2.0;
/// At each rate.
const SECONDS: f64 = 15.0;

#[derive(Serialize)]
struct Figures {
    idle_p99_ms: f64,
    p99_ms: f64,
    worst_ms: f64,
    /// Before and after the fall.
    median_ms: [f64; 2],
    goodput_mbit: [f64; 2],
}

pub fn run(field: &Field) -> Report {
    let mut findings = Findings::new(&[
        "transfer",
        "direction",
        "idle p99, ms",
        "p99, ms",
        "rise, ms",
        "worst, ms",
        "median before, after, ms",
        "goodput before, after, Mbit/s",
    ]);
    let cases = [("`--background`", "--background"), ("plain", "")];
    for direction in [Direction::Down, Direction::Up] {
        let results = at_once(cases, |(_, flags)| measure(field, &field.weirs[0].with(flags), direction));
        for ((name, flags), result) in cases.into_iter().zip(results) {
            findings.add(&[name, direction.name()], result, |figures| {
                let rise = figures.p99_ms - figures.idle_p99_ms;
                let times = [figures.idle_p99_ms, figures.p99_ms, rise, figures.worst_ms].map(figure);
                let pairs = [figures.median_ms, figures.goodput_mbit].map(|pair| pair.map(figure).join(", "));
                let moves = figures.goodput_mbit.iter().zip(MBIT).all(|(got, link)| got / f64::from(link) >= LEAST_USE);
                let verdict = Verdict::of_bound(rise < MOST_RISE_MS && moves);
                (times.into_iter().chain(pairs).collect(), (!flags.is_empty()).then_some(verdict))
            });
        }
    }
    let method = format!(
        "The link has a round trip of {ROUND_TRIP:?} and a queue of {} kB. One TCP transfer runs for {SECONDS} s at {} Mbit/s, and\n\
         for {SECONDS} s after the link has fallen to {}. A program outside `weir` sends a UDP probe every {} ms. Its 99th percentile\n\
         over all that time should rise by less than {MOST_RISE_MS} ms, while the transfer gets at least {} % of the link.",
        QUEUE_BYTES / 1000,
        MBIT[0],
        MBIT[1],
        GAP * 1e3,
        LEAST_USE * 100.0,
    );
    findings.report("Background", &method)
}

fn measure(field: &Field, contender: &Contender, direction: Direction) -> Result<Figures> {
    let mut testbed = Testbed::with_round_trip(field, ROUND_TRIP)?;
    let [before, after] = MBIT.map(|mbit| u64::from(mbit) * 1_000_000);
    testbed.lab.narrow(before, QUEUE_BYTES)?;
    let server = testbed.serve(Service::Echo)?;
    let mut outsider = testbed.guest(&Contender::native())?;
    let mut transfer = Transfer::open(&mut testbed, contender, direction, 1)?;

    let start = clock::now() + IDLE;
    let (fall, until) = (start + SECONDS, start + 2.0 * SECONDS);
    outsider.begin(Request::Probe { server, transport: Transport::Udp, gap: GAP, until })?;
    clock::sleep_until(start);
    transfer.begin(until)?;
    clock::sleep_until(fall);
    testbed.lab.narrow(after, QUEUE_BYTES)?;
    let (received, probes) = (transfer.end()?, outsider.answer::<Probes>()?);
    Ok(Figures {
        idle_p99_ms: probes.percentile_ms(..start - ROUND_TRIP.as_secs_f64(), 99)?,
        p99_ms: probes.percentile_ms(start.., 99)?,
        worst_ms: probes.percentile_ms(start.., 100)?,
        median_ms: [probes.percentile_ms(start..fall, 50)?, probes.percentile_ms(fall.., 50)?],
        goodput_mbit: [received.mean_rate(start, fall) / 1e6, received.mean_rate(fall, until) / 1e6],
    })
}
