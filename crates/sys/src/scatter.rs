//! Frames that lie in pieces in a machine's memory. It may change them at any time, so only the kernel reads and writes them.

use crate::datagram::blank_header;
use crate::fd::check;
use crate::{Fd, Result};
use vm_memory::VolatileSlice;

/// Room for the list of one frame's pieces, kept between calls.
#[derive(Default)]
pub struct Scatter(Vec<libc::iovec>);

impl Scatter {
    fn describe<'a>(&mut self, head: libc::iovec, rest: impl Iterator<Item = VolatileSlice<'a>>) -> libc::msghdr {
        let piece =
            |part: VolatileSlice| libc::iovec { iov_base: part.ptr_guard_mut().as_ptr().cast(), iov_len: part.len() };
        self.0.clear();
        self.0.push(head);
        self.0.extend(rest.map(piece));
        let mut header = blank_header().msg_hdr;
        (header.msg_iov, header.msg_iovlen) = (self.0.as_mut_ptr(), self.0.len() as _);
        header
    }

    /// Sends `head` and then `rest`, as one message.
    pub fn send<'a>(
        &mut self,
        socket: Fd,
        head: &[u8],
        rest: impl Iterator<Item = VolatileSlice<'a>>,
    ) -> Result<usize> {
        let header =
            self.describe(libc::iovec { iov_base: head.as_ptr().cast_mut().cast(), iov_len: head.len() }, rest);
        // SAFETY: the kernel only reads the pieces, and each stays mapped for 'a.
        check(unsafe { libc::sendmsg(socket.0, &raw const header, libc::MSG_DONTWAIT) })
    }

    /// Receives one message into `head` and then `rest`.
    pub fn receive<'a>(
        &mut self,
        socket: Fd,
        head: &mut [u8],
        rest: impl Iterator<Item = VolatileSlice<'a>>,
    ) -> Result<usize> {
        let mut header = self.describe(libc::iovec { iov_base: head.as_mut_ptr().cast(), iov_len: head.len() }, rest);
        // SAFETY: the kernel writes at most the pieces; each stays mapped for 'a, and no reference points into them.
        check(unsafe { libc::recvmsg(socket.0, &raw mut header, libc::MSG_DONTWAIT) })
    }
}
