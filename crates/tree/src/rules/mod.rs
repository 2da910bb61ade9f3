//! Which hosts a VIF's flows may reach.

mod judge;
mod set;
mod text;

pub use judge::{Lists, Peer, Reason, Standing, is_private};
pub use set::RuleSet;

use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// In one list.
pub const MOST_RULES: usize = 250_000;

/// `HOST[:PORTS][/PROTOCOL]`, which is also its form in JSON.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub host: Host,
    /// Each range as its first and last port. Empty for any port, and then also for pings.
    pub ports: Vec<(u16, u16)>,
    pub service: Service,
}

/// Names are lower-case ASCII of at most 253 bytes, with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    /// `*`.
    Any,
    /// The host's loopback, in both IP versions.
    Localhost,
    Name(String),
    /// `*.name`, without the `*.`.
    Below(String),
    /// An address that is not IPv4-mapped and has no bits beyond the prefix, and the prefix's length.
    Net(IpAddr, u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    All,
    Tcp,
    Udp,
    /// `/icmp`: pings. It has no ports.
    Icmp,
    /// `/dns`: the name may be looked up, and no more. It has no ports.
    Lookup,
}
