//! Who goes next, in one direction of the tree.
//!
//! Each VIF keeps a line of the children that have something to send and may send it. A child
//! that is short of its minimum goes first, then the highest priority, and within a priority
//! the one that has had least for its weight. The VIF's own flows count as one more child.
//! Idle VIFs are in no line, so they cost nothing.

use crate::turns::Turns;
use crate::{
    Block, DEEPEST, Direction, Lane, Load, MILLISECOND, PACKET, Path, SECOND, Shape, Vif, VifId, add, bytes_in, time_of,
};
use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

/// How long one flow's turn lasts.
const TURN: u64 = 2 * MILLISECOND;
/// How much unused time is made up for: enough to cover a late wake-up, or a source that ran dry.
const CATCH_UP: u64 = 20 * MILLISECOND;
/// The same in bytes, where there is no rate.
const UNLIMITED_CATCH_UP: u64 = 2 << 20;
/// What a byte adds to the service of a child of weight one.
const UNIT: u32 = 1 << 30;
/// Stands for a VIF's own flows in its line.
const OWN: VifId = VifId(u32::MAX);

/// A place in line: the priority, the service so far, and whose it is.
type Place = (Reverse<i32>, u128, VifId);

/// The first three fields are all that an uncontended packet needs of each ancestor.
#[repr(C)]
struct Node<T> {
    parent: Option<VifId>,
    /// Bytes that have gone out of turn since the last turn.
    lent: u64,
    /// How much unused time its ceiling makes up for.
    credit: u64,
    shape: Shape,
    /// See [`Scheduler::set_viflet`].
    has_viflet: bool,
    /// With the epoch in which it was worked out.
    path: Cell<(u64, Path)>,
    /// Each with the time since when it waits.
    flows: Turns<(T, u64)>,
    line: BTreeSet<Place>,
    /// Those in line that have a minimum, by when they fall short of it.
    owed: BTreeSet<(u64, VifId)>,
    /// For each priority, the service of the child that went last.
    clocks: Vec<(i32, u128)>,
    /// By [`Seat`]: bytes sent for each unit of weight, and the place in line.
    service: [u128; 2],
    place: [Option<Place>; 2],
    owed_at: Option<u64>,
    /// When its ceiling lets it back into line.
    alarm: Option<u64>,
}

/// A VIF stands in two lines.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seat {
    /// Its own, for its flows.
    Flows,
    /// Its parent's.
    Child,
}

impl<T> Default for Node<T> {
    fn default() -> Self {
        Node {
            parent: None,
            shape: Shape::default(),
            has_viflet: false,
            path: Cell::default(),
            flows: Turns::default(),
            line: BTreeSet::new(),
            owed: BTreeSet::new(),
            clocks: Vec::new(),
            service: [0; 2],
            place: [None; 2],
            owed_at: None,
            alarm: None,
            lent: 0,
            credit: CATCH_UP,
        }
    }
}

pub struct Scheduler<'a, T> {
    stored: &'a [Vif],
    direction: Direction,
    nodes: Vec<Node<T>>,
    alarms: BinaryHeap<Reverse<(u64, VifId)>>,
    /// The VIFs in which flows wait.
    occupied: BTreeSet<VifId>,
    waiting: usize,
    epoch: u64,
    out_of_turn: bool,
    /// The flow at hand has had to wait, so its share is at stake.
    in_turn: bool,
}

impl<'a, T> Scheduler<'a, T> {
    /// A tree with just a root. Every [`VifId`] that it is given must have a row in `stored`.
    pub fn new(stored: &'a [Vif], direction: Direction) -> Self {
        let (nodes, alarms, occupied) = (vec![Node::default()], BinaryHeap::new(), BTreeSet::new());
        Scheduler {
            stored,
            direction,
            nodes,
            alarms,
            occupied,
            waiting: 0,
            epoch: 1,
            out_of_turn: false,
            in_turn: false,
        }
    }

    /// Adds or changes a VIF. Before a row goes to another parent, [`Scheduler::drain`] it.
    pub fn set(&mut self, now: u64, vif: VifId, parent: Option<VifId>, shape: Shape) {
        let rows = 1 + vif.max(parent.unwrap_or(vif)).index();
        if self.nodes.len() < rows {
            self.nodes.resize_with(rows, Node::default);
        }
        self.leave_line(vif, Seat::Child);
        let node = &mut self.nodes[vif.index()];
        if (node.parent, node.shape.priority, node.shape.weight) != (parent, shape.priority, shape.weight) {
            node.service[Seat::Child as usize] = 0;
        }
        (node.parent, node.shape, node.alarm) = (parent, shape, None);
        // A queue keeps the rate itself, and must be allowed to fill.
        node.credit = if shape.has_queue() { shape.queue_depth() + SECOND } else { CATCH_UP };
        let rate = shape.rate.saturating_add(if node.has_viflet { shape.rate / 4 } else { 0 });
        self.lane(vif).follow(now, &Shape { rate, ..shape });
        self.epoch += 1;
        self.settle(now, vif);
    }

    /// A viflet's packets are taken from it at the VIF's rate. Flows get their turns at a quarter more, so
    /// that the queue forms in the viflet, where it can be ordered.
    pub fn set_viflet(&mut self, now: u64, vif: VifId, has_viflet: bool) {
        let node = &mut self.nodes[vif.index()];
        if std::mem::replace(&mut node.has_viflet, has_viflet) != has_viflet {
            let (parent, shape) = (node.parent, node.shape);
            self.set(now, vif, parent, shape);
        }
    }

    fn lane(&self, vif: VifId) -> &'a Lane {
        &self.stored[vif.index()].lanes[self.direction]
    }

    /// A VIF, then each of its ancestors.
    pub fn ancestry(&self, vif: VifId) -> impl Iterator<Item = VifId> {
        std::iter::successors(Some(vif), |vif| self.nodes[vif.index()].parent).take(DEEPEST)
    }

    pub fn shape(&self, vif: VifId) -> Option<&Shape> {
        self.nodes.get(vif.index()).map(|node| &node.shape)
    }

    pub fn path(&self, vif: VifId) -> Path {
        let cached = &self.nodes[vif.index()].path;
        if cached.get().0 != self.epoch {
            let through = |path: Path, node: &Node<T>| {
                Path { has_queue: path.has_queue || node.has_viflet, ..path }.through(&node.shape)
            };
            let nodes = self.ancestry(vif).map(|vif| &self.nodes[vif.index()]);
            cached.set((self.epoch, nodes.fold(Path::default(), through)));
        }
        cached.get().1
    }

    /// How many flows wait, in the whole tree.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// The VIF in whose line a seat is.
    fn host_of(&self, vif: VifId, seat: Seat) -> Option<VifId> {
        if seat == Seat::Flows { Some(vif) } else { self.nodes[vif.index()].parent }
    }

    /// Where a seat stands in its host's line, and how far behind the others it may fall.
    /// Priorities count only below a rate: elsewhere they would starve for nothing.
    fn place_of(&self, vif: VifId, seat: Seat, host: VifId) -> (Place, u128) {
        let (node, rate) = (&self.nodes[vif.index()], self.path(host).rate);
        let (priority, weight, name) = match seat {
            Seat::Flows => (0, 1, OWN),
            Seat::Child => (rate.map_or(0, |_| node.shape.priority), node.shape.weight.max(1), vif),
        };
        let slack = rate.map_or(UNLIMITED_CATCH_UP, |rate| bytes_in(CATCH_UP, rate).max(4 * PACKET));
        let slack = u128::from(slack) * u128::from(unit(weight));
        let service = node.service[seat as usize].max(self.clock(host, priority).saturating_sub(slack));
        ((Reverse(priority), service, name), slack)
    }

    fn clock(&self, host: VifId, priority: i32) -> u128 {
        self.nodes[host.index()].clocks.iter().find(|clock| clock.0 == priority).map_or(0, |clock| clock.1)
    }

    fn leave_line(&mut self, vif: VifId, seat: Seat) {
        let Some(host) = self.host_of(vif, seat) else { return };
        if let Some(place) = self.nodes[vif.index()].place[seat as usize].take() {
            self.nodes[host.index()].line.remove(&place);
        }
        if let Some(time) = self.nodes[vif.index()].owed_at.take_if(|_| seat == Seat::Child) {
            self.nodes[host.index()].owed.remove(&(time, vif));
        }
    }

    fn join_line(&mut self, vif: VifId, seat: Seat) {
        let Some(host) = self.host_of(vif, seat) else { return };
        let (place, _) = self.place_of(vif, seat, host);
        self.nodes[vif.index()].place[seat as usize] = Some(place);
        self.nodes[host.index()].line.insert(place);
        if seat == Seat::Child && self.nodes[vif.index()].shape.min != 0 {
            let time = self.lane(vif).floor.paid_at();
            self.nodes[vif.index()].owed_at = Some(time);
            self.nodes[host.index()].owed.insert((time, vif));
        }
    }

    /// Puts a VIF and its ancestors in line, or to sleep, as they now deserve.
    fn settle(&mut self, now: u64, mut vif: VifId) {
        self.leave_line(vif, Seat::Flows);
        if !self.nodes[vif.index()].flows.is_empty() {
            self.join_line(vif, Seat::Flows);
        }
        for _ in 0..DEEPEST {
            self.leave_line(vif, Seat::Child);
            let paid_at = self.lane(vif).ceiling.paid_at();
            let node = &mut self.nodes[vif.index()];
            let parent = node.parent;
            if !node.line.is_empty() && node.shape.block == Block::NONE {
                if paid_at <= now {
                    self.join_line(vif, Seat::Child);
                } else if node.alarm.is_none() {
                    node.alarm = Some(paid_at);
                    self.alarms.push(Reverse((paid_at, vif)));
                }
            }
            let Some(parent) = parent else { break };
            vif = parent;
        }
    }

    /// Has a flow wait for its turn. One that is not `busy` had nothing to send until now.
    pub fn enqueue(&mut self, now: u64, vif: VifId, flow: T, busy: bool) {
        let flows = &mut self.nodes[vif.index()].flows;
        let first = flows.is_empty();
        if busy {
            flows.again((flow, now))
        } else {
            flows.wake((flow, now))
        }
        self.waiting += 1;
        if first {
            self.occupied.insert(vif);
            self.settle(now, vif);
        }
    }

    /// Takes every waiting flow out.
    pub fn drain(&mut self, now: u64) -> Vec<T> {
        let mut all = Vec::new();
        for vif in std::mem::take(&mut self.occupied) {
            all.extend(std::iter::from_fn(|| self.nodes[vif.index()].flows.take()).map(|(flow, _)| flow));
            self.settle(now, vif);
        }
        self.waiting = 0;
        all
    }

    fn turn_in(&self, vif: VifId) -> u64 {
        self.path(vif).rate.map_or(u64::MAX, |rate| bytes_in(TURN, rate).max(PACKET))
    }

    fn root_is_ready(&self, now: u64) -> bool {
        let root = &self.nodes[0];
        !root.line.is_empty() && root.shape.block == Block::NONE && self.lane(VifId::ROOT).ceiling.paid_at() <= now
    }

    /// When [`Scheduler::next`] may have a flow.
    pub fn due(&self, now: u64) -> Option<u64> {
        if self.root_is_ready(now) { Some(now) } else { self.alarms.peek().map(|alarm| alarm.0.0) }
    }

    /// The flow whose turn it is, with about how many IP bytes it may send.
    pub fn next(&mut self, now: u64) -> Option<(T, u64)> {
        while let Some(&Reverse((time, vif))) = self.alarms.peek().filter(|alarm| alarm.0.0 <= now) {
            self.alarms.pop();
            if self.nodes[vif.index()].alarm.take_if(|alarm| *alarm == time).is_some() {
                self.settle(now, vif);
            }
        }
        if !self.root_is_ready(now) {
            return None;
        }
        let mut vif = VifId::ROOT;
        for _ in 0..DEEPEST {
            let node = &mut self.nodes[vif.index()];
            node.lent = 0;
            let short = node.owed.first().filter(|(time, _)| *time <= now).map(|(_, child)| *child);
            match short.unwrap_or(node.line.first()?.2) {
                OWN => break,
                child => vif = child,
            }
        }
        let (flow, since) = self.nodes[vif.index()].flows.take()?;
        self.waiting -= 1;
        (self.in_turn, self.out_of_turn) = (true, false);
        if self.nodes[vif.index()].flows.is_empty() {
            self.occupied.remove(&vif);
            self.settle(now, vif);
        }
        for vif in self.ancestry(vif).filter(|vif| !self.nodes[vif.index()].shape.has_queue()) {
            self.lane(vif).note_wait(now, now.saturating_sub(since));
        }
        Some((flow, self.turn_in(vif)))
    }

    /// The IP bytes that a flow which has just woken may send without waiting.
    ///
    /// Where nobody waits, that is a turn. Otherwise it is one packet, on credit, if the flow
    /// would be next anyway: so a sparse flow does not wait for the end of a bulk one's turn.
    pub fn admit(&mut self, now: u64, vif: VifId) -> Option<u64> {
        (self.in_turn, self.out_of_turn) = (false, false);
        let path = self.path(vif);
        if path.is_free() || path.block != Block::NONE {
            return path.is_free().then_some(u64::MAX);
        }
        if self.waiting == 0
            && self
                .ancestry(vif)
                .all(|vif| self.nodes[vif.index()].lent == 0 && self.lane(vif).ceiling.paid_at() <= now)
        {
            return Some(self.turn_in(vif));
        }
        let (mut seated, mut seat, mut contended) = (vif, Seat::Flows, false);
        for _ in 0..DEEPEST {
            let Some(host) = self.host_of(seated, seat).filter(|&host| self.path(host).rate.is_some()) else { break };
            let (node, debt) = (&self.nodes[host.index()], self.lane(host).ceiling.paid_at().saturating_sub(now));
            if debt == 0 && node.line.is_empty() {
                self.nodes[host.index()].lent = 0;
            } else {
                let short = seat == Seat::Child
                    && self.nodes[seated.index()].shape.min != 0
                    && self.lane(seated).floor.paid_at() <= now;
                let first = short || node.line.first().is_none_or(|head| self.place_of(seated, seat, host).0 <= *head);
                if !first || node.lent >= PACKET || debt > 2 * TURN.max(time_of(PACKET, node.shape.rate)) {
                    return None;
                }
                contended = true;
            }
            (seated, seat) = (host, Seat::Child);
        }
        self.out_of_turn = contended;
        Some(if contended { PACKET } else { self.turn_in(vif) })
    }

    /// Learns what passed, which may exceed what was allowed by one datagram.
    pub fn charge(&mut self, now: u64, vif: VifId, load: Load) {
        let (shared, limited) = (self.waiting > 0 || self.in_turn || self.out_of_turn, self.path(vif).rate.is_some());
        if shared {
            self.serve(now, vif, Seat::Flows, load.bytes);
        }
        let mut at = vif;
        for _ in 0..DEEPEST {
            let lane = self.lane(at);
            add(&lane.counters.bytes, load.bytes);
            add(&lane.counters.packets, load.packets);
            if limited {
                lane.ceiling.charge(now, load.bytes, self.nodes[at.index()].credit);
            }
            if shared {
                self.nodes[at.index()].lent += if self.out_of_turn { load.bytes } else { 0 };
                self.serve(now, at, Seat::Child, load.bytes);
            }
            let Some(parent) = self.nodes[at.index()].parent else { break };
            at = parent;
        }
        if self.waiting > 0 {
            self.settle(now, vif);
        }
    }

    fn serve(&mut self, now: u64, vif: VifId, seat: Seat, bytes: u64) {
        let Some(host) = self.host_of(vif, seat) else { return };
        let ((Reverse(priority), before, _), slack) = self.place_of(vif, seat, host);
        let (shape, floor) = (&self.nodes[vif.index()].shape, &self.lane(vif).floor);
        let weight = if seat == Seat::Child { shape.weight.max(1) } else { 1 };
        let mut after = before + u128::from(bytes) * u128::from(unit(weight));
        if seat == Seat::Child && shape.min != 0 && floor.paid_at() <= now {
            floor.charge(now, bytes, CATCH_UP);
            // What the minimum gives beyond the fair share is not held against it later.
            after = after.min(before.max(self.clock(host, priority) + slack));
        } else {
            let clocks = &mut self.nodes[host.index()].clocks;
            match clocks.iter_mut().find(|clock| clock.0 == priority) {
                Some(clock) => clock.1 = clock.1.max(before),
                None => clocks.push((priority, before)),
            }
        }
        self.nodes[vif.index()].service[seat as usize] = after;
    }

    /// Has a VIF's own rate pay for bytes that have passed ahead of it.
    pub fn owe(&mut self, now: u64, vif: VifId, bytes: u64) {
        if bytes != 0 {
            self.lane(vif).ceiling.charge(now, bytes, 0);
            self.settle(now, vif);
        }
    }

    /// For bytes that have been charged, and that passed no viflet: they do not get its quarter more. Returns the VIFs that have one.
    pub fn charge_past_viflets(&mut self, now: u64, vif: VifId, bytes: u64) -> Vec<VifId> {
        let passed: Vec<_> = self.ancestry(vif).filter(|vif| self.nodes[vif.index()].has_viflet).collect();
        passed.iter().for_each(|&vif| self.lane(vif).ceiling.charge(now, bytes / 4, self.nodes[vif.index()].credit));
        self.settle(now, vif);
        passed
    }

    pub fn count_drops(&self, vif: VifId, packets: u64) {
        self.ancestry(vif).for_each(|vif| add(&self.lane(vif).counters.drops, packets));
    }
}

/// What a byte adds to the service of a child.
fn unit(weight: u32) -> u32 {
    UNIT / weight
}
