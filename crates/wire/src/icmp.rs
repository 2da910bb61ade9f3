//! ICMP and ICMPv6: echoes and errors.

use crate::{Ip, Packet, build};
use std::net::IpAddr;

pub const V4: u8 = 1;
pub const V6: u8 = 58;

pub fn protocol_for(address: IpAddr) -> u8 {
    if address.is_ipv4() { V4 } else { V6 }
}

/// The identifier of an echo request.
pub fn request_id(protocol: u8, message: &[u8]) -> Option<u16> {
    match (protocol, *message.first_chunk::<8>()?) {
        (V4, [8, 0, _, _, high, low, ..]) | (V6, [128, 0, _, _, high, low, ..]) => {
            Some(u16::from_be_bytes([high, low]))
        }
        _ => None,
    }
}

/// The identifier of an echo reply.
pub fn reply_id(protocol: u8, message: &[u8]) -> Option<u16> {
    match (protocol, *message.first_chunk::<8>()?) {
        (V4, [0, 0, _, _, high, low, ..]) | (V6, [129, 0, _, _, high, low, ..]) => {
            Some(u16::from_be_bytes([high, low]))
        }
        _ => None,
    }
}

/// A copy of an echo with another identifier.
pub fn with_id(echo: &[u8], id: u16) -> Vec<u8> {
    let mut copy = echo.to_vec();
    if let Some(field) = copy.get_mut(4..6) {
        field.copy_from_slice(&id.to_be_bytes());
    }
    copy
}

/// The packet that a "port unreachable" quotes.
pub fn refused<'a>(packet: &Packet<'a>) -> Option<Packet<'a>> {
    match (packet.ip.protocol, packet.payload.split_first_chunk::<8>()?) {
        (V4, ([3, 3, ..], quoted)) | (V6, ([1, 4, ..], quoted)) => Packet::parse(quoted),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    Network,
    Host,
    Port,
    Prohibited,
}

/// The first eight bytes of an error, less the checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: u8,
    pub code: u8,
    /// The next hop's MTU, where that is the complaint.
    pub info: u32,
}

impl Error {
    pub fn unreachable(why: Unreachable, destination: IpAddr) -> Error {
        let (kind, code) = match (destination, why) {
            (IpAddr::V4(_), Unreachable::Network) => (3, 0),
            (IpAddr::V4(_), Unreachable::Host) => (3, 1),
            (IpAddr::V4(_), Unreachable::Port) => (3, 3),
            (IpAddr::V6(_), Unreachable::Port) => (1, 4),
            (IpAddr::V4(_), Unreachable::Prohibited) => (3, 13),
            (IpAddr::V6(_), Unreachable::Network) => (1, 0),
            (IpAddr::V6(_), Unreachable::Host) => (1, 3),
            (IpAddr::V6(_), Unreachable::Prohibited) => (1, 1),
        };
        Error { kind, code, info: 0 }
    }

    /// This error from `sender` about a packet of the guest's: its IP header and its message.
    pub fn about(self, sender: IpAddr, ip: &Ip, payload: &[u8]) -> (Ip, Vec<u8>) {
        let sender = if sender.is_ipv4() == ip.source.is_ipv4() { sender } else { ip.destination };
        let mut message = vec![self.kind, self.code, 0, 0];
        message.extend(self.info.to_be_bytes());
        build::push_ip_header(&mut message, ip, payload.len(), None);
        message.extend(payload.iter().take(512));
        (Ip::new(sender, ip.source, protocol_for(sender)), message)
    }
}
