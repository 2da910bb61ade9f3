//! One TCP connection as two sockets, joined by splicing through pipes.
//!
//! Payload is only ever in a socket or a pipe (or what the [`Kernel`] offers as one), or,
//! for an urgent byte, in the record.
//!
//! So the worker may die between any system call and the store that notes
//! its result: [`Stream::recover`] works out from the kernel what happened.
//!
//! An end of file is passed on only if a FIN really came. Whatever else ends a
//! source ends the other side with a reset, after the data.

mod pump;
mod recover;
#[cfg(test)]
mod simulation;
mod urgent;

use crate::Flag;
use netweir_tree::Direction;
use std::cell::Cell;
use zerocopy::FromBytes;

/// One of a stream's two sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Guest = 0,
    Host = 1,
}

impl Side {
    pub const BOTH: [Side; 2] = [Side::Guest, Side::Host];

    pub fn other(self) -> Side {
        Side::BOTH[1 - self as usize]
    }

    /// The direction of what is read from this socket.
    pub fn direction(self) -> Direction {
        Direction::BOTH[self as usize]
    }

    pub fn source_of(direction: Direction) -> Side {
        Side::BOTH[direction as usize]
    }
}

/// Names a pipe of the pool. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct PipeId(pub u8);

impl PipeId {
    pub const NONE: PipeId = PipeId(0);
}

/// Why a socket moved nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    WouldBlock,
    Reset,
}

/// Why a direction stopped moving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The source has nothing more for now, or for ever.
    Idle,
    /// The destination is full.
    Blocked,
    /// The budget is spent.
    Spent,
    /// Every pipe is in use.
    NoPipe,
}

/// The two sockets of one stream, and the pool of pipes.
pub trait Kernel {
    /// An empty pipe for bytes bound for `to`, and how many it may be given.
    fn lease(&mut self, to: Side) -> Result<(PipeId, usize), Pause>;
    fn release(&mut self, pipe: PipeId);
    /// Socket to pipe. It stops before an urgent byte, where it may return zero.
    fn fill(&mut self, from: Side, pipe: PipeId, most: usize) -> Result<usize, Stop>;
    fn drain(&mut self, pipe: PipeId, to: Side, most: usize) -> Result<usize, Stop>;
    fn discard(&mut self, pipe: PipeId);
    fn pipe_size(&mut self, pipe: PipeId) -> usize;
    fn shut_down(&mut self, to: Side);
    /// The next byte, if it is urgent. It stays unread.
    fn peek_urgent(&mut self, from: Side) -> Option<u8>;
    /// Reads one byte straight into `place`.
    fn read_byte(&mut self, from: Side, place: &Cell<u8>);
    fn send_urgent(&mut self, to: Side, byte: u8) -> Result<(), Stop>;
    /// A number that grows by one with each byte written.
    fn write_position(&mut self, to: Side) -> u64;
    /// Bytes that were read from the socket, plus one if a FIN has come.
    fn read_position(&mut self, from: Side) -> u64;
    /// Whether the kernel is done with the connection, cleanly or not.
    fn is_closed(&mut self, side: Side) -> bool;
}

/// How far a direction has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
struct Progress(u8);

impl Progress {
    const OPEN: Progress = Progress(0);
    /// The source's FIN was read, and may have been passed on.
    const ENDING: Progress = Progress(1);
    const ENDED: Progress = Progress(2);
    /// A reset on either side stopped it.
    const CUT: Progress = Progress(3);
}

/// One direction, and what is known of the socket that it reads.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Half {
    /// Bytes read from the source.
    pub taken: Cell<u64>,
    /// Bytes written to the destination. The rest are in the pipe.
    pub given: Cell<u64>,
    urgent: urgent::Urgent,
    progress: Cell<Progress>,
    pub pipe: Cell<PipeId>,
    /// The source may have data. Cleared only once it proves empty.
    pub readable: Flag,
    /// The source's peer has sent a FIN or a reset.
    pub hung_up: Flag,
    /// The source has had urgent data at some time.
    pub saw_urgent: Flag,
    /// The source was reset, or timed out.
    pub broken: Flag,
}

impl Half {
    /// Whether everything, the FIN included, has been passed on.
    pub fn has_ended(&self) -> bool {
        self.progress.get() == Progress::ENDED
    }

    /// Whether nothing more will move.
    pub fn is_over(&self) -> bool {
        self.has_ended() || self.progress.get() == Progress::CUT
    }

    /// Whether bytes, or a FIN, wait for the destination.
    pub fn is_holding(&self) -> bool {
        self.pipe.get() != PipeId::NONE || self.urgent.is_pending() || self.progress.get() == Progress::ENDING
    }

    /// Whether a budget could be used now.
    pub fn wants_budget(&self) -> bool {
        self.readable.get() && self.progress.get() == Progress::OPEN && !self.is_holding()
    }
}

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Stream {
    halves: [Half; 2],
}

impl Stream {
    /// The direction that reads from `side`.
    pub fn from(&self, side: Side) -> &Half {
        &self.halves[side as usize]
    }

    pub fn is_broken(&self) -> bool {
        self.halves.iter().any(|half| half.broken.get())
    }

    pub fn is_over(&self) -> bool {
        self.halves.iter().all(Half::is_over)
    }

    /// Notes that a socket has failed. What it had received is still passed on.
    pub fn break_side(&self, side: Side) {
        self.from(side).readable.set(true);
        self.from(side).broken.set(true);
    }

    /// Makes the record new again.
    pub fn clear(&self) {
        for half in &self.halves {
            half.taken.set(0);
            half.given.set(0);
            half.urgent.clear();
            half.progress.set(Progress::OPEN);
            half.pipe.set(PipeId::NONE);
            for flag in [&half.readable, &half.hung_up, &half.saw_urgent, &half.broken] {
                flag.set(false);
            }
        }
    }
}
