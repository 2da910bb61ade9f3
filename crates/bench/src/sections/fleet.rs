//! Three hosts that share a rate through etcd, while the demand moves between them.

use super::Report;
use crate::agent::Request;
use crate::contender::Field;
use crate::findings::Findings;
use crate::markdown::figure;
use crate::session::Session;
use crate::testbed::{Testbed, bench_path, weir_path};
use crate::timeline::Timeline;
use crate::transfer::TCP_PAYLOAD;
use crate::verdict::Verdict;
use crate::{clock, etcd};
use anyhow::Result;
use netweir_lab::{ETCD, Process};
use serde::Serialize;

const TOTAL: f64 = 60e6;
const PHASE: f64 = 8.0;
const WINDOW: f64 = 0.25;
const MOST_SECONDS: f64 = 2.0;
const TOLERANCE: f64 = 0.05;
/// The hosts that send in each phase.
type Phases = &'static [&'static [u8]];

#[derive(Serialize)]
struct Figures {
    /// Until each sender has its share.
    seconds: f64,
    /// Of the total: from `MOST_SECONDS` on, and in the busiest second of the whole phase.
    mean: f64,
    peak: f64,
}

pub fn run(field: &Field) -> Report {
    let mut findings =
        Findings::new(&["script", "hosts that send", "follows in, s", "sum, of the total", "busiest second"]);
    let plans: [(&str, &str, Phases); 2] =
        [("even.js", etcd::EVEN, &[&[1, 2, 3]]), ("demand.js", etcd::DEMAND, &[&[1], &[1, 2], &[3], &[1, 2, 3], &[2]])];
    for (name, source, phases) in plans {
        let timelines = measure(field, source, phases).map_err(|error| format!("{error:#}"));
        for (index, senders) in phases.iter().enumerate() {
            let judged = timelines.as_ref().map(|(start, all)| judge(all, start + PHASE * index as f64, senders));
            let case = senders.iter().map(u8::to_string).collect::<Vec<_>>().join(" and ");
            findings.add(
                &[name, &case],
                judged.map_err(|error| anyhow::anyhow!("{error}")),
                |&Figures { seconds, mean, peak }| {
                    let held = seconds <= MOST_SECONDS && (mean - 1.0).abs() <= TOLERANCE && peak <= 1.0 + TOLERANCE;
                    (vec![figure(seconds), figure(mean), figure(peak)], Some(Verdict::of_bound(held)))
                },
            );
        }
    }
    let method = format!(
        "Three hosts, each with its own server, share {} Mbit/s through a real etcd. Each row is a phase of {PHASE} s, in which those\n\
         hosts upload all that they can. A shift has been followed once each sender's rate, over {WINDOW} s and over the rest of the phase, is within a\n\
         tenth of its share. The targets are {MOST_SECONDS} s, a sum within {} % of the total after that, and no second more than that above it.",
        TOTAL / 1e6,
        TOLERANCE * 100.0
    );
    findings.report("Fleets", &method)
}

fn judge(timelines: &[Timeline], start: f64, senders: &[u8]) -> Figures {
    let share = |timeline: &Timeline, from: f64, to: f64| timeline.plain_rate(from, to) / (TOTAL * TCP_PAYLOAD);
    let sum = |from, to| timelines.iter().map(|timeline| share(timeline, from, to)).sum::<f64>();
    let starts =
        |length: f64| (0..).map(move |step| f64::from(step) * 0.05).take_while(move |time| time + length <= PHASE);
    let have_their_shares = |from, to| {
        let own = |&host: &u8| share(&timelines[usize::from(host) - 1], start + from, start + to);
        senders.iter().map(own).all(|own| (own * senders.len() as f64 - 1.0).abs() <= 0.1)
    };
    let has_followed = |&time: &f64| have_their_shares(time, time + WINDOW) && have_their_shares(time, PHASE);
    Figures {
        seconds: starts(WINDOW).find(has_followed).map_or(PHASE, |time| time + WINDOW),
        mean: sum(start + MOST_SECONDS, start + PHASE),
        peak: starts(1.0).map(|time| sum(start + time, start + time + 1.0)).fold(0.0, f64::max),
    }
}

/// When the first phase began, and what came from each host.
fn measure(field: &Field, source: &str, phases: Phases) -> Result<(f64, Vec<Timeline>)> {
    let (mut testbed, weir) = (Testbed::new(field)?, weir_path(0));
    etcd::start(&testbed)?;
    std::fs::write(testbed.lab.path("script.js"), source)?;
    let (mut scripts, mut links) = (Vec::new(), Vec::new());
    for host in 1..=3 {
        testbed.lab.add_host(host)?;
        Process::run(testbed.lab.on_host(host, &weir).args(["vif", "add", "/f"]))?.succeeded()?;
        let script = ["script", "--etcd", ETCD, "script.js", "/f", &format!("{TOTAL}bit")];
        scripts.push(Process::spawn(testbed.lab.on_host(host, &weir).args(script))?);
        let mut command = testbed.lab.on_host(host, &weir);
        command.args(["run", "--vif", "/f", "--", &bench_path(), "agent"]);
        let (mut guest, (mut far, address), until) =
            (Session::start(command)?, testbed.another_far()?, clock::now() + 10.0);
        far.tell(Request::Listen { address })?;
        guest.ask::<usize>(Request::Connect { server: address, count: phases.len(), until })?;
        far.tell(Request::Accept { count: phases.len(), until })?;
        links.push((host, guest, far));
    }
    let start = clock::now() + 2.0;
    for (host, guest, far) in &mut links {
        // A connection for each phase, which is silent if the host is.
        let span = |(index, senders): (usize, &&[u8])| {
            let from = start + PHASE * index as f64;
            (from, if senders.contains(host) { from + PHASE } else { from })
        };
        far.begin(Request::Receive { until: start + PHASE * phases.len() as f64 })?;
        guest.begin(Request::SendDuring { spans: phases.iter().enumerate().map(span).collect() })?;
    }
    Ok((start, links.iter_mut().map(|(_, _, far)| far.answer()).collect::<Result<_>>()?))
}
