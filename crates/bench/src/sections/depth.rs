//! What a deep tree costs in throughput and round trip.

use super::Report;
use crate::agent::link::Direction;
use crate::contender::Field;
use crate::duel::{self, Duel, TCP_WORKLOADS, TURN};
use crate::findings::Findings;
use crate::options::Options;
use crate::testbed::Testbed;
use anyhow::Result;

const DEPTH: usize = 8;
const MOST_COST: f64 = 1.03;

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings =
        Findings::new(&["each level has", "workload", "1 deep", &format!("{DEPTH} deep"), "cost", "noise"]);
    for (name, policy) in [("no limit", ""), ("`--rate 500gbit`", "--rate 500gbit")] {
        for (workload, direction) in TCP_WORKLOADS {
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

fn measure(field: &Field, options: &Options, policy: &str, direction: Option<Direction>) -> Result<Duel> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    let paths = ["/a".into(), "/b".into()].into_iter().chain((1..=DEPTH).map(|depth| "/deep".repeat(depth)));
    testbed.script(weir, &paths.map(|path| format!("weir vif add {path} {policy}\n")).collect::<String>())?;
    let sides = ["/a", "/b", &"/deep".repeat(DEPTH)].map(|path| weir.with(&format!("--vif {path}")));
    duel::of_tcp(&mut testbed, &sides, direction, 0.0, options)
}
