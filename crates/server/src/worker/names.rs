//! The names by which each guest has looked addresses up: for rules, matches and reports.

use crate::state::{Name, Slots, State};
use netweir_flow::{Endpoint, commit};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::net::IpAddr;

/// Beyond this, a guest's oldest name that no flow has is forgotten.
const MOST_OF_A_GUEST: usize = 16384;
/// The latest so many of an address's names count.
const MOST_OF_AN_ADDRESS: usize = 256;
/// So many rows are replaced or used before we look again which are in use.
const ROUND: usize = 1024;

#[derive(Default)]
struct Book {
    /// The oldest is first.
    rows: VecDeque<u32>,
    /// The latest is last.
    by_address: FxHashMap<IpAddr, Vec<u32>>,
}

/// Guests are known here by their serial numbers.
pub struct Names {
    state: &'static State,
    slots: Slots,
    books: FxHashMap<u32, Book>,
    /// Once names are being replaced: those that have been used in this round, and what is left of it.
    in_use: FxHashSet<u32>,
    left: usize,
}

fn padded(name: &str) -> [u8; 254] {
    let mut text = [0; 254];
    text.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
    text
}

impl Names {
    pub fn new(state: &'static State) -> Names {
        let present: FxHashSet<_> = state.guests.rows().map(|(_, guest)| guest.serial.get()).collect();
        let mut books: FxHashMap<u32, Book> = FxHashMap::default();
        let mut rows: Vec<_> = state.names.rows().filter(|(_, name)| name.guest.get() != 0).collect();
        rows.sort_by_key(|(_, name)| !name.superseded.get());
        for (row, name) in rows {
            if !present.contains(&name.guest.get()) {
                name.guest.set(0);
                continue;
            }
            let book = books.entry(name.guest.get()).or_default();
            book.rows.push_back(row);
            book.by_address.entry(name.address.get().ip()).or_default().push(row);
        }
        let slots = Slots::scan(&state.names, |name| name.guest.get() != 0);
        Names { state, slots, books, in_use: FxHashSet::default(), left: 0 }
    }

    /// The latest is first.
    pub fn of(&self, guest: u32, ip: IpAddr) -> impl Iterator<Item = (u32, &'static Name)> {
        let (rows, table) = (self.books.get(&guest).and_then(|book| book.by_address.get(&ip)), &self.state.names);
        rows.into_iter().flatten().rev().take(MOST_OF_AN_ADDRESS).map(move |&row| (row, &table[row]))
    }

    pub fn find(&self, guest: u32, ip: IpAddr, name: &str) -> Option<u32> {
        let text = padded(name);
        self.of(guest, ip).find(|(_, name)| name.text.get() == text).map(|(row, _)| row)
    }

    /// The row for a berth, plus one; zero for none.
    pub fn for_berth(&mut self, row: Option<u32>) -> u32 {
        if self.left > 0 && row.is_some_and(|row| self.in_use.insert(row)) {
            self.left -= 1;
        }
        row.map_or(0, |row| row + 1)
    }

    pub fn latest(&self, guest: u32, ip: IpAddr) -> Option<u32> {
        self.of(guest, ip).next().map(|(row, _)| row)
    }

    /// Makes this the address's latest name. False if there is no room.
    pub fn learn(&mut self, guest: u32, ip: IpAddr, name: &str) -> bool {
        let table = &self.state.names;
        let Some(row) = self.find(guest, ip, name).or_else(|| self.add(guest, ip, name)) else { return false };
        let rows = self.books.entry(guest).or_default().by_address.entry(ip).or_default();
        if rows.last() != Some(&row) {
            table[row].superseded.set(false);
            rows.last().inspect(|&&before| table[before].superseded.set(true));
            rows.retain(|&other| other != row);
            rows.push(row);
        }
        // The guest is about to use it.
        self.for_berth(Some(row));
        true
    }

    fn add(&mut self, guest: u32, ip: IpAddr, name: &str) -> Option<u32> {
        let table = &self.state.names;
        if self.books.get(&guest).is_some_and(|book| book.rows.len() >= MOST_OF_A_GUEST) {
            self.drop_oldest(guest)?;
        }
        let row = self.slots.take(table).or_else(|| {
            self.drop_oldest(*self.books.iter().max_by_key(|(_, book)| book.rows.len())?.0)?;
            self.slots.take(table)
        })?;
        table[row].address.set(Endpoint::new(ip, 0));
        table[row].text.set(padded(name));
        table[row].superseded.set(false);
        commit(&table[row].guest, guest);
        self.books.entry(guest).or_default().rows.push_back(row);
        Some(row)
    }

    fn drop_oldest(&mut self, guest: u32) -> Option<()> {
        if self.left == 0 {
            self.in_use = self.state.berths().filter_map(|berth| berth.name.get().checked_sub(1)).collect();
            self.left = ROUND;
        }
        self.left -= 1;
        let book = self.books.get_mut(&guest)?;
        let skipped = book.rows.iter().position(|row| !self.in_use.contains(row))?;
        book.rows.rotate_left(skipped);
        let row = book.rows.pop_front()?;
        let ip = self.state.names[row].address.get().ip();
        let rows = book.by_address.get_mut(&ip)?;
        rows.retain(|&other| other != row);
        if rows.is_empty() {
            book.by_address.remove(&ip);
        }
        self.free(row);
        Some(())
    }

    fn free(&mut self, row: u32) {
        commit(&self.state.names[row].guest, 0);
        self.slots.give_back(row);
    }

    pub fn forget(&mut self, guest: u32) {
        self.books.remove(&guest).unwrap_or_default().rows.into_iter().for_each(|row| self.free(row));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names() -> Names {
        let file = netweir_sys::mapping::create::<State>("test").unwrap();
        let state: &State = netweir_sys::mapping::map(netweir_sys::Fd::of(&file)).unwrap();
        for serial in 1..=5 {
            state.guests.push(|guest| guest.serial.set(serial));
        }
        Names::new(state)
    }

    fn texts(names: &Names, guest: u32, ip: IpAddr) -> Vec<String> {
        names.of(guest, ip).map(|(_, name)| name.text()).collect()
    }

    fn ip(number: usize) -> IpAddr {
        u32::try_from(number).unwrap().to_be_bytes().into()
    }

    #[test]
    fn a_successor_has_each_name_of_an_address_and_knows_the_latest() {
        let mut first = names();
        for name in ["a", "b", "a"] {
            first.learn(1, ip(1), name);
        }
        let second = Names::new(first.state);
        assert_eq!([texts(&first, 1, ip(1)), texts(&second, 1, ip(1))], [["a", "b"]; 2]);
        assert!(texts(&second, 2, ip(1)).is_empty());
    }

    #[test]
    fn guests_that_look_up_without_end_lose_their_own_oldest_names_only() {
        let mut names = names();
        names.learn(5, ip(0), "modest");
        for (guest, number) in (1..=4).flat_map(|guest| (0..MOST_OF_A_GUEST + 100).map(move |n| (guest, n))) {
            assert!(names.learn(guest, ip(number), "many"));
        }
        assert_eq!(texts(&names, 5, ip(0)), ["modest"]);
        assert_eq!([0, MOST_OF_A_GUEST + 99].map(|number| texts(&names, 1, ip(number)).len()), [0, 1]);
    }
}
