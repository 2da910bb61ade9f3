//! The rings of captures and diversions. A client that is slow loses copies, and holds up nothing.

use super::diversions::Diverted;
use super::timers::Timer;
use super::token::Token;
use super::watch::{Chain, Tag};
use super::{EPOLL, Worker};
use crate::state::{GuestId, Outlet, State, Subject};
use netweir_flow::commit;
use netweir_ring::Ring;
use netweir_ring::packet::Note;
use netweir_sys::{Errno, Fd, Result, epoll};
use netweir_tree::{Direction, MILLISECOND, VifId};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::SystemTime;
use zerocopy::IntoBytes;

/// A capture's reader is woken once this part of its ring is used, or after this long.
const FULL_ENOUGH: usize = 16;
const LONGEST_NAP: u64 = 10 * MILLISECOND;

pub struct Open {
    pub outward: Ring,
    /// A diversion's.
    pub inward: Option<Ring>,
    pub diverted: Diverted,
}

impl Open {
    fn map([outward, inward]: [Fd; 2]) -> Result<Open> {
        let inward = inward.is_some().then(|| Ring::open(inward)).transpose()?;
        Ok(Open { outward: Ring::open(outward)?, inward, diverted: Diverted::default() })
    }
}

/// By row.
pub type Outlets = BTreeMap<u32, Open>;

pub fn map_all(state: &State) -> Outlets {
    let live = state.outlets.rows().filter(|(_, outlet)| outlet.is_live());
    live.filter_map(|(row, outlet)| Some((row, Open::map(outlet.rings.get()).ok()?))).collect()
}

fn has_hung_up(outlet: &Outlet) -> bool {
    outlet.socket.get().poll(0, 0) != 0
}

impl Worker {
    fn outlets_of(&self, vif: VifId, diverts: bool) -> impl Iterator<Item = u32> {
        let fits = move |outlet: &Outlet| outlet.subject.get().vif() == vif && outlet.diverts.get() == diverts;
        self.outlets.keys().copied().filter(move |&row| fits(&self.state.outlets[row]))
    }

    pub(super) fn captures_of(&self, vif: VifId) -> impl Iterator<Item = u32> {
        self.outlets_of(vif, false)
    }

    pub(super) fn diversion_of(&self, vif: VifId) -> Option<u32> {
        self.outlets_of(vif, true).next()
    }

    pub(super) fn open_outlet(&mut self, subject: Subject, mut fds: Vec<OwnedFd>) -> Result<()> {
        let (table, socket) = (&self.state.outlets, fds.pop().filter(|_| !fds.is_empty()).ok_or(Errno::MFILE)?);
        let (identity, diverts) = (rustix::fs::fstat(&socket)?.st_ino, fds.len() == 2);
        if table.rows().any(|(_, outlet)| outlet.identity.get() == identity) {
            return Ok(());
        }
        if let Some(row) = self.diversion_of(subject.vif()).filter(|_| diverts) {
            has_hung_up(&table[row]).then(|| self.close_outlet(row)).ok_or(Errno::BUSY)?;
        }
        let vacant = table.rows().find(|(_, outlet)| !outlet.is_live()).map(|(row, _)| row);
        let row = vacant.or_else(|| table.push(|_| {})).ok_or(Errno::NOBUFS)?;
        let rings = [0, 1].map(|index| fds.get(index).map_or(Fd::NONE, Fd::of));
        self.outlets.insert(row, Open::map(rings)?);
        let outlet = &table[row];
        outlet.subject.set(subject);
        outlet.socket.set(socket.into());
        outlet.rings.set(rings);
        outlet.diverts.set(diverts);
        fds.into_iter().for_each(std::mem::forget);
        commit(&outlet.identity, identity);
        self.watch_outlet(row);
        self.forget_chains();
        Ok(())
    }

    pub(super) fn watch_outlet(&mut self, row: u32) {
        let outlet = &self.state.outlets[row];
        super::recovery::watch_again(
            outlet.socket.get(),
            epoll::IN | epoll::PEER_CLOSED | epoll::EDGE,
            Token::Outlet(row),
        );
        // A predecessor may have died owing the client a wake-up, or us a turn.
        let _ = outlet.socket.get().send(&[0], libc::MSG_DONTWAIT);
        if outlet.diverts.get() {
            self.timers.set(self.now, Timer::Returns(row));
        }
    }

    pub(super) fn outlet_event(&mut self, row: u32, flags: u32) {
        self.take_returns(row);
        if flags & (epoll::PEER_CLOSED | epoll::HANGUP | epoll::ERROR) != 0 && self.outlets.contains_key(&row) {
            // What a program wrote before it ended goes on.
            (0..1024).find(|_| !self.take_returns(row));
            self.close_outlet(row);
        }
    }

    pub(super) fn close_outlet(&mut self, row: u32) {
        let outlet = &self.state.outlets[row];
        EPOLL.remove(outlet.socket.get());
        // The controller, or a process just forked, may have a copy.
        let _ = outlet.socket.get().shutdown(libc::SHUT_RDWR);
        commit(&outlet.identity, 0);
        outlet.descriptors().for_each(Fd::close);
        self.outlets.remove(&row);
        self.forget_chains();
        self.news = true;
    }

    /// Closes those whose VIF has gone, and those that cannot be mapped.
    pub(super) fn close_stale_outlets(&mut self) {
        for (row, outlet) in self.state.outlets.rows().filter(|(_, outlet)| outlet.is_live()) {
            let subject = outlet.subject.get();
            if self.policies.vifs[subject.row].get().serial != subject.serial || !self.outlets.contains_key(&row) {
                self.close_outlet(row);
            }
        }
    }

    pub(super) fn close_outlets_of(&mut self, guest: GuestId) {
        let serial = self.serial_of(guest);
        for (row, outlet) in self.state.outlets.rows() {
            if outlet.is_live() && outlet.subject.get().guest == serial {
                self.close_outlet(row);
            }
        }
    }

    /// The head of a record. Its path, its reason and its frame follow.
    pub(super) fn note_for(&self, chain: &Chain, tag: Tag, direction: Direction, reason: &str) -> Note {
        Note {
            time: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos().try_into().unwrap_or(0)),
            pid: tag.pid,
            path_size: chain.path.len().try_into().unwrap_or(0),
            reason_size: reason.len().try_into().unwrap_or(0),
            down: direction as u8,
            command: if tag.pid == 0 { [0; 16] } else { self.policies.command_of(tag.pid) },
        }
    }

    /// `reason` is empty for a packet that passes.
    pub(super) fn capture(&mut self, chain: &Chain, tag: Tag, direction: Direction, reason: &str, frame: &[u8]) {
        for &row in &chain.captures {
            let (subject, Some(open)) = (self.state.outlets[row].subject.get(), self.outlets.get(&row)) else {
                continue;
            };
            if ![0, self.serial_of(tag.guest)].contains(&subject.guest)
                || !self.watch.store.accepts(subject.image(), frame, &mut [0; 16])
            {
                continue;
            }
            let note = self.note_for(chain, tag, direction, reason);
            if !open.outward.push(&[note.as_bytes(), chain.path.as_bytes(), reason.as_bytes(), frame]) {
                open.outward.count_drop();
            }
            self.meter.copied(frame.len());
            if open.outward.used() >= open.outward.size() / FULL_ENOUGH {
                self.wake_client(row);
            }
            self.timers.set(self.now + LONGEST_NAP, Timer::Captures);
        }
    }

    fn wake_client(&self, row: u32) {
        if self.outlets.get(&row).is_some_and(|open| open.outward.must_wake()) {
            let _ = self.state.outlets[row].socket.get().send(&[0], libc::MSG_DONTWAIT);
        }
    }

    /// Those that have something to read: the programs of diversions, or the readers of captures.
    pub(super) fn wake_clients(&self, diversions: bool) {
        self.outlets
            .iter()
            .filter(|(_, open)| open.inward.is_some() == diversions)
            .for_each(|(&row, _)| self.wake_client(row));
    }
}
