//! What a server and a guest are started with. Both are stored as JSON beside the server's
//! state, so a field may be added, with a default, but never changed.

use crate::link::{Layout, Link};
use crate::{Ports, Rule};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerSettings {
    pub name: String,
    /// It takes any number of guests, and runs until it is stopped.
    pub shared: bool,
    pub disabled: Vec<Remedy>,
    /// Builds with debug assertions crash on reading any stream from this port, for tests.
    pub fatal_port: Option<u16>,
}

impl ServerSettings {
    pub fn uses(&self, remedy: Remedy) -> bool {
        !self.disabled.contains(&remedy)
    }
}

/// A guest's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub name: String,
    pub uplink: Uplink,
    /// The ports on which traffic between the guest's own processes passes the tree.
    pub loopback: Ports,
    /// Whether the calls that open flows come to us too, so that each flow's process is known.
    pub pids: bool,
    pub disabled: Vec<Remedy>,
    /// The command's first process, or the one that names or serves any other guest.
    pub pid: i32,
    /// Whether the guest's `bind` and `listen` calls come to us.
    pub supervised: bool,
    /// The host's interface that the guest's stands for. A command's has the same index.
    pub link_index: u32,
    /// The server notes the rules that the guest's traffic would need.
    pub learn: bool,
    pub proxy: Option<Proxy>,
    /// It can neither connect nor bind TCP by itself, so it can be handed the host's sockets.
    pub sockets: bool,
    /// Its filters set packets for other guests aside.
    pub neighbourly: bool,
    /// What other guests reach it by. The server chooses it.
    pub address: Option<Ipv4Addr>,
    /// For a guest that is no command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Link>,
}

/// What a guest's TCP leaves through. As JSON, it may have [`Proxy::LONGEST`] bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub kind: ProxyKind,
    pub address: SocketAddr,
    /// A user and a password, of at most 255 bytes each.
    pub credentials: Option<(String, String)>,
    /// From `NO_PROXY`: the hosts that are reached without it.
    pub direct: Vec<Rule>,
}

impl Proxy {
    pub const LONGEST: usize = 32 << 10;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyKind {
    Http,
    Socks5,
}

impl Settings {
    pub fn layout(&self) -> Option<&Layout> {
        self.link.as_ref()?.layout.as_ref()
    }

    pub fn is_a_machine(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.machine)
    }

    /// Whether the guest's loopback leads to the host's.
    pub fn uses_loopback(&self) -> bool {
        self.layout().is_none_or(|layout| layout.loopback.is_some())
    }

    pub fn uses(&self, remedy: Remedy) -> bool {
        !self.disabled.contains(&remedy)
    }
}

/// What pins the way out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Uplink {
    pub source: Option<IpAddr>,
    pub interface: Option<String>,
    pub dns: Option<IpAddr>,
}

impl Uplink {
    pub fn is_pinned(&self) -> bool {
        self.source.is_some() || self.interface.is_some()
    }
}

/// An optimisation that can be turned off, to measure what it gains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Remedy {
    /// No system calls that move no data, and one wake-up for many messages.
    Quiet,
    /// Offloads, and many datagrams to a call.
    Batch,
    /// Remembering the last conversation.
    Cache,
    Splice,
    /// Header templates.
    Template,
    /// Polling briefly before sleep.
    Poll,
}
