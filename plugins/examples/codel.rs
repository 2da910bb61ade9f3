//! CoDel, after RFC 8289. Once every packet for an `interval` has waited longer than `target`, it drops from the head
//! of the queue, ever more often, until one has waited less. `limit=N` is the room in each direction.

use netweir_sdk::{Counter, Direction, Packet, Time, Viflet, fail, settings};
use std::collections::VecDeque;
use std::time::Duration;

/// With no more than one full packet behind the head, a drop could leave the link idle.
const MTU: usize = 1500;

struct Codel {
    law: Law,
    limit: usize,
    queues: [Queue; 2],
    dropped: Counter,
    overflowed: Counter,
}

struct Law {
    target: Duration,
    interval: Duration,
}

impl Law {
    /// The time between drops shrinks with the square root of their count, which slows TCP down linearly.
    fn after(&self, time: Time, count: u32) -> Time {
        time + Duration::from_nanos((self.interval.as_nanos() as u64 as f64 / f64::from(count).sqrt()) as u64)
    }
}

struct Waiting {
    packet: Packet,
    since: Time,
    size: usize,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Waiting>,
    bytes: usize,
    /// When the delay will have been above the target for an interval.
    standing_from: Option<Time>,
    is_dropping: bool,
    next_drop: Time,
    /// What sets the rate of drops, and its value when this spell of dropping began.
    count: u32,
    first_count: u32,
}

impl Queue {
    /// The head, and whether the queue is a standing one.
    fn take(&mut self, now: Time, law: &Law) -> (Option<Packet>, bool) {
        let head = self.waiting.pop_front();
        self.bytes -= head.as_ref().map_or(0, |head| head.size);
        let is_late = head.as_ref().is_some_and(|head| now >= head.since + law.target) && self.bytes > MTU;
        self.standing_from = is_late.then(|| self.standing_from.unwrap_or(now + law.interval));
        (head.map(|head| head.packet), self.standing_from.is_some_and(|from| now >= from))
    }

    fn next(&mut self, now: Time, law: &Law, dropped: Counter) -> Option<Packet> {
        // Taking another in its place drops the packet.
        let (mut packet, is_standing) = self.take(now, law);
        if is_standing && !self.is_dropping {
            dropped.add(1);
            (packet, _) = self.take(now, law);
            // Soon after the last spell, the rate of drops that ended it is the best guess.
            let is_soon = now < self.next_drop + law.interval.saturating_mul(16);
            self.count = if is_soon { (self.count - self.first_count).max(1) } else { 1 };
            self.first_count = self.count;
            self.next_drop = law.after(now, self.count);
            self.is_dropping = true;
            return packet;
        }
        self.is_dropping = is_standing;
        while self.is_dropping && now >= self.next_drop {
            dropped.add(1);
            self.count = self.count.saturating_add(1);
            (packet, self.is_dropping) = self.take(now, law);
            if self.is_dropping {
                self.next_drop = law.after(self.next_drop, self.count);
            }
        }
        packet
    }
}

impl Viflet for Codel {
    fn start() -> Self {
        let target = settings::one("target").unwrap_or(Duration::from_millis(5));
        let interval = settings::one("interval").unwrap_or(Duration::from_millis(100));
        if target > interval {
            fail("target is longer than interval; give a round trip as interval, and a twentieth of it as target");
        }
        Self {
            law: Law { target, interval },
            limit: settings::number("limit", 1..=32767).unwrap_or(1000),
            queues: Default::default(),
            dropped: Counter::new("dropped"),
            overflowed: Counter::new("overflowed"),
        }
    }

    fn enqueue(&mut self, packet: Packet, direction: Direction) {
        let queue = &mut self.queues[direction as usize];
        if queue.waiting.len() >= self.limit {
            return self.overflowed.add(1);
        }
        let size = packet.size();
        queue.bytes += size;
        queue.waiting.push_back(Waiting { packet, since: Time::now(), size });
    }

    fn dequeue(&mut self, direction: Direction) -> Option<Packet> {
        self.queues[direction as usize].next(Time::now(), &self.law, self.dropped)
    }
}

netweir_sdk::viflet!(Codel);
