//! Figure 6.8 of the Netnice dissertation: a priority viflet is loaded into a busy VIF, and later removed.

use super::Report;
use crate::agent::Request;
use crate::contender::Field;
use crate::findings::Findings;
use crate::options::Options;
use crate::plot::{self, Axis, Chart, Line};
use crate::testbed::Testbed;
use crate::timeline::Timeline;
use crate::transfer::TCP_PAYLOAD;
use crate::verdict::Verdict;
use crate::{clock, modules};
use anyhow::{Result, anyhow};

const VIF: &str = "/busy";
const MBIT: u32 = 20;
const PLOT: &str = "viflet.svg";
const SETUP_LIMIT: f64 = 5.0;

const TARGET_STARTS: f64 = 5.0;
const LOADED: f64 = 10.0;
const TARGET_STOPS: f64 = 14.0;
const REMOVED: f64 = 20.0;
const SECONDS: u32 = 25;
const END: f64 = SECONDS as f64;

/// Left out of each phase.
const RAMP: f64 = 0.5;
const POINTS_A_SECOND: u32 = 4;
/// How far the total may be from the rate.
const MOST_ERROR: f64 = 0.05;
/// Of the total, for the target while it has priority.
const LEAST_SHARE: f64 = 0.95;

/// Each with its seconds, and the share that is due to the target. The changes have rows of their own, in which nothing is left out.
const PHASES: [(&str, f64, f64, f64); 7] = [
    ("background alone", RAMP, TARGET_STARTS, 0.0),
    ("both, no viflet", TARGET_STARTS + RAMP, LOADED, 0.0),
    ("across the loading", LOADED - RAMP, LOADED + RAMP, 0.0),
    ("both, with the viflet", LOADED + RAMP, TARGET_STOPS, LEAST_SHARE),
    ("background alone, with the viflet", TARGET_STOPS + RAMP, REMOVED, 0.0),
    ("across the removal", REMOVED - RAMP, REMOVED + RAMP, 0.0),
    ("background alone again", REMOVED + RAMP, END, 0.0),
];

struct Played {
    start: f64,
    /// The background's, and the target's.
    timelines: [Timeline; 2],
    /// The seconds that loading and removing took.
    changes: [f64; 2],
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    eprintln!("injection: {SECONDS} s");
    let played = play(field, options);
    let mut findings = Findings::new(&["phase", "seconds", "background, Mbit/s", "target, Mbit/s", "total, Mbit/s"]);
    for (name, from, until, least_share) in PHASES {
        // The loading takes effect when its command ends, which is after the module is compiled.
        let late = |time: f64| match &played {
            Ok(played) if time == LOADED + RAMP => time + played.changes[0],
            Ok(played) if time == REMOVED + RAMP => time + played.changes[1],
            _ => time,
        };
        let (from, until) = (late(from), late(until));
        let rates = played.as_ref().map(|played| played.megabits(from, until)).map_err(|error| anyhow!("{error:#}"));
        findings.add(&[name, &format!("{from:.1}-{until:.1}")], rates, |&[background, target]| {
            let total = background + target;
            let held = (total / f64::from(MBIT) - 1.0).abs() <= MOST_ERROR && target >= least_share * total;
            ([background, target, total].map(|rate| format!("{rate:.2}")).into(), Some(Verdict::of_bound(held)))
        });
    }
    let mut method = format!(
        "One guest of a VIF with `--rate {MBIT}mbit` sends a background TCP stream, and from {TARGET_STARTS} s to {TARGET_STOPS} s a target stream to another port.\n\
         `priority.wasm` is loaded for that port at {LOADED} s, and removed at {REMOVED} s. Rates are what the far host reads, plus the headers of\n\
         full packets. The total should stay within {} % of the rate, and with the viflet the target should get {} % of it.",
        MOST_ERROR * 100.0,
        LEAST_SHARE * 100.0
    );
    if let Ok(played) = &played {
        let [loading, removing] = played.changes.map(|seconds| seconds * 1e3);
        method += &format!(
            "\nThe command that loads and compiles it took {loading:.0} ms, and the one that removes it {removing:.0} ms."
        );
        plot::save(&options.plots.join(PLOT), &plot::sheet(&[vec![played.chart()]]))?;
    }
    Ok(findings.report("A viflet loaded into a busy VIF", &method))
}

fn play(field: &Field, options: &Options) -> Result<Played> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    let module = modules::install(&testbed, options, "priority.wasm")?;
    testbed.script(weir, &format!("weir vif add {VIF} --rate {MBIT}mbit"))?;
    let mut guest = testbed.guest(&weir.with(&format!("--vif {VIF}")))?;
    let mut connect = || {
        let ((mut far, address), until) = (testbed.another_far()?, clock::now() + SETUP_LIMIT);
        far.tell(Request::Listen { address })?;
        guest.ask::<usize>(Request::Connect { server: address, count: 1, until })?;
        far.tell(Request::Accept { count: 1, until }).map(|()| (far, address.port()))
    };
    let ((mut background, _), (mut target, port)) = (connect()?, connect()?);

    let start = clock::now();
    background.begin(Request::Receive { until: start + END })?;
    target.begin(Request::Receive { until: start + END })?;
    let spans = vec![(start, start + END), (start + TARGET_STARTS, start + TARGET_STOPS)];
    guest.begin(Request::SendDuring { spans })?;
    let change = |at: f64, viflet: &str| {
        clock::sleep_until(start + at);
        testbed.script(weir, &format!("weir vif set {VIF} --viflet {viflet}")).map(|()| clock::now() - start - at)
    };
    let changes = [change(LOADED, &format!("{module}:port={port}"))?, change(REMOVED, "none")?];
    guest.answer::<()>()?;
    Ok(Played { start, timelines: [background.answer()?, target.answer()?], changes })
}

impl Played {
    fn megabits(&self, from: f64, until: f64) -> [f64; 2] {
        let rate = |timeline: &Timeline| timeline.plain_rate(self.start + from, self.start + until) / TCP_PAYLOAD / 1e6;
        self.timelines.each_ref().map(rate)
    }

    fn chart(&self) -> Chart {
        let step = f64::from(POINTS_A_SECOND).recip();
        let line = |label, pick: fn([f64; 2]) -> f64| {
            let point = |from: f64| (from + step / 2.0, pick(self.megabits(from, from + step)));
            Line { label, points: (0..SECONDS * POINTS_A_SECOND).map(|index| point(f64::from(index) * step)).collect() }
        };
        Chart {
            title: format!("A priority viflet is loaded at {LOADED} s and removed at {REMOVED} s"),
            across: Axis::linear("seconds", 5, SECONDS / 5),
            up: Axis::linear("Mbit/s", 5, MBIT / 5 + 1),
            lines: vec![
                line("background", |[background, _]| background),
                line("target", |[_, target]| target),
                line("total", |[background, target]| background + target),
            ],
        }
    }
}
