//! Packets, and the pool that their buffers come from.

use crate::headers;
use netweir_tree::Direction;
use netweir_wire::{Ends, TCP};
use std::cell::RefCell;
use std::ops::Range;

/// Larger buffers are not pooled.
const POOLED: usize = 2048;
const MOST_SPARES: usize = 1024;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Bytes, behind some that a plug-in does not see. It goes back to the pool when dropped.
pub struct Buffer {
    pub all: Vec<u8>,
    pub hidden: usize,
}

impl Buffer {
    /// An empty one, with room for so many bytes.
    #[inline]
    pub fn with_room(size: usize, hidden: usize) -> Buffer {
        let spare = if size <= POOLED { SPARES.with_borrow_mut(Vec::pop) } else { None };
        Buffer { all: spare.unwrap_or_else(|| Vec::with_capacity(size.max(POOLED))), hidden }
    }

    #[inline]
    pub fn copy_of(bytes: &[u8], hidden: usize) -> Buffer {
        let mut buffer = Buffer::with_room(bytes.len(), hidden);
        buffer.all.extend_from_slice(bytes);
        buffer
    }

    pub(crate) fn shown(&mut self) -> &mut [u8] {
        &mut self.all[self.hidden..]
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if self.all.capacity() == POOLED {
            self.all.clear();
            let _ = SPARES.try_with(|spares| {
                let mut spares = spares.borrow_mut();
                if spares.len() < MOST_SPARES {
                    spares.push(std::mem::take(&mut self.all));
                }
            });
        }
    }
}

pub enum Bytes {
    Own(Buffer),
    /// In the arena that the kernel has just filled. Copies of a packet share it.
    Lent(Range<usize>),
}

impl Bytes {
    #[inline]
    pub fn view<'a>(&'a self, arena: &'a [u8]) -> &'a [u8] {
        match self {
            Bytes::Own(buffer) => &buffer.all[buffer.hidden..],
            Bytes::Lent(range) => &arena[range.clone()],
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Bytes::Own(buffer) => buffer.all.len() - buffer.hidden,
            Bytes::Lent(range) => range.len(),
        }
    }

    /// About what it takes up, with its packet.
    pub(crate) fn room(&self) -> usize {
        match self {
            Bytes::Own(buffer) => buffer.all.capacity() + 128,
            Bytes::Lent(range) => range.len() + 128,
        }
    }

    /// For one that is to be changed, or is to outlast the arena.
    pub fn keep(&mut self, arena: &[u8]) -> &mut Buffer {
        match self {
            Bytes::Own(buffer) => buffer,
            Bytes::Lent(range) => {
                *self = Bytes::Own(Buffer::copy_of(&arena[range.clone()], 0));
                self.keep(arena)
            }
        }
    }
}

/// What the host knows of where a packet came from. Packets that are made from it have the same. The default is nowhere.
pub trait Origin: Copy + Default + Send + 'static {
    /// For a port service's packet, which has no headers: as if it were received.
    fn ends(&self) -> Option<Ends> {
        None
    }
}

/// A packet's number, where there is no network.
impl Origin for u64 {}

pub struct Packet<O> {
    pub bytes: Bytes,
    pub origin: O,
    pub direction: Direction,
    pub arrived: u64,
    /// The plug-in has created it.
    pub made: bool,
    /// It leaves without the plug-in of the moment having had it.
    pub left_over: bool,
    /// Its place among those that came.
    pub(crate) order: u64,
    /// For an IP packet that was changed or created: the ends that it is entitled to.
    pub(crate) claim: Option<Box<Option<Ends>>>,
}

/// What a plug-in has made of an IP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vetted {
    Untouched,
    Changed,
    /// A datagram whose remote end is another than it was.
    Redirected,
    Forged,
}

impl<O> Packet<O> {
    #[inline]
    pub fn new(bytes: Bytes, origin: O, direction: Direction, arrived: u64) -> Packet<O> {
        Packet { bytes, origin, direction, arrived, made: false, left_over: false, order: 0, claim: None }
    }

    /// Before the first change to an IP packet.
    pub(crate) fn stake_claim(&mut self) {
        if self.claim.is_none() {
            self.claim = Some(Box::new(headers::ends(self.bytes.view(&[]))));
        }
    }

    /// Seals an IP packet that was changed, and compares its ends with those that it had.
    #[inline]
    pub fn vet(&mut self) -> Vetted {
        let Some(claim) = &self.claim else { return Vetted::Untouched };
        let bytes = self.bytes.keep(&[]).shown();
        headers::seal(bytes);
        let (Some(was), Some(is)) = (**claim, headers::ends(bytes)) else { return Vetted::Forged };
        let redirected = match self.direction {
            Direction::Up => Ends { destination: is.destination, ..was },
            Direction::Down => Ends { source: is.source, ..was },
        };
        match is {
            _ if is == was => Vetted::Changed,
            _ if is == redirected && is.protocol != TCP => Vetted::Redirected,
            _ => Vetted::Forged,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use netweir_wire::{ETHERNET_HEADER, Ip, UDP, build};

    fn vetted(protocol: u8, direction: Direction, change: fn(&mut Vec<u8>)) -> Vetted {
        let message = if protocol == UDP { build::udp(1, 2, b"data") } else { build::reset(1, 2, 3) };
        let frame = build::whole(&Ip::new([192, 0, 2, 1].into(), [192, 0, 2, 2].into(), protocol), message);
        let mut packet = Packet::new(Bytes::Own(Buffer::copy_of(&frame[ETHERNET_HEADER..], 0)), 0u64, direction, 0);
        packet.stake_claim();
        change(&mut packet.bytes.keep(&[]).all);
        packet.vet()
    }

    #[test]
    fn only_the_remote_end_of_a_datagram_may_change() {
        use {Direction::*, Vetted::*};
        let [source, port, destination]: [fn(&mut Vec<u8>); 3] = [|ip| ip[15] = 9, |ip| ip[21] = 9, |ip| ip[19] = 9];
        assert_eq!([source, port, destination].map(|change| vetted(UDP, Up, change)), [Forged, Forged, Redirected]);
        assert_eq!([source, destination].map(|change| vetted(UDP, Down, change)), [Redirected, Forged]);
        assert_eq!([source, destination].map(|change| vetted(TCP, Up, change)), [Forged, Forged]);
        assert_eq!(vetted(UDP, Up, |ip| ip.extend(b"more")), Changed);
    }

    #[test]
    fn a_packet_cannot_become_a_syn_a_fragment_or_a_stump() {
        assert_eq!(vetted(TCP, Direction::Up, |ip| ip[33] = 2), Vetted::Forged);
        assert_eq!(vetted(UDP, Direction::Up, |ip| ip[6] = 0x20), Vetted::Forged);
        assert_eq!(vetted(UDP, Direction::Up, |ip| ip[0] = 0x4f), Vetted::Forged);
        assert_eq!(vetted(UDP, Direction::Up, |ip| ip.truncate(27)), Vetted::Forged);
        assert_eq!(vetted(UDP, Direction::Up, Vec::clear), Vetted::Forged);
    }
}
