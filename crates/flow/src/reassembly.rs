//! Putting a guest's IP fragments together again.

use netweir_tree::SECOND;
use netweir_wire::{Fragment, Ip};
use std::collections::VecDeque;

/// Datagrams under way at once. A guest's kernel sends each one's fragments together.
const MOST_PARTIAL: usize = 64;
const LIFETIME: u64 = 2 * SECOND;
const LARGEST: usize = 65535;
/// Enough for the largest datagram at the smallest MTU that carries IPv6.
const MOST_PIECES: usize = 128;

struct Partial {
    ip: Ip,
    id: u32,
    started: u64,
    bytes: Vec<u8>,
    pieces: Vec<std::ops::Range<usize>>,
    size: Option<usize>,
}

#[derive(Default)]
pub struct Reassembly {
    partial: VecDeque<Partial>,
}

impl Reassembly {
    /// Adds a fragment, and returns the IP payload if that completes it.
    /// Overlaps and oversize datagrams lose the whole datagram.
    pub fn add(&mut self, now: u64, ip: &Ip, fragment: Fragment, data: &[u8]) -> Option<Vec<u8>> {
        self.partial.retain(|partial| now < partial.started + LIFETIME);
        let key = |ip: &Ip, id| (ip.source, ip.destination, ip.protocol, id);
        let known = self.partial.iter().position(|partial| key(&partial.ip, partial.id) == key(ip, fragment.id));
        let mut partial = known.and_then(|index| self.partial.remove(index)).unwrap_or(Partial {
            ip: *ip,
            id: fragment.id,
            started: now,
            bytes: Vec::new(),
            pieces: Vec::new(),
            size: None,
        });
        let piece = fragment.offset..fragment.offset + data.len();
        let overlaps = partial.pieces.iter().any(|old| old.start < piece.end && piece.start < old.end);
        if overlaps || piece.end > LARGEST || partial.pieces.len() == MOST_PIECES {
            return None;
        }
        if !fragment.more {
            partial.size = Some(piece.end);
        }
        partial.bytes.resize(partial.bytes.len().max(piece.end), 0);
        partial.bytes[piece.clone()].copy_from_slice(data);
        partial.pieces.push(piece);
        let filled: usize = partial.pieces.iter().map(ExactSizeIterator::len).sum();
        if partial.size == Some(filled) && partial.bytes.len() == filled {
            return Some(partial.bytes);
        }
        if self.partial.len() == MOST_PARTIAL {
            self.partial.pop_front();
        }
        self.partial.push_back(partial);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use netweir_wire::{Device, Frame, UDP, Udp, build};

    fn ip(source: &str, destination: &str) -> Ip {
        Ip::new(source.parse().unwrap(), destination.parse().unwrap(), UDP)
    }

    fn piece(offset: usize, more: bool) -> Fragment {
        Fragment { id: 1, offset, more }
    }

    #[test]
    fn fragments_in_any_order_give_the_datagram() {
        let mut random = fastrand::Rng::with_seed(1);
        for ip in [ip("192.0.2.1", "192.0.2.2"), ip("2001:db8::1", "2001:db8::2")] {
            for size in [1473, 2888, 2952, 2953, 40000, 65507] {
                let data: Vec<u8> = (0..size).map(|_| random.u8(..)).collect();
                let mut frames = build::frames(Device::Link, &ip, build::udp(1, 2, &data), 7);
                random.shuffle(&mut frames);
                let mut reassembly = Reassembly::default();
                let whole: Vec<_> = (frames.iter().map(|frame| Frame::parse(frame).unwrap().packet))
                    .filter_map(|packet| reassembly.add(0, &packet.ip, packet.fragment.unwrap(), packet.payload))
                    .collect();
                assert_eq!(whole.len(), 1);
                assert_eq!(Udp::parse(&ip, &whole[0]).unwrap().data, data);
            }
        }
    }

    #[test]
    fn overlaps_holes_and_late_pieces_give_nothing() {
        let ip = ip("192.0.2.1", "192.0.2.2");
        for (time, pieces) in [
            (0, [(piece(0, true), 16), (piece(8, false), 8)]),
            (0, [(piece(16, true), 8), (piece(8, false), 8)]),
            (0, [(piece(0, true), 65528), (piece(65528, false), 8)]),
            (LIFETIME, [(piece(0, true), 8), (piece(8, false), 8)]),
        ] {
            let mut reassembly = Reassembly::default();
            assert_eq!(reassembly.add(0, &ip, pieces[0].0, &vec![0; pieces[0].1]), None);
            assert_eq!(reassembly.add(time, &ip, pieces[1].0, &vec![0; pieces[1].1]), None);
        }
    }

    #[test]
    fn unfinished_datagrams_are_bounded() {
        let mut reassembly = Reassembly::default();
        for id in 0..1000 {
            reassembly.add(0, &ip("192.0.2.1", "192.0.2.2"), Fragment { id, offset: 0, more: true }, &[0; 8]);
        }
        assert_eq!(reassembly.partial.len(), MOST_PARTIAL);
    }
}
