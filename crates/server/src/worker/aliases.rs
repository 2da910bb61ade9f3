//! What a guest's addresses mean on the host, and the host's to the guest. Without a layout, they are the same.

use super::Worker;
use crate::state::{Flow, GuestId, Protocol};
use netweir_control::link::{Layout, localhost};
use netweir_flow::Endpoint;
use netweir_flow::stream::Side;
use netweir_wire::Device;
use std::net::IpAddr;

impl Worker {
    pub(super) fn layout(&self, guest: GuestId) -> Option<&Layout> {
        self.guests[guest].settings.layout()
    }

    /// The hardware address that frames on the guest's link must be sent to, if not the usual.
    pub(super) fn mac(&self, guest: GuestId, device: Device) -> Option<[u8; 6]> {
        self.guests[guest].settings.link.as_ref()?.mac.filter(|_| device == Device::Link)
    }

    /// Where traffic for `remote` goes, if anywhere. It is `local` if the guest's loopback had it.
    pub(super) fn outside(
        &self,
        guest: GuestId,
        protocol: Protocol,
        remote: Endpoint,
        local: bool,
    ) -> Option<Endpoint> {
        match self.layout(guest) {
            None => (!local || self.state.guest(guest).is_local(remote.ip())).then_some(remote),
            Some(_) if local != remote.ip().is_loopback() => None,
            Some(layout) => layout.outside(protocol.transport(), remote.address()).map(Endpoint::from),
        }
    }

    /// A stream's peer as the host knows it. What a client is shown as does not tell: several look alike.
    pub(super) fn real_end(&self, flow: &Flow) -> Endpoint {
        let (guest, seen) = (flow.guest_id(), flow.remote.get());
        match (flow.inbound.get(), self.layout(guest)) {
            (_, None) => seen,
            (true, _) => flow.socket(Side::Host).peer_address().map_or(seen, Endpoint::from),
            (false, _) => self.meaning(guest, Protocol::TCP, seen),
        }
    }

    /// Whom the rules take a destination for.
    pub(super) fn meaning(&self, guest: GuestId, protocol: Protocol, remote: Endpoint) -> Endpoint {
        self.layout(guest).map_or(remote, |layout| layout.meaning(protocol.transport(), remote.address()).into())
    }

    /// What the guest's `own` address sees a peer as, and whether that is on its loopback.
    pub(super) fn present(&self, guest: GuestId, own: IpAddr, peer: Endpoint, near: bool) -> (Endpoint, bool) {
        let ip = match self.layout(guest) {
            None => return (peer, self.state.guest(guest).is_local(peer.ip())),
            Some(_) if own.is_loopback() && !peer.ip().is_loopback() => own,
            Some(layout) => layout.presented(peer.ip(), near || own.is_loopback()),
        };
        // Linux cannot answer ::1 from the address of another interface.
        (Endpoint::new(if ip == localhost(true) { own } else { ip }, peer.port()), ip.is_loopback())
    }

    /// The guest's address for a client that asked for this one of the host's.
    pub(super) fn inside(&self, guest: GuestId, asked: IpAddr) -> IpAddr {
        let Some(layout) = self.layout(guest) else { return asked };
        if asked.is_loopback() && layout.loopback.as_ref().is_some_and(|loopback| loopback.direct) {
            return asked;
        }
        let announced = self.machine_address(guest).filter(|_| asked.is_ipv6());
        announced.or(layout.network(asked.is_ipv6()).map(|network| network.address)).unwrap_or(asked)
    }

    /// The ends with which a client on the host's `::1` can be sent over IPv4 instead. Its program would
    /// have tried 127.0.0.1 next, had we not accepted it. `client` is as the host knows it.
    pub(super) fn over_ipv4(
        &self,
        guest: GuestId,
        own: Endpoint,
        client: Endpoint,
    ) -> Option<(Endpoint, (Endpoint, bool))> {
        let (link, v4) = (self.guests[guest].settings.link.as_ref()?, localhost(false));
        let has_v4 = link.layout.as_ref().is_none_or(|layout| layout.network(false).is_some());
        (own.is_v6() && client.ip().is_loopback() && has_v4).then(|| {
            let own = Endpoint::new(self.inside(guest, v4), own.port());
            (own, self.present(guest, own.ip(), Endpoint::new(v4, client.port()), true))
        })
    }
}
