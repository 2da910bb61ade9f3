//! The link of a guest that we did not start: a namespace or a machine. Stored with its [`Settings`](crate::Settings).

use crate::Transport;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

const DNS_PORT: u16 = 53;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    /// Of the guest's interface.
    pub index: u32,
    pub mtu: u16,
    /// Of a namespace's interface, if not the usual.
    pub mac: Option<[u8; 6]>,
    /// It has a kernel of its own.
    pub machine: bool,
    /// It takes no offloaded frames, so only large segments make it fast.
    pub plain: bool,
    /// Without one, the guest has the host's addresses and loopback, as a command does.
    pub layout: Option<Layout>,
}

impl Link {
    pub const USUAL_MTU: u16 = 1500;
    /// What pasta and passt use.
    pub const LARGE_MTU: u16 = 65520;

    /// Refuses an MTU that an IP version of the layout's cannot work with.
    pub fn new(mtu: u16, layout: Layout) -> Result<Link, String> {
        let least = if layout.network(true).is_some() { 1280 } else { 68 };
        if mtu < least {
            return Err(format!("--mtu {mtu}: IPv4 needs at least 68 and IPv6 1280; raise it, or turn IPv6 off"));
        }
        Ok(Link { mtu, layout: Some(layout), ..Link::default() })
    }
}

/// A guest's own addresses, and which of the addresses that it sees stand for the host's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    /// At most one for each IP version.
    pub networks: Vec<Network>,
    /// Without it, we keep off the guest's loopback.
    pub loopback: Option<Loopback>,
    /// The protocols whose ports open on the host when the guest binds them.
    pub automatic: Vec<Transport>,
    /// The protocols that are not carried.
    pub off: Vec<Transport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub address: IpAddr,
    pub prefix: u8,
    pub gateway: IpAddr,
    /// The prefix is made up, so nothing is sent to a real host that is in it.
    pub private: bool,
    /// What the guest calls the host's loopback.
    pub host_loopback: Option<IpAddr>,
    /// What it calls the host that really has `address`.
    pub host_address: Option<IpAddr>,
    /// Lookups that are sent to these go to `resolver`, or else to the host's.
    pub forwarders: Vec<IpAddr>,
    pub resolver: Option<IpAddr>,
    /// The address and the interface that its traffic leaves by.
    pub source: Option<IpAddr>,
    pub interface: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loopback {
    /// The ports on the guest's loopback that lead to the host's.
    pub tcp: Vec<Shift>,
    pub udp: Vec<Shift>,
    /// Clients on the host's loopback reach the guest's, rather than its address.
    pub direct: bool,
}

/// The first and the last of a range of ports, and what the first becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shift(pub u16, pub u16, pub u16);

impl Shift {
    pub const ALL: Shift = Shift(1, u16::MAX, 1);

    fn apply(self, port: u16) -> Option<u16> {
        (self.0..=self.1).contains(&port).then(|| self.2.checked_add(port - self.0))?
    }
}

pub fn localhost(v6: bool) -> IpAddr {
    if v6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
}

impl Network {
    pub fn new(address: IpAddr, prefix: u8, gateway: IpAddr) -> Network {
        let (host_loopback, host_address, forwarders, resolver, source, interface) = Default::default();
        let private = false;
        Network {
            address,
            prefix,
            gateway,
            private,
            host_loopback,
            host_address,
            forwarders,
            resolver,
            source,
            interface,
        }
    }

    /// A made-up network as slirp has them: the gateway is host 2 and the resolver host 3.
    pub fn private(net: IpNet, guest: u16) -> Network {
        let host = |number: u16| match net.network() {
            IpAddr::V4(first) => IpAddr::from(first | Ipv4Addr::from_bits(number.into())),
            IpAddr::V6(first) => IpAddr::from(first | Ipv6Addr::from_bits(number.into())),
        };
        Network { private: true, forwarders: vec![host(3)], ..Network::new(host(guest), net.prefix_len(), host(2)) }
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        IpNet::new(self.address, self.prefix).is_ok_and(|net| net.contains(&ip))
    }

    /// Host 1 of a made-up network.
    fn stranger(&self) -> IpAddr {
        match self.gateway {
            IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits().wrapping_sub(1)).into(),
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits().wrapping_sub(1)).into(),
        }
    }

    fn is_made_up(&self, ip: IpAddr) -> bool {
        let on_link = self.contains(ip) || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        (self.private && on_link) || (self.forwarders.contains(&ip) && ip != self.gateway)
    }
}

impl Layout {
    pub fn network(&self, v6: bool) -> Option<&Network> {
        self.networks.iter().find(|network| network.address.is_ipv6() == v6)
    }

    /// The network whose resolver `remote` is.
    pub fn forwarding(&self, remote: SocketAddr) -> Option<&Network> {
        self.network(remote.is_ipv6()).filter(|it| remote.port() == DNS_PORT && it.forwarders.contains(&remote.ip()))
    }

    /// Where on the host's side the guest's traffic for `remote` goes, if anywhere. A forwarder stays as it is.
    pub fn outside(&self, protocol: Transport, remote: SocketAddr) -> Option<SocketAddr> {
        let (ip, port) = (remote.ip(), remote.port());
        if self.off.contains(&protocol) {
            return None;
        }
        if ip.is_loopback() {
            let loopback = self.loopback.as_ref()?;
            let shifts = if protocol == Transport::Tcp { &loopback.tcp } else { &loopback.udp };
            return shifts.iter().find_map(|shift| shift.apply(port)).map(|port| (ip, port).into());
        }
        let network = self.network(ip.is_ipv6())?;
        let ours = ip == network.gateway || network.forwarders.contains(&ip);
        let real = match () {
            () if self.forwarding(remote).is_some() => ip,
            () if network.host_loopback == Some(ip) => localhost(ip.is_ipv6()),
            () if network.host_address == Some(ip) => network.address,
            () if !network.is_made_up(ip) => ip,
            () if ours && protocol == Transport::Icmp => localhost(ip.is_ipv6()),
            () => return None,
        };
        Some((real, port).into())
    }

    /// What the guest sees a peer as. One on the host's loopback stays there if it is `near`.
    pub fn presented(&self, ip: IpAddr, near: bool) -> IpAddr {
        let Some(network) = self.network(ip.is_ipv6()) else { return ip };
        let host = network.host_loopback.unwrap_or(network.gateway);
        match () {
            () if ip.is_loopback() && near && self.loopback.is_some() => ip,
            // A real host that has a made-up address must not pass for ours.
            () if network.private && network.is_made_up(ip) => network.stranger(),
            () if ip == network.address => network.host_address.unwrap_or(host),
            () if ip.is_loopback() => host,
            () if network.is_made_up(ip) => network.gateway,
            () => ip,
        }
    }

    /// Whom a destination of the guest's stands for, for rules.
    pub fn meaning(&self, protocol: Transport, remote: SocketAddr) -> SocketAddr {
        self.outside(protocol, remote).unwrap_or(remote)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Transport::{Icmp, Tcp, Udp};

    fn outside(layout: &Layout, protocol: Transport, remote: &str) -> String {
        layout.outside(protocol, remote.parse().unwrap()).map_or("nowhere".into(), |real| real.to_string())
    }

    fn presented(layout: &Layout, ip: &str, near: bool) -> String {
        layout.presented(ip.parse().unwrap(), near).to_string()
    }

    #[test]
    fn a_private_network_leads_to_the_host_only_where_it_says_so() {
        let network = Network::private("10.0.2.0/24".parse().unwrap(), 100);
        let mut layout = Layout { networks: vec![network], ..Layout::default() };
        for (protocol, remote, real) in [
            (Tcp, "10.0.2.2:80", "nowhere"),
            (Udp, "10.0.2.3:53", "10.0.2.3:53"),
            (Tcp, "10.0.2.3:80", "nowhere"),
            (Udp, "10.0.2.255:9", "nowhere"),
            (Icmp, "10.0.2.2:0", "127.0.0.1:0"),
            (Tcp, "127.0.0.1:80", "nowhere"),
            (Tcp, "[2001:db8::1]:80", "nowhere"),
            (Tcp, "192.0.2.2:80", "192.0.2.2:80"),
        ] {
            assert_eq!(outside(&layout, protocol, remote), real, "{remote}");
        }
        for (client, seen) in [("127.0.0.1", "10.0.2.2"), ("10.0.2.100", "10.0.2.1"), ("10.0.2.2", "10.0.2.1")] {
            assert_eq!(presented(&layout, client, true), seen);
        }
        layout.networks[0].host_loopback = Some(layout.networks[0].gateway);
        assert_eq!(outside(&layout, Tcp, "10.0.2.2:80"), "127.0.0.1:80");
    }

    #[test]
    fn a_copied_network_has_another_name_for_the_host() {
        let mut network = Network::new([192, 0, 2, 1].into(), 24, [192, 0, 2, 2].into());
        network.host_address = Some([169, 254, 1, 2].into());
        let loopback = Some(Loopback { tcp: vec![Shift(80, 82, 8080)], ..Loopback::default() });
        let layout = Layout { networks: vec![network], loopback, off: vec![Icmp], ..Layout::default() };
        assert_eq!(outside(&layout, Tcp, "169.254.1.2:22"), "192.0.2.1:22");
        assert_eq!(outside(&layout, Tcp, "192.0.2.2:22"), "192.0.2.2:22");
        assert_eq!(outside(&layout, Tcp, "127.0.0.1:82"), "127.0.0.1:8082");
        for (protocol, remote) in [(Tcp, "127.0.0.1:83"), (Udp, "127.0.0.1:80"), (Icmp, "192.0.2.2:0")] {
            assert_eq!(outside(&layout, protocol, remote), "nowhere");
        }
        assert_eq!(presented(&layout, "192.0.2.1", true), "169.254.1.2");
        assert_eq!([true, false].map(|near| presented(&layout, "127.0.0.1", near)), ["127.0.0.1", "192.0.2.2"]);
    }
}
