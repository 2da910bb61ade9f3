//! The state, as the control protocol shows it. The worker runs meanwhile, so
//! figures may be a moment apart.

use super::rights::{Caller, user_name};
use super::visitors::Visitor;
use super::{Controller, shapes, sorting};
use crate::orders::FlowRef;
use crate::roster::Role;
use crate::state::{self, GuestId, HostKey, Phase, State};
use netweir_control::ServerSettings;
use netweir_control::protocol::{Flow, Guest, Host, Lane, Layers, Place, Refusal, Server, Stats, Traffic, Vif};
use netweir_flow::stream::Side;
use netweir_tree::{Direction, MICROSECOND, VifId};
use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;

impl Controller {
    pub(super) fn describe_guest(&self, visitor: &Visitor) -> Guest {
        let Visitor { settings, terms, .. } = visitor;
        Guest { id: terms.serial, name: settings.name.clone(), pid: settings.pid, vif: self.spell(terms.vif) }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Visitor> {
        self.visitors.values().filter(|visitor| !self.state.guest(visitor.id).gone.get())
    }

    pub(super) fn describe_server(&self, caller: Caller) -> Server {
        let (roster, config) = (self.shared.roster, self.policies.config.get());
        let mut guests: Vec<_> = self.running().filter(|visitor| self.may_watch(caller, visitor.id)).collect();
        guests.sort_by_key(|visitor| visitor.terms.serial);
        let vifs: BTreeSet<_> = guests.iter().map(|visitor| visitor.terms.vif).chain([VifId::ROOT]).collect();
        Server {
            name: self.settings.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            socket: self.shared.socket.into(),
            keeper_pid: roster.pid(Role::Keeper),
            spare_pid: roster.pid(Role::Spare),
            worker_pid: roster.pid(Role::Worker),
            controller_pid: roster.pid(Role::Controller),
            porter_pid: roster.pid(Role::Porter),
            revision: netweir_control::protocol::REVISION,
            restarts: roster.restarts.get(),
            upgrades: roster.upgrades.get(),
            shared: self.settings.shared,
            config: (!config.is_empty()).then(|| std::ffi::OsStr::from_bytes(config.bytes()).into()),
            caller: if let Caller::Guest(guest, _) = caller {
                Some(self.describe_guest(&self.visitors[&guest]))
            } else {
                None
            },
            guests: guests.into_iter().map(|visitor| self.describe_guest(visitor)).collect(),
            vifs: self.describe_vifs(vifs),
        }
    }

    /// A guest sees the VIFs above it and those below, but not other guests' subdivisions.
    fn sight(&self, caller: Caller) -> impl Fn(&VifId) -> bool {
        let own = if let Caller::Guest(guest, peer) = caller { self.given_vif(guest, peer.pid) } else { VifId::ROOT };
        let maker = self.maker(caller);
        move |&vif| {
            let anothers = maker.is_some_and(|maker| ![0, maker].contains(&self.catalog.terms(vif).maker));
            (self.catalog.is_within(vif, own) && !anothers) || self.catalog.is_within(own, vif)
        }
    }

    pub(super) fn describe_tree(&self, caller: Caller, top: VifId) -> Vec<Vif> {
        let (mut listed, mut next, sees) = (Vec::new(), vec![top], self.sight(caller));
        while let Some(vif) = next.pop() {
            if sees(&vif) {
                listed.push(vif);
                next.extend(self.catalog.children(vif).rev());
            }
        }
        self.describe_vifs(listed)
    }

    pub(super) fn describe_place(&self, caller: Caller, vif: VifId, children: bool) -> Result<Place, String> {
        let sees = self.sight(caller);
        let unseen = || format!("there is no VIF {} that a guest may see", self.spell(vif));
        let children = self.catalog.children(vif).take_while(|_| children).filter(&sees);
        Ok(Place {
            vif: self.describe_vifs(Some(vif).filter(&sees)).pop().ok_or_else(unseen)?,
            user: self.catalog.terms(vif).owner,
            may_use: self.may_use(caller, vif).is_ok(),
            may_change: self.may_change(caller, vif).is_ok(),
            children: children.map(|child| self.catalog.terms(child).name.as_str().into()).collect(),
        })
    }

    fn describe_vifs(&self, vifs: impl IntoIterator<Item = VifId>) -> Vec<Vif> {
        let (mut flows, mut shown) = (HashMap::<VifId, u32>::new(), HashMap::new());
        for vif in self.state.berths().map(|berth| berth.vif.get()).chain(self.handed().map(|(_, row)| row.vif)) {
            *flows.entry(*shown.entry(vif).or_insert_with(|| self.catalog.shown(vif))).or_default() += 1;
        }
        let (mut owners, now) = (HashMap::new(), netweir_sys::now());
        let describe = |vif: VifId| {
            let (terms, stored) = (self.catalog.terms(vif), &self.state.vifs[vif.index()]);
            let [up, down] = Direction::BOTH.map(|direction| {
                let (policy, lane) = (shapes::describe(&terms, direction), &stored.lanes[direction]);
                // Until the worker has seen a new VIF, its row has an older one's counters.
                if stored.serial.get() != u64::from(terms.serial) {
                    return policy;
                }
                let (bytes, packets, drops) =
                    (lane.counters.bytes.get(), lane.counters.packets.get(), lane.counters.drops.get());
                Lane { bytes, packets, drops, queue_delay_us: lane.queue_delay(now) / MICROSECOND, ..policy }
            });
            let described = Vif {
                path: self.spell(vif),
                owner: owners.entry(terms.owner).or_insert_with(|| user_name(terms.owner)).clone(),
                matching: (!terms.matching.is_empty()).then(|| terms.matching.as_str().into()),
                guests: self.running().map(|visitor| u32::from(visitor.terms.vif == vif)).sum(),
                flows: flows.get(&vif).copied().unwrap_or(0),
                up,
                down,
                ..Vif::default()
            };
            self.with_guards(vif, described)
        };
        vifs.into_iter().map(describe).collect()
    }

    pub(super) fn describe_flows(&mut self, caller: Caller, top: VifId) -> Vec<Flow> {
        let (state, mut searches, mut paths, mut flows) = (self.state, HashMap::new(), HashMap::new(), Vec::new());
        for seen in sorting::flows(state) {
            let (guest, vif) = (seen.berth.guest.get(), seen.berth.vif.get());
            let path = paths.entry(vif).or_insert_with(|| self.catalog.is_within(vif, top).then(|| self.spell(vif)));
            let Some(vif) = path.clone().filter(|_| self.may_watch(caller, guest)) else { continue };
            let why = self.why_frames(&seen);
            let Some(visitor) = self.visitors.get_mut(&guest) else { continue };
            // Whoever has accepted a connection comes before the listener, whose pid was noted.
            let noted = Some(seen.berth.pid.get()).filter(|&pid| pid != 0);
            let holder = (noted.is_none() || seen.inbound).then(|| {
                let found = searches.entry(guest).or_insert_with(|| visitor.census.everything());
                visitor.census.holders(found, &seen.ends()).last().map(|holder| holder.pid)
            });
            let (state, [up_bytes, down_bytes]) = match seen.flow {
                FlowRef::Stream(id, _) => (stream_state(&state.flows[id]), state.flows[id].bytes()),
                FlowRef::Conversation(id, _) => {
                    let talk = &state.conversations[id];
                    let closed = talk.closed.iter().filter(|closed| closed.get()).count();
                    (["open", "half-closed", "closing"][closed], talk.bytes())
                }
            };
            flows.push(Flow {
                guest: visitor.settings.name.clone(),
                pid: holder.flatten().or(noted),
                vif,
                protocol: seen.protocol,
                local: seen.local.address(),
                remote: seen.remote.address(),
                path: "frames".into(),
                why,
                state: state.into(),
                up_bytes,
                down_bytes,
            });
        }
        let mut handed: Vec<_> = self
            .handed()
            .filter(|(_, row)| self.may_watch(caller, row.guest) && self.catalog.is_within(row.vif, top))
            .collect();
        handed.sort_by_key(|(index, _)| *index);
        flows.extend(handed.iter().map(|(_, row)| self.describe_handed(row)));
        flows
    }
}

fn stream_state(flow: &state::Flow) -> &'static str {
    match Side::BOTH.map(|side| flow.stream.from(side).is_over()) {
        _ if flow.phase.get() == Phase::REFUSED => "closing",
        _ if flow.phase.get() != Phase::OPEN => "connecting",
        _ if flow.stream.is_broken() => "closing",
        [false, false] => "open",
        [true, true] => "closing",
        _ => "half-closed",
    }
}

pub fn stats(state: &State, settings: &ServerSettings) -> Stats {
    let (counters, lanes) = (&state.counters, &state.vifs[0].lanes);
    let [flow, guest, uplink, tree, polling, asleep] = counters.layers.each_ref().map(Cell::get);
    Stats {
        name: settings.name.clone(),
        bytes: counters.bytes.get(),
        frames: counters.frames.get(),
        packets: lanes.iter().map(|lane| lane.counters.packets.get()).sum(),
        system_calls: counters.system_calls.get(),
        copied_bytes: counters.copied_bytes.get(),
        wakeups: counters.wakeups.get(),
        connections: counters.connections.get(),
        refused_over_quota: counters.refused_over_quota.get(),
        dropped_datagrams: lanes.iter().map(|lane| lane.counters.drops.get()).sum(),
        shelved: counters.shelved.get(),
        forged_frames: state.forged_frames.get(),
        malformed_frames: state.malformed_frames.get(),
        layers: Layers { flow, guest, uplink, tree, polling, asleep },
    }
}

pub fn traffic(state: &State, guest: GuestId) -> Traffic {
    // Before the figures, which are final if this is false.
    let (record, serial) = (state.guest(guest), state.guest(guest).serial.get());
    let draining = record.gone.get() && !record.drained.get();
    let names = state.names.rows().filter(|(_, name)| name.guest.get() == serial && !name.superseded.get());
    let names: HashMap<_, _> = names.map(|(_, name)| (name.address.get().ip(), name.text())).collect();
    let rows = || state.hosts.rows().filter(|(_, host)| host.guest.get() == serial);
    let address = |key: &HostKey| Some(key.endpoint.ip()).filter(|ip| !ip.is_unspecified());
    let name = |key: &HostKey| {
        address(key).map_or("(others)".into(), |ip| names.get(&ip).cloned().unwrap_or_else(|| ip.to_string()))
    };

    let ended = rows().map(|(_, host)| (host.key.get(), host.bytes.each_ref().map(Cell::get)));
    let streams = state
        .flows
        .rows()
        .filter(|(_, flow)| flow.phase.get() == Phase::OPEN && flow.guest_id() == guest)
        .map(|(_, flow)| (flow.host_key(), flow.bytes()));
    let talks = state
        .conversations
        .rows()
        .filter(|(_, talk)| talk.is_live() && talk.guest_id() == guest)
        .map(|(_, talk)| (talk.host_key(), talk.bytes()));
    let mut totals: HashMap<HostKey, [u64; 2]> = HashMap::new();
    for (key, [up, down]) in ended.chain(streams).chain(talks) {
        let total = totals.entry(key).or_default();
        *total = [total[0] + up, total[1] + down];
    }
    let host = |(key, [up_bytes, down_bytes]): (HostKey, [u64; 2])| Host {
        host: name(&key),
        address: address(&key),
        port: key.endpoint.port(),
        protocol: key.protocol.transport(),
        inbound: key.inbound != 0,
        up_bytes,
        down_bytes,
    };
    let mut hosts: Vec<_> = totals.into_iter().map(host).collect();
    hosts.sort_by_key(|host| {
        (std::cmp::Reverse(host.up_bytes + host.down_bytes), host.address, host.port, host.protocol)
    });

    let refusal = |(_, host): (u32, &state::Host)| {
        let (key, count) = (host.key.get(), host.refused.get());
        let (port, protocol) = (key.endpoint.port(), key.protocol.transport());
        (count != 0).then(|| Refusal {
            host: name(&key),
            port,
            protocol,
            reason: "quota".into(),
            count,
            lookup: false,
            rule: None,
            fails: false,
        })
    };
    let refusals = rows().filter_map(refusal).collect();
    super::notes::with_notes(
        state,
        serial,
        Traffic { hosts, refusals, draining, flows: record.flows.get(), ..Traffic::default() },
    )
}
