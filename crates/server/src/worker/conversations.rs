//! What we know of the datagrams between one port and one peer.
//!
//! It serves listings and lets a reply leave from the address that was asked. Datagrams
//! flow without it, so when the table is full, an old entry makes way.

use super::Worker;
use crate::state::{Conversation, GuestId, Protocol, Slots, State, Verdict};
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Result};
use netweir_tree::{Direction, add};
use netweir_wire::template::Template;
use netweir_wire::{Ip, UDP};
use rustc_hash::{FxHashMap, FxHashSet};

/// The guest's end, or the client's, comes first.
pub type Key = (GuestId, Protocol, Endpoint, Endpoint);

fn key_of(talk: &Conversation) -> Key {
    (talk.guest_id(), talk.protocol.get(), talk.guest.get(), talk.remote.get())
}

pub struct Conversations {
    slots: Slots,
    /// By port and peer.
    index: FxHashMap<(u32, Endpoint), u32>,
    /// The aliased ones again, by the peer as the host knows it.
    real: FxHashMap<(u32, Endpoint), u32>,
    by_port: FxHashMap<u32, FxHashSet<u32>>,
    internal: FxHashMap<Key, u32>,
    templates: FxHashMap<u32, Template>,
    /// How many each guest has.
    counts: FxHashMap<GuestId, u32>,
    /// The last one that the guest sent on, by its protocol and addresses.
    last_up: Option<(Key, u32)>,
    /// The next to consider for eviction.
    hand: u32,
}

impl Conversations {
    pub fn new(state: &State) -> Conversations {
        let mut all = Conversations {
            slots: Slots::scan(&state.conversations, Conversation::is_live),
            index: FxHashMap::default(),
            real: FxHashMap::default(),
            by_port: FxHashMap::default(),
            internal: FxHashMap::default(),
            templates: FxHashMap::default(),
            counts: FxHashMap::default(),
            last_up: None,
            hand: 0,
        };
        state.conversations.rows().filter(|(_, talk)| talk.is_live()).for_each(|(id, _)| all.insert(state, id));
        all
    }

    fn insert(&mut self, state: &State, id: u32) {
        let talk = &state.conversations[id];
        *self.counts.entry(talk.guest_id()).or_default() += 1;
        if talk.internal.get() {
            self.internal.insert(key_of(talk), id);
            return;
        }
        self.index.insert((talk.port.get(), talk.remote.get()), id);
        if talk.aliased.get() {
            self.real.insert((talk.port.get(), state.real_peer(id)), id);
        }
        self.by_port.entry(talk.port.get()).or_default().insert(id);
    }

    pub fn find_internal(&self, key: Key) -> Option<u32> {
        self.internal.get(&key).copied()
    }

    pub fn internal_of(&self, guest: GuestId) -> impl Iterator<Item = u32> {
        self.internal.iter().filter(move |(key, _)| key.0 == guest).map(|(_, &id)| id)
    }

    /// By the peer as the host knows it.
    pub fn find_real(&self, port: u32, peer: Endpoint) -> Option<u32> {
        self.real.get(&(port, peer)).copied().or_else(|| self.find(port, peer))
    }

    pub fn find(&self, port: u32, remote: Endpoint) -> Option<u32> {
        self.index.get(&(port, remote)).copied()
    }
}

impl Worker {
    /// For a datagram from the guest.
    pub(super) fn conversation_up(&mut self, key @ (whose, protocol, guest, remote): Key, local: bool) -> Result<u32> {
        if let Some((_, id)) = self.conversations.last_up.filter(|last| self.remedies.cache && last.0 == key) {
            return Ok(self.touch(id));
        }
        let on = |&port: &u32| {
            let talk = self.conversations.find(port, remote)?;
            self.state.ports[port].covers(guest.ip()).then_some(talk)
        };
        let id = match self.ports.numbered(whose, protocol, guest.port()).iter().find_map(on) {
            Some(id) => id,
            None => {
                let nowhere = if local { Errno::CONNREFUSED } else { Errno::NETUNREACH };
                let real = self.outside(whose, protocol, remote, local).ok_or(nowhere)?;
                let port = self.port_for(whose, protocol, guest, real, self.state.guest(whose).is_local(real.ip()))?;
                self.add_conversation(key, Some((port, real)), local, false)?
            }
        };
        if !self.state.conversations[id].inbound.get() {
            self.readdress(id, guest);
        }
        self.conversations.last_up = Some((key, id));
        Ok(self.touch(id))
    }

    /// For a datagram from the guest that has been given another destination.
    pub(super) fn conversation_towards(&mut self, key @ (guest, _, from, to): Key) -> Option<u32> {
        let local = match self.layout(guest) {
            Some(_) => to.ip().is_loopback(),
            None => self.state.guest(guest).is_local(to.ip()),
        };
        (local || !self.is_forged(from.ip(), to.ip())).then(|| self.conversation_up(key, local).ok())?
    }

    /// For a datagram from `peer` that asked for the host's address `asked`.
    pub(super) fn conversation_down(&mut self, port: u32, peer: Endpoint, asked: std::net::IpAddr) -> Result<u32> {
        let id = match self.conversations.find_real(port, peer) {
            Some(id) if !self.state.conversations[id].inbound.get() => id,
            Some(id) => {
                self.readdress(id, self.guest_address(port, asked));
                id
            }
            None => {
                let (whose, protocol) = (self.state.ports[port].guest_id.get(), self.state.ports[port].protocol.get());
                let (own, near) = (self.guest_address(port, asked), !self.state.ports[port].origin.get().is_mapping());
                let (remote, local) = self.present(whose, own.ip(), peer, near);
                // Two peers that look alike to the guest cannot both be answered.
                if self.conversations.find(port, remote).is_some() {
                    return Err(Errno::ADDRINUSE);
                }
                self.add_conversation((whose, protocol, own, remote), Some((port, peer)), local, true)?
            }
        };
        self.state.conversations[id].asked.set(Endpoint::new(asked, 0));
        Ok(self.touch(id))
    }

    fn readdress(&mut self, id: u32, guest: Endpoint) {
        if self.state.conversations[id].guest.replace(guest) != guest {
            self.conversations.templates.remove(&id);
        }
    }

    pub(super) fn touch(&self, id: u32) -> u32 {
        let talk = &self.state.conversations[id];
        talk.last_used.set(self.now);
        if !talk.internal.get() {
            self.state.ports[talk.port.get()].last_used.set(self.now);
        }
        id
    }

    /// Unless it is `local`, it is with another guest.
    pub(super) fn add_internal(&mut self, key: Key, local: bool, inbound: bool) -> Result<u32> {
        self.add_conversation(key, None, local, inbound).map(|id| self.touch(id))
    }

    /// `port` comes with the peer as the host knows it.
    fn add_conversation(&mut self, key: Key, port: Option<(u32, Endpoint)>, local: bool, inbound: bool) -> Result<u32> {
        let (table, (whose, protocol, guest, remote)) = (&self.state.conversations, key);
        let id = self.conversations.slots.take(table).or_else(|| {
            self.evict();
            self.conversations.slots.take(table)
        });
        let id = id.ok_or(Errno::NOBUFS)?;
        let talk = &table[id];
        self.moor(&talk.berth, whose, crate::state::Birth::new(id, false, protocol, [guest, remote], inbound));
        talk.bytes.iter().for_each(|bytes| bytes.set(0));
        talk.port.set(port.map_or(0, |(port, _)| port));
        let alias = port.map(|(_, real)| real).filter(|&real| real != remote);
        talk.aliased.set(alias.inspect(|&real| self.state.peers[id as usize].set(real)).is_some());
        talk.protocol.set(protocol);
        talk.guest.set(guest);
        talk.remote.set(remote);
        talk.asked.set(guest);
        talk.local.set(local);
        talk.inbound.set(inbound);
        talk.internal.set(port.is_none());
        talk.closed.iter().chain([&talk.unsegmented, &talk.killed]).for_each(|flag| flag.set(false));
        commit(&talk.live, 1);
        self.conversations.insert(self.state, id);
        Ok(id)
    }

    pub(super) fn is_waiting(&self, id: u32) -> bool {
        let backlogs = &self.guests[self.state.conversations[id].guest_id()].backlog;
        backlogs.iter().any(|backlog| backlog.holds(id)) || self.parcels.holds(id) || self.plugins_hold(id)
    }

    /// Forgets one of the guest that has most.
    fn evict(&mut self) {
        let rows = self.state.conversations.used();
        let greediest = self.conversations.counts.iter().max_by_key(|(_, count)| **count).map(|(guest, _)| *guest);
        for _ in 0..rows {
            self.conversations.hand = (self.conversations.hand + 1) % rows;
            let (id, talk) = (self.conversations.hand, &self.state.conversations[self.conversations.hand]);
            let connected = talk.protocol.get() == Protocol::TCP && !talk.is_closed();
            // One used in this turn may have datagrams in the batch at hand.
            let in_use = connected || talk.last_used.get() >= self.now || self.is_waiting(id);
            if Some(talk.guest_id()) == greediest && !in_use {
                return self.end_conversation(id);
            }
        }
    }

    pub(super) fn end_conversation(&mut self, id: u32) {
        let talk = &self.state.conversations[id];
        for direction in Direction::BOTH {
            let (_, dropped) = self.guests[talk.guest_id()].backlog[direction].take(u64::MAX, id, 0);
            self.tree[direction].count_drops(talk.vif(), dropped);
        }
        self.discard_parcels(id);
        // A peer that was refused all along is no host of the guest's.
        let unmet = talk.bytes() == [0; 2] && [Verdict::REFUSE, Verdict::LOOKUPS].contains(&talk.berth.verdict.get());
        let total = if unmet { None } else { self.ledger.row(talk.guest_id(), talk.host_key()) };
        commit(&talk.live, 0);
        total.inspect(|total| total.bytes.iter().zip(talk.bytes()).for_each(|(sum, bytes)| add(sum, bytes)));
        let all = &mut self.conversations;
        if talk.internal.get() {
            all.internal.remove(&key_of(talk));
        } else {
            all.index.remove(&(talk.port.get(), talk.remote.get()));
            let real = (talk.port.get(), self.state.real_peer(id));
            if all.real.get(&real) == Some(&id) {
                all.real.remove(&real);
            }
            all.by_port.get_mut(&talk.port.get()).map(|ids| ids.remove(&id));
        }
        all.counts.entry(talk.guest_id()).and_modify(|count| *count -= 1);
        all.templates.remove(&id);
        all.last_up = None;
        all.slots.give_back(id);
    }

    pub(super) fn end_conversations(&mut self, port: u32) {
        for id in self.conversations.by_port.remove(&port).unwrap_or_default() {
            self.end_conversation(id);
        }
    }

    /// Whether datagrams from the guest still wait to leave by this port.
    pub(super) fn has_backlog(&self, port: u32) -> bool {
        let backlog = &self.guests[self.state.ports[port].guest_id.get()].backlog[Direction::Up];
        self.conversations.by_port.get(&port).is_some_and(|ids| {
            ids.iter().any(|&id| backlog.holds(id) || self.parcels.holds(id) || self.plugins_hold(id))
        })
    }

    /// The headers of this conversation's frames to the guest.
    pub(super) fn template(&mut self, id: u32) -> Template {
        let talk = &self.state.conversations[id];
        let (guest, remote) = (talk.guest.get(), talk.remote.get());
        let mac = self.mac(talk.guest_id(), talk.device());
        let make = || {
            Template::new(talk.device(), &Ip::new(remote.ip(), guest.ip(), UDP), remote.port(), guest.port())
                .addressed_to(mac)
        };
        if self.remedies.template { *self.conversations.templates.entry(id).or_insert_with(make) } else { make() }
    }
}
