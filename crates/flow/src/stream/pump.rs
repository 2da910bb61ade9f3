//! Moving one direction of a stream.

use super::{Half, Kernel, Pause, PipeId, Progress, Side, Stop, Stream};
use crate::commit;
use netweir_tree::add;

impl Stream {
    /// Passes on what is held, then reads and passes on at most `budget` bytes.
    ///
    /// With `reminded`, the caller is told again of a source that still has data,
    /// so a short read ends the turn without a call that would find nothing.
    pub fn pump(&self, kernel: &mut impl Kernel, from: Side, budget: usize, reminded: bool) -> Pause {
        let half = self.from(from);
        let limit = half.taken.get().saturating_add(budget as u64);
        loop {
            if self.flush(kernel, from) == Err(Stop::WouldBlock) {
                return Pause::Blocked;
            }
            if half.is_over() || !half.readable.get() {
                return Pause::Idle;
            }
            let budget = usize::try_from(limit.saturating_sub(half.taken.get())).unwrap_or(usize::MAX);
            if budget == 0 {
                return Pause::Spent;
            }
            let (pipe, room) = match kernel.lease(from.other()) {
                Ok(lease) => lease,
                Err(pause) => return pause,
            };
            commit(&half.pipe, pipe);
            let most = budget.min(room);
            match kernel.fill(from, pipe, most) {
                Ok(0) => self.reach_end(kernel, from),
                Ok(size) => {
                    add(&half.taken, size as u64);

                    if reminded && size < most {
                        half.readable.set(false);
                    }
                }
                Err(Stop::WouldBlock) => {
                    if !(half.saw_urgent.get() && half.begin_urgent(kernel, from)) {
                        half.readable.set(false);
                    }
                }
                // An urgent byte can hide data from a read, so the end is for the next one to find.
                Err(Stop::Reset) if !half.broken.get() => self.break_side(from),
                Err(Stop::Reset) => self.reach_end(kernel, from),
            }
        }
    }

    /// A read gave nothing and did not block: a FIN, a reset or an urgent byte.
    fn reach_end(&self, kernel: &mut impl Kernel, from: Side) {
        let half = self.from(from);
        let may_be_urgent = half.saw_urgent.get() || !half.hung_up.get();
        if may_be_urgent && half.begin_urgent(kernel, from) {
            return;
        }
        let fin = !half.broken.get() || kernel.read_position(from) > half.taken.get();
        commit(&half.progress, if fin { Progress::ENDING } else { Progress::CUT });
    }

    /// Passes on what is held: the pipe's bytes, an urgent byte or the FIN.
    fn flush(&self, kernel: &mut impl Kernel, from: Side) -> Result<(), Stop> {
        let (half, to) = (self.from(from), from.other());
        if !self.from(to).broken.get() {
            match half.pass_on(kernel, from) {
                Err(Stop::Reset) => self.break_side(to),
                other => return other,
            }
        }
        if !half.has_ended() {
            commit(&half.progress, Progress::CUT);
        }
        half.urgent.clear();
        half.abandon_pipe(kernel);
        Err(Stop::Reset)
    }
}

impl Half {
    fn pass_on(&self, kernel: &mut impl Kernel, from: Side) -> Result<(), Stop> {
        let (pipe, to) = (self.pipe.get(), from.other());
        if pipe != PipeId::NONE {
            while self.given.get() < self.taken.get() {
                let held = usize::try_from(self.taken.get() - self.given.get()).unwrap_or(usize::MAX);
                add(&self.given, kernel.drain(pipe, to, held)? as u64);
            }
            commit(&self.pipe, PipeId::NONE);
            kernel.release(pipe);
        }
        self.pass_urgent(kernel, from)?;
        if self.progress.get() == Progress::ENDING {
            kernel.shut_down(to);
            commit(&self.progress, Progress::ENDED);
        }
        Ok(())
    }

    /// Throws away what the pipe holds and gives it back.
    pub fn abandon_pipe(&self, kernel: &mut impl Kernel) {
        let pipe = self.pipe.get();
        if pipe != PipeId::NONE {
            kernel.discard(pipe);
            commit(&self.pipe, PipeId::NONE);
            kernel.release(pipe);
        }
    }
}
