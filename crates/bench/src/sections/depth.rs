//! What a deep tree costs in throughput and round trip.

use super::Report;
use crate::agent::Request;
use crate::agent::link::Direction;
use crate::agent::services::Service;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::duel::{Duel, Rounds};
use crate::findings::Findings;
use crate::options::Options;
use crate::testbed::Testbed;
use crate::transfer::Transfer;
use anyhow::Result;

const DEPTH: usize = 8;
const MOST_COST: f64 = 1.03;
const TURN: f64 = 0.1;
const TURNS_A_SECOND: u32 = 3;
/// Left out of each turn: what the last one left in the buffers.
const RAMP: f64 = 0.02;

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings =
        Findings::new(&["each level has", "workload", "1 deep", &format!("{DEPTH} deep"), "cost", "noise"]);
    for (name, policy) in [("no limit", ""), ("`--rate 500gbit`", "--rate 500gbit")] {
        for (workload, direction) in [
            ("TCP up, Gbit/s", Some(Direction::Up)),
            ("TCP down, Gbit/s", Some(Direction::Down)),
            ("TCP round trip, µs", None),
        ] {
            findings.add(&[name, workload], measure(field, options, policy, direction), |duel| duel.judge(MOST_COST));
        }
    }
    let method = format!(
        "Guests of one server, 1 and {DEPTH} VIFs below its root, take turns of {TURN} s, in {} rounds with new guests. The cost is\n\
         the median of each round's ratio; its target is under {MOST_COST}. Noise is how far two guests at depth 1 differ.",
        options.rounds
    );
    findings.report("Depth", &method)
}

/// Without a direction, it measures the round trip.
fn measure(field: &Field, options: &Options, policy: &str, direction: Option<Direction>) -> Result<Duel> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    let paths = ["/a".into(), "/b".into()].into_iter().chain((1..=DEPTH).map(|depth| "/deep".repeat(depth)));
    testbed.script(weir, &paths.map(|path| format!("weir vif add {path} {policy}\n")).collect::<String>())?;
    let sides = ["/a", "/b", &"/deep".repeat(DEPTH)].map(|path| weir.with(&format!("--vif {path}")));
    let server = testbed.serve(Service::Echo)?;
    let (mut rounds, turns) = (Rounds::default(), options.seconds * TURNS_A_SECOND);
    for _ in 0..options.rounds {
        if let Some(direction) = direction {
            let [a, b, deep] = sides.each_ref().map(|side| Transfer::open(&mut testbed, side, direction, 1));
            rounds.play(&mut [a?, b?, deep?], turns, |transfer| {
                let start = clock::now();
                Ok(transfer.run(start + TURN)?.mean_rate(start + RAMP, start + TURN) / 1e9)
            })?;
        } else {
            let [a, b, deep] = sides.each_ref().map(|side: &Contender| {
                let mut guest = testbed.guest(side)?;
                guest.ask::<usize>(Request::Connect { server, count: 1, until: clock::now() + 5.0 }).map(|_| guest)
            });
            rounds.play(&mut [a?, b?, deep?], turns, |guest| {
                Ok(guest.ask::<f64>(Request::PingPong { until: clock::now() + TURN })? * 1e6)
            })?;
        }
    }
    rounds.duel(direction.is_none())
}
