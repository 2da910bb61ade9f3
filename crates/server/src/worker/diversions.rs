//! Packets that go to a program, and what it gives back.
//!
//! The program is not trusted. A packet from it must have the addresses of one that it was given,
//! though a datagram on its way up may have a new destination, which the lists then judge.

use super::Worker;
use super::detour::device_of;
use super::gates::{Leg, Resume};
use super::internal::ends;
use super::timers::Timer;
use super::watch::{Chain, Tag};
use crate::orders::FlowRef;
use crate::state::{Handle, Phase, Protocol};
use netweir_flow::Endpoint;
use netweir_flow::recent::Recent;
use netweir_flow::runs::Datagram;
use netweir_tree::{Direction, VifId};
use netweir_wire::{Device, Frame, MTU, Packet, Segment, Udp, build};
use zerocopy::IntoBytes;

/// Packets taken back before other work has its turn.
const RETURNS_AT_ONCE: usize = 128;

/// How a packet goes on.
#[derive(Clone, Copy)]
pub enum Route {
    /// It is a held flow's.
    Syn,
    /// By this packet socket.
    Segment(Handle),
    /// With its generation.
    Conversation(u32, u32),
}

/// The frame's first six bytes, whether it opens a connection, its protocol, its source and its destination.
type Key = ([u8; 6], bool, Protocol, Endpoint, Endpoint);
/// What a program has been given.
pub type Diverted = Recent<Key, (Tag, Route)>;

/// A locally administered address that says whose a frame is, and which way it goes.
fn label(guest: u32, direction: Direction) -> [u8; 6] {
    let [a, b, c, d] = guest.to_be_bytes();
    [2, direction as u8, a, b, c, d]
}

/// With the packet's real destination.
fn key_of(label: [u8; 6], packet: &Packet) -> Option<(Key, Endpoint)> {
    let segment = Segment::parse(&packet.ip, packet.payload);
    let (protocol, from, to) = ends(packet)?;
    let free = protocol != Protocol::TCP && label[1] == Direction::Up as u8;
    let opening = segment.is_some_and(|segment| segment.opens());
    Some(((label, opening, protocol, from, if free { Endpoint::default() } else { to }), to))
}

impl Worker {
    pub(super) fn divert(&mut self, vif: VifId, chain: &Chain, leg: Leg, route: Route, frame: &[u8]) {
        let (label, note) =
            (label(self.serial_of(leg.tag.guest), leg.direction), self.note_for(chain, leg.tag, leg.direction, ""));
        let (row, key) = (self.diversion_of(vif), Frame::bare(frame).and_then(|packet| key_of(label, &packet)));
        let open = row.and_then(|row| self.outlets.get_mut(&row));
        if let (Some(open), Some((key, _)), Some(rest)) = (open, key, frame.get(label.len()..)) {
            open.diverted.insert(key, (leg.tag, route));
            if open.outward.push(&[note.as_bytes(), chain.path.as_bytes(), &label, rest]) {
                return self.meter.copied(frame.len());
            }
            open.outward.count_drop();
        }
        self.tree[leg.direction].count_drops(leg.tag.vif, 1);
    }

    /// True if more may be waiting. They then get another turn.
    pub(super) fn take_returns(&mut self, row: u32) -> bool {
        let (outlet, mut frame) = (&self.state.outlets[row], Vec::new());
        for _ in 0..RETURNS_AT_ONCE {
            let Some(ring) = self.outlets.get(&row).and_then(|open| open.inward.as_ref()) else { return false };
            if !ring.pop(&mut frame) {
                let _ = outlet.socket.get().receive(&mut [0; 256], libc::MSG_DONTWAIT);
                if ring.fall_asleep() {
                    return false;
                }
            } else if self.take_back(row, &frame).is_none() {
                let direction = Direction::BOTH[usize::from(frame.get(1) == Some(&1))];
                self.tree[direction].count_drops(outlet.subject.get().vif(), 1);
            }
            netweir_flow::commit(&self.state.journal.flow, 0);
        }
        self.timers.set(self.now + 1, Timer::Returns(row));
        true
    }

    /// `None` if the frame is dropped.
    fn take_back(&mut self, row: u32, frame: &[u8]) -> Option<()> {
        let packet = Frame::bare(frame).filter(|packet| packet.fragment.is_none())?;
        let (key @ (given, _, protocol, from, _), to) = key_of(*frame.first_chunk()?, &packet)?;
        let (tag, route) = self.outlets.get(&row)?.diverted.get(&key)?;
        let direction =
            Direction::BOTH.into_iter().find(|&direction| label(self.serial_of(tag.guest), direction) == given)?;
        let leg = Leg {
            tag,
            direction,
            after: Some(Resume {
                vif: self.state.outlets[row].subject.get().vif(),
                step: Resume::DIVERSION,
                redirected: false,
            }),
        };
        // Its checksums are made anew.
        let rebuilt = |device| build::frames(device, &packet.ip, packet.payload.to_vec(), 0).pop();
        let fits = packet.payload.len() + packet.ip.header_size() <= MTU;
        match route {
            Route::Syn => {
                let id = self.flows.find(tag.guest, from, to)?;
                let flow = self.take_in_hand(id);
                (flow.phase.get() == Phase::HELD && !flow.inbound.get()).then(|| self.proceed_from(id, leg.after))
            }
            Route::Segment(exit) => {
                let (own, remote) = if direction == Direction::Up { (from, to) } else { (to, from) };
                let leg = Leg { tag: self.tag_of_segment(tag.guest, own, remote), ..leg };
                rebuilt(device_of(exit)).filter(|_| fits).map(|frame| self.carry_segment(leg, exit, &frame))
            }
            Route::Conversation(id, generation) => {
                let known = self.berth(FlowRef::Conversation(id, generation)).map(|_| &self.state.conversations[id]);
                let whole = known.filter(|talk| talk.internal.get()).and_then(|_| rebuilt(Device::Loopback));
                let data = match (&whole, protocol) {
                    (Some(frame), _) => frame,
                    (None, Protocol::UDP) => Udp::parse(&packet.ip, packet.payload).filter(Udp::is_whole)?.data,
                    (None, _) => packet.payload,
                };
                let conversation = match known {
                    Some(talk) if direction == Direction::Down || talk.remote.get() == to => id,
                    _ if direction == Direction::Down || protocol == Protocol::TCP || whole.is_some() => return None,
                    _ => self.conversation_towards((tag.guest, protocol, from, to))?,
                };
                let datagram = Datagram { conversation, ttl: packet.ip.ttl, tos: packet.ip.tos, data };
                self.screen(direction, &[datagram], leg.after);
                Some(())
            }
        }
    }
}
