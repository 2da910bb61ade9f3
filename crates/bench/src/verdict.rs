//! Whether a measured ratio meets its target, given the noise of the same run.

use crate::stats::{Summary, distance};
use serde::Serialize;

/// One contender against another, as medians of the ratios in each round.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Comparison {
    /// Above 1 is faster, also for workloads that measure a time.
    pub speed: Summary,
    /// CPU for a unit of work: below 1 is cheaper.
    pub cpu: Option<f64>,
}

/// How far a contender differs from itself, as fractions.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Noise {
    pub speed: f64,
    pub cpu: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    Missed,
    /// Fast enough, but at a higher cost than the peer's, which is no win.
    MoreCpu,
    /// The measurement is too noisy or too coarse to tell.
    Unresolved,
    /// A round stalled or failed.
    Unfinished,
}

impl Verdict {
    pub fn of_bound(held: bool) -> Self {
        if held { Self::Met } else { Self::Missed }
    }

    /// Judges a claim to be `target` times as fast as a peer with no more CPU.
    pub fn of_ratio(measured: Comparison, target: f64, noise: Noise) -> Self {
        if distance(measured.speed.median / target) < noise.speed {
            return Self::Unresolved;
        }
        if measured.speed.median < target {
            return Self::Missed;
        }
        match measured.cpu {
            Some(cpu) if cpu <= 1.0 => Self::Met,
            Some(cpu) if distance(cpu) >= noise.cpu => Self::MoreCpu,
            _ => Self::Unresolved,
        }
    }

    /// Judges a claim that one thing costs less than `bound` times another.
    pub fn of_cost(ratio: f64, bound: f64, noise: f64) -> Self {
        if distance(ratio / bound) < noise { Self::Unresolved } else { Self::of_bound(ratio < bound) }
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "missed",
            Self::MoreCpu => "missed: more CPU",
            Self::Unresolved => "unresolved",
            Self::Unfinished => "missed: did not finish",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(speed: f64, cpu: f64) -> Verdict {
        let measured = Comparison { speed: Summary::of([speed]).unwrap(), cpu: Some(cpu) };
        Verdict::of_ratio(measured, 1.1, Noise { speed: 0.05, cpu: 0.05 })
    }

    #[test]
    fn clear_results_are_met_or_missed() {
        assert_eq!(judge(1.3, 0.9), Verdict::Met);
        assert_eq!(judge(1.0, 0.5), Verdict::Missed);
    }

    #[test]
    fn either_side_of_the_bound_is_unresolved_inside_the_noise() {
        assert_eq!(judge(1.12, 0.9), Verdict::Unresolved);
        assert_eq!(judge(1.08, 0.9), Verdict::Unresolved);
    }

    #[test]
    fn a_cost_is_judged_only_outside_the_noise() {
        let verdicts = [1.0, 1.02, 1.04, 1.06].map(|ratio| Verdict::of_cost(ratio, 1.03, 0.02));
        assert_eq!(verdicts, [Verdict::Met, Verdict::Unresolved, Verdict::Unresolved, Verdict::Missed]);
    }

    #[test]
    fn speed_bought_with_cpu_is_no_win() {
        assert_eq!(judge(1.5, 1.2), Verdict::MoreCpu);
        assert_eq!(judge(1.5, 1.02), Verdict::Unresolved);
    }
}
