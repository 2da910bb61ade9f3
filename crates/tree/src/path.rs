//! The stage interface, and the stages that lie between one VIF and the uplink.

use crate::{Counters, Direction, Load, Vif, VifId, add};

/// What a stage lets through at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowance {
    /// About this many IP bytes, and one packet or datagram in any case.
    Bytes(u64),
    NotBefore(u64),
}

/// One policy of one VIF, in one direction. Its state is plain data in a mapping.
pub trait Stage {
    fn allowance(&self, now: u64) -> Allowance;
    /// Learns what passed, which may exceed the allowance by one datagram.
    fn charge(&self, now: u64, load: Load);
}

/// The stages of a VIF and its ancestors that do something. Resolve it again
/// when policy changes.
pub struct Path<'a> {
    stages: Vec<&'a dyn Stage>,
    counters: Vec<&'a Counters>,
    rate: Option<u64>,
}

impl<'a> Path<'a> {
    pub fn resolve(vifs: &'a [Vif], leaf: VifId, direction: Direction) -> Path<'a> {
        let mut path = Path { stages: Vec::new(), counters: Vec::new(), rate: None };
        let mut at = Some(leaf);
        while let Some((id, vif)) = at.and_then(|id| Some((id, vifs.get(id.0 as usize)?))) {
            let lane = &vif.lanes[direction];
            path.counters.push(&lane.counters);
            if let Some(rate) = lane.ceiling.rate() {
                path.stages.push(&lane.ceiling);
                path.rate = Some(rate.min(path.rate.unwrap_or(rate)));
            }
            at = Some(vif.parent.get()).filter(|parent| parent.0 < id.0);
        }
        path
    }

    /// Whether traffic can pass without asking.
    pub fn is_free(&self) -> bool {
        self.stages.is_empty()
    }

    /// The lowest ceiling on the way, in bits per second.
    pub fn rate(&self) -> Option<u64> {
        self.rate
    }

    pub fn allowance(&self, now: u64) -> Allowance {
        use Allowance::{Bytes, NotBefore};
        self.stages.iter().fold(Bytes(u64::MAX), |sum, stage| match (sum, stage.allowance(now)) {
            (Bytes(a), Bytes(b)) => Bytes(a.min(b)),
            (NotBefore(a), NotBefore(b)) => NotBefore(a.max(b)),
            (NotBefore(time), _) | (_, NotBefore(time)) => NotBefore(time),
        })
    }

    pub fn charge(&self, now: u64, load: Load) {
        for stage in &self.stages {
            stage.charge(now, load);
        }
        for counters in &self.counters {
            add(&counters.bytes, load.bytes);
            add(&counters.packets, load.packets);
        }
    }

    pub fn count_drops(&self, packets: u64) {
        for counters in &self.counters {
            add(&counters.drops, packets);
        }
    }
}
