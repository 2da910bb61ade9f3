//! weir against itself with one optimisation switched off.

use super::Report;
use crate::contender::Field;
use crate::markdown::{NONE, Table, optional, percent, spread};
use crate::options::{Options, Variant};
use crate::rounds::{self, Series};
use crate::stats::distance;
use crate::verdict::{Comparison, Noise};
use crate::workload::Workload::{self, HttpKept, RoundTrip, TcpDown, TcpUp, Udp, UdpDown};
use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

struct Remedy {
    /// Its name in `WEIR_DISABLE`.
    name: &'static str,
    what: &'static str,
    /// Where it should show.
    workloads: &'static [Workload],
}

const REMEDIES: &[Remedy] = &[
    Remedy { name: "quiet", what: "no needless system calls", workloads: &[HttpKept, RoundTrip] },
    Remedy { name: "batch", what: "offloads, GSO, GRO and `mmsg`", workloads: &[TcpDown, Udp] },
    Remedy { name: "cache", what: "the last-flow cache", workloads: &[Udp] },
    Remedy { name: "splice", what: "no copies", workloads: &[TcpUp, TcpDown] },
    Remedy { name: "template", what: "header templates", workloads: &[UdpDown] },
    Remedy { name: "poll", what: "polling before sleep", workloads: &[RoundTrip, HttpKept] },
];

#[derive(Serialize)]
struct Gain<'a> {
    remedy: &'static str,
    with: &'a Series,
    without: &'a Series,
    comparison: Option<Comparison>,
    noise: Option<Noise>,
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let weir = &field.weirs[0];
    let without = |remedy: &Remedy| {
        weir.variant(Variant { label: label(remedy), variable: "WEIR_DISABLE".into(), value: remedy.name.into() })
    };
    let mut plan = Vec::new();
    for &workload in Workload::value_variants().iter().filter(|workload| options.wants(**workload)) {
        let variants: Vec<_> =
            REMEDIES.iter().filter(|remedy| remedy.workloads.contains(&workload)).map(without).collect();
        if !variants.is_empty() {
            plan.push((workload, [vec![weir.clone(), weir.again()], variants].concat()));
        }
    }
    let results = rounds::run(&plan, field, options)?;

    let mut table =
        Table::new(["remedy", "workload", "with", "without", "speed ratio", "CPU ratio", "noise", "effect on speed"]);
    let mut gains = Vec::new();
    for remedy in REMEDIES {
        for series in &results {
            let Some(without) = series[2..].iter().find(|series| series.contender == label(remedy)) else {
                continue;
            };
            let with = &series[0];
            let (comparison, noise) = (with.against(without), with.noise(&series[1]));
            table.row([
                format!("`{}`: {}", remedy.name, remedy.what),
                with.workload.title().into(),
                with.value_cell(),
                without.value_cell(),
                comparison.map_or(NONE.into(), |comparison| spread(comparison.speed)),
                optional(comparison.and_then(|comparison| comparison.cpu)),
                percent(noise.map(|noise| noise.speed)),
                comparison.zip(noise).map_or(NONE, effect).into(),
            ]);
            gains.push(Gain { remedy: remedy.name, with, without, comparison, noise });
        }
    }
    let markdown = format!(
        "## Remedies\n\nEach is switched off alone with `WEIR_DISABLE`, in {} interleaved rounds of {} s. Ratios are with\n\
         over without, as medians of each round's ratio. Noise is how far weir differs from itself.\n\n{table}",
        options.rounds, options.seconds,
    );
    Ok(Report { markdown, json: json!(gains) })
}

fn label(remedy: &Remedy) -> String {
    format!("without {}", remedy.name)
}

fn effect((comparison, noise): (Comparison, Noise)) -> &'static str {
    match comparison.speed.median {
        ratio if distance(ratio) <= noise.speed => "unresolved",
        1.0.. => "gain",
        _ => "loss",
    }
}
