//! Datagrams that wait for a rate limit, in a short queue for each conversation.

use crate::runs::Datagram;
use std::collections::{BTreeMap, VecDeque};

/// A queue holds what the rate carries in a tenth of a second, within these bounds.
const SHORTEST: usize = 16 << 10;
const LONGEST: usize = 4 << 20;
/// All of one guest's queues together.
const TOTAL: usize = 2 * LONGEST;
/// Many full queues hold far more than a slow rate carries, so waiting is bounded too.
const LONGEST_WAIT: u64 = 2 * netweir_tree::SECOND;
/// What a datagram costs beyond its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 64;

#[derive(Default)]
struct Queue {
    /// Each with the time at which it came.
    datagrams: VecDeque<(u64, Datagram<Vec<u8>>)>,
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
    pub fn push(&mut self, now: u64, datagram: &Datagram<&[u8]>, rate: u64) -> Queued {
        let depth = usize::try_from(rate / 80).unwrap_or(LONGEST).clamp(SHORTEST, LONGEST);
        let waiting = self.queues.get(&datagram.conversation).map_or(0, |queue| queue.bytes);
        if waiting >= depth || self.bytes >= TOTAL {
            return Queued::Dropped;
        }
        let queue = self.queues.entry(datagram.conversation).or_default();
        queue.datagrams.push_back((now, datagram.with(datagram.data.to_vec())));
        queue.bytes += datagram.data.len() + OVERHEAD;
        self.bytes += datagram.data.len() + OVERHEAD;
        if waiting == 0 { Queued::First } else { Queued::Behind }
    }

    /// Takes about `budget` bytes of a conversation, and at least one datagram if it has any.
    /// Also returns how many had waited too long, and were dropped.
    pub fn take(&mut self, now: u64, conversation: u32, budget: u64) -> (Vec<Datagram<Vec<u8>>>, u64) {
        let Some(queue) = self.queues.get_mut(&conversation) else { return (Vec::new(), 0) };
        let (mut taken, mut spent, mut dropped) = (Vec::new(), 0, 0);
        while spent < budget.max(1)
            && let Some((came, datagram)) = queue.datagrams.pop_front()
        {
            let size = datagram.data.len() + OVERHEAD;
            queue.bytes -= size;
            self.bytes -= size;
            if now > came + LONGEST_WAIT {
                dropped += 1;
            } else {
                spent += size as u64;
                taken.push(datagram);
            }
        }
        if queue.datagrams.is_empty() {
            self.queues.remove(&conversation);
        }
        (taken, dropped)
    }

    /// Has all that waits count as new, as after a block.
    pub fn refresh(&mut self, now: u64) {
        self.queues.values_mut().flat_map(|queue| &mut queue.datagrams).for_each(|(came, _)| *came = now);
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
        let kept = (0..1000).filter(|_| backlog.push(0, &datagram(1, &[0; 936]), 8_000_000) != Queued::Dropped).count();
        assert_eq!(kept, 100);
        assert_eq!(backlog.push(0, &datagram(2, &[0; 65507]), 1000), Queued::First);
        assert_eq!(backlog.take(0, 2, 0).0.len(), 1);
        assert_eq!(backlog.take(0, 1, 3000).0.len(), 3);
        assert_eq!(backlog.take(0, 1, u64::MAX).0.len(), 97);
        assert!(backlog.is_empty());
    }

    #[test]
    fn a_burst_from_many_peers_is_gone_after_the_longest_wait() {
        let mut backlog = Backlog::default();
        for peer in 0..500 {
            (0..10).for_each(|_| assert_ne!(backlog.push(0, &datagram(peer, &[0; 1400]), 100_000), Queued::Dropped));
        }
        (0..500).for_each(|peer| assert_eq!(backlog.take(LONGEST_WAIT + 1, peer, 0), (Vec::new(), 10)));
        assert!(backlog.is_empty());
    }
}
