//! The pool of pipes. A stream keeps one only while its destination is full.
//!
//! Pipes count against an allowance that all the user's programs share, so there are few.
//! Once the roomy ones are all stuck, streams read only what they can surely pass on.

use crate::state::{PIPES, State};
use netweir_flow::stream::{PipeId, Side};
use netweir_sys::Fd;

const ROOMY: usize = 16;
/// 64 slots, each of which refers to as much as 32 KiB of a socket's buffer.
const ROOMY_SIZE: usize = 256 << 10;

pub struct Pipes {
    state: &'static State,
    /// One bit for each pipe that no stream holds.
    free: u64,
}

impl Pipes {
    pub fn new(state: &'static State) -> Pipes {
        let held = state
            .flows
            .rows()
            .filter(|(_, flow)| flow.is_live())
            .flat_map(|(_, flow)| Side::BOTH.map(|side| flow.stream.from(side).pipe.get()));
        Pipes { state, free: held.filter(|&pipe| pipe != PipeId::NONE).fold(u64::MAX, |free, pipe| free & !bit(pipe)) }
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
        self.free &= !(1 << index);
        u8::try_from(index + 1).ok().map(PipeId)
    }

    pub fn give_back(&mut self, pipe: PipeId) {
        self.free |= bit(pipe);
    }

    /// The end to read, and the end to write.
    pub fn ends(&self, pipe: PipeId) -> [Fd; 2] {
        self.state.pipes[index(pipe)].get()
    }
}

fn index(pipe: PipeId) -> usize {
    usize::from(pipe.0.wrapping_sub(1)) % PIPES
}

fn bit(pipe: PipeId) -> u64 {
    1 << index(pipe)
}
