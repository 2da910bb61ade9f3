//! The life of a TCP flow's record: made, found, timed, swept and ended.

use super::timers::Timer;
use super::token::Token;
use super::{EPOLL, Worker};
use crate::shelf;
use crate::state::{Flow, GuestId, Layer, Phase, Slots, State};
use netweir_flow::stream::Side;
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Fd, epoll};
use netweir_tree::{Block, MILLISECOND, SECOND, add};
use rustc_hash::FxHashMap;

const SWEEP_INTERVAL: u64 = SECOND;
/// A guest that does not finish a handshake that we let through has given up.
const ADMISSION_TIME: u64 = 10 * SECOND;
/// Its kernel tries for about this long.
const IMPAIRED_ADMISSION_TIME: u64 = 130 * SECOND;
/// Once the guest has gone, a stream that delivers nothing for this long is reset.
const DRAIN_TIME: u64 = 60 * SECOND;
/// How long a socket that the guest has half closed may be silent before the relay asks after it.
const HALF_CLOSED_PROBE_SECONDS: i32 = 75;

const READING: u32 = epoll::IN | epoll::URGENT | epoll::PEER_CLOSED;
const EDGES: u32 = READING | epoll::OUT | epoll::EDGE;

pub struct Flows {
    slots: Slots,
    index: FxHashMap<(GuestId, Endpoint, Endpoint), u32>,
    /// By port: its clients that were last known to be dialing.
    dialing: FxHashMap<u32, Vec<u32>>,
}

impl Flows {
    pub fn new(state: &State) -> Flows {
        let current = state.flows.rows().filter(|(_, flow)| flow.is_live() && !flow.superseded.get());
        Flows {
            dialing: FxHashMap::default(),
            slots: Slots::scan(&state.flows, Flow::is_live),
            index: current.map(|(id, flow)| (flow.key(), id)).collect(),
        }
    }

    pub fn live(&self) -> usize {
        self.slots.live()
    }

    /// A port's clients that the guest has not yet answered.
    pub fn dialing(&mut self, state: &State, port: u32) -> &mut Vec<u32> {
        let clients = self.dialing.entry(port).or_default();
        clients.retain(|&id| matches!(state.flows[id].phase.get(), Phase::DIALING | Phase::HELD));
        clients.sort_unstable();
        clients.dedup();
        clients
    }

    pub fn find(&self, guest: GuestId, own: Endpoint, remote: Endpoint) -> Option<u32> {
        self.index.get(&(guest, own, remote)).copied()
    }
}

impl Worker {
    /// Notes that we are about to work on a flow, so that a successor knows which to check.
    pub(super) fn take_in_hand(&self, id: u32) -> &'static Flow {
        commit(&self.state.journal.flow, id + 1);
        &self.state.flows[id]
    }

    /// The flow that an event or a timer was meant for, in hand, unless it has ended.
    pub(super) fn still(&self, id: u32, generation: u32) -> Option<&'static Flow> {
        let flow = self.state.flows.get(id)?;
        (flow.is_live() && flow.berth.generation.get() == generation).then(|| self.take_in_hand(id))
    }

    /// A cleared record, in hand. It counts only from [`Worker::begin`] on.
    pub(super) fn new_flow(
        &mut self,
        whose: GuestId,
        guest: Endpoint,
        remote: Endpoint,
        local: bool,
        inbound: bool,
    ) -> Option<u32> {
        let id = self.flows.slots.take(&self.state.flows)?;
        let flow = self.take_in_hand(id);
        self.moor(
            &flow.berth,
            whose,
            crate::state::Birth::new(id, true, crate::state::Protocol::TCP, [guest, remote], inbound),
        );
        flow.stream.clear();
        for side in 0..2 {
            flow.charged[side].set(0);
            flow.sockets[side].set(Fd::NONE);
            flow.queued[side].set(false);
            flow.blocked[side].set(false);
        }
        for flag in [&flow.superseded, &flow.level, &flow.on_shelf, &flow.timed, &flow.probing, &flow.watched] {
            flag.set(false);
        }
        for count in [&flow.short_turns, &flow.dry_turns, &flow.strikes, &flow.held_size, &flow.tos] {
            count.set(0);
        }
        flow.paced.take();
        flow.guest.set(guest);
        flow.remote.set(remote);
        flow.local.set(local);
        flow.inbound.set(inbound);
        flow.since.set(self.now);
        flow.last_syn.set(self.now);
        flow.delivered.set(0);
        Some(id)
    }

    pub(super) fn begin(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        self.index_flow(id);
        commit(&flow.phase, Phase::HELD);
        self.guests[flow.guest_id()].flows += 1;
        self.guests[flow.guest_id()].half_open += 1;
        add(&self.state.counters.connections, 1);
        self.sweep_soon();
    }

    /// Both sockets are connected.
    pub(super) fn mark_open(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        commit(&flow.phase, Phase::OPEN);
        self.guests[flow.guest_id()].half_open -= 1;
        self.repace(id);
    }

    /// Whether its segments pass through us, and so may take long or be lost.
    pub(super) fn is_impaired(&self, flow: &Flow) -> bool {
        self.paths(flow.vif()).iter().any(|path| path.needs_packets) || self.packet_chain(flow.vif()).is_some()
    }

    /// Makes this the flow that its addresses name.
    pub(super) fn index_flow(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        flow.superseded.set(false);
        if let Some(older) = self.flows.index.insert(flow.key(), id).filter(|&older| older != id) {
            self.state.flows[older].superseded.set(true);
        }
    }

    pub(super) fn unindex_flow(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        if !flow.superseded.get() {
            self.flows.index.remove(&flow.key());
            flow.superseded.set(true);
        }
    }

    fn token(&self, id: u32, side: Side) -> u64 {
        Token::Stream { flow: id, generation: self.state.flows[id].berth.generation.get(), side }.pack()
    }

    /// Asks for a socket's events. False if the kernel has no room for that.
    pub(super) fn watch(&mut self, id: u32, side: Side) -> bool {
        let added = EPOLL.add(self.state.flows[id].socket(side), EDGES, self.token(id, side));
        matches!(added, Ok(()) | Err(netweir_sys::Errno::EXIST))
    }

    /// Level triggering saves a flow of short messages the read that finds nothing.
    /// Edge triggering lets a flow wait, on a socket or on the tree, at no cost.
    pub(super) fn set_trigger(&mut self, id: u32, level: bool) {
        let flow = &self.state.flows[id];
        if flow.level.get() != level || !self.remedies.quiet {
            // Set while the kernel may have it so: a successor then knows to undo it.
            flow.level.set(true);
            for side in Side::BOTH.into_iter().filter(|_| !flow.on_shelf.get()) {
                let _ = EPOLL.modify(flow.socket(side), if level { READING } else { EDGES }, self.token(id, side));
            }
            flow.level.set(level);
        }
    }

    /// Looks at the flow again after about as long as it has waited, within 1 to 50 ms.
    pub(super) fn look_again(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        if !flow.timed.get() {
            flow.timed.set(true);
            let delay = self.now.saturating_sub(flow.since.get()).clamp(MILLISECOND, 50 * MILLISECOND);
            self.timers.set(self.now + delay, Timer::Flow { flow: id, generation: flow.berth.generation.get() });
        }
    }

    pub(super) fn flow_timer(&mut self, id: u32, generation: u32) {
        let Some(flow) = self.still(id, generation) else { return };
        flow.timed.set(false);
        match flow.phase.get() {
            Phase::REFUSED => self.repeat_refusal(id),
            Phase::OPEN if self.unshelve(id) => {
                self.check_probe(id);
                self.read_again(flow);
                self.advance(id);
            }
            _ => {}
        }
    }

    pub(super) fn sweep_soon(&mut self) {
        self.timers.set(self.now + SWEEP_INTERVAL, Timer::SweepFlows);
    }

    /// Deals with what no event will tell us of.
    pub(super) fn sweep_flows(&mut self) {
        self.sweep_leftovers();
        for (id, flow) in self.state.flows.rows().filter(|(_, flow)| flow.is_live()) {
            let gone = self.state.guest(flow.guest_id()).gone.get();
            let patience = if self.is_impaired(flow) { IMPAIRED_ADMISSION_TIME } else { ADMISSION_TIME };
            let up = flow.stream.from(Side::Guest);
            match flow.phase.get() {
                Phase::OPEN if gone => self.drain(id),
                Phase::OPEN if up.is_over() && !flow.watched.get() && self.unshelve(id) => {
                    // A socket that the guest closed, not just shut, times out in silence.
                    let socket = flow.socket(Side::Guest);
                    for option in [libc::TCP_KEEPIDLE, libc::TCP_KEEPINTVL] {
                        let _ = socket.set(libc::SOL_TCP, option, &HALF_CLOSED_PROBE_SECONDS);
                    }
                    let _ = socket.enable(libc::SOL_SOCKET, libc::SO_KEEPALIVE);
                    flow.watched.set(true);
                }
                Phase::ADMITTING if self.now < flow.since.get() + patience && !gone => self.sweep_soon(),
                Phase::ADMITTING => self.reset(id),
                _ if gone => self.reset(id),
                Phase::DIALING if flow.stream.is_broken() && self.now > flow.since.get() + SWEEP_INTERVAL => {
                    self.reset(id)
                }
                Phase::CONNECTING | Phase::TUNNELLING | Phase::HELD
                    if !flow.inbound.get() && self.now > next_syn_overdue(flow) =>
                {
                    self.reset(id)
                }
                Phase::TUNNELLING => {
                    self.take_in_hand(id);
                    self.tunnel(id);
                    self.sweep_soon();
                }
                Phase::CONNECTING | Phase::DIALING | Phase::HELD => self.sweep_soon(),
                _ => {}
            }
        }
    }

    /// For an open flow whose guest has gone: it lasts while the guest's last bytes move.
    fn drain(&mut self, id: u32) {
        let flow = self.take_in_hand(id);
        let up = flow.stream.from(Side::Guest);
        if !flow.stream.is_broken() && self.stalled_for(flow, Side::Host) > DRAIN_TIME {
            self.reset(id);
        } else if up.has_ended() && !flow.stream.is_broken() {
            self.finish(id);
        } else {
            self.sweep_soon();
        }
    }

    /// What a socket holds that a reset would overtake.
    pub(super) fn undelivered(&self, flow: &Flow, side: Side) -> usize {
        let socket = flow.socket(side);
        if side == Side::Guest && self.is_impaired(flow) { socket.unacknowledged() } else { socket.unsent() }
            .unwrap_or(0)
    }

    /// How long nothing has left through a socket, as far as repeated calls can tell.
    pub(super) fn stalled_for(&mut self, flow: &Flow, side: Side) -> u64 {
        let from = side.other();
        let delivered = 1 + flow.stream.from(from).given.get().saturating_sub(self.undelivered(flow, side) as u64);
        let in_line =
            flow.queued[from.direction()].get() && self.path(flow.vif(), from.direction()).block == Block::NONE;
        if flow.delivered.replace(delivered) != delivered || in_line {
            flow.since.set(self.now);
        }
        self.now.saturating_sub(flow.since.get())
    }

    /// Ends a flow cleanly. The kernel delivers what the sockets still hold.
    pub(super) fn finish(&mut self, id: u32) {
        if self.unshelve(id) {
            for side in Side::BOTH {
                let _ = self.state.flows[id].socket(side).reset_on_close(false);
            }
            self.reset(id);
        }
    }

    /// Ends a flow. Unless [`Worker::finish`] came first, both peers get a reset.
    pub(super) fn reset(&mut self, id: u32) {
        let flow = self.take_in_hand(id);
        for side in Side::BOTH {
            flow.stream.from(side).abandon_pipe(&mut self.splicer(id));
        }
        if flow.on_shelf.get() {
            let _ = self.supply.ask_shelf(shelf::DROP, id, &[]);
        }
        self.supply.away -= usize::from(flow.is_away());
        self.remember_end(flow);
        let opened = flow.phase.get() == Phase::OPEN;
        let total = opened.then(|| self.ledger.row(flow.guest_id(), flow.host_key())).flatten();
        // From here a successor would close the sockets, as belonging to nobody.
        commit(&flow.phase, Phase::FREE);
        total.inspect(|total| total.bytes.iter().zip(flow.bytes()).for_each(|(sum, bytes)| add(sum, bytes)));
        self.unindex_flow(id);
        self.flows.slots.give_back(id);
        self.guests[flow.guest_id()].flows -= 1;
        self.guests[flow.guest_id()].half_open -= usize::from(!opened);
        self.giving_way.forget(id);
        self.meter.within(Layer::Guest, || flow.socket(Side::Guest).close());
        self.meter.within(Layer::Uplink, || flow.socket(Side::Host).close());
    }
}

/// A guest that closes a connecting socket says nothing: it just stops repeating its SYN.
/// Each gap is at most a second longer than all the time before it.
fn next_syn_overdue(flow: &Flow) -> u64 {
    let gap = flow.last_syn.get().saturating_sub(flow.since.get()) + SECOND;
    flow.last_syn.get() + gap + gap / 2
}
