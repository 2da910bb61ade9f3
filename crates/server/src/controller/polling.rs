//! Finding the guest's listeners and processes by looking, when nothing tells us of them:
//! in a nested run, for 32-bit programs, and when inotify is used up.

use crate::fixed;
use crate::orders::{self, GuestSocket, Order};
use crate::roster::{Role, Roster};
use crate::socket_table::{self, Entry};
use crate::state::{Origin, State};
use netweir_control::Transport;
use netweir_sys::{Result, now};
use netweir_tree::MILLISECOND;
use std::collections::HashSet;

const INTERVAL: u64 = 100 * MILLISECOND;

pub struct Polling {
    due: u64,
    /// The inode of the guest's network namespace.
    namespace: u64,
    /// The process that was last found in it.
    member: Option<i32>,
}

impl Polling {
    pub fn new() -> Result<Polling> {
        Ok(Polling { due: 0, namespace: rustix::fs::fstat(fixed::GUEST_NAMESPACE)?.st_ino, member: None })
    }

    pub fn due(&self) -> u64 {
        self.due
    }

    /// Gives each new listener a twin, and releases the twins of those that have gone.
    pub fn scan(&mut self, state: &State) {
        let (tcp, udp) = (socket_table::tcp_listeners(), socket_table::udp());
        let present: HashSet<_> = tcp.iter().chain(&udp).map(|entry| entry.inode).collect();
        let mut known = HashSet::new();
        for (_, port) in
            state.ports.rows().filter(|(_, port)| matches!(port.origin.get(), Origin::TWIN | Origin::TARGET))
        {
            let inode = port.owner.get();
            known.insert(inode);
            if port.watch.get() == 0 && !present.contains(&inode) {
                let _ = orders::give(&Order::Release { inode });
            }
        }
        for (protocol, entries) in [(Transport::Tcp, &tcp), (Transport::Udp, &udp)] {
            for entry in entries.iter().filter(|entry| !entry.connected && !known.contains(&entry.inode)) {
                let socket = describe(protocol, entry, entries);
                let _ =
                    orders::give(&if protocol == Transport::Tcp { Order::Listen(socket) } else { Order::Bind(socket) });
            }
        }
        self.due = now() + INTERVAL;
    }

    pub fn finds_a_process(&mut self, first: i32, roster: &Roster) -> bool {
        let inside = |pid: &i32| {
            *pid != roster.pid(Role::Porter)
                && rustix::fs::stat(format!("/proc/{pid}/ns/net")).is_ok_and(|link| link.st_ino == self.namespace)
        };
        let everyone = || {
            let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(inside)
        };
        // Twice, since a process that forks and exits can slip through one pass.
        let member = Some(self.member.unwrap_or(first)).filter(inside).or_else(everyone).or_else(everyone);
        self.member = member;
        member.is_some()
    }
}

/// The table does not show options, so they are inferred.
fn describe(protocol: Transport, entry: &Entry, all: &[Entry]) -> GuestSocket {
    GuestSocket {
        inode: entry.inode,
        watch: 0,
        protocol,
        address: entry.local,
        v6_only: all.iter().any(|other| other.local.is_ipv4() && other.local.port() == entry.local.port()),
        reuse_address: protocol == Transport::Tcp,
        reuse_port: false,
    }
}
