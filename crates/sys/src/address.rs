//! Socket addresses in the kernel's layout.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// Room for a `sockaddr_in` or a `sockaddr_in6`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub(crate) struct RawAddress(pub [u8; 28]);

impl RawAddress {
    pub const SIZE: u32 = 28;

    pub fn new(address: SocketAddr) -> RawAddress {
        let mut raw = [0; 28];
        raw[2..4].copy_from_slice(&address.port().to_be_bytes());
        let family = match address {
            SocketAddr::V4(v4) => {
                raw[4..8].copy_from_slice(&v4.ip().octets());
                libc::AF_INET
            }
            SocketAddr::V6(v6) => {
                raw[8..24].copy_from_slice(&v6.ip().octets());
                raw[24..].copy_from_slice(&v6.scope_id().to_ne_bytes());
                libc::AF_INET6
            }
        };
        raw[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        RawAddress(raw)
    }

    pub fn get(&self) -> Option<SocketAddr> {
        parse(&self.0)
    }
}

/// Reads a `sockaddr` of either family, as strictly as `bind` does.
pub fn parse(raw: &[u8]) -> Option<SocketAddr> {
    let family = u16::from_ne_bytes(*raw.first_chunk()?);
    let port = u16::from_be_bytes(*raw.get(2..)?.first_chunk()?);
    match i32::from(family) {
        libc::AF_INET if raw.len() >= 16 => Some((Ipv4Addr::from(*raw[4..].first_chunk::<4>()?), port).into()),
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(*raw.get(8..)?.first_chunk::<16>()?);
            let scope = raw[24..].first_chunk().map_or(0, |bytes| u32::from_ne_bytes(*bytes));
            Some(SocketAddrV6::new(ip, port, 0, scope).into())
        }
        _ => None,
    }
}

/// A `sockaddr`, as long as the kernel would give it.
pub fn bytes(address: SocketAddr) -> Vec<u8> {
    RawAddress::new(address).0[..if address.is_ipv6() { 28 } else { 16 }].into()
}
