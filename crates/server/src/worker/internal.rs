//! Flows between two of a guest's own sockets, under `--loopback`.
//!
//! We do not end them. Each is a conversation whose datagrams are whole frames, so the tree
//! slows it by queueing and dropping, as a router would. Up is from the client to the server.

use super::Worker;
use super::gates::Leg;
use super::timers::Timer;
use super::watch::Tag;
use crate::state::{GuestId, Handle, Protocol};
use netweir_flow::Endpoint;
use netweir_flow::runs::Datagram;
use netweir_tree::{Direction, SECOND};
use netweir_wire::{DEFAULT_TTL, Device, Ends, Frame, Ip, Packet, Segment, TCP, UDP, build, cut};

/// How long a silent flow is remembered: a closed connection, and datagrams.
const LINGER: u64 = 2 * SECOND;
const IDLE: u64 = 30 * SECOND;

/// A packet's protocol, source and destination.
pub fn ends(packet: &Packet) -> Option<(Protocol, Endpoint, Endpoint)> {
    let ends = Ends::of(packet)?;
    let protocol = match ends.protocol {
        TCP => Protocol::TCP,
        UDP => Protocol::UDP,
        _ => Protocol::PING,
    };
    Some((protocol, ends.source.into(), ends.destination.into()))
}

impl Worker {
    pub(super) fn internal_frame(&mut self, guest: GuestId, bytes: &[u8], frame: &Frame, segment: Option<Segment>) {
        let Some((protocol, from, to)) = ends(&frame.packet) else {
            return self.pass_on(guest, Handle::LoopbackTap, bytes);
        };
        let opening = segment.is_none_or(|segment| segment.opens());
        let find = |client, server| self.conversations.find_internal((guest, protocol, client, server));
        let known = find(from, to).map(|id| (id, Direction::Up)).or(find(to, from).map(|id| (id, Direction::Down)));
        let (id, direction) = match known {
            Some((id, direction)) if !(opening && self.state.conversations[id].is_closed() && !self.is_waiting(id)) => {
                (self.touch(id), direction)
            }
            _ if opening => {
                known.into_iter().for_each(|(id, _)| self.end_conversation(id));
                let Ok(id) = self.add_internal((guest, protocol, from, to), true, false) else { return };
                self.sweep_internal_soon();
                (id, Direction::Up)
            }
            // The tail of a connection that we have forgotten.
            _ => {
                let direction = if to.port() < from.port() { Direction::Up } else { Direction::Down };
                return self.carry_segment(
                    Leg { tag: self.tag(guest), direction, after: None },
                    Handle::LoopbackTap,
                    bytes,
                );
            }
        };
        self.carry_whole(id, direction, bytes, frame, segment);
    }

    /// Sends a frame through the tree as one of a conversation's datagrams.
    pub(super) fn carry_whole(
        &mut self,
        id: u32,
        direction: Direction,
        bytes: &[u8],
        frame: &Frame,
        segment: Option<Segment>,
    ) {
        let talk = &self.state.conversations[id];
        if let Some(segment) = segment {
            if talk.killed.get() {
                return self.reject(Tag::of(&talk.berth), &segment);
            }
            self.follow_segment(id, direction, &segment);
        }
        let path = self.path(talk.vif(), direction);
        let finely = path.fine
            || path.rate.is_some()
            || talk.berth.unsorted.get()
            || self.packet_chain(talk.vif()).is_some_and(|chain| !chain.gates.is_empty());
        let pieces = finely.then(|| cut::into_packets(talk.device(), frame)).flatten();
        let frames = pieces.as_ref().map_or(vec![bytes], |pieces| pieces.iter().map(Vec::as_slice).collect());
        let datagram = |data| Datagram { conversation: id, ttl: DEFAULT_TTL, tos: 0, data };
        self.forward(direction, &frames.into_iter().map(datagram).collect::<Vec<_>>());
    }

    /// A connection counts as closed until it is answered, so that one that never is goes too.
    fn follow_segment(&mut self, id: u32, direction: Direction, segment: &Segment) {
        let talk = &self.state.conversations[id];
        if segment.ack {
            talk.acknowledged[direction].set(segment.acknowledgement);
        }
        if segment.syn || segment.reset {
            talk.closed.iter().for_each(|closed| closed.set(segment.reset || !segment.ack));
        } else if segment.fin {
            talk.closed[direction].set(true);
        }
        if talk.is_closed() {
            self.sweep_internal_soon();
        }
    }

    /// Answers as a host would that knows of no such connection.
    pub(super) fn reject(&mut self, tag: Tag, segment: &Segment) {
        let (from, to) = (segment.source.into(), segment.destination.into());
        match (segment.reset, segment.ack) {
            (true, _) => {}
            (_, true) => self.send_reset(tag, to, from, segment.acknowledgement),
            (_, false) => self.send_refusal(tag, Device::Loopback, from, to, segment.sequence),
        }
    }

    fn send_reset(&mut self, tag: Tag, from: Endpoint, to: Endpoint, sequence: u32) {
        let ip = Ip::new(from.ip(), to.ip(), TCP);
        self.send_to_guest(tag, Device::Loopback, &ip, build::reset(from.port(), to.port(), sequence));
    }

    /// Resets both ends. One that has more on its way is reset again when it speaks.
    pub(super) fn kill_internal(&mut self, id: u32) {
        let talk = &self.state.conversations[id];
        if !talk.is_closed() {
            let (client, server) = (talk.guest.get(), talk.remote.get());
            talk.killed.set(true);
            talk.closed.iter().for_each(|closed| closed.set(true));
            self.send_reset(Tag::of(&talk.berth), server, client, talk.acknowledged[Direction::Up].get());
            self.send_reset(Tag::of(&talk.berth), client, server, talk.acknowledged[Direction::Down].get());
            self.sweep_internal_soon();
        }
    }

    pub(super) fn sweep_internal_soon(&mut self) {
        self.timers.set(self.now + LINGER, Timer::SweepInternal);
    }

    pub(super) fn sweep_internal(&mut self) {
        for (id, talk) in self.state.conversations.rows().filter(|(_, talk)| talk.is_live() && talk.internal.get()) {
            let lifetime = match talk.protocol.get() {
                Protocol::TCP if !talk.is_closed() => continue,
                Protocol::TCP => LINGER,
                _ => IDLE,
            };
            if self.now < talk.last_used.get() + lifetime || self.is_waiting(id) {
                self.sweep_internal_soon();
            } else {
                self.end_conversation(id);
            }
        }
    }
}
