//! What the worker keeps of a guest.

use super::{MOST_ADDRESSES, Table};
use netweir_flow::{Endpoint, Flag};
use netweir_sys::Fd;
use netweir_wire::Device;
use netweir_wire::detour::Tap;
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::net::IpAddr;
use zerocopy::FromBytes;

/// A row of the table of guests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, Serialize, Deserialize)]
#[repr(transparent)]
pub struct GuestId(pub u32);

/// A guest's descriptors, in the order in which they are handed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handle {
    /// Lines for the process that brought it to print. Each end learns from it that the other has gone.
    Notices,
    UserNamespace,
    RelayNamespace,
    GuestNamespace,
    RelayNetlink,
    GuestNetlink,
    LinkSignals,
    LinkDatagrams,
    /// Sends into the relay as if from the guest.
    LinkReplay,
    LoopbackSignals,
    LoopbackDatagrams,
    /// The guest's `/proc/net` tables.
    Tcp,
    Tcp6,
    Udp,
    Udp6,
    /// The seccomp listener, if the guest is supervised.
    Calls,
    /// Packet sockets that are made when a VIF first needs packets.
    RelayTap,
    GuestTap,
    LoopbackTap,
}

impl Handle {
    pub const COUNT: usize = Handle::LoopbackTap as usize + 1;

    pub fn signals(device: Device) -> Handle {
        if device == Device::Link { Handle::LinkSignals } else { Handle::LoopbackSignals }
    }

    pub fn datagrams(device: Device) -> Handle {
        if device == Device::Link { Handle::LinkDatagrams } else { Handle::LoopbackDatagrams }
    }

    pub fn tap(tap: Tap) -> Handle {
        [Handle::RelayTap, Handle::GuestTap, Handle::LoopbackTap][tap as usize]
    }
}

/// By [`Handle`], in one process's table.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(transparent)]
pub struct Handles(pub [Fd; Handle::COUNT]);

impl Handles {
    /// Takes over descriptors, for the places from `first` on.
    pub fn with(mut self, first: Handle, fds: Vec<std::os::fd::OwnedFd>) -> Handles {
        self.0[first as usize..].iter_mut().zip(fds).for_each(|(place, fd)| *place = fd.into());
        self
    }

    pub fn open(self) -> impl Iterator<Item = Fd> {
        self.0.into_iter().filter(|fd| fd.is_some())
    }
}

impl std::ops::Index<Handle> for Handles {
    type Output = Fd;

    fn index(&self, handle: Handle) -> &Fd {
        &self.0[handle as usize]
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Guest {
    /// How many it has begun.
    pub flows: Cell<u64>,
    /// As in the policy mapping; zero in a free row.
    pub serial: Cell<u32>,
    pub handles: Cell<Handles>,
    /// Its last process has ended.
    pub gone: Flag,
    /// It has gone, and everything that it wrote has left.
    pub drained: Flag,
    /// One bit for each notice that is given only once.
    pub told: Cell<u16>,
    /// The host's addresses, which are also its own unless it has a layout.
    pub addresses: Table<Cell<Endpoint>, MOST_ADDRESSES>,
}

impl Guest {
    pub fn is_live(&self) -> bool {
        self.serial.get() != 0
    }

    pub fn fd(&self, handle: Handle) -> Fd {
        self.handles.get()[handle]
    }

    /// Whether an address is the host's own.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.addresses.rows().any(|(_, address)| address.get().ip() == ip)
    }
}

/// What we have been told of a guest that is a machine.
#[derive(FromBytes)]
#[repr(C)]
pub struct Machine {
    /// Its forged and its malformed frames, as far as they have been counted.
    pub dropped: [Cell<u64>; 2],
    /// Its IPv6 address, or zeroes.
    pub address: Cell<Endpoint>,
}
