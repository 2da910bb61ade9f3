//! Descriptors: blank sockets from the porter, and room in the table from the shelf.

use super::Worker;
use crate::roster::Roster;
use crate::state::{MOST_FLOWS, Phase};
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
/// How many sockets go on the shelf each time that the table is nearly full.
const SHELVED_AT_ONCE: usize = 16;

pub struct Supply {
    roster: &'static Roster,
    /// Unused sockets, and how many to fetch next, by namespace and IP version.
    blanks: [[(Vec<Fd>, u32); 2]; 2],
    /// Flows and ports together.
    quota: usize,
    /// The kernel gives out the lowest free number, so one this high means a full table.
    crowded_from: i32,
    crowded: bool,
    /// The next flow to consider for the shelf.
    hand: u32,
}

impl Supply {
    pub fn new(roster: &'static Roster) -> Supply {
        let limit = getrlimit(Resource::Nofile).current.and_then(|limit| i32::try_from(limit).ok()).unwrap_or(i32::MAX);
        let quota = usize::try_from(limit - (limit / 2).min(1024)).unwrap_or(0).min(MOST_FLOWS);
        Supply {
            roster,
            blanks: Default::default(),
            quota,
            crowded_from: limit - (limit / 8).min(256),
            crowded: false,
            hand: 0,
        }
    }

    pub fn quota(&self) -> usize {
        self.quota
    }

    /// Learns of a new descriptor.
    pub fn note(&mut self, fd: Fd) -> Fd {
        self.crowded |= fd.0 >= self.crowded_from;
        fd
    }

    /// A TCP socket in the guest's namespace if `local`, and else in the relay's.
    pub fn blank(&mut self, local: bool, v6: bool) -> Result<Fd> {
        let (blanks, count) = &mut self.blanks[usize::from(local)][usize::from(v6)];
        if blanks.is_empty() {
            *count = (*count * 2).clamp(1, 32);
            let errand = porter::Errand { number: now(), local: local.into(), v6: v6.into(), count: *count };
            blanks.extend(run_errand(self.roster, fixed::TO_PORTER, errand, &[])?.into_iter().map(Fd::from));
        }
        let socket = blanks.pop().ok_or(Errno::NOBUFS)?;
        Ok(self.note(socket))
    }

    pub fn ask_shelf(&self, action: u32, flow: u32, sockets: &[Fd]) -> Result<Vec<OwnedFd>> {
        if !self.roster.shelf_started.is_set() {
            self.roster.shelf_wanted.set(true);
            self.roster.wake_keeper();
        }
        run_errand(self.roster, fixed::TO_SHELF, shelf::Errand { number: now(), action, flow }, sockets)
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
    /// Moves some guest-side sockets to the shelf if the table is nearly full. Call it
    /// between flows: it takes each victim in hand.
    pub(super) fn make_room(&mut self) {
        if !std::mem::take(&mut self.supply.crowded) {
            return;
        }
        let rows = self.state.flows.used();
        let mut shelved = 0;
        for _ in 0..rows {
            self.supply.hand = (self.supply.hand + 1) % rows;
            let flow = &self.state.flows[self.supply.hand];
            if flow.phase.get() == Phase::OPEN && flow.socket(Side::Guest).is_some() {
                shelved += 1;
                if self.shelve(self.supply.hand).is_err() || shelved == SHELVED_AT_ONCE {
                    break;
                }
            }
        }
        commit(&self.state.journal.flow, 0);
    }

    /// The socket's epoll entry lives on, because the shelf keeps the socket open.
    fn shelve(&mut self, id: u32) -> Result<()> {
        let flow = self.take_in_hand(id);
        let socket = flow.socket(Side::Guest);
        if !flow.on_shelf.get() {
            self.set_trigger(id, false);
            self.supply.ask_shelf(shelf::PUT, id, &[socket])?;
            flow.on_shelf.set(true);
        }
        commit(&flow.sockets[Side::Guest as usize], Fd::NONE);
        socket.close();
        add(&self.state.counters.shelved, 1);
        Ok(())
    }

    /// Makes sure that we have an open flow's guest socket. If the shelf has lost it,
    /// the flow is reset, and this is false.
    pub(super) fn unshelve(&mut self, id: u32) -> bool {
        let flow = &self.state.flows[id];
        if !flow.socket(Side::Guest).is_some() {
            self.make_room();
            self.take_in_hand(id);
            match self.supply.ask_shelf(shelf::GET, id, &[]).map(|mut sockets| sockets.pop()) {
                Ok(Some(socket)) => commit(&flow.sockets[Side::Guest as usize], self.supply.note(socket.into())),
                _ => self.reset(id),
            }
        }
        flow.is_live()
    }
}
