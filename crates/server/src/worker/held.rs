//! New connections that the tree has not yet let go: unsorted, blocked, diverted or delayed.

use super::Worker;
use super::gates::Resume;
use super::parcels::Cargo;
use crate::state::Phase;
use netweir_flow::commit;
use netweir_flow::stream::Side;
use netweir_sys::Errno;
use netweir_tree::{Block, Direction, Framing};

impl Worker {
    /// Takes a held flow as far as it may go now.
    pub(super) fn proceed(&mut self, id: u32) {
        self.proceed_from(id, None);
    }

    /// `after` is where a diversion or a plug-in has given the flow's SYN back.
    pub(super) fn proceed_from(&mut self, id: u32, after: Option<Resume>) {
        let flow = self.take_in_hand(id);
        if flow.berth.unsorted.get() || (self.is_watched(flow.guest_id()) && !self.clear_stream(id)) {
            return;
        }
        match (self.block(flow.vif()), flow.inbound.get()) {
            (Block::HOLD, _) | (Block::DROP, true) => {}
            (_, false) if !self.pass_syn(id, after) => {}
            (Block::REFUSE, _) => self.kill_stream(id),
            // The guest repeats its SYN, as if this one were lost.
            (Block::DROP, _) => self.reset(id),
            (_, true) => {
                self.park(flow);
                commit(&flow.phase, Phase::DIALING);
                self.dial(id);
            }
            // On the loopback, our own handshake with the guest takes the round trip.
            _ if !flow.local.get() && self.path(flow.vif(), Direction::Up).needs_packets => {
                let load = Framing::new(flow.remote.get().is_v6()).segment(0);
                let cargo = Cargo::Syn { flow: id, generation: flow.berth.generation.get() };
                self.post(flow.guest_id(), flow.vif(), Direction::Up, load, cargo);
            }
            _ => self.connect_host(id),
        }
    }

    /// Ends a connection at once, for both ends.
    pub(super) fn kill_stream(&mut self, id: u32) {
        let flow = self.take_in_hand(id);
        let unanswered = flow.phase.get() != Phase::OPEN && !flow.socket(Side::Guest).is_some();
        if unanswered && !flow.inbound.get() { self.refuse(id, Errno::CONNREFUSED) } else { self.reset(id) }
    }
}
