//! IP sockets. All are non-blocking and survive `exec`, as an upgrade needs.

use crate::address::RawAddress;
use crate::fd::check;
use crate::{Errno, Fd, Result};
use std::net::SocketAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

impl Fd {
    pub fn socket(v6: bool, kind: i32, protocol: i32) -> Result<Fd> {
        let family = if v6 { libc::AF_INET6 } else { libc::AF_INET };
        // SAFETY: takes no memory.
        Fd::opened(unsafe { libc::socket(family, kind | libc::SOCK_NONBLOCK, protocol) })
    }

    pub fn bind(self, address: SocketAddr) -> Result<()> {
        let raw = RawAddress::new(address);
        // SAFETY: `raw` is SIZE bytes long.
        check(unsafe { libc::bind(self.0, (&raw const raw).cast(), RawAddress::SIZE) }).map(drop)
    }

    /// Starts to connect. It may be repeated: a connection under way or made is no error.
    pub fn connect(self, address: SocketAddr) -> Result<()> {
        let raw = RawAddress::new(address);
        // SAFETY: `raw` is SIZE bytes long.
        match check(unsafe { libc::connect(self.0, (&raw const raw).cast(), RawAddress::SIZE) }) {
            Ok(_) | Err(Errno::INPROGRESS | Errno::ALREADY | Errno::ISCONN) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// `connect` and `bind` with any `sockaddr`, and with every error.
    pub fn connect_raw(self, address: &[u8]) -> Result<()> {
        // SAFETY: the kernel copies at most the slice.
        check(unsafe { libc::connect(self.0, address.as_ptr().cast(), address.len() as u32) }).map(drop)
    }

    pub fn bind_raw(self, address: &[u8]) -> Result<()> {
        // SAFETY: the kernel copies at most the slice.
        check(unsafe { libc::bind(self.0, address.as_ptr().cast(), address.len() as u32) }).map(drop)
    }

    pub fn has_filter(self) -> bool {
        let (mut count, none) = (0u32, std::ptr::null_mut());
        // SAFETY: given no room, the kernel writes only the number of instructions.
        let asked =
            check(unsafe { libc::getsockopt(self.0, libc::SOL_SOCKET, libc::SO_GET_FILTER, none, &raw mut count) });
        asked.is_err() || count != 0
    }

    pub fn listen(self, backlog: i32) -> Result<()> {
        // SAFETY: takes no memory.
        check(unsafe { libc::listen(self.0, backlog) }).map(drop)
    }

    pub fn accept(self) -> Result<(Fd, Option<SocketAddr>)> {
        let (mut raw, mut size) = (RawAddress::default(), RawAddress::SIZE);
        let flags = libc::SOCK_NONBLOCK;
        // SAFETY: the kernel writes at most `size` bytes to `raw`.
        let fd = unsafe { libc::accept4(self.0, (&raw mut raw).cast(), &raw mut size, flags) };
        Ok((Fd::opened(fd)?, raw.get()))
    }

    pub fn local_address(self) -> Result<SocketAddr> {
        let (mut raw, mut size) = (RawAddress::default(), RawAddress::SIZE);
        // SAFETY: the kernel writes at most `size` bytes to `raw`.
        check(unsafe { libc::getsockname(self.0, (&raw mut raw).cast(), &raw mut size) })?;
        raw.get().ok_or(Errno::AFNOSUPPORT)
    }

    /// The peer's address, also after the connection was reset.
    pub fn peer_address(self) -> Result<SocketAddr> {
        let size = if self.local_address()?.is_ipv6() { 28 } else { 16 };
        let mut raw = RawAddress::default();
        self.option_bytes(libc::SOL_SOCKET, libc::SO_PEERNAME, &mut raw.0[..size])?;
        raw.get().ok_or(Errno::AFNOSUPPORT)
    }

    pub fn shutdown(self, how: i32) -> Result<()> {
        // SAFETY: takes no memory.
        check(unsafe { libc::shutdown(self.0, how) }).map(drop)
    }

    /// Sets an option whose value holds no pointer.
    pub fn set<T: IntoBytes + Immutable + ?Sized>(self, level: i32, name: i32, value: &T) -> Result<()> {
        let bytes = value.as_bytes();
        let size = bytes.len() as u32;
        // SAFETY: the kernel reads at most `size` bytes.
        check(unsafe { libc::setsockopt(self.0, level, name, bytes.as_ptr().cast(), size) }).map(drop)
    }

    pub fn enable(self, level: i32, name: i32) -> Result<()> {
        self.set(level, name, &1i32)
    }

    pub fn get<T: FromBytes + IntoBytes>(self, level: i32, name: i32) -> Result<T> {
        let mut value = T::new_zeroed();
        self.option_bytes(level, name, value.as_mut_bytes())?;
        Ok(value)
    }

    fn option_bytes(self, level: i32, name: i32, bytes: &mut [u8]) -> Result<()> {
        let mut size = bytes.len() as u32;
        let place = bytes.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `size` bytes.
        check(unsafe { libc::getsockopt(self.0, level, name, place, &raw mut size) }).map(drop)
    }

    /// Reads, and so clears, the pending error.
    pub fn take_error(self) -> Option<Errno> {
        let code: i32 = self.get(libc::SOL_SOCKET, libc::SO_ERROR).ok()?;
        (code != 0).then(|| Errno::from_raw_os_error(code))
    }

    /// Names the socket's network namespace.
    pub fn namespace(self) -> Result<u64> {
        const SO_NETNS_COOKIE: i32 = 71;
        self.get(libc::SOL_SOCKET, SO_NETNS_COOKIE)
    }

    pub fn send(self, bytes: &[u8], flags: i32) -> Result<usize> {
        let flags = flags | libc::MSG_NOSIGNAL;
        // SAFETY: the kernel reads at most the slice.
        check(unsafe { libc::send(self.0, bytes.as_ptr().cast(), bytes.len(), flags) })
    }

    pub fn receive(self, buffer: &mut [u8], flags: i32) -> Result<usize> {
        // SAFETY: the kernel writes at most the slice.
        check(unsafe { libc::recv(self.0, buffer.as_mut_ptr().cast(), buffer.len(), flags) })
    }
}
