//! Fixed-size tables in a mapping. Rows beyond `used` were never touched, and cost no memory.

use std::cell::Cell;
use zerocopy::FromBytes;

#[derive(FromBytes)]
#[repr(C)]
pub struct Table<T, const SIZE: usize> {
    used: Cell<u32>,
    rows: [T; SIZE],
}

impl<T, const SIZE: usize> Table<T, SIZE> {
    pub fn rows(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..self.used.get()).zip(&self.rows)
    }

    pub fn used(&self) -> u32 {
        self.used.get()
    }

    pub fn get(&self, index: u32) -> Option<&T> {
        self.rows.get(index as usize)
    }

    /// Adds a row, which becomes visible only once `fill` has written it.
    pub fn push(&self, fill: impl FnOnce(&T)) -> Option<u32> {
        let index = self.used.get();
        fill(self.get(index)?);
        netweir_flow::commit(&self.used, index + 1);
        Some(index)
    }

    pub fn truncate(&self, rows: u32) {
        self.used.set(self.used.get().min(rows));
    }
}

impl<T, const SIZE: usize> std::ops::Index<u32> for Table<T, SIZE> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        &self.rows[index as usize]
    }
}

/// The free rows of a table: a cache of what the rows themselves say.
#[derive(Default)]
pub struct Slots {
    free: Vec<u32>,
    live: usize,
}

impl Slots {
    pub fn scan<T, const SIZE: usize>(table: &Table<T, SIZE>, is_live: impl Fn(&T) -> bool) -> Slots {
        let free: Vec<_> = table.rows().filter(|(_, row)| !is_live(row)).map(|(index, _)| index).collect();
        Slots { live: table.used() as usize - free.len(), free }
    }

    pub fn take<T, const SIZE: usize>(&mut self, table: &Table<T, SIZE>) -> Option<u32> {
        let index = self.free.pop().or_else(|| table.push(|_| {}))?;
        self.live += 1;
        Some(index)
    }

    pub fn give_back(&mut self, index: u32) {
        self.free.push(index);
        self.live -= 1;
    }

    pub fn live(&self) -> usize {
        self.live
    }
}
