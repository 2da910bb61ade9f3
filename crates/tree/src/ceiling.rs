//! An account against a rate. What has been spent is one word, so a crash cannot leave it torn.

use crate::{scale, time_of};
use std::cell::Cell;
use zerocopy::FromBytes;

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Ceiling {
    /// Bits per second; zero for no limit.
    rate: Cell<u64>,
    /// When everything charged so far will have been paid for.
    paid_at: Cell<u64>,
}

impl Ceiling {
    /// What is still owed is paid at the new rate.
    pub fn set_rate(&self, now: u64, rate: u64) {
        let old = self.rate.replace(rate);
        if old != rate && self.paid_at.get() > now {
            self.paid_at.set(if rate == 0 {
                0
            } else {
                now.saturating_add(scale(self.paid_at.get() - now, old, rate))
            });
        }
    }

    pub fn paid_at(&self) -> u64 {
        self.paid_at.get()
    }

    /// Time that went unused is made up for, as far back as `credit`.
    pub fn charge(&self, now: u64, bytes: u64, credit: u64) {
        if self.rate.get() != 0 {
            let start = self.paid_at.get().max(now.saturating_sub(credit));
            self.paid_at.set(start.saturating_add(time_of(bytes, self.rate.get())));
        }
    }
}
