//! The state, as the control protocol shows it. The worker runs meanwhile, so
//! figures may be a moment apart.

use crate::keeper::Shared;
use crate::roster::Role;
use crate::state::{self, HostKey, Phase, Protocol, State};
use netweir_control::protocol::{Flow, Guest, Host, Lane, Layers, Refusal, Server, Stats, Traffic, Vif};
use netweir_control::{Rate, Settings};
use netweir_flow::Endpoint;
use netweir_flow::stream::Side;
use std::cell::Cell;
use std::collections::HashMap;

fn vif_path(settings: &Settings) -> String {
    format!("{}:/", settings.name)
}

pub fn server(shared: Shared, settings: &Settings) -> Server {
    let roster = shared.roster;
    let [up, down] = shared.state.vifs[0].lanes.each_ref().map(|lane| Lane {
        rate: Rate(lane.ceiling.rate()),
        bytes: lane.counters.bytes.get(),
        packets: lane.counters.packets.get(),
        drops: lane.counters.drops.get(),
        ..Lane::default()
    });
    let guest = Guest { id: 1, name: settings.name.clone(), pid: settings.pid, vif: vif_path(settings) };
    Server {
        name: settings.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        socket: shared.socket.into(),
        keeper_pid: roster.pid(Role::Keeper),
        spare_pid: roster.pid(Role::Spare),
        worker_pid: roster.pid(Role::Worker),
        controller_pid: roster.pid(Role::Controller),
        porter_pid: roster.pid(Role::Porter),
        restarts: roster.restarts.get(),
        upgrades: roster.upgrades.get(),
        guests: (!shared.state.guest_gone.get()).then_some(guest).into_iter().collect(),
        vifs: vec![Vif { path: vif_path(settings), up, down, ..Vif::default() }],
        shared: false,
        config: None,
        caller: None,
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

pub fn flows(state: &State, settings: &Settings) -> Vec<Flow> {
    let describe =
        |protocol: Protocol, local: Endpoint, remote: Endpoint, state: &str, [up_bytes, down_bytes]: [u64; 2]| Flow {
            guest: settings.name.clone(),
            pid: None,
            vif: vif_path(settings),
            protocol: protocol.transport(),
            local: local.address(),
            remote: remote.address(),
            path: "frames".into(),
            state: state.into(),
            up_bytes,
            down_bytes,
        };
    let streams = state.flows.rows().filter(|(_, flow)| flow.is_live());
    let streams = streams.map(|(_, flow)| {
        describe(Protocol::TCP, flow.guest.get(), flow.remote.get(), stream_state(flow), flow.bytes())
    });
    let talks = state.conversations.rows().filter(|(_, talk)| talk.is_live());
    streams
        .chain(
            talks.map(|(_, talk)| {
                describe(talk.protocol.get(), talk.guest.get(), talk.remote.get(), "open", talk.bytes())
            }),
        )
        .collect()
}

pub fn stats(state: &State, settings: &Settings) -> Stats {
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
        layers: Layers { flow, guest, uplink, tree, polling, asleep },
    }
}

pub fn traffic(state: &State) -> Traffic {
    // Before the figures, which are final if this is false.
    let draining = state.guest_gone.get() && !state.drained.get();
    let text = |name: &state::Name| String::from_utf8_lossy(&name.text.get()).trim_end_matches('\0').to_owned();
    let names: HashMap<_, _> = state.names.rows().map(|(_, name)| (name.address.get().ip(), text(name))).collect();
    let address = |key: &HostKey| Some(key.endpoint.ip()).filter(|ip| !ip.is_unspecified());
    let name = |key: &HostKey| {
        address(key).map_or("(others)".into(), |ip| names.get(&ip).cloned().unwrap_or_else(|| ip.to_string()))
    };

    let ended = state.hosts.rows().map(|(_, host)| (host.key.get(), host.bytes.each_ref().map(Cell::get)));
    let streams = state
        .flows
        .rows()
        .filter(|(_, flow)| flow.phase.get() == Phase::OPEN)
        .map(|(_, flow)| (flow.host_key(), flow.bytes()));
    let talks =
        state.conversations.rows().filter(|(_, talk)| talk.is_live()).map(|(_, talk)| (talk.host_key(), talk.bytes()));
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
        (count != 0).then(|| Refusal { host: name(&key), port, protocol, reason: "quota".into(), count })
    };
    Traffic { hosts, refusals: state.hosts.rows().filter_map(refusal).collect(), draining }
}
