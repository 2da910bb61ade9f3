//! Serving a machine, and telling its server about it.

use super::Duty;
use crate::output;
use netweir_control::link::Layout;
use netweir_control::protocol::Request;
use netweir_server::Running;
use netweir_server::guests::machine::lan::{Lease, Offer};
use netweir_server::guests::machine::{Event, Machine};
use netweir_sys::Fd;
use std::net::IpAddr;

/// What a guest with this layout is told: its forwarders are its resolvers, and the host's search domains its own.
pub fn offer(layout: &Layout, mtu: u16) -> Offer {
    let mut offer = Offer { mtu: Some(mtu), search: netweir_server::host_resolvers().1, ..Offer::default() };
    for network in &layout.networks {
        match (network.address, network.gateway) {
            (IpAddr::V4(address), IpAddr::V4(gateway)) => {
                offer.v4 = Some(Lease { address, prefix: network.prefix, gateway })
            }
            (IpAddr::V6(address), IpAddr::V6(gateway)) => {
                offer.v6 = Some(address);
                offer.router_v6 = if gateway.is_unicast_link_local() { gateway } else { offer.router_v6 };
            }
            _ => {}
        }
        offer.resolvers.extend(network.forwarders.first());
    }
    offer
}

impl Duty for Machine {
    fn sources(&self) -> Vec<Fd> {
        Machine::sources(self)
    }

    fn due(&self) -> Option<u64> {
        Machine::due(self)
    }

    fn tend(&mut self, server: &Running) -> Option<i32> {
        for event in Machine::tend(self) {
            match event {
                Event::Say(message) => output::say(&message),
                Event::News(news) => {
                    drop(server.client.ask::<()>(Request::Machine { news, guest: Some(server.joined.guest.id) }))
                }
                Event::Over => return Some(0),
            }
        }
        None
    }
}
