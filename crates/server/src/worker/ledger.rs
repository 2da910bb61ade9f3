//! Each guest's totals by host, for reports.

use crate::state::{GuestId, Host, HostKey, Slots, State};
use crate::uplinks::unspecified;
use netweir_flow::{Endpoint, commit};
use rustc_hash::FxHashMap;

/// A guest's hosts beyond these are added up.
const NAMED_ROWS: usize = 4000;

/// Guests are known here by their serial numbers.
pub struct Ledger {
    state: &'static State,
    slots: Slots,
    hosts: FxHashMap<u32, FxHashMap<HostKey, u32>>,
}

impl Ledger {
    pub fn new(state: &'static State) -> Ledger {
        let mut hosts: FxHashMap<_, FxHashMap<_, _>> = FxHashMap::default();
        for (row, host) in state.hosts.rows().filter(|(_, host)| host.guest.get() != 0) {
            hosts.entry(host.guest.get()).or_default().insert(host.key.get(), row);
        }
        Ledger { state, slots: Slots::scan(&state.hosts, |host| host.guest.get() != 0), hosts }
    }

    /// `None` if other guests have filled the table.
    pub fn row(&mut self, guest: GuestId, mut key: HostKey) -> Option<&'static Host> {
        let (table, serial) = (&self.state.hosts, self.state.guest(guest).serial.get());
        let rows = self.hosts.entry(serial).or_default();
        // The last rows are kept for sums.
        if (rows.len() >= NAMED_ROWS || self.slots.live() >= 15 * NAMED_ROWS) && !rows.contains_key(&key) {
            key.endpoint = Endpoint::new(unspecified(false), 0);
        }
        if let Some(&row) = rows.get(&key) {
            return Some(&table[row]);
        }
        let row = self.slots.take(table)?;
        let host = &table[row];
        host.bytes.iter().chain([&host.refused]).for_each(|count| count.set(0));
        host.key.set(key);
        commit(&host.guest, serial);
        rows.insert(key, row);
        Some(host)
    }

    pub fn forget(&mut self, guest: GuestId) {
        for row in self.hosts.remove(&self.state.guest(guest).serial.get()).unwrap_or_default().into_values() {
            commit(&self.state.hosts[row].guest, 0);
            self.slots.give_back(row);
        }
    }
}
