//! Readiness events, fetched straight into a mapping so that they outlive the fetcher.

use crate::fd::check;
use crate::{Fd, Result};
use std::cell::Cell;
use zerocopy::FromBytes;

pub const IN: u32 = libc::EPOLLIN as u32;
pub const OUT: u32 = libc::EPOLLOUT as u32;
pub const URGENT: u32 = libc::EPOLLPRI as u32;
pub const ERROR: u32 = libc::EPOLLERR as u32;
pub const HANGUP: u32 = libc::EPOLLHUP as u32;
pub const PEER_CLOSED: u32 = libc::EPOLLRDHUP as u32;
pub const EDGE: u32 = libc::EPOLLET as u32;

/// The kernel's `struct epoll_event`.
#[derive(Clone, Copy, Default, FromBytes)]
#[cfg_attr(target_arch = "x86_64", repr(C, packed))]
#[cfg_attr(not(target_arch = "x86_64"), repr(C))]
pub struct Event {
    pub flags: u32,
    pub token: u64,
}

#[derive(Clone, Copy)]
pub struct Epoll(pub Fd);

impl Epoll {
    pub fn add(self, fd: Fd, flags: u32, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, Event { flags, token })
    }

    pub fn modify(self, fd: Fd, flags: u32, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, Event { flags, token })
    }

    pub fn remove(self, fd: Fd) {
        let _ = self.control(libc::EPOLL_CTL_DEL, fd, Event::default());
    }

    fn control(self, operation: i32, fd: Fd, mut event: Event) -> Result<()> {
        // SAFETY: `Event` has the kernel's layout.
        check(unsafe { libc::epoll_ctl(self.0.0, operation, fd.0, (&raw mut event).cast()) }).map(drop)
    }

    /// Waits at most `nanoseconds`, or for ever, and returns how many events came.
    pub fn wait(self, events: &[Cell<Event>], nanoseconds: Option<u64>) -> usize {
        let time = nanoseconds.map(|ns| [(ns / 1_000_000_000) as i64, (ns % 1_000_000_000) as i64]);
        let time = time.as_ref().map_or(std::ptr::null(), |time| time.as_ptr());
        let (place, most) = (events.as_ptr(), events.len() as libc::c_int);
        // SAFETY: the kernel writes at most `most` events, into cells; `time` is
        // null or a 64-bit timespec; there is no signal mask.
        check(unsafe { libc::syscall(libc::SYS_epoll_pwait2, self.0.0, place, most, time, 0usize, 0usize) })
            .unwrap_or(0)
    }
}
