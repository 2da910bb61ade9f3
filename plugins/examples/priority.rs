//! Strict priority. Each `port=N` and then each `match=EXPR` is a class, earlier ones go first, and all else goes
//! last. `limit=N` is the room of each class in each direction.

use netweir_sdk::{Classifier, Counter, Direction, Info, Packet, Viflet, log, settings};
use std::collections::VecDeque;
use std::num::NonZeroU16;

/// The host ends a plug-in that holds more than 4096 packets, and the one that is coming counts.
const MOST_PACKETS: usize = 4095;

struct Priority {
    ports: Vec<NonZeroU16>,
    classifiers: Vec<Classifier>,
    limit: usize,
    /// By direction, then by class.
    queues: [Vec<VecDeque<Packet>>; 2],
    urgent: Counter,
    other: Counter,
    dropped: Counter,
}

impl Priority {
    /// `None` for a packet that is not urgent.
    fn rank(&self, packet: &Packet) -> Option<usize> {
        let info = packet.describe();
        let has_ports = matches!(info.protocol, Info::TCP | Info::UDP);
        let is_an_end = |port: u16| has_ports && (port == info.source.port || port == info.destination.port);
        let by_match = || Some(self.ports.len() + self.classifiers.iter().position(|it| it.matches(packet))?);
        self.ports.iter().position(|port| is_an_end(port.get())).or_else(by_match)
    }
}

impl Viflet for Priority {
    fn start() -> Self {
        let (ports, classifiers) = (settings::all("port"), settings::all("match"));
        let classes = ports.len() + classifiers.len() + 1;
        if classes == 1 {
            log("nothing is urgent, so this is a plain queue; give port=N or match=EXPR");
        }
        let most = MOST_PACKETS / (2 * classes);
        let queues = || (0..classes).map(|_| VecDeque::new()).collect();
        Self {
            ports,
            classifiers,
            limit: settings::number("limit", 1..=most).unwrap_or(most.min(256)),
            queues: [queues(), queues()],
            urgent: Counter::new("urgent"),
            other: Counter::new("other"),
            dropped: Counter::new("dropped"),
        }
    }

    fn enqueue(&mut self, packet: Packet, direction: Direction) {
        let (rank, counter) = match self.rank(&packet) {
            Some(rank) => (rank, self.urgent),
            None => (self.ports.len() + self.classifiers.len(), self.other),
        };
        let queue = &mut self.queues[direction as usize][rank];
        if queue.len() < self.limit {
            queue.push_back(packet);
            counter.add(1);
        } else {
            self.dropped.add(1);
        }
    }

    fn dequeue(&mut self, direction: Direction) -> Option<Packet> {
        self.queues[direction as usize].iter_mut().find_map(VecDeque::pop_front)
    }
}

netweir_sdk::viflet!(Priority);
