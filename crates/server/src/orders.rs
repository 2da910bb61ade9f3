//! What the controller asks of the worker. Both always run the same binary.
//!
//! The worker leaves an order in the socket until it has answered, so its successor
//! carries it out again: every order must be safe to repeat.

use crate::fixed;
use crate::porter::Place;
use crate::state::{GuestId, Subject};
use netweir_control::Transport;
use netweir_control::protocol::MachineNews;
use netweir_sys::{Errno, Fd, passing};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

pub const LONGEST: usize = 16 << 10;

/// A socket of the guest's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GuestSocket {
    pub guest: GuestId,
    pub inode: u64,
    /// The inotify watch on it, or zero if the controller polls for it.
    pub watch: i32,
    pub protocol: Transport,
    pub address: SocketAddr,
    pub v6_only: bool,
    pub reuse_address: bool,
    pub reuse_port: bool,
}

/// A flow's row in its table, and its generation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum FlowRef {
    Stream(u32, u32),
    Conversation(u32, u32),
}

/// A flow, with its VIF, its pid and its attachment's tag.
pub type Sorted = (FlowRef, u32, i32, u64);

/// What handed-over sockets have moved between a guest and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Account {
    /// Its row and its serial number.
    pub guest: (GuestId, u32),
    pub vif: u32,
    /// With the port of whichever end is the server.
    pub peer: SocketAddr,
    pub inbound: bool,
}

/// With its new connections, and its payload each way.
pub type Tally = (Account, [u64; 3]);
/// The most flows in one order.
pub const BATCH: usize = 128;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Does nothing. Its answer shows that the worker has caught up with the policy.
    Sync,
    /// Comes with the descriptors of a guest that is in the policy mapping.
    Join(GuestId),
    /// Comes with the guest's three taps.
    Taps(GuestId),
    /// Answered with the guest's descriptors.
    Lend(GuestId),
    Sort(Vec<Sorted>),
    Kill(Vec<FlowRef>),
    /// Answered with a new socket in the guest's network.
    Blank(GuestId, Place, bool),
    /// Answered with the host socket of a parked client, which is then no longer the worker's. The guest
    /// has accepted a connection with these ends, its own first. Unless `wanted`, it goes on over frames.
    Yield {
        guest: GuestId,
        ends: [SocketAddr; 2],
        wanted: bool,
        /// Its listener wakes only for data, so its clients cannot be parked.
        defers: bool,
    },
    Count(Vec<Tally>),
    /// Comes with a ring and a socket; for a diversion, with two rings.
    OpenOutlet(Subject),
    /// Ends the diversion of the VIF with this row.
    CloseDiversion(u32),
    /// Comes with a file that holds a frame from the guest, or for it. Repeated, it makes a duplicate.
    Inject {
        guest: GuestId,
        up: bool,
    },
    Stop,
    /// Gives the socket a twin on the host. Port zero lets the host choose.
    Bind(GuestSocket),
    /// Has the twin listen, binding it first if need be.
    Listen(GuestSocket),
    Release {
        inode: u64,
    },
    Publish {
        guest: GuestId,
        protocol: Transport,
        host: SocketAddr,
        to: SocketAddr,
    },
    Unpublish {
        guest: GuestId,
        protocol: Transport,
        host: SocketAddr,
        port: u16,
    },
    Machine(GuestId, MachineNews),
    Addresses(GuestId, Vec<IpAddr>),
    /// Answered with the inotify instance.
    Watcher,
    Time {
        milliseconds: u32,
    },
    /// Closes the twins of closed sockets; all ports if the guest has gone.
    Settle {
        guest: GuestId,
        gone: bool,
    },
}

impl Order {
    /// The guest that must still be there.
    pub fn guest(&self) -> Option<GuestId> {
        match *self {
            Order::Taps(guest)
            | Order::Lend(guest)
            | Order::Blank(guest, ..)
            | Order::Yield { guest, .. }
            | Order::Inject { guest, .. }
            | Order::Addresses(guest, _)
            | Order::Publish { guest, .. }
            | Order::Unpublish { guest, .. }
            | Order::Machine(guest, _)
            | Order::Settle { guest, .. } => Some(guest),
            Order::Bind(socket) | Order::Listen(socket) => Some(socket.guest),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Done {
    pub port: u16,
    /// The port is the target of a `-p`, and has no twin.
    pub published: bool,
    /// The VIF of a client that is yielded.
    pub vif: u32,
}

pub type Answer = (u64, Result<Done, i32>);

/// Waits until a worker has carried out the order.
pub fn give(order: &Order) -> Result<(Done, Vec<OwnedFd>), Errno> {
    give_with(order, &[])
}

pub fn give_with(order: &Order, fds: &[Fd]) -> Result<(Done, Vec<OwnedFd>), Errno> {
    // The clock tells this order's answer from those that a dead controller left.
    let number = netweir_sys::now();
    let message = serde_json::to_vec(&(number, order)).map_err(|_| Errno::INVAL)?;
    passing::send(fixed::TO_WORKER, &message, fds)?;
    loop {
        let mut buffer = [0; 256];
        let (size @ 1.., fds) = passing::receive(fixed::TO_WORKER, &mut buffer)? else { return Err(Errno::PIPE) };
        if let Ok((answered, result)) = serde_json::from_slice::<Answer>(&buffer[..size])
            && answered == number
        {
            return result.map(|done| (done, fds)).map_err(Errno::from_raw_os_error);
        }
    }
}
