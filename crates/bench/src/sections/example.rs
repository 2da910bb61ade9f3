//! The tree of `examples/shares`, with transfers that come and go.

use super::Report;
use crate::agent::link::Direction::{self, Down, Up};
use crate::clock;
use crate::contender::Field;
use crate::findings::Findings;
use crate::options::Options;
use crate::plot::{self, Axis, Line};
use crate::testbed::Testbed;
use crate::timeline::Timeline;
use crate::transfer::{TCP_PAYLOAD, Transfer, at_once};
use crate::verdict::Verdict;
use anyhow::{Result, anyhow};

const TREE: &str = include_str!("../../../../examples/shares/tree.sh");
const SECONDS: u32 = 55;
const MOST_ERROR: f64 = 0.02;
/// Left out after each change.
const RAMP: f64 = 1.0;

struct Load {
    vif: &'static str,
    label: &'static str,
    direction: Direction,
    /// From, until, and the kbit/s that are due meanwhile.
    periods: &'static [(f64, f64, f64)],
}

const LOADS: [Load; 4] = [
    Load {
        vif: "/files/one",
        label: "/files/one, up: weight 2 of 4096",
        direction: Up,
        periods: &[(20.0, 30.0, 4096.0), (30.0, 40.0, 4096.0 * 2.0 / 3.0)],
    },
    Load {
        vif: "/files/two",
        label: "/files/two, up: weight 1 of 4096",
        direction: Up,
        periods: &[(30.0, 40.0, 4096.0 / 3.0), (40.0, 50.0, 4096.0)],
    },
    Load { vif: "/stream", label: "/stream, down: 8192", direction: Down, periods: &[(5.0, 15.0, 8192.0)] },
    Load { vif: "/web", label: "/web, up: 2048", direction: Up, periods: &[(0.0, SECONDS as f64, 2048.0)] },
];

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    eprintln!("example: {SECONDS} s");
    let played = play(field);
    let kilobits = |load: usize, from: f64, to: f64| match &played {
        Ok((start, timelines)) => Ok(timelines[load].mean_rate(start + from, start + to) / TCP_PAYLOAD / 1e3),
        Err(error) => Err(anyhow!("{error:#}")),
    };
    let mut findings = Findings::new(&["VIF", "direction", "seconds", "due, kbit/s", "measured, kbit/s", "error, %"]);
    for (index, load) in LOADS.iter().enumerate() {
        for &(from, until, due) in load.periods {
            let case = [load.vif, load.direction.name(), &format!("{from}-{until}"), &format!("{due:.0}")];
            findings.add(&case, kilobits(index, from + RAMP, until), |rate| {
                let error = rate / due - 1.0;
                let cells = vec![format!("{rate:.0}"), format!("{:+.2}", error * 100.0)];
                (cells, Some(Verdict::of_bound(error.abs() <= MOST_ERROR)))
            });
        }
    }
    let line = |(index, load): (usize, &Load)| {
        let point = |from: f64| Ok((from + 0.25, kilobits(index, from, from + 0.5)?));
        let points = (0..SECONDS * 2).map(|half| point(f64::from(half) / 2.0)).collect::<Result<_>>()?;
        Ok(Line { label: load.label, points })
    };
    if let Ok(lines) = LOADS.iter().enumerate().map(line).collect::<Result<Vec<_>>>() {
        let across = Axis::linear("seconds", 5, SECONDS / 5);
        let svg = plot::svg(&across, &Axis::linear("kbit/s", 1024, 9), &lines);
        plot::save(&options.plot, &svg)?;
    }
    let method = format!(
        "The tree of `examples/shares`, with one TCP connection in each VIF. Rates are what the receivers read, plus\n\
         the headers of full packets, without the first second of each period. The target is an error of at most {} %.",
        MOST_ERROR * 100.0
    );
    Ok(findings.report("Shares over time", &method))
}

/// When it began, and what each load received.
fn play(field: &Field) -> Result<(f64, Vec<Timeline>)> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    testbed.script(weir, TREE)?;
    let open =
        |load: &Load| Transfer::open(&mut testbed, &weir.with(&format!("--vif {}", load.vif)), load.direction, 1);
    let transfers = LOADS.iter().map(open).collect::<Result<Vec<_>>>()?;
    let start = clock::now();
    let timelines = at_once(LOADS.iter().zip(transfers), |(load, mut transfer)| {
        clock::sleep_until(start + load.periods[0].0);
        transfer.run(start + load.periods[load.periods.len() - 1].1)
    });
    Ok((start, timelines.into_iter().collect::<Result<_>>()?))
}
