//! Packet headers, checksums and offloads. No I/O.
//!
//! Parsers take untrusted bytes and return `None` for what they cannot read.

pub mod bpf;
pub mod build;
pub mod checksum;
pub mod classify;
pub mod cut;
pub mod detour;
mod ends;
pub mod icmp;
pub mod neighbours;
pub mod offload;
mod parse;
pub mod template;

pub use ends::Ends;
pub use parse::{Fragment, Frame, Ip, Packet, Segment, Udp};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// The MTU of a guest's interface.
pub const MTU: usize = 1500;
/// The hop limit that a guest's kernel uses unless told otherwise.
pub const DEFAULT_TTL: u8 = 64;

/// The size of a `virtio_net_hdr`, which describes a frame's offloads.
pub const OFFLOAD_HEADER: usize = 10;
pub const ETHERNET_HEADER: usize = 14;
pub const UDP_HEADER: usize = 8;

/// The address of both ends of a guest's link. They use no ARP, so each sends to its own.
pub const LINK_ADDRESS: [u8; 6] = [2, b'w', b'e', b'i', b'r', 1];
/// The source address of frames that the worker makes.
pub const WORKER_ADDRESS: [u8; 6] = [2, b'w', b'e', b'i', b'r', 2];

/// The source address of frames that the worker has held and lets go on.
pub const PASSED_ADDRESS: [u8; 6] = [2, b'w', b'e', b'i', b'r', 3];

/// The interface on which a frame reaches a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Link,
    Loopback,
}

impl Device {
    pub fn mtu(self) -> usize {
        match self {
            Device::Link => MTU,
            Device::Loopback => 65535,
        }
    }
}
