//! A machine's local network, of which we are the only other member: its router and its DHCP server.
//! There is one client and one offer, so nothing is remembered.

mod dhcp;
mod dhcp6;
mod neighbours;
#[cfg(test)]
mod tests;
pub mod train;

use netweir_wire::offload::Offload;
use netweir_wire::{ETHERNET_HEADER, Frame, Ip, Packet, TCP, UDP, Udp, build, icmp};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];
pub const BROADCAST: Mac = [0xff; 6];
/// The router's, unless another is asked for.
pub const ROUTER_MAC: Mac = [2, b'w', b'e', b'i', b'r', 0xfe];
pub const ROUTER_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
/// So much of a frame is enough to [judge](Offer::judge) it.
pub const HEAD: usize = 128;
const ARP: [u8; 2] = [8, 6];

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub address: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Dhcp,
    Dhcp6,
    Advertisements,
    /// Which advertisements need too.
    NeighbourDiscovery,
}

/// What a guest is told of its network.
#[derive(Clone, Debug)]
pub struct Offer {
    pub v4: Option<Lease>,
    /// It may also make up its own in the same /64.
    pub v6: Option<Ipv6Addr>,
    pub router_v6: Ipv6Addr,
    pub router_mac: Mac,
    pub mtu: Option<u16>,
    pub resolvers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub hostname: Option<String>,
    pub fqdn: Option<String>,
    pub off: Vec<Service>,
}

impl Default for Offer {
    fn default() -> Offer {
        let (v4, v6, mtu, resolvers, search, hostname, fqdn, off) = Default::default();
        Offer { v4, v6, router_v6: ROUTER_V6, router_mac: ROUTER_MAC, mtu, resolvers, search, hostname, fqdn, off }
    }
}

/// What becomes of a machine's frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It goes to the relay, behind this header.
    Routed(Offload),
    /// It is for [`Offer::answer`].
    Local,
    Forged(IpAddr),
    Malformed,
    /// Multicast, or a protocol that we do not carry.
    Ignored,
}

/// What a local frame comes to.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub reply: Option<Vec<u8>>,
    /// The machine has forgotten who its router is, and so perhaps its connections too.
    pub booted: bool,
    /// An IPv6 address that it has taken.
    pub address: Option<Ipv6Addr>,
}

impl Offer {
    fn serves(&self, service: Service) -> bool {
        !self.off.contains(&service)
    }

    fn owns(&self, ip: IpAddr) -> bool {
        match ip {
            IpAddr::V4(ip) => self.v4.is_some_and(|lease| lease.address == ip),
            IpAddr::V6(ip) => self.v6.is_some_and(|own| own.segments()[..4] == ip.segments()[..4]),
        }
    }

    /// By a frame's first [`HEAD`] bytes, and the segment size that came with it.
    pub fn judge(&self, head: &[u8], segment: Option<u16>) -> Fate {
        let Some((ethernet, rest)) = head.split_first_chunk::<ETHERNET_HEADER>() else { return Fate::Malformed };
        let (start, protocol) = match ([ethernet[12], ethernet[13]], rest) {
            (ARP, _) => return Fate::Local,
            ([8, 0], [first @ 0x45..=0x4f, _, _, _, _, _, _, _, _, protocol, ..]) => {
                (u16::from(first & 15) * 4, *protocol)
            }
            ([0x86, 0xdd], [0x60..=0x6f, _, _, _, _, _, protocol, ..]) => (40, *protocol),
            ([8, 0] | [0x86, 0xdd], _) => return Fate::Malformed,
            _ => return Fate::Ignored,
        };
        let Some(Packet { ip, fragment, payload }) = Packet::parse(rest) else { return Fate::Malformed };
        let (v6, whole) = (ip.source.is_ipv6(), fragment.is_none());
        let for_router = ip.destination == self.router_v6;
        match (ip.protocol, payload) {
            (UDP, [0, 68, 0, 67, ..]) if whole && !v6 => Fate::Local,
            (UDP, [_, _, 2, 0x23, ..]) if whole && v6 && is_on_link(ip.destination) => Fate::Local,
            _ if whole && is_discovery(&ip, payload) => Fate::Local,
            _ if ethernet[0] & 1 == 1 || (is_on_link(ip.destination) && !for_router) => Fate::Ignored,
            _ if is_link_local(ip.source) && !for_router => Fate::Local,
            _ if !self.owns(ip.source) && !is_link_local(ip.source) => Fate::Forged(ip.source),
            (TCP, [_, _, _, _, _, _, _, _, _, _, _, _, size, ..]) if whole && protocol == TCP => {
                let start = start + 14;
                Fate::Routed(Offload::for_tcp(v6, start, start + u16::from(size >> 4).max(5) * 4, segment))
            }
            _ => Fate::Routed(Offload::default()),
        }
    }

    pub fn answer(&self, frame: &[u8]) -> Outcome {
        let Some((header, body)) = frame.split_first_chunk::<ETHERNET_HEADER>() else { return Outcome::default() };
        let [first, _, _, _, _, _, sender @ .., high, low] = *header;
        let mut outcome = match Frame::bare(frame) {
            _ if [high, low] == ARP => self.answer_arp(body),
            Some(Packet { ip, payload, .. })
                if is_link_local(ip.source) && !is_on_link(ip.destination) && !is_discovery(&ip, payload) =>
            {
                // It is still checking its other address. "Beyond scope" lets its program try again.
                let (ip, message) =
                    icmp::Error { kind: 1, code: 2, info: 0 }.about(self.router_v6.into(), &ip, payload);
                Some(Outcome { reply: Some(self.frame(&ip, message)), ..Outcome::default() })
            }
            Some(packet) if packet.ip.protocol == icmp::V6 => self.answer_discovery(&packet),
            Some(packet) => {
                Udp::parse(&packet.ip, packet.payload).filter(|_| packet.ip.protocol == UDP).and_then(|udp| {
                    let reply =
                        if packet.ip.source.is_ipv4() { self.answer_dhcp(udp.data) } else { self.answer_dhcp6(&udp) };
                    Some(Outcome { reply: Some(reply?), ..Outcome::default() })
                })
            }
            None => None,
        }
        .unwrap_or_default();
        // A running kernel checks on its router by unicast.
        outcome.booted &= first & 1 == 1;
        outcome.reply.iter_mut().for_each(|reply| reply[..6].copy_from_slice(&sender));
        outcome
    }

    /// A frame from the router to everyone.
    fn frame(&self, ip: &Ip, message: Vec<u8>) -> Vec<u8> {
        let mut frame = build::whole(ip, message);
        frame[..12].copy_from_slice(&[BROADCAST, self.router_mac].concat());
        frame
    }

    fn resolvers(&self, v6: bool) -> Vec<u8> {
        let octets = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        self.resolvers.iter().filter(|ip| ip.is_ipv6() == v6).take(3).flat_map(octets).collect()
    }

    /// As many as fit one option of DHCP's.
    fn domains(&self) -> Vec<u8> {
        let names = self.search.iter().filter_map(|name| labels(name));
        names.fold(Vec::new(), |all, name| if all.len() + name.len() <= 255 { [all, name].concat() } else { all })
    }
}

fn is_discovery(ip: &Ip, payload: &[u8]) -> bool {
    ip.source.is_ipv6() && matches!((ip.protocol, payload), (icmp::V6, [133..=137, ..]))
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn is_on_link(ip: IpAddr) -> bool {
    is_link_local(ip) || ip.is_multicast() || ip.is_unspecified() || ip == Ipv4Addr::BROADCAST
}

/// A name as DNS encodes it, if it can.
pub fn labels(name: &str) -> Option<Vec<u8>> {
    let label = |label: &str| {
        let plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let size = u8::try_from(label.len()).ok().filter(|size| plain && (1..64).contains(size))?;
        Some([&[size], label.as_bytes()].concat())
    };
    let all = name.trim_end_matches('.').split('.').map(label).chain([Some(vec![0])]).collect::<Option<Vec<_>>>()?;
    Some(all.concat()).filter(|all| all.len() <= 250)
}
