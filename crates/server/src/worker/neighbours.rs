//! Packets between two guests of the shared server. They go from link to link as they are.
//!
//! Each guest has a conversation of whole frames for them, so they pass the sender's VIFs on the
//! way up and the receiver's on the way down, as they would two routers.

use super::Worker;
use super::internal::ends;
use super::watch::Tag;
use crate::state::{Conversation, GuestId, Handle, Protocol};
use netweir_flow::runs::Datagram;
use netweir_tree::{Direction, SECOND};
use netweir_wire::icmp::{self, Unreachable};
use netweir_wire::{Device, Frame, MTU, OFFLOAD_HEADER, Packet, Segment, UDP_HEADER, build, neighbours};
use std::net::{IpAddr, Ipv4Addr};

/// How long a guest that has gone is kept for a connection that is silent: after its FIN, and before.
const LAST_WORDS: [u64; 2] = [SECOND, 60 * SECOND];

impl Worker {
    pub(super) fn guest_at(&self, ip: IpAddr) -> Option<GuestId> {
        let has_it = |&guest: &GuestId| self.guests[guest].settings.address.is_some_and(|own| own == ip);
        neighbours::contains(ip).then(|| self.guests.present().find(has_it)).flatten()
    }

    /// Only one user's guests know of each other.
    fn are_neighbours(&self, one: GuestId, other: GuestId) -> bool {
        self.guests[one].settings.address.is_some() && self.guests[one].terms.user == self.guests[other].terms.user
    }

    /// The newest of that name.
    pub(super) fn address_of(&self, asking: GuestId, name: &str) -> Option<Ipv4Addr> {
        let is_it = |&guest: &GuestId| {
            let running = self.are_neighbours(asking, guest) && !self.state.guest(guest).gone.get();
            running && neighbours::names(&self.guests[guest].settings.name).iter().any(|own| own == name)
        };
        let found = self.guests.present().filter(is_it).max_by_key(|&guest| self.serial_of(guest));
        self.guests[found?].settings.address
    }

    /// For a packet that came in fragments.
    pub(super) fn packet_to_neighbour(&mut self, guest: GuestId, packet: &Packet) {
        let whole = build::whole(&packet.ip, packet.payload.to_vec());
        self.frame_to_neighbour(guest, &[&[0; OFFLOAD_HEADER][..], &whole].concat());
    }

    pub(super) fn frame_to_neighbour(&mut self, guest: GuestId, bytes: &[u8]) {
        let Some(Frame { packet, .. }) = Frame::parse(bytes) else { return };
        let (tag, segment) = (self.tag(guest), Segment::parse(&packet.ip, packet.payload));
        let honest = self.guests[guest].settings.address.is_some_and(|own| own == packet.ip.source);
        let other = self.guest_at(packet.ip.destination).filter(|&other| honest && self.are_neighbours(guest, other));
        match (other, ends(&packet), segment) {
            (Some(_), Some(_), _) => return self.cross(guest, Direction::Up, bytes),
            (Some(other), None, _) if self.is_about_a_datagram(other, &packet) => {
                return self.send_to_guest(self.tag(other), Device::Link, &packet.ip, packet.payload.to_vec());
            }
            // An answer to a forged source would go to the guest that has it.
            _ if !honest && neighbours::contains(packet.ip.source) => {}
            (None, _, Some(segment)) => self.reject(tag, &segment),
            (None, Some((protocol, from, to)), _) => {
                let data =
                    packet.payload.get(if protocol == Protocol::UDP { UDP_HEADER } else { 0 }..).unwrap_or_default();
                let error = icmp::Error::unreachable(
                    if protocol == Protocol::UDP { Unreachable::Port } else { Unreachable::Host },
                    to.ip(),
                );
                self.report_error((tag, Device::Link), error, to.ip(), protocol, (from, to), data);
            }
            _ => {}
        }
        self.tree[Direction::Up].count_drops(tag.vif, 1);
    }

    /// Whether a packet refuses a datagram that this guest has sent to the packet's source.
    fn is_about_a_datagram(&self, guest: GuestId, packet: &Packet) -> bool {
        let quoted = icmp::refused(packet).filter(|quoted| quoted.ip.destination == packet.ip.source);
        let key = quoted.and_then(|quoted| ends(&quoted)).map(|(protocol, from, to)| (guest, protocol, from, to));
        key.and_then(|key| self.conversations.find_internal(key))
            .is_some_and(|id| self.state.conversations[id].bytes()[0] > 0)
    }

    /// Takes a frame into one guest's part of the tree.
    fn cross(&mut self, guest: GuestId, direction: Direction, bytes: &[u8]) {
        let Some(frame) = Frame::parse(bytes) else { return };
        let segment = Segment::parse(&frame.packet.ip, frame.packet.payload);
        let Some((protocol, from, to)) = ends(&frame.packet) else { return };
        let key = if direction == Direction::Up { (guest, protocol, from, to) } else { (guest, protocol, to, from) };
        let opening = segment.is_some_and(|segment| segment.opens());
        let id = match self.conversations.find_internal(key) {
            Some(id) if !(opening && self.state.conversations[id].is_closed() && !self.is_waiting(id)) => {
                self.touch(id)
            }
            spent => {
                spent.into_iter().for_each(|id| self.end_conversation(id));
                let Ok(id) = self.add_internal(key, false, direction == Direction::Down) else { return };
                // The tail of a connection that we have forgotten is forgotten again soon.
                self.state.conversations[id].closed.iter().for_each(|closed| closed.set(segment.is_some()));
                self.sweep_internal_soon();
                id
            }
        };
        self.carry_whole(id, direction, bytes, &frame, segment);
    }

    /// For frames that have passed one guest's part.
    pub(super) fn hand_across(&mut self, talk: &Conversation, direction: Direction, frames: &[Datagram<&[u8]>]) {
        for bytes in frames.iter().map(|frame| frame.data) {
            let too_large = |frame: &Frame| {
                frame.segment.is_none() && frame.packet.payload.len() + frame.packet.ip.header_size() > MTU
            };
            match (direction, Frame::parse(bytes).filter(too_large)) {
                (Direction::Up, _) => self
                    .guest_at(talk.remote.get().ip())
                    .into_iter()
                    .for_each(|other| self.cross(other, Direction::Down, bytes)),
                (_, None) => self.pass_on(talk.guest_id(), Handle::LinkDatagrams, bytes),
                (_, Some(Frame { packet, .. })) => {
                    self.inject(
                        talk.guest_id(),
                        Handle::LinkDatagrams,
                        Device::Link,
                        &packet.ip,
                        packet.payload.to_vec(),
                    );
                }
            }
        }
    }

    /// Whether the kernel of a guest that has gone may still have bytes for another.
    pub(super) fn has_last_words(&self, guest: GuestId) -> bool {
        let speaks = |talk: &Conversation| {
            let patience = LAST_WORDS[usize::from(!talk.closed[Direction::Up].get())];
            talk.is_neighbourly()
                && talk.protocol.get() == Protocol::TCP
                && !talk.is_closed()
                && self.now < talk.last_used.get() + patience
        };
        self.guests[guest].settings.address.is_some()
            && self.conversations.internal_of(guest).any(|id| speaks(&self.state.conversations[id]))
    }

    /// Where a message of our own goes: to the guest that has its address, if that is a neighbour's.
    pub(super) fn addressee(&self, tag: Tag, device: Device, destination: IpAddr) -> (Tag, Device) {
        match self.guest_at(destination) {
            Some(guest) => (if guest == tag.guest { tag } else { self.tag(guest) }, Device::Link),
            None => (tag, device),
        }
    }
}
