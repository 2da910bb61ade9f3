//! Totals by host, and hosts' names, for `--summary` and `--report`.

use crate::state::{Host, HostKey, State};
use crate::uplinks::unspecified;
use netweir_flow::{Endpoint, names};
use rustc_hash::FxHashMap;
use std::net::IpAddr;

/// The rows after these are for the hosts that did not fit.
const NAMED_ROWS: usize = 4000;

pub struct Ledger {
    state: &'static State,
    hosts: FxHashMap<HostKey, u32>,
    names: FxHashMap<IpAddr, u32>,
}

impl Ledger {
    pub fn new(state: &'static State) -> Ledger {
        Ledger {
            state,
            hosts: state.hosts.rows().map(|(row, host)| (host.key.get(), row)).collect(),
            names: state.names.rows().map(|(row, name)| (name.address.get().ip(), row)).collect(),
        }
    }

    pub fn row(&mut self, mut key: HostKey) -> &'static Host {
        if self.hosts.len() >= NAMED_ROWS && !self.hosts.contains_key(&key) {
            key.endpoint = Endpoint::new(unspecified(false), 0);
        }
        let hosts = &self.state.hosts;
        &hosts[*self.hosts.entry(key).or_insert_with(|| hosts.push(|host| host.key.set(key)).unwrap_or(0))]
    }

    /// Learns from a DNS answer on its way to the guest.
    pub fn overhear(&mut self, message: &[u8]) {
        let Some((name, addresses)) = names::answered(message) else { return };
        let mut text = [0; 254];
        text.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
        for ip in addresses {
            let table = &self.state.names;
            if let Some(row) =
                self.names.get(&ip).copied().or_else(|| table.push(|row| row.address.set(Endpoint::new(ip, 0))))
            {
                self.names.insert(ip, row);
                table[row].text.set(text);
            }
        }
    }
}
