//! Addresses and routes at both ends of an attached guest's link.

use crate::guests::link::LOCAL_TABLE;
use crate::guests::mirror::{GATEWAY_V4, GATEWAY_V6, await_local, link_local_is_ours};
use crate::netlink::{Netlink, family};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netweir_control::link::{Link, Network};
use netweir_sys::Result;
use netweir_wire::MTU;
use std::net::IpAddr;

fn default_route(gateway: IpAddr, index: u32, flags: RouteFlags) -> RouteMessage {
    let mut route = RouteMessage::default();
    let header = &mut route.header;
    (header.address_family, header.table, header.flags) = (family(gateway), RouteHeader::RT_TABLE_MAIN, flags);
    (header.protocol, header.kind) = (RouteProtocol::Boot, RouteType::Unicast);
    route.attributes = vec![RouteAttribute::Oif(index), RouteAttribute::Gateway(gateway.into())];
    route
}

/// Has all that the relay sends go to the guest, whatever addresses that has. What arrives is local all the same.
pub fn lead_all_back(relay: Netlink, link: &Link, index: u32) -> Result<()> {
    let lead = |gateway: IpAddr| {
        let rule = |priority, table| {
            let mut rule = RuleMessage::default();
            (rule.header.family, rule.header.table, rule.header.action) = (family(gateway), table, RuleAction::ToTable);
            rule.attributes.push(RuleAttribute::Priority(priority));
            rule
        };
        let mut own = rule(1, RouteHeader::RT_TABLE_MAIN);
        own.attributes.push(RuleAttribute::Iifname("lo".into()));
        let mut route = default_route(gateway, index, RouteFlags::Onlink);
        // With offloads, larger segments gain nothing, and make windows coarse.
        let mtu = if link.plain { link.mtu.into() } else { MTU.min(link.mtu.into()) };
        route.attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu.try_into().unwrap_or(0))]));
        [Message::NewRoute(route), Message::NewRule(own), Message::NewRule(rule(2, LOCAL_TABLE))]
            .into_iter()
            .try_for_each(|it| relay.create(it))?;
        relay.ask(Message::DelRule(rule(0, LOCAL_TABLE))).map(drop)
    };
    // The host may lack IPv6.
    let _ = lead(GATEWAY_V6.into()).and_then(|()| relay.create(link_local_is_ours(index)));
    lead(GATEWAY_V4.into())
}

pub fn configure(guest: Netlink, network: &Network, index: u32) -> Result<()> {
    let (ip, mut address) = (network.address, AddressMessage::default());
    (address.header.family, address.header.prefix_len, address.header.index) = (family(ip), network.prefix, index);
    address.attributes =
        vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip), AddressAttribute::Flags(AddressFlags::Nodad)];
    guest.replace(Message::NewAddress(address))?;
    await_local(guest, ip);
    let flags = if network.contains(network.gateway) { RouteFlags::empty() } else { RouteFlags::Onlink };
    guest.replace(Message::NewRoute(default_route(network.gateway, index, flags)))
}
