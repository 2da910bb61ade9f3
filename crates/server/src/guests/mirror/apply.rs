//! Making the guest and the relay match a plan. It works from what they have now,
//! so a new controller can finish what a dead one began.

use super::survey::{addresses, routes, summarise};
use super::{Plan, Prefix, Route, is_link_local};
use crate::guests::link::{LOCAL_TABLE, LOOPBACK_INDEX, guest_index, relay_index};
use crate::netlink::{Netlink, family};
use crate::state::{Handle, Handles};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netweir_control::Settings;
use netweir_sys::Result;
use netweir_wire::neighbours;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Marks the routes that are ours to change.
const OURS: RouteProtocol = RouteProtocol::Other(119);
const LINK_LOCAL: Prefix = Prefix { ip: IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), length: 10 };
/// Nobody has these. Routing through them keeps the neighbour table to one entry each.
pub const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 255, 254);
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0x7765, 0x6972);

pub fn apply(plan: &Plan, settings: &Settings, handles: Handles) -> Result<()> {
    let (guest, relay) = (Netlink(handles[Handle::GuestNetlink]), Netlink(handles[Handle::RelayNetlink]));
    guest.drain();
    relay.drain();
    let link = guest_index(settings);

    // In the relay everything is local, except the guest.
    let back = |address: &Prefix| {
        let to = Prefix { ip: address.ip, length: if address.ip.is_ipv4() { 32 } else { 128 } };
        Route { to, kind: RouteType::Unicast.into(), source: None }
    };
    let on_link = plan.addresses.iter().any(|address| is_link_local(address.ip)).then(on_link);
    // An attached guest's relay has a rule in place of these.
    if settings.link.is_none() {
        match_routes(relay, &plan.addresses.iter().map(back).chain(on_link).collect(), |route| {
            in_relay(route, relay_index(settings))
        })?;
    }

    let present = || -> Result<BTreeSet<_>> {
        Ok(addresses(guest)?.into_iter().filter(|(_, index)| *index == link).map(|(address, _)| address).collect())
    };
    for stale in present()?.difference(&plan.addresses) {
        let _ = guest.ask(Message::DelAddress(address_message(stale, link)));
    }
    // Read again: removing an address removes the others in its subnet.
    let added: Vec<_> = plan.addresses.difference(&present()?).copied().collect();
    let added: Vec<_> = added
        .iter()
        .filter(|address| guest.replace(Message::NewAddress(address_message(address, link))).is_ok())
        .collect();
    for address in added.iter().filter(|address| address.ip.is_ipv6() && !is_link_local(address.ip)) {
        await_local(guest, address.ip);
    }

    // After the addresses: an interface loses its routes with the last of those.
    if let Some(own) = settings.address {
        lead_to_neighbours(guest, own, link)?;
    }
    match_routes(guest, &plan.routes, |route| {
        let mut message = route_message(route, RouteHeader::RT_TABLE_MAIN);
        if message.header.kind == RouteType::Unicast {
            let gateway = if route.to.ip.is_ipv4() { IpAddr::V4(GATEWAY_V4) } else { IpAddr::V6(GATEWAY_V6) };
            message.header.flags = RouteFlags::Onlink;
            message.attributes.extend([RouteAttribute::Oif(link), RouteAttribute::Gateway(gateway.into())]);
        }
        message
    })
}

/// The kernel looks for a link-local destination only among the routes of the interface that it came by.
fn on_link() -> Route {
    Route { to: LINK_LOCAL, kind: RouteType::Local.into(), source: None }
}

fn in_relay(route: &Route, index: u32) -> RouteMessage {
    let mut message = route_message(route, LOCAL_TABLE);
    message.attributes.push(RouteAttribute::Oif(index));
    message
}

pub fn link_local_is_ours(index: u32) -> Message {
    Message::NewRoute(in_relay(&on_link(), index))
}

/// By routes alone, so that programs which list their addresses see only the host's.
fn lead_to_neighbours(guest: Netlink, own: Ipv4Addr, link: u32) -> Result<()> {
    let route = |ip: Ipv4Addr, length, kind: RouteType, table| {
        let source = (kind == RouteType::Unicast).then_some(own.into());
        let mut message =
            route_message(&Route { to: Prefix { ip: ip.into(), length }, kind: kind.into(), source }, table);
        message.header.protocol = RouteProtocol::Static;
        message.header.scope = if source.is_some() { RouteScope::Link } else { RouteScope::Host };
        message.attributes.push(RouteAttribute::Oif(if source.is_some() { link } else { LOOPBACK_INDEX }));
        guest.replace(Message::NewRoute(message))
    };
    route(own, 32, RouteType::Local, LOCAL_TABLE)?;
    route(neighbours::JOINED, neighbours::PREFIX, RouteType::Local, LOCAL_TABLE)?;
    route(neighbours::NETWORK, neighbours::PREFIX, RouteType::Unicast, RouteHeader::RT_TABLE_MAIN)
}

/// An IPv6 address takes packets only a moment after it is added.
pub fn await_local(guest: Netlink, ip: IpAddr) {
    for _ in 0..2000 {
        if guest.route_to(ip).is_ok_and(|route| route.header.kind == RouteType::Local) {
            return;
        }
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
}

/// A route that the guest's kernel refuses, as one of a disabled IP version, is left out.
fn match_routes(netlink: Netlink, wanted: &BTreeSet<Route>, message: impl Fn(&Route) -> RouteMessage) -> Result<()> {
    let present: BTreeSet<_> =
        routes(netlink)?.iter().filter(|route| route.header.protocol == OURS).map(summarise).collect();
    for route in wanted.difference(&present) {
        let _ = netlink.replace(Message::NewRoute(message(route)));
    }
    let destinations: BTreeSet<_> = wanted.iter().map(|route| route.to).collect();
    for route in present.iter().filter(|route| !destinations.contains(&route.to)) {
        let _ = netlink.ask(Message::DelRoute(message(route)));
    }
    Ok(())
}

fn route_message(route: &Route, table: u8) -> RouteMessage {
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    (header.address_family, header.destination_prefix_length) = (family(route.to.ip), route.to.length);
    (header.table, header.protocol, header.kind) = (table, OURS, route.kind.into());
    message.attributes.push(RouteAttribute::Destination(route.to.ip.into()));
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    message
}

fn address_message(address: &Prefix, index: u32) -> AddressMessage {
    let mut message = AddressMessage::default();
    (message.header.family, message.header.prefix_len, message.header.index) =
        (family(address.ip), address.length, index);
    let flags =
        if is_link_local(address.ip) { AddressFlags::Nodad } else { AddressFlags::Nodad | AddressFlags::Noprefixroute };
    message.attributes = vec![
        AddressAttribute::Local(address.ip),
        AddressAttribute::Address(address.ip),
        AddressAttribute::Flags(flags),
    ];
    message
}
