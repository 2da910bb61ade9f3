//! What 1000 hosts cost etcd. The scripts and etcd are real; the hosts' traffic is simulated.

use super::Report;
use crate::contender::Field;
use crate::etcd;
use crate::findings::Findings;
use crate::markdown::figure;
use crate::testbed::{Testbed, weir_path};
use anyhow::{Context, Result, ensure};
use netweir_lab::{ETCD, Process};
use serde::Serialize;
use std::time::{Duration, SystemTime};

const HOSTS: u32 = 1000;
/// So many leave a small machine time to spare.
const FEWER: u32 = 250;
const TOTAL: f64 = 10e9;
/// In milliseconds.
const PERIOD: u32 = 15_000;
const PERIODS: u32 = 2;
/// Hosts come in groups, since each arrival is news for all who are there.
const GROUP: u32 = 50;
/// What this machine is given to tell one host of another.
const NEWS: Duration = Duration::from_micros(150);
const MOST_SECONDS_TO_JOIN: u32 = 120;

#[derive(Serialize)]
struct Figures {
    writes: f64,
    events: f64,
    kilobytes: f64,
    cores: f64,
    megabytes: f64,
    /// How often a script found etcd too slow to answer, also while they joined.
    outages: f64,
    /// After a shift, until the sum stays within 5 % of the total. The slowest.
    seconds: f64,
}

pub fn run(field: &Field) -> Report {
    let mut findings = Findings::new(&[
        "script",
        "hosts",
        "writes/s",
        "events/s",
        "kB/s sent",
        "etcd's cores",
        "etcd's MB",
        "time-outs",
        "follows in, s",
    ]);
    for (name, source, hosts) in
        [("demand.js", etcd::DEMAND, FEWER), ("demand.js", etcd::DEMAND, HOSTS), ("even.js", etcd::EVEN, HOSTS)]
    {
        let shifts = name == "demand.js";
        findings.add(&[name, &hosts.to_string()], measure(field, source, hosts, shifts), |it| {
            let cells = [it.writes, it.events, it.kilobytes, it.cores, it.megabytes, it.outages]
                .into_iter()
                .chain(shifts.then_some(it.seconds));
            (cells.map(figure).collect(), None)
        });
    }
    let method = format!(
        "A `weir script` process for each host and one etcd, all on this machine, with simulated VIFs and leases of 30 s. Every {} s,\n\
         another tenth of the hosts wants all of {} Gbit/s. The figures are etcd's own, over {PERIODS} such shifts after all have joined.\n\
         To spare the machine, all hosts but the leader read their counters once a second, and not five times.",
        PERIOD / 1000,
        TOTAL / 1e9
    );
    findings.report("A thousand hosts", &method)
}

fn milliseconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() * 1e3
}

fn sleep_until(time: f64) {
    std::thread::sleep(Duration::from_secs_f64((time - milliseconds()).max(0.0) / 1e3));
}

/// Each change's time, host and rate, in order.
fn changes(testbed: &Testbed) -> Result<Vec<[f64; 3]>> {
    let text = std::fs::read_to_string(testbed.lab.path("rates"))?;
    let numbers =
        |line: &str| line.split(' ').map(|word| word.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok();
    let mut changes: Vec<[f64; 3]> = text.lines().filter_map(numbers).collect();
    changes.sort_by(|a, b| a[0].total_cmp(&b[0]));
    Ok(changes)
}

/// The seconds after `start` until the rates of the hosts that `count` stay within 5 % of the total, up to `end`.
fn settling(changes: &[[f64; 3]], [start, end]: [f64; 2], counts: impl Fn(f64) -> bool) -> f64 {
    let (mut rates, mut sum, mut settled) = (std::collections::HashMap::new(), 0.0, start);
    let is_off = |sum: f64| (sum / TOTAL - 1.0).abs() > 0.05;
    for &[time, host, rate] in changes.iter().filter(|change| change[0] < end && counts(change[1])) {
        settled = if is_off(sum) { settled.max(time) } else { settled };
        sum += rate - rates.insert(host.to_bits(), rate).unwrap_or(0.0);
    }
    ((if is_off(sum) { end } else { settled }) - start) / 1e3
}

fn measure(field: &Field, source: &str, hosts: u32, shifts: bool) -> Result<Figures> {
    let testbed = Testbed::new(field)?;
    etcd::start(&testbed)?;
    std::fs::write(testbed.lab.path("script.js"), [include_str!("simulated.js"), source].concat())?;
    let script =
        format!("{} script --etcd {ETCD} --lease 30s script.js /f {TOTAL}bit fleet $host {PERIOD}", weir_path(0));
    // The leader comes alone.
    for (first, last) in [(0, 0)]
        .into_iter()
        .chain((1..hosts).step_by(GROUP as usize).map(|first| (first, hosts.min(first + GROUP) - 1)))
    {
        let joined = "$(cut -d' ' -f2 rates | sort -u | wc -l)";
        let line = format!(
            "touch rates; for host in $(seq {first} {last}); do {script} >>rates 2>>errors & done; until [ {joined} -gt {last} ]; do sleep 0.5; done"
        );
        Process::spawn(testbed.lab.host("sh").args(["-ec", &line]))?
            .finish(Duration::from_secs(MOST_SECONDS_TO_JOIN.into()))?
            .succeeded()?;
        std::thread::sleep(NEWS * first * GROUP);
    }
    let period = f64::from(PERIOD);
    let start = (milliseconds() / period + 0.5).ceil() * period;
    let end = start + period * f64::from(PERIODS);
    sleep_until(start - 200.0);
    let before = etcd::metrics(&testbed)?;
    sleep_until(end - 200.0);
    let (after, changes) = (etcd::metrics(&testbed)?, changes(&testbed)?);
    let outages = std::fs::read_to_string(testbed.lab.path("errors"))?.matches("cannot use etcd").count() as f64;
    ensure!(shifts || settling(&changes, [start, end], |_| true) == 0.0, "the shares do not add up");

    let now = |name: &str| after.get(name).copied().with_context(|| format!("etcd has no metric {name}"));
    let growth =
        |name: &str| Ok::<_, anyhow::Error>((now(name)? - before.get(name).unwrap_or(&0.0)) * 1e3 / (end - start));
    let follow =
        |from: f64| settling(&changes, [from, from + period - 200.0], |host| host % 10.0 == from / period % 10.0);
    Ok(Figures {
        outages,
        writes: growth("etcd_mvcc_put_total")?,
        events: growth("etcd_debugging_mvcc_events_total")?,
        kilobytes: growth("etcd_network_client_grpc_sent_bytes_total")? / 1e3,
        cores: growth("process_cpu_seconds_total")?,
        megabytes: now("process_resident_memory_bytes")? / 1e6,
        seconds: (0..PERIODS).map(|shift| follow(start + period * f64::from(shift))).fold(0.0, f64::max),
    })
}
