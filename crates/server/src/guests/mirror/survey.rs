//! Reading a namespace's addresses and routes.

use super::{Plan, Prefix, Route, is_link_local};
use crate::netlink::{self, Netlink, ip_of};
use crate::state::MOST_ADDRESSES;
use crate::uplinks::unspecified;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netweir_control::{Settings, Uplink, printable};
use netweir_flow::stand_ins;
use netweir_sys::{Fd, Result};
use rustix::net::netdevice::{index_to_name, name_to_index};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// A host with more gives its guests default routes only.
const MOST_ROUTES: usize = 512;

/// Addresses set aside for documentation, with which to ask where the default route goes.
const FAR_V4: [Ipv4Addr; 3] =
    [Ipv4Addr::new(203, 0, 113, 77), Ipv4Addr::new(198, 51, 100, 177), Ipv4Addr::new(192, 0, 2, 222)];
const FAR_V6: [Ipv6Addr; 2] =
    [Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 77), Ipv6Addr::new(0x2001, 0xdb8, !0, !0, 0, 0, 0, 177)];

/// Each usable address, with the index of its interface.
pub fn addresses(netlink: Netlink) -> Result<Vec<(Prefix, u32)>> {
    let usable = |message| {
        let Message::NewAddress(AddressMessage { header, attributes, .. }) = message else { return None };
        let find = |local: bool| {
            attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::Local(ip) if local => Some(*ip),
                AddressAttribute::Address(ip) if !local => Some(*ip),
                _ => None,
            })
        };
        // On a point-to-point link, "address" is the peer's.
        let ip = find(true).or(find(false)).filter(|ip| !ip.is_loopback())?;
        let tentative = header.flags.contains(AddressHeaderFlags::Tentative);
        (!tentative).then_some((Prefix { ip, length: header.prefix_len }, header.index))
    };
    Ok(netlink.dump(Message::GetAddress(AddressMessage::default()))?.into_iter().filter_map(usable).collect())
}

pub fn routes(netlink: Netlink) -> Result<Vec<RouteMessage>> {
    let route = |message| match message {
        Message::NewRoute(route)
            if matches!(route.header.address_family, AddressFamily::Inet | AddressFamily::Inet6) =>
        {
            Some(route)
        }
        _ => None,
    };
    Ok(netlink.dump(Message::GetRoute(RouteMessage::default()))?.into_iter().filter_map(route).collect())
}

pub fn summarise(message: &RouteMessage) -> Route {
    let ip = unspecified(message.header.address_family == AddressFamily::Inet6);
    let mut route = Route {
        to: Prefix { ip, length: message.header.destination_prefix_length },
        kind: message.header.kind.into(),
        source: None,
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => route.to.ip = ip_of(address).unwrap_or(ip),
            RouteAttribute::PrefSource(address) => route.source = ip_of(address),
            _ => {}
        }
    }
    route
}

impl Prefix {
    /// This prefix, followed by the remaining bits of `rest`.
    fn completed_by(self, rest: IpAddr) -> Option<IpAddr> {
        let length = u32::from(self.length);
        match (self.ip, rest) {
            (IpAddr::V4(ip), IpAddr::V4(rest)) => {
                let host = Ipv4Addr::from_bits(u32::MAX.checked_shr(length).unwrap_or(0));
                Some((ip & !host | rest & host).into())
            }
            (IpAddr::V6(ip), IpAddr::V6(rest)) => {
                let host = Ipv6Addr::from_bits(u128::MAX.checked_shr(length).unwrap_or(0));
                Some((ip & !host | rest & host).into())
            }
            _ => None,
        }
    }

    /// An address that this prefix matches, and no longer one of `others`.
    fn sample<'a>(self, others: impl Iterator<Item = &'a Prefix> + Clone) -> Option<IpAddr> {
        let hidden = |ip| others.clone().any(|other| other.length > self.length && other.completed_by(ip) == Some(ip));
        far_addresses().filter_map(|far| self.completed_by(far)).find(|&ip| !hidden(ip))
    }
}

fn far_addresses() -> impl Iterator<Item = IpAddr> {
    FAR_V4.map(IpAddr::V4).into_iter().chain(FAR_V6.map(IpAddr::V6))
}

fn default_route(v6: bool) -> Route {
    Route { to: Prefix { ip: unspecified(v6), length: 0 }, kind: RouteType::Unicast.into(), source: None }
}

/// What the guest should have, from the host as it is now.
pub fn survey(settings: &Settings) -> Result<Plan> {
    let socket = netlink::open()?;
    let (host, pins) = (Netlink(Fd::of(&socket)), &settings.uplink);
    let interface = pins.interface.as_ref().map(|name| name_to_index(&socket, name).unwrap_or(0));
    let mut plan = Plan::default();
    let mut seen = BTreeSet::new();
    for (address, index) in addresses(host)? {
        let pinned_out =
            pins.source.is_some_and(|source| source != address.ip) || interface.is_some_and(|only| only != index);
        let other_link = is_link_local(address.ip) && index != settings.link_index;
        if !pinned_out && !other_link && seen.len() < MOST_ADDRESSES && seen.insert(address.ip) {
            plan.addresses.insert(address);
        }
    }
    plan.routes = match (!pins.is_pinned()).then(|| mirrored_routes(host, &seen)).flatten() {
        Some(routes) => routes,
        None => seen.iter().filter(|&&ip| !is_link_local(ip)).map(|ip| default_route(ip.is_ipv6())).collect(),
    };
    if settings.proxy.is_some() {
        // The proxy may reach what the host cannot, and every stand-in is an IPv4 address.
        if !seen.iter().any(IpAddr::is_ipv4) {
            plan.addresses.insert(Prefix { ip: stand_ins::SPARE.into(), length: 32 });
        }
        let versions = plan.addresses.iter().filter(|address| !is_link_local(address.ip));
        plan.routes = versions.map(|address| default_route(address.ip.is_ipv6())).collect();
    }
    Ok(plan)
}

/// Every table's routes as one table. Each has the source that the host would pick for
/// it, rules and all. `None` if they are too many.
fn mirrored_routes(host: Netlink, addresses: &BTreeSet<IpAddr>) -> Option<BTreeSet<Route>> {
    let unicast = u8::from(RouteType::Unicast);
    let mut kinds = BTreeMap::new();
    for message in routes(host).ok()? {
        let Route { to, kind, .. } = summarise(&message);
        let wanted = matches!(
            message.header.kind,
            RouteType::Unicast | RouteType::Unreachable | RouteType::Prohibit | RouteType::BlackHole
        );
        let automatic = is_link_local(to.ip) || to.ip.is_loopback() || (to.ip.is_ipv6() && to.ip.is_multicast());
        if wanted && !automatic {
            // If some table has a way there, let the host judge each connection.
            kinds
                .entry(to)
                .and_modify(|known: &mut u8| *known = if kind == unicast { kind } else { *known })
                .or_insert(kind);
        }
    }
    let mirror = |(&to, &kind): (&Prefix, &u8)| {
        let taken = to.sample(kinds.keys()).and_then(|ip| host.route_to(ip).ok());
        let source =
            taken.as_ref().and_then(|route| summarise(route).source).filter(|source| addresses.contains(source));
        Route { to, kind: if taken.is_some() { unicast } else { kind }, source }
    };
    (kinds.len() <= MOST_ROUTES).then(|| kinds.iter().map(mirror).collect())
}

/// The name and index for the guest's interface: those of the host's way out, so that
/// link-local addresses, such as a resolver's, mean the same inside.
pub fn primary_interface(pins: &Uplink) -> (String, u32) {
    let find = || {
        let socket = netlink::open().ok()?;
        let index = match &pins.interface {
            Some(name) => name_to_index(&socket, name).ok()?,
            None => far_addresses().find_map(|ip| Netlink(Fd::of(&socket)).interface_to(ip))?,
        };
        Some((index_to_name(&socket, index).ok()?, index)).filter(|_| index != 1)
    };
    find().unwrap_or(("eth0".into(), 2))
}

/// Refuses a `--source` or `--interface` that this host does not have.
pub fn check_uplink(pins: &Uplink) -> std::result::Result<(), String> {
    if !pins.is_pinned() {
        return Ok(());
    }
    let unreadable = |errno| format!("cannot read the host's addresses: {errno}; allow netlink sockets for weir");
    let socket = netlink::open().map_err(unreadable)?;
    let mut index = None;
    if let Some(name) = &pins.interface {
        let unknown =
            |_| format!("--interface {}: this host has no such interface; `ip link` lists them", printable(name));
        index = Some(name_to_index(&socket, name).map_err(unknown)?);
    }
    let Some(source) = pins.source.filter(|source| !source.is_loopback()) else { return Ok(()) };
    let all = addresses(Netlink(Fd::of(&socket))).map_err(unreadable)?;
    if all.iter().any(|(address, at)| address.ip == source && index.is_none_or(|index| index == *at)) {
        return Ok(());
    }
    let owner = pins.interface.as_deref().map_or("this host".into(), printable);
    Err(format!("--source {source}: {owner} has no such address; `ip address` lists them"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefix(ip: &str, length: u8) -> Prefix {
        Prefix { ip: ip.parse().unwrap(), length }
    }

    #[test]
    fn a_sample_avoids_more_specific_routes() {
        let default = prefix("0.0.0.0", 0);
        assert_eq!(default.sample([prefix("203.0.113.0", 24)].iter()), Some(FAR_V4[1].into()));
        assert_eq!(default.sample([prefix("128.0.0.0", 1)].iter()), None);
        assert_eq!(prefix("192.0.2.9", 32).sample([default].iter()), "192.0.2.9".parse().ok());
        assert_eq!(prefix("2001:db8:2::", 64).sample([default].iter()), "2001:db8:2::4d".parse().ok());
    }
}
