//! Putting one socket in another's place, so that the program cannot tell.

use super::caller::Entry;
use super::options::{self, Values};
use super::{Case, Home, blank};
use crate::controller::Controller;
use crate::porter::Place;
use netweir_sys::epoll::{self, Epoll, Event};
use netweir_sys::{Errno, Fd, Result};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::{fcntl_dupfd_cloexec, fcntl_getfd, fcntl_setfd};
use std::cell::Cell;
use std::collections::hash_map;
use std::os::fd::OwnedFd;

const UNSEEN: &str = "its process cannot be looked into";

/// An entry is known by its file and by the number that its maker had for it. So that the program
/// can change and remove it, we have the socket under the program's number for a moment.
fn enter(entry: &Entry, socket: Fd, number: i32) -> Result<()> {
    let (place, aside) = (Fd(number), |fd: Fd| fcntl_dupfd_cloexec(fd, number + 1));
    let epoll = aside(Fd::of(&entry.epoll))?;
    let ours = fcntl_getfd(place).ok().map(|flags| aside(place).map(|kept| (kept, flags))).transpose()?;
    let outcome = socket.copy_to(place).and_then(|()| Epoll(Fd::of(&epoll)).add(place, entry.events, entry.data));
    match ours {
        Some((kept, flags)) => Fd::of(&kept).copy_to(place).and_then(|()| fcntl_setfd(place, flags))?,
        None => netweir_sys::close_range(number, number),
    }
    outcome
}

impl Controller {
    /// Gives `new` what the program has set on the case's socket, or on its listener.
    pub(super) fn carry_options(&mut self, case: &Case, new: Fd) -> Result<()> {
        if self.handover.baselines.len() > 4 * crate::state::MOST_GUESTS {
            self.handover.baselines.clear();
        }
        let baseline = match self.handover.baselines.entry((case.network, case.v6)) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let fresh = if case.network == self.network {
                    super::connecting::host_socket(case.v6)
                } else {
                    blank(case.guest, Place::PLAIN, case.v6)
                };
                place.insert(Values::of(Fd::of(&fresh?), case.v6))
            }
        };
        options::carry(case.socket(), baseline, new)
    }

    /// Afterwards the case is about `new`. An error says why it is not.
    pub(super) fn swap(&mut self, case: &mut Case, new: OwnedFd) -> std::result::Result<(), &'static str> {
        let (socket, number) = (Fd::of(&new), case.number());
        let inode = rustix::fs::fstat(&case.copy).map_err(|_| UNSEEN)?.st_ino;
        fcntl_getfl(&case.copy).and_then(|flags| fcntl_setfl(socket, flags)).map_err(|_| "its flags")?;
        let close_on_exec = case.thread.closes_on_exec(number).ok_or(UNSEEN)?;
        for entry in self.handover.callers.entries(&case.thread, number, inode).ok_or(UNSEEN)? {
            enter(&entry, socket, number).map_err(|_| "its place in epoll")?;
        }
        // Nothing says how many descriptors a socket has. But an idle one is always ready, until the last is closed.
        let probe = self.probe().map_err(|_| UNSEEN)?;
        probe.add(case.socket(), epoll::OUT | libc::EPOLLONESHOT.cast_unsigned(), inode).map_err(|_| "it is shared")?;
        case.call.replace(case.calls, number, socket, close_on_exec).map_err(|_| UNSEEN)?;
        drop(std::mem::replace(&mut case.copy, new));
        let events = [(); 8].map(|()| Cell::new(Event::default()));
        let lives = events[..probe.wait(&events, Some(0))].iter().any(|event| { event.get().token } == inode);
        // Its other descriptors must stay the same socket as this one.
        let wanted = lives && case.home == Home::Own;
        let Some(old) = wanted.then(|| self.visitors[&case.guest].census.find(case.thread.pid, inode)).flatten() else {
            return Ok(());
        };
        case.call.replace(case.calls, number, Fd::of(&old), close_on_exec).map_err(|_| UNSEEN)?;
        case.copy = old;
        Err("it is shared")
    }

    fn probe(&mut self) -> Result<Epoll> {
        let probe = self
            .handover
            .probe
            .take()
            .map_or_else(|| rustix::event::epoll::create(rustix::event::epoll::CreateFlags::CLOEXEC), Ok)?;
        Ok(Epoll(Fd::of(self.handover.probe.insert(probe))))
    }

    /// A socket of the host's that has failed or been disconnected is never used again: the program gets one of its own.
    pub(super) fn take_back(&mut self, case: &mut Case) -> Result<()> {
        let new = blank(case.guest, Place::PLAIN, case.v6)?;
        let _ = self.carry_options(case, Fd::of(&new));
        self.swap(case, new).map_err(|_| Errno::NOBUFS)?;
        (case.home, case.network) = (Home::Own, self.visitors[&case.guest].terms.network);
        Ok(())
    }
}
