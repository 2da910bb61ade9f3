//! Datagrams, echo replies and ICMP errors from the host's sockets to the guest.

use super::Worker;
use super::watch::Tag;
use crate::state::{GuestId, Handle, Layer, Origin, Port, Protocol};
use netweir_flow::Endpoint;
use netweir_flow::names::DNS_PORT;
use netweir_flow::runs::{self, Datagram};
use netweir_sys::datagram::{Envelope, Outbox, Received};
use netweir_sys::epoll;
use netweir_tree::Direction;
use netweir_wire::{DEFAULT_TTL, Device, Ip, Packet, UDP, UDP_HEADER, build, icmp};

impl Worker {
    pub(super) fn read_datagrams(&mut self, id: u32, flags: u32) {
        let port = &self.state.ports[id];
        let (mut inbox, most, socket) = (std::mem::take(&mut self.inbox), self.batch(), port.socket.get());
        if flags & epoll::ERROR != 0 {
            let count = inbox.receive(socket, most, libc::MSG_ERRQUEUE).unwrap_or_else(|_| {
                // An error that had no room in the queue must be cleared all the same.
                socket.take_error();
                0
            });
            for index in 0..count {
                self.relay_error(id, &inbox.message(index));
            }
        }
        let count = self.meter.within(Layer::Uplink, || inbox.receive(socket, most, 0)).unwrap_or(0);
        let mut datagrams = Vec::with_capacity(count);
        let mut last = None;
        for message in (0..count).map(|index| inbox.message(index)) {
            self.meter.copied(message.data.len());
            let (Some(remote), Some(data)) = (self.peer(port, &message), contents(port, message.data)) else {
                continue;
            };
            let ends = (remote, message.local.unwrap_or(port.host.get().ip()));
            if !self.remedies.cache || last.is_none_or(|(known, _)| known != ends) {
                // Only those that the guest asked may answer a ping or a redirected lookup.
                let open_to_all = port.protocol.get() == Protocol::UDP && port.origin.get() != Origin::DNS_MAPPING;
                let welcome = self.conversations.find_real(id, remote).is_some()
                    || (open_to_all && ends.1.is_ipv6() == remote.is_v6());
                last =
                    welcome.then(|| self.conversation_down(id, remote, ends.1).ok()).flatten().map(|talk| (ends, talk));
            }
            let Some((_, conversation)) = last else { continue };
            let (ttl, tos) = (message.ttl.unwrap_or(DEFAULT_TTL), message.tos);
            let talk = &self.state.conversations[conversation];
            for data in runs::segments(data, message.segment) {
                // Only an answer to the guest's own query teaches a name, and only as it came: a guest can divert it later.
                if self.state.real_peer(conversation).port() == DNS_PORT && !talk.inbound.get() {
                    self.overhear(Tag::of(&talk.berth), data);
                }

                datagrams.push(Datagram { conversation, ttl, tos, data });
            }
        }
        self.forward(Direction::Down, &datagrams);
        self.inbox = inbox;
    }

    /// Who sent it; for a redirected lookup, whom the guest asked.
    fn peer(&self, port: &Port, message: &Received) -> Option<Endpoint> {
        let peer = Endpoint::from(message.peer?);
        match port.origin.get() {
            Origin::DNS_MAPPING => Some(port.host.get()).filter(|asked| {
                self.guests[port.guest_id.get()].uplink.redirect(asked.address()) == Some(peer.address())
            }),
            _ if port.protocol.get() == Protocol::PING => Some(Endpoint::new(peer.ip(), 0)),
            _ => Some(peer),
        }
    }

    fn relay_error(&mut self, id: u32, message: &Received) -> Option<()> {
        let port = &self.state.ports[id];
        let (error, remote) = (message.error?, self.peer(port, message)?);
        let talk = &self.state.conversations[self.conversations.find_real(id, remote)?];
        let guest = talk.guest.get();
        if port.raw.get() && icmp::request_id(icmp::protocol_for(remote.ip()), message.data) != Some(guest.port()) {
            return None;
        }
        let relayed = match port.origin.get() {
            // The resolver may be of the other IP version, whose errors are numbered differently.
            Origin::DNS_MAPPING => icmp::Error::unreachable(icmp::Unreachable::Port, remote.ip()),
            _ => icmp::Error { kind: error.kind, code: error.code, info: error.info },
        };
        self.report_error(
            (Tag::of(&talk.berth), talk.device()),
            relayed,
            error.sender,
            port.protocol.get(),
            (guest, talk.remote.get()),
            message.data,
        );
        Some(())
    }

    pub(super) fn send_down(&mut self, guest: GuestId, datagrams: &[Datagram<&[u8]>]) {
        let (talks, remedies) = (&self.state.conversations, self.remedies);
        let mtus = [Device::Link, Device::Loopback].map(|device| self.mtu(guest, device));
        // What fits a frame as it is can be sent from where it lies, behind a template.
        let route = |datagram: &Datagram<&[u8]>| {
            let talk = &talks[datagram.conversation];
            let size = datagram.data.len() + UDP_HEADER + if talk.remote.get().is_v6() { 40 } else { 20 };
            (talk.device(), talk.protocol.get() == Protocol::UDP && size <= mtus[talk.device() as usize])
        };
        for group in datagrams.chunk_by(|one, other| remedies.batch && route(one) == route(other)) {
            let (device, in_place) = route(&group[0]);
            if !in_place {
                group.iter().for_each(|datagram| self.send_built(datagram));
                continue;
            }
            let runs: Vec<_> = runs::runs(group, |id| Worker::largest_segment(&talks[id], remedies.segments)).collect();
            let mut headers = Vec::with_capacity(runs.len());
            for run in &runs {
                let size = run.iter().map(|datagram| datagram.data.len()).sum();
                headers.push(self.template(run[0].conversation).fill(
                    size,
                    runs::segment_size(run),
                    run[0].ttl,
                    run[0].tos,
                ));
                self.meter.frames(1, size);
            }
            let mut outbox = Outbox::default();
            for (run, header) in runs.iter().zip(&headers) {
                outbox.push(
                    &Envelope::default(),
                    [header.bytes()].into_iter().chain(run.iter().map(|datagram| datagram.data)),
                );
            }
            self.meter.enter(Layer::Guest);
            outbox.send(self.state.guest(guest).fd(Handle::datagrams(device)), |index, _| {
                self.count_drops(runs[index][0].conversation, Direction::Down, runs[index].len())
            });
            self.meter.enter(Layer::Flow);
        }
    }

    /// For an echo reply, or a datagram that must be fragmented.
    fn send_built(&mut self, datagram: &Datagram<&[u8]>) {
        let talk = &self.state.conversations[datagram.conversation];
        let (guest, remote) = (talk.guest.get(), talk.remote.get());
        let (protocol, message) = match talk.protocol.get() {
            Protocol::UDP => (UDP, build::udp(remote.port(), guest.port(), datagram.data)),
            _ => (icmp::protocol_for(guest.ip()), icmp::with_id(datagram.data, guest.port())),
        };
        self.meter.copied(2 * message.len());
        let ip = Ip { source: remote.ip(), destination: guest.ip(), protocol, ttl: datagram.ttl, tos: datagram.tos };
        self.inject(talk.guest_id(), Handle::datagrams(talk.device()), talk.device(), &ip, message);
    }
}

/// What is for the guest in a message. A raw socket gets all of the host's ICMP.
fn contents<'a>(port: &Port, data: &'a [u8]) -> Option<&'a [u8]> {
    if !port.raw.get() {
        return Some(data);
    }
    let (protocol, echo) = if port.v6.get() { (icmp::V6, data) } else { (icmp::V4, Packet::parse(data)?.payload) };
    (icmp::reply_id(protocol, echo)? == port.guest.get().port()).then_some(echo)
}
