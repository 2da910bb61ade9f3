//! Waiting for work, in the way that suits the recent traffic.

use super::EPOLL;
use super::meter::Meter;
use crate::roster::Roster;
use crate::state::Layer;
use netweir_flow::tempo::{Tempo, Wait};
use netweir_sys::epoll::Event;
use netweir_sys::now;
use netweir_tree::add;
use std::cell::Cell;

pub struct Sleep {
    pub tempo: Tempo,
    /// False under real time, or on one processor: nobody else could run meanwhile.
    pub may_poll: bool,
}

impl Sleep {
    pub fn new(may_poll: bool, may_gather: bool) -> Sleep {
        let processors = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        Sleep { tempo: Tempo::new(may_poll && processors > 1, may_gather), may_poll: true }
    }

    /// Returns how many events came before the deadline, and the time.
    pub fn wait(
        &mut self,
        events: &[Cell<Event>],
        deadline: Option<u64>,
        roster: &Roster,
        meter: &mut Meter,
    ) -> (usize, u64) {
        roster.heartbeat.count();
        meter.publish_calls();
        let start = now();
        let left = |from: u64| deadline.map(|time| time.saturating_sub(from));
        let mut count = 0;
        match self.tempo.advise(start) {
            Wait::Poll(_) if !self.may_poll => {}
            Wait::Poll(most) => {
                meter.enter(Layer::Polling);
                let end = start + most.min(left(start).unwrap_or(most));
                loop {
                    count = EPOLL.wait(events, Some(0));
                    if count > 0 || now() >= end {
                        break;
                    }
                    // Whoever is to answer may need this processor.
                    netweir_sys::process::give_way();
                }
            }
            Wait::Gather(pause) => {
                count = EPOLL.wait(events, Some(0));
                if count == 0 && left(start).is_none_or(|left| left > pause) {
                    meter.enter(Layer::Asleep);
                    netweir_sys::process::pause(pause);
                    add(&meter.counters.wakeups, 1);
                    count = EPOLL.wait(events, Some(0));
                }
            }
            Wait::Sleep => {}
        }
        if count == 0 {
            meter.enter(Layer::Asleep);
            roster.worker_asleep.set(true);
            count = EPOLL.wait(events, deadline.and_then(|_| left(now())));
            roster.worker_asleep.set(false);
            add(&meter.counters.wakeups, 1);
            if roster.keeper_asleep.is_set() {
                roster.keeper_asleep.set(false);
                roster.wake_keeper();
            }
        }
        meter.enter(Layer::Flow);
        let end = now();
        self.tempo.waited(if count > 0 { end - start } else { u64::MAX });
        (count, end)
    }
}
