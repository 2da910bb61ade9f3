//! A plain queue for each direction, which drops what comes when it holds `limit` packets.

use netweir_sdk::{Direction, Packet, Viflet, settings};
use std::collections::VecDeque;

struct Queue {
    limit: usize,
    queues: [VecDeque<Packet>; 2],
}

impl Viflet for Queue {
    fn start() -> Self {
        Self { limit: settings::number("limit", 1..=32767).unwrap_or(1000), queues: Default::default() }
    }

    fn enqueue(&mut self, packet: Packet, direction: Direction) {
        let queue = &mut self.queues[direction as usize];
        // A packet that is not kept is dropped, like any other value.
        if queue.len() < self.limit {
            queue.push_back(packet);
        }
    }

    fn dequeue(&mut self, direction: Direction) -> Option<Packet> {
        self.queues[direction as usize].pop_front()
    }
}

netweir_sdk::viflet!(Queue);
