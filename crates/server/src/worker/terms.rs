//! Following the policy mapping, and the controller's choice of a VIF for each flow.

use super::Worker;
use super::shaping::Waiter;
use crate::orders::{FlowRef, Sorted};
use crate::policy::Change;
use crate::state::{Berth, Birth, GuestId, Phase, Protocol, Reading, Verdict};
use crate::uplinks::Pacing;
use netweir_flow::commit;
use netweir_flow::names::DNS_PORT;
use netweir_flow::stream::Side;
use netweir_tree::{Block, DEEPEST, Direction, Path, VifId};
use rustc_hash::FxHashMap;

/// What a round of changes has upset.
#[derive(Default)]
struct Upset {
    /// Rows that have been freed, or have gone to another VIF; with the parents that they had, if we knew them.
    replaced: FxHashMap<VifId, Option<VifId>>,
    /// Flows that have been taken out of line, by direction.
    waiters: [Vec<Waiter>; 2],
}

impl Upset {
    /// The nearest VIF at or above this one that is still there, so that its flows keep the limits above it.
    fn heir_of(&self, vif: VifId) -> Option<VifId> {
        let line = std::iter::successors(Some(vif), |vif| *self.replaced.get(vif)?);
        line.take(DEEPEST).find(|vif| !self.replaced.contains_key(vif))
    }
}

impl Worker {
    pub(super) fn path(&self, vif: VifId, direction: Direction) -> Path {
        self.tree[direction].path(vif)
    }

    pub(super) fn paths(&self, vif: VifId) -> [Path; 2] {
        Direction::BOTH.map(|direction| self.path(vif, direction))
    }

    /// A connection needs both directions.
    pub(super) fn block(&self, vif: VifId) -> Block {
        self.path(vif, Direction::Up).block.max(self.path(vif, Direction::Down).block)
    }

    pub(super) fn pacing(&self, vif: VifId) -> Pacing {
        Pacing::new(self.paths(vif))
    }

    pub(super) fn follow_policy(&mut self) {
        if self.policies.changes() != self.followed {
            self.load_policy();
            self.review_flows();
        }
    }

    /// Afterwards, every flow is in a VIF that we know.
    pub(super) fn load_policy(&mut self) {
        let mut upset = Upset::default();
        // Until nothing is new: a row that we read may name one that we have not.
        while let count = self.policies.changes()
            && count != self.followed
        {
            let changes =
                if self.followed == 0 { vec![Change::Everything] } else { self.policies.changed(self.followed..count) };
            self.followed = count;
            for change in changes {
                match change {
                    Change::Vif(vif) => self.load_vif(vif, &mut upset),
                    Change::Guests => self.load_guests(),
                    Change::Everything => {
                        (0..self.policies.vifs.used()).for_each(|vif| self.load_vif(VifId(vif), &mut upset));
                        self.load_guests();
                    }
                }
            }
        }
        if !upset.replaced.is_empty() {
            self.lately.retain(|(tag, _)| !upset.replaced.contains_key(&tag.vif));
        }
        self.close_stale_outlets();
        self.forget_chains();
        let mut moved = false;
        for berth in self.state.berths() {
            let terms = &self.guests[berth.guest.get()].terms;
            let vif = upset.heir_of(berth.vif.get()).filter(|_| terms.sorted != 0).unwrap_or(terms.vif);
            moved |= berth.vif.replace(vif) != vif;
        }
        if moved {
            self.take_out_of_line(&mut upset.waiters);
        }
        self.put_in_line(upset.waiters);
        self.load_plugins(|vif| upset.replaced.contains_key(&vif));
    }

    fn load_vif(&mut self, vif: VifId, upset: &mut Upset) {
        let (terms, stored) = (self.policies.vifs[vif.0].get(), &self.state.vifs[vif.index()]);
        if ![0, u64::from(terms.serial)].contains(&stored.serial.get()) {
            let known = self.tree[Direction::Up].shape(vif).is_some();
            upset.replaced.entry(vif).or_insert(known.then(|| self.tree[Direction::Up].ancestry(vif).nth(1)).flatten());
            self.take_out_of_line(&mut upset.waiters);
        }
        stored.belong_to(terms.serial.into());
        self.load_guards(vif, terms.serial);
        for direction in Direction::BOTH {
            let (before, shape) =
                (self.tree[direction].shape(vif).copied().unwrap_or_default(), terms.shapes[direction]);
            self.tree[direction].set(self.now, vif, (vif != VifId::ROOT).then_some(terms.parent), shape);
            let (lane, trace) = (&stored.lanes[direction], self.policies.trace(shape.trace));
            self.parcels.restage(self.now, (vif, direction), [before, shape], lane, trace);
            if before.block != shape.block {
                self.guests.ids().into_iter().for_each(|guest| self.guests[guest].backlog[direction].refresh(self.now));
            }
        }
    }

    fn load_guests(&mut self) {
        self.load_resolution();
        for guest in self.guests.ids() {
            self.guests[guest].terms = self.policies.guests[guest.0].get();
        }
    }

    fn take_out_of_line(&mut self, waiters: &mut [Vec<Waiter>; 2]) {
        for direction in Direction::BOTH {
            waiters[direction].extend(self.tree[direction].drain(self.now));
        }
    }

    fn put_in_line(&mut self, waiters: [Vec<Waiter>; 2]) {
        for (waiters, direction) in waiters.into_iter().zip(Direction::BOTH) {
            for waiter in waiters {
                if let Some(vif) = self.vif_of_waiter(waiter) {
                    self.tree[direction].enqueue(self.now, vif, waiter, true);
                }
            }
        }
    }

    /// `None` if the flow has ended.
    pub(super) fn berth(&self, flow: FlowRef) -> Option<&'static Berth> {
        let (berth, generation) = match flow {
            FlowRef::Stream(id, generation) => {
                (&self.state.flows.get(id).filter(|flow| flow.is_live())?.berth, generation)
            }
            FlowRef::Conversation(id, generation) => {
                (&self.state.conversations.get(id).filter(|talk| talk.is_live())?.berth, generation)
            }
        };
        (berth.generation.get() == generation).then_some(berth)
    }

    /// Gives a new flow its guest's VIF, and has the controller look at it if it may belong elsewhere.
    pub(super) fn moor(&mut self, berth: &Berth, guest: GuestId, birth: Birth) {
        let (terms, remote) = (&self.guests[guest].terms, birth.remote);
        berth.generation.set((berth.generation.get() + 1) % super::token::GENERATIONS);
        berth.guest.set(guest);
        berth.vif.set(terms.vif);
        berth.pid.set(0);
        berth.tag.set(0);
        berth.verdict.set(Verdict::NONE);
        berth.reading.set(Reading::NONE);
        berth.tunnelled.set(false);
        // The host may have a new resolver, which the controller would find.
        let unknown = remote.port() == DNS_PORT
            && self.is_watched(guest)
            && self.policies.resolution.get().length != 0
            && !self.is_resolver(guest, remote);
        berth.unsorted.set(terms.sorted != 0 || unknown);
        self.news |= berth.unsorted.get();
        berth.name.set(self.names.for_berth(self.names.latest(self.serial_of(guest), remote.ip())));
        netweir_tree::add(&self.state.guest(guest).flows, 1);
        if self.policies.chronicled.get() {
            let (generation, name) = (berth.generation.get(), berth.name.get());
            self.state.births.push(Birth { generation, name, guest: self.serial_of(guest), ..birth });
        }
    }

    pub(super) fn review_flows(&mut self) {
        for (id, flow) in self.state.flows.rows().filter(|(_, flow)| flow.is_live()) {
            if self.guests[flow.guest_id()].terms.sorted == 0 {
                flow.berth.unsorted.set(false);
            }
            self.review_stream(id);
        }
        for (id, talk) in self.state.conversations.rows().filter(|(_, talk)| talk.is_live()) {
            if self.guests[talk.guest_id()].terms.sorted == 0 {
                talk.berth.unsorted.set(false);
            }
            self.review_conversation(id);
        }
        if self.policies.guards.used() != 0 {
            self.match_twins();
        }
        commit(&self.state.journal.flow, 0);
    }

    /// Does what a stream's VIF now asks for.
    fn review_stream(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        match flow.phase.get() {
            Phase::HELD => self.proceed(id),
            Phase::REFUSED => {}
            _ if !self.still_clear(id) => {}
            _ if self.block(flow.vif()) == Block::REFUSE => self.kill_stream(id),
            Phase::OPEN => self.repace(id),
            _ => {}
        }
    }

    fn review_conversation(&mut self, id: u32) {
        let talk = &self.state.conversations[id];
        if !talk.berth.unsorted.get() {
            self.judge_afresh(id);
            self.release_parcels(id);
            if talk.is_live() && talk.protocol.get() == Protocol::TCP && self.block(talk.vif()) == Block::REFUSE {
                self.kill_internal(id);
            }
        }
    }

    /// Sets an open stream's sockets up for its VIF.
    pub(super) fn repace(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let (before, wanted) = (flow.paced.get(), self.pacing(flow.vif()));
        if before != wanted && self.unshelve(id) {
            wanted.adjust_host(before, flow.socket(Side::Host), &flow.dry_turns);
            wanted.adjust_guest(before, flow.socket(Side::Guest));
            self.giving_way.forget(id);
            commit(&flow.paced, wanted);
        }
    }

    pub(super) fn sort_flows(&mut self, sorted: &[Sorted]) {
        let mut requeue = false;
        for &(flow, vif, pid, tag) in sorted {
            let Some(berth) = self.berth(flow) else { continue };
            requeue |= berth.vif.replace(VifId(vif)) != VifId(vif) && !berth.unsorted.get();
            berth.pid.set(pid);
            berth.tag.set(tag);
            berth.unsorted.set(false);
            match flow {
                FlowRef::Stream(id, _) => self.review_stream(id),
                FlowRef::Conversation(id, _) => self.review_conversation(id),
            }
        }
        if requeue {
            let mut waiters = Default::default();
            self.take_out_of_line(&mut waiters);
            self.put_in_line(waiters);
        }
    }

    pub(super) fn kill_flows(&mut self, flows: &[FlowRef]) {
        for &flow in flows {
            match (flow, self.berth(flow)) {
                (_, None) => {}
                (FlowRef::Stream(id, _), _) => self.kill_stream(id),
                (FlowRef::Conversation(id, _), _) if self.state.conversations[id].protocol.get() == Protocol::TCP => {
                    self.kill_internal(id)
                }
                (FlowRef::Conversation(id, _), _) => self.end_conversation(id),
            }
        }
    }
}
