//! What a long allow-list costs in throughput and in connections a second.

use super::Report;
use crate::agent::services::Service;
use crate::contender::{Contender, Field};
use crate::duel::{self, Duel, Rounds, TCP_WORKLOADS, TURN};
use crate::findings::Findings;
use crate::options::Options;
use crate::testbed::Testbed;
use crate::workload::{self, Workload};
use anyhow::Result;
use netweir_lab::FAR_V4;
use std::net::Ipv4Addr;

const RULES: u32 = 100_000;
const MOST_THROUGHPUT_COST: f64 = 1.02;
const MOST_CONNECTION_COST: f64 = 1.10;

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["workload", "no rules", &format!("{RULES} rules"), "cost", "noise"]);
    for (name, direction) in TCP_WORKLOADS.into_iter().filter(|(_, direction)| direction.is_some()) {
        let duel =
            prepare(field).and_then(|(mut testbed, sides)| duel::of_tcp(&mut testbed, &sides, direction, 0.0, options));
        findings.add(&[name], duel, |duel| duel.judge(MOST_THROUGHPUT_COST));
    }
    findings.add(&[Workload::HttpFresh.title()], connections(field, options), |duel| duel.judge(MOST_CONNECTION_COST));
    let method = format!(
        "Half of the rules are names and half are addresses, given with `--allow-from`, so each request's `Host` is checked too.\n\
         Guests with and without them take turns of {TURN} s, or of 1 s for HTTP, in {} rounds with new guests. The cost is the\n\
         median of each round's ratio; its target is under {MOST_THROUGHPUT_COST} for throughput and under {MOST_CONNECTION_COST} for connections.\n\
         Noise is how far two guests without rules differ.",
        options.rounds
    );
    findings.report("Rules", &method)
}

fn prepare(field: &Field) -> Result<(Testbed, [Contender; 3])> {
    let (testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    let names = (0..RULES / 2).map(|number| format!("host{number}.site{}.test\n", number % 1000));
    // Apart, so that they cannot be merged.
    let addresses = (1..RULES / 2).map(|number| format!("{}\n", Ipv4Addr::from(0x0a00_0000 + number * 257)));
    std::fs::write(testbed.lab.path("rules"), names.chain(addresses).collect::<String>() + FAR_V4)?;
    Ok((testbed, [weir.clone(), weir.clone(), weir.with("--allow-from rules")]))
}

fn connections(field: &Field, options: &Options) -> Result<Duel> {
    let mut rounds = Rounds::default();
    for _ in 0..options.rounds {
        // A lab of its own, without the last round's closed connections.
        let (mut testbed, sides) = prepare(field)?;
        let server = testbed.serve(Service::Nginx)?;
        let [a, b, c] = sides.each_ref().map(|side| testbed.guest(side));
        rounds.play(&mut [a?, b?, c?], options.seconds, |guest| workload::connection_rate(guest, server))?;
    }
    rounds.duel(false)
}
