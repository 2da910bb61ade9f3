//! Descriptors: blank sockets from the porter, and room in the table from the shelf.

use super::Worker;
use crate::porter::{Blank, Place};
use crate::roster::Roster;
use crate::state::{GuestId, Handle, MOST_FLOWS, Phase, Protocol, State};
use crate::uplinks::kind_of;
use crate::{fixed, porter, shelf};
use netweir_flow::commit;
use netweir_flow::stream::Side;
use netweir_sys::{Errno, Fd, Result, now, passing};
use netweir_tree::add;
use rustix::process::{Resource, getrlimit};
use std::os::fd::OwnedFd;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An errand that its process died over is sent again after this long.
const RESEND_MS: i32 = 50;
const RESENDS: usize = 100;
/// Descriptors that are not flows' or ports': the fixed ones, pipes, doors and blanks.
const RESERVED: usize = 640;

pub struct Supply {
    roster: &'static Roster,
    /// Unused sockets, of all guests.
    pub blanks: usize,
    /// Descriptors for flows and ports together, with one guest.
    quota: usize,
    /// Open flows whose guest socket is only on the shelf.
    pub away: usize,
    /// The next flow to consider for the shelf.
    hand: u32,
}

impl Supply {
    pub fn new(state: &State, roster: &'static Roster) -> Supply {
        let limit =
            getrlimit(Resource::Nofile).current.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
        let quota = (limit - RESERVED.min(limit / 2)).min(2 * MOST_FLOWS);
        let away = state.flows.rows().filter(|(_, flow)| flow.is_away()).count();
        Supply { roster, blanks: 0, quota, away, hand: 0 }
    }

    pub fn ask_shelf(&self, action: u32, flow: u32, sockets: &[Fd]) -> Result<Vec<OwnedFd>> {
        if !self.roster.shelf_started.is_set() {
            self.roster.shelf_wanted.set(true);
            self.roster.wake_keeper();
        }
        run_errand(self.roster, fixed::TO_SHELF, shelf::Errand { number: now(), action, flow }, sockets).inspect_err(
            |&errno| {
                if errno == Errno::TIMEDOUT {
                    self.roster.tell(
                        fixed::NOTICES,
                        "both shelf processes have died; the connections that they kept are reset",
                    );
                    self.roster.shelf_started.set(false);
                }
            },
        )
    }
}

/// Waits for the answer that repeats `errand`; others were meant for a predecessor.
fn run_errand<T>(roster: &Roster, channel: Fd, errand: T, sockets: &[Fd]) -> Result<Vec<OwnedFd>>
where
    T: Default + PartialEq + FromBytes + IntoBytes + Immutable,
{
    for _ in 0..RESENDS {
        if channel.poll(libc::POLLOUT, RESEND_MS) != 0 {
            passing::send(channel, errand.as_bytes(), sockets)?;
        }
        while channel.poll(libc::POLLIN, RESEND_MS) != 0 {
            let mut answer = T::default();
            let (_, fds) = passing::receive(channel, answer.as_mut_bytes())?;
            if answer == errand {
                return Ok(fds);
            }
        }
        roster.heartbeat.count();
    }
    Err(Errno::TIMEDOUT)
}

impl Worker {
    /// How many are left for flows and ports.
    pub(super) fn descriptors(&self) -> usize {
        let others = if self.settings.shared { self.guests.count() * Handle::COUNT + self.supply.blanks } else { 0 };
        self.supply.quota.saturating_sub(others)
    }

    /// A TCP socket in the guest's namespace if `local`, and else in the relay's.
    pub(super) fn guest_blank(&mut self, guest: GuestId, local: bool, v6: bool) -> Result<Fd> {
        self.blank_in(guest, if local { Place::GUEST } else { Place::RELAY }, v6)
    }

    pub(super) fn blank_in(&mut self, guest: GuestId, place: Place, v6: bool) -> Result<Fd> {
        let network = if place == Place::RELAY { Handle::RelayNamespace } else { Handle::GuestNamespace };
        let namespaces = [Handle::UserNamespace, network].map(|handle| self.state.guest(guest).fd(handle));
        self.fetch(guest, Blank { place, v6: v6.into(), kind: libc::SOCK_STREAM, protocol: 0 }, &namespaces)
    }

    /// A host socket of the guest's user, so that the host's firewall and its rules for ping see that user.
    pub(super) fn host_blank(&mut self, guest: GuestId, protocol: Protocol, v6: bool) -> Result<Fd> {
        let (kind, number) = kind_of(protocol, v6);
        if self.guests[guest].terms.foreign == 0 {
            return Fd::socket(v6, kind, number);
        }
        let blank = self.fetch(guest, Blank { place: Place::HOST, v6: v6.into(), kind, protocol: number }, &[]);
        blank.map_err(|errno| if protocol == Protocol::PING { Errno::ACCESS } else { errno })
    }

    fn fetch(&mut self, guest: GuestId, blank: Blank, namespaces: &[Fd]) -> Result<Fd> {
        let served = &mut self.guests[guest];
        let (blanks, count) = served.blanks.entry(blank).or_default();
        if blanks.is_empty() {
            *count = (*count * 2).clamp(1, 32);
            let errand = porter::Errand {
                number: now(),
                blank,
                count: *count,
                user: served.terms.user,
                group: served.terms.group,
            };
            blanks.extend(run_errand(self.roster, fixed::TO_PORTER, errand, namespaces)?.into_iter().map(Fd::from));
            self.supply.blanks += blanks.len();
        }
        blanks.pop().inspect(|_| self.supply.blanks -= 1).ok_or(Errno::NOBUFS)
    }

    /// Moves guest-side sockets to the shelf while the table is full. Call it between
    /// flows: it takes each victim in hand.
    pub(super) fn make_room(&mut self) {
        let rows = self.state.flows.used();
        for _ in 0..rows {
            if 2 * self.flows.live() + self.ports.live() < self.descriptors() + self.supply.away {
                break;
            }
            // Backwards, because a program that goes through its connections goes forwards.
            self.supply.hand = (self.supply.hand + rows - 1) % rows;
            let flow = &self.state.flows[self.supply.hand];
            if flow.phase.get() == Phase::OPEN && !flow.is_away() && self.shelve(self.supply.hand).is_err() {
                break;
            }
        }
        commit(&self.state.journal.flow, 0);
    }

    /// The socket's epoll entry lives on, because the shelf keeps the socket open.
    fn shelve(&mut self, id: u32) -> Result<()> {
        let flow = self.take_in_hand(id);
        let socket = flow.socket(Side::Guest);
        self.set_trigger(id, false);
        // Noted first, so that the shelf's copy is dropped in the end whatever happens now.
        flow.on_shelf.set(true);
        self.supply.ask_shelf(shelf::PUT, id, &[socket])?;
        commit(&flow.sockets[Side::Guest as usize], Fd::NONE);
        socket.close();
        self.supply.away += 1;
        add(&self.state.counters.shelved, 1);
        Ok(())
    }

    /// Makes sure that we have an open flow's guest socket. If the shelf has lost it,
    /// the flow is reset, and this is false.
    pub(super) fn unshelve(&mut self, id: u32) -> bool {
        let flow = &self.state.flows[id];
        if flow.is_away() {
            self.make_room();
            self.take_in_hand(id);
            match self.supply.ask_shelf(shelf::GET, id, &[]).map(|mut sockets| sockets.pop()) {
                Ok(Some(socket)) => {
                    commit(&flow.sockets[Side::Guest as usize], socket.into());
                    self.supply.away -= 1;
                }
                _ => self.reset(id),
            }
        }
        flow.is_live()
    }
}
