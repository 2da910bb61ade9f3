//! The host's address and gateway, which pasta and passt give their guests too.

use crate::guests::mirror::{addresses, routes, summarise};
use crate::netlink::{self, Netlink, ip_of};
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};
use netweir_sys::Fd;
use rustix::net::netdevice::{index_to_name, name_to_index};
use std::net::IpAddr;

pub struct Template {
    pub interface: String,
    pub address: IpAddr,
    pub prefix: u8,
    pub gateway: Option<IpAddr>,
}

fn part<T>(route: &RouteMessage, pick: impl Fn(&RouteAttribute) -> Option<T>) -> Option<T> {
    route.attributes.iter().find_map(pick)
}

/// From this interface, or else from the one with the default route, or with any.
pub fn template(interface: Option<&str>, v6: bool) -> Option<Template> {
    let socket = netlink::open().ok()?;
    let host = Netlink(Fd::of(&socket));
    let wanted = interface.map(|name| name_to_index(&socket, name)).transpose().ok()?;
    let mut own = addresses(host).ok()?;
    own.retain(|(address, index)| {
        let link_local = matches!(address.ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        address.ip.is_ipv6() == v6 && !link_local && wanted.is_none_or(|wanted| wanted == *index)
    });
    let way_out =
        |route: &RouteMessage| part(route, |it| if let RouteAttribute::Oif(index) = it { Some(*index) } else { None });
    let mut all = routes(host).unwrap_or_default();
    all.retain(|route| {
        let usual = route.header.table == RouteHeader::RT_TABLE_MAIN && route.header.kind == RouteType::Unicast;
        usual && summarise(route).to.ip.is_ipv6() == v6 && own.iter().any(|(_, index)| way_out(route) == Some(*index))
    });
    let metric = |route: &RouteMessage| {
        part(route, |it| if let RouteAttribute::Priority(metric) = it { Some(*metric) } else { None })
    };
    let best = all.iter().min_by_key(|route| (route.header.destination_prefix_length, metric(route)));
    let (index, source) = (best.and_then(way_out), best.and_then(|route| summarise(route).source));
    own.retain(|(_, at)| index.is_none_or(|index| index == *at));
    let (address, index) = own.iter().find(|(address, _)| Some(address.ip) == source).or(own.first())?;
    let gateway =
        best.and_then(|route| part(route, |it| if let RouteAttribute::Gateway(ip) = it { ip_of(ip) } else { None }));
    Some(Template {
        interface: index_to_name(&socket, *index).ok()?,
        address: address.ip,
        prefix: address.length,
        gateway: gateway.filter(|gateway| gateway.is_ipv6() == v6),
    })
}

/// An address of the host's, by itself or by its interface's name.
pub fn address_of(text: &str, v6: bool) -> Option<IpAddr> {
    let Ok(ip) = text.parse::<IpAddr>() else { return template(Some(text), v6).map(|found| found.address) };
    let socket = netlink::open().ok()?;
    let has_it = ip.is_loopback() || addresses(Netlink(Fd::of(&socket))).ok()?.iter().any(|(own, _)| own.ip == ip);
    (has_it && ip.is_ipv6() == v6).then_some(ip)
}
