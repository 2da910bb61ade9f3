//! Urgent bytes, which `splice` can neither read nor write.
//!
//! Each step leaves a trace, so doing it again after a crash does no harm.

use super::{Half, Kernel, Side, Stop};
use crate::commit;
use std::cell::Cell;
use zerocopy::FromBytes;

#[derive(Default, FromBytes)]
#[repr(C)]
pub(super) struct Urgent {
    /// The stream's length with this byte; zero if there is none.
    end: Cell<u64>,
    /// The destination's position before the byte is written.
    position: Cell<u64>,
    peeked: Cell<u8>,
    /// Differs from `peeked` until the byte has been read into it.
    read: Cell<u8>,
}

impl Urgent {
    pub fn is_pending(&self) -> bool {
        self.end.get() != 0
    }

    pub fn clear(&self) {
        commit(&self.end, 0);
    }
}

impl Half {
    /// Takes charge of the source's next byte if it is urgent. The pipe is empty.
    pub(super) fn begin_urgent(&self, kernel: &mut impl Kernel, from: Side) -> bool {
        let Some(byte) = kernel.peek_urgent(from) else { return false };
        self.saw_urgent.set(true);
        self.urgent.peeked.set(byte);
        self.urgent.read.set(!byte);
        self.urgent.position.set(kernel.write_position(from.other()));
        commit(&self.urgent.end, self.taken.get() + 1);
        true
    }

    /// Reads the byte in our charge from the source, unless that was done.
    pub(super) fn take_urgent(&self, kernel: &mut impl Kernel, from: Side) {
        if self.urgent.read.get() != self.urgent.peeked.get() {
            kernel.read_byte(from, &self.urgent.read);
        }
        self.taken.set(self.urgent.end.get());
    }

    pub(super) fn pass_urgent(&self, kernel: &mut impl Kernel, from: Side) -> Result<(), Stop> {
        if self.urgent.is_pending() {
            self.take_urgent(kernel, from);
            if kernel.write_position(from.other()) == self.urgent.position.get() {
                kernel.send_urgent(from.other(), self.urgent.peeked.get())?;
            }
            self.given.set(self.urgent.end.get());
            self.urgent.clear();
        }
        Ok(())
    }
}
