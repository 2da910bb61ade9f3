//! The latest guests and flows, for clients that want events.
//!
//! Nothing is kept until one has asked. Events are numbered from the clock's reading at that time,
//! so a client that asks from a number of an earlier controller's learns that it has missed some.

use super::Controller;
use super::rights::Caller;
use super::visitors::Visitor;
use crate::handed::Handed;
use crate::state::Birth;
use netweir_control::Transport;
use netweir_control::protocol::{Event, Events, Guest, NewFlow};
use std::collections::VecDeque;

const KEPT: usize = 8192;

struct Entry {
    /// The guest's serial number and its user.
    whose: (u32, u32),
    /// `None` stands for flows that the worker has forgotten.
    event: Option<Event>,
}

pub struct Chronicle {
    /// The number of the first entry.
    first: u64,
    entries: VecDeque<Entry>,
    /// How many of the worker's births have been taken.
    births: u64,
}

impl Chronicle {
    fn push(&mut self, visitor: Option<&Visitor>, event: Option<Event>) {
        if self.entries.len() == KEPT {
            self.entries.pop_front();
            self.first += 1;
        }
        let whose = visitor.map_or((0, 0), |visitor| (visitor.terms.serial, visitor.terms.user));
        self.entries.push_back(Entry { whose, event });
    }
}

impl Controller {
    /// For a guest that is among the visitors, or has just been.
    pub(super) fn chronicle_guest(&self, visitor: &Visitor, event: fn(Guest) -> Event) {
        if let Some(chronicle) = &mut *self.chronicle.borrow_mut() {
            chronicle.push(Some(visitor), Some(event(self.describe_guest(visitor))));
        }
    }

    /// For a connection that a guest has made on the socket path. The worker has seen those of clients.
    pub(super) fn chronicle_handed(&self, row: &Handed) {
        if let Some(chronicle) = &mut *self.chronicle.borrow_mut() {
            let flow = self.describe_handed(row);
            let event = NewFlow {
                guest: flow.guest,
                pid: flow.pid,
                vif: flow.vif,
                protocol: Transport::Tcp,
                local: flow.local,
                remote: flow.remote,
                host: None,
                inbound: row.is_mirror(),
            };
            chronicle.push(self.visitors.get(&row.guest), Some(Event::Flow(event)));
        }
    }

    /// Takes the worker's births, which must be done while their guests are still known.
    pub(super) fn chronicle_flows(&self) {
        let Some(chronicle) = &mut *self.chronicle.borrow_mut() else { return };
        let (births, end) = (&self.state.births, self.state.births.count());
        // The one before the oldest leaves a gap.
        for number in chronicle.births.max(births.oldest().saturating_sub(1))..end {
            let Some(birth) = births.get(number) else {
                chronicle.push(None, None);
                continue;
            };
            if let Some(visitor) = self.visitors.values().find(|visitor| visitor.terms.serial == birth.guest) {
                chronicle.push(Some(visitor), Some(Event::Flow(self.describe_birth(visitor, &birth))));
            }
        }
        chronicle.births = end;
    }

    fn describe_birth(&self, visitor: &Visitor, birth: &Birth) -> NewFlow {
        let berth = match birth.is_stream {
            0 => self.state.conversations.get(birth.row).map(|talk| &talk.berth),
            _ => self.state.flows.get(birth.row).map(|flow| &flow.berth),
        };
        let berth = berth.filter(|berth| berth.generation.get() == birth.generation);
        NewFlow {
            guest: visitor.settings.name.clone(),
            pid: berth.map(|berth| berth.pid.get()).filter(|&pid| pid != 0),
            vif: self.spell(berth.map_or(visitor.terms.vif, |berth| berth.vif.get())),
            protocol: birth.protocol.transport(),
            local: birth.local.address(),
            remote: birth.remote.address(),
            host: birth.name.checked_sub(1).and_then(|row| self.state.names.get(row)).map(|name| name.text()),
            inbound: birth.inbound != 0,
        }
    }

    pub(super) fn events(&mut self, caller: Caller, from: Option<u64>) -> Events {
        self.chronicle_flows();
        let (maker, births) = (self.maker(caller), self.state.births.count());
        let fresh = || Chronicle { first: netweir_sys::now(), entries: VecDeque::new(), births };
        let chronicle = self.chronicle.get_mut().get_or_insert_with(fresh);
        self.policies.chronicled.set(true);

        let next = chronicle.first + chronicle.entries.len() as u64;
        let from = from.unwrap_or(next);
        let skipped = usize::try_from(from.saturating_sub(chronicle.first)).unwrap_or(KEPT);
        let entries = || chronicle.entries.iter().skip(skipped);
        let may_see = |entry: &&Entry| match caller {
            Caller::Owner(_) => true,
            Caller::User(peer) => entry.whose.1 == peer.user,
            Caller::Guest(..) => Some(entry.whose.0) == maker,
        };
        Events {
            events: entries().filter(may_see).filter_map(|entry| entry.event.clone()).collect(),
            next,
            missed: from < chronicle.first || entries().any(|entry| entry.event.is_none()),
        }
    }
}
