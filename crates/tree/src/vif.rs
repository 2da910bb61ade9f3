//! What a VIF has used, as stored.

use crate::ceiling::Ceiling;
use crate::{SECOND, Shape};
use std::cell::Cell;
use zerocopy::FromBytes;

/// No walk towards the root takes more steps.
pub const DEEPEST: usize = 72;

/// An index into the table of VIFs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes)]
#[repr(transparent)]
pub struct VifId(pub u32);

impl VifId {
    pub const ROOT: VifId = VifId(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Counters {
    pub bytes: Cell<u64>,
    pub packets: Cell<u64>,
    pub drops: Cell<u64>,
}

/// One direction of a VIF.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Lane {
    pub counters: Counters,
    pub(crate) ceiling: Ceiling,
    /// The guaranteed rate.
    pub(crate) floor: Ceiling,
    /// A moving average of the time spent in a queue, and when it last moved.
    wait: [Cell<u64>; 2],
    /// The [`Shape::edition`] that the fields below belong to.
    edition: Cell<u64>,
    /// When its trace began.
    pub(crate) began: Cell<u64>,
    /// Random numbers drawn so far: for loss, jitter and reordering.
    pub(crate) draws: [Cell<u64>; 3],
}

impl Lane {
    pub(crate) fn follow(&self, now: u64, shape: &Shape) {
        self.ceiling.set_rate(now, shape.rate);
        self.floor.set_rate(now, shape.min);
        if self.edition.get() != shape.edition {
            self.began.set(now);
            self.draws.iter().for_each(|draws| draws.set(0));
            self.edition.set(shape.edition);
        }
    }

    pub(crate) fn note_wait(&self, now: u64, wait: u64) {
        let before = self.queue_delay(now);
        self.wait[0].set(if before == 0 { wait } else { before - before / 8 + wait / 8 });
        self.wait[1].set(now);
    }

    /// How long traffic has lately waited.
    pub fn queue_delay(&self, now: u64) -> u64 {
        let [wait, when] = self.wait.each_ref().map(Cell::get);
        if now.saturating_sub(when) < SECOND.max(wait) { wait } else { 0 }
    }
}

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Vif {
    pub lanes: [Lane; 2],
    /// Tells this VIF from those that had its row before.
    pub serial: Cell<u64>,
}

impl Vif {
    /// Starts afresh if the row has gone to another VIF.
    pub fn belong_to(&self, serial: u64) {
        if self.serial.get() != serial {
            for lane in &self.lanes {
                let Counters { bytes, packets, drops } = &lane.counters;
                [bytes, packets, drops, &lane.wait[0], &lane.edition].iter().for_each(|field| field.set(0));
                [&lane.ceiling, &lane.floor].iter().for_each(|account| account.set_rate(0, 0));
            }
            self.serial.set(serial);
        }
    }
}
