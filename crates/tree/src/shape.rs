//! A VIF's policy in one direction, and what the policies up to the root come to.

use crate::{PACKET, time_of};
use zerocopy::FromBytes;

/// Chances are in parts of this.
pub const BILLION: u32 = 1_000_000_000;

/// Of two blocks on one path, the later in this list holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes)]
#[repr(transparent)]
pub struct Block(u32);

impl Block {
    pub const NONE: Block = Block(0);
    pub const HOLD: Block = Block(1);
    pub const DROP: Block = Block(2);
    pub const REFUSE: Block = Block(3);
}

/// A place in a pool: of traces, in lines, or of rules and programs, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes)]
#[repr(C)]
pub struct Span {
    pub start: u32,
    pub length: u32,
}

impl Span {
    pub fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.start as usize + self.length as usize
    }
}

/// Rates are bits per second. Zero turns a field off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct Shape {
    pub rate: u64,
    pub min: u64,
    /// How far the real link's round trip may rise.
    pub background: u64,
    pub delay: u64,
    pub jitter: u64,
    pub queue_time: u64,
    pub seed: u64,
    /// When it changes, the random numbers and the trace start again.
    pub edition: u64,
    pub trace: Span,
    pub queue_packets: u32,
    pub loss: u32,
    pub reorder: u32,
    /// Zero counts as one.
    pub weight: u32,
    pub priority: i32,
    pub block: Block,
}

impl Shape {
    /// Whether packets wait in one drop-tail queue, rather than flows for their turns.
    pub fn has_queue(&self) -> bool {
        self.trace.length != 0 || (self.rate != 0 && (self.queue_time != 0 || self.queue_packets != 0))
    }

    /// Whether it treats the packets of one large frame differently.
    fn is_fine(&self) -> bool {
        self.loss != 0 || self.reorder != 0 || self.has_queue()
    }

    pub fn needs_packets(&self) -> bool {
        self.is_fine() || self.delay != 0 || self.jitter != 0 || self.block == Block::DROP
    }

    /// How long a full queue takes to drain at `rate`.
    pub(crate) fn queue_depth(&self) -> u64 {
        self.queue_time.max(time_of(u64::from(self.queue_packets) * PACKET, self.rate))
    }
}

/// The sum of the shapes from one VIF up to the root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// The lowest ceiling.
    pub rate: Option<u64>,
    pub block: Block,
    /// The lowest.
    pub background: Option<u64>,
    /// Delays and jitters together.
    pub delay: u64,
    pub needs_packets: bool,
    /// Large frames must be cut into packets.
    pub fine: bool,
    pub has_queue: bool,
}

impl Path {
    pub fn through(self, shape: &Shape) -> Path {
        let lowest = |one: Option<u64>, other: u64| one.into_iter().chain((other != 0).then_some(other)).min();
        Path {
            rate: lowest(self.rate, shape.rate),
            block: self.block.max(shape.block),
            background: lowest(self.background, shape.background),
            delay: self.delay.saturating_add(shape.delay).saturating_add(shape.jitter),
            needs_packets: self.needs_packets || shape.needs_packets(),
            fine: self.fine || shape.is_fine(),
            has_queue: self.has_queue || shape.has_queue(),
        }
    }

    /// Whether traffic can pass without a turn.
    pub fn is_free(&self) -> bool {
        self.rate.is_none() && self.block == Block::NONE
    }
}
