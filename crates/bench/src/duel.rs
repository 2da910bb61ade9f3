//! Two set-ups that should cost nearly the same, measured in short turns.
//!
//! The machine's speed drifts by more than the difference, so both stay open and take turns, and so does
//! a second copy of the first, which shows the noise.

use crate::agent::Request;
use crate::agent::link::Direction;
use crate::agent::services::Service;
use crate::clock;
use crate::contender::Contender;
use crate::markdown::{percent, spread};
use crate::options::Options;
use crate::stats::{self, Summary};
use crate::testbed::Testbed;
use crate::transfer::Transfer;
use crate::verdict::Verdict;
use anyhow::{Context, Result};
use serde::Serialize;

pub const TURN: f64 = 0.1;
const TURNS_A_SECOND: u32 = 3;
/// Left out of each turn: what the last one left in the buffers.
const RAMP: f64 = 0.02;
pub const TCP_WORKLOADS: [(&str, Option<Direction>); 3] = [
    ("TCP up, Gbit/s", Some(Direction::Up)),
    ("TCP down, Gbit/s", Some(Direction::Down)),
    ("TCP round trip, µs", None),
];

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
    let (mut rounds, turns) = (Rounds::default(), options.seconds * TURNS_A_SECOND);
    for _ in 0..options.rounds {
        if let Some(direction) = direction {
            let [a, b, c] = sides.each_ref().map(|side| Transfer::open(testbed, side, direction, 1));
            rounds.play(&mut [(a?, 0.0), (b?, 0.0), (c?, rest)], turns, |(transfer, rest)| {
                let start = clock::now();
                let timeline = transfer.run(start + TURN)?;
                clock::sleep(*rest);
                Ok(timeline.mean_rate(start + RAMP, start + TURN) / 1e9)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn less_throughput_and_more_time_both_cost() {
        let mut rounds = Rounds::default();
        rounds.play(&mut [8.0, 10.0, 4.0], 2, |side| Ok(*side)).unwrap();
        let (throughput, time) = (rounds.duel(false).unwrap(), rounds.duel(true).unwrap());
        assert_eq!((throughput.cost.median, time.cost.median, time.noise), (2.0, 0.5, 0.25));
    }
}
