//! A rate limit. Its whole state is one word, so a crash cannot leave it torn.

use crate::{Allowance, Load, MILLISECOND, SECOND, Stage};
use std::cell::Cell;
use zerocopy::FromBytes;

/// How much unused time is made up for: enough to cover a late wake-up.
const CATCH_UP: u64 = 20 * MILLISECOND;
/// How long one flow's turn lasts.
const TURN: u64 = 2 * MILLISECOND;

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Ceiling {
    /// Bits per second; zero for no limit.
    rate: Cell<u64>,
    /// When everything charged so far will have been paid for.
    paid_at: Cell<u64>,
}

impl Ceiling {
    pub fn rate(&self) -> Option<u64> {
        Some(self.rate.get()).filter(|&rate| rate != 0)
    }

    pub fn set_rate(&self, rate: Option<u64>) {
        self.rate.set(rate.unwrap_or(0));
    }
}

/// `value * times / over`, without overflow on the way.
fn scale(value: u64, times: u64, over: u64) -> u64 {
    u64::try_from(u128::from(value) * u128::from(times) / u128::from(over.max(1))).unwrap_or(u64::MAX)
}

impl Stage for Ceiling {
    fn allowance(&self, now: u64) -> Allowance {
        match self.paid_at.get() {
            paid_at if paid_at > now => Allowance::NotBefore(paid_at),
            _ => Allowance::Bytes(scale(self.rate.get(), TURN, 8 * SECOND)),
        }
    }

    fn charge(&self, now: u64, load: Load) {
        let start = self.paid_at.get().max(now.saturating_sub(CATCH_UP));
        self.paid_at.set(start.saturating_add(scale(load.bytes, 8 * SECOND, self.rate.get())));
    }
}
