//! A node of the tree, as stored.

use crate::Ceiling;
use std::cell::Cell;
use zerocopy::FromBytes;

/// An index into the table of VIFs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct VifId(pub u32);

impl VifId {
    pub const ROOT: VifId = VifId(0);
}

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Counters {
    pub bytes: Cell<u64>,
    pub packets: Cell<u64>,
    pub drops: Cell<u64>,
}

/// One direction of a VIF.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Lane {
    pub ceiling: Ceiling,
    pub counters: Counters,
}

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Vif {
    pub lanes: [Lane; 2],
    /// Always earlier in the table. The root is its own parent.
    pub parent: Cell<VifId>,
}
