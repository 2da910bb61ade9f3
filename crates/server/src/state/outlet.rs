//! What the worker keeps for filters, captures and diversions.

use netweir_flow::Flag;
use netweir_sys::Fd;
use netweir_tree::{Span, VifId};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use zerocopy::FromBytes;

/// A filter's scratch words.
#[derive(FromBytes)]
#[repr(C)]
pub struct Scratch {
    /// The filter's edition that they belong to.
    pub edition: Cell<u32>,
    pub words: Cell<[u32; 16]>,
}

impl Scratch {
    pub fn words_of(&self, edition: u32) -> [u32; 16] {
        if self.edition.get() == edition { self.words.get() } else { [0; 16] }
    }
}

/// Which packets an outlet gets, and for whom.
#[derive(Clone, Copy, Debug, Default, FromBytes, Serialize, Deserialize)]
#[repr(C)]
pub struct Subject {
    /// The row and the serial number of the VIF.
    pub row: u32,
    pub serial: u32,
    /// The serial number of the only guest, or zero.
    pub guest: u32,
    /// The user who asked.
    pub user: u32,
    /// The start and the length of a capture's filter.
    pub filter: [u32; 2],
}

impl Subject {
    pub fn vif(&self) -> VifId {
        VifId(self.row)
    }

    pub fn image(&self) -> Span {
        Span { start: self.filter[0], length: self.filter[1] }
    }
}

/// A client that gets packets through a ring: a capture, or a diversion's program.
#[derive(FromBytes)]
#[repr(C)]
pub struct Outlet {
    /// The inode of its socket, by which a repeated request finds it; zero in a free row.
    pub identity: Cell<u64>,
    pub subject: Cell<Subject>,
    pub socket: Cell<Fd>,
    /// To the client, and for a diversion, back.
    pub rings: Cell<[Fd; 2]>,
    pub diverts: Flag,
}

impl Outlet {
    pub fn is_live(&self) -> bool {
        self.identity.get() != 0
    }

    pub fn descriptors(&self) -> impl Iterator<Item = Fd> + use<> {
        self.rings.get().into_iter().chain([self.socket.get()]).filter(|fd| fd.is_some())
    }
}
