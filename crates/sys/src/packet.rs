//! Packet sockets: whole frames on one interface.

use crate::fd::check;
use crate::{Fd, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::cell::Cell;
use std::os::fd::OwnedFd;

/// A socket that receives nothing until it is bound.
pub fn open() -> Result<OwnedFd> {
    const PACKET_IGNORE_OUTGOING: i32 = 23;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
    Fd::of(&socket).enable(libc::SOL_PACKET, PACKET_IGNORE_OUTGOING)?;
    Ok(socket)
}

/// Puts a `virtio_net_hdr` before every frame, both ways.
pub fn use_offloads(socket: Fd) -> Result<()> {
    const PACKET_VNET_HDR: i32 = 15;
    socket.enable(libc::SOL_PACKET, PACKET_VNET_HDR)
}

/// Binds to an interface, to send on it and, if asked, to receive from it.
pub fn bind(socket: Fd, interface: u32, receive: bool) -> Result<()> {
    bind_to_protocol(socket, interface, if receive { libc::ETH_P_ALL as u16 } else { 0 })
}

/// For one EtherType, frames come only after the interface's ingress filter has passed them.
pub fn bind_to_protocol(socket: Fd, interface: u32, protocol: u16) -> Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: interface as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let size = size_of_val(&address) as u32;
    // SAFETY: `address` is `size` bytes long.
    check(unsafe { libc::bind(socket.0, (&raw const address).cast(), size) }).map(drop)
}

pub(crate) fn program(code: &[u8]) -> libc::sock_fprog {
    libc::sock_fprog { len: (code.len() / 8) as u16, filter: code.as_ptr().cast_mut().cast() }
}

/// Replaces the socket's filter with classic BPF, eight bytes an instruction.
pub fn filter(socket: Fd, code: &[u8]) -> Result<()> {
    let program = program(code);
    let (value, size) = ((&raw const program).cast(), size_of_val(&program) as u32);
    // SAFETY: the kernel copies `len` instructions out of `code`, which has that many.
    check(unsafe { libc::setsockopt(socket.0, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size) }).map(drop)
}

/// Reads frames, cut to `SIZE`, straight into a mapping. Returns how many.
pub fn receive_into<const SIZE: usize, const COUNT: usize>(
    socket: Fd,
    slots: &[Cell<[u8; SIZE]>; COUNT],
) -> Result<usize> {
    let mut parts = slots.each_ref().map(|slot| libc::iovec { iov_base: slot.as_ptr().cast(), iov_len: SIZE });
    let mut headers = parts.each_mut().map(|part| {
        let mut header = crate::datagram::blank_header();
        header.msg_hdr.msg_iov = part;
        header.msg_hdr.msg_iovlen = 1;
        header
    });
    // SAFETY: each header points to one part, and each part to a cell of SIZE bytes.
    check(unsafe {
        libc::recvmmsg(socket.0, headers.as_mut_ptr(), COUNT as u32, libc::MSG_DONTWAIT as _, std::ptr::null_mut())
    })
}
