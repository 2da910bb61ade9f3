//! Things to do later. With nothing in transition there is no timer, and no wake-up.

use super::Worker;
use crate::state::GuestId;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Flow {
        flow: u32,
        generation: u32,
    },
    /// A port whose clients were left waiting.
    Accept(u32),
    SweepFlows,
    SweepMappings,
    SweepInternal,
    /// Lines that were put off.
    Notes,
    /// Readers that were not yet woken.
    Captures,
    /// A diversion that has more to give back.
    Returns(u32),
    /// A machine has been probed long enough.
    Probes(GuestId),
    Plugin(super::plugins::Key),
}

#[derive(Default)]
pub struct Timers {
    heap: BinaryHeap<Reverse<(u64, Timer)>>,
    /// Whether each of the sweeps is set.
    sweeping: [bool; 5],
}

impl Timers {
    /// A sweep that is already set keeps its time.
    pub fn set(&mut self, time: u64, timer: Timer) {
        if !self.sweep_flag(timer).is_some_and(|set| std::mem::replace(set, true)) {
            self.heap.push(Reverse((time, timer)));
        }
    }

    pub fn next(&self) -> Option<u64> {
        self.heap.peek().map(|entry| entry.0.0)
    }

    fn sweep_flag(&mut self, timer: Timer) -> Option<&mut bool> {
        match timer {
            Timer::Flow { .. } | Timer::Accept(_) | Timer::Returns(_) | Timer::Probes(_) | Timer::Plugin(_) => None,
            Timer::Notes => Some(&mut self.sweeping[3]),
            Timer::Captures => Some(&mut self.sweeping[4]),
            Timer::SweepFlows => Some(&mut self.sweeping[0]),
            Timer::SweepMappings => Some(&mut self.sweeping[1]),
            Timer::SweepInternal => Some(&mut self.sweeping[2]),
        }
    }

    fn take_due(&mut self, now: u64) -> Option<Timer> {
        self.next().filter(|&time| time <= now)?;
        let Reverse((_, timer)) = self.heap.pop()?;
        if let Some(set) = self.sweep_flag(timer) {
            *set = false;
        }
        Some(timer)
    }
}

impl Worker {
    pub(super) fn run_timers(&mut self) {
        while let Some(timer) = self.timers.take_due(self.now) {
            match timer {
                Timer::Flow { flow, generation } => self.flow_timer(flow, generation),
                Timer::Accept(port) => self.watch_port(port),
                Timer::SweepFlows => self.sweep_flows(),
                Timer::SweepMappings => self.sweep_mappings(None),
                Timer::SweepInternal => self.sweep_internal(),
                Timer::Notes => self.tell_notes(),
                Timer::Probes(guest) if self.guests[guest].settings.is_a_machine() => self.probe_machine(guest, false),
                Timer::Probes(_) => {}
                Timer::Plugin(key) => self.plugins.wake(key),
                Timer::Captures => self.wake_clients(false),
                Timer::Returns(row) => drop(self.take_returns(row)),
            }
        }
    }
}
