//! The most that the relay services carry, beside socat, a plain C relay and the kernel.

use super::Report;
use crate::agent::link::Transport;
use crate::agent::{DATAGRAM_PAYLOAD, Request};
use crate::contender::Field;
use crate::findings::Findings;
use crate::markdown::{NONE, percent, spread};
use crate::options::Options;
use crate::relay::{BUFFER_BYTES, Ends, Relay, Stand};
use crate::stats::{self, Summary};
use crate::timeline::Timeline;
use crate::verdict::Verdict;
use crate::{clock, machine};
use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;

/// Left out of each run.
const RAMP: f64 = 0.1;
/// Each with the least ratio of weir's datagrams to its own.
const PEERS: [(Relay, Option<f64>); 3] = [(Relay::Socat, Some(2.0)), (Relay::Plain, Some(1.0)), (Relay::Kernel, None)];
/// weir, the peers, and the C relay again, which shows the noise.
const RELAYS: [Relay; 5] = [Relay::Weir, PEERS[0].0, PEERS[1].0, PEERS[2].0, Relay::Plain];

#[derive(Clone, Copy)]
enum Load {
    Datagrams { gso: bool },
    Connection,
}

const LOADS: [(&str, Load); 3] = [
    ("UDP, sent with GSO, kpackets/s", Load::Datagrams { gso: true }),
    ("UDP, sent without GSO, kpackets/s", Load::Datagrams { gso: false }),
    ("TCP, Gbit/s", Load::Connection),
];

/// Rates are in the unit of the load's name. CPU is in ns a datagram, or in ms a GB.
#[derive(Clone, Copy, Serialize)]
struct Sample {
    offered: Option<f64>,
    delivered: f64,
    relay_cpu: f64,
    machine_cpu: f64,
}

#[derive(Serialize)]
struct Figures {
    rounds: Vec<Sample>,
    /// What weir delivered over what this relay did.
    ratio: Option<Summary>,
    noise: Option<f64>,
}

pub fn run(field: &Field, options: &Options) -> Report {
    let seconds = f64::from(options.seconds) / 4.0;
    let mut findings = Findings::new(&[
        "load",
        "relay",
        "offered",
        "delivered",
        "relay's CPU",
        "machine's CPU",
        "weir's ratio",
        "noise",
        "target",
    ]);
    for (name, load) in LOADS {
        let series = measure(field, options, load, seconds);
        let [weir, _, plain, _, again] = series
            .each_ref()
            .map(|rounds| rounds.iter().flatten().map(|sample| Some(sample.delivered)).collect::<Vec<_>>());
        let noise = stats::noise(&stats::ratios(&plain, &again));
        for ((relay, target), rounds) in [(Relay::Weir, None)].into_iter().chain(PEERS).zip(series) {
            let target = target.filter(|_| matches!(load, Load::Datagrams { .. }));
            let figures = rounds.map(|rounds| {
                let own: Vec<_> = rounds.iter().map(|sample| Some(sample.delivered)).collect();
                let ratio = Summary::of(stats::ratios(&weir, &own)).filter(|_| relay != Relay::Weir);
                Figures { rounds, ratio, noise: ratio.and(noise) }
            });
            findings.add(&[name, relay.label()], figures, |figures| judge(figures, relay, target));
        }
    }
    let method = format!(
        "The far host floods a port of the host, whose relay sends it all back to the far host: datagrams of {DATAGRAM_PAYLOAD} bytes, or one\n\
         connection. Medians of {} interleaved rounds of {seconds} s. The sender uses `sendmmsg`, and the receiver `recvmmsg` and GRO. They share\n\
         the machine with the relay, and where it delivers all that is offered, the sender is the limit. A sender's GSO reaches the\n\
         relay whole, as if a network card had done GRO. socat and the C relay go one way, with socket buffers of {} MiB. The kernel's\n\
         relay is nftables' DNAT and masquerade, and runs in the sender's time. CPU is in ns a datagram delivered, or in ms a GB.\n\
         Noise is how far the C relay differs from itself.",
        options.rounds,
        BUFFER_BYTES >> 20
    );
    findings.report("Relays", &method)
}

fn judge(figures: &Figures, relay: Relay, target: Option<f64>) -> (Vec<String>, Option<Verdict>) {
    let Figures { rounds, ratio, noise } = figures;
    let cell = |summary: Option<Summary>| summary.map_or(NONE.into(), spread);
    let column = |pick: &dyn Fn(&Sample) -> Option<f64>| cell(Summary::of(rounds.iter().filter_map(pick)));
    let cells = vec![
        column(&|sample| sample.offered),
        column(&|sample| Some(sample.delivered)),
        column(&|sample| (relay != Relay::Kernel).then_some(sample.relay_cpu)),
        column(&|sample| Some(sample.machine_cpu)),
        cell(*ratio),
        percent(*noise),
        target.map_or(NONE.into(), |target| format!("> {target}")),
    ];
    let verdict = |target: f64| match (ratio, noise) {
        (Some(ratio), Some(noise)) => Verdict::of_cost(ratio.median.recip(), target.recip(), *noise),
        _ => Verdict::Unfinished,
    };
    (cells, target.map(verdict))
}

/// The rounds of each of [`RELAYS`], or its first failure.
fn measure(field: &Field, options: &Options, load: Load, seconds: f64) -> [Result<Vec<Sample>>; RELAYS.len()] {
    let transport = if matches!(load, Load::Connection) { Transport::Tcp } else { Transport::Udp };
    let mut stands = RELAYS.map(|relay| relay.start(field, options, transport, None).map(|stand| (stand, Vec::new())));
    for round in 0..usize::from(options.rounds) {
        for turn in round..round + RELAYS.len() {
            let slot = &mut stands[turn % RELAYS.len()];
            let Ok((stand, samples)) = slot else { continue };
            match flood(stand, load, seconds) {
                Ok(sample) => samples.push(sample),
                Err(error) => *slot = Err(anyhow!("in round {}: {error:#}", round + 1)),
            }
        }
    }
    stands.map(|stand| stand.map(|(_, samples)| samples))
}

fn flood(stand: &mut Stand, load: Load, seconds: f64) -> Result<Sample> {
    let Ends { mut sender, mut sink } = stand.ends(None)?;
    let from = clock::now() + RAMP;
    let until = from + seconds;
    let (receive, send) = match load {
        Load::Datagrams { gso } => (Request::CountFlood { from, until }, Request::Flood { gso, until }),
        Load::Connection => (Request::Receive { until }, Request::Send { until }),
    };
    sink.begin(receive)?;
    sender.begin(send)?;
    let mut spent_at = |time| {
        clock::sleep_until(time);
        anyhow::Ok((stand.testbed.observer.ask::<f64>(Request::ContendersCpu)?, machine::busy_seconds()?))
    };
    let (before, after) = (spent_at(from)?, spent_at(until)?);
    let offered = sender.answer::<Option<f64>>().context("the sender failed")?.map(|rate| rate / 1e3);
    // `work` is what a second delivers, in the unit that turns CPU seconds into ns a datagram or ms a GB.
    let (delivered, work) = match load {
        Load::Datagrams { .. } => sink.answer().map(|rate: f64| (rate / 1e3, rate / 1e9))?,
        Load::Connection => {
            let gigabits = sink.answer::<Timeline>()?.mean_rate(from, until) / 1e9;
            (gigabits, gigabits / 8.0 / 1e3)
        }
    };
    ensure!(delivered > 0.0, "nothing was delivered");
    let each = |cpu_seconds: f64| cpu_seconds / seconds / work;
    Ok(Sample { offered, delivered, relay_cpu: each(after.0 - before.0), machine_cpu: each(after.1 - before.1) })
}
