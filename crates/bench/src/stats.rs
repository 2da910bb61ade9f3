//! Order statistics over rounds.
//!
//! A shared machine's speed drifts between rounds, so two contenders are compared within each round
//! and only those ratios are summarised.

use serde::Serialize;

/// The middle and the extremes of some measurements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Summary {
    /// Summarises the finite values, if there are any.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<f64> = values.into_iter().filter(|v| v.is_finite()).collect();
        sorted.sort_by(f64::total_cmp);
        let (min, max) = (*sorted.first()?, *sorted.last()?);
        let median = sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        Some(Self { median, min, max })
    }
}

/// The lowest value that at least this percentage of the values do not exceed.
pub fn percentile(values: impl IntoIterator<Item = f64>, percent: usize) -> Option<f64> {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

/// The standard deviation, if there are any values.
pub fn deviation(values: &[f64]) -> Option<f64> {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (!values.is_empty()).then(|| (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt())
}

/// `a / b` for each round that both finished.
pub fn ratios(a: &[Option<f64>], b: &[Option<f64>]) -> Vec<f64> {
    a.iter().zip(b).filter_map(|(a, b)| Some((*a)? / (*b)?)).collect()
}

/// By what factor two things that should be equal differ, whichever is ahead: 0.05 for 5 %.
pub fn distance(ratio: f64) -> f64 {
    ratio.max(ratio.recip()) - 1.0
}

/// The usual distance between two runs of the same thing, given their ratio in each round.
pub fn noise(ratios: &[f64]) -> Option<f64> {
    Summary::of(ratios.iter().copied().map(distance)).map(|summary| summary.median)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn median_of_odd_even_and_no_values() {
        let odd = Summary::of([9.0, 1.0, 2.0]).unwrap();
        assert_eq!((odd.min, odd.median, odd.max), (1.0, 2.0, 9.0));
        assert_eq!(Summary::of([4.0, 1.0, 2.0, 9.0]).unwrap().median, 3.0);
        assert_eq!(Summary::of([f64::NAN, f64::INFINITY]), None);
    }

    #[test]
    fn the_99th_percentile_leaves_out_one_in_a_hundred() {
        assert_eq!(percentile((1..=200).rev().map(f64::from), 99), Some(198.0));
        assert_eq!(percentile([1.0, 2.0], 99), Some(2.0));
        assert_eq!(percentile([], 99), None);
    }

    #[test]
    fn a_constant_delay_is_no_deviation() {
        assert_eq!(deviation(&[107.0, 113.0]), Some(3.0));
        assert_eq!(deviation(&[]), None);
    }

    #[test]
    fn ratios_cancel_drift_and_skip_unfinished_rounds() {
        let ours = [Some(12.0), Some(6.0), Some(7.0)];
        let theirs = [Some(8.0), Some(4.0), None];
        assert_eq!(ratios(&ours, &theirs), [1.5, 1.5]);
    }

    #[test]
    fn differences_in_opposite_directions_do_not_cancel_in_the_noise() {
        assert_eq!(noise(&[1.25, 0.8]), Some(0.25));
    }
}
