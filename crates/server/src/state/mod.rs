//! The flow mapping: everything that a worker must leave to its successor.
//!
//! Plain data without pointers. Only the worker writes it. Any change to the layout,
//! or to the meaning of a field, needs a new [`VERSION`] and a migration.

mod births;
mod guest;
mod outlet;
mod plugin;
mod records;
mod scrutiny;
mod table;

pub use births::{Birth, Births};
pub use guest::{Guest, GuestId, Handle, Handles, Machine};
pub use outlet::{Outlet, Scratch, Subject};
pub use plugin::{Health, PluginRecord, ServiceSocket};
pub use records::*;
pub use scrutiny::*;
pub use table::{Slots, Table};

use crate::plugins::MOST_PLUGINS;
use crate::policy::Row;
use netweir_flow::{Endpoint, Flag};
use netweir_sys::Fd;
use netweir_sys::epoll::Event;
use netweir_tree::Vif;
use std::cell::Cell;
use zerocopy::FromBytes;

const MAGIC: [u8; 8] = *b"netweir\0";
/// Covers this mapping, the policy mapping, the pool, the roster, the fixed descriptors and the shelf's messages.
pub const VERSION: u32 = 4;

pub const MOST_FLOWS: usize = 65536;
pub const MOST_VIFS: usize = 32768;
pub const MOST_GUESTS: usize = 256;
pub const MOST_CONVERSATIONS: usize = 16384;
pub const MOST_NOTES: usize = 32768;
pub const MOST_OUTLETS: usize = 64;
pub const MOST_ADDRESSES: usize = 256;
pub const PIPES: usize = 64;
/// Enough of a frame for its IP and TCP headers.
pub const SIGNAL_SIZE: usize = 144;

#[derive(FromBytes)]
#[repr(C)]
pub struct State {
    magic: Cell<[u8; 8]>,
    version: Cell<u32>,
    pub journal: Journal,
    pub counters: Counters,
    _unused: Cell<u32>,
    /// The inotify instance that reports the guests' closed sockets.
    pub watcher: Cell<Fd>,

    pub pipes: [Cell<[Fd; 2]>; PIPES],
    pub trays: [netweir_sys::tray::Tray; 8],
    pub doors: [Door; 256],
    pub flows: Table<Flow, MOST_FLOWS>,
    pub ports: Table<Port, 65536>,
    pub conversations: Table<Conversation, MOST_CONVERSATIONS>,
    pub hosts: Table<Host, 65536>,
    pub names_of_version_1: Table<Name, 4096>,
    /// These two have the rows of the policy mapping.
    pub guests: Table<Guest, MOST_GUESTS>,
    pub vifs: [Vif; MOST_VIFS],

    // Since version 2.
    pub outlets: Table<Outlet, MOST_OUTLETS>,
    pub names: Table<Name, 65536>,
    pub notes: Table<Note, MOST_NOTES>,
    /// By VIF and direction, for its filters.
    pub scratch: [[Scratch; 2]; MOST_VIFS],
    /// By conversation.
    pub openings: [Row<Opening>; MOST_CONVERSATIONS],
    /// By flow.
    pub annexes: [Annex; MOST_FLOWS],

    // Since version 3.
    pub forged_frames: Cell<u64>,
    pub malformed_frames: Cell<u64>,
    /// By guest.
    pub machines: [Machine; MOST_GUESTS],
    /// By conversation, if it is aliased: its peer as the host knows it.
    pub peers: [Cell<Endpoint>; MOST_CONVERSATIONS],

    // Since version 4.
    /// The edition of the plug-in that is being called, or zero.
    pub plugin_at_hand: Cell<u32>,
    /// Has the rows of the policy's services.
    pub service_sockets: [ServiceSocket; MOST_PLUGINS],
    /// Some are of plug-ins that have gone, and whose threads have not yet.
    pub plugins: Table<PluginRecord, { 2 * MOST_PLUGINS }>,
    pub births: Births,
}

/// What the worker is in the middle of. The kernel writes what it hands over straight
/// into here, since it will not hand it over twice.
#[derive(FromBytes)]
#[repr(C)]
pub struct Journal {
    /// The flow at hand, plus one.
    pub flow: Cell<u32>,
    /// An order is being carried out.
    pub obeying: Flag,
    /// The listener's token while a socket is accepted but not yet in a record.
    pub accepting: Cell<u64>,
    pub events: [Cell<Event>; 128],
    /// Frames from the link and from the loopback, zeroed once handled.
    pub signals: [[Cell<[u8; SIGNAL_SIZE]>; 16]; 2],
    /// Whose those frames are.
    pub signalling: [Cell<GuestId>; 2],
    /// inotify's events, each as its watch, mask, cookie and length.
    pub closed: Cell<[[i32; 4]; 16]>,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Counters {
    pub bytes: Cell<u64>,
    pub frames: Cell<u64>,
    pub system_calls: Cell<u64>,
    pub copied_bytes: Cell<u64>,
    pub wakeups: Cell<u64>,
    pub connections: Cell<u64>,
    pub refused_over_quota: Cell<u64>,
    pub shelved: Cell<u64>,
    /// Nanoseconds, by [`Layer`].
    pub layers: [Cell<u64>; 6],
}

/// Where the worker's time goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    Flow,
    Guest,
    Uplink,
    Tree,
    Polling,
    Asleep,
}

impl State {
    pub fn stamp(&self) {
        self.magic.set(MAGIC);
        self.version.set(VERSION);
    }

    /// `None` for a file that is no state.
    pub fn version_in(file: Fd) -> Option<u32> {
        let mut header = [0; 12];
        let _ = rustix::io::pread(file, &mut header, 0);
        let [magic @ .., a, b, c, d] = header;
        (magic == MAGIC).then(|| u32::from_ne_bytes([a, b, c, d]))
    }

    /// Those of all live streams and conversations.
    pub fn berths(&self) -> impl Iterator<Item = &Berth> {
        let streams = self.flows.rows().filter(|(_, flow)| flow.is_live()).map(|(_, flow)| &flow.berth);
        streams.chain(self.conversations.rows().filter(|(_, talk)| talk.is_live()).map(|(_, talk)| &talk.berth))
    }

    /// A conversation's peer, as the host knows it.
    pub fn real_peer(&self, id: u32) -> Endpoint {
        let talk = &self.conversations[id];
        if talk.aliased.get() { self.peers[id as usize].get() } else { talk.remote.get() }
    }

    pub fn plugin(&self, edition: u32) -> Option<&PluginRecord> {
        self.plugins.rows().map(|(_, record)| record).find(|record| record.edition.get() == edition)
    }

    pub fn guest(&self, id: GuestId) -> &Guest {
        &self.guests[id.0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Attachment, GuestTerms, Policies, VifTerms};
    use crate::roster::Roster;
    use std::mem::offset_of;

    /// If this fails, running servers can no longer be upgraded: see the module's comment.
    #[test]
    fn what_version_1_had_keeps_its_place() {
        let rows =
            [size_of::<Flow>(), size_of::<Port>(), size_of::<Conversation>(), size_of::<Host>(), size_of::<Name>()];
        let whole =
            [offset_of!(State, version), offset_of!(State, vifs), offset_of!(State, outlets), size_of::<Roster>()];
        assert_eq!(rows, [352, 120, 136, 48, 280]);
        let policy =
            [size_of::<VifTerms>(), size_of::<GuestTerms>(), size_of::<Attachment>(), offset_of!(Policies, resolution)];
        assert_eq!((whole, policy), ([8, 38_739_920, 46_342_096, 32_928], [728, 40, 24, 82_315_312]));
    }

    #[test]
    fn version_2_keeps_its_layout() {
        let rows = [size_of::<Outlet>(), size_of::<Note>(), size_of::<Annex>(), size_of::<crate::guards::OldGuards>()];
        let whole = [offset_of!(State, forged_frames), offset_of!(Policies, guards)];
        assert_eq!((rows, whole), ([48, 296, 1304, 92], [167_848_936, 130_615_904]));
    }

    #[test]
    fn version_3_keeps_its_layout() {
        assert_eq!((size_of::<Machine>(), offset_of!(State, plugin_at_hand)), (40, 168_154_104));
    }

    #[test]
    fn version_4_keeps_its_layout() {
        let rows =
            [size_of::<PluginRecord>(), size_of::<crate::guards::Guards>(), size_of::<crate::plugins::ServiceTerms>()];
        assert_eq!(
            (VERSION, rows, size_of::<State>(), size_of::<Policies>()),
            (4, [6352, 120, 48], 171_637_776, 138_769_016)
        );
    }
}
