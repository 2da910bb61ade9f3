//! The rows of the state's tables. In each, one field says whether it is in use, and is
//! written last.

use super::{GuestId, Reading, Verdict};
use crate::uplinks::Pacing;
use netweir_control::Transport;
use netweir_flow::stream::{Side, Stream};
use netweir_flow::{Endpoint, Flag};
use netweir_sys::Fd;
use netweir_tree::VifId;
use netweir_tree::rules::Service;
use netweir_wire::Device;
use std::cell::Cell;
use zerocopy::FromBytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct Phase(u8);

impl Phase {
    pub const FREE: Phase = Phase(0);
    /// The guest's SYN is held while the host socket connects.
    pub const CONNECTING: Phase = Phase(1);
    /// The SYN has been let through to a door.
    pub const ADMITTING: Phase = Phase(2);
    /// We are connecting to the guest.
    pub const DIALING: Phase = Phase(3);
    pub const OPEN: Phase = Phase(4);
    /// The host could not connect, and the guest is being told.
    pub const REFUSED: Phase = Phase(5);
    /// It waits to be sorted, for a block to be lifted, or for its SYN's delay.
    pub const HELD: Phase = Phase(6);
    /// The host socket has reached the proxy, which has not yet reached the peer.
    pub const TUNNELLING: Phase = Phase(7);
}

/// Whose a flow is, and where in the tree.
#[derive(FromBytes)]
#[repr(C)]
pub struct Berth {
    pub guest: Cell<GuestId>,
    pub vif: Cell<VifId>,
    /// Tells this flow's events from those of the row's earlier ones.
    pub generation: Cell<u32>,
    /// Zero if unknown.
    pub pid: Cell<i32>,
    /// The tag of the attachment that chose its VIF, or zero.
    pub tag: Cell<u64>,
    /// The row of the name that its peer had when it began, plus one.
    pub name: Cell<u32>,
    /// Until the controller has chosen its VIF, nothing of it passes.
    pub unsorted: Flag,
    pub verdict: Cell<Verdict>,
    /// These two are for streams, whose annex then counts.
    pub reading: Cell<Reading>,
    pub tunnelled: Flag,
}

/// A TCP connection.
#[derive(FromBytes)]
#[repr(C)]
pub struct Flow {
    pub stream: Stream,
    /// Payload that the tree knows of, by direction.
    pub charged: [Cell<u64>; 2],
    /// By [`Side`]. The guest's is none while it is on the shelf.
    pub sockets: [Cell<Fd>; 2],
    pub berth: Berth,
    /// What the sockets are set up for.
    pub paced: Cell<Pacing>,
    pub phase: Cell<Phase>,
    /// The guest's end is on its loopback.
    pub local: Flag,
    pub inbound: Flag,
    /// A newer connection has the same addresses.
    pub superseded: Flag,
    /// Both sockets are level-triggered.
    pub level: Flag,
    /// Turns in a row that moved a short message.
    pub short_turns: Cell<u8>,
    /// Turns in which the host socket ran dry before the rate did.
    pub dry_turns: Cell<u8>,
    /// Workers that have lately died of this flow.
    pub strikes: Cell<u8>,
    /// The shelf has a copy of the guest's socket, whose epoll entry can no longer be changed.
    pub on_shelf: Flag,
    /// By direction: it waits in a queue for its turn.
    pub queued: [Flag; 2],
    /// By direction: it waits for its destination to have room.
    pub blocked: [Flag; 2],
    /// A timer is set for it.
    pub timed: Flag,
    /// The host socket is probing its peer on the guest's behalf.
    pub probing: Flag,
    /// The relay probes the guest's half-closed socket, which may vanish without a word.
    pub watched: Flag,
    pub held_size: Cell<u8>,
    /// Of the guest's SYN.
    pub tos: Cell<u8>,
    pub guest: Cell<Endpoint>,
    /// As the guest sees it.
    pub remote: Cell<Endpoint>,
    /// The sequence number of the guest's SYN.
    pub sequence: Cell<u32>,
    /// Why the host could not connect.
    pub errno: Cell<i32>,
    /// The TCP header of the guest's held SYN or keep-alive probe.
    pub held: Cell<[u8; 60]>,
    /// When the current wait began.
    pub since: Cell<u64>,
    /// When the guest last sent its SYN.
    pub last_syn: Cell<u64>,
    pub last_strike: Cell<u64>,
    /// How much had been delivered at that time.
    pub delivered: Cell<u64>,
}

impl Flow {
    pub fn is_live(&self) -> bool {
        self.phase.get() != Phase::FREE
    }

    pub fn socket(&self, side: Side) -> Fd {
        self.sockets[side as usize].get()
    }

    /// Whether the guest's socket must be fetched from the shelf.
    pub fn is_away(&self) -> bool {
        self.phase.get() == Phase::OPEN && !self.socket(Side::Guest).is_some()
    }

    pub fn key(&self) -> (GuestId, Endpoint, Endpoint) {
        (self.guest_id(), self.guest.get(), self.remote.get())
    }

    pub fn guest_id(&self) -> GuestId {
        self.berth.guest.get()
    }

    pub fn vif(&self) -> VifId {
        self.berth.vif.get()
    }

    pub fn device(&self) -> Device {
        if self.local.get() { Device::Loopback } else { Device::Link }
    }

    pub fn hold(&self, header: &[u8]) {
        let mut held = [0; 60];
        let size = header.len().min(held.len());
        held[..size].copy_from_slice(&header[..size]);
        self.held.set(held);
        self.held_size.set(u8::try_from(size).unwrap_or(0));
    }

    pub fn held(&self) -> Vec<u8> {
        self.held.get().into_iter().take(self.held_size.get().into()).collect()
    }

    pub fn host_key(&self) -> HostKey {
        HostKey::new(Protocol::TCP, self.guest.get(), self.remote.get(), self.inbound.get())
    }

    pub fn bytes(&self) -> [u64; 2] {
        Side::BOTH.map(|side| self.stream.from(side).taken.get())
    }
}

/// A listener in the relay, for every address on one port.
#[derive(FromBytes)]
#[repr(C)]
pub struct Door {
    pub socket: Cell<Fd>,
    pub port: Cell<u16>,
    pub v6: Flag,
    pub last_used: Cell<u64>,
    pub guest_id: Cell<GuestId>,
    /// The receive buffer that it hands down, or zero for the usual.
    pub buffer: Cell<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes)]
#[repr(transparent)]
pub struct Protocol(u8);

impl Protocol {
    pub const TCP: Protocol = Protocol(0);
    pub const UDP: Protocol = Protocol(1);
    /// Echoes, whose identifier serves as their port.
    pub const PING: Protocol = Protocol(2);

    pub fn service(self) -> Service {
        match self {
            Protocol::TCP => Service::Tcp,
            Protocol::UDP => Service::Udp,
            _ => Service::Icmp,
        }
    }

    pub fn transport(self) -> Transport {
        match self {
            Protocol::TCP => Transport::Tcp,
            Protocol::UDP => Transport::Udp,
            _ => Transport::Icmp,
        }
    }
}

impl From<Transport> for Protocol {
    fn from(transport: Transport) -> Protocol {
        Protocol(transport as u8)
    }
}

/// Why a port exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct Origin(u8);

impl Origin {
    pub const FREE: Origin = Origin(0);
    /// The guest bound a socket, and this is its twin on the host.
    pub const TWIN: Origin = Origin(1);
    /// `-p`.
    pub const PUBLISHED: Origin = Origin(2);
    /// The guest bound a published port. It has no socket of its own.
    pub const TARGET: Origin = Origin(3);
    /// The guest sent from a port that it never bound.
    pub const MAPPING: Origin = Origin(4);
    /// A mapping for the host's own addresses, which a pinned socket may not reach.
    pub const LOCAL_MAPPING: Origin = Origin(5);
    /// A mapping that leads to `--dns` in place of the resolver that was asked.
    pub const DNS_MAPPING: Origin = Origin(6);

    pub fn is_mapping(self) -> bool {
        self.0 >= Origin::MAPPING.0
    }
}

/// A host socket that stands for a port of the guest's.
#[derive(FromBytes)]
#[repr(C)]
pub struct Port {
    /// The inode of the guest's socket.
    pub owner: Cell<u64>,
    /// The order that made it, so that a repeated order finds it.
    pub order: Cell<u64>,
    pub last_used: Cell<u64>,
    /// What it hands down to the sockets that it accepts.
    pub paced: Cell<Pacing>,
    pub guest_id: Cell<GuestId>,
    pub socket: Cell<Fd>,
    /// The inotify watch on the guest's socket, or zero if the controller polls for it.
    pub watch: Cell<i32>,
    pub guest: Cell<Endpoint>,
    /// Where it is bound; for a DNS mapping, the resolver that the guest asked.
    pub host: Cell<Endpoint>,
    pub origin: Cell<Origin>,
    pub protocol: Cell<Protocol>,
    /// The host socket is `AF_INET6`.
    pub v6: Flag,
    /// The guest's socket takes both versions.
    pub dual: Flag,
    pub listening: Flag,
    /// A raw socket serves for pings.
    pub raw: Flag,
}

impl Port {
    pub fn is_live(&self) -> bool {
        self.origin.get() != Origin::FREE
    }

    /// Whether the guest's socket covers this address of the guest's.
    pub fn covers(&self, ip: std::net::IpAddr) -> bool {
        let bound = self.guest.get().ip();
        bound == ip || (bound.is_unspecified() && (self.dual.get() || bound.is_ipv6() == ip.is_ipv6()))
    }
}

/// The datagrams between one port and one peer, or the packets of an internal flow.
#[derive(FromBytes)]
#[repr(C)]
pub struct Conversation {
    pub bytes: [Cell<u64>; 2],
    pub last_used: Cell<u64>,
    pub berth: Berth,
    pub port: Cell<u32>,
    /// For internal TCP, by direction: the last acknowledgement number.
    pub acknowledged: [Cell<u32>; 2],
    pub guest: Cell<Endpoint>,
    /// The host's address that the peer last sent to.
    pub asked: Cell<Endpoint>,
    /// As the guest sees it.
    pub remote: Cell<Endpoint>,
    pub live: Cell<u8>,
    pub protocol: Cell<Protocol>,
    pub local: Flag,
    pub inbound: Flag,
    /// The host's route refuses segmentation offload.
    pub unsegmented: Flag,
    /// It is between two of the guest's own sockets, and has no port. `remote` is the server.
    pub internal: Flag,
    /// For internal TCP, by direction: a FIN or a reset has passed.
    pub closed: [Flag; 2],
    pub killed: Flag,
    /// The host knows its peer by another address or port.
    pub aliased: Flag,
}

impl Conversation {
    pub fn is_live(&self) -> bool {
        self.live.get() != 0
    }

    pub fn guest_id(&self) -> GuestId {
        self.berth.guest.get()
    }

    pub fn vif(&self) -> VifId {
        self.berth.vif.get()
    }

    /// Whether it is with another guest. Its datagrams are then whole frames, as an internal one's are.
    pub fn is_neighbourly(&self) -> bool {
        self.internal.get() && !self.local.get()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.iter().all(Flag::get)
    }

    pub fn device(&self) -> Device {
        if self.local.get() { Device::Loopback } else { Device::Link }
    }

    pub fn host_key(&self) -> HostKey {
        HostKey::new(self.protocol.get(), self.guest.get(), self.remote.get(), self.inbound.get())
    }

    pub fn bytes(&self) -> [u64; 2] {
        self.bytes.each_ref().map(Cell::get)
    }
}

/// What a report adds up by. An unspecified address stands for hosts that did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes)]
#[repr(C)]
pub struct HostKey {
    /// The peer's address, with the port of whichever end is the server.
    pub endpoint: Endpoint,
    pub protocol: Protocol,
    pub inbound: u8,
}

impl HostKey {
    pub fn new(protocol: Protocol, guest: Endpoint, remote: Endpoint, inbound: bool) -> HostKey {
        let port = if inbound { guest.port() } else { remote.port() };
        HostKey { endpoint: Endpoint::new(remote.ip(), port), protocol, inbound: inbound.into() }
    }
}

/// The totals of one host's ended flows.
#[derive(FromBytes)]
#[repr(C)]
pub struct Host {
    pub bytes: [Cell<u64>; 2],
    /// New flows that a quota refused.
    pub refused: Cell<u64>,
    pub key: Cell<HostKey>,
    /// The guest's serial number; zero in a free row.
    pub guest: Cell<u32>,
}

/// A name by which a guest has looked up an address.
#[derive(FromBytes)]
#[repr(C)]
pub struct Name {
    /// The guest's serial number; zero in a free row.
    pub guest: Cell<u32>,
    pub address: Cell<Endpoint>,
    /// ASCII, padded with zeroes.
    pub text: Cell<[u8; 254]>,
    /// The guest has since looked the address up by another name.
    pub superseded: Flag,
}

impl Name {
    pub fn copy(&self, other: &Name) {
        self.guest.set(other.guest.get());
        self.address.set(other.address.get());
        self.text.set(other.text.get());
        self.superseded.set(other.superseded.get());
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.text.get()).trim_end_matches('\0').to_owned()
    }
}
