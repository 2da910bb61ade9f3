//! Noticing that the host's addresses or routes changed.

use crate::netlink::{self, Netlink};

use netweir_sys::{Fd, Result, now};
use netweir_tree::MILLISECOND;
use rustix::net::netlink::SocketAddrNetlink;
use std::os::fd::OwnedFd;

/// The kernel announces some changes before it has finished them, so we look twice.
const SECOND_LOOK: u64 = 50 * MILLISECOND;
/// Links, and the addresses, routes and rules of both versions.
const GROUPS: u32 = 0x1 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 1 << 18;

pub struct HostChanges {
    socket: OwnedFd,

    due: Option<u64>,
    /// A host that changes all the time gets a tenth of our time at most.
    not_before: u64,
    changed: bool,
}

impl HostChanges {
    pub fn new() -> Result<HostChanges> {
        let socket = netlink::open()?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
        Ok(HostChanges { socket, due: None, not_before: 0, changed: false })
    }

    pub fn socket(&self) -> Fd {
        Fd::of(&self.socket)
    }

    pub fn due(&self) -> Option<u64> {
        self.due
    }

    pub fn notice(&mut self, announced: bool) {
        if announced {
            Netlink(self.socket()).drain();
            (self.due, self.changed) = (Some(self.not_before), true);
        }
    }

    /// Has `work` bring the guests level with the host.
    pub fn follow(&mut self, work: impl FnOnce()) {
        let started = now();
        work();
        self.not_before = now() + 9 * (now() - started);
        self.due = std::mem::take(&mut self.changed).then(|| self.not_before.max(now() + SECOND_LOOK));
    }
}
