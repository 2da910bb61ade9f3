//! Rates from a record of when bytes arrived.
//!
//! Windows run from one arrival to another. A window with fixed edges would gain or lose a whole
//! packet by chance, which at 256 kbit/s is 5 % of a second.

use serde::{Deserialize, Serialize};

/// Arrivals closer together than this, in seconds, are recorded as one.
const RESOLUTION: f64 = 0.001;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Arrival {
    at: f64,
    /// Everything up to and including this arrival.
    total_bytes: f64,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Timeline {
    arrivals: Vec<Arrival>,
    #[serde(skip)]
    last_began: f64,
}

impl Timeline {
    pub fn record(&mut self, at: f64, bytes: f64) {
        if bytes <= 0.0 {
            return;
        }
        let total_bytes = self.bytes() + bytes;
        let arrival = Arrival { at, total_bytes };
        match self.arrivals.last_mut() {
            Some(last) if at - self.last_began < RESOLUTION => *last = arrival,
            _ => {
                self.arrivals.push(arrival);
                self.last_began = at;
            }
        }
    }

    pub fn bytes(&self) -> f64 {
        self.arrivals.last().map_or(0.0, |last| last.total_bytes)
    }

    fn between(&self, from: f64, to: f64) -> &[Arrival] {
        let index = |time| self.arrivals.partition_point(|arrival| arrival.at < time);
        &self.arrivals[index(from)..index(to)]
    }

    /// Bits a second between two times.
    pub fn mean_rate(&self, from: f64, to: f64) -> f64 {
        let arrivals = self.between(from, to);
        let [first, .., last] = arrivals else {
            return 0.0;
        };
        // Silence at either edge is a stall, not a step, as far as it outlasts the gaps within.
        let step = arrivals.windows(2).map(|pair| pair[1].at - pair[0].at).fold(0.0, f64::max);
        let stalled = (first.at - from - step).max(0.0) + (to - last.at - step).max(0.0);
        (last.total_bytes - first.total_bytes) * 8.0 / (last.at - first.at + stalled)
    }

    /// As [`Self::mean_rate`], with fixed edges. It suits a fast stream that may start or stop in between.
    pub fn plain_rate(&self, from: f64, to: f64) -> f64 {
        let before = |time| self.between(f64::MIN, time).last().map_or(0.0, |last| last.total_bytes);
        (before(to) - before(from)) * 8.0 / (to - from)
    }

    /// Bits a second in the busiest window of at least `window` seconds between two times.
    pub fn peak_rate(&self, from: f64, to: f64, window: f64) -> f64 {
        let arrivals = self.between(from, to);
        let rate_from = |first: &Arrival| {
            let end = arrivals.partition_point(|arrival| arrival.at < first.at + window);
            let last = arrivals.get(end)?;
            Some((last.total_bytes - first.total_bytes) * 8.0 / (last.at - first.at))
        };
        // A burst after or before a long silence has no arrival to mark one edge of its window. All
        // but its first arrival certainly lie inside.
        let burst_from = |first: &Arrival| {
            let end = arrivals.partition_point(|arrival| arrival.at < first.at + window);
            (arrivals[end - 1].total_bytes - first.total_bytes) * 8.0 / window
        };
        arrivals.iter().map(|first| rate_from(first).unwrap_or(0.0).max(burst_from(first))).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Packets of 1500 bytes at exactly 256 kbit/s.
    fn steady(seconds: f64) -> Timeline {
        let mut timeline = Timeline::default();
        let times = (0..).map(|packet| f64::from(packet) * 1500.0 * 8.0 / 256e3);
        times.take_while(|at| *at < seconds).for_each(|at| timeline.record(at, 1500.0));
        timeline
    }

    #[test]
    fn packet_steps_do_not_blur_a_low_rate() {
        let timeline = steady(4.0);
        assert!((timeline.mean_rate(1.0, 4.0) - 256e3).abs() < 1.0);
        assert!((timeline.peak_rate(1.0, 4.0, 1.0) - 256e3).abs() < 1.0);
    }

    #[test]
    fn a_stall_at_the_end_lowers_the_mean() {
        assert!(steady(3.0).mean_rate(1.0, 5.0) < 0.52 * 256e3);
        assert_eq!(steady(0.5).mean_rate(1.0, 5.0), 0.0);
    }

    #[test]
    fn a_burst_shows_in_the_peak() {
        let mut timeline = steady(4.0);
        timeline.record(4.0, 16_000.0);
        assert!(timeline.peak_rate(1.0, 5.0, 1.0) > 1.4 * 256e3);
    }

    #[test]
    fn a_short_burst_between_silences_shows_in_the_peak() {
        let mut timeline = Timeline::default();
        (0..11).for_each(|packet| timeline.record(2.0 + f64::from(packet) * 0.01, 1000.0));
        assert_eq!(timeline.peak_rate(1.0, 9.0, 1.0), 80e3);
    }
}
