//! How closely `--rate` is kept: at the receiving application, and on the real link.

use super::Report;
use crate::agent::link::{Direction, Transport};
use crate::agent::{DATAGRAM_PAYLOAD, Request};
use crate::clock;
use crate::contender::{Contender, Field};
use crate::markdown::{NONE, Table, figure};
use crate::options::Options;
use crate::session::Session;
use crate::testbed::{Testbed, server_address};
use crate::timeline::Timeline;
use crate::verdict::Verdict;
use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use std::ops::RangeInclusive;
use std::time::Duration;

pub const GOODPUT_PERCENT: RangeInclusive<f64> = 94.0..=101.0;
pub const MOST_LINK_PERCENT: f64 = 105.0;
/// Seconds that are left out: a connection's first window cannot be slowed.
const RAMP: f64 = 1.0;
const SETUP_LIMIT: f64 = 20.0;
/// Up to this rate cases take so little CPU that all of one rate run at once.
const LIGHT_BITS: f64 = 8e6;

#[derive(Clone, Copy, Serialize)]
struct Rate {
    name: &'static str,
    bits: f64,
    /// Longer at low rates, where a few packets are a large share of a second.
    seconds: f64,
    #[serde(skip)]
    with_udp: bool,
}

const RATES: [Rate; 5] = [
    Rate { name: "256kbit", bits: 256e3, seconds: 21.0, with_udp: false },
    Rate { name: "1mbit", bits: 1e6, seconds: 11.0, with_udp: false },
    Rate { name: "8mbit", bits: 8e6, seconds: 7.0, with_udp: true },
    Rate { name: "100mbit", bits: 100e6, seconds: 5.0, with_udp: true },
    Rate { name: "1gbit", bits: 1e9, seconds: 5.0, with_udp: false },
];

pub fn names() -> [&'static str; RATES.len()] {
    RATES.map(|rate| rate.name)
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Load {
    Tcp {
        connections: usize,
        round_trip_ms: u64,
    },
    /// Offered at twice the rate.
    Udp,
}

const ONE: Load = Load::Tcp { connections: 1, round_trip_ms: 0 };
const MANY: Load = Load::Tcp { connections: 50, round_trip_ms: 50 };

#[derive(Clone, Copy, Serialize)]
struct Case {
    rate: Rate,
    load: Load,
    direction: Direction,
}

/// In percent of the rate.
#[derive(Clone, Copy, Serialize)]
struct Shares {
    goodput: f64,
    link_mean: f64,
    link_worst_second: f64,
}

#[derive(Serialize)]
struct Row<'a> {
    contender: &'a str,
    #[serde(flatten)]
    case: Case,
    percent: Result<Shares, String>,
    /// Measured where a delayed case falls short, since the lab's delay line has a limit of its own.
    native_goodput_percent: Option<f64>,
    verdict: Verdict,
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let mut rows = Vec::new();
    for rate in
        RATES.into_iter().filter(|rate| options.rates.is_empty() || options.rates.iter().any(|name| name == rate.name))
    {
        let loads = [ONE, MANY].into_iter().chain(rate.with_udp.then_some(Load::Udp));
        let cases: Vec<_> = loads
            .flat_map(|load| [Direction::Up, Direction::Down].map(|direction| Case { rate, load, direction }))
            .collect();
        for weir in &field.weirs {
            eprintln!("rate {}: {}", rate.name, weir.label);
            for batch in cases.chunks(if rate.bits <= LIGHT_BITS { cases.len() } else { 1 }) {
                std::thread::scope(|scope| {
                    let threads: Vec<_> = batch.iter().map(|case| scope.spawn(|| case.row(field, weir))).collect();
                    rows.extend(threads.into_iter().map(|thread| thread.join().expect("cases do not panic")));
                });
            }
        }
    }
    let mut table = Table::new([
        "rate",
        "load",
        "direction",
        "contender",
        "goodput, %",
        "link, %",
        "link's worst second, %",
        "verdict",
    ]);
    rows.iter().for_each(|row| table.row(row.cells()));
    let markdown = format!(
        "## Rate\n\nIn percent of the rate, after the first second. Goodput is what the receiving application reads; its\n\
         target is {}-{} %. The link's figures are IP bytes, with an offloaded frame counted as the 1500-byte packets\n\
         that it stands for; their target is at most {MOST_LINK_PERCENT} %, except for inbound UDP, which cannot be slowed.\n\n{table}",
        GOODPUT_PERCENT.start(),
        GOODPUT_PERCENT.end(),
    );
    Ok(Report { markdown, json: json!(rows) })
}

impl Case {
    fn row<'a>(self, field: &Field, weir: &'a Contender) -> Row<'a> {
        let percent = self.measure(field, &weir.limited_to(self.rate.name)).map_err(|error| format!("{error:#}"));
        let short = percent.as_ref().is_ok_and(|shares| shares.goodput < *GOODPUT_PERCENT.start());
        let lab_in_doubt =
            short && self.rate.bits > LIGHT_BITS && matches!(self.load, Load::Tcp { round_trip_ms: 1.., .. });
        let native = lab_in_doubt.then(|| self.measure(field, &Contender::native()).ok()).flatten();
        let native_goodput_percent = native.map(|shares| shares.goodput);
        let verdict = match &percent {
            Err(_) => Verdict::Unfinished,
            Ok(_) if native_goodput_percent.is_some_and(|native| native < 100.0) => Verdict::Unresolved,
            Ok(shares) => Verdict::of_bound(self.holds(shares)),
        };
        Row { contender: &weir.label, case: self, percent, native_goodput_percent, verdict }
    }

    fn holds(self, shares: &Shares) -> bool {
        let cannot_be_slowed = matches!((self.load, self.direction), (Load::Udp, Direction::Down));
        GOODPUT_PERCENT.contains(&shares.goodput)
            && (cannot_be_slowed || shares.link_mean.max(shares.link_worst_second) <= MOST_LINK_PERCENT)
    }

    fn measure(self, field: &Field, contender: &Contender) -> Result<Shares> {
        let mut testbed = match self.load {
            Load::Tcp { round_trip_ms: delay @ 1.., .. } => {
                Testbed::with_round_trip(field, Duration::from_millis(delay))?
            }
            _ => Testbed::new(field)?,
        };
        let mut guest = testbed.guest(contender)?;
        self.connect(&mut guest, &mut testbed.far)?;

        let start = clock::now();
        let (from, until) = (start + RAMP, start + self.rate.seconds);
        let (transport, send, receive) = match self.load {
            Load::Tcp { .. } => (Transport::Tcp, Request::Send { until }, Request::Receive { until }),
            Load::Udp => {
                let payload_share = DATAGRAM_PAYLOAD as f64 / (DATAGRAM_PAYLOAD + 28) as f64;
                let bits_per_second = 2.0 * self.rate.bits * payload_share;
                (Transport::Udp, Request::SendDatagrams { bits_per_second, until }, Request::ReceiveDatagrams { until })
            }
        };
        let (sender, receiver) = match self.direction {
            Direction::Up => (&mut guest, &mut testbed.far),
            Direction::Down => (&mut testbed.far, &mut guest),
        };
        testbed.observer.begin(Request::WatchLink { direction: self.direction, transport, until })?;
        receiver.begin(receive)?;
        sender.tell(send)?;
        let (received, link): (Timeline, Timeline) = (receiver.answer()?, testbed.observer.answer()?);

        let percent = |bits: f64| 100.0 * bits / self.rate.bits;
        Ok(Shares {
            goodput: percent(received.mean_rate(from, until)),
            link_mean: percent(link.mean_rate(from, until)),
            link_worst_second: percent(link.peak_rate(from, until, 1.0)),
        })
    }

    fn connect(self, guest: &mut Session, far: &mut Session) -> Result<()> {
        let (address, until) = (server_address(), clock::now() + SETUP_LIMIT);
        match self.load {
            Load::Tcp { connections: count, .. } => {
                far.tell(Request::Listen { address })?;
                let opened: usize = guest.ask(Request::Connect { server: address, count, until })?;
                ensure!(opened == count, "only {opened} of {count} connections opened");
                far.tell(Request::Accept { count, until })
            }
            Load::Udp => {
                far.tell(Request::Bind { address })?;
                guest.tell(Request::Greet { server: address })?;
                far.tell(Request::AwaitGreeting { until })
            }
        }
    }
}

impl Row<'_> {
    fn cells(&self) -> [String; 8] {
        let share = |pick: fn(&Shares) -> f64| {
            self.percent.as_ref().map_or(NONE.into(), |shares| format!("{:.1}", pick(shares)))
        };
        [
            self.case.rate.name.into(),
            match self.case.load {
                Load::Tcp { connections, round_trip_ms: 0 } => format!("{connections} TCP"),
                Load::Tcp { connections, round_trip_ms } => format!("{connections} TCP at {round_trip_ms} ms"),
                Load::Udp => "UDP at twice the rate".into(),
            },
            format!("{:?}", self.case.direction).to_lowercase(),
            self.contender.into(),
            share(|shares| shares.goodput),
            share(|shares| shares.link_mean),
            share(|shares| shares.link_worst_second),
            match (&self.percent, self.native_goodput_percent) {
                (Err(error), _) => format!("fails: {error}"),
                (_, Some(native)) => format!("{}; native reaches {} %", self.verdict.text(), figure(native)),
                _ => self.verdict.text().into(),
            },
        ]
    }
}
