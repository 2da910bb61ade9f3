//! The relays' throughput and jitter beside busy threads, under normal and real-time scheduling.

use super::Report;
use crate::agent::link::Transport;
use crate::agent::stamps::{Arrivals, GAP};
use crate::agent::{DATAGRAM_PAYLOAD, Request};
use crate::clock;
use crate::contender::Field;
use crate::findings::Findings;
use crate::markdown::{figure, optional};
use crate::options::Options;
use crate::plot::{self, Axis, Chart, Line};
use crate::relay::{self, Ends, RealTime, Relay, Stand};
use crate::session::Session;
use crate::stats::Summary;
use crate::testbed::Testbed;
use crate::verdict::Verdict;
use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;

const BUSY: [u8; 6] = [0, 1, 2, 4, 8, 12];
const RELAYS: [Relay; 4] = [Relay::Weir, Relay::Socat, Relay::Plain, Relay::Kernel];
const RELAY_PRIORITY: u8 = 10;
/// The sender and the receiver stand for other machines, which nothing here could hold up.
const LOAD_PRIORITY: u8 = 20;
/// Left out of each run, while the busy threads spread over the cores.
const RAMP: f64 = 0.15;
/// A flat curve keeps this much of its idle throughput, and adds no more than so many µs to its idle jitter.
const LEAST_THROUGHPUT: f64 = 0.98;
const MOST_JITTER_RISE: f64 = 100.0;

struct Load {
    name: &'static str,
    transport: Transport,
    /// Records in a burst: few enough that every relay keeps up on an idle machine.
    burst: usize,
    /// For the plot's axis, in Mbit/s.
    step: u32,
    plot: &'static str,
}

const LOADS: [Load; 2] = [
    Load { name: "UDP", transport: Transport::Udp, burst: 8, step: 100, plot: "relays-udp.svg" },
    Load { name: "TCP", transport: Transport::Tcp, burst: 72, step: 800, plot: "relays-tcp.svg" },
];

/// One relay's runs: for each of [`BUSY`], one for each round.
#[derive(Default, Serialize)]
struct Curve([Vec<Arrivals>; BUSY.len()]);

struct Sweep<'a> {
    field: &'a Field,
    options: &'a Options,
    rounds: usize,
    seconds: f64,
    spinners: Vec<Session>,
    load_priority: Option<u8>,
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let testbed = Testbed::new(field)?;
    let (real_time, remark) = permission(&testbed);
    let spinners = (0..BUSY[BUSY.len() - 1]).map(|_| relay::in_own_session(testbed.lab.host("env")));
    let (rounds, seconds) = (usize::from(options.rounds.div_ceil(2)), f64::from(options.seconds) / 4.0);
    let load_priority = real_time.map(|_| LOAD_PRIORITY);
    let mut sweep =
        Sweep { field, options, rounds, seconds, spinners: spinners.collect::<Result<_>>()?, load_priority };

    let counts = BUSY.map(|count| format!("{count} busy"));
    let header = ["load", "scheduling", "relay"].into_iter().chain(counts.iter().map(String::as_str));
    let mut findings = Findings::new(&header.collect::<Vec<_>>());
    for load in &LOADS {
        let mut columns = Vec::new();
        let schedulings = [("normal", None)].into_iter().chain(real_time.map(|way| ("real-time", Some(way))));
        for (scheduling, real_time) in schedulings {
            eprintln!("contention: {}, {scheduling}", load.name);
            let curves = sweep.measure(load, real_time);
            columns.push(charts(load, scheduling, &curves));
            for (relay, curve) in RELAYS.into_iter().zip(curves) {
                findings.add(&[load.name, scheduling, relay.label()], curve, |curve| {
                    let is_judged = relay == Relay::Weir && real_time.is_some();
                    (curve.cells(), is_judged.then(|| Verdict::of_bound(curve.is_flat())))
                });
            }
        }
        plot::save(&options.plots.join(load.plot), &plot::sheet(&columns))?;
    }
    let [udp, tcp] = LOADS.each_ref().map(Load::offered);
    let method = format!(
        "Each cell has the Mbit/s delivered, and then the jitter in µs, which is the standard deviation of the one-way delay: medians of\n\
         {rounds} interleaved rounds of {seconds} s. The far host offers {udp:.0} Mbit/s of {DATAGRAM_PAYLOAD}-byte datagrams without GSO, or {tcp:.0} Mbit/s on one\n\
         connection, in bursts {:.0} µs apart. The kernel's relay runs in the sender's time, so scheduling does not touch it. Each\n\
         busy thread and each relay has a session of its own, so that the kernel's grouping by session favours none. weir's real-time\n\
         curves should be flat: at least {} % of the idle throughput, and at most {MOST_JITTER_RISE} µs more than the idle jitter.\n\n{remark}",
        GAP * 1e6,
        LEAST_THROUGHPUT * 100.0,
    );
    Ok(findings.report("Relays beside busy threads", &method))
}

/// How real time can be had here, and what the report says about it.
fn permission(testbed: &Testbed) -> (Option<RealTime>, String) {
    if let Err(error) = relay::as_root(testbed, &format!("chrt -f {LOAD_PRIORITY} true")) {
        let remark = format!(
            "**Real time is not permitted here** ({error}). So its target was not measured, and the busy threads hold up\n\
             the sender and the receiver too. Run as root."
        );
        return (None, remark);
    }
    let remark = format!(
        "Real time is `SCHED_FIFO` at priority {RELAY_PRIORITY}. The sender and the receiver always have priority {LOAD_PRIORITY}."
    );
    // Inherited by the labs' users.
    let (limit, needed) = (getrlimit(Resource::Rtprio), u64::from(RELAY_PRIORITY));
    let raise = |bound: Option<u64>| bound.map(|bound| bound.max(needed));
    match setrlimit(Resource::Rtprio, Rlimit { current: raise(limit.current), maximum: raise(limit.maximum) }) {
        Ok(()) => (Some(RealTime::Asked(RELAY_PRIORITY)), remark),
        Err(error) => (
            Some(RealTime::Given(RELAY_PRIORITY)),
            format!(
                "{remark}\n**`--realtime` was not used**, since `ulimit -r` cannot be raised here ({error}).\n\
                 Root set weir's worker with `chrt`, as it did the other relays."
            ),
        ),
    }
}

impl Load {
    /// In Mbit/s.
    fn offered(&self) -> f64 {
        (self.burst * DATAGRAM_PAYLOAD * 8) as f64 / GAP / 1e6
    }
}

impl Sweep<'_> {
    /// The curve of each of [`RELAYS`], or its first failure.
    fn measure(&mut self, load: &Load, real_time: Option<RealTime>) -> [Result<Curve>; RELAYS.len()] {
        let start = |relay: Relay| relay.start(self.field, self.options, load.transport, real_time);
        let mut stands = RELAYS.map(|relay| start(relay).map(|stand| (stand, Curve::default())));
        for round in 0..self.rounds {
            for (point, busy) in BUSY.into_iter().enumerate() {
                for turn in round..round + RELAYS.len() {
                    let slot = &mut stands[turn % RELAYS.len()];
                    let Ok((stand, curve)) = slot else { continue };
                    match self.point(stand, load, busy) {
                        Ok(arrivals) => curve.0[point].push(arrivals),
                        Err(error) => *slot = Err(error.context(format!("beside {busy} busy threads"))),
                    }
                }
            }
        }
        stands.map(|stand| stand.map(|(_, curve)| curve))
    }

    fn point(&mut self, stand: &Stand, load: &Load, busy: u8) -> Result<Arrivals> {
        let Ends { mut sender, mut sink } = stand.ends(self.load_priority)?;
        let (spinners, transport, from) = (&mut self.spinners[..busy.into()], load.transport, clock::now() + RAMP);
        let until = from + self.seconds;
        sink.begin(Request::ReceiveStamps { transport, from, until })?;
        sender.begin(Request::SendStamps { transport, burst: load.burst, until })?;
        spinners.iter_mut().try_for_each(|spinner| spinner.begin(Request::Spin { until }))?;
        spinners.iter_mut().try_for_each(Session::answer::<()>)?;
        sender.answer::<()>()?;
        sink.answer()
    }
}

impl Curve {
    fn medians(&self, pick: fn(&Arrivals) -> Option<f64>) -> [Option<f64>; BUSY.len()] {
        self.0.each_ref().map(|runs| Summary::of(runs.iter().filter_map(pick)).map(|summary| summary.median))
    }

    /// In Mbit/s.
    fn throughputs(&self) -> [Option<f64>; BUSY.len()] {
        self.medians(|run| Some(run.bits_per_second / 1e6))
    }

    /// In µs.
    fn jitters(&self) -> [Option<f64>; BUSY.len()] {
        self.medians(|run| Some(run.jitter? * 1e6))
    }

    fn cells(&self) -> Vec<String> {
        let cell = |(rate, jitter): (Option<f64>, _)| format!("{}, {}", figure(rate.unwrap_or(0.0)), optional(jitter));
        self.throughputs().into_iter().zip(self.jitters()).map(cell).collect()
    }

    fn is_flat(&self) -> bool {
        let holds = |points: [Option<f64>; BUSY.len()], bound: fn(f64, f64) -> bool| {
            points.iter().all(|point| points[0].zip(*point).is_some_and(|(idle, busy)| bound(idle, busy)))
        };
        holds(self.throughputs(), |idle, busy| busy >= idle * LEAST_THROUGHPUT)
            && holds(self.jitters(), |idle, busy| busy <= idle + MOST_JITTER_RISE)
    }
}

/// Throughput, and jitter below it.
fn charts(load: &Load, scheduling: &str, curves: &[Result<Curve>]) -> Vec<Chart> {
    let chart = |what: &str, up, figures: fn(&Curve) -> [Option<f64>; BUSY.len()]| {
        let line = |(relay, curve): (&Relay, &Result<Curve>)| {
            let points = BUSY.into_iter().zip(curve.iter().flat_map(figures));
            Line { label: relay.label(), points: points.filter_map(|(busy, up)| Some((busy.into(), up?))).collect() }
        };
        Chart {
            title: format!("{} {what}, {scheduling} scheduling", load.name),
            across: Axis::linear("busy threads", 2, u32::from(BUSY[BUSY.len() - 1]) / 2),
            up,
            lines: RELAYS.iter().zip(curves).map(line).collect(),
        }
    };
    vec![
        chart("throughput", Axis::linear("Mbit/s delivered", load.step, 6), Curve::throughputs),
        chart("jitter", Axis::decades("deviation of the delay, µs", 5), Curve::jitters),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curve_ending_in(bits_per_second: f64, jitter: Option<f64>) -> Curve {
        let idle = Arrivals { bits_per_second: 100e6, jitter: Some(20e-6), median_delay: None, p99_delay: None };
        let mut curve = Curve(BUSY.map(|_| vec![idle]));
        curve.0[BUSY.len() - 1] = vec![Arrivals { bits_per_second, jitter, ..idle }];
        curve
    }

    #[test]
    fn a_flat_curve_keeps_both_its_throughput_and_its_jitter() {
        assert!(curve_ending_in(99e6, Some(60e-6)).is_flat());
        assert!(!curve_ending_in(90e6, Some(20e-6)).is_flat());
        assert!(!curve_ending_in(100e6, Some(500e-6)).is_flat());
        assert!(!curve_ending_in(100e6, None).is_flat());
    }
}
