//! A ring of records in shared memory, with one writer and one reader.
//!
//! Neither trusts the other: whatever one stores, the other stays within the ring. Both
//! positions are in the ring and move only past whole records, so either may die at any time.

pub mod packet;

use netweir_sys::shared::Shared;
use netweir_sys::{Errno, Fd, Result};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// Covers the words below, and [`packet`].
const VERSION: u64 = 1;
/// Room for the largest frame with its notes.
pub const LONGEST_RECORD: usize = 80 << 10;
const SIZES: std::ops::RangeInclusive<usize> = 256 << 10..=256 << 20;
/// Each record starts with its size.
const PREFIX: usize = 4;

/// What the writer and the reader each store is in a cache line of its own.
#[derive(Clone, Copy)]
enum Word {
    Version = 0,
    Written = 8,
    Dropped = 9,
    Read = 16,
    Asleep = 24,
}

pub struct Ring(Shared);

impl Ring {
    /// `size` is a power of two from 256 KiB to 256 MiB.
    pub fn create(size: usize) -> Result<(Ring, OwnedFd)> {
        let file = Shared::create("weir-ring", size)?;
        Ring(Shared::map(Fd::of(&file))?).word(Word::Version).store(VERSION, SeqCst);
        Ok((Ring::open(Fd::of(&file))?, file))
    }

    pub fn open(file: Fd) -> Result<Ring> {
        let ring = Ring(Shared::map(file)?);
        let fits = ring.0.size().is_power_of_two() && SIZES.contains(&ring.0.size());
        if fits && ring.word(Word::Version).load(SeqCst) == VERSION { Ok(ring) } else { Err(Errno::INVAL) }
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        &self.0.words()[word as usize]
    }

    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// How many bytes wait to be read.
    pub fn used(&self) -> usize {
        let used = self.word(Word::Written).load(SeqCst).wrapping_sub(self.word(Word::Read).load(Acquire));
        usize::try_from(used).unwrap_or(usize::MAX).min(self.size())
    }

    /// Where a position is, and how many of so many bytes lie before the ring's end.
    fn locate(&self, position: u64, size: usize) -> (usize, usize) {
        let offset = usize::try_from(position & (self.size() as u64 - 1)).unwrap_or(0);
        (offset, size.min(self.size() - offset))
    }

    /// Adds one record. False if there is no room.
    pub fn push(&self, parts: &[&[u8]]) -> bool {
        let size: usize = parts.iter().map(|part| part.len()).sum();
        if size > LONGEST_RECORD || self.used() + PREFIX + size > self.size() {
            return false;
        }
        let prefix = u32::try_from(size).unwrap_or(0).to_ne_bytes();
        let mut position = self.word(Word::Written).load(Relaxed);
        for part in [&prefix[..]].iter().chain(parts) {
            let (offset, first) = self.locate(position, part.len());
            self.0.write(offset, &part[..first]);
            self.0.write(0, &part[first..]);
            position = position.wrapping_add(part.len() as u64);
        }
        self.word(Word::Written).store(position, SeqCst);
        true
    }

    fn copy_out(&self, position: u64, size: usize, out: &mut Vec<u8>) {
        let (offset, first) = self.locate(position, size);
        out.clear();
        self.0.read(offset, first, out);
        self.0.read(0, size - first, out);
    }

    /// Takes the next record, in place of what `record` held. False if there is none.
    /// A size that cannot be right discards all that waits.
    pub fn pop(&self, record: &mut Vec<u8>) -> bool {
        let (used, position) = (self.used(), self.word(Word::Read).load(Relaxed));
        if used == 0 {
            return false;
        }
        self.copy_out(position, PREFIX, record);
        let size = record.first_chunk().map_or(0, |prefix| u32::from_ne_bytes(*prefix)) as usize;
        if size > LONGEST_RECORD || PREFIX + size > used {
            self.word(Word::Read).store(self.word(Word::Written).load(Acquire), Release);
            return false;
        }
        self.copy_out(position.wrapping_add(PREFIX as u64), size, record);
        self.word(Word::Read).store(position.wrapping_add((PREFIX + size) as u64), Release);
        true
    }

    /// For a writer that gives a record up.
    pub fn count_drop(&self) {
        self.word(Word::Dropped).fetch_add(1, Relaxed);
    }

    pub fn dropped(&self) -> u64 {
        self.word(Word::Dropped).load(Relaxed)
    }

    /// The reader asks to be woken. False if there is something to read already.
    pub fn fall_asleep(&self) -> bool {
        self.word(Word::Asleep).store(1, SeqCst);
        self.used() == 0
    }

    /// After writing: whether the writer must wake the reader. It is true once for each sleep.
    pub fn must_wake(&self) -> bool {
        self.word(Word::Asleep).load(SeqCst) != 0 && self.used() != 0 && self.word(Word::Asleep).swap(0, SeqCst) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends() -> (Ring, Ring) {
        let (writer, file) = Ring::create(*SIZES.start()).unwrap();
        (writer, Ring::open(Fd::of(&file)).unwrap())
    }

    #[test]
    fn records_come_whole_and_in_order_round_the_end() {
        let ((writer, reader), mut record) = (ends(), Vec::new());
        let nth = |n: usize| vec![n.to_le_bytes()[0]; n * 7919 % 70_000];
        let mut written = 0;
        for read in 0..500 {
            while writer.push(&[b"head", &nth(written)]) {
                written += 1;
            }
            assert!(reader.pop(&mut record));
            assert_eq!(record, [b"head", &nth(read)[..]].concat());
        }
    }

    #[test]
    fn a_sleeping_reader_is_woken_once() {
        let (writer, reader) = ends();
        assert!(reader.fall_asleep() && !writer.must_wake());
        writer.push(&[b"x"]);
        assert_eq!([writer.must_wake(), writer.must_wake(), reader.fall_asleep()], [true, false, false]);
    }

    #[test]
    fn nothing_that_the_other_end_stores_leads_outside_the_ring() {
        let ((ours, theirs), mut record) = (ends(), Vec::new());
        let odd = [0, 1, 3, 262_143, 262_144, 262_145, u64::MAX - 2, u64::MAX];
        for (written, read, fill) in odd.iter().flat_map(|&a| odd.iter().flat_map(move |&b| [(a, b, 0), (a, b, 255)])) {
            theirs.0.write(0, &vec![fill; theirs.size()]);
            theirs.word(Word::Written).store(written, SeqCst);
            theirs.word(Word::Read).store(read, SeqCst);
            assert!(!ours.pop(&mut record) || (fill == 0 && record.is_empty()));
            ours.push(&[&[1; 70_000]]);
            assert!(ours.used() <= ours.size());
        }
    }
}
