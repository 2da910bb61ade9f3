//! What the kernel says of TCP sockets that we do not hold: on request, and when each is destroyed.

use netweir_flow::Endpoint;
use netweir_sys::{Errno, Fd, Result};
use rustix::net::netlink::{SOCK_DIAG, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

const HEADER: usize = 16;
const BY_FAMILY: u16 = 20;
const REQUEST: u16 = 1;
const DUMP: u16 = 0x300;
/// The attribute with a `tcp_info`.
const INFO: u8 = 2;
/// Destroyed TCP sockets, of both IP versions.
const GROUPS: u32 = 0b101;
const BUFFER: i32 = 4 << 20;

/// Names one socket.
#[derive(Clone, Copy, Default, zerocopy::FromBytes)]
#[repr(C)]
pub struct Identity {
    pub cookie: u64,
    /// The index of the interface that it is tied to, or zero.
    pub interface: u32,
    pub local: Endpoint,
    pub remote: Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    pub cookie: u64,
    /// Payload sent and received.
    pub bytes: [u64; 2],
    /// As `weir flows` names it. `None` once it is destroyed.
    pub state: Option<&'static str>,
}

/// For the network namespace that its socket was made in.
pub struct Diagnostics {
    socket: OwnedFd,
    /// Some reports had no room.
    pub overflowed: bool,
}

pub fn socket() -> Result<OwnedFd> {
    rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        Some(SOCK_DIAG),
    )
}

fn request(flags: u16, states: u32, of: &Identity) -> Vec<u8> {
    let address = |endpoint: Endpoint| match endpoint.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let family = if of.remote.is_v6() { 10 } else { 2 };
    let halves = [of.cookie & 0xffff_ffff, of.cookie >> 32].map(|half| u32::try_from(half).unwrap_or(0).to_ne_bytes());
    let head = [&72u32.to_ne_bytes()[..], &BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &1u32.to_ne_bytes(), &[0; 4]];
    let ports = [of.local, of.remote].map(|end| end.port().to_be_bytes());
    let body = [
        &[family, 6, 1 << (INFO - 1), 0][..],
        &states.to_ne_bytes(),
        ports.as_flattened(),
        &address(of.local),
        &address(of.remote),
    ];
    [head.concat(), body.concat(), of.interface.to_ne_bytes().into(), halves.concat()].concat()
}

fn bytes_at<const SIZE: usize>(bytes: &[u8], offset: usize) -> Option<[u8; SIZE]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// An `inet_diag_msg` with its attributes. `None` without a `tcp_info`, as for a socket that only waits out its time.
fn parse(body: &[u8], destroyed: bool) -> Option<Report> {
    let half = |offset| bytes_at(body, offset).map(|half| u64::from(u32::from_ne_bytes(half)));
    let mut attributes = body.get(72..)?;
    let info = loop {
        let [size, kind] = [0, 2].map(|offset| bytes_at(attributes, offset).map(u16::from_ne_bytes));
        let value = attributes.get(4..size?.into())?;
        if kind? == u16::from(INFO) {
            break value;
        }
        attributes = attributes.get(usize::from(size?).next_multiple_of(4)..)?;
    };
    report(half(44)? | half(48)? << 32, info, destroyed)
}

/// From a `tcp_info`.
pub fn report(cookie: u64, info: &[u8], destroyed: bool) -> Option<Report> {
    let [received, sent, sent_again] = [128, 200, 208].map(|offset| bytes_at(info, offset).map(u64::from_ne_bytes));
    // The peer's FIN counts as a byte.
    let (state, fin) = match *info.first()? {
        1 => ("open", 0),
        2 | 3 => ("connecting", 0),
        4 | 5 => ("half-closed", 0),
        8 => ("half-closed", 1),
        9 | 11 => ("closing", 1),
        _ => ("closing", 0),
    };
    let bytes = [sent?.saturating_sub(sent_again?), received?.saturating_sub(fin)];
    Some(Report { cookie, bytes, state: (!destroyed).then_some(state) })
}

impl Diagnostics {
    /// It fails if the kernel cannot list TCP sockets.
    pub fn open() -> Result<Diagnostics> {
        let diagnostics = Diagnostics { socket: socket()?, overflowed: false };
        let mut answer = [0; 128];
        diagnostics.fd().send(&request(REQUEST | DUMP, 0, &Identity::default()), 0)?;
        diagnostics.fd().receive(&mut answer, 0)?;
        if bytes_at(&answer, HEADER) == Some([0; 4]) { Ok(diagnostics) } else { Err(Errno::NOENT) }
    }

    pub fn subscribe(socket: OwnedFd) -> Result<Diagnostics> {
        Fd::of(&socket).set(libc::SOL_SOCKET, libc::SO_RCVBUF, &BUFFER)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
        Ok(Diagnostics { socket, overflowed: false })
    }

    pub fn fd(&self) -> Fd {
        Fd::of(&self.socket)
    }

    /// Adds the reports that have come.
    pub fn drain(&mut self, reports: &mut Vec<Report>) {
        let mut message = [0; 1024];
        // Other programs' sockets are destroyed all the time.
        for _ in 0..16384 {
            match self.fd().receive(&mut message, 0) {
                Ok(size @ HEADER..) if bytes_at(&message, 4) == Some(BY_FAMILY.to_ne_bytes()) => {
                    reports.extend(parse(&message[HEADER..size], bytes_at(&message, 8) == Some([0; 4])));
                }
                Ok(_) => {}
                Err(Errno::NOBUFS) => self.overflowed = true,
                Err(_) => break,
            }
        }
    }

    /// Adds a report on a socket, if it still exists, and any others that have come.
    pub fn ask(&mut self, about: &Identity, reports: &mut Vec<Report>) {
        let _ = self.fd().send(&request(REQUEST, u32::MAX, about), 0);
        self.drain(reports);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn a_socket_is_counted_while_it_lives_and_as_it_is_destroyed() {
        let mut diagnostics = Diagnostics::subscribe(socket().unwrap()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut server = listener.accept().unwrap().0;
        server.write_all(b"abc").and_then(|()| client.read_exact(&mut [0; 3])).unwrap();
        client.write_all(b"12345").unwrap();
        let cookie = Fd::of(&client).get(libc::SOL_SOCKET, libc::SO_COOKIE).unwrap();
        let (local, remote) = (client.local_addr().unwrap().into(), client.peer_addr().unwrap().into());
        let mut reports = Vec::new();
        diagnostics.ask(&Identity { cookie, interface: 0, local, remote }, &mut reports);
        assert!(reports.contains(&Report { cookie, bytes: [5, 3], state: Some("open") }), "{reports:?}");

        drop(client);
        while !reports.contains(&Report { cookie, bytes: [5, 3], state: None }) {
            assert_ne!(diagnostics.fd().poll(libc::POLLIN, 20_000), 0, "{reports:?}");
            diagnostics.drain(&mut reports);
        }
    }
}
