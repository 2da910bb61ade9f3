//! Each guest's totals by host, and hosts' names, for reports and for `--match`.

use crate::state::{GuestId, Host, HostKey, MOST_NAMES, Slots, State};
use crate::uplinks::unspecified;
use netweir_flow::{Endpoint, commit, names};
use rustc_hash::{FxHashMap, FxHashSet};
use std::net::IpAddr;

/// A guest's hosts beyond these are added up.
const NAMED_ROWS: usize = 4000;

/// Guests are known here by their serial numbers.
pub struct Ledger {
    state: &'static State,
    slots: Slots,
    hosts: FxHashMap<u32, FxHashMap<HostKey, u32>>,
    names: FxHashMap<(u32, IpAddr), u32>,
    /// Once names are being replaced: those that berths have had in this round.
    in_use: Option<FxHashSet<u32>>,
}

impl Ledger {
    pub fn new(state: &'static State) -> Ledger {
        let mut hosts: FxHashMap<_, FxHashMap<_, _>> = FxHashMap::default();
        for (row, host) in state.hosts.rows().filter(|(_, host)| host.guest.get() != 0) {
            hosts.entry(host.guest.get()).or_default().insert(host.key.get(), row);
        }
        let names = state
            .names
            .rows()
            .filter(|(_, name)| !name.superseded.get())
            .map(|(row, name)| ((name.guest.get(), name.address.get().ip()), row))
            .collect();
        Ledger { state, slots: Slots::scan(&state.hosts, |host| host.guest.get() != 0), hosts, names, in_use: None }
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

    /// Learns from a DNS answer on its way to the guest.
    pub fn overhear(&mut self, guest: GuestId, message: &[u8]) {
        let Some((name, addresses)) = names::answered(message) else { return };
        let (table, serial, mut text) = (&self.state.names, self.state.guest(guest).serial.get(), [0; 254]);
        text.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
        for ip in addresses {
            let known = self.names.get(&(serial, ip)).copied();
            if known.is_some_and(|row| table[row].text.get() == text) {
                continue;
            }
            let Some(row) = table.push(|_| {}).or_else(|| self.reclaim()) else { return };
            known.inspect(|&row| table[row].superseded.set(true));
            table[row].address.set(Endpoint::new(ip, 0));
            table[row].text.set(text);
            table[row].superseded.set(false);
            commit(&table[row].guest, serial);
            self.names.insert((serial, ip), row);
        }
    }

    /// For a new flow's berth.
    pub fn name_for(&mut self, guest: GuestId, ip: IpAddr) -> u32 {
        let row = self.names.get(&(self.state.guest(guest).serial.get(), ip)).map_or(0, |row| row + 1);
        if let Some(in_use) = &mut self.in_use {
            in_use.insert(row);
        }
        row
    }

    /// The oldest row that no flow has.
    fn reclaim(&mut self) -> Option<u32> {
        let state = self.state;
        for _ in 0..MOST_NAMES {
            let row = state.oldest_name.replace((state.oldest_name.get() + 1) % state.names.used());
            let in_use = self
                .in_use
                .take()
                .filter(|_| row != 0)
                .unwrap_or_else(|| state.berths().map(|berth| berth.name.get()).collect());
            if !self.in_use.insert(in_use).contains(&(row + 1)) {
                let key = (state.names[row].guest.get(), state.names[row].address.get().ip());
                if self.names.get(&key) == Some(&row) {
                    self.names.remove(&key);
                }
                return Some(row);
            }
        }
        None
    }
}
