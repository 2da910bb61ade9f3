//! Giving way to others on the real link, by keeping few enough bytes in flight that its
//! queue stays short. The idea is LEDBAT's (RFC 6817), applied to a window that we set from
//! outside the kernel's TCP: the receive window for downloads, the pacing rate for uploads.

use crate::{MILLISECOND, PACKET, SECOND, scale};

const SMALLEST: u64 = 2 * PACKET;
const FIRST: u64 = 10 * PACKET;
const LARGEST: u64 = 64 << 20;
/// Looks are a round trip apart, and this much at least.
const SHORTEST_PERIOD: u64 = 5 * MILLISECOND;

/// What a connection's socket says at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Bytes that have crossed the link so far.
    pub delivered: u64,
    pub round_trip: u64,
    /// The round trip with no queue.
    pub base: u64,
}

/// One direction of one connection.
pub struct Yielding {
    window: u64,
    looked_at: u64,
    delivered: u64,
    period: u64,
}

impl Default for Yielding {
    fn default() -> Self {
        Yielding { window: FIRST, looked_at: 0, delivered: 0, period: 0 }
    }
}

impl Yielding {
    /// The bytes that may be in flight.
    pub fn window(&self) -> u64 {
        self.window
    }

    /// The same as bytes per second.
    pub fn pace(&self, round_trip: u64) -> u64 {
        scale(self.window, SECOND, round_trip.max(MILLISECOND / 10))
    }

    pub fn is_due(&self, now: u64) -> bool {
        now >= self.looked_at + self.period
    }

    /// `tolerance` is how far the round trip may rise. We aim at half of it.
    pub fn look(&mut self, now: u64, sample: Sample, tolerance: u64) {
        let (aim, elapsed) = (tolerance / 2, now - self.looked_at);
        let moved = sample.delivered.saturating_sub(self.delivered);
        let first = self.period == 0;
        (self.looked_at, self.delivered) = (now, sample.delivered);
        let round_trip = sample.round_trip.max(sample.base);
        self.period = round_trip.min(sample.base + tolerance).max(SHORTEST_PERIOD);
        if first {
            return;
        }
        let carried_in = |time| scale(moved, time, elapsed);
        let queue = round_trip - sample.base;
        let next = if queue > aim {
            // What the link has just carried for us, with only the queue that we aim at.
            carried_in(sample.base + aim).clamp(self.window / 2, self.window - self.window / 32)
        } else {
            // A window that is not being filled must not grow, or it could not be taken back in time.
            let grown = self.window + scale(self.window, aim - queue, 4 * aim).max(PACKET / 4);
            grown.min(carried_in(sample.base + sample.base / 4 + aim).max(self.window - self.window / 16))
        };
        self.window = next.clamp(SMALLEST, LARGEST);
    }
}
