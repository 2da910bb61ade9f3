//! TCP segments that the filters take aside while a VIF needs packets.
//!
//! The two kernels still end the connection. We only stand between them, as a link would.

use super::Worker;
use super::parcels::Cargo;
use crate::state::{GuestId, Handle, Layer};
use netweir_flow::Endpoint;
use netweir_sys::datagram::{Envelope, Outbox};
use netweir_tree::{Direction, Framing, VifId};
use netweir_wire::detour::Tap;
use netweir_wire::{Device, Frame, OFFLOAD_HEADER, PASSED_ADDRESS, Segment, cut};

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
                (_, Some(segment)) => self.link_segment(guest, tap, bytes, &segment),
                (_, None) => {}
            }
        }
        self.inbox = inbox;
        count
    }

    fn link_segment(&mut self, guest: GuestId, tap: Tap, bytes: &[u8], segment: &Segment) {
        let (from, to) = (segment.source.into(), segment.destination.into());
        let (direction, flow, exit) = match tap {
            Tap::Relay => (Direction::Up, self.flows.find(guest, from, to), Handle::GuestTap),
            _ => (Direction::Down, self.flows.find(guest, to, from), Handle::RelayTap),
        };
        let vif = flow.map_or(self.guests[guest].terms.vif, |id| self.state.flows[id].vif());
        self.impair_segment(guest, vif, direction, exit, bytes);
    }

    fn loopback_frame(&mut self, guest: GuestId, bytes: &[u8], frame: &Frame, segment: Option<Segment>) {
        let Some(segment) = segment else { return self.internal_frame(guest, bytes, frame, None) };
        let (from, to): (Endpoint, Endpoint) = (segment.source.into(), segment.destination.into());
        let small = cut::with_small_segments(frame);
        let (bytes, opening) = (small.as_deref().unwrap_or(bytes), segment.syn && !segment.ack);
        // The guest's SYN must stay unmarked, so that its kernel's refusal comes to us.
        let up = self.flows.find(guest, from, to).filter(|_| !opening).map(|id| (id, Direction::Up));
        let ours = up.or_else(|| self.flows.find(guest, to, from).map(|id| (id, Direction::Down)));
        let ports = &self.guests[guest].settings.loopback;
        match ours.map(|(id, direction)| (&self.state.flows[id], direction)) {
            // The rest of this simultaneous open takes a whole round trip.
            Some((flow, _)) if opening && !flow.inbound.get() => self.pass_on(guest, Handle::LoopbackDatagrams, bytes),
            Some((flow, direction)) => {
                self.impair_segment(guest, flow.vif(), direction, Handle::LoopbackDatagrams, bytes)
            }
            None if ports.contains(from.port()) || ports.contains(to.port()) => {
                self.internal_frame(guest, bytes, frame, Some(segment));
            }
            None => self.pass_on(guest, Handle::LoopbackTap, bytes),
        }
    }

    /// Its payload has had its turn as part of a stream, so only the stages are left.
    pub(super) fn impair_segment(
        &mut self,
        guest: GuestId,
        vif: VifId,
        direction: Direction,
        exit: Handle,
        bytes: &[u8],
    ) {
        let path = self.path(vif, direction);
        if !path.needs_packets {
            return self.pass_on(guest, exit, bytes);
        }
        let device = if matches!(exit, Handle::RelayTap | Handle::GuestTap) { Device::Link } else { Device::Loopback };
        let pieces = Frame::parse(bytes).filter(|_| path.fine).and_then(|frame| cut::into_packets(device, &frame));
        for piece in pieces.unwrap_or_else(|| vec![bytes.to_vec()]) {
            let Some(frame) = Frame::parse(&piece) else { continue };
            let load = Framing::new(frame.packet.ip.source.is_ipv6()).segment(frame.packet.data_size());
            self.post(guest, vif, direction, load, Cargo::Frame(exit, piece));
        }
    }

    /// Sends a frame that was taken aside, so that the filters let it through.
    pub(super) fn pass_on(&mut self, guest: GuestId, exit: Handle, frame: &[u8]) {
        const SOURCE: usize = OFFLOAD_HEADER + 6;
        let (Some(before), Some(after)) = (frame.get(..SOURCE), frame.get(SOURCE + 6..)) else { return };
        let (mut outbox, socket) = (Outbox::default(), self.state.guest(guest).fd(exit));
        outbox.push(&Envelope::default(), [before, &PASSED_ADDRESS, after]);
        self.meter.frames(1, frame.len());
        self.meter.within(Layer::Guest, || outbox.send(socket, |_, _| {}));
    }
}
