//! The round trip of a light flow while bulk flows saturate the root.

use super::Report;
use crate::agent::Request;
use crate::agent::link::{Direction, Transport};
use crate::agent::probes::Probes;
use crate::agent::services::Service;
use crate::clock;
use crate::contender::Field;
use crate::findings::Findings;
use crate::markdown::figure;
use crate::testbed::Testbed;
use crate::transfer::{TCP_PAYLOAD, Transfer};
use crate::verdict::Verdict;
use anyhow::Result;
use serde::Serialize;

const ROOT_MBIT: f64 = 20.0;
const MOST_RISE_MS: f64 = 2.0;
/// A root that is less full than this proves nothing.
const LEAST_USE: f64 = 0.9;
const CONNECTIONS: usize = 4;
const GAP: f64 = 0.004;
const SECONDS: f64 = 4.0;
const RAMP: f64 = 1.0;

#[derive(Serialize)]
struct Figures {
    idle_p99_ms: f64,
    saturated_median_ms: f64,
    saturated_p99_ms: f64,
    /// Up and down.
    root_used: [f64; 2],
}

pub fn run(field: &Field) -> Report {
    let mut findings = Findings::new(&[
        "light flow",
        "protocol",
        "idle p99, ms",
        "saturated median, ms",
        "saturated p99, ms",
        "rise, ms",
        "root used up, down, %",
    ]);
    for (name, vif, has_target) in [("`--priority 1`", "/call", true), ("in the bulk flows' VIF", "/bulk", false)] {
        for transport in Transport::BOTH {
            findings.add(&[name, transport.name()], measure(field, vif, transport), |figures| {
                let (rise, [up, down]) = (figures.saturated_p99_ms - figures.idle_p99_ms, figures.root_used);
                let times = [figures.idle_p99_ms, figures.saturated_median_ms, figures.saturated_p99_ms, rise];
                let used = format!("{:.1}, {:.1}", up * 100.0, down * 100.0);
                let verdict = Verdict::of_bound(rise < MOST_RISE_MS && up.min(down) >= LEAST_USE);
                (times.map(figure).into_iter().chain([used]).collect(), has_target.then_some(verdict))
            });
        }
    }
    let method = format!(
        "A probe leaves every {} ms for {SECONDS} s, through a root of {ROOT_MBIT} Mbit/s: idle, and then saturated in both\n\
         directions at once by {CONNECTIONS} TCP connections each. A priority flow's 99th percentile should rise by less than {MOST_RISE_MS} ms.",
        GAP * 1e3,
    );
    findings.report("Priority", &method)
}

fn measure(field: &Field, vif: &str, transport: Transport) -> Result<Figures> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    let tree = format!("weir vif set / --rate {ROOT_MBIT}mbit; weir vif add /call --priority 1; weir vif add /bulk");
    testbed.script(weir, &tree)?;
    let server = testbed.serve(Service::Echo)?;
    let mut prober = testbed.guest(&weir.with(&format!("--vif {vif}")))?;
    let mut probe = |until| prober.ask::<Probes>(Request::Probe { server, transport, gap: GAP, until });
    let [up, down] =
        Direction::BOTH.map(|way| Transfer::open(&mut testbed, &weir.with("--vif /bulk"), way, CONNECTIONS));
    let (mut up, mut down) = (up?, down?);

    let idle = probe(clock::now() + SECONDS)?;
    let from = clock::now() + RAMP;
    let until = from + SECONDS;
    up.begin(until)?;
    down.begin(until)?;
    let saturated = probe(until)?;
    Ok(Figures {
        idle_p99_ms: idle.percentile_ms(.., 99)?,
        saturated_median_ms: saturated.percentile_ms(from.., 50)?,
        saturated_p99_ms: saturated.percentile_ms(from.., 99)?,
        root_used: [up.end()?, down.end()?].map(|got| got.mean_rate(from, until) / TCP_PAYLOAD / (ROOT_MBIT * 1e6)),
    })
}
