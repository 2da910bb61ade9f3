//! The tree of VIFs: what may pass, when, and in whose turn. No I/O and no clock:
//! times are nanoseconds, passed in.
//!
//! A [`Vif`] is plain data that lives in a mapping. A [`Path`] and [`Turns`] are
//! caches, which a new worker builds again.

mod ceiling;
mod load;
mod path;
mod turns;
mod vif;

pub use ceiling::Ceiling;
pub use load::{Framing, Load};
pub use path::{Allowance, Path, Stage};
pub use turns::Turns;
pub use vif::{Counters, Lane, Vif, VifId};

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
