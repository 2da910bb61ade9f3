//! Small pieces of stored state.

use std::cell::Cell;
use std::sync::atomic::{Ordering, compiler_fence};
use zerocopy::FromBytes;

/// A `bool` for a mapping, where any byte must be a valid value.
#[derive(Default, FromBytes)]
#[repr(transparent)]
pub struct Flag(Cell<u8>);

impl Flag {
    pub fn get(&self) -> bool {
        self.0.get() != 0
    }

    pub fn set(&self, value: bool) {
        self.0.set(value.into());
    }
}

/// Stores the field that gives a record its meaning, after every earlier store and
/// before every later one. A process killed at any instruction leaves either the
/// old record or the new.
pub fn commit<T>(field: &Cell<T>, value: T) {
    compiler_fence(Ordering::SeqCst);
    field.set(value);
    compiler_fence(Ordering::SeqCst);
}
