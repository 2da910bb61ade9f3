//! The speed workloads, for some forms of weir against native networking and some peers.

use crate::contender::{Contender, Field};
use crate::markdown::{NONE, Table, optional, percent, spread};
use crate::options::Options;
use crate::rounds::{self, Series};
use crate::sections::Report;
use crate::verdict::{Comparison, Noise, Verdict};
use crate::workload::Workload;
use anyhow::Result;

use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    TimesBestPeer(f64),
    Milliseconds(f64),
}

pub struct Race<'a> {
    pub title: &'a str,
    pub peers: &'a [Contender],
    /// Never empty.
    pub weirs: &'a [Contender],
    pub workloads: &'a [Workload],
    pub target: fn(Workload) -> Option<Target>,
}

/// Those that load a guest which is already running.
pub const LOADS: [Workload; 6] =
    [Workload::TcpUp, Workload::TcpDown, Workload::Udp, Workload::RoundTrip, Workload::HttpKept, Workload::HttpFresh];

/// The peers' workload that ours is judged against too. They stall or crawl on upload, and beating that
/// would say nothing.
fn yardstick(workload: Workload) -> Workload {
    if workload == Workload::TcpUp { Workload::TcpDown } else { workload }
}

/// One workload's series, by the part that each contender plays.
struct Heat<'a> {
    workload: Workload,
    noise: Option<Noise>,
    peers: &'a [Series],
    weirs: &'a [Series],
}

#[derive(Serialize)]
struct Judgement<'a> {
    workload: Workload,
    contender: &'a str,
    best_peer: Option<&'a str>,
    comparison: Option<Comparison>,
    noise: Option<Noise>,
    target: Option<Target>,
    verdict: Option<Verdict>,
}

pub fn run(race: &Race, field: &Field, options: &Options) -> Result<Report> {
    let native = Contender::native();
    let contenders = [&[native.clone(), native.again()][..], race.peers, race.weirs].concat();
    let plan: Vec<_> = workloads(race, options).into_iter().map(|workload| (workload, contenders.clone())).collect();
    let results = rounds::run(&plan, field, options)?;

    let heats: Vec<_> = results
        .iter()
        .map(|series| {
            let (peers, weirs) = series[2..].split_at(race.peers.len());
            Heat { workload: series[0].workload, noise: series[0].noise(&series[1]), peers, weirs }
        })
        .collect();
    let judgements: Vec<_> = heats
        .iter()
        .flat_map(|heat| heat.weirs.iter().map(|weir| judge(weir, heat, &heats, (race.target)(heat.workload))))
        .collect();

    let labels = || contenders.iter().map(|contender| contender.label.as_str());
    let mut values = Table::new(["workload"].into_iter().chain(labels()));
    let mut cpus = Table::new(["CPU time"].into_iter().chain(labels()));
    for series in &results {
        let workload = series[0].workload;
        values.row([workload.title().into()].into_iter().chain(series.iter().map(Series::value_cell)));
        cpus.row([workload.cpu_title().into()].into_iter().chain(series.iter().map(Series::cpu_cell)));
    }
    let markdown = format!(
        "## {}\n\nMedians of {} interleaved rounds of {} s, with the lowest and highest in brackets.\n\n{values}\
         CPU time is the whole machine's, load programs included. At 100 requests a second it is the run time\n\
         of the lab's processes.\n\n{cpus}\
         Ratios are medians of each round's ratio: more speed and less CPU are better. Upload is judged against\n\
         the peers' better direction. Noise is how far native differs from itself.\n\n{}{}",
        race.title,
        options.rounds,
        options.seconds,
        verdicts(&judgements),
        builds(&heats),
    );
    let series: Vec<_> = results.iter().flatten().collect();
    Ok(Report { markdown, json: json!({"series": series, "judgements": judgements}) })
}

fn workloads(race: &Race, options: &Options) -> Vec<Workload> {
    let all = || race.workloads.iter().copied();
    // UDP download has no target, so it runs only when named.
    let chosen = |workload| options.wants(workload) && (workload != Workload::UdpDown || !options.only.is_empty());
    let needed = |workload| !race.peers.is_empty() && all().any(|other| chosen(other) && yardstick(other) == workload);
    all().filter(|workload| chosen(*workload) || needed(*workload)).collect()
}

fn judge<'a>(weir: &'a Series, heat: &Heat<'a>, heats: &[Heat<'a>], target: Option<Target>) -> Judgement<'a> {
    let peers = heats
        .iter()
        .filter(|other| [heat.workload, yardstick(heat.workload)].contains(&other.workload))
        .flat_map(|other| other.peers);
    let best = peers
        .filter_map(|peer| Some((peer.contender.as_str(), weir.against(peer)?)))
        .min_by(|(_, a), (_, b)| a.speed.median.total_cmp(&b.speed.median));
    let (best_peer, comparison) = best.unzip();

    let verdict = target.and_then(|target| match target {
        _ if !weir.is_complete() => Some(Verdict::Unfinished),
        Target::TimesBestPeer(times) => Some(Verdict::of_ratio(comparison?, times, heat.noise?)),
        Target::Milliseconds(most) => Some(Verdict::of_bound(weir.value()?.median <= most)),
    });
    Judgement {
        workload: heat.workload,
        contender: &weir.contender,
        best_peer,
        comparison,
        noise: heat.noise,
        target,
        verdict,
    }
}

fn verdicts(judgements: &[Judgement]) -> Table {
    let mut table =
        Table::new(["workload", "contender", "best peer", "speed ratio", "CPU ratio", "noise", "target", "verdict"]);
    for judgement in judgements.iter().filter(|it| it.comparison.is_some() || it.verdict.is_some()) {
        table.row([
            judgement.workload.name().into(),
            judgement.contender.into(),
            judgement.best_peer.unwrap_or(NONE).into(),
            judgement.comparison.map_or(NONE.into(), |comparison| spread(comparison.speed)),
            optional(judgement.comparison.and_then(|comparison| comparison.cpu)),
            percent(judgement.noise.map(|noise| noise.speed)),
            match judgement.target {
                Some(Target::TimesBestPeer(times)) => format!("≥ {times:.1}"),
                Some(Target::Milliseconds(most)) => format!("≤ {most} ms"),
                None => NONE.into(),
            },
            judgement.verdict.map_or(NONE, Verdict::text).into(),
        ]);
    }
    table
}

/// Each further binary or variant against the first.
fn builds(heats: &[Heat]) -> Table {
    let mut table = Table::new(["workload", "contender", "against", "speed ratio", "CPU ratio", "noise"]);
    for heat in heats {
        let first = &heat.weirs[0];
        for other in &heat.weirs[1..] {
            let comparison = other.against(first);
            table.row([
                heat.workload.name().into(),
                other.contender.clone(),
                first.contender.clone(),
                comparison.map_or(NONE.into(), |comparison| spread(comparison.speed)),
                optional(comparison.and_then(|comparison| comparison.cpu)),
                percent(heat.noise.map(|noise| noise.speed)),
            ]);
        }
    }
    table
}
