//! ARP and neighbour discovery (RFC 826 and 4861). We answer for every address but the machine's own.

use super::{ARP, BROADCAST, Offer, Outcome, Service};
use netweir_wire::{Ip, Packet, icmp};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Ethernet, IPv4, and their sizes.
const ARP_KIND: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const FOR_EVER: [u8; 4] = [0xff; 4];

/// Padded to units of eight bytes.
fn option(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let mut option = [&[kind, 0][..], &parts.concat()].concat();
    option.resize(option.len().next_multiple_of(8), 0);
    option[1] = u8::try_from(option.len() / 8).unwrap_or(0);
    option
}

impl Offer {
    fn arp(&self, operation: u8, from: Ipv4Addr, to: (&[u8], Ipv4Addr)) -> Vec<u8> {
        let header = [&BROADCAST[..], &self.router_mac, &ARP, &ARP_KIND, &[0, operation]].concat();
        [&header[..], &self.router_mac, &from.octets(), to.0, &to.1.octets()].concat()
    }

    pub(super) fn answer_arp(&self, message: &[u8]) -> Option<Outcome> {
        let (own, fields) = (self.v4?.address, message.strip_prefix(&ARP_KIND)?.strip_prefix(&[0, 1])?);
        let address = |at| Some(Ipv4Addr::from(*fields.get(at..)?.first_chunk::<4>()?));
        let (sender, target) = (address(6)?, address(16)?);
        // A probe or an announcement is about the sender's own address. One that is forged gets its
        // answer, so that its packets come and are counted.
        let wanted = !sender.is_unspecified() && target != sender && target != own;
        let reply = wanted.then(|| self.arp(2, target, (&fields[..6], sender)));
        Some(Outcome { reply, booted: sender == own, address: None })
    }

    fn discovery(&self, source: Ipv6Addr, destination: Ipv6Addr, message: Vec<u8>) -> Vec<u8> {
        self.frame(&Ip { ttl: 255, ..Ip::new(source.into(), destination.into(), icmp::V6) }, message)
    }

    pub(super) fn answer_discovery(&self, packet: &Packet) -> Option<Outcome> {
        let IpAddr::V6(source) = packet.ip.source else { return None };
        self.v6.filter(|_| self.serves(Service::NeighbourDiscovery))?;
        if *packet.payload.first()? == ROUTER_SOLICITATION {
            return Some(Outcome { reply: self.advertisement(), ..Outcome::default() });
        }
        let target = Ipv6Addr::from(*packet.payload.get(8..)?.first_chunk::<16>()?);
        // A machine asks from no address about one that it is about to take.
        let (asks, takes) = (packet.payload[0] == SOLICITATION, source.is_unspecified());
        let address = Some(if takes || !asks { target } else { source }).filter(|&own| self.owns(own.into()));
        let reply = (asks && !takes && !target.is_multicast()).then(|| {
            // Solicited, overriding, and from a router.
            let message =
                [&[ADVERTISEMENT, 0, 0, 0, 0xe0, 0, 0, 0][..], &target.octets(), &option(2, &[&self.router_mac])];
            self.discovery(target, source, message.concat())
        });
        Some(Outcome { reply, booted: address.is_some(), address })
    }

    /// A router advertisement. It holds for two and a half hours.
    pub fn advertisement(&self) -> Option<Vec<u8>> {
        let address =
            self.v6.filter(|_| self.serves(Service::NeighbourDiscovery) && self.serves(Service::Advertisements))?;
        let managed = if self.serves(Service::Dhcp6) { 0xc0 } else { 0 };
        let mut message = [&[ROUTER_ADVERTISEMENT, 0, 0, 0, 64, managed][..], &9000u16.to_be_bytes(), &[0; 8]].concat();
        message.extend(option(1, &[&self.router_mac]));
        // On the link, and for making addresses from.
        message.extend(option(3, &[&[64, 0xc0], &FOR_EVER, &FOR_EVER, &[0; 4], &address.octets()[..8], &[0; 8]]));
        message.extend(self.mtu.into_iter().flat_map(|mtu| option(5, &[&[0; 4], &mtu.to_be_bytes()])));
        for (kind, list) in [(25, self.resolvers(true)), (31, self.domains())] {
            if !list.is_empty() {
                message.extend(option(kind, &[&[0; 2], &FOR_EVER, &list]));
            }
        }
        Some(self.discovery(self.router_v6, ALL_NODES, message))
    }

    /// Frames that make a silent machine show its hardware address.
    pub fn roll_call(&self) -> Vec<Vec<u8>> {
        let v4 = self.v4.map(|lease| self.arp(1, lease.gateway, (&[0; 6], lease.address)));
        let v6 = self.v6.map(|own| {
            let message = [&[SOLICITATION, 0, 0, 0, 0, 0, 0, 0][..], &own.octets(), &option(1, &[&self.router_mac])];
            self.discovery(self.router_v6, ALL_NODES, message.concat())
        });
        v4.into_iter().chain(v6).collect()
    }
}
