//! The tree of VIFs: what may pass, when, and in whose turn. No I/O and no clock:
//! times are nanoseconds, passed in.
//!
//! A [`Shape`] is a VIF's policy and a [`Vif`] what it has used; both are plain data that
//! live in mappings. All else is a cache, which a new worker builds again.

mod background;
mod bottleneck;
mod ceiling;
mod impair;
mod line;
mod load;
pub mod rules;
mod scheduler;
mod shape;
mod turns;
mod vif;

pub use background::{Sample, Yielding};
pub use ceiling::Ceiling;
pub use impair::{Stage, Stages};
pub use line::Line;
pub use load::{Framing, Load, PACKET};
pub use scheduler::Scheduler;
pub use shape::{BILLION, Block, Path, Shape, Span};
pub use vif::{Counters, DEEPEST, Lane, Vif, VifId};

pub const MICROSECOND: u64 = 1000;
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

/// Which way traffic goes, seen from the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Up = 0,
    Down = 1,
}

impl Direction {
    pub const BOTH: [Direction; 2] = [Direction::Up, Direction::Down];
}

impl<T> std::ops::Index<Direction> for [T; 2] {
    type Output = T;

    fn index(&self, direction: Direction) -> &T {
        &self[direction as usize]
    }
}

impl<T> std::ops::IndexMut<Direction> for [T; 2] {
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        &mut self[direction as usize]
    }
}

/// Adds to a counter.
pub fn add(counter: &std::cell::Cell<u64>, amount: u64) {
    counter.set(counter.get().wrapping_add(amount));
}

/// `value * times / over`, without overflow on the way.
pub fn scale(value: u64, times: u64, over: u64) -> u64 {
    match value.checked_mul(times) {
        Some(product) => product / over.max(1),
        None => u64::try_from(u128::from(value) * u128::from(times) / u128::from(over.max(1))).unwrap_or(u64::MAX),
    }
}

/// How long so many bytes take at a rate in bits per second.
pub fn time_of(bytes: u64, rate: u64) -> u64 {
    scale(bytes, 8 * SECOND, rate)
}

/// What a rate in bits per second carries in a time.
pub fn bytes_in(time: u64, rate: u64) -> u64 {
    scale(rate, time, 8 * SECOND)
}
