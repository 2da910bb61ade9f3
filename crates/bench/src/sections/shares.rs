//! How a saturated root is divided by weights and minimums.

use super::Report;
use crate::agent::link::Direction;
use crate::clock;
use crate::contender::Field;
use crate::findings::Findings;
use crate::testbed::Testbed;
use crate::transfer::{TCP_PAYLOAD, Transfer, at_once};
use crate::verdict::Verdict;
use anyhow::Result;

const ROOT_MBIT: f64 = 20.0;
const MOST_ERROR: f64 = 0.02;
/// Below this part of the root's rate, the shares would be right for the wrong reason.
const LEAST_USE: f64 = 0.95;
const RAMP: f64 = 2.0;
const SECONDS: f64 = 8.0;

struct Case {
    name: &'static str,
    /// Arguments of `weir vif add`.
    vifs: &'static [&'static str],
    /// A VIF, its connections, and its due part of the root.
    loads: &'static [(&'static str, usize, f64)],
}

const CASES: [Case; 6] = [
    Case { name: "weights 2:1", vifs: &["/a --weight 2", "/b"], loads: &[("/a", 1, 2.0 / 3.0), ("/b", 1, 1.0 / 3.0)] },
    Case { name: "1:1, with 1 and 8 connections", vifs: &["/a", "/b"], loads: &[("/a", 1, 0.5), ("/b", 8, 0.5)] },
    Case {
        name: "1:3:6",
        vifs: &["/a", "/b --weight 3", "/c --weight 6"],
        loads: &[("/a", 1, 0.1), ("/b", 1, 0.3), ("/c", 1, 0.6)],
    },
    Case {
        name: "3:1, the first split 2:1",
        vifs: &["/a --weight 3", "/a/x --weight 2", "/a/y", "/b"],
        loads: &[("/a/x", 1, 0.5), ("/a/y", 1, 0.25), ("/b", 1, 0.25)],
    },
    Case {
        name: "1:3, lent by an idle sibling",
        vifs: &["/a", "/b --weight 3", "/idle --weight 10 --min 10mbit"],
        loads: &[("/a", 1, 0.25), ("/b", 1, 0.75)],
    },
    Case {
        name: "`--min 5mbit` beside a priority",
        vifs: &["/a --min 5mbit", "/b --priority 1"],
        loads: &[("/a", 1, 0.25), ("/b", 1, 0.75)],
    },
];

pub fn run(field: &Field) -> Report {
    let mut findings = Findings::new(&["VIFs", "direction", "due, %", "measured, %", "worst error, %", "root used, %"]);
    let all: Vec<_> = CASES.iter().flat_map(|case| Direction::BOTH.map(|direction| (case, direction))).collect();
    for batch in all.chunks(4) {
        for ((case, direction), rates) in batch.iter().zip(at_once(batch, |(case, way)| measure(field, case, *way))) {
            let due = || case.loads.iter().map(|load| load.2);
            findings.add(&[case.name, direction.name(), &list(due())], rates, |rates| {
                let total: f64 = rates.iter().sum();
                let shares = || rates.iter().map(|rate| rate / total);
                let error = shares().zip(due()).map(|(share, due)| (share / due - 1.0).abs()).fold(0.0, f64::max);
                let used = total / TCP_PAYLOAD / (ROOT_MBIT * 1e6);
                let cells = vec![list(shares()), format!("{:.2}", error * 100.0), format!("{:.1}", used * 100.0)];
                (cells, Some(Verdict::of_bound(error <= MOST_ERROR && used >= LEAST_USE)))
            });
        }
    }
    let method = format!(
        "Guests saturate a root of {ROOT_MBIT} Mbit/s with TCP for {SECONDS} s, of which the first {RAMP} are left out. Shares are\n\
         of what the receivers read. The target is an error of at most {} % of each share, with {} % of the root used.",
        MOST_ERROR * 100.0,
        LEAST_USE * 100.0,
    );
    findings.report("Shares", &method)
}

fn list(parts: impl Iterator<Item = f64>) -> String {
    parts.map(|part| format!("{:.1}", part * 100.0)).collect::<Vec<_>>().join(" : ")
}

/// The goodput of each load.
fn measure(field: &Field, case: &Case, direction: Direction) -> Result<Vec<f64>> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    testbed.script(
        weir,
        &format!("weir vif set / --rate {ROOT_MBIT}mbit; weir vif add {}", case.vifs.join("; weir vif add ")),
    )?;
    let open = |&(vif, count, _)| Transfer::open(&mut testbed, &weir.with(&format!("--vif {vif}")), direction, count);
    let mut transfers = case.loads.iter().map(open).collect::<Result<Vec<_>>>()?;
    let start = clock::now();
    transfers.iter_mut().try_for_each(|transfer| transfer.begin(start + SECONDS))?;
    transfers.iter_mut().map(|transfer| Ok(transfer.end()?.mean_rate(start + RAMP, start + SECONDS))).collect()
}
