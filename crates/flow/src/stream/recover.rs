//! Bringing a stream's record level with the kernel after the worker died at it.

use super::{Kernel, PipeId, Progress, Side, Stream};

impl Stream {
    /// Safe to repeat, and to call on a record that is right.
    pub fn recover(&self, kernel: &mut impl Kernel) {
        for side in Side::BOTH {
            let half = self.from(side);
            if half.pipe.get() != PipeId::NONE {
                // A pipe is filled only when empty, so more than was noted means
                // an unnoted fill, and less an unnoted drain.
                let size = kernel.pipe_size(half.pipe.get()) as u64;
                if half.taken.get() == half.given.get() {
                    half.taken.set(half.given.get() + size);
                } else {
                    half.given.set(half.taken.get().saturating_sub(size));
                }
            } else if half.urgent.is_pending() {
                half.take_urgent(kernel, side);
            }
            half.readable.set(true);
        }
        // The call that reports a reset also clears it. A closed socket was reset
        // unless a FIN went each way.
        for side in Side::BOTH {
            if kernel.is_closed(side) {
                let sent = matches!(self.from(side.other()).progress.get(), Progress::ENDING | Progress::ENDED);
                if !(sent && kernel.read_position(side) > self.from(side).taken.get()) {
                    self.break_side(side);
                }
            }
        }
    }
}
