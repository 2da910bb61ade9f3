//! Holding flows to the lists: when they begin, and whenever the lists change.

use super::Worker;
use super::watch::Tag;
use crate::state::{Berth, Cause, Conversation, Flow, GuestId, Origin, Port, Protocol, Reading, Topic, Verdict};
use crate::uplinks::kind_of;
use netweir_flow::names::DNS_PORT;
use netweir_flow::{Endpoint, search, stand_ins};
use netweir_sys::{Errno, Fd};
use netweir_tree::VifId;
use netweir_tree::rules::{Lists, Peer, Reason, Standing};
use netweir_wire::neighbours;

const QUIC_PORT: u16 = 443;

/// Who refused, and what.
#[derive(Clone, Copy)]
pub struct Refusal {
    pub by: VifId,
    pub topic: Topic,
}

/// Whether a program of the host's may have a local port. Binding it tells, and sends nothing.
fn is_taken(protocol: Protocol, address: Endpoint) -> bool {
    let Ok(socket) = Fd::socket(address.is_v6(), kind_of(protocol, address.is_v6()).0, 0) else { return true };
    let _ = super::ports::reuse_address(socket, protocol == Protocol::TCP);
    let outcome = socket.bind(address.address());
    socket.close();
    !matches!(outcome, Ok(()) | Err(Errno::ADDRNOTAVAIL))
}

impl Worker {
    pub(super) fn is_resolver(&self, guest: GuestId, remote: Endpoint) -> bool {
        let forwarded = self.layout(guest).is_some_and(|layout| layout.forwarding(remote.address()).is_some());
        let redirected = forwarded || self.guests[guest].settings.uplink.dns.is_some();
        remote.port() == DNS_PORT && (redirected || self.watch.resolution.resolvers.contains(&remote.ip()))
    }

    pub(super) fn peer_of_stream(&self, flow: &Flow) -> Peer {
        self.peer_of(&flow.berth, Protocol::TCP, self.real_end(flow))
    }

    pub(super) fn peer_of_conversation(&self, talk: &Conversation) -> Peer {
        let aliased = talk.aliased.get().then(|| self.conversations.find(talk.port.get(), talk.remote.get())).flatten();
        self.peer_of(&talk.berth, talk.protocol.get(), aliased.map_or(talk.remote.get(), |id| self.state.real_peer(id)))
    }

    /// `remote` is as the host knows it.
    fn peer_of(&self, berth: &Berth, protocol: Protocol, remote: Endpoint) -> Peer {
        let (guest, ip, own) = (berth.guest.get(), remote.ip(), berth.name.get().checked_sub(1));
        if let Some(other) = self.guest_at(ip) {
            let names = neighbours::names(&self.guests[other].settings.name);
            return Peer {
                ip,
                port: remote.port(),
                service: protocol.service(),
                standing: Standing::Neighbour,
                names,
                earlier: Vec::new(),
            };
        }
        let standing = match () {
            () if self.is_resolver(guest, remote) => Standing::Resolver,
            () if self.state.guest(guest).is_local(ip) => Standing::Own,
            () if self.guests[guest].settings.proxy.is_some() && stand_ins::contains(ip) => Standing::StandIn,
            () => Standing::Other,
        };
        let names =
            own.map(|row| self.state.names[row].text()).into_iter().chain(self.watch.resolution.names_of(ip).cloned());
        let earlier = self.names.of(self.serial_of(guest), ip).filter(|(row, _)| Some(*row) != own);
        let (names, earlier) = (names.collect(), earlier.map(|(_, name)| name.text()).collect());
        Peer { ip, port: remote.port(), service: protocol.service(), standing, names, earlier }
    }

    /// `inbound` has the guest's port, and whether that is published.
    fn judge(
        &self,
        vif: VifId,
        protocol: Protocol,
        peer: &Peer,
        inbound: Option<(u16, bool)>,
    ) -> Result<(), Box<Refusal>> {
        let outcome = self.chain(vif).judge(|lists| match inbound {
            Some((port, published)) => lists.admit(peer, port, published),
            None => lists.reach(peer),
        });
        outcome.map_err(|(by, reason)| {
            let mut topic = Topic::of_peer(reason.into(), protocol, peer);
            topic.endpoint = Endpoint::new(topic.endpoint.ip(), inbound.map_or(peer.port, |(port, _)| port));
            Box::new(Refusal { by, topic })
        })
    }

    /// Programs try local ports that nobody has. That would fail anyway, so it is no news.
    fn is_worth_noting(&self, guest: GuestId, topic: &Topic, inbound: bool) -> bool {
        let local = self.state.guest(guest).is_local(topic.endpoint.ip());
        inbound || !local || topic.protocol == Protocol::PING || is_taken(topic.protocol, topic.endpoint)
    }

    pub(super) fn note_refusal(&mut self, tag: Tag, refusal: &Refusal, inbound: bool) {
        if self.is_worth_noting(tag.guest, &refusal.topic, inbound) {
            self.note(tag, refusal.by, refusal.topic);
        }
        // The host's files may have changed: the controller looks.
        self.news = true;
    }

    fn note_need(&mut self, tag: Tag, protocol: Protocol, peer: &Peer) {
        if self.guests[tag.guest].settings.learn && peer.standing != Standing::Resolver {
            let topic = Topic::of_peer(Cause::NEEDED, protocol, peer);
            if self.is_worth_noting(tag.guest, &topic, false) {
                self.note(tag, tag.vif, topic);
            }
        }
    }

    fn judge_stream(&self, flow: &Flow, peer: &Peer) -> Result<(), Box<Refusal>> {
        let port = flow.guest.get().port();
        let published = |port: &Port| port.origin.get() == Origin::PUBLISHED;
        let inbound = flow
            .inbound
            .get()
            .then(|| (port, self.find_port(flow.guest_id(), Protocol::TCP, port, published).is_some()));
        self.judge(flow.vif(), Protocol::TCP, peer, inbound)
    }

    /// For a held flow. If it may go on, it is set up for that; if not, it is ended.
    pub(super) fn clear_stream(&mut self, id: u32) -> bool {
        let flow = &self.state.flows[id];
        let (tag, peer) = (Tag::of(&flow.berth), self.peer_of_stream(flow));
        if let Err(refusal) = self.judge_stream(flow, &peer) {
            self.capture_syn(flow, refusal.topic.cause.word());
            self.note_refusal(tag, &refusal, flow.inbound.get());
            self.kill_stream(id);
            return false;
        }
        if !flow.inbound.get() {
            self.note_need(tag, Protocol::TCP, &peer);
            flow.berth.tunnelled.set(self.needs_proxy(tag.guest, &peer));
            if flow.berth.tunnelled.get() {
                self.state.annexes[id as usize].greeting.set(0);
            }
            self.start_reading(id);
        }
        true
    }

    /// For a flow that was let go. If the lists now forbid it, it is ended.
    pub(super) fn still_clear(&mut self, id: u32) -> bool {
        let flow = &self.state.flows[id];
        if !self.is_watched(flow.guest_id()) || self.chain(flow.vif()).lists.is_empty() {
            return true;
        }
        let (peer, reading) = (self.peer_of_stream(flow), flow.berth.reading.get());
        let host = [Reading::HOSTS, Reading::DONE]
            .contains(&reading)
            .then(|| self.state.annexes[id as usize].host.get())
            .filter(|host| !host.is_empty());
        let named = |()| host.map_or(Ok(()), |host| self.judge_host(flow.vif(), &peer, host.as_str()));
        let Err(refusal) = self.judge_stream(flow, &peer).and_then(named) else {
            if reading == Reading::NONE && !flow.inbound.get() && flow.bytes() == [0; 2] {
                self.start_reading(id);
            }
            // Where its next lookup starts is not known. A resolver connects again.
            let unread = peer.port == DNS_PORT && !flow.inbound.get() && flow.berth.reading.get() != Reading::LOOKUPS;
            if unread && !self.tolerates_any_query(Tag::of(&flow.berth)) {
                self.kill_stream(id);
                return false;
            }
            return true;
        };
        self.note_refusal(Tag::of(&flow.berth), &refusal, flow.inbound.get());
        self.kill_stream(id);
        false
    }

    pub(super) fn judge_host(&self, vif: VifId, peer: &Peer, host: &str) -> Result<(), Box<Refusal>> {
        let refusal =
            |(by, reason): (VifId, _)| Box::new(Refusal { by, topic: topic_of_host(Cause::from(reason), peer, host) });
        // A short name stands for the one that a search domain made of it.
        let is_its_full_name =
            |name: &&String| search::stems(name, &self.watch.resolution.search).any(|stem| stem == host);
        let full = || peer.names.iter().chain(&peer.earlier).find(is_its_full_name);
        let ask = |lists: &Lists| match lists.host(peer, host) {
            refused @ Err(Reason::NotAllowed) => full().map_or(refused, |full| lists.host(peer, full)),
            verdict => verdict,
        };
        self.chain(vif).judge(ask).map_err(refusal)
    }

    pub(super) fn judge_conversation(&mut self, talk: &Conversation) -> Result<Verdict, Box<Refusal>> {
        let (tag, protocol) = (Tag::of(&talk.berth), talk.protocol.get());
        if talk.is_neighbourly() {
            // Each guest's lists must name the other, with the port of whichever is the server.
            let peer = self.peer_of(&talk.berth, protocol, talk.host_key().endpoint);
            self.judge(tag.vif, protocol, &peer, None)?;
            self.note_need(tag, protocol, &peer);
        }
        if talk.internal.get() {
            return Ok(Verdict::PASS);
        }
        let peer = self.peer_of_conversation(talk);
        let published = self.state.ports[talk.port.get()].origin.get() == Origin::PUBLISHED;
        self.judge(tag.vif, protocol, &peer, talk.inbound.get().then_some((talk.guest.get().port(), published)))?;
        if talk.inbound.get() && published {
            return Ok(Verdict::PASS);
        }
        let udp_port = (protocol == Protocol::UDP).then_some(peer.port);
        let proxied = self.needs_proxy(tag.guest, &peer).then_some((tag.vif, Cause::PROXY));
        let quic = self.chain(tag.vif).judge(|lists| lists.quic(&peer)).err().map(|(by, _)| by);
        let refusal = |(by, cause)| Err(Box::new(Refusal { by, topic: Topic::of_peer(cause, protocol, &peer) }));
        let verdict = match (udp_port, proxied, quic) {
            (Some(DNS_PORT), ..) if self.judges_lookups(tag) => Verdict::LOOKUPS,
            (Some(QUIC_PORT), Some((by, _)), _) | (Some(QUIC_PORT), _, Some(by)) => return refusal((by, Cause::QUIC)),
            (_, Some(proxied), _) => return refusal(proxied),
            (Some(_), _, Some(_)) if !talk.inbound.get() => Verdict::PASS_BUT_QUIC,
            _ => Verdict::PASS,
        };
        if !talk.inbound.get() {
            self.note_need(tag, protocol, &peer);
        }
        Ok(verdict)
    }

    /// Whether a guest's listener has no twin that listens, because an allow-list is in force.
    pub(super) fn is_shut(&self, port: &Port) -> bool {
        let guest = port.guest_id.get();
        port.origin.get() == Origin::TWIN && self.is_watched(guest) && self.chain(self.tag(guest).vif).has_allow_list()
    }
}

/// For the host that a connection to `peer` has named.
pub fn topic_of_host(cause: Cause, peer: &Peer, host: &str) -> Topic {
    let (ip, names) = host.parse().map_or_else(|_| (peer.ip, vec![host.to_owned()]), |ip| (ip, Vec::new()));
    let mut topic = Topic::of_peer(cause, Protocol::TCP, &Peer { ip, names, earlier: Vec::new(), ..*peer });
    if !topic.name.is_empty() {
        topic.endpoint = Endpoint::new(crate::uplinks::unspecified(false), peer.port);
    }
    topic
}
