//! Datagrams and pings from the guest to the host's sockets.

use super::Worker;
use super::outbound::unreachable;
use super::watch::Tag;
use crate::state::{Conversation, GuestId, Handle, Layer, Protocol};
use netweir_flow::Endpoint;
use netweir_flow::runs::{self, Datagram};
use netweir_sys::datagram::{Envelope, Outbox};
use netweir_sys::{Errno, packet};
use netweir_tree::Direction;
use netweir_wire::classify::{self, Verdicts};
use netweir_wire::detour::Tap;
use netweir_wire::{DEFAULT_TTL, Device, Frame, Ip, MTU, Packet, UDP, UDP_HEADER, Udp, build, icmp, neighbours};

pub const BATCH: usize = 64;

impl Worker {
    pub(super) fn batch(&self) -> usize {
        if self.remedies.batch { BATCH } else { 1 }
    }

    /// Reads what the guest has sent so far, within a bound, in case it is still sending.
    pub(super) fn read_waiting_frames(&mut self, whose: GuestId) {
        let (batch, tapped) = (self.batch(), !self.guests[whose].settings.loopback.is_empty());
        let mut exhaust = |read: &dyn Fn(&mut Worker) -> usize| (0..4096 / batch).any(|_| read(self) < batch);
        if tapped {
            exhaust(&|worker| worker.read_tap(whose, Tap::Loopback));
        }
        for device in [Device::Link, Device::Loopback] {
            exhaust(&|worker| worker.read_frames(whose, device));
        }
    }

    /// Handles one batch, and returns its size.
    pub(super) fn read_frames(&mut self, whose: GuestId, device: Device) -> usize {
        let (mut inbox, most) = (std::mem::take(&mut self.inbox), self.batch());
        let socket = self.state.guest(whose).fd(Handle::datagrams(device));
        let count = self.meter.within(Layer::Guest, || inbox.receive(socket, most, 0)).unwrap_or(0);
        let mut datagrams = Vec::with_capacity(count);
        let is_cut_off = self.state.guest(whose).gone.get() && self.guests[whose].settings.link.is_some();
        for bytes in (0..if is_cut_off { 0 } else { count }).map(|index| inbox.data(index)) {
            self.meter.frames(1, bytes.len());
            let Some(Frame { packet, segment }) = Frame::parse(bytes) else { continue };
            let neighbourly = device == Device::Link && neighbours::contains(packet.ip.destination);
            if neighbourly && packet.fragment.is_none() {
                self.frame_to_neighbour(whose, bytes);
                continue;
            }
            let Some(fragment) = packet.fragment else {
                self.sort((whose, device), &packet, segment, &mut datagrams);
                continue;
            };
            if let Some(payload) = self.guests[whose].reassembly.add(self.now, &packet.ip, fragment, packet.payload) {
                self.meter.copied(payload.len());
                if neighbourly {
                    self.packet_to_neighbour(whose, &Packet { ip: packet.ip, fragment: None, payload: &payload });
                    continue;
                }
                // It is not in the inbox, so it leaves now, behind what came before it.
                let mut all = std::mem::take(&mut datagrams);
                self.sort(
                    (whose, device),
                    &Packet { ip: packet.ip, fragment: None, payload: &payload },
                    None,
                    &mut all,
                );
                self.forward(Direction::Up, &all);
            }
        }
        self.forward(Direction::Up, &datagrams);
        self.inbox = inbox;
        self.refilter_loopback(whose);
        count
    }

    /// Adds the datagrams in a whole packet to those that are to leave.
    fn sort<'a>(
        &mut self,
        from @ (whose, device): (GuestId, Device),
        packet: &Packet<'a>,
        segment: Option<u16>,
        out: &mut Vec<Datagram<&'a [u8]>>,
    ) {
        let ip = &packet.ip;
        let udp = (ip.protocol == UDP).then(|| Udp::parse(ip, packet.payload)).flatten().filter(Udp::is_whole);
        match (device, udp) {
            (Device::Link, _) if self.is_forged(ip.source, ip.destination) => {
                self.tree[Direction::Up].count_drops(self.guests[whose].terms.vif, 1)
            }
            (Device::Link, Some(udp)) => {
                self.collect(from, ip, (udp.source.into(), udp.destination.into()), udp.data, segment, out)
            }
            (Device::Link, None) => {
                if let Some(id) = icmp::request_id(ip.protocol, packet.payload) {
                    let ends = (Endpoint::new(ip.source, id), Endpoint::new(ip.destination, 0));
                    self.collect(from, ip, ends, packet.payload, None, out);
                }
            }
            (Device::Loopback, Some(udp)) => self.guests[whose].refusals.saw(ip, &udp, segment),
            (Device::Loopback, None) => {
                let quoted = icmp::refused(packet).filter(|quoted| quoted.ip.protocol == UDP);
                if let Some(seen) = quoted.and_then(|quoted| {
                    self.guests[whose].refusals.refused(&quoted.ip, &Udp::parse(&quoted.ip, quoted.payload)?)
                }) {
                    self.forward(Direction::Up, &std::mem::take(out));
                    let (ends, mut refused) = ((seen.source.into(), seen.destination.into()), Vec::new());
                    self.collect(from, &seen.ip, ends, &seen.data, seen.segment, &mut refused);
                    let ports = &self.guests[whose].settings.loopback;
                    // If so, it has passed the tree already, as an internal datagram.
                    let counted = ports.contains(seen.source.port()) || ports.contains(seen.destination.port());
                    if counted && !self.is_watched(whose) {
                        self.transmit(Direction::Up, &refused);
                    } else {
                        self.forward(Direction::Up, &refused);
                    }
                }
            }
        }
    }

    fn collect<'a>(
        &mut self,
        (whose, device): (GuestId, Device),
        ip: &Ip,
        ends: (Endpoint, Endpoint),
        data: &'a [u8],
        segment: Option<u16>,
        out: &mut Vec<Datagram<&'a [u8]>>,
    ) {
        let protocol = if ip.protocol == UDP { Protocol::UDP } else { Protocol::PING };
        match self.conversation_up((whose, protocol, ends.0, ends.1), device == Device::Loopback) {
            Ok(conversation) => out.extend(runs::segments(data, segment).map(|data| Datagram {
                conversation,
                ttl: ip.ttl,
                tos: ip.tos,
                data,
            })),
            // The guest's own kernel has refused it, and that stands.
            Err(Errno::CONNREFUSED) => {
                let refusal = icmp::Error::unreachable(icmp::Unreachable::Port, ends.1.ip());
                self.report_error((self.tag(whose), device), refusal, ends.1.ip(), protocol, ends, data);
            }
            Err(errno) => {
                self.tree[Direction::Up].count_drops(self.guests[whose].terms.vif, 1);
                self.report_failure((self.tag(whose), device), errno, protocol, ends, data);
            }
        }
    }

    pub(super) fn refilter_loopback(&mut self, whose: GuestId) {
        if let Some(ignored) = self.guests[whose].refusals.newly_ignored() {
            let _ = packet::filter(
                self.state.guest(whose).fd(Handle::LoopbackDatagrams),
                &classify::loopback(Verdicts::DATAGRAMS, ignored),
            );
        }
    }

    /// The most that one datagram may carry and still be a segment of a larger message.
    pub(super) fn largest_segment(talk: &Conversation, offloaded: bool) -> usize {
        let headers = UDP_HEADER + if talk.remote.get().is_v6() { 40 } else { 20 };
        if offloaded && talk.protocol.get() == Protocol::UDP { MTU - headers } else { 0 }
    }

    pub(super) fn send_up(&mut self, datagrams: &[Datagram<&[u8]>]) {
        let (talks, batch) = (&self.state.conversations, self.remedies.batch);
        let port_of = |datagram: &Datagram<&[u8]>| talks[datagram.conversation].port.get();
        for group in datagrams.chunk_by(|one, other| batch && port_of(one) == port_of(other)) {
            let largest = |id| Worker::largest_segment(&talks[id], batch && !talks[id].unsegmented.get());
            let runs: Vec<_> = runs::runs(group, largest).collect();
            for (index, errno) in self.send_runs(&runs) {
                self.send_again(runs[index], errno);
            }
        }
    }

    /// Sends runs that share a port, and returns those that failed.
    fn send_runs(&mut self, runs: &[&[Datagram<&[u8]>]]) -> Vec<(usize, Errno)> {
        let (mut outbox, mut socket, mut failed) = (Outbox::default(), netweir_sys::Fd::NONE, Vec::new());
        for run in runs {
            let talk = &self.state.conversations[run[0].conversation];
            let port = &self.state.ports[talk.port.get()];
            let (v6, remote) = (port.v6.get(), self.state.real_peer(run[0].conversation).address());
            let uplink = &self.guests[talk.guest_id()].uplink;
            let to = uplink
                .redirect(remote)
                .filter(|_| port.origin.get() == crate::state::Origin::DNS_MAPPING)
                .unwrap_or(remote);
            let from = match (talk.inbound.get(), talk.local.get()) {
                (true, _) => Some(talk.asked.get().ip()).filter(|ip| !ip.is_multicast()),
                (false, true) if to == remote => Some(talk.guest.get().ip()),
                _ => None,
            };
            let ttl = Some(run[0].ttl).filter(|&ttl| ttl != DEFAULT_TTL && ttl != 0);
            let envelope = Envelope {
                to: Some(uplink.spell(v6, to)),
                from,
                ttl,
                tos: run[0].tos,
                segment: runs::segment_size(run),
            };
            outbox.push(&envelope, run.iter().map(|datagram| datagram.data));
            self.meter.copied(run.iter().map(|datagram| datagram.data.len()).sum());
            socket = port.socket.get();
        }
        self.meter.within(Layer::Uplink, || outbox.send(socket, |index, errno| failed.push((index, errno))));
        failed
    }

    /// A send also fails for an ICMP error about an earlier datagram, or because the
    /// route takes no offloads. So only a datagram that fails alone, twice, has failed.
    fn send_again(&mut self, run: &[Datagram<&[u8]>], errno: Errno) {
        let talk = &self.state.conversations[run[0].conversation];
        if errno == Errno::AGAIN {
            return self.count_drops(run[0].conversation, Direction::Up, run.len());
        }
        if run.len() > 1 && matches!(errno, Errno::INVAL | Errno::IO | Errno::MSGSIZE) {
            talk.unsegmented.set(true);
        }
        for single in run.chunks(1) {
            if let Some(&(_, errno)) =
                self.send_runs(&[single]).first().and_then(|_| self.send_runs(&[single]).pop()).as_ref()
            {
                let ends = (talk.guest.get(), talk.remote.get());
                self.count_drops(run[0].conversation, Direction::Up, 1);
                self.report_failure(
                    (Tag::of(&talk.berth), talk.device()),
                    errno,
                    talk.protocol.get(),
                    ends,
                    single[0].data,
                );
            }
        }
    }

    fn report_failure(
        &mut self,
        to: (Tag, Device),
        errno: Errno,
        protocol: Protocol,
        ends: (Endpoint, Endpoint),
        data: &[u8],
    ) {
        if let Some(why) = unreachable(errno) {
            let remote = ends.1.ip();
            self.report_error(to, icmp::Error::unreachable(why, remote), remote, protocol, ends, data);
        }
    }

    /// Gives the guest an ICMP error about one of its datagrams or pings.
    pub(super) fn report_error(
        &mut self,
        (tag, device): (Tag, Device),
        error: icmp::Error,
        sender: std::net::IpAddr,
        protocol: Protocol,
        (guest, remote): (Endpoint, Endpoint),
        data: &[u8],
    ) {
        let (number, original) = match protocol {
            Protocol::UDP => (UDP, build::udp(guest.port(), remote.port(), data)),
            _ => (icmp::protocol_for(guest.ip()), icmp::with_id(data, guest.port())),
        };
        // An error that the host itself raised comes from an address that may be the guest's too.
        let (sender, device) = match (self.state.guest(tag.guest).is_local(sender), self.layout(tag.guest)) {
            (true, None) if sender.is_ipv4() == guest.ip().is_ipv4() => (sender, Device::Loopback),
            (true, _) => (remote.ip(), device),
            (false, _) => (sender, device),
        };
        let (ip, message) = error.about(sender, &Ip::new(guest.ip(), remote.ip(), number), &original);
        self.send_to_guest(tag, device, &ip, message);
    }
}
