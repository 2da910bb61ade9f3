//! Routing netlink as plain calls.

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use netweir_sys::{Errno, Fd, Result};
use rustix::net::{SocketFlags, SocketType};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

const HEADER: usize = 16;
const ERROR: u16 = 2;
const DONE: u16 = 3;
/// A longer listing is refused with `E2BIG`, and leaves the socket unusable.
const LONGEST_DUMP: usize = 4096;

/// A socket for the network namespace that this process is in now.
pub fn open() -> Result<OwnedFd> {
    rustix::net::socket_with(rustix::net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

pub fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

pub fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}

#[derive(Clone, Copy)]
pub struct Netlink(pub Fd);

impl Netlink {
    /// Throws away waiting messages: notifications, or answers to a dead predecessor.
    pub fn drain(self) {
        while matches!(self.0.receive(&mut [0; 64], libc::MSG_DONTWAIT), Ok(1..) | Err(Errno::NOBUFS)) {}
    }

    pub fn create(self, message: Message) -> Result<()> {
        self.talk(message, NLM_F_ACK | NLM_F_CREATE).map(drop)
    }

    pub fn create_once(self, message: Message) -> Result<()> {
        self.talk(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn replace(self, message: Message) -> Result<()> {
        self.talk(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    /// The answers, each without its netlink header.
    pub fn ask(self, message: Message) -> Result<Vec<Vec<u8>>> {
        Ok(self.talk(message, NLM_F_ACK)?.into_iter().map(|answer| answer[HEADER..].to_vec()).collect())
    }

    /// Every entry of a listing that we can read.
    pub fn dump(self, message: Message) -> Result<Vec<Message>> {
        Ok(self.talk(message, NLM_F_DUMP)?.iter().filter_map(|answer| parse(answer)).collect())
    }

    /// The route that a packet to `destination` would take. Nothing is sent.
    pub fn route_to(self, destination: IpAddr) -> Result<RouteMessage> {
        let mut query = RouteMessage::default();
        query.header.address_family = family(destination);
        query.attributes.push(RouteAttribute::Destination(destination.into()));
        match self.talk(Message::GetRoute(query), NLM_F_ACK)?.first().and_then(|answer| parse(answer)) {
            Some(Message::NewRoute(route)) => Ok(route),
            _ => Err(Errno::PROTO),
        }
    }

    /// The index of the interface that it would leave by.
    pub fn interface_to(self, destination: IpAddr) -> Option<u32> {
        let route = self.route_to(destination).ok()?;
        route.attributes.iter().find_map(|part| if let RouteAttribute::Oif(index) = part { Some(*index) } else { None })
    }

    fn talk(self, message: Message, flags: u16) -> Result<Vec<Vec<u8>>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut buffer = vec![0; request.buffer_len()];
        request.serialize(&mut buffer);
        self.0.send(&buffer, 0)?;
        let mut answers = Vec::new();
        buffer.resize(8192, 0);
        while answers.len() <= LONGEST_DUMP {
            // The kernel has answered by now. Waiting would let whoever shares the socket stop us.
            let size = self.0.receive(&mut buffer, libc::MSG_DONTWAIT)?;
            let mut rest = &buffer[..size];
            while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
                let size = u32::from_ne_bytes([a, b, c, d]) as usize;
                // An error that quotes a long request may be cut short.
                let body = rest.get(HEADER..size.min(rest.len())).ok_or(Errno::PROTO)?;
                if matches!(u16::from_ne_bytes([e, f]), ERROR | DONE) {
                    return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                        code @ ..0 => Err(Errno::from_raw_os_error(-code)),
                        _ => Ok(answers),
                    };
                }
                answers.push(rest[..HEADER + body.len()].to_vec());
                rest = rest.get(size.next_multiple_of(4)..).unwrap_or_default();
            }
        }
        Err(Errno::TOOBIG)
    }
}

fn parse(answer: &[u8]) -> Option<Message> {
    match NetlinkMessage::deserialize(answer).ok()?.payload {
        NetlinkPayload::InnerMessage(message) => Some(message),
        _ => None,
    }
}
