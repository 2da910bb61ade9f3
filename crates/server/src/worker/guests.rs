//! The guests that we serve: their arrival, their share of the server, and their leaving.

use super::token::Token;
use super::{EPOLL, Notice, Worker};
use crate::policy::{GuestTerms, Policies};
use crate::porter::Blank;
use crate::state::{GuestId, Handle, Handles, HostKey, Phase, Protocol, State};
use crate::uplinks::Sockets;
use netweir_control::Settings;
use netweir_flow::backlog::Backlog;
use netweir_flow::commit;
use netweir_flow::reassembly::Reassembly;
use netweir_flow::refusals::Refusals;
use netweir_flow::search::Searches;
use netweir_sys::{Errno, Fd, Result, epoll};
use netweir_tree::rules::RuleSet;
use netweir_tree::{Block, Direction, SECOND, add};
use netweir_wire::Device;
use netweir_wire::detour::Tap;
use rustc_hash::{FxHashMap, FxHashSet};
use std::os::fd::OwnedFd;

/// One guest's connections that are not yet open.
const MOST_HALF_OPEN: usize = 8192;
/// Beyond the longest delay of one VIF.
const LONGEST_LEAVING: u64 = 65 * SECOND;

/// A guest's caches.
#[derive(Default)]
pub struct Served {
    pub settings: Settings,
    pub terms: GuestTerms,
    pub uplink: Sockets,
    /// Unused sockets, and how many to fetch next.
    pub blanks: FxHashMap<Blank, (Vec<Fd>, u32)>,
    pub reassembly: Reassembly,
    pub refusals: Refusals,
    pub searches: Searches,
    /// Its ports whose listeners wake only for data.
    pub deferring: FxHashSet<u16>,
    /// The rule set of the hosts that are reached without the proxy.
    pub direct: Vec<u8>,
    pub backlog: [Backlog; 2],
    pub flows: usize,
    pub half_open: usize,
    pub ports: usize,
    /// What its parcels take up.
    pub parcel_bytes: usize,
    /// `weir run` is no longer there to ask for a report.
    pub alone: bool,
    /// When we first found packets that it had left behind.
    left_at: Option<u64>,
}

impl Served {
    fn new(policies: &Policies, guest: GuestId) -> Served {
        let (settings, terms) = (policies.settings_of(guest), policies.guests[guest.0].get());
        let direct = settings.proxy.as_ref().map_or(Vec::new(), |proxy| RuleSet::compile(&proxy.direct));
        Served { uplink: Sockets::new(&settings, terms.lowest_port), direct, settings, terms, ..Served::default() }
    }
}

pub struct Guests {
    all: Vec<Served>,
    present: Vec<GuestId>,
    /// Those of them that have gone.
    leaving: Vec<GuestId>,
}

impl Guests {
    pub fn new(state: &State, policies: &Policies) -> Guests {
        let present: Vec<_> =
            state.guests.rows().filter(|(_, guest)| guest.is_live()).map(|(id, _)| GuestId(id)).collect();
        let leaving = present.iter().copied().filter(|&guest| state.guest(guest).gone.get()).collect();
        let mut guests = Guests {
            all: state.guests.rows().map(|(id, _)| Served::new(policies, GuestId(id))).collect(),
            present,
            leaving,
        };
        for (_, flow) in state.flows.rows().filter(|(_, flow)| flow.is_live()) {
            guests[flow.guest_id()].flows += 1;
            guests[flow.guest_id()].half_open += usize::from(flow.phase.get() != Phase::OPEN);
        }
        for (_, port) in state.ports.rows().filter(|(_, port)| port.is_live()) {
            guests[port.guest_id.get()].ports += 1;
        }
        guests
    }

    pub fn count(&self) -> usize {
        self.present.len()
    }

    pub fn present(&self) -> impl Iterator<Item = GuestId> {
        self.present.iter().copied()
    }

    pub fn ids(&self) -> Vec<GuestId> {
        self.present.clone()
    }
}

impl std::ops::Index<GuestId> for Guests {
    type Output = Served;

    fn index(&self, guest: GuestId) -> &Served {
        &self.all[guest.0 as usize]
    }
}

impl std::ops::IndexMut<GuestId> for Guests {
    fn index_mut(&mut self, guest: GuestId) -> &mut Served {
        &mut self.all[guest.0 as usize]
    }
}

impl Worker {
    pub(super) fn welcome_guest(&mut self, guest: GuestId, fds: Vec<OwnedFd>) -> Result<()> {
        let record = self.state.guest(guest);
        if record.is_live() {
            return Ok(());
        }
        let served = Served::new(self.policies, guest);
        let expected = Handle::Calls as usize + usize::from(served.settings.supervised);
        self.make_room();
        if fds.len() != expected || self.flows.live() + self.ports.live() + 2 * Handle::COUNT > self.quota() {
            return Err(Errno::MFILE);
        }
        while self.state.guests.used() <= guest.0 {
            self.state.guests.push(|_| {}).ok_or(Errno::NOBUFS)?;
            self.guests.all.push(Served::default());
        }
        record.handles.set(Handles::default().with(Handle::Notices, fds));
        record.flows.set(0);
        record.gone.set(false);
        record.drained.set(false);
        record.told.set(0);
        record.addresses.truncate(0);
        let machine = &self.state.machines[guest.0 as usize];
        if served.settings.link.is_some() {
            machine.address.take();
            machine.dropped.iter().for_each(|count| count.set(0));
        }
        commit(&record.serial, served.terms.serial);
        self.guests[guest] = served;
        self.guests.present.push(guest);
        self.guests[guest].uplink.resolver = self.watch.resolution.resolvers.first().copied();
        self.watch_guest(guest);
        Ok(())
    }

    pub(super) fn take_taps(&mut self, guest: GuestId, fds: Vec<OwnedFd>) -> Result<()> {
        let record = self.state.guest(guest);
        if !record.fd(Handle::LoopbackTap).is_some() {
            let fds = Some(fds).filter(|fds| fds.len() == Tap::ALL.len()).ok_or(Errno::MFILE)?;
            commit(&record.handles, record.handles.get().with(Handle::RelayTap, fds));
        }
        self.watch_guest(guest);
        Ok(())
    }

    pub(super) fn watch_guest(&self, guest: GuestId) {
        let frames = [Device::Link, Device::Loopback].into_iter().flat_map(|device| {
            [
                (Handle::signals(device), epoll::IN, Token::Signals(guest, device)),
                (Handle::datagrams(device), epoll::IN, Token::Datagrams(guest, device)),
            ]
        });
        let taps = Tap::ALL.map(|tap| (Handle::tap(tap), epoll::IN, Token::Tap(guest, tap)));
        for (handle, flags, token) in frames.chain(taps).chain([(Handle::Notices, epoll::EDGE, Token::Notices(guest))])
        {
            let fd = self.state.guest(guest).fd(handle);
            if fd.is_some() {
                super::recovery::watch_again(fd, flags, token);
            }
        }
    }

    /// The most flows and ports of all guests together. Each needs one place in the table.
    pub(super) fn quota(&self) -> usize {
        self.descriptors().min(crate::state::MOST_FLOWS)
    }

    /// Whether a guest may have one more flow or port. On a shared server it may take only
    /// as many as it leaves, so that there is always room for another guest.
    pub(super) fn has_room(&self, guest: GuestId, inbound: bool) -> bool {
        let (quota, served) = (self.quota(), &self.guests[guest]);
        // Clients from outside must leave the guest room for connections of its own.
        let kept = if inbound { quota / 16 } else { 0 };
        let left = if self.settings.shared { served.flows + served.ports } else { 0 };
        self.flows.live() + self.ports.live() + kept + left < quota
    }

    /// [`Worker::has_room`], and if not, the refusal is counted.
    pub(super) fn within_quota(&mut self, guest: GuestId, key: HostKey) -> bool {
        let served = &self.guests[guest];
        let message = if !self.has_room(guest, key.inbound != 0) {
            let open = served.flows + served.ports;
            format!("has {open} connections and ports open; close some, or raise `ulimit -Hn`")
        } else if key.protocol == Protocol::TCP && served.half_open >= MOST_HALF_OPEN {
            format!("has {MOST_HALF_OPEN} that are not yet answered; open fewer at once")
        } else {
            return true;
        };
        add(&self.state.counters.refused_over_quota, 1);
        self.ledger.row(guest, key).inspect(|row| add(&row.refused, 1));
        self.tell_once(guest, Notice::Quota, &format!("refusing new connections: the command {message}"));
        false
    }

    /// Its last process has ended, or the one that attached it. What it wrote still leaves.
    pub(super) fn see_guest_off(&mut self, guest: GuestId) {
        self.read_waiting_frames(guest);
        for (id, port) in self.state.ports.rows() {
            if port.is_live() && port.guest_id.get() == guest {
                self.retire(id);
            }
        }
        if self.guests[guest].settings.link.is_some() {
            self.cut_connections(guest);
        }
        if !self.state.guest(guest).gone.get() {
            self.state.guest(guest).gone.set(true);
            self.guests.leaving.push(guest);
        }
        self.sweep_flows();
        self.tell_notes();
    }

    /// Drops the packets of departed guests that are blocked, or have had time enough.
    pub(super) fn sweep_leftovers(&mut self) {
        for guest in self.guests.leaving.clone() {
            let (held, served) = (self.plugins_hold_any_of(guest), &mut self.guests[guest]);
            if served.parcel_bytes == 0 && served.backlog[Direction::Up].is_empty() && !held {
                continue;
            }
            let overdue = self.now > *served.left_at.get_or_insert(self.now) + LONGEST_LEAVING && served.flows == 0;
            for (id, talk) in
                self.state.conversations.rows().filter(|(_, talk)| talk.is_live() && talk.guest_id() == guest)
            {
                if overdue || self.path(talk.vif(), Direction::Up).block != Block::NONE {
                    self.end_conversation(id);
                }
            }
            if overdue {
                self.drop_parcels(guest);
            }
            self.sweep_soon();
        }
    }

    /// Forgets the guests that have gone and left nothing to do.
    pub(super) fn dismiss_guests(&mut self) {
        for index in (0..self.guests.leaving.len()).rev() {
            let guest = self.guests.leaving[index];
            let served = &self.guests[guest];
            if served.flows == 0
                && served.parcel_bytes == 0
                && served.backlog[Direction::Up].is_empty()
                && !self.plugins_hold_any_of(guest)
                && !self.has_last_words(guest)
            {
                let alone = served.alone;
                self.close_outlets_of(guest);
                self.state.guest(guest).drained.set(true);
                if alone {
                    self.guests.leaving.swap_remove(index);
                    self.guests.present.retain(|&other| other != guest);
                    self.dismiss(guest);
                }
            } else {
                self.sweep_soon();
            }
        }
    }

    /// The last close of a packet socket sleeps for many milliseconds. It is never ours:
    /// the controller has copies.
    fn dismiss(&mut self, guest: GuestId) {
        let record = self.state.guest(guest);
        for (id, port) in self.state.ports.rows() {
            if port.is_live() && port.guest_id.get() == guest {
                self.close_port(id);
            }
        }
        for (id, talk) in self.state.conversations.rows() {
            if talk.is_live() && talk.guest_id() == guest {
                self.end_conversation(id);
            }
        }
        self.close_doors(guest);
        self.ledger.forget(guest);
        self.names.forget(record.serial.get());
        self.notes.forget(record.serial.get());
        self.lately.retain(|(tag, _)| tag.guest != guest);
        record.handles.get().open().for_each(|fd| EPOLL.remove(fd));
        commit(&record.serial, 0);
        record.handles.take().open().for_each(Fd::close);
        for (blanks, _) in std::mem::take(&mut self.guests[guest]).blanks.into_values() {
            self.supply.blanks -= blanks.len();
            blanks.into_iter().for_each(Fd::close);
        }
        self.news = true;
    }
}
