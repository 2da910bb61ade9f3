//! Finding the guest's listeners and processes by looking, when nothing tells us of them:
//! in an attached namespace or a nested run, for 32-bit programs, and when inotify is used up.

use super::census::{Census, namespace_of};
use crate::orders::{self, GuestSocket, Order};
use crate::roster::{Role, Roster};
use crate::socket_table::{self, Entry};
use crate::state::{GuestId, Handles, Origin, State};
use netweir_control::{Settings, Transport};
use netweir_sys::now;
use netweir_tree::MILLISECOND;
use std::collections::HashSet;

const INTERVAL: u64 = 100 * MILLISECOND;

#[derive(Default)]
pub struct Polling {
    due: u64,
    /// The process that was last found in the guest's network namespace.
    member: Option<i32>,
}

impl Polling {
    pub fn due(&self) -> u64 {
        self.due
    }

    /// Gives each new listener a twin, and releases the twins of those that have gone.
    pub fn scan(&mut self, state: &State, guest: GuestId, settings: &Settings, handles: Handles) {
        let list = |protocol, read: fn(Handles) -> Vec<Entry>| {
            if settings.layout().is_none_or(|layout| layout.automatic.contains(&protocol)) {
                read(handles)
            } else {
                Vec::new()
            }
        };
        let (tcp, udp) = (list(Transport::Tcp, socket_table::tcp_listeners), list(Transport::Udp, socket_table::udp));
        let present: HashSet<_> = tcp.iter().chain(&udp).map(|entry| entry.inode).collect();
        let mut known = HashSet::new();
        for (_, port) in state.ports.rows().filter(|(_, port)| {
            port.guest_id.get() == guest && matches!(port.origin.get(), Origin::TWIN | Origin::TARGET)
        }) {
            let inode = port.owner.get();
            known.insert(inode);
            if port.watch.get() == 0 && !present.contains(&inode) {
                let _ = orders::give(&Order::Release { inode });
            }
        }
        for (protocol, entries) in [(Transport::Tcp, &tcp), (Transport::Udp, &udp)] {
            for entry in entries.iter().filter(|entry| !entry.connected && !known.contains(&entry.inode)) {
                let socket = describe(guest, protocol, entry, entries);
                let _ =
                    orders::give(&if protocol == Transport::Tcp { Order::Listen(socket) } else { Order::Bind(socket) });
            }
        }
        self.due = now() + INTERVAL;
    }

    pub fn finds_a_process(&mut self, first: i32, census: &Census, roster: &Roster) -> bool {
        let theirs = |pid: &i32| *pid != roster.pid(Role::Porter);
        let inside = |pid: &i32| theirs(pid) && namespace_of(*pid) == Some(census.namespace);
        let everyone = || census.processes().find(theirs);
        // Twice, since a process that forks and exits can slip through one pass.
        let member = Some(self.member.unwrap_or(first)).filter(inside).or_else(everyone).or_else(everyone);
        self.member = member;
        member.is_some()
    }
}

/// The table does not show options, so they are inferred.
fn describe(guest: GuestId, protocol: Transport, entry: &Entry, all: &[Entry]) -> GuestSocket {
    GuestSocket {
        guest,
        inode: entry.inode,
        watch: 0,
        protocol,
        address: entry.local,
        v6_only: all.iter().any(|other| other.local.is_ipv4() && other.local.port() == entry.local.port()),
        reuse_address: protocol == Transport::Tcp,
        reuse_port: false,
    }
}
