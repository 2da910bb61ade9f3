//! Messages with descriptors, over a Unix socket that keeps message boundaries.

use crate::fd::check;
use crate::{Errno, Fd, Result};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

/// The most descriptors in one message.
pub const MOST: usize = 32;

/// We send with these. All but the first do nothing here, and let a seccomp filter tell our calls from a command's.
pub const FLAGS: u32 = (libc::MSG_NOSIGNAL | libc::MSG_EOR | libc::MSG_CONFIRM) as u32;

pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
}

pub fn send(socket: Fd, message: &[u8], fds: &[Fd]) -> Result<()> {
    let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&fds)) {
        return Err(Errno::TOOMANYREFS);
    }
    check(0)?;
    rustix::net::sendmsg(socket, &[IoSlice::new(message)], &mut control, SendFlags::from_bits_retain(FLAGS)).map(drop)
}

/// Waits for a message; a length of zero means that the other end has gone.
/// The descriptors survive `exec`.
pub fn receive(socket: Fd, message: &mut [u8]) -> Result<(usize, Vec<OwnedFd>)> {
    receive_with(socket, message, RecvFlags::empty())
}

/// The next message, if there is one, with copies of its descriptors. It stays in the socket.
pub fn peek(socket: Fd, message: &mut [u8]) -> Result<(usize, Vec<OwnedFd>)> {
    receive_with(socket, message, RecvFlags::PEEK | RecvFlags::DONTWAIT)
}

fn receive_with(socket: Fd, message: &mut [u8], flags: RecvFlags) -> Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    check(0)?;
    let got = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(message)], &mut control, flags)
    })?;
    let mut fds = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = part {
            fds.extend(rights);
        }
    }
    Ok((got.bytes, fds))
}
