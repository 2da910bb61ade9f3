//! Guests' packets on their way into a viflet or a packet service, and out again.
//!
//! The plug-in is not trusted. What it has changed or made must have the ends of the packet that it came from, and meets the lists
//! and the filters again. Everything goes on from the next gate, so the stages and the turns are still to come.

use super::{Key, Plugins, Site};
use crate::orders::FlowRef;
use crate::state::{Conversation, GuestId, Handle, Phase, Protocol};
use crate::worker::Worker;
use crate::worker::detour::device_of;
use crate::worker::diversions::Route;
use crate::worker::gates::{Leg, Resume};
use crate::worker::watch::Tag;
use netweir_flow::Endpoint;
use netweir_flow::runs::Datagram;
use netweir_plugin::{Action, Buffer, Bytes, Failure, Packet, Vetted};
use netweir_tree::{Direction, Span, VifId};
use netweir_wire::{Device, ETHERNET_HEADER, Ends, Ip, MTU, OFFLOAD_HEADER, UDP, UDP_HEADER, build, icmp};

/// What a plug-in does not see of a frame.
const LINK_HEADERS: usize = OFFLOAD_HEADER + ETHERNET_HEADER;

#[derive(Clone, Copy, Default)]
pub enum Origin {
    #[default]
    Nowhere,
    /// `serials` are the guest's and the VIF's, and `direction` is the way that `route` leads.
    Guest { tag: Tag, serials: (u32, u64), direction: Direction, route: Route },
    /// A port service's peer. `connection` is a number and a serial number, or zeroes.
    Peer { peer: Endpoint, local: Endpoint, connection: (u32, u32) },
}

impl netweir_plugin::Origin for Origin {
    fn ends(&self) -> Option<Ends> {
        let Origin::Peer { peer, local, connection } = *self else { return None };
        let protocol = if connection.0 == 0 { UDP } else { netweir_wire::TCP };
        Some(Ends { protocol, source: peer.address(), destination: local.address(), opens: false })
    }
}

impl Origin {
    pub fn vif(&self) -> Option<VifId> {
        if let Origin::Guest { tag, .. } = self { Some(tag.vif) } else { None }
    }

    /// With its generation.
    pub fn conversation(&self) -> Option<(u32, u32)> {
        if let Origin::Guest { route: Route::Conversation(id, generation), .. } = *self {
            Some((id, generation))
        } else {
            None
        }
    }
}

impl Key {
    pub fn step(self) -> u32 {
        match self {
            Key::Service(row) => Resume::DIVERSION + 1 + row,
            Key::Viflet(_) => u32::MAX,
        }
    }
}

impl Plugins {
    /// Whether any VIF has a place where packets may stop.
    pub fn has_stops(&self) -> bool {
        self.sites.values().any(|site| site.filter.is_some() || matches!(site.key, Key::Viflet(_)))
    }

    /// A VIF's, in their order, each with the filter that picks its packets.
    pub fn stops(&self, vif: VifId) -> Vec<(Key, Span)> {
        let stop =
            |site: &Site| Some((site.key, site.filter.or(matches!(site.key, Key::Viflet(_)).then(Span::default))?));
        let mut stops: Vec<_> =
            self.sites.values().filter(|site| site.vif == vif).filter_map(|site| stop(site)).collect();
        stops.sort_by_key(|(key, _)| key.step());
        stops
    }

    /// Whether a packet stops there: for a plug-in, to be dropped in place of one, or behind what one has left.
    #[inline]
    pub fn takes(&self, key: Key, direction: Direction, route: Route) -> bool {
        self.sites.get(&key).is_some_and(|site| {
            site.loaded.as_ref().is_some_and(|it| it.sees[direction] && (site.running.is_some() || it.blocks))
                || (matches!(route, Route::Conversation(..)) && site.outflow.has_leftover(direction))
        })
    }

    /// Whether datagrams of a conversation are still here.
    pub fn holds(&self, id: u32, generation: u32) -> bool {
        !self.sites.is_empty() && self.holders().contains(&(id, generation))
    }

    fn holders(&self) -> &rustc_hash::FxHashSet<(u32, u32)> {
        self.holders.get_or_init(|| {
            let running = || self.sites.values().filter_map(|site| site.running.as_ref());
            let held = running()
                .flat_map(|it| it.machine.packets())
                .chain(self.sites.values().flat_map(|it| it.outflow.leftover()));
            let deferred = running().filter_map(|it| it.thread.as_ref()).flat_map(|thread| thread.origins());
            held.filter(|packet| !packet.made)
                .map(|packet| &packet.origin)
                .chain(deferred)
                .filter_map(Origin::conversation)
                .collect()
        })
    }
}

/// A datagram as an IP packet. Its checksum is left out.
pub(in crate::worker) fn buffer_of(talk: &Conversation, direction: Direction, datagram: &Datagram<&[u8]>) -> Buffer {
    if talk.internal.get() {
        return Buffer::copy_of(datagram.data, LINK_HEADERS);
    }
    let (guest, remote, size) = (talk.guest.get(), talk.remote.get(), datagram.data.len());
    let (from, to) = if direction == Direction::Up { (guest, remote) } else { (remote, guest) };
    let ip = Ip { source: from.ip(), destination: to.ip(), protocol: UDP, ttl: datagram.ttl, tos: datagram.tos };
    let mut buffer = Buffer::with_room(size + 48, 0);
    if talk.protocol.get() == Protocol::UDP {
        build::push_ip_header(&mut buffer.all, &ip, UDP_HEADER + size, None);
        let header = [from.port().to_be_bytes(), to.port().to_be_bytes(), build::length(UDP_HEADER + size), [0; 2]];
        buffer.all.extend_from_slice(header.as_flattened());
        buffer.all.extend_from_slice(datagram.data);
    } else {
        build::push_ip_header(&mut buffer.all, &Ip { protocol: icmp::protocol_for(guest.ip()), ..ip }, size, None);
        buffer.all.extend(icmp::with_id(datagram.data, guest.port()));
    }
    buffer
}

fn frame_in(packet: &Packet<Origin>) -> &[u8] {
    if let Bytes::Own(buffer) = &packet.bytes { &buffer.all } else { &[] }
}

impl Worker {
    /// For a frame with its offload header.
    pub(in crate::worker) fn hand_frame_over(&mut self, key: Key, leg: Leg, route: Route, frame: &[u8]) {
        self.hand_over(key, leg, route, Buffer::copy_of(frame, LINK_HEADERS));
    }

    pub(in crate::worker) fn hand_datagram_over(
        &mut self,
        key: Key,
        leg: Leg,
        route: Route,
        datagram: &Datagram<&[u8]>,
    ) {
        self.hand_over(
            key,
            leg,
            route,
            buffer_of(&self.state.conversations[datagram.conversation], leg.direction, datagram),
        );
    }

    #[inline]
    fn hand_over(&mut self, key: Key, Leg { tag, direction, .. }: Leg, route: Route, buffer: Buffer) {
        self.meter.copied(buffer.all.len());
        let origin = Origin::Guest { tag, serials: self.serials_of(tag), direction, route };
        let packet = Packet::new(Bytes::Own(buffer), origin, direction, self.now);
        let Some(site) = self.plugins.sites.get_mut(&key) else { return };
        let taken = match (site.loaded.as_ref().filter(|loaded| loaded.sees[direction]), &mut site.running) {
            (Some(loaded), Some(running)) => {
                loaded.record.tally(|totals| totals.received += 1);
                running.machine.offer(packet, 0);
                true
            }
            (Some(loaded), None) if loaded.blocks => false,
            _ => site.outflow.join(packet),
        };
        if !taken {
            self.tree[direction].count_drops(tag.vif, 1);
        }
        self.plugins.holders.take();
        self.plugins.wake(key);
    }

    #[inline]
    fn serials_of(&self, tag: Tag) -> (u32, u64) {
        (self.serial_of(tag.guest), self.state.vifs[tag.vif.index()].serial.get())
    }

    pub(in crate::worker) fn plugins_hold(&self, id: u32) -> bool {
        self.plugins.holds(id, self.state.conversations[id].berth.generation.get())
    }

    pub(in crate::worker) fn plugins_hold_any_of(&self, guest: GuestId) -> bool {
        let is_its = |&(id, generation)| {
            self.berth(FlowRef::Conversation(id, generation)).is_some_and(|it| it.guest.get() == guest)
        };
        !self.plugins.sites.is_empty() && self.plugins.holders().iter().any(is_its)
    }

    /// A packet service's turn.
    pub(super) fn serve_packets(&mut self, site: &mut Site, leaving: &mut Vec<Packet<Origin>>) -> Result<(), Failure> {
        let mut actions = Vec::new();
        let outcome = self
            .run(site, |site, now| site.machine().map_or(Ok(()), |it| it.serve(now, &mut Vec::new(), &mut actions)));
        for action in actions {
            match action {
                Action::Send(packet, _) => leaving.push(packet),
                Action::Defer(packet) => self.defer(site, packet),
                _ => {}
            }
        }
        outcome
    }

    /// Sends packets on from a site, and empties the list. They are `counted` if they are of its present plug-in.
    pub(super) fn let_go(&mut self, key: Key, vif: VifId, counted: bool, packets: &mut Vec<Packet<Origin>>) {
        if packets.is_empty() {
            return;
        }
        let (resume, mut refused) = (Resume { vif, step: key.step(), redirected: false }, 0);
        let ways: Vec<_> = packets.iter_mut().map(|packet| self.way_of(packet, resume, &mut refused)).collect();
        let sent = packets.iter().zip(&ways).filter(|(packet, way)| !packet.left_over && way.is_some()).count();
        if let Some(site) = self.plugins.sites.get(&key).filter(|_| counted) {
            site.record().inspect(|record| record.tally(|totals| totals.sent += sent as u64));
            self.count_refused(site, refused, || {
                "a packet with another's addresses, or that the filters or its link do not take".into()
            });
        }
        let (mut batch, mut batch_leg): (Vec<Datagram<&[u8]>>, Option<Leg>) = (Vec::new(), None);
        for (packet, (leg, route)) in packets.iter().zip(ways).filter_map(|(packet, way)| Some((packet, way?))) {
            let alike = |other: &Leg| {
                (other.tag.guest, other.direction, other.after) == (leg.tag.guest, leg.direction, leg.after)
            };
            if let Some(last) = batch_leg.take_if(|last| !alike(last)) {
                self.screen(last.direction, &std::mem::take(&mut batch), last.after);
            }
            match route {
                Route::Segment(exit) => self.carry_segment(leg, exit, frame_in(packet)),
                Route::Syn => self.resume_syn(leg, packet),
                Route::Conversation(id, generation) => {
                    batch.extend(
                        self.berth(FlowRef::Conversation(id, generation)).and_then(|_| self.datagram_in(id, packet)),
                    );
                    batch_leg = Some(leg);
                }
            }
        }
        if let Some(last) = batch_leg {
            self.screen(last.direction, &batch, last.after);
        }
        packets.clear();
    }

    fn resume_syn(&mut self, leg: Leg, packet: &Packet<Origin>) {
        let ends = netweir_wire::Packet::parse(packet.bytes.view(&[])).and_then(|packet| Ends::of(&packet));
        let Some(id) = ends.and_then(|it| self.flows.find(leg.tag.guest, it.source.into(), it.destination.into()))
        else {
            return;
        };
        let flow = self.take_in_hand(id);
        if flow.phase.get() == Phase::HELD && !flow.inbound.get() {
            self.proceed_from(id, leg.after);
        }
    }

    #[inline]
    fn datagram_in<'a>(&self, conversation: u32, packet: &'a Packet<Origin>) -> Option<Datagram<&'a [u8]>> {
        let (talk, inner) =
            (&self.state.conversations[conversation], netweir_wire::Packet::parse(packet.bytes.view(&[]))?);
        let data = match talk.protocol.get() {
            _ if talk.internal.get() => frame_in(packet),
            Protocol::UDP => inner.payload.get(UDP_HEADER..)?,
            _ => inner.payload,
        };
        Some(Datagram { conversation, ttl: inner.ip.ttl, tos: inner.ip.tos, data })
    }

    /// How a packet goes on, if it does.
    #[inline]
    fn way_of(&mut self, packet: &mut Packet<Origin>, resume: Resume, refused: &mut u64) -> Option<(Leg, Route)> {
        let Origin::Guest { tag, serials, direction, route } = packet.origin else { return None };
        // Either row may have gone to another. Only a segment goes by its tag; the others' flows know where they are.
        let now = self.serials_of(tag);
        if now.0 != serials.0 || (now.1 != serials.1 && matches!(route, Route::Segment(_))) {
            return None;
        }
        let leg = Leg { tag, direction: packet.direction, after: Some(resume) };
        if let Route::Conversation(id, generation) = route {
            self.berth(FlowRef::Conversation(id, generation)).map(|_| self.touch(id))?;
        }
        let way = match packet.vet() {
            Vetted::Untouched => return Some((leg, route)),
            Vetted::Forged => None,
            vetted => self.way_of_changed(packet, leg, (route, direction), vetted == Vetted::Redirected),
        };
        if way.is_none() {
            self.tree[leg.direction].count_drops(tag.vif, 1);
            *refused += 1;
        }
        way
    }

    /// `came` is the route of the packet that it was made from, and the way that one went.
    fn way_of_changed(
        &mut self,
        packet: &mut Packet<Origin>,
        mut leg: Leg,
        came: (Route, Direction),
        redirected: bool,
    ) -> Option<(Leg, Route)> {
        let inner = netweir_wire::Packet::parse(packet.bytes.view(&[]))?;
        let (ends, resume) = (Ends::of(&inner)?, leg.after.as_mut()?);
        resume.redirected = redirected;
        let (site, turned) = (resume.vif, leg.direction != came.1);
        let (route, device) = match came.0 {
            Route::Syn if !turned => (Route::Syn, None),
            Route::Syn if !self.is_within(leg.tag.vif, site) => return None,
            Route::Syn if self.state.guest(leg.tag.guest).is_local(ends.source.ip()) => {
                (Route::Segment(Handle::LoopbackDatagrams), Some(Device::Loopback))
            }
            Route::Syn => (Route::Segment(Handle::RelayTap), Some(Device::Link)),
            Route::Segment(Handle::RelayTap) if turned => (Route::Segment(Handle::GuestTap), Some(Device::Link)),
            Route::Segment(Handle::GuestTap) if turned => (Route::Segment(Handle::RelayTap), Some(Device::Link)),
            Route::Segment(exit) => (came.0, Some(device_of(exit))),
            Route::Conversation(id, _) if self.state.conversations[id].internal.get() => {
                (!redirected).then_some((came.0, Some(Device::Loopback)))?
            }
            Route::Conversation(id, _) if redirected => (self.redirect(id, leg.direction, site, ends)?, None),
            Route::Conversation(..) => (came.0, None),
        };
        let too_large = matches!(route, Route::Segment(_)) && inner.ip.header_size() + inner.payload.len() > MTU;
        if too_large || !self.passes_filters_again(leg, site, &inner) {
            return None;
        }
        if let Some(device) = device {
            let frame = build::frames(device, &inner.ip, inner.payload.to_vec(), 0).pop()?;
            packet.bytes = Bytes::Own(Buffer { all: frame, hidden: LINK_HEADERS });
        }
        Some((leg, route))
    }

    /// The conversation of a datagram whose remote end has changed. See also [`Worker::may_be_redirected`].
    fn redirect(&mut self, id: u32, direction: Direction, site: VifId, ends: Ends) -> Option<Route> {
        let talk = &self.state.conversations[id];
        let other = match direction {
            Direction::Up => self.conversation_towards((
                talk.guest_id(),
                talk.protocol.get(),
                ends.source.into(),
                ends.destination.into(),
            ))?,
            Direction::Down => self.conversations.find(talk.port.get(), ends.source.into()).filter(|&other| {
                let asked = &self.state.conversations[other];
                !asked.inbound.get() && self.is_within(asked.vif(), site)
            })?,
        };
        Some(Route::Conversation(self.touch(other), self.state.conversations[other].berth.generation.get()))
    }

    fn is_within(&self, vif: VifId, top: VifId) -> bool {
        self.tree[Direction::Up].ancestry(vif).any(|vif| vif == top)
    }

    /// A new destination is sorted like any, so that a plug-in cannot slip past a match. If that leaves it above the plug-in's
    /// VIF, it is drawn in. If it is put beside it, it would escape the limits above the plug-in, and is refused.
    pub(in crate::worker) fn may_be_redirected(&self, talk: &Conversation, site: VifId) -> bool {
        if talk.vif() != site && self.is_within(site, talk.vif()) {
            talk.berth.vif.set(site);
            talk.berth.verdict.set(crate::state::Verdict::NONE);
        }
        self.is_within(talk.vif(), site)
    }
}
