//! How closely `--delay` is kept.

use super::Report;
use crate::agent::Request;
use crate::agent::link::Transport;
use crate::agent::probes::Probes;
use crate::agent::services::Service;
use crate::clock;
use crate::contender::Field;
use crate::findings::Findings;
use crate::testbed::Testbed;
use crate::verdict::Verdict;
use anyhow::Result;
use serde::Serialize;

const DELAYS_MS: [f64; 4] = [0.25, 1.0, 10.0, 100.0];
const MOST_ERROR_MS: f64 = 0.2;
/// No delay is a multiple of it, so that one probe does not wake the worker for another.
const GAP: f64 = 0.0073;
const SECONDS: f64 = 1.5;

/// Round trips.
#[derive(Serialize)]
struct Figures {
    plain_median_ms: f64,
    median_ms: f64,
    p99_ms: f64,
}

pub fn run(field: &Field) -> Report {
    let mut findings = Findings::new(&[
        "delay, ms",
        "protocol",
        "round trip without, ms",
        "with, ms",
        "error each way, ms",
        "at the 99th percentile, ms",
    ]);
    for delay in DELAYS_MS {
        for transport in Transport::BOTH {
            findings.add(&[&delay.to_string(), transport.name()], measure(field, delay, transport), |figures| {
                let error = |round_trip: f64| (round_trip - figures.plain_median_ms) / 2.0 - delay;
                let times = [figures.plain_median_ms, figures.median_ms].map(|time| format!("{time:.3}"));
                let errors = [figures.median_ms, figures.p99_ms].map(|time| format!("{:+.3}", error(time)));
                ([times, errors].concat(), Some(Verdict::of_bound(error(figures.median_ms).abs() <= MOST_ERROR_MS)))
            });
        }
    }
    let method = format!(
        "Median round trips of probes, for {SECONDS} s without `--delay` and {SECONDS} s with it. The error is half of their\n\
         difference, less the delay. Its target is {MOST_ERROR_MS} ms at most."
    );
    findings.report("Delay", &method)
}

fn measure(field: &Field, delay_ms: f64, transport: Transport) -> Result<Figures> {
    let mut testbed = Testbed::new(field)?;
    let server = testbed.serve(Service::Echo)?;
    let probe = |flags: &str| {
        let mut guest = testbed.guest(&field.weirs[0].with(flags))?;
        // Five round trips open the flow, and its window.
        let from = clock::now() + 10.0 * delay_ms / 1e3;
        let probes: Probes = guest.ask(Request::Probe { server, transport, gap: GAP, until: from + SECONDS })?;
        anyhow::Ok((probes.percentile_ms(from.., 50)?, probes.percentile_ms(from.., 99)?))
    };
    let (plain_median_ms, _) = probe("")?;
    let (median_ms, p99_ms) = probe(&format!("--delay {}us", delay_ms * 1e3))?;
    Ok(Figures { plain_median_ms, median_ms, p99_ms })
}
