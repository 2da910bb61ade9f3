//! What a contender costs while nothing moves.

use super::Report;
use crate::agent::Request;
use crate::agent::processes::{Process, cpu_between};
use crate::agent::services::Service;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::machine::KernelMemory;
use crate::markdown::{NONE, Table, figure};
use crate::options::Options;
use crate::testbed::Testbed;
use crate::verdict::Verdict;
use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use std::collections::BTreeSet;

const MOST_IDLE_BYTES: f64 = 10e6;
const MOST_BYTES_PER_CONNECTION: f64 = 2e3;
/// "No CPU": less than `top` could show, 0.02 % of a core, which leaves room for a heartbeat.
const MOST_IDLE_CPU_SECONDS: f64 = 0.001;
const IDLE_SECONDS: f64 = 5.0;
const SETTLE: f64 = 1.0;
const CONNECT_LIMIT: f64 = 40.0;
const TOUCH_LIMIT: f64 = 20.0;

#[derive(Serialize)]
struct Idle {
    processes: usize,
    pss_bytes: f64,
    cpu_seconds: f64,
}

/// What idle connections add.
#[derive(Serialize)]
struct Growth {
    connections: usize,
    pss_bytes_each: f64,
    slab_bytes_each: f64,
    tcp_buffer_bytes_each: f64,
    pipes: usize,
}

#[derive(Serialize)]
struct Row<'a> {
    contender: &'a str,
    idle: Result<Idle, String>,
    growth: Result<Growth, String>,
    verdict: Option<Verdict>,
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let count = usize::from(options.connections);
    let native = Contender::native();
    let mut rows = Vec::new();
    // The peers go last: one that stalls leaves sockets that the kernel frees only much later.
    for contender in [&native].into_iter().chain(&field.weirs).chain(&field.peers) {
        eprintln!("memory: {}", contender.label);
        let text = |error| format!("{error:#}");
        let (idle, growth) = (idle(field, contender).map_err(text), growth(field, contender, count).map_err(text));
        let verdict = contender.weir_program().map(|_| match (&idle, &growth) {
            (Ok(idle), Ok(growth)) if growth.connections == count => Verdict::of_bound(
                idle.pss_bytes <= MOST_IDLE_BYTES
                    && idle.cpu_seconds <= MOST_IDLE_CPU_SECONDS
                    && growth.pss_bytes_each <= MOST_BYTES_PER_CONNECTION,
            ),
            _ => Verdict::Unfinished,
        });
        rows.push(Row { contender: &contender.label, idle, growth, verdict });
    }

    let mut table = Table::new([
        "contender",
        "processes",
        "idle PSS, MB",
        &format!("CPU in {IDLE_SECONDS} idle s, ms"),
        "connections",
        "PSS, kB each",
        "kernel slab, kB each",
        "TCP buffers, kB each",
        "pipes added",
        "verdict",
    ]);
    rows.iter().for_each(|row| table.row(row.cells()));
    let markdown = format!(
        "## Memory\n\nPSS and CPU are those of all of a contender's processes. The targets are {} MB, no CPU (at most {} ms),\n\
         and {} kB for each of {count} idle connections that have carried a byte each way. The kernel's figures are the\n\
         whole machine's, so they include both ends' sockets, as the native row shows; an empty pipe is all slab.\n\n{table}",
        MOST_IDLE_BYTES / 1e6,
        MOST_IDLE_CPU_SECONDS * 1e3,
        MOST_BYTES_PER_CONNECTION / 1e3,
    );
    Ok(Report { markdown, json: json!(rows) })
}

fn idle(field: &Field, contender: &Contender) -> Result<Idle> {
    let mut testbed = Testbed::new(field)?;
    let fixtures = testbed.processes()?;
    let _guest = testbed.guest(contender)?;
    clock::sleep(SETTLE);
    let before = contenders_processes(&mut testbed, &fixtures)?;
    if !before.is_empty() {
        clock::sleep(IDLE_SECONDS);
    }
    let after = contenders_processes(&mut testbed, &fixtures)?;
    Ok(Idle { processes: after.len(), pss_bytes: pss(&after)?, cpu_seconds: cpu_between(&before, &after) })
}

fn growth(field: &Field, contender: &Contender, count: usize) -> Result<Growth> {
    await_steady_slab()?;
    let mut testbed = Testbed::new(field)?;
    let server = testbed.serve(Service::Echo)?;
    let fixtures = testbed.processes()?;
    let mut guest = testbed.guest(contender)?;
    let mut snapshot = || {
        clock::sleep(SETTLE);
        anyhow::Ok((KernelMemory::read()?, contenders_processes(&mut testbed, &fixtures)?))
    };
    let (kernel_before, before) = snapshot()?;
    let connections: usize = guest.ask(Request::Connect { server, count, until: clock::now() + CONNECT_LIMIT })?;
    // Proves that each reaches the server, and makes the contender allocate what it puts off.
    guest.tell(Request::Touch { until: clock::now() + TOUCH_LIMIT })?;
    let (kernel_after, after) = snapshot()?;

    let each = |bytes: f64| bytes / connections as f64;
    let pipes =
        |processes: &[Process]| processes.iter().flat_map(|process| &process.pipes).collect::<BTreeSet<_>>().len();
    Ok(Growth {
        connections,
        pss_bytes_each: each(pss(&after)? - pss(&before)?),
        slab_bytes_each: each(kernel_after.slab - kernel_before.slab),
        tcp_buffer_bytes_each: each(kernel_after.tcp_buffers - kernel_before.tcp_buffers),
        pipes: pipes(&after).saturating_sub(pipes(&before)),
    })
}

/// The kernel frees an earlier run's sockets in the background, which would hide this run's.
pub fn await_steady_slab() -> Result<()> {
    const STEADY_BYTES: f64 = 500e3;
    const MOST_WAITS: usize = 15;
    for _ in 0..MOST_WAITS {
        let before = KernelMemory::read()?.slab;
        clock::sleep(SETTLE);
        if (KernelMemory::read()?.slab - before).abs() < STEADY_BYTES {
            break;
        }
    }
    Ok(())
}

/// All that have appeared beside the lab's `fixtures` and are not load, whatever they execute.
fn contenders_processes(testbed: &mut Testbed, fixtures: &[Process]) -> Result<Vec<Process>> {
    let mut processes = testbed.processes()?;
    processes.retain(|process| !process.is_load && fixtures.iter().all(|fixture| fixture.pid != process.pid));
    Ok(processes)
}

pub fn pss(processes: &[Process]) -> Result<f64> {
    let sum = processes.iter().try_fold(0.0, |sum, process| Some(sum + process.pss_bytes?));
    sum.context("cannot read a process's memory; run as root")
}

impl Row<'_> {
    fn cells(&self) -> Vec<String> {
        let failed = |error, width: usize| [vec![format!("fails: {error}")], vec![NONE.into(); width - 1]].concat();
        let idle = match &self.idle {
            Ok(idle) => vec![idle.processes.to_string(), figure(idle.pss_bytes / 1e6), figure(idle.cpu_seconds * 1e3)],
            Err(error) => failed(error, 3),
        };
        let growth = match &self.growth {
            Ok(growth) => vec![
                growth.connections.to_string(),
                figure(growth.pss_bytes_each / 1e3),
                figure(growth.slab_bytes_each / 1e3),
                figure(growth.tcp_buffer_bytes_each / 1e3),
                growth.pipes.to_string(),
            ],
            Err(error) => failed(error, 5),
        };
        [vec![self.contender.into()], idle, growth, vec![self.verdict.map_or(NONE, Verdict::text).into()]].concat()
    }
}
