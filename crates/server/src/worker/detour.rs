//! TCP segments that the filters take aside while a VIF needs packets.
//!
//! The two kernels still end the connection. We only stand between them, as a link would.

use super::Worker;
use super::diversions::Route;
use super::gates::{Gate, Leg};
use super::parcels::Cargo;
use super::watch::Tag;
use crate::state::{Cause, GuestId, Handle, Layer};
use netweir_flow::Endpoint;
use netweir_sys::datagram::{Envelope, Outbox};
use netweir_tree::{Direction, Framing};
use netweir_wire::detour::Tap;
use netweir_wire::{Device, Frame, OFFLOAD_HEADER, PASSED_ADDRESS, Segment, cut};

pub fn device_of(exit: Handle) -> Device {
    if matches!(exit, Handle::RelayTap | Handle::GuestTap) { Device::Link } else { Device::Loopback }
}

impl Worker {
    /// Handles one batch, and returns its size.
    pub(super) fn read_tap(&mut self, guest: GuestId, tap: Tap) -> usize {
        let (mut inbox, most) = (std::mem::take(&mut self.inbox), self.batch());
        let socket = self.state.guest(guest).fd(Handle::tap(tap));
        let count = self.meter.within(Layer::Guest, || inbox.receive(socket, most, 0)).unwrap_or(0);
        for bytes in (0..count).map(|index| inbox.data(index)) {
            self.meter.frames(1, bytes.len());
            let Some(frame) = Frame::parse(bytes) else { continue };
            match (tap, Segment::parse(&frame.packet.ip, frame.packet.payload)) {
                (Tap::Loopback, segment) => self.loopback_frame(guest, bytes, &frame, segment),
                (_, Some(segment)) if segment.syn => {
                    let small = cut::with_small_segments(Device::Link, &frame);
                    self.link_segment(guest, tap, small.as_deref().unwrap_or(bytes), &segment)
                }
                (_, Some(segment)) => self.link_segment(guest, tap, bytes, &segment),
                (_, None) => {}
            }
        }
        self.inbox = inbox;
        count
    }

    fn link_segment(&mut self, guest: GuestId, tap: Tap, bytes: &[u8], segment: &Segment) {
        let (from, to) = (segment.source.into(), segment.destination.into());
        let (direction, tag, exit) = match tap {
            Tap::Relay => (Direction::Up, self.tag_of_segment(guest, from, to), Handle::GuestTap),
            _ => (Direction::Down, self.tag_of_segment(guest, to, from), Handle::RelayTap),
        };
        self.carry_segment(Leg { tag, direction, after: None }, exit, bytes);
    }

    /// Whose a connection is, or was.
    pub(super) fn tag_of_segment(&self, guest: GuestId, own: Endpoint, remote: Endpoint) -> Tag {
        let live = self.flows.find(guest, own, remote).map(|id| Tag::of(&self.state.flows[id].berth));
        live.or_else(|| Some(self.lately.get(&(guest, own, remote))?.0)).unwrap_or_else(|| self.tag(guest))
    }

    fn loopback_frame(&mut self, guest: GuestId, bytes: &[u8], frame: &Frame, segment: Option<Segment>) {
        let Some(segment) = segment else { return self.internal_frame(guest, bytes, frame, None) };
        let (from, to): (Endpoint, Endpoint) = (segment.source.into(), segment.destination.into());
        let small = segment.syn.then(|| cut::with_small_segments(Device::Loopback, frame)).flatten();
        let (bytes, opening) = (small.as_deref().unwrap_or(bytes), segment.opens());
        // The guest's SYN must stay unmarked, so that its kernel's refusal comes to us.
        let up = self.flows.find(guest, from, to).filter(|_| !opening).map(|id| (id, Direction::Up));
        let ours = up.or_else(|| self.flows.find(guest, to, from).map(|id| (id, Direction::Down)));
        let ports = &self.guests[guest].settings.loopback;
        match ours.map(|(id, direction)| (&self.state.flows[id], direction)) {
            // The rest of this simultaneous open takes a whole round trip.
            Some((flow, direction)) if opening && !flow.inbound.get() => {
                self.deliver_segment(Tag::of(&flow.berth), direction, Handle::LoopbackDatagrams, bytes)
            }
            Some((flow, direction)) => self.carry_segment(
                Leg { tag: Tag::of(&flow.berth), direction, after: None },
                Handle::LoopbackDatagrams,
                bytes,
            ),
            None if ports.contains(from.port()) || ports.contains(to.port()) => {
                self.internal_frame(guest, bytes, frame, Some(segment));
            }
            None => self.pass_on(guest, Handle::LoopbackTap, bytes),
        }
    }

    /// Its payload has had its turn as part of a stream, so only the gates and the stages are left.
    pub(super) fn carry_segment(&mut self, leg: Leg, exit: Handle, bytes: &[u8]) {
        let Some(chain) = self.packet_chain(leg.tag.vif) else { return self.impair_segment(leg, exit, bytes) };
        let frame = Frame::parse(bytes);
        let pieces =
            frame.filter(|_| !chain.gates.is_empty()).and_then(|frame| cut::into_packets(device_of(exit), &frame));
        let pieces = pieces.as_ref().map_or(vec![bytes], |pieces| pieces.iter().map(Vec::as_slice).collect());
        let mut pass = |piece: &&[u8]| {
            let gate = self.pass_gates(&chain, leg, Route::Segment(exit), &piece[OFFLOAD_HEADER..]);
            if let Gate::Plugin(key) = gate {
                self.hand_frame_over(key, leg, Route::Segment(exit), piece);
            }
            gate
        };
        let gates: Vec<_> = pieces.iter().map(&mut pass).collect();
        if gates.iter().all(|&gate| gate == Gate::Open) {
            return self.impair_segment(leg, exit, bytes);
        }
        for (piece, _) in pieces.iter().zip(&gates).filter(|(_, gate)| **gate == Gate::Open) {
            self.impair_segment(leg, exit, piece);
        }
        // A client from outside would otherwise wait for a guest that never hears of it.
        let opening =
            frame.and_then(|frame| Segment::parse(&frame.packet.ip, frame.packet.payload)).filter(|syn| syn.opens());
        if let (Some(syn), [Gate::Filtered(_)], Direction::Down) = (opening, &gates[..], leg.direction)
            && let Some(id) = self.flows.find(leg.tag.guest, syn.destination.into(), syn.source.into())
        {
            self.kill_stream(id);
        }
    }

    fn impair_segment(&mut self, Leg { tag, direction, .. }: Leg, exit: Handle, bytes: &[u8]) {
        let path = self.path(tag.vif, direction);
        if !path.needs_packets {
            return self.deliver_segment(tag, direction, exit, bytes);
        }
        let pieces =
            Frame::parse(bytes).filter(|_| path.fine).and_then(|frame| cut::into_packets(device_of(exit), &frame));
        for piece in pieces.unwrap_or_else(|| vec![bytes.to_vec()]) {
            let Some(frame) = Frame::parse(&piece) else { continue };
            let load = Framing::new(frame.packet.ip.source.is_ipv6()).segment(frame.packet.data_size());
            self.post(tag.guest, tag.vif, direction, load, Cargo::Frame(exit, tag.pid, piece));
        }
    }

    pub(super) fn deliver_segment(&mut self, tag: Tag, direction: Direction, exit: Handle, bytes: &[u8]) {
        if direction == Direction::Down
            && let Some(chain) = self.packet_chain(tag.vif)
        {
            let reset = Frame::parse(bytes)
                .and_then(|frame| Segment::parse(&frame.packet.ip, frame.packet.payload))
                .filter(|segment| segment.reset);
            let ended =
                reset.and_then(|reset| self.lately.get(&(tag.guest, reset.destination.into(), reset.source.into())));
            let reason = ended.and_then(|(_, cause)| cause).map_or("", Cause::word);
            self.capture(&chain, tag, direction, reason, &bytes[OFFLOAD_HEADER..]);
        }
        self.pass_on(tag.guest, exit, bytes);
    }

    /// Sends a frame that was taken aside, so that the filters let it through.
    pub(super) fn pass_on(&mut self, guest: GuestId, exit: Handle, frame: &[u8]) {
        let Some((offload, [a, b, c, d, e, f, _, _, _, _, _, _, rest @ ..])) = frame.split_at_checked(OFFLOAD_HEADER)
        else {
            return;
        };
        let to = self.mac(guest, device_of(exit)).unwrap_or([*a, *b, *c, *d, *e, *f]);
        let (mut outbox, socket) = (Outbox::default(), self.state.guest(guest).fd(exit));
        outbox.push(&Envelope::default(), [offload, &to, &PASSED_ADDRESS, rest]);
        self.meter.frames(1, frame.len());
        self.meter.within(Layer::Guest, || outbox.send(socket, |_, _| {}));
    }
}
