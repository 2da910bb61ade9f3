//! New connections that the tree has not yet let go: unsorted, blocked or delayed.

use super::Worker;
use super::parcels::Cargo;
use crate::state::Phase;
use netweir_flow::commit;
use netweir_flow::stream::Side;
use netweir_sys::Errno;
use netweir_tree::{Block, Direction, Framing};

impl Worker {
    /// Takes a held flow as far as it may go now.
    pub(super) fn proceed(&mut self, id: u32) {
        let flow = self.take_in_hand(id);
        if flow.berth.unsorted.get() {
            return;
        }
        match (self.block(flow.vif()), flow.inbound.get()) {
            (Block::REFUSE, _) => self.kill_stream(id),
            // The guest repeats its SYN, as if this one were lost.
            (Block::DROP, false) => self.reset(id),
            (Block::NONE, true) => {
                commit(&flow.phase, Phase::DIALING);
                self.dial(id);
            }
            // On the loopback, our own handshake with the guest takes the round trip.
            (Block::NONE, false) if !flow.local.get() && self.path(flow.vif(), Direction::Up).needs_packets => {
                let load = Framing::new(flow.remote.get().is_v6()).segment(0);
                let cargo = Cargo::Syn { flow: id, generation: flow.berth.generation.get() };
                self.post(flow.guest_id(), flow.vif(), Direction::Up, load, cargo);
            }
            (Block::NONE, false) => self.connect_host(id),
            _ => {}
        }
    }

    /// Ends a connection at once, for both ends.
    pub(super) fn kill_stream(&mut self, id: u32) {
        let flow = self.take_in_hand(id);
        let unanswered = flow.phase.get() != Phase::OPEN && !flow.socket(Side::Guest).is_some();
        if unanswered && !flow.inbound.get() { self.refuse(id, Errno::CONNREFUSED) } else { self.reset(id) }
    }
}
