//! Waiting for work.
//!
//! Waking a sleeping processor costs more than relaying a message. So when work has
//! lately come soon after we ran out, we poll for a moment before we sleep.

use super::EPOLL;
use super::meter::Meter;
use crate::roster::Roster;
use crate::state::Layer;
use netweir_sys::epoll::Event;
use netweir_sys::now;
use netweir_tree::add;
use std::cell::Cell;

/// The longest poll, in nanoseconds.
const POLL: u64 = 50_000;
/// Polling starts after this many short waits, and stops after a quarter as many long ones.
const CONFIDENT: u32 = 8;

pub struct Sleep {
    may_poll: bool,
    confidence: u32,
}

impl Sleep {
    pub fn new(may_poll: bool) -> Sleep {
        let processors = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        Sleep { may_poll: may_poll && processors > 1, confidence: 0 }
    }

    pub fn wait(&mut self, events: &[Cell<Event>], deadline: Option<u64>, roster: &Roster, meter: &mut Meter) -> usize {
        roster.heartbeat.count();
        meter.publish_calls();
        let start = now();
        let mut count = 0;
        if self.may_poll && self.confidence >= CONFIDENT {
            meter.enter(Layer::Polling);
            let end = deadline.unwrap_or(u64::MAX).min(start + POLL);
            loop {
                count = EPOLL.wait(events, Some(0));
                if count > 0 || now() >= end {
                    break;
                }
                rustix::thread::sched_yield();
            }
        }
        if count == 0 {
            meter.enter(Layer::Asleep);
            roster.worker_asleep.set(true);
            count = EPOLL.wait(events, deadline.map(|time| time.saturating_sub(now())));
            roster.worker_asleep.set(false);
            add(&meter.counters.wakeups, 1);
            if roster.keeper_asleep.is_set() {
                roster.keeper_asleep.set(false);
                roster.wake_keeper();
            }
        }
        meter.enter(Layer::Flow);
        self.confidence = match count > 0 && now() - start < POLL {
            true => (self.confidence + 1).min(2 * CONFIDENT),
            false => self.confidence.saturating_sub(4),
        };
        count
    }
}
