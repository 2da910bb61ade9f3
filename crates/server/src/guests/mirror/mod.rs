//! The guest gets the host's own addresses and routes, and keeps up with them.
//!
//! So `getsockname`, `bind`, address sorting and "network is unreachable" are as they
//! would be natively. Where a packet really leaves is still the host's decision.

mod apply;
mod survey;

pub use apply::{GATEWAY_V4, GATEWAY_V6, apply, await_local, link_local_is_ours};
pub use survey::{addresses, check_uplink, primary_interface, routes, summarise, survey};

use std::collections::BTreeSet;
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    pub ip: IpAddr,
    pub length: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub to: Prefix,
    /// The kernel's number for unicast, unreachable, prohibit or blackhole.
    pub kind: u8,
    pub source: Option<IpAddr>,
}

/// What the guest should have.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub addresses: BTreeSet<Prefix>,
    pub routes: BTreeSet<Route>,
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
