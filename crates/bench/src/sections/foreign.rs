//! `weir nice` on a process that is in no guest.

use super::Report;
use crate::agent::link::Direction;
use crate::clock;
use crate::contender::Field;
use crate::findings::Findings;
use crate::markdown::figure;
use crate::session::Session;
use crate::testbed::{Testbed, bench_path, weir_path};
use crate::transfer::{TCP_PAYLOAD, Transfer, at_once};
use crate::verdict::Verdict;
use anyhow::{Result, ensure};
use netweir_lab::{ControlGroup, Process};
use serde::Serialize;
use std::time::Duration;

const SETTLE: f64 = 2.0;
const SECONDS: f64 = 30.0;
const TOLERANCE: f64 = 0.1;

#[derive(Serialize)]
struct Figures {
    share: f64,
    busiest_second: f64,
}

pub fn run(field: &Field) -> Report {
    let mut findings =
        Findings::new(&["Mbit/s", "round trip, ms", "connections", "direction", "share of the rate", "busiest second"]);
    for milliseconds in [0, 50] {
        let loads = [(1, 1), (10, 1), (10, 8), (100, 1), (100, 8)].into_iter();
        let cases = loads.flat_map(|(rate, count)| [Direction::Up, Direction::Down].map(|way| (rate, count, way)));
        let results =
            at_once(cases, |case @ (rate, count, way)| (case, measure(field, rate, milliseconds, count, way)));
        for ((rate, connections, direction), result) in results {
            let case = [
                rate.to_string(),
                milliseconds.to_string(),
                connections.to_string(),
                format!("{direction:?}").to_lowercase(),
            ];
            findings.add(&case.each_ref().map(String::as_str), result, |&Figures { share, busiest_second }| {
                (vec![figure(share), figure(busiest_second)], Some(Verdict::of_bound((share - 1.0).abs() <= TOLERANCE)))
            });
        }
    }
    let method = format!(
        "Root limits a process whose TCP connections are open already. Its IP bytes are counted at the receiver for {SECONDS} s,\n\
         from {SETTLE} s on. The target is within {} % of the rate.",
        TOLERANCE * 100.0
    );
    findings.report("Other processes", &method)
}

fn measure(
    field: &Field,
    megabits: u32,
    milliseconds: u64,
    connections: usize,
    direction: Direction,
) -> Result<Figures> {
    let mut testbed = match milliseconds {
        0 => Testbed::new(field)?,
        _ => Testbed::with_round_trip(field, Duration::from_millis(milliseconds))?,
    };
    ensure!(testbed.lab.has_real_root(), "it needs root");
    let _group = testbed.lab.control_group()?;
    let mut agent = testbed.lab.host_root("sh");
    agent.args(["-ec", &format!("{}; echo $$ >pid; exec {} agent", ControlGroup::ENTER, bench_path())]);
    let (far, address) = testbed.another_far()?;
    let mut transfer = Transfer::join(Session::start(agent)?, far, [address; 2], direction, connections)?;
    Process::run(
        testbed.lab.host_root("sh").args(["-ec", &format!("{} nice {megabits}mbit $(cat pid)", weir_path(0))]),
    )?
    .succeeded()?;
    let (from, rate) = (clock::now() + SETTLE, f64::from(megabits) * 1e6 * TCP_PAYLOAD);
    let (timeline, to) = (transfer.run(from + SECONDS)?, from + SECONDS);
    Ok(Figures {
        share: timeline.plain_rate(from, to) / rate,
        busiest_second: timeline.peak_rate(from, to, 1.0) / rate,
    })
}
