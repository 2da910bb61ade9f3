//! Single packets at a VIF's filter and its diversion, and their copies for captures.
//!
//! Captures show the guest's side: a packet on its way up is copied as it comes from the guest,
//! and one on its way down as it reaches the guest. Refused ones are copied where they are refused.

use super::Worker;
use super::diversions::Route;
use super::watch::{Chain, Tag};
use crate::state::{Cause, Flow, GuestId, Protocol, Topic};
use netweir_flow::Endpoint;
use netweir_flow::recent::Recent;
use netweir_tree::{Direction, VifId};
use netweir_wire::{Ip, TCP, build};

/// By guest, its end and the peer's: whose the connections were that have lately ended, and why if
/// they were refused. Their last segments come after that.
pub type Lately = Recent<(GuestId, Endpoint, Endpoint), (Tag, Option<Cause>)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Open,
    Filtered(VifId),
    Diverted,
}

/// A packet's place in its journey.
#[derive(Clone, Copy)]
pub struct Leg {
    pub tag: Tag,
    pub direction: Direction,
    /// The VIF whose diversion has given it back.
    pub after: Option<VifId>,
}

/// The guest's SYN, as far as we have it.
fn syn_of(flow: &Flow) -> Vec<u8> {
    let (guest, remote, held) = (flow.guest.get(), flow.remote.get(), flow.held());
    let header = if held.is_empty() { build::syn(guest.port(), remote.port(), flow.sequence.get()) } else { held };
    build::whole(&Ip { tos: flow.tos.get(), ..Ip::new(guest.ip(), remote.ip(), TCP) }, header)
}

impl Worker {
    /// Takes an Ethernet frame through the gates that are left. `route` is how it goes on if it is diverted.
    pub(super) fn pass_gates(&mut self, chain: &Chain, leg: Leg, route: Route, frame: &[u8]) -> Gate {
        let count = chain.gates.len();
        let nth = |step: usize| &chain.gates[if leg.direction == Direction::Up { step } else { count - 1 - step }];
        let first =
            leg.after.and_then(|after| (0..count).find(|&step| nth(step).0 == after)).map_or(0, |step| step + 1);
        let mut gate = Gate::Open;
        for &(vif, ref guards) in (first..count).map(nth) {
            let (filter, scratch) = (guards.filters[leg.direction], &self.state.scratch[vif.index()][leg.direction]);
            if filter.exists() {
                let mut words = if scratch.edition.get() == filter.edition { scratch.words.get() } else { [0; 16] };
                let passes = self.watch.store.accepts(filter.image, frame, &mut words);
                scratch.words.set(words);
                scratch.edition.set(filter.edition);
                if !passes {
                    self.tree[leg.direction].count_drops(leg.tag.vif, 1);
                    gate = Gate::Filtered(vif);
                    break;
                }
            }
            if guards.diversion.exists() && self.watch.store.accepts(guards.diversion.image, frame, &mut [0; 16]) {
                self.divert(vif, chain, leg, route, frame);
                gate = Gate::Diverted;
                break;
            }
        }
        let filtered = matches!(gate, Gate::Filtered(_));
        if filtered || (leg.direction == Direction::Up && leg.after.is_none()) {
            self.capture(chain, leg.tag, leg.direction, if filtered { Cause::FILTER.word() } else { "" }, frame);
        }
        gate
    }

    /// False if a held flow's SYN is diverted, or is filtered and the flow refused.
    pub(super) fn pass_syn(&mut self, id: u32, after: Option<VifId>) -> bool {
        let flow = &self.state.flows[id];
        let Some(chain) = self.packet_chain(flow.vif()) else { return true };
        let leg = Leg { tag: Tag::of(&flow.berth), direction: Direction::Up, after };
        let gate = self.pass_gates(&chain, leg, Route::Syn, &syn_of(flow));
        if let Gate::Filtered(by) = gate {
            let peer = self.peer_of_stream(flow);
            self.note_refusal(
                leg.tag,
                &super::rules::Refusal { by, topic: Topic::of_peer(Cause::FILTER, Protocol::TCP, &peer) },
                false,
            );
            self.kill_stream(id);
        }
        gate == Gate::Open
    }

    /// For a flow that the lists refuse.
    pub(super) fn capture_syn(&mut self, flow: &Flow, reason: &str) {
        if let Some(chain) = self.packet_chain(flow.vif()).filter(|_| !flow.inbound.get()) {
            self.capture(&chain, Tag::of(&flow.berth), Direction::Up, reason, &syn_of(flow));
        }
    }

    /// For a frame that reaches the guest.
    #[inline]
    pub(super) fn capture_down(&mut self, tag: Tag, frame: impl FnOnce() -> Vec<u8>) {
        if let Some(chain) = self.packet_chain(tag.vif).filter(|chain| !chain.captures.is_empty()) {
            self.capture(&chain, tag, Direction::Down, "", &frame());
        }
    }

    /// Has captures mark the reset that ends an open connection.
    pub(super) fn mark_end(&mut self, flow: &Flow, cause: Cause) {
        if self.packet_chain(flow.vif()).is_some() {
            self.lately.insert(flow.key(), (Tag::of(&flow.berth), Some(cause)));
        }
    }

    pub(super) fn remember_end(&mut self, flow: &Flow) {
        if self.packet_chain(flow.vif()).is_some()
            && self.lately.get(&flow.key()).is_none_or(|(_, cause)| cause.is_none())
        {
            self.lately.insert(flow.key(), (Tag::of(&flow.berth), None));
        }
    }
}
