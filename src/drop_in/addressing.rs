//! The flags by which pasta and passt choose a guest's addresses. What they leave open is copied from the host.

use netweir_control::link::{Layout, Network};
use netweir_control::{Transport, printable};
use netweir_server::guests::attached::{Template, address_of, template};
use netweir_server::guests::machine::lan::ROUTER_V6;
use std::net::{IpAddr, Ipv4Addr};

/// For a host that has no IPv4, or no gateway.
const SPARE_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 2, 1);
const SPARE_GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 2, 2);

/// An address, or `none`.
#[derive(Clone, Copy)]
pub struct Choice(pub Option<IpAddr>);

pub fn choice(text: &str) -> Result<Choice, String> {
    if text.trim().eq_ignore_ascii_case("none") || text.is_empty() {
        Ok(Choice(None))
    } else {
        address(text).map(|ip| Choice(Some(ip)))
    }
}

fn any_address(text: &str) -> Result<IpAddr, String> {
    let ip = text.trim().trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    ip.filter(|ip| !ip.is_unspecified() && !ip.is_multicast())
        .ok_or("write one host's IP address, like 10.0.2.100 or fd00::100".into())
}

fn address(text: &str) -> Result<IpAddr, String> {
    Some(any_address(text)?)
        .filter(|ip| !ip.is_loopback())
        .ok_or("a loopback address cannot be on the link; choose another".into())
}

fn with_prefix(text: &str) -> Result<(IpAddr, Option<u8>), String> {
    match text.trim().parse::<ipnet::IpNet>() {
        Ok(net) => Ok((address(&net.addr().to_string())?, Some(net.prefix_len()))),
        Err(_) => Ok((address(text)?, None)),
    }
}

fn netmask(text: &str) -> Result<u8, String> {
    let dotted = || ipnet::ipv4_mask_to_prefix(text.trim().parse().ok()?).ok();
    text.trim()
        .parse()
        .ok()
        .or_else(dotted)
        .filter(|bits| (1..=32).contains(bits))
        .ok_or("write it like 24 or 255.255.255.0".into())
}

// (clap would show a doc comment as help.)
#[derive(clap::Args)]
#[command(next_help_heading = "Addresses")]
pub struct Addressing {
    /// The guest's address; once for each IP version [default: the host's]
    #[arg(short, long, value_name = "ADDR", value_parser = with_prefix)]
    address: Vec<(IpAddr, Option<u8>)>,
    /// Its IPv4 netmask, dotted or in bits
    #[arg(short, long, value_name = "MASK", value_parser = netmask)]
    netmask: Option<u8>,
    /// Its gateway; once for each IP version [default: the host's]
    #[arg(short, long, value_name = "ADDR", value_parser = address)]
    gateway: Vec<IpAddr>,
    /// The host's interface to copy those from [default: that of the default route]
    #[arg(short, long, value_name = "NAME")]
    interface: Option<String>,
    /// The host's address that traffic leaves from; once for each IP version
    #[arg(short, long, value_name = "ADDR", value_parser = any_address, visible_alias = "source")]
    outbound: Vec<IpAddr>,
    /// The host's interface that IPv4 leaves by
    #[arg(long, value_name = "NAME")]
    outbound_if4: Option<String>,
    /// The same for IPv6
    #[arg(long, value_name = "NAME")]
    outbound_if6: Option<String>,
    /// What the guest calls the host's loopback, or none [default: the gateway]
    #[arg(long, value_name = "ADDR", value_parser = choice)]
    map_host_loopback: Vec<Choice>,
    /// What it calls the host that has its own address, or none
    #[arg(long, value_name = "ADDR", value_parser = choice)]
    map_guest_addr: Vec<Choice>,
    /// The gateway's address does not stand for the host's loopback
    #[arg(long)]
    no_map_gw: bool,
    /// Lookups that are sent here go to the host's resolver
    #[arg(long, value_name = "ADDR", value_parser = address)]
    dns_forward: Vec<IpAddr>,
    /// The resolver that they go to instead
    #[arg(long, value_name = "ADDR", value_parser = any_address)]
    dns_host: Vec<IpAddr>,
    /// No IPv6
    #[arg(short = '4', long, conflicts_with = "ipv6_only")]
    ipv4_only: bool,
    /// No IPv4
    #[arg(short = '6', long)]
    ipv6_only: bool,
    /// Carry no TCP
    #[arg(long)]
    no_tcp: bool,
    /// Carry no UDP
    #[arg(long)]
    no_udp: bool,
    /// Carry no pings
    #[arg(long)]
    no_icmp: bool,
}

/// The last of an IP version.
fn last(all: impl IntoIterator<Item = IpAddr>, v6: bool) -> Option<IpAddr> {
    all.into_iter().filter(|ip| ip.is_ipv6() == v6).last()
}

/// `None` if nothing was chosen for this version.
fn chosen(all: &[Choice], v6: bool) -> Option<Option<IpAddr>> {
    all.iter().rev().find(|choice| choice.0.is_none_or(|ip| ip.is_ipv6() == v6)).map(|choice| choice.0)
}

impl Addressing {
    /// With the name of the host's interface that was copied.
    pub fn layout(&self) -> Result<(Layout, Option<String>), String> {
        let named = [
            ("--interface", &self.interface),
            ("--outbound-if4", &self.outbound_if4),
            ("--outbound-if6", &self.outbound_if6),
        ];
        for (flag, name) in named.into_iter().filter_map(|(flag, name)| Some((flag, name.as_deref()?))) {
            if template(Some(name), false).or_else(|| template(Some(name), true)).is_none() {
                return Err(format!(
                    "{flag} {}: this host has no such interface with an address; `ip address` lists them",
                    printable(name)
                ));
            }
        }
        if let Some(ip) = self.outbound.iter().find(|ip| address_of(&ip.to_string(), ip.is_ipv6()).is_none()) {
            return Err(format!("--outbound {ip}: this host has no such address; `ip address` lists them"));
        }
        let off = [(self.no_tcp, Transport::Tcp), (self.no_udp, Transport::Udp), (self.no_icmp, Transport::Icmp)];
        let mut layout = Layout {
            off: off.into_iter().filter_map(|(off, protocol)| off.then_some(protocol)).collect(),
            ..Layout::default()
        };
        let mut copied = None;
        for (v6, way_out) in [(false, &self.outbound_if4), (true, &self.outbound_if6)] {
            if !(if v6 { self.ipv4_only } else { self.ipv6_only }) {
                let host = template(self.interface.as_deref().or(way_out.as_deref()), v6);
                layout.networks.extend(
                    self.network(v6, host.as_ref())?.map(|network| Network { interface: way_out.clone(), ..network }),
                );
                copied = copied.or(host.map(|host| host.interface));
            }
        }
        if layout.networks.is_empty() {
            return Err(
                "--ipv6-only: this host has no IPv6 address to copy; give --address, or leave the flag out".into()
            );
        }
        Ok((layout, copied))
    }

    fn network(&self, v6: bool, host: Option<&Template>) -> Result<Option<Network>, String> {
        let given = self.address.iter().rfind(|(ip, _)| ip.is_ipv6() == v6);
        let spare = (!v6).then_some(SPARE_ADDRESS.into());
        let Some(address) = given.map(|given| given.0).or(host.map(|host| host.address)).or(spare) else {
            return Ok(None);
        };
        let copied = host
            .filter(|host| Network::new(host.address, host.prefix, address).contains(address))
            .map(|host| host.prefix);
        let prefix = given.and_then(|given| given.1).or(self.netmask.filter(|_| !v6)).or(copied).unwrap_or(if v6 {
            64
        } else {
            24
        });
        let real = last(self.gateway.iter().copied(), v6).or(host.and_then(|host| host.gateway));
        let gateway = real.unwrap_or(if v6 { ROUTER_V6.into() } else { SPARE_GATEWAY.into() });
        if gateway == address {
            return Err(format!("{address} is the guest's address and its gateway's; change --address or --gateway"));
        }
        let host_loopback = chosen(&self.map_host_loopback, v6).unwrap_or(Some(gateway).filter(|_| !self.no_map_gw));
        // A home router is the resolver too, and must not be hidden by the host's loopback.
        let resolvers = netweir_server::host_resolvers().0;
        let hidden = host_loopback.filter(|ip| resolvers.contains(ip));
        Ok(Some(Network {
            host_loopback,
            host_address: chosen(&self.map_guest_addr, v6).flatten(),
            forwarders: last(self.dns_forward.iter().copied(), v6).into_iter().chain(hidden).collect(),
            resolver: last(self.dns_host.iter().copied(), v6),
            source: last(self.outbound.iter().copied(), v6),
            ..Network::new(address, prefix, gateway)
        }))
    }
}
