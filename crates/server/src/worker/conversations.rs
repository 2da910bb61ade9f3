//! What we know of the datagrams between one port and one peer.
//!
//! It serves listings and lets a reply leave from the address that was asked. Datagrams
//! flow without it, so when the table is full, an old entry makes way.

use super::Worker;
use crate::state::{Conversation, Protocol, Slots, State};
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Result};
use netweir_tree::{Direction, VifId, add};
use netweir_wire::template::Template;
use netweir_wire::{Ip, UDP};
use rustc_hash::{FxHashMap, FxHashSet};

type Key = (Protocol, Endpoint, Endpoint);

pub struct Conversations {
    slots: Slots,
    /// By port and peer.
    index: FxHashMap<(u32, Endpoint), u32>,
    by_port: FxHashMap<u32, FxHashSet<u32>>,
    templates: FxHashMap<u32, Template>,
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
            by_port: FxHashMap::default(),
            templates: FxHashMap::default(),
            last_up: None,
            hand: 0,
        };
        state.conversations.rows().filter(|(_, talk)| talk.is_live()).for_each(|(id, talk)| all.insert(id, talk));
        all
    }

    fn insert(&mut self, id: u32, talk: &Conversation) {
        self.index.insert((talk.port.get(), talk.remote.get()), id);
        self.by_port.entry(talk.port.get()).or_default().insert(id);
    }

    pub fn find(&self, port: u32, remote: Endpoint) -> Option<u32> {
        self.index.get(&(port, remote)).copied()
    }
}

impl Worker {
    /// For a datagram from the guest.
    pub(super) fn conversation_up(
        &mut self,
        protocol: Protocol,
        guest: Endpoint,
        remote: Endpoint,
        local: bool,
    ) -> Result<u32> {
        let key = (protocol, guest, remote);
        if let Some((_, id)) = self.conversations.last_up.filter(|last| self.remedies.cache && last.0 == key) {
            return Ok(self.touch(id));
        }
        let on = |&port: &u32| {
            let talk = self.conversations.find(port, remote)?;
            self.state.ports[port].covers(guest.ip()).then_some(talk)
        };
        let id = match self.ports.numbered(protocol, guest.port()).iter().find_map(on) {
            Some(id) => id,
            None => {
                let port = self.port_for(protocol, guest, remote, local)?;
                self.add_conversation(port, guest, remote, local, false)?
            }
        };
        if !self.state.conversations[id].inbound.get() {
            self.readdress(id, guest);
        }
        self.conversations.last_up = Some((key, id));
        Ok(self.touch(id))
    }

    /// For a datagram from `remote` that asked for the host's address `asked`.
    pub(super) fn conversation_down(&mut self, port: u32, remote: Endpoint, asked: std::net::IpAddr) -> Result<u32> {
        let id = match self.conversations.find(port, remote) {
            Some(id) if !self.state.conversations[id].inbound.get() => id,
            Some(id) => {
                self.readdress(id, self.guest_address(port, asked));
                id
            }
            None => self.add_conversation(
                port,
                self.guest_address(port, asked),
                remote,
                self.state.is_local(remote.ip()),
                true,
            )?,
        };
        self.state.conversations[id].asked.set(Endpoint::new(asked, 0));
        Ok(self.touch(id))
    }

    fn readdress(&mut self, id: u32, guest: Endpoint) {
        if self.state.conversations[id].guest.replace(guest) != guest {
            self.conversations.templates.remove(&id);
        }
    }

    fn touch(&self, id: u32) -> u32 {
        let talk = &self.state.conversations[id];
        talk.last_used.set(self.now);
        self.state.ports[talk.port.get()].last_used.set(self.now);
        id
    }

    fn add_conversation(
        &mut self,
        port: u32,
        guest: Endpoint,
        remote: Endpoint,
        local: bool,
        inbound: bool,
    ) -> Result<u32> {
        let table = &self.state.conversations;
        let id = self.conversations.slots.take(table).or_else(|| {
            self.evict();
            self.conversations.slots.take(table)
        });
        let id = id.ok_or(Errno::NOBUFS)?;
        let talk = &table[id];
        talk.bytes.iter().for_each(|bytes| bytes.set(0));
        talk.port.set(port);
        talk.vif.set(VifId::ROOT);
        talk.protocol.set(self.state.ports[port].protocol.get());
        talk.guest.set(guest);
        talk.remote.set(remote);
        talk.asked.set(guest);
        talk.local.set(local);
        talk.inbound.set(inbound);
        talk.unsegmented.set(false);
        commit(&talk.live, 1);
        self.conversations.insert(id, talk);
        Ok(id)
    }

    fn is_waiting(&self, id: u32) -> bool {
        self.lanes.iter().any(|lane| lane.backlog.holds(id))
    }

    fn evict(&mut self) {
        let rows = self.state.conversations.used();
        for _ in 0..rows {
            self.conversations.hand = (self.conversations.hand + 1) % rows;
            let id = self.conversations.hand;
            // One used in this turn may have datagrams in the batch at hand.
            if self.state.conversations[id].last_used.get() < self.now && !self.is_waiting(id) {
                return self.end_conversation(id);
            }
        }
    }

    fn end_conversation(&mut self, id: u32) {
        let talk = &self.state.conversations[id];
        for lane in &mut self.lanes {
            lane.path.count_drops(lane.backlog.take(u64::MAX, id, 0).1);
        }
        let total = self.ledger.row(talk.host_key());
        commit(&talk.live, 0);
        total.bytes.iter().zip(talk.bytes()).for_each(|(sum, bytes)| add(sum, bytes));
        let all = &mut self.conversations;
        all.index.remove(&(talk.port.get(), talk.remote.get()));
        all.by_port.get_mut(&talk.port.get()).map(|ids| ids.remove(&id));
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
        self.conversations
            .by_port
            .get(&port)
            .is_some_and(|ids| ids.iter().any(|&id| self.lanes[Direction::Up].backlog.holds(id)))
    }

    /// The headers of this conversation's frames to the guest.
    pub(super) fn template(&mut self, id: u32) -> Template {
        let talk = &self.state.conversations[id];
        let (guest, remote) = (talk.guest.get(), talk.remote.get());
        let make = || Template::new(talk.device(), &Ip::new(remote.ip(), guest.ip(), UDP), remote.port(), guest.port());
        if self.remedies.template { *self.conversations.templates.entry(id).or_insert_with(make) } else { make() }
    }
}
