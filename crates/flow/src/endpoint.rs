//! A socket address as plain data.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use zerocopy::FromBytes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes)]
#[repr(C)]
pub struct Endpoint {
    /// IPv4 addresses are mapped into IPv6.
    ip: [u8; 16],
    port: u16,
}

impl Endpoint {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.ip).to_canonical()
    }

    pub fn port(self) -> u16 {
        self.port
    }

    pub fn is_v6(self) -> bool {
        self.ip().is_ipv6()
    }

    pub fn address(self) -> SocketAddr {
        SocketAddr::new(self.ip(), self.port)
    }

    pub fn new(ip: IpAddr, port: u16) -> Endpoint {
        let ip = match ip {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        Endpoint { ip: ip.octets(), port }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Endpoint {
        Endpoint::new(address.ip(), address.port())
    }
}
