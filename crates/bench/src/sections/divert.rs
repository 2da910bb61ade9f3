//! What it costs to send every packet through `cat`. There is no target.

use super::Report;
use crate::agent::link::Direction;
use crate::contender::Field;
use crate::duel::{self, Duel, TCP_WORKLOADS, TURN};
use crate::findings::Findings;
use crate::options::Options;
use crate::testbed::Testbed;
use anyhow::Result;

const REST: f64 = 0.2;
const SET_UP: &str = "\
for vif in a b diverted; do weir vif add /$vif; done
weir divert /diverted -- cat </dev/null >said 2>&1 &
until [ -s said ]; do sleep 0.01; done
grep diverting said || { cat said >&2; false; }";

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["workload", "undiverted", "through `cat`", "cost", "noise"]);
    for (name, direction) in TCP_WORKLOADS {
        findings.add(&[name], measure(field, options, direction), |duel| (duel.cells(), None));
    }
    let method = format!(
        "Guests of one server take turns of {TURN} s, in {} rounds with new guests. One is under `weir divert -- cat`, which gets\n\
         every packet of both directions, cut to 1500 bytes. The cost is the median of each round's ratio. There is no target.",
        options.rounds
    );
    findings.report("Diversion", &method)
}

fn measure(field: &Field, options: &Options, direction: Option<Direction>) -> Result<Duel> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    testbed.script(weir, SET_UP)?;
    let sides = ["/a", "/b", "/diverted"].map(|path| weir.with(&format!("--vif {path}")));
    duel::of_tcp(&mut testbed, &sides, direction, REST, options)
}
