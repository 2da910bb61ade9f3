//! Timing a plug-in's turn, without blaming it for time in which the worker did not run.
//!
//! The processor's own clock costs a system call, so it only bounds what the cheap one says.

use netweir_sys::{cpu_time, now};
use netweir_tree::MICROSECOND;

const SUSPECT: u64 = 100 * MICROSECOND;
const STALE: u64 = 200 * MICROSECOND;

#[derive(Default)]
pub struct Stopwatch {
    /// When the processor's clock was last read, and what it said.
    read_at: u64,
    reading: u64,
}

impl Stopwatch {
    pub fn start(&mut self) -> u64 {
        let start = now();
        if start - self.read_at > STALE {
            (self.read_at, self.reading) = (start, cpu_time());
            return now();
        }
        start
    }

    pub fn stop(&self, start: u64) -> u64 {
        let spent = now() - start;
        if spent > SUSPECT { spent.min(cpu_time() - self.reading) } else { spent }
    }
}
