//! Choosing each flow's VIF: that of its socket, else of its process, else of its guest;
//! and from there down through the children whose matches accept it.

use super::Controller;
use super::catalog::Matcher;
use super::census::{Ends, Found, Holder};
use super::rights::Caller;
use super::visitors::Visitor;
use crate::netlink::{self, Netlink};
use crate::orders::{self, BATCH, FlowRef, Order, Sorted};
use crate::state::{Berth, GuestId, Phase, Protocol, State};

use netweir_control::{Facts, Match, Transport};
use netweir_flow::Endpoint;
use netweir_sys::Fd;
use netweir_tree::VifId;
use netweir_wire::{Ip, TCP, UDP, build, icmp};
use std::cell::{LazyCell, OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

/// A stream or a conversation.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub flow: FlowRef,
    pub berth: &'a Berth,
    pub protocol: Transport,
    pub local: Endpoint,
    pub remote: Endpoint,
    pub inbound: bool,
    pub internal: bool,
}

impl Seen<'_> {
    pub fn ends(&self) -> Ends {
        Ends { protocol: self.protocol, local: self.local, peer: Some(self.remote) }
    }
}

pub fn flows(state: &'static State) -> impl Iterator<Item = Seen<'static>> {
    let streams = state.flows.rows().filter(|(_, flow)| flow.is_live()).map(|(id, flow)| Seen {
        flow: FlowRef::Stream(id, flow.berth.generation.get()),
        berth: &flow.berth,
        protocol: Protocol::TCP.transport(),
        local: flow.guest.get(),
        remote: flow.remote.get(),
        inbound: flow.inbound.get(),
        internal: false,
    });
    streams.chain(state.conversations.rows().filter(|(_, talk)| talk.is_live()).map(|(id, talk)| Seen {
        flow: FlowRef::Conversation(id, talk.berth.generation.get()),
        berth: &talk.berth,
        protocol: talk.protocol.get().transport(),
        local: talk.guest.get(),
        remote: talk.remote.get(),
        inbound: talk.inbound.get(),
        internal: talk.internal.get() && !talk.is_neighbourly(),
    }))
}

/// What was looked up about peers during one round.
#[derive(Default)]
pub struct Lookups {
    interfaces: RefCell<HashMap<IpAddr, Option<String>>>,
}

/// The host's interface that packets for `ip` leave by.
fn way_to(ip: IpAddr) -> Option<String> {
    let socket = netlink::open().ok()?;
    let index = Netlink(Fd::of(&socket)).interface_to(ip);
    rustix::net::netdevice::index_to_name(&socket, index?).ok()
}

impl Controller {
    /// The name by which a flow's peer was looked up.
    pub(super) fn name_of(&self, seen: &Seen) -> Option<String> {
        seen.berth.name.get().checked_sub(1).and_then(|row| self.state.names.get(row)).map(|name| name.text())
    }

    fn accepts(&self, matching: &Match, seen: &Seen, name: Option<&str>, lookups: &Lookups) -> bool {
        let (guest, ip) = (seen.berth.guest.get(), seen.remote.ip());
        let interface = || match &self.visitors[&guest].settings.uplink.interface {
            Some(pinned) if !self.state.guest(guest).is_local(ip) => Some(pinned.clone()),
            _ => lookups.interfaces.borrow_mut().entry(ip).or_insert_with(|| way_to(ip)).clone(),
        };
        matching.accepts(&Facts {
            protocol: seen.protocol,
            local: seen.local.address(),
            remote: seen.remote.address(),
            inbound: seen.inbound,
            name,
            interface: matching.needs_interface().then(interface).flatten().as_deref(),
        })
    }

    /// A flow's first packet, as the guest would send it. `None` while the worker has yet to store its payload.
    fn first_packet(&self, seen: &Seen) -> Option<Vec<u8>> {
        let (from, to) = (seen.local, seen.remote);
        let mut payload = Vec::new();
        if let FlowRef::Conversation(id, generation) = seen.flow {
            let opening =
                Some(self.state.openings[id as usize].get()).filter(|opening| opening.generation == generation + 1);
            if let Some(opening) = opening {
                payload.extend(opening.bytes);
                payload.resize(opening.size as usize, 0);
            } else if seen.berth.unsorted.get() {
                return None;
            }
        }
        let (protocol, message) = match seen.protocol {
            Transport::Tcp => (TCP, build::syn(from.port(), to.port(), 0)),
            Transport::Udp => (UDP, build::udp(from.port(), to.port(), &payload)),
            Transport::Icmp => (icmp::protocol_for(to.ip()), payload),
        };
        Some(build::whole(&Ip::new(from.ip(), to.ip(), protocol), message))
    }

    /// Where a flow belongs that starts out in `base`, if that can be told yet.
    pub(super) fn place(&self, seen: &Seen, base: VifId, lookups: &Lookups) -> Option<VifId> {
        let (name, packet) = (LazyCell::new(|| self.name_of(seen)), OnceCell::new());
        let vif =
            self.catalog.sort(base, self.visitors[&seen.berth.guest.get()].terms.serial, |matcher| match matcher {
                Matcher::Words(matching) => self.accepts(matching, seen, name.as_deref(), lookups),
                &Matcher::Program(image) => {
                    let packet = packet.get_or_init(|| self.first_packet(seen));
                    packet.as_ref().is_some_and(|packet| self.store.accepts(image, packet, &mut [0; 16]))
                }
            });
        packet.get().is_none_or(Option::is_some).then_some(vif)
    }

    pub(super) fn sort_new_flows(&mut self) {
        // Under rules, a lookup at an unknown resolver comes to us too.
        if self.visitors.values().any(|visitor| visitor.terms.sorted != 0) || self.stamps.is_some() {
            self.sort_flows(|seen| seen.berth.unsorted.get(), None);
        }
    }

    /// Notes whose the flows are that were there before their capture.
    pub(super) fn find_processes(&mut self) {
        let flowing: BTreeSet<_> = self.state.berths().map(|berth| berth.guest.get()).collect();
        for guest in flowing {
            if let Some(visitor) = self.visitors.get_mut(&guest).filter(|visitor| visitor.captured) {
                let found = visitor.census.everything();
                self.sort_flows(|seen| seen.berth.guest.get() == guest, Some((guest, found)));
            }
        }
    }

    /// `moved` has the sockets of a guest whose places may have changed.
    fn sort_flows(&mut self, chosen: impl Fn(&Seen) -> bool, mut moved: Option<(GuestId, Found)>) {
        let (lookups, mut searches, mut sorted) = (Lookups::default(), HashMap::new(), Vec::<Sorted>::new());
        let attached: HashMap<_, _> = self.attachments().map(|(_, row)| ((row.guest, row.tag), row)).collect();
        let sockets: HashMap<_, _> = attached.values().map(|row| ((row.guest, row.socket), row)).collect();
        let divided: HashSet<_> = attached.values().map(|row| row.guest).collect();
        for seen in flows(self.state).filter(chosen) {
            let (berth, guest) = (seen.berth, seen.berth.guest.get());
            let wanted = |visitor: &&mut Visitor| visitor.terms.sorted != 0 || berth.unsorted.get();
            let Some(visitor) = self.visitors.get_mut(&guest).filter(wanted) else {
                continue;
            };
            let (mut pid, mut tag, new) = (berth.pid.get(), berth.tag.get(), berth.unsorted.get());
            let found = match &mut moved {
                _ if new && (visitor.settings.pids || visitor.captured || divided.contains(&guest)) => {
                    Some(searches.entry(guest).or_default())
                }
                Some((whose, found)) if *whose == guest => Some(found),
                _ => None,
            };
            if let Some(found) = found {
                let census = &mut visitor.census;
                let claimant = (new && !seen.inbound).then(|| census.claimant(&seen.ends())).flatten();
                let mut holders = claimant.map_or_else(|| census.holders(found, &seen.ends()), |holder| vec![holder]);
                pid = if pid == 0 { holders.first().map_or(0, |holder| holder.pid) } else { pid };

                // The server's place counts if the client has none of its own.
                if seen.internal && divided.contains(&guest) {
                    holders.extend(
                        census.holders(
                            found,
                            &Ends { protocol: seen.protocol, local: seen.remote, peer: Some(seen.local) },
                        ),
                    );
                }
                let of_socket = |holder: &Holder| sockets.get(&(guest, holder.inode)).copied();
                let of_process = |holder: &Holder| attached.get(&(guest, holder.tag)).filter(|row| row.socket == 0);
                // A connection keeps the place of its listener, or of a socket that has been closed.
                let kept = attached.get(&(guest, tag)).filter(|row| row.socket != 0 || holders.is_empty());
                let row = holders.iter().find_map(of_socket).or(kept).or_else(|| holders.iter().find_map(of_process));
                tag = row.map_or(0, |row| row.tag);
                visitor.name_process(pid);
            }
            let base = attached.get(&(guest, tag)).map_or(visitor.terms.vif, |row| row.vif);
            let Some(vif) = self.place(&seen, base, &lookups) else { continue };
            if new || (vif, pid, tag) != (berth.vif.get(), berth.pid.get(), berth.tag.get()) {
                sorted.push((seen.flow, vif.0, pid, tag));
            }
        }
        for batch in sorted.chunks(BATCH) {
            let _ = orders::give(&Order::Sort(batch.to_vec()));
        }
    }

    /// Brings every guest and flow level with a tree whose matches, attachments or need
    /// for packets have changed.
    pub(super) fn rearrange(&mut self, moved: Option<(GuestId, Found)>) -> Result<(), String> {
        let mut detours = Vec::new();
        self.known_outlets = self.outlets().count();
        let gated = self.catalog.guarded.iter().filter(|(_, guards)| guards.has_gates()).map(|(vif, _)| vif);
        let needy: Vec<_> = self.catalog.impaired.iter().chain(gated).copied().chain(self.served_vifs()).collect();
        for guest in self.visitors.keys().copied().collect::<Vec<_>>() {
            let terms = self.visitors[&guest].terms;
            let attached = self.attachments().filter(|(_, row)| row.guest == guest).map(|(_, row)| row.vif);
            let mut bases: BTreeSet<VifId> = attached.collect();
            let divided = !bases.is_empty();
            bases.insert(terms.vif);
            let reached = |&vif: &VifId| bases.iter().any(|&base| self.catalog.can_reach(base, terms.serial, vif));
            let captured =
                self.captures().any(|subject| [0, terms.serial].contains(&subject.guest) && reached(&subject.vif()));
            let sorted = divided
                || captured
                || self.visitors[&guest].settings.pids
                || self.catalog.matchers(terms.vif).next().is_some()
                || self.catalog.lodging(terms.vif, terms.serial).is_some();
            detours.push((guest, captured || needy.iter().any(reached)));
            self.visitors.entry(guest).and_modify(|visitor| {
                visitor.captured = captured;
                visitor.amend(|terms| terms.sorted = sorted.into());
            });
        }
        // From here on, the worker hands us each new flow. So none is missed below.
        let _ = orders::give(&Order::Sync);
        self.sort_flows(|_| true, moved);
        self.review_handed();
        let mut outcome = Ok(());
        for (guest, wanted) in detours {
            outcome = outcome.and(self.visitors.get_mut(&guest).map_or(Ok(()), |visitor| visitor.divert(wanted)));
        }
        outcome
    }

    pub(super) fn kill(&mut self, caller: Caller, top: VifId, matching: Option<&str>) -> Result<usize, String> {
        self.may_use(caller, top)?;
        let matching: Option<Match> = matching.map(str::parse).transpose()?;
        let (lookups, state) = (Lookups::default(), self.state);
        let ending = |seen: &Seen| match seen.flow {
            FlowRef::Stream(id, _) => state.flows[id].phase.get() == Phase::REFUSED,
            FlowRef::Conversation(id, _) => state.conversations[id].is_closed(),
        };
        let is_chosen = |controller: &Controller, seen: &Seen| {
            let (guest, vif) = (seen.berth.guest.get(), seen.berth.vif.get());
            let theirs = controller.may_watch(caller, guest)
                || (matches!(caller, Caller::User(_)) && controller.may_use(caller, vif).is_ok());
            let accepted = |matching| controller.accepts(matching, seen, controller.name_of(seen).as_deref(), &lookups);
            controller.visitors.contains_key(&guest)
                && theirs
                && controller.catalog.is_within(vif, top)
                && matching.as_ref().is_none_or(accepted)
        };
        let handed = self.kill_handed(is_chosen);
        let chosen = flows(state).filter(|seen| !ending(seen) && is_chosen(self, seen));
        let chosen: Vec<_> = chosen.map(|seen| seen.flow).collect();
        for batch in chosen.chunks(BATCH) {
            let _ = orders::give(&Order::Kill(batch.to_vec()));
        }
        Ok(chosen.len() + handed)
    }
}
