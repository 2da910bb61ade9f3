//! A buffer in a mapping that, like a pipe, always knows how much it holds.
//!
//! A short message is cheaper to copy than to splice. But the count that `read` returns
//! dies with the caller, whereas `recvmmsg` and `sendmmsg` store theirs in memory.

use crate::fd::check;
use crate::{Fd, Result};
use std::cell::Cell;
use zerocopy::{FromBytes, transmute};

pub const SIZE: usize = 8192;

/// The kernel's `struct mmsghdr`. Its pointers mean nothing outside one call.
#[derive(FromBytes)]
#[repr(C)]
struct Slip {
    header: Cell<[u64; 7]>,
    /// How much the call moved, and, in the padding, where it began. One store sets both.
    progress: Cell<u64>,
}

const _: () = assert!(size_of::<Slip>() == size_of::<libc::mmsghdr>());

impl Slip {
    fn end(&self) -> usize {
        let [moved, start]: [u32; 2] = transmute!(self.progress.get());
        moved as usize + start as usize
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Tray {
    filled: Slip,
    drained: Slip,
    bytes: Cell<[u8; SIZE]>,
}

impl Tray {
    pub fn clear(&self) {
        self.filled.progress.set(0);
        self.drained.progress.set(0);
    }

    pub fn unread(&self) -> usize {
        self.filled.end().saturating_sub(self.drained.end())
    }

    /// Reads from a socket into a cleared tray.
    pub fn fill(&self, socket: Fd, most: usize) -> Result<usize> {
        self.call(libc::SYS_recvmmsg, socket, &self.filled, 0..most)
    }

    /// Writes what is left, or some of it.
    pub fn drain(&self, socket: Fd) -> Result<usize> {
        self.call(libc::SYS_sendmmsg, socket, &self.drained, self.drained.end()..self.filled.end())
    }

    fn call(&self, number: libc::c_long, socket: Fd, slip: &Slip, range: std::ops::Range<usize>) -> Result<usize> {
        let (start, end) = (range.start.min(SIZE), range.end.min(SIZE));
        let base = self.bytes.as_ptr().cast::<u8>().wrapping_add(start);
        let part = libc::iovec { iov_base: base.cast(), iov_len: end.saturating_sub(start) };
        slip.header.set([0, 0, (&raw const part).expose_provenance() as u64, 1, 0, 0, 0]);
        slip.progress.set(transmute!([0, start as u32]));
        // SAFETY: one header, made of cells, whose one part lies within `bytes`; no timeout.
        check(unsafe { libc::syscall(number, socket.0, std::ptr::from_ref(slip), 1, libc::MSG_NOSIGNAL, 0usize) })?;
        Ok(slip.end() - start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use zerocopy::FromZeros;

    #[test]
    fn it_knows_what_it_holds_without_the_calls_results() {
        let (mut peer, ours) = UnixStream::pair().unwrap();
        let tray = Tray::new_zeroed();
        peer.write_all(b"message").unwrap();
        tray.fill(Fd::of(&ours), 4).unwrap();
        assert_eq!(tray.unread(), 4);
        tray.drain(Fd::of(&ours)).unwrap();
        assert_eq!(tray.unread(), 0);
        let mut echoed = [0; 9];
        assert_eq!((peer.read(&mut echoed).unwrap(), &echoed[..4]), (4, &b"mess"[..]));
    }
}
