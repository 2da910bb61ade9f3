//! A plug-in's share of the worker's time.
//!
//! One that is merely busy rests until it is within its share, since a peer's flood must not be able to remove it.
//! One that uses its whole share on slow calls has failed.

use crate::Failure;
use netweir_tree::{MICROSECOND, MILLISECOND, SECOND};

/// How far it may run ahead of its share.
const BURST: u64 = 100 * MILLISECOND;
const SLOW_CALL: u64 = 50 * MICROSECOND;

pub struct Budget {
    per_cent: u64,
    /// When its share will have paid for all that it has used.
    paid_at: u64,
    /// The second at hand: its start, and the time and the calls in it.
    began: u64,
    spent: u64,
    calls: u64,
}

impl Budget {
    pub fn new(now: u64, per_cent: u64) -> Budget {
        Budget { per_cent, paid_at: now, began: now, spent: 0, calls: 0 }
    }

    pub fn rests_until(&self) -> u64 {
        self.paid_at.saturating_sub(BURST)
    }

    pub fn charge(&mut self, now: u64, spent: u64, calls: u64) -> Result<(), Failure> {
        if now > self.began + SECOND {
            (self.began, self.spent, self.calls) = (now, 0, 0);
        }
        self.paid_at = self.paid_at.max(now) + spent * 100 / self.per_cent;
        (self.spent, self.calls) = (self.spent + spent, self.calls + calls);
        let mean = self.spent / self.calls.max(1);
        if self.spent >= SECOND / 100 * self.per_cent * 95 / 100 && mean > SLOW_CALL {
            return Err(format!("used all of max-cpu={}%, in calls of {} µs", self.per_cent, mean / MICROSECOND));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs turns of a millisecond for as long as it may, and returns their share of ten seconds.
    fn share(calls: u64) -> Result<u64, Failure> {
        let (mut budget, mut now, mut spent) = (Budget::new(0, 20), 0, 0);
        while now < 10 * SECOND {
            budget.charge(now, MILLISECOND, calls)?;
            (now, spent) = (budget.rests_until().max(now + MILLISECOND), spent + MILLISECOND);
        }
        Ok(spent * 100 / now)
    }

    #[test]
    fn a_busy_one_is_held_to_its_share_and_a_slow_one_fails() {
        assert_eq!(share(1000), Ok(20));
        assert_eq!(share(2), Err("used all of max-cpu=20%, in calls of 500 µs".into()));
    }
}
