//! Taking flows through the tree: who waits, and who goes next.

use super::Worker;
use super::gates::Resume;
use super::parcels::Cargo;
use super::screening::frame_of;
use super::watch::Tag;
use crate::orders::FlowRef;
use crate::state::{Conversation, Handle, Layer, Protocol};
use netweir_flow::backlog::Queued;

use netweir_flow::runs::Datagram;
use netweir_tree::{Block, Direction, Framing, Load, VifId, add};
use netweir_wire::icmp::{self, Unreachable};
use netweir_wire::{Frame, Segment, UDP_HEADER};

/// Turns given between two looks at the sockets.
const TURNS_AT_ONCE: usize = 64;
/// A blocked queue is as deep as one for this rate.
const NO_RATE: u64 = 80_000_000;

/// Each has its row and its generation.
#[derive(Clone, Copy)]
pub enum Waiter {
    Stream(u32, u32),
    Conversation(u32, u32),
    Service(u32, u32),
}

/// What a datagram costs, and its payload.
fn load_of(talk: &Conversation, data: &[u8]) -> (Load, u64) {
    let (framing, protocol) = (Framing::new(talk.remote.get().is_v6()), talk.protocol.get());
    let payload = match protocol {
        _ if talk.internal.get() => Frame::parse(data).map_or(0, |frame| frame.packet.data_size()),
        // An echo comes with its own header.
        Protocol::PING => data.len().saturating_sub(UDP_HEADER) as u64,
        _ => data.len() as u64,
    };
    (if protocol == Protocol::TCP { framing.segment(payload) } else { framing.datagram(payload) }, payload)
}

pub fn by_conversation<'a, 'b>(datagrams: &'a [Datagram<&'b [u8]>]) -> impl Iterator<Item = &'a [Datagram<&'b [u8]>]> {
    datagrams.chunk_by(|one, other| one.conversation == other.conversation)
}

impl Worker {
    /// Gives waiting flows their turns, and returns when the next one is due.
    pub(super) fn serve_turns(&mut self) -> Option<u64> {
        Direction::BOTH.into_iter().for_each(|direction| self.serve_lane(direction));
        self.tree.iter().filter_map(|lane| lane.due(self.now)).min()
    }

    /// `None` if it has ended.
    pub(super) fn vif_of_waiter(&self, waiter: Waiter) -> Option<VifId> {
        let flow = match waiter {
            Waiter::Stream(id, generation) => FlowRef::Stream(id, generation),
            Waiter::Conversation(id, generation) => FlowRef::Conversation(id, generation),
            Waiter::Service(row, serial) => return self.vif_of_service(row, serial),
        };
        self.berth(flow).map(|berth| berth.vif.get())
    }

    fn serve_lane(&mut self, direction: Direction) {
        // With no limit, a turn is long: each flow gets one, and then the sockets have theirs.
        let mut long_turns = self.tree[direction].waiting();
        for _ in 0..TURNS_AT_ONCE {
            let Some((waiter, bytes)) = self.meter.within(Layer::Tree, || self.tree[direction].next(self.now)) else {
                break;
            };
            match waiter {
                Waiter::Stream(flow, generation) => self.stream_turn(flow, generation, direction, bytes),
                Waiter::Conversation(id, _) if self.vif_of_waiter(waiter).is_some() => {
                    self.conversation_turn(id, direction, bytes)
                }
                Waiter::Service(row, _) if self.vif_of_waiter(waiter).is_some() => {
                    self.service_turn(row, direction, bytes)
                }
                Waiter::Conversation(..) | Waiter::Service(..) => {}
            }
            long_turns -= usize::from(bytes >= super::streams::TURN as u64);
            if long_turns == 0 {
                break;
            }
        }
    }

    fn conversation_turn(&mut self, id: u32, direction: Direction, bytes: u64) {
        let talk = &self.state.conversations[id];
        let backlog = &mut self.guests[talk.guest_id()].backlog[direction];
        let (taken, stale) = backlog.take(self.now, id, bytes);
        self.tree[direction].count_drops(talk.vif(), stale);
        if backlog.holds(id) {
            self.tree[direction].enqueue(
                self.now,
                talk.vif(),
                Waiter::Conversation(id, talk.berth.generation.get()),
                true,
            );
        }
        self.transmit(direction, &taken.iter().map(|datagram| datagram.with(&datagram.data[..])).collect::<Vec<_>>());
    }

    /// Sends one guest's datagrams on: past the guards, through the stages, and then in their turn.
    pub(super) fn forward(&mut self, direction: Direction, datagrams: &[Datagram<&[u8]>]) {
        self.sleep.tempo.saw_datagrams(direction, datagrams.len());
        if by_conversation(datagrams).any(|group| self.is_screened(&self.state.conversations[group[0].conversation])) {
            self.screen(direction, datagrams, None);
        } else {
            self.stage(direction, datagrams, None);
        }
    }

    /// `after` is kept for those that must wait to be sorted: see `Leg`.
    pub(super) fn stage(&mut self, direction: Direction, datagrams: &[Datagram<&[u8]>], after: Option<Resume>) {
        let talks = &self.state.conversations;
        let staged = |worker: &Worker, id: u32| {
            talks[id].berth.unsorted.get()
                || worker.path(talks[id].vif(), direction).needs_packets
                || worker.parcels.holds(id)
        };
        let free = |id: u32| {
            self.path(talks[id].vif(), direction).is_free()
                && !self.guests[talks[id].guest_id()].backlog[direction].holds(id)
        };
        if by_conversation(datagrams).map(|group| group[0].conversation).all(|id| free(id) && !staged(self, id)) {
            return self.transmit(direction, datagrams);
        }
        for group in by_conversation(datagrams) {
            if !staged(self, group[0].conversation) {
                self.schedule(direction, group);
                continue;
            }
            let talk = &talks[group[0].conversation];
            if talk.berth.unsorted.get() {
                self.note_opening(&group[0]);
            }
            for datagram in group {
                let (generation, (load, _)) = (talk.berth.generation.get(), load_of(talk, datagram.data));
                let cargo = Cargo::Datagram { generation, after, datagram: datagram.with(datagram.data.to_vec()) };
                self.post(talk.guest_id(), talk.vif(), direction, load, cargo);
            }
        }
    }

    /// Sends one conversation's datagrams at once, or has them wait for their turn.
    pub(super) fn schedule(&mut self, direction: Direction, group: &[Datagram<&[u8]>]) {
        let id = group[0].conversation;
        let talk = &self.state.conversations[id];
        let (vif, path) = (talk.vif(), self.path(talk.vif(), direction));
        if path.block == Block::REFUSE {
            return group.iter().for_each(|datagram| self.turn_away(talk, direction, datagram.data));
        }
        let size: u64 = group.iter().map(|datagram| load_of(talk, datagram.data).0.bytes).sum();
        let (backlog, tree) = (&mut self.guests[talk.guest_id()].backlog[direction], &mut self.tree[direction]);
        if !backlog.holds(id) && tree.admit(self.now, vif).is_some_and(|bytes| size <= bytes) {
            return self.transmit(direction, group);
        }
        self.meter.enter(Layer::Tree);
        for datagram in group {
            match backlog.push(self.now, datagram, path.rate.unwrap_or(NO_RATE)) {
                Queued::First => {
                    tree.enqueue(self.now, vif, Waiter::Conversation(id, talk.berth.generation.get()), false)
                }
                Queued::Behind => {}
                Queued::Dropped => {
                    tree.count_drops(vif, 1);
                    continue;
                }
            }
            self.meter.copied(datagram.data.len());
        }
        self.meter.enter(Layer::Flow);
    }

    pub(super) fn turn_away(&mut self, talk: &Conversation, direction: Direction, data: &[u8]) {
        self.tree[direction].count_drops(talk.vif(), 1);
        self.bounce(talk, direction, data);
    }

    /// The guest learns at once that a datagram went nowhere.
    pub(super) fn bounce(&mut self, talk: &Conversation, direction: Direction, data: &[u8]) {
        let (protocol, ends) = (talk.protocol.get(), (talk.guest.get(), talk.remote.get()));
        let packet = Frame::parse(data).filter(|_| talk.internal.get()).map(|frame| frame.packet);
        if let Some(segment) = packet.and_then(|packet| Segment::parse(&packet.ip, packet.payload)) {
            self.reject(Tag::of(&talk.berth), &segment);
        } else if direction == Direction::Up {
            let why = if protocol == Protocol::UDP { Unreachable::Port } else { Unreachable::Prohibited };
            let header = if protocol == Protocol::UDP { UDP_HEADER } else { 0 };
            let data = packet.and_then(|packet| packet.payload.get(header..)).unwrap_or(data);
            let error = icmp::Error::unreachable(why, ends.1.ip());
            self.report_error((Tag::of(&talk.berth), talk.device()), error, ends.1.ip(), protocol, ends, data);
        }
    }

    pub(super) fn transmit(&mut self, direction: Direction, datagrams: &[Datagram<&[u8]>]) {
        let Some(first) = datagrams.first().map(|first| &self.state.conversations[first.conversation]) else { return };
        for group in by_conversation(datagrams) {
            let talk = &self.state.conversations[group[0].conversation];
            let (mut load, mut payload) = (Load::default(), 0);
            for (one, size) in group.iter().map(|datagram| load_of(talk, datagram.data)) {
                load = Load { bytes: load.bytes + one.bytes, packets: load.packets + one.packets };
                payload += size;
            }
            add(&talk.bytes[direction], payload);
            self.charge(talk.vif(), direction, load, payload);
            if direction == Direction::Down {
                self.see_arrive(talk, group);
            }
        }
        match direction {
            _ if first.is_neighbourly() => self.hand_across(first, direction, datagrams),
            _ if first.internal.get() => {
                datagrams.iter().for_each(|frame| self.pass_on(first.guest_id(), Handle::LoopbackTap, frame.data));
            }
            Direction::Up => self.send_up(datagrams),
            Direction::Down => self.send_down(first.guest_id(), datagrams),
        }
    }

    /// For one conversation's datagrams, as they reach the guest.
    fn see_arrive(&mut self, talk: &Conversation, group: &[Datagram<&[u8]>]) {
        let tag = Tag::of(&talk.berth);
        if self.packet_chain(tag.vif).is_some() {
            group.iter().for_each(|datagram| self.capture_down(tag, || frame_of(talk, Direction::Down, datagram)));
        }
    }

    pub(super) fn charge(&mut self, vif: VifId, direction: Direction, load: Load, payload: u64) {
        self.meter.within(Layer::Tree, || self.tree[direction].charge(self.now, vif, load));
        add(&self.state.counters.bytes, payload);
    }

    pub(super) fn count_drops(&self, conversation: u32, direction: Direction, packets: usize) {
        self.tree[direction].count_drops(self.state.conversations[conversation].vif(), packets as u64);
    }
}
