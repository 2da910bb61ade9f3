//! Interleaved rounds, and comparisons between the series that they give.

use crate::contender::{Contender, Field};
use crate::markdown::{figure, spread};
use crate::options::Options;
use crate::stats::{self, Summary};
use crate::testbed::Testbed;
use crate::verdict::{Comparison, Noise};
use crate::workload::{Outcome, Sample, Workload};
use anyhow::Result;
use serde::Serialize;

/// One contender's runs of one workload, one for each round.
#[derive(Serialize)]
pub struct Series {
    pub workload: Workload,
    pub contender: String,
    pub rounds: Vec<Outcome>,
}

/// Returns a series for each contender of each workload, in the plan's order.
///
/// Within a round a workload's contenders run back to back, so that they meet the same machine, and
/// each round another goes first.
pub fn run(plan: &[(Workload, Vec<Contender>)], field: &Field, options: &Options) -> Result<Vec<Vec<Series>>> {
    let empty = |(workload, contenders): &(Workload, Vec<Contender>)| {
        let series = |contender: &Contender| Series {
            workload: *workload,
            contender: contender.label.clone(),
            rounds: Vec::new(),
        };
        contenders.iter().map(series).collect()
    };
    let mut results: Vec<Vec<Series>> = plan.iter().map(empty).collect();
    for round in 0..usize::from(options.rounds) {
        for ((workload, contenders), series) in plan.iter().zip(&mut results) {
            let mut progress = Vec::new();
            for turn in 0..contenders.len() {
                let index = (round + turn) % contenders.len();
                // A lab of its own, since what a stalled run leaves behind would burden the next.
                let outcome = workload.run(&mut Testbed::new(field)?, &contenders[index], options.seconds);
                let said = match &outcome {
                    Outcome::Finished(sample) => figure(sample.value),
                    Outcome::Stalled => "stalls".into(),
                    Outcome::Failed(error) => format!("fails ({error})"),
                };
                progress.push(format!("{} = {said}", contenders[index].label));
                series[index].rounds.push(outcome);
            }
            eprintln!("[{}/{}] {}: {}", round + 1, options.rounds, workload.title(), progress.join(", "));
        }
    }
    Ok(results)
}

impl Series {
    fn column(&self, pick: fn(&Sample) -> f64) -> Vec<Option<f64>> {
        let finished = |outcome: &Outcome| match outcome {
            Outcome::Finished(sample) => Some(pick(sample)),
            _ => None,
        };
        self.rounds.iter().map(finished).collect()
    }

    fn values(&self) -> Vec<Option<f64>> {
        self.column(|sample| sample.value)
    }

    fn cpus(&self) -> Vec<Option<f64>> {
        self.column(|sample| sample.cpu)
    }

    pub fn value(&self) -> Option<Summary> {
        Summary::of(self.values().into_iter().flatten())
    }

    pub fn is_complete(&self) -> bool {
        self.values().iter().all(Option::is_some)
    }

    pub fn value_cell(&self) -> String {
        self.cell(self.value())
    }

    pub fn cpu_cell(&self) -> String {
        self.cell(Summary::of(self.cpus().into_iter().flatten()))
    }

    fn cell(&self, summary: Option<Summary>) -> String {
        let all = self.rounds.len();
        let stalled = self.rounds.iter().filter(|outcome| matches!(outcome, Outcome::Stalled)).count();
        let failed = self.rounds.iter().filter(|outcome| matches!(outcome, Outcome::Failed(_))).count();
        let troubles = [("stalls", stalled), ("fails", failed)].into_iter().filter(|(_, count)| *count > 0);
        let troubles = troubles.map(
            |(verb, count)| {
                if count == all { verb.into() } else { format!("{verb} in {count} of {all}") }
            },
        );
        summary.map(spread).into_iter().chain(troubles).collect::<Vec<_>>().join(", ")
    }

    fn speed_ratios(&self, other: &Self) -> Vec<f64> {
        if self.workload.lower_is_better() {
            stats::ratios(&other.values(), &self.values())
        } else {
            stats::ratios(&self.values(), &other.values())
        }
    }

    /// Nothing unless both finished some round.
    pub fn against(&self, other: &Self) -> Option<Comparison> {
        Some(Comparison {
            speed: Summary::of(self.speed_ratios(other))?,
            cpu: Summary::of(stats::ratios(&self.cpus(), &other.cpus())).map(|cpu| cpu.median),
        })
    }

    /// `again` must be the same contender.
    pub fn noise(&self, again: &Self) -> Option<Noise> {
        Some(Noise {
            speed: stats::noise(&self.speed_ratios(again))?,
            cpu: stats::noise(&stats::ratios(&self.cpus(), &again.cpus())).unwrap_or(0.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(workload: Workload, values: &[Option<f64>]) -> Series {
        let outcome =
            |value: &Option<f64>| value.map_or(Outcome::Stalled, |value| Outcome::Finished(Sample { value, cpu: 1.0 }));
        Series { workload, contender: String::new(), rounds: values.iter().map(outcome).collect() }
    }

    #[test]
    fn half_the_time_is_twice_the_speed() {
        let speed =
            |workload| series(workload, &[Some(1.0)]).against(&series(workload, &[Some(2.0)])).unwrap().speed.median;
        assert_eq!(speed(Workload::RoundTrip), 2.0);
        assert_eq!(speed(Workload::TcpDown), 0.5);
    }

    #[test]
    fn stalls_are_never_hidden_by_the_rounds_that_finished() {
        assert_eq!(series(Workload::TcpUp, &[None, None]).value_cell(), "stalls");
        assert_eq!(
            series(Workload::TcpUp, &[Some(1.0), None, Some(3.0)]).value_cell(),
            "2.00 (1.00-3.00), stalls in 1 of 3"
        );
    }
}
