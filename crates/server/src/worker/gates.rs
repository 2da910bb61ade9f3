//! Single packets at a VIF's filter, its diversion and its plug-ins, and their copies for captures.
//!
//! Captures show the guest's side: a packet on its way up is copied as it comes from the guest,
//! and one on its way down as it reaches the guest. Refused ones are copied where they are refused.

use super::Worker;
use super::diversions::Route;
use super::plugins::Key;
use super::watch::{Chain, Gates, Tag};
use crate::state::{Cause, Flow, GuestId, Protocol, Topic};
use netweir_flow::Endpoint;
use netweir_flow::recent::Recent;
use netweir_tree::{Direction, VifId};
use netweir_wire::{Ip, OFFLOAD_HEADER, Packet, TCP, build};

/// By guest, its end and the peer's: whose the connections were that have lately ended, and why if
/// they were refused. Their last segments come after that.
pub type Lately = Recent<(GuestId, Endpoint, Endpoint), (Tag, Option<Cause>)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Open,
    Filtered(VifId),
    Diverted,
    /// The caller is to hand it over.
    Plugin(Key),
}

/// The gate that has given a packet back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Resume {
    pub vif: VifId,
    /// Its place among the VIF's gates: see [`Key::step`].
    pub step: u32,
    /// A plug-in has changed its remote end.
    pub redirected: bool,
}

impl Resume {
    pub const DIVERSION: u32 = 0;
}

/// A packet's place in its journey.
#[derive(Clone, Copy)]
pub struct Leg {
    pub tag: Tag,
    pub direction: Direction,

    pub after: Option<Resume>,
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
        // By height, since the VIF that gave it back may have no gates any more.
        let height_of = |vif| self.tree[Direction::Up].ancestry(leg.tag.vif).position(|above| above == vif);
        let resumed = leg.after.and_then(|after| Some((height_of(after.vif)?, after.step)));
        let is_behind = |gates: &&Gates| {
            resumed.is_some_and(|(height, _)| {
                if leg.direction == Direction::Up { gates.height < height } else { gates.height > height }
            })
        };
        let mut gate = Gate::Open;
        for gates in (0..count).map(nth).skip_while(is_behind) {
            let passed = resumed.filter(|&(height, _)| height == gates.height).map(|(_, step)| step);
            let (store, diversion) = (self.watch.store, gates.guards.diversion);
            let takes = |&&(key, filter): &&(Key, _)| {
                passed < Some(key.step())
                    && self.plugins.takes(key, leg.direction, route)
                    && store.accepts(filter, frame, &mut [0; 16])
            };
            gate = if passed.is_none() && !self.passes_filter(gates, leg.direction, frame) {
                self.tree[leg.direction].count_drops(leg.tag.vif, 1);
                Gate::Filtered(gates.vif)
            } else if passed.is_none() && diversion.exists() && store.accepts(diversion.image, frame, &mut [0; 16]) {
                self.divert(gates.vif, chain, leg, route, frame);
                Gate::Diverted
            } else if let Some(&(key, _)) = gates.stops.iter().find(takes) {
                Gate::Plugin(key)
            } else {
                continue;
            };
            break;
        }
        let filtered = matches!(gate, Gate::Filtered(_));
        if filtered || (leg.direction == Direction::Up && leg.after.is_none()) {
            self.capture(chain, leg.tag, leg.direction, if filtered { Cause::FILTER.word() } else { "" }, frame);
        }
        gate
    }

    #[inline]
    pub(super) fn passes_filter(&self, gates: &Gates, direction: Direction, frame: &[u8]) -> bool {
        let (filter, scratch) = (gates.guards.filters[direction], &self.state.scratch[gates.vif.index()][direction]);
        if !filter.exists() {
            return true;
        }
        let mut words = scratch.words_of(filter.edition);
        let passes = self.watch.store.accepts(filter.image, frame, &mut words);
        scratch.words.set(words);
        scratch.edition.set(filter.edition);
        passes
    }

    /// For a packet that a plug-in of `site` has changed: the filters at and above it that its way will not take it past.
    pub(super) fn passes_filters_again(&self, leg: Leg, site: VifId, packet: &Packet) -> bool {
        let chain = self.chain(site);
        let mut behind = chain.gates.iter().filter(|gates| leg.direction == Direction::Down || gates.vif == site);
        !chain.has_filters(leg.direction) || {
            let frame = build::whole(&packet.ip, packet.payload.to_vec());
            behind.all(|gates| self.passes_filter(gates, leg.direction, &frame))
        }
    }

    /// False if a held flow's SYN is diverted or with a plug-in, or is filtered and the flow refused.
    pub(super) fn pass_syn(&mut self, id: u32, after: Option<Resume>) -> bool {
        let flow = &self.state.flows[id];
        let Some(chain) = self.packet_chain(flow.vif()) else { return true };
        let leg = Leg { tag: Tag::of(&flow.berth), direction: Direction::Up, after };
        let syn = syn_of(flow);
        let gate = self.pass_gates(&chain, leg, Route::Syn, &syn);
        if let Gate::Plugin(key) = gate {
            self.hand_frame_over(key, leg, Route::Syn, &[&[0; OFFLOAD_HEADER], &syn[..]].concat());
        }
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
