//! Datagrams that wait for a rate limit, in a short queue for each conversation.

use crate::runs::Datagram;
use std::collections::{BTreeMap, VecDeque};

/// A queue holds what the rate carries in a tenth of a second, within these bounds.
const SHORTEST: usize = 16 << 10;
const LONGEST: usize = 4 << 20;
/// All queues together.
const TOTAL: usize = 2 * LONGEST;
/// What a datagram costs beyond its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 64;

#[derive(Default)]
struct Queue {
    datagrams: VecDeque<Datagram<Vec<u8>>>,
    bytes: usize,
}

#[derive(Default)]
pub struct Backlog {
    queues: BTreeMap<u32, Queue>,
    bytes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Queued {
    /// Its conversation had nothing waiting, and now needs a turn.
    First,
    Behind,
    Dropped,
}

impl Backlog {
    /// `rate` is in bits per second.
    pub fn push(&mut self, datagram: &Datagram<&[u8]>, rate: u64) -> Queued {
        let depth = usize::try_from(rate / 80).unwrap_or(LONGEST).clamp(SHORTEST, LONGEST);
        let waiting = self.queues.get(&datagram.conversation).map_or(0, |queue| queue.bytes);
        if waiting >= depth || self.bytes >= TOTAL {
            return Queued::Dropped;
        }
        let queue = self.queues.entry(datagram.conversation).or_default();
        queue.datagrams.push_back(datagram.with(datagram.data.to_vec()));
        queue.bytes += datagram.data.len() + OVERHEAD;
        self.bytes += datagram.data.len() + OVERHEAD;
        if waiting == 0 { Queued::First } else { Queued::Behind }
    }

    /// Takes about `budget` bytes of a conversation, and at least one datagram if it has any.
    pub fn take(&mut self, conversation: u32, budget: u64) -> Vec<Datagram<Vec<u8>>> {
        let Some(queue) = self.queues.get_mut(&conversation) else { return Vec::new() };
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while (bytes as u64) < budget.max(1)
            && let Some(datagram) = queue.datagrams.pop_front()
        {
            bytes += datagram.data.len() + OVERHEAD;
            taken.push(datagram);
        }
        queue.bytes -= bytes;
        self.bytes -= bytes;
        if queue.datagrams.is_empty() {
            self.queues.remove(&conversation);
        }
        taken
    }

    pub fn holds(&self, conversation: u32) -> bool {
        self.queues.contains_key(&conversation)
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn datagram(conversation: u32, data: &[u8]) -> Datagram<&[u8]> {
        Datagram { conversation, ttl: 64, tos: 0, data }
    }

    #[test]
    fn a_flood_fills_only_its_own_queue() {
        let mut backlog = Backlog::default();
        let kept = (0..1000).filter(|_| backlog.push(&datagram(1, &[0; 936]), 8_000_000) != Queued::Dropped).count();
        assert_eq!(kept, 100);
        assert_eq!(backlog.push(&datagram(2, &[0; 65507]), 1000), Queued::First);
        assert_eq!(backlog.take(2, 0).len(), 1);
        assert_eq!(backlog.take(1, 3000).len(), 3);
        assert_eq!(backlog.take(1, u64::MAX).len(), 97);
        assert!(backlog.is_empty());
    }
}
