//! What the controller keeps of the sockets that it has handed over, and of the calls that it lets wait.

use crate::diagnostics::Identity;
use crate::state::GuestId;
use netweir_flow::Flag;
use netweir_sys::notify::Call;
use netweir_tree::VifId;
use zerocopy::FromBytes;

pub const MOST_HANDED: usize = 131_072;
pub const MOST_WAITING: usize = 16384;

/// One guest's connection. One between two guests has a row for each.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Handed {
    /// Its cookie is zero in a free row.
    pub socket: Identity,
    pub inode: u64,
    /// The tag of the attachment that chose its VIF, or zero.
    pub tag: u64,
    /// What has been counted of it, as the socket sees it.
    pub bytes: [u64; 2],
    pub guest: GuestId,
    pub vif: VifId,
    /// Who was given it.
    pub holder: GuestId,
    pub pid: i32,
    pub fd: i32,
    /// The serial number of the guest in whose network it is; zero for the host's.
    pub network: u32,
    /// One if the peer began it.
    pub inbound: u32,
}

impl Handed {
    /// Whether this is the row of the guest at the socket's other end.
    pub fn is_mirror(&self) -> bool {
        self.guest != self.holder
    }
}

#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Waiting {
    pub call: Call,
    /// The guest's serial number; zero in a free row.
    pub guest: u32,
}

/// A guest gets at most one of these two. Sends whose flags cannot be checked are harmless only without a socket of the host's.
#[derive(FromBytes)]
#[repr(C)]
pub struct History {
    pub was_handed: Flag,
    pub was_trusted: Flag,
}
