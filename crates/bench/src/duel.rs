//! Two set-ups that should cost nearly the same, measured in short turns.
//!
//! The machine's speed drifts by more than the difference, so both stay open and take turns, and so does
//! a second copy of the first, which shows the noise.

use crate::agent::Request;
use crate::agent::fetch::{Fetched, Load};
use crate::agent::link::Direction;
use crate::agent::services::{PAGE_PATH, Service};
use crate::clock;
use crate::contender::{Contender, Field};
use crate::markdown::{NONE, percent, spread};
use crate::options::Options;
use crate::session::Session;
use crate::stats::{self, Summary};
use crate::testbed::Testbed;
use crate::transfer::Transfer;
use crate::verdict::Verdict;
use anyhow::{Context, Result};
use serde::Serialize;
use std::net::SocketAddr;

pub const TURN: f64 = 0.1;
const TURNS_A_SECOND: u32 = 3;
/// Left out of each turn: what the last one left in the buffers.
pub const RAMP: f64 = 0.02;
pub const TCP_WORKLOADS: [(&str, Option<Direction>); 3] = [
    ("TCP up, Gbit/s", Some(Direction::Up)),
    ("TCP down, Gbit/s", Some(Direction::Down)),
    ("TCP round trip, µs", None),
];
const HTTP_CONNECTIONS: u64 = 32;
const FIRST_PORT: u16 = 6000;

/// A side that is set up. Each call takes a turn, and gives its figure.
pub type Turn = Box<dyn FnMut() -> Result<f64>>;

/// A figure for each round: of the base, of its copy, and of the challenger.
#[derive(Default)]
pub struct Rounds([Vec<Option<f64>>; 3]);

#[derive(Serialize)]
pub struct Duel {
    base: Summary,
    challenger: Summary,
    /// The challenger's over the base's.
    cost: Summary,
    noise: f64,
}

impl Rounds {
    /// Adds the median of each side's turns.
    pub fn play<S>(
        &mut self,
        sides: &mut [S; 3],
        turns: u32,
        mut measure: impl FnMut(&mut S) -> Result<f64>,
    ) -> Result<()> {
        let mut figures = [const { Vec::new() }; 3];
        for first in (self.0[0].len()..).take(turns as usize) {
            for side in (first..first + 3).map(|side| side % 3) {
                figures[side].push(measure(&mut sides[side])?);
            }
        }
        for (rounds, figures) in self.0.iter_mut().zip(figures) {
            rounds.push(Summary::of(figures).map(|summary| summary.median));
        }
        Ok(())
    }

    pub fn duel(&self, lower_is_better: bool) -> Result<Duel> {
        let [base, copy, challenger] = &self.0;
        let costs = if lower_is_better { stats::ratios(challenger, base) } else { stats::ratios(base, challenger) };
        let duel = || {
            Some(Duel {
                base: Summary::of(base.iter().flatten().copied())?,
                challenger: Summary::of(challenger.iter().flatten().copied())?,
                cost: Summary::of(costs)?,
                noise: stats::noise(&stats::ratios(base, copy))?,
            })
        };
        duel().context("nothing was carried")
    }
}

impl Duel {
    /// The base, the challenger, the cost and the noise.
    pub fn cells(&self) -> Vec<String> {
        let Summary { median, min, max } = self.cost;
        let cost = format!("{median:.3} ({min:.2}-{max:.2})");
        vec![spread(self.base), spread(self.challenger), cost, percent(Some(self.noise))]
    }

    pub fn judge(&self, most_cost: f64) -> (Vec<String>, Option<Verdict>) {
        (self.cells(), Some(Verdict::of_cost(self.cost.median, most_cost, self.noise)))
    }

    /// The base, the challenger, the inverse of the cost, the noise and the target.
    pub fn judge_speed(&self, least: Option<f64>) -> (Vec<String>, Option<Verdict>) {
        let (Summary { median, min, max }, mut cells) = (self.cost, self.cells());
        cells[2] = format!("{:.3} ({:.2}-{:.2})", median.recip(), max.recip(), min.recip());
        cells.push(least.map_or(NONE.into(), |least| format!("{least:.2}")));
        (cells, least.map(|least| Verdict::of_cost(median, least.recip(), self.noise)))
    }
}

/// The throughput of the base, its copy and the challenger, or without a direction their round trip.
/// A slow challenger gets `rest` seconds after each turn, in which it goes on filling its buffers.
pub fn of_tcp(
    testbed: &mut Testbed,
    sides: &[Contender; 3],
    direction: Option<Direction>,
    rest: f64,
    options: &Options,
) -> Result<Duel> {
    let server = testbed.serve(Service::Echo)?;
    let (mut rounds, turns) = (Rounds::default(), turns(options));
    for _ in 0..options.rounds {
        if let Some(direction) = direction {
            let [a, b, c] = sides.each_ref().map(|side| Transfer::open(testbed, side, direction, 1));
            rounds.play(&mut [(a?, 0.0), (b?, 0.0), (c?, rest)], turns, |(transfer, rest)| {
                throughput(transfer).inspect(|_| clock::sleep(*rest))
            })?;
        } else {
            let [a, b, c] = sides.each_ref().map(|side| {
                let mut guest = testbed.guest(side)?;
                guest.ask::<usize>(Request::Connect { server, count: 1, until: clock::now() + 5.0 }).map(|_| guest)
            });
            rounds.play(&mut [a?, b?, c?], turns, |guest| {
                Ok(guest.ask::<f64>(Request::PingPong { until: clock::now() + TURN })? * 1e6)
            })?;
        }
    }
    rounds.duel(direction.is_none())
}

/// How many short turns a side takes in a round.
pub fn turns(options: &Options) -> u32 {
    options.seconds * TURNS_A_SECOND
}

/// Plays each round in a new lab. `stage` sets a side up, and may use the port that it is given and the next.
pub fn of_turns(
    field: &Field,
    options: &Options,
    sides: &[Contender; 3],
    turns: u32,
    stage: impl Fn(&mut Testbed, &Contender, u16) -> Result<Turn>,
) -> Result<Rounds> {
    let mut rounds = Rounds::default();
    for _ in 0..options.rounds {
        let mut testbed = Testbed::new(field)?;
        let [a, b, c] = [0, 1, 2].map(|side| stage(&mut testbed, &sides[usize::from(side)], FIRST_PORT + 2 * side));
        rounds.play(&mut [a?, b?, c?], turns, |turn| turn())?;
    }
    Ok(rounds)
}

/// A turn's Gbit/s.
pub fn throughput(transfer: &mut Transfer) -> Result<f64> {
    let start = clock::now();
    Ok(transfer.run(start + TURN)?.mean_rate(start + RAMP, start + TURN) / 1e9)
}

/// A turn of HTTP requests.
pub fn fetch(client: &mut Session, server: SocketAddr, path: &str, connections: u64, kept: bool) -> Result<Fetched> {
    let (load, start) = (Load { server, path: path.into(), connections, kept }, clock::now());
    client.ask(Request::Fetch { load, from: start + RAMP, until: start + TURN })
}

/// Turns that give thousands of small pages a second. The `servers` last as long as they do.
pub fn of_pages(mut client: Session, server: SocketAddr, kept: bool, servers: Vec<Session>) -> Turn {
    Box::new(move || {
        let _serving = &servers;
        Ok(fetch(&mut client, server, PAGE_PATH, HTTP_CONNECTIONS, kept)?.responses / 1e3)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn less_throughput_and_more_time_both_cost() {
        let mut rounds = Rounds::default();
        rounds.play(&mut [8.0, 10.0, 4.0], 2, |side| Ok(*side)).unwrap();
        let (throughput, time) = (rounds.duel(false).unwrap(), rounds.duel(true).unwrap());
        assert_eq!((throughput.cost.median, time.cost.median, time.noise), (2.0, 0.5, 0.25));
        assert_eq!(throughput.judge_speed(Some(0.97)).0[2], "0.500 (0.50-0.50)");
        assert_eq!(
            [0.97, 0.3].map(|least| throughput.judge_speed(Some(least)).1),
            [Some(Verdict::Missed), Some(Verdict::Met)]
        );
    }
}
