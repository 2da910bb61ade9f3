//! Whose turn it is among the flows that wait for an allowance.

use std::collections::VecDeque;

/// Round robin in two queues that take turns, so that a flow that has just woken
/// does not wait behind all the busy ones, and cannot starve them either.
pub struct Turns<T> {
    woken: VecDeque<T>,
    busy: VecDeque<T>,
    busy_next: bool,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Turns { woken: VecDeque::new(), busy: VecDeque::new(), busy_next: false }
    }
}

impl<T> Turns<T> {
    /// Adds a flow that had nothing to send until now.
    pub fn wake(&mut self, flow: T) {
        self.woken.push_back(flow);
    }

    /// Adds a flow that used up its turn.
    pub fn again(&mut self, flow: T) {
        self.busy.push_back(flow);
    }

    pub fn take(&mut self) -> Option<T> {
        let busy = self.woken.is_empty() || (self.busy_next && !self.busy.is_empty());
        self.busy_next = !busy;
        if busy { self.busy.pop_front() } else { self.woken.pop_front() }
    }

    pub fn is_empty(&self) -> bool {
        self.woken.is_empty() && self.busy.is_empty()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn woken_flows_go_first_and_cannot_starve_busy_ones() {
        let mut turns = super::Turns::default();
        "abc".chars().for_each(|flow| turns.again(flow));
        "XY".chars().for_each(|flow| turns.wake(flow));
        assert_eq!(std::iter::from_fn(|| turns.take()).collect::<String>(), "XaYbc");
    }
}
