//! How soon a dead process is started again.

use netweir_tree::{MILLISECOND, SECOND};

/// Early deaths in a row that are still answered at once.
const FREE_TRIES: u32 = 3;
const FIRST_DELAY: u64 = 10 * MILLISECOND;
const LONGEST_DELAY: u64 = 2 * SECOND;

#[derive(Default)]
pub struct Backoff {
    started: u64,
    early_deaths: u32,
    due: u64,
}

impl Backoff {
    pub fn started(&mut self, now: u64) {
        self.started = now;
    }

    /// A process that failed by itself must have lived longer to count as healthy
    /// than one that was killed from outside.
    pub fn died(&mut self, now: u64, faulted: bool) {
        let healthy = if faulted { SECOND } else { 5 * MILLISECOND };
        self.early_deaths = if now - self.started < healthy { self.early_deaths.saturating_add(1) } else { 0 };
        let doublings = self.early_deaths.checked_sub(FREE_TRIES + 1);
        self.due = now + doublings.map_or(0, |doublings| (FIRST_DELAY << doublings.min(16)).min(LONGEST_DELAY));
    }

    pub fn due(&self) -> u64 {
        self.due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(lives: &[u64], faulted: bool) -> Vec<u64> {
        let mut backoff = Backoff::default();
        let delay = |life: &u64| {
            backoff.started(backoff.due());
            let death = backoff.due() + life * MILLISECOND;
            backoff.died(death, faulted);
            (backoff.due() - death) / MILLISECOND
        };
        lives.iter().map(delay).collect()
    }

    #[test]
    fn crashes_back_off_up_to_a_limit() {
        assert_eq!(delays(&[50; 13], true), [0, 0, 0, 10, 20, 40, 80, 160, 320, 640, 1280, 2000, 2000]);
    }

    #[test]
    fn a_healthy_life_forgives() {
        assert_eq!(delays(&[1, 1, 1, 1, 1000, 1], true), [0, 0, 0, 10, 0, 0]);
        assert_eq!(delays(&[50; 6], false), [0; 6]);
        assert_eq!(delays(&[1; 5], false), [0, 0, 0, 10, 20]);
    }
}
