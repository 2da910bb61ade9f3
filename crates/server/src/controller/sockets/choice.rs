//! Whether a connection may be handed over. If in any doubt it goes over frames, where the worker
//! judges it, refuses it and says why.

use crate::controller::Controller;
use crate::controller::rights::Party;
use crate::controller::sorting::{Lookups, Seen};
use crate::handed::Handed;
use crate::orders::FlowRef;
use crate::state::{Berth, GuestId, Origin, Protocol};
use netweir_control::{FlowPath, Transport};
use netweir_flow::Endpoint;
use netweir_flow::names::DNS_PORT;
use netweir_tree::rules::{Peer, Service, Standing};
use netweir_tree::{Block, VifId};
use netweir_wire::neighbours;
use std::net::IpAddr;
use zerocopy::FromZeros;

pub type Why = &'static str;

impl Controller {
    /// What in a VIF, or above it, needs a flow's packets.
    pub(super) fn need_of(&self, guest: GuestId, vif: VifId) -> Option<Why> {
        let (serial, mut choosers) = (self.visitors[&guest].terms.serial, Vec::new());
        for (vif, terms) in self.catalog.ancestry(vif) {
            let (guards, party) =
                (self.catalog.guarded.get(&vif).copied().unwrap_or_default(), Party::new(terms.owner, terms.maker));
            let any = |has: fn(&netweir_tree::Shape) -> bool| terms.shapes.iter().any(has);
            choosers.extend((guards.flow_path() == FlowPath::Sockets).then_some(party));
            let needs = [
                (any(|shape| shape.block != Block::NONE), "a block"),
                (any(|shape| shape.rate != 0 || shape.background != 0), "a rate"),
                (any(|shape| shape.needs_packets()), "an impairment"),
                (guards.diversion.exists(), "a diversion"),
                (guards.has_programs(), "a filter"),
                (guards.viflet.exists(), "a viflet"),
                (self.served_vifs().any(|served| served == vif), "a service"),
                (
                    self.captures().any(|subject| subject.vif() == vif && [0, serial].contains(&subject.guest)),
                    "a capture",
                ),
                // Only whoever chose frames can choose otherwise further down.
                (guards.flow_path() == FlowPath::Frames && !choosers.contains(&party), "its VIF chose it"),
            ];
            if let Some((_, why)) = needs.into_iter().find(|need| need.0) {
                return Some(why);
            }
        }
        None
    }

    /// Whether there is anything that a guest could get round with a socket of the host's.
    pub(super) fn is_restricted(&self, guest: GuestId) -> bool {
        let terms = self.visitors[&guest].terms;
        let listed = self.catalog.ancestry(terms.vif).any(|(vif, _)| self.catalog.guarded.contains_key(&vif));
        listed
            || terms.sorted != 0
            || self.need_of(guest, terms.vif).is_some()
            || self.visitors[&guest].settings.uplink.is_pinned()
    }

    pub(super) fn guest_at(&self, ip: IpAddr) -> Option<GuestId> {
        let mut visitors = self.visitors.values().filter(|_| neighbours::contains(ip));
        visitors.find(|visitor| visitor.settings.address.is_some_and(|own| own == ip)).map(|visitor| visitor.id)
    }

    /// What keeps any connection to this address on frames.
    pub(super) fn hindrance_to(&self, guest: GuestId, to: Endpoint) -> Option<Why> {
        let (visitor, ip, history) = (&self.visitors[&guest], to.ip(), &self.policies.histories[guest.0 as usize]);
        let listens = || {
            let own = |origin| [Origin::TWIN, Origin::TARGET].contains(&origin);
            self.state.ports.rows().any(|(_, port)| {
                own(port.origin.get())
                    && (port.guest_id.get(), port.protocol.get(), port.guest.get().port())
                        == (guest, Protocol::TCP, to.port())
            })
        };
        let inside =
            self.state.guest(guest).is_local(ip) && (visitor.settings.loopback.contains(to.port()) || listens());
        let other = self.guest_at(ip).filter(|&other| other != guest).map(|other| &self.visitors[&other]);
        let is_neighbour = other.is_some_and(|other| {
            other.terms.user == visitor.terms.user && other.settings.loopback.is_empty() && !other.settings.learn
        });
        let special = match ip {
            IpAddr::V4(v4) => v4.octets()[0] >= 224 && !is_neighbour,
            IpAddr::V6(v6) => v6.is_multicast() || v6.is_unicast_link_local(),
        };
        let hindrances = [
            (visitor.settings.proxy.is_some() && !is_neighbour, "a proxy"),
            (visitor.settings.learn, "--learn"),
            (history.was_trusted.get(), "a 32-bit program"),
            (to.port() == DNS_PORT, "lookups"),
            (inside, "it is within the guest"),
            (special || ip.is_unspecified() || to.port() == 0, "its address"),
        ];
        hindrances.into_iter().find(|hindrance| hindrance.0).map(|hindrance| hindrance.1)
    }

    /// The guest's end and the peer's, as the guest of this row knows them.
    pub(super) fn ends_of(&self, row: &Handed) -> (Endpoint, Endpoint) {
        let holder = || self.visitors.get(&row.holder).and_then(|holder| holder.settings.address).map(IpAddr::from);
        match row.is_mirror() {
            true => {
                (row.socket.remote, Endpoint::new(holder().unwrap_or(row.socket.local.ip()), row.socket.local.port()))
            }
            false => (row.socket.local, row.socket.remote),
        }
    }

    /// The row of the latest name that a guest has for an address, plus one, and the earlier names.
    fn names_for(&self, guest: u32, ip: IpAddr) -> (u32, Vec<String>) {
        let (mut latest, mut earlier) = (0, Vec::new());
        for (row, name) in
            self.state.names.rows().filter(|(_, name)| name.guest.get() == guest && name.address.get().ip() == ip)
        {
            if name.superseded.get() { earlier.push(name.text()) } else { latest = row + 1 }
        }
        (latest, earlier)
    }

    /// Shows a row as the flows of the worker are shown.
    pub(super) fn see<T>(&self, row: &Handed, look: impl FnOnce(&Seen, Vec<String>) -> T) -> T {
        let ((local, remote), berth) = (self.ends_of(row), Berth::new_zeroed());
        let (name, earlier) = self.names_for(self.visitors[&row.guest].terms.serial, remote.ip());
        berth.guest.set(row.guest);
        berth.vif.set(row.vif);
        berth.name.set(name);
        let (flow, inbound) = (FlowRef::Stream(0, 0), row.inbound != 0);
        look(&Seen { flow, berth: &berth, protocol: Transport::Tcp, local, remote, inbound, internal: false }, earlier)
    }

    /// The VIF that a row belongs in, and whether the lists there allow it.
    pub(super) fn weigh(&self, row: &Handed) -> (VifId, bool) {
        let terms = self.visitors[&row.guest].terms;
        if terms.sorted == 0 && self.catalog.guarded.is_empty() {
            return (terms.vif, true);
        }
        let attached =
            self.attachments().find(|(_, attachment)| attachment.guest == row.guest && attachment.tag == row.tag);
        let base = attached.map_or(terms.vif, |(_, attachment)| attachment.vif);
        self.see(row, |seen, earlier| {
            let (vif, ip) = (self.place(seen, base, &Lookups::default()).unwrap_or(base), seen.remote.ip());
            let (standing, names) = match self.guest_at(ip) {
                Some(other) => (Standing::Neighbour, neighbours::names(&self.visitors[&other].settings.name)),
                None => (
                    if self.state.guest(row.guest).is_local(ip) { Standing::Own } else { Standing::Other },
                    self.name_of(seen).into_iter().chain(self.resolution.names_of(ip).cloned()).collect(),
                ),
            };
            let port = if row.is_mirror() { seen.local.port() } else { seen.remote.port() };
            let peer = Peer { ip, port, service: Service::Tcp, standing, names, earlier };
            let published = || {
                let mut ports = self.state.ports.rows().filter(|(_, port)| port.origin.get() == Origin::PUBLISHED);
                ports.any(|(_, port)| {
                    (port.guest_id.get(), port.protocol.get(), port.guest.get().port())
                        == (row.guest, Protocol::TCP, seen.local.port())
                })
            };
            let mut lists = self
                .catalog
                .ancestry(vif)
                .filter_map(|(vif, _)| Some(self.store.lists(self.catalog.guarded.get(&vif)?)));
            let from_outside = seen.inbound && !row.is_mirror();
            (
                vif,
                lists.all(|lists| {
                    if from_outside { lists.admit(&peer, seen.local.port(), published()) } else { lists.reach(&peer) }
                        .is_ok()
                }),
            )
        })
    }

    /// Gives a new row its VIF.
    pub(super) fn clear(&self, row: &mut Handed) -> Result<(), Why> {
        let allowed;
        (row.vif, allowed) = self.weigh(row);
        self.need_of(row.guest, row.vif).or((!allowed).then_some("the lists")).map_or(Ok(()), Err)
    }

    /// Why a flow of the worker's is not handed over, if its guest can be handed any.
    pub(in crate::controller) fn why_frames(&self, seen: &Seen) -> Option<String> {
        let guest = seen.berth.guest.get();
        let visitor = self.visitors.get(&guest).filter(|visitor| visitor.settings.sockets)?;
        let noted = || self.handover.reasons.get(&(visitor.terms.serial, seen.local, seen.remote));
        let why = match seen.protocol {
            Transport::Udp | Transport::Icmp => Some("it is not TCP"),
            Transport::Tcp if seen.inbound && neighbours::contains(seen.remote.ip()) => Some("its client is on frames"),
            Transport::Tcp => noted().or_else(|| self.need_of(guest, seen.berth.vif.get())),
        };
        let otherwise =
            if seen.inbound { "its port differs on the host, or it was accepted late" } else { "it began earlier" };
        Some(why.unwrap_or(otherwise).into())
    }
}
