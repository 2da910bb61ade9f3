//! The pool of pipes, and of trays, which stand in for pipes for short messages.
//! A stream keeps one only while its destination is full.
//!
//! Pipes count against an allowance that all the user's programs share, so there are few.
//! Once the roomy ones are all stuck, streams read only what they can surely pass on.

use crate::state::{PIPES, State};
use netweir_flow::stream::{PipeId, Side};
use netweir_sys::Fd;
use netweir_sys::tray::Tray;

const ROOMY: usize = 16;
/// 64 slots, each of which refers to as much as 32 KiB of a socket's buffer.
const ROOMY_SIZE: usize = 256 << 10;

pub enum Vessel {
    Pipe { read: Fd, write: Fd },
    Tray(&'static Tray),
}

pub struct Pipes {
    state: &'static State,
    /// One bit for each that no stream holds: the pipes, then the trays.
    free: u128,
}

impl Pipes {
    pub fn new(state: &'static State) -> Pipes {
        let live = state.flows.rows().filter(|(_, flow)| flow.is_live());
        let held = live.flat_map(|(_, flow)| Side::BOTH.map(|side| flow.stream.from(side).pipe.get()));
        let free = held.filter(|&pipe| pipe != PipeId::NONE).fold(u128::MAX, |free, pipe| free & !(1 << index(pipe)));
        Pipes { state, free }
    }

    /// Whether the next pipe may be filled beyond what its destination has room for.
    pub fn has_roomy(&self) -> bool {
        (self.free.trailing_zeros() as usize) < ROOMY
    }

    pub fn take(&mut self) -> Option<PipeId> {
        let index = self.free.trailing_zeros() as usize;
        let ends = self.state.pipes.get(index)?;
        if !ends.get()[0].is_some() {
            ends.set(netweir_sys::pipe((index < ROOMY).then_some(ROOMY_SIZE)).ok()?);
        }
        self.mark_taken(index)
    }

    pub fn take_tray(&mut self) -> Option<PipeId> {
        let index = (self.free >> PIPES).trailing_zeros() as usize;
        self.state.trays.get(index)?.clear();
        self.mark_taken(PIPES + index)
    }

    fn mark_taken(&mut self, index: usize) -> Option<PipeId> {
        self.free &= !(1 << index);
        u8::try_from(index + 1).ok().map(PipeId)
    }

    pub fn give_back(&mut self, pipe: PipeId) {
        self.free |= 1 << index(pipe);
    }

    pub fn get(&self, pipe: PipeId) -> Vessel {
        match self.state.pipes.get(index(pipe)).map(std::cell::Cell::get) {
            Some([read, write]) => Vessel::Pipe { read, write },
            None => Vessel::Tray(&self.state.trays[index(pipe) - PIPES]),
        }
    }
}

fn index(pipe: PipeId) -> usize {
    usize::from(pipe.0) - 1
}
