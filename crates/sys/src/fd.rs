//! Descriptors as plain numbers, and the count of system calls.

use crate::{Errno, Result};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use zerocopy::FromBytes;

static CALLS: AtomicU64 = AtomicU64::new(0);

/// How many system calls this process has made through this crate.
pub fn calls() -> u64 {
    CALLS.load(Relaxed)
}

/// Counts one system call and decodes its result.
pub(crate) fn check<T: TryInto<usize>>(result: T) -> Result<usize> {
    // One thread: no locked increment on the packet path.
    CALLS.store(CALLS.load(Relaxed) + 1, Relaxed);
    result.try_into().map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// A descriptor that a record in a mapping owns, so that it outlives the
/// process that opened it. Nothing closes it but [`Fd::close`].
///
/// Zero means "none": a server's standard input is `/dev/null`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes)]
#[repr(transparent)]
pub struct Fd(pub i32);

impl Fd {
    pub const NONE: Fd = Fd(0);

    pub(crate) fn opened<T: TryInto<usize>>(result: T) -> Result<Fd> {
        check(result).map(|fd| Fd(fd as i32))
    }

    /// The number of a descriptor that its owner keeps open.
    pub fn of(fd: &impl AsFd) -> Fd {
        Fd(fd.as_fd().as_raw_fd())
    }

    pub fn is_some(self) -> bool {
        self.0 > 0
    }

    pub fn close(self) {
        if self.is_some() {
            // SAFETY: takes no memory; the caller's record was the only owner.
            let _ = check(unsafe { libc::close(self.0) });
        }
    }

    pub fn is_open(self) -> bool {
        // SAFETY: F_GETFD takes no memory.
        check(unsafe { libc::fcntl(self.0, libc::F_GETFD) }).is_ok()
    }

    /// Whether some process has asked for its signals.
    pub fn has_owner(self) -> bool {
        // SAFETY: F_GETOWN takes no memory.
        unsafe { libc::fcntl(self.0, libc::F_GETOWN) != 0 }
    }

    /// Makes `target` a copy of this descriptor that survives `exec`.
    pub fn copy_to(self, target: Fd) -> Result<()> {
        // SAFETY: takes no memory; the caller gives up whatever `target` was.
        check(unsafe { libc::dup2(self.0, target.0) }).map(drop)
    }

    pub fn write(self, bytes: &[u8]) -> Result<usize> {
        // SAFETY: the kernel reads at most the slice.
        check(unsafe { libc::write(self.0, bytes.as_ptr().cast(), bytes.len()) })
    }

    pub fn read(self, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: the kernel writes at most the slice.
        check(unsafe { libc::read(self.0, buffer.as_mut_ptr().cast(), buffer.len()) })
    }

    /// Reads straight into a mapping, where the bytes outlive this process.
    pub fn read_into<T: FromBytes>(self, place: &std::cell::Cell<T>) -> Result<usize> {
        // SAFETY: the kernel writes at most the cell, and any bytes are a valid `T`.
        check(unsafe { libc::read(self.0, place.as_ptr().cast(), size_of::<T>()) })
    }

    /// Bytes waiting in a socket or a pipe.
    pub fn unread(self) -> Result<usize> {
        self.ask(libc::FIONREAD as _)
    }

    /// For requests that write one `int`.
    pub(crate) fn ask(self, request: u32) -> Result<usize> {
        let mut value: libc::c_int = 0;
        // SAFETY: every request passed within this crate writes one `int`.
        check(unsafe { libc::ioctl(self.0, request as _, &raw mut value) })?;
        Ok(value.max(0) as usize)
    }

    /// Which of `events` (`POLLIN`...) come true within `milliseconds`; -1 waits for ever.
    pub fn poll(self, events: i16, milliseconds: i32) -> i16 {
        let mut entry = libc::pollfd { fd: self.0, events, revents: 0 };
        // SAFETY: one entry, which outlives the call.
        let _ = check(unsafe { libc::poll(&raw mut entry, 1, milliseconds) });
        entry.revents
    }
}

impl From<OwnedFd> for Fd {
    fn from(fd: OwnedFd) -> Fd {
        Fd(fd.into_raw_fd())
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: never -1; a number that is not open only makes calls fail with EBADF.
        unsafe { BorrowedFd::borrow_raw(if self.0 < 0 { i32::MAX } else { self.0 }) }
    }
}

/// Closes `first..=last`. No `OwnedFd` in that range may be used or dropped afterwards.
pub fn close_range(first: i32, last: i32) {
    if first <= last {
        // SAFETY: takes no memory.
        let _ = check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) });
    }
}

/// A non-blocking pipe as (read, write), grown to `size` if the user's allowance permits.
pub fn pipe(size: Option<usize>) -> Result<[Fd; 2]> {
    let mut ends = [0; 2];
    // SAFETY: the kernel writes two `int`s.
    check(unsafe { libc::pipe2(ends.as_mut_ptr(), libc::O_NONBLOCK) })?;
    if let Some(size) = size {
        // SAFETY: F_SETPIPE_SZ takes no memory.
        let _ = check(unsafe { libc::fcntl(ends[0], libc::F_SETPIPE_SZ, size as libc::c_int) });
    }
    Ok(ends.map(Fd))
}

/// Moves up to `most` bytes between a socket and a pipe, by reference.
pub fn splice(from: Fd, to: Fd, most: usize) -> Result<usize> {
    let none = std::ptr::null_mut();
    // SAFETY: null offsets are allowed; no other memory is passed.
    check(unsafe { libc::splice(from.0, none, to.0, none, most, libc::SPLICE_F_NONBLOCK) })
}
