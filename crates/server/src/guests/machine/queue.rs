//! The device's side of a split virtqueue (virtio 1.2, section 2.7). The machine may write anything to it, at any time.
//!
//! Buffers are used in order, so the ring's own count of used ones says where to go on. `virtio-queue` shows the
//! machine each buffer as it is used, which the several buffers of one frame must not be.

use super::Stop;
use super::memory::Memory;
use netweir_sys::Fd;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;
use vm_memory::{Bytes, VolatileSlice};

pub const LARGEST: u16 = 1024;
/// Of one chain; the kernel takes 1024 in one call.
const MOST_PARTS: usize = 256;
const DESCRIPTOR: usize = 16;
const NEXT: u64 = 1;
const WRITABLE: u64 = 2;
const INDIRECT: u64 = 4;
/// In either ring's flags: the other side need not be woken.
const QUIET: u16 = 1;

/// Where a queue is, by the front end's addresses.
#[derive(Clone, Copy, Default)]
pub struct Rings {
    pub size: u16,
    pub descriptors: u64,
    pub used: u64,
    pub available: u64,
}

impl Rings {
    /// The descriptors, the available ring and the used one.
    pub fn find(self, memory: &Memory) -> Option<[VolatileSlice<'_>; 3]> {
        let count = usize::from(Some(self.size).filter(|size| size.is_power_of_two())?);
        let find = |address, size| memory.of_front_end(address, size);
        Some([
            find(self.descriptors, DESCRIPTOR * count)?,
            find(self.available, 6 + 2 * count)?,
            find(self.used, 6 + 8 * count)?,
        ])
    }
}

pub struct Queue<'m> {
    memory: &'m Memory,
    size: u16,
    descriptors: VolatileSlice<'m>,
    available: VolatileSlice<'m>,
    used: VolatileSlice<'m>,
    /// Each side says at which buffer it wants to be woken.
    by_index: bool,
    /// Counts of buffers: offered as far as we have seen, taken, used, shown to be used, and signalled.
    offered: u16,
    taken: u16,
    filled: u16,
    shown: u16,
    signalled: u16,
}

fn load(ring: &VolatileSlice, at: usize) -> u16 {
    u16::from_le(ring.load(at, Acquire).unwrap_or(0))
}

fn store(ring: &VolatileSlice, at: usize, value: u16) {
    let _ = ring.store(value.to_le(), at, Release);
}

impl<'m> Queue<'m> {
    /// `None` if the rings are not in the memory.
    pub fn new(memory: &'m Memory, rings: Rings, by_index: bool) -> Option<Queue<'m>> {
        let [descriptors, available, used] = rings.find(memory)?;
        let filled = u16::from_le(used.load(2, Acquire).ok()?);
        Some(Queue {
            memory,
            size: rings.size,
            descriptors,
            available,
            used,
            by_index,
            offered: filled,
            taken: filled,
            filled,
            shown: filled,
            signalled: filled,
        })
    }

    /// Whether we hold every buffer that the ring can have.
    pub fn is_exhausted(&self) -> bool {
        self.taken.wrapping_sub(self.filled) == self.size
    }

    /// Whether a driver that keeps it half full has room for the largest frame.
    pub fn is_large(&self) -> bool {
        self.size >= 128
    }

    fn slot(&self, count: u16) -> usize {
        usize::from(count & (self.size - 1))
    }

    /// Takes the next buffer, and adds its parts. One that is malformed has none.
    pub fn take(&mut self, writable: bool, parts: &mut Vec<VolatileSlice<'m>>) -> Result<Option<u16>, Stop> {
        if self.offered == self.taken {
            self.offered = load(&self.available, 2);
        }
        match self.offered.wrapping_sub(self.taken) {
            0 => return Ok(None),
            waiting if u32::from(waiting) + u32::from(self.taken.wrapping_sub(self.filled)) > self.size.into() => {
                return Err(Stop::BadRing);
            }
            _ => {}
        }
        let (head, before) = (load(&self.available, 4 + 2 * self.slot(self.taken)), parts.len());
        self.taken = self.taken.wrapping_add(1);
        if self.follow(head, writable, parts).is_none() {
            parts.truncate(before);
        }
        Ok(Some(head))
    }

    fn follow(&self, head: u16, writable: bool, parts: &mut Vec<VolatileSlice<'m>>) -> Option<()> {
        let (mut table, mut index, mut is_indirect, first) = (self.descriptors, usize::from(head), false, parts.len());
        for _ in 0..MOST_PARTS {
            let [mut address, rest] = table.read_obj::<[u64; 2]>(index * DESCRIPTOR).ok()?.map(u64::from_le);
            let (mut size, flags) = (usize::try_from(rest & 0xffff_ffff).ok()?, rest >> 32);
            if flags & INDIRECT != 0 {
                table = self.memory.physical(address, size).filter(|_| !is_indirect)?;
                (index, is_indirect) = (0, true);
                continue;
            }
            while size > 0 {
                let part = self
                    .memory
                    .physical(address, size)
                    .filter(|_| (flags & WRITABLE != 0) == writable && parts.len() - first < MOST_PARTS)?;
                (address, size) = (address.checked_add(part.len() as u64)?, size - part.len());
                parts.push(part);
            }
            if flags & NEXT == 0 {
                return Some(());
            }
            index = usize::try_from(rest >> 48).ok()?;
        }
        None
    }

    /// Gives the oldest buffer back, with so many bytes written. The machine sees it only after [`Queue::show`].
    pub fn give(&mut self, head: u16, size: usize) {
        let entry = [u32::from(head), size.try_into().unwrap_or(0)].map(u32::to_le);
        let _ = self.used.write_obj(entry, 4 + 8 * self.slot(self.filled));
        self.filled = self.filled.wrapping_add(1);
    }

    pub fn show(&mut self) {
        if std::mem::replace(&mut self.shown, self.filled) != self.filled {
            store(&self.used, 2, self.filled);
        }
    }

    /// Interrupts the machine if it has asked to hear of what was shown.
    pub fn signal(&mut self, call: Fd) {
        let news = self.shown.wrapping_sub(std::mem::replace(&mut self.signalled, self.shown));
        if news == 0 {
            return;
        }
        fence(SeqCst);
        let awaited =
            || self.shown.wrapping_sub(load(&self.available, 4 + 2 * usize::from(self.size))).wrapping_sub(1) < news;
        if if self.by_index { awaited() } else { load(&self.available, 0) & QUIET == 0 } {
            crate::fixed::ring(call);
        }
    }

    /// Asks to be woken for the next buffer, or not. True if one has come meanwhile.
    pub fn listen(&mut self, wanted: bool) -> bool {
        match (self.by_index, wanted) {
            (true, true) => store(&self.used, 4 + 8 * usize::from(self.size), self.taken),
            (true, false) => {}
            (false, _) => store(&self.used, 0, if wanted { 0 } else { QUIET }),
        }
        if wanted {
            fence(SeqCst);
        }
        wanted && load(&self.available, 2) != self.taken
    }
}

#[cfg(test)]
mod tests {
    use super::super::memory::Bounds;
    use super::*;

    const RINGS: Rings = Rings { size: 4, descriptors: 0, available: 0x100, used: 0x200 };

    /// Two regions that adjoin in the machine, with these descriptors, of which the first is offered.
    fn memory(descriptors: &[(u64, u32, u64, u16)], offered: u16) -> Memory {
        let mut memory = Memory::default();
        for start in [0, 0x1000] {
            let file = netweir_sys::mapping::create::<[u8; 0x1000]>("memory").unwrap();
            memory.add(Bounds { physical: start, size: 0x1000, user: start, offset: 0 }, file.into()).unwrap();
        }
        let page = memory.physical(0, 0x1000).unwrap();
        for (index, &(address, size, flags, next)) in descriptors.iter().enumerate() {
            page.write_obj([address, u64::from(size) | flags << 32 | u64::from(next) << 48], index * DESCRIPTOR)
                .unwrap();
        }
        store(&page, 0x102, offered);
        memory
    }

    fn sizes(descriptors: &[(u64, u32, u64, u16)]) -> Vec<usize> {
        let (memory, mut parts) = (memory(descriptors, 1), Vec::new());
        assert_eq!(Queue::new(&memory, RINGS, false).unwrap().take(false, &mut parts), Ok(Some(0)));
        parts.iter().map(VolatileSlice::len).collect()
    }

    #[test]
    fn a_chain_is_followed_through_a_table_and_across_regions() {
        assert_eq!(
            sizes(&[(0x20, 32, INDIRECT, 0), (0, 0, 0, 0), (0x800, 12, NEXT, 1), (0xff0, 100, 0, 0)]),
            [12, 16, 84]
        );
    }

    #[test]
    fn a_malformed_chain_has_no_parts() {
        for chain in [
            (0x800, 1, NEXT, 0),
            (0x800, 0, NEXT, 0),
            (0x800, 1, NEXT, 4),
            (0x1fff, 2, 0, 0),
            (u64::MAX, u32::MAX, 0, 0),
            (0x800, 1, WRITABLE, 0),
            (0, 16, INDIRECT, 0),
            (0x800, 15, INDIRECT, 0),
        ] {
            assert_eq!(sizes(&[chain]), [0; 0], "{chain:x?}");
        }
    }

    #[test]
    fn more_buffers_than_the_ring_has_end_it() {
        let memory = memory(&[], 5);
        assert_eq!(Queue::new(&memory, RINGS, false).unwrap().take(false, &mut Vec::new()), Err(Stop::BadRing));
        assert!(Queue::new(&memory, Rings { used: 0x1ff0, ..RINGS }, false).is_none());
    }
}
