//! The packets that a plug-in holds, by the numbers that it knows them under.
//!
//! A number has its slot in the low half, and the slot's generation above. So one that was given up names nothing.

use crate::packet::Packet;
use wasmtime::{Result, bail, format_err};

/// What held packets may take on average.
const AVERAGE: usize = 8 << 10;
const LARGEST: usize = 64 << 10;

struct Slot<O> {
    number: u32,
    packet: Option<Packet<O>>,
}

pub struct Holding<O> {
    slots: Vec<Slot<O>>,
    free: Vec<u16>,
    most: usize,
    bytes: usize,
    /// By direction: those that came, rather than being made.
    pub came: [usize; 2],
    /// How many of those it has given up.
    pub given_up: [u64; 2],
}

fn not_held(number: u32) -> wasmtime::Error {
    format_err!("used packet {number}, which it does not hold: it has given that up, or never had it")
}

impl<O> Holding<O> {
    pub fn new(most: u64) -> Holding<O> {
        let most = u16::try_from(most).unwrap_or(u16::MAX).into();
        Holding { slots: Vec::new(), free: Vec::new(), most, bytes: 0, came: [0; 2], given_up: [0; 2] }
    }

    pub fn count(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// What all its packets may take.
    pub fn most_bytes(&self) -> usize {
        self.most * AVERAGE + LARGEST
    }

    /// It is held even if that passes a limit, so that it is not lost: see [`Holding::check`].
    #[inline]
    pub fn put(&mut self, packet: Packet<O>) -> u32 {
        self.bytes += packet.bytes.size();
        self.came[packet.direction] += usize::from(!packet.made);
        let index = self.free.pop().map_or(self.slots.len(), usize::from);
        if index == self.slots.len() {
            self.slots.push(Slot { number: u32::try_from(index).unwrap_or(0), packet: None });
        }
        let slot = &mut self.slots[index];
        // Neither zero nor negative.
        slot.number = if slot.number >> 16 == 0x7fff { slot.number & 0xffff } else { slot.number } + (1 << 16);
        slot.packet = Some(packet);
        slot.number
    }

    /// After a call, and after each packet that is made or enlarged.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.count() > self.most {
            bail!("held {} packets, past max-packets={}", self.count(), self.most);
        }
        if self.bytes > self.most_bytes() {
            bail!("held {} KiB of packets, past 8 KiB for each of max-packets={}", self.bytes >> 10, self.most);
        }
        Ok(())
    }

    #[inline]
    fn place(&mut self, number: u32) -> Option<&mut Option<Packet<O>>> {
        self.slots.get_mut((number & 0xffff) as usize).filter(|slot| slot.number == number).map(|slot| &mut slot.packet)
    }

    /// Its size may change only by [`Holding::resized`].
    #[inline]
    pub fn get(&mut self, number: u32) -> Result<&mut Packet<O>> {
        self.place(number).and_then(Option::as_mut).ok_or_else(|| not_held(number))
    }

    pub fn resized(&mut self, before: usize, after: usize) -> Result<()> {
        self.bytes = self.bytes - before + after;
        self.check()
    }

    #[inline]
    pub fn take(&mut self, number: u32) -> Result<Packet<O>> {
        let packet = self.place(number).and_then(Option::take).ok_or_else(|| not_held(number))?;
        self.free.push((number & 0xffff) as u16);
        self.bytes -= packet.bytes.size();
        self.came[packet.direction] -= usize::from(!packet.made);
        self.given_up[packet.direction] += u64::from(!packet.made);
        Ok(packet)
    }

    pub fn all(&self) -> impl Iterator<Item = &Packet<O>> {
        self.slots.iter().filter_map(|slot| slot.packet.as_ref())
    }

    /// Copies those that lie in the arena.
    pub fn keep_all(&mut self, arena: &[u8]) {
        if self.count() != 0 {
            for packet in self.slots.iter_mut().filter_map(|slot| slot.packet.as_mut()) {
                packet.bytes.keep(arena);
            }
        }
    }

    /// Those that came, in that order. Those that were made are gone.
    pub fn take_all(&mut self) -> Vec<Packet<O>> {
        let numbers: Vec<_> = self.slots.iter().filter(|slot| slot.packet.is_some()).map(|slot| slot.number).collect();
        let mut all: Vec<_> = numbers.into_iter().filter_map(|it| self.take(it).ok()).filter(|it| !it.made).collect();
        all.sort_by_key(|packet| packet.order);
        all
    }
}
