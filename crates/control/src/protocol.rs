//! The control protocol: one JSON object a line, each way. See `docs/control.md`.
//!
//! Within a version, requests and fields are only added. Readers ignore unknown fields.

use crate::plugins::Service;
use crate::{Allow, Block, Filter, FlowPath, Plugin, Policy, Publish, Queue, Rate, Rule, Settings, Transport};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

pub const VERSION: u32 = 1;
/// Grows when requests gain something that a server must not overlook: see [`Request::revision`].
pub const REVISION: u32 = 4;
/// The last notice of a server that did not die.
pub const STOPPED: &str = "the server was stopped";
/// Room for a trace each way, or for a configuration of all the VIFs that a server can have.
pub const LONGEST_REQUEST: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub version: u32,
    #[serde(flatten)]
    pub request: Request,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "one is made for each call, and boxing would change the type")]
pub enum Request {
    /// Gives a [`Server`].
    Status,
    /// Gives a list of [`Vif`]: this one and all below it, each before its children.
    Vifs {
        path: Option<String>,
    },
    /// Gives a list of [`Flow`]: those of this VIF and all below it.
    Flows {
        path: Option<String>,
    },
    /// Gives [`Changed`], as do all down to `Configure`.
    AddVif(VifChange),
    SetVif(VifChange),
    RemoveVif {
        path: String,
    },
    /// Attaches a guest, a process or one socket. Without `pid`, it is the caller.
    Move {
        pid: Option<i32>,
        fd: Option<i32>,
        path: String,
    },
    Nice {
        pid: i32,
        rate: Rate,
    },
    /// Replaces the VIFs that a file declares, parents first. An error that is about one of
    /// them starts with its path and a colon.
    Configure {
        file: PathBuf,
        vifs: Vec<VifChange>,
    },
    /// Resets the flows of this VIF and all below it. Gives their number.
    Kill {
        path: String,
        #[serde(rename = "match")]
        matching: Option<String>,
    },
    /// Makes a guest of the namespaces whose descriptors come with the request. Gives [`Joined`].
    Join {
        settings: Settings,
        path: String,
        #[serde(default)]
        policy: Policy,
    },
    /// Moves the caller, a guest's process, to a VIF; with a policy, to a new child of it. Gives [`Changed`].
    Enter {
        name: String,
        path: String,
        #[serde(default)]
        policy: Policy,
    },
    /// Gives [`Rules`].
    Rules {
        path: String,
    },
    /// Copies packets to a ring: those of a VIF and all below it, or else all of one guest's. It comes with
    /// the ring and one end of a socket pair, and lasts until either end is closed. Gives [`Changed`].
    Capture {
        path: String,
        guest: Option<u32>,
        filter: Option<Filter>,
    },
    /// Sends a VIF's packets to a ring in place of their way, and takes packets from a second one.
    /// It comes with both and one end of a socket pair, and lasts until `undivert`. Gives [`Changed`].
    Divert {
        path: String,
        filter: Option<Filter>,
    },
    /// Gives [`Changed`].
    Undivert {
        path: String,
    },
    /// Gives [`Changed`], as does the next.
    AddService {
        path: String,
        service: Service,
        plugin: Plugin,
        /// One of this name may exist.
        #[serde(default)]
        replace: bool,
    },
    /// Without a path, it is the caller's only service of this name.
    RemoveService {
        path: Option<String>,
        name: String,
    },
    /// Gives a list of [`Loaded`](crate::plugins::Loaded): those of this VIF and all below it.
    Plugins {
        path: Option<String>,
    },
    /// Gives [`Place`].
    Describe {
        path: String,
        #[serde(default)]
        children: bool,
    },
    /// Gives the pids of the processes in this VIF itself.
    Members {
        path: String,
    },
    /// Gives the VIF that a guest, a process or a socket is attached to.
    Locate {
        pid: i32,
        fd: Option<i32>,
    },
    /// Gives the VIF's viflet as a [`Plugin`], or null.
    Viflet {
        path: String,
    },
    /// Sends an Ethernet frame as if a flow of this VIF, or of one below it, had.
    Inject {
        path: String,
        #[serde(serialize_with = "crate::plugins::encode", deserialize_with = "crate::plugins::decode")]
        frame: Arc<[u8]>,
    },
    /// Gives [`Events`]. Without `from` there are none, and the server begins to keep them.
    Events {
        from: Option<u64>,
    },
    /// Ends a shared server. Its socket is gone when the answer comes.
    Stop,
    /// Gives [`Stats`].
    Stats,
    /// Gives [`Traffic`]. Here and below, `guest` is an id; a private server's needs none.
    Traffic {
        guest: Option<u32>,
    },
    /// Gives a list of [`LogEntry`].
    Log,
    /// Measures the time in each layer for this long.
    Time {
        milliseconds: u32,
    },
    Publish {
        #[serde(flatten)]
        ports: Publish,
        #[serde(rename = "for")]
        guest: Option<u32>,
    },
    /// As `publish`, with more choices.
    Forward {
        #[serde(flatten)]
        forward: Forward,
        #[serde(rename = "for")]
        guest: Option<u32>,
    },
    /// Closes published ports. Their connections stay open.
    Unpublish {
        #[serde(flatten)]
        ports: Publish,
        #[serde(rename = "for")]
        guest: Option<u32>,
    },
    /// What the process that serves a machine has seen of it.
    Machine {
        #[serde(flatten)]
        news: MachineNews,
        guest: Option<u32>,
    },
    /// Returns once the ports that the guest has closed are free on the host.
    Settle {
        guest: Option<u32>,
    },
    /// Returns once the binary has shown that it can read the state. The change follows.
    Upgrade {
        binary: PathBuf,
    },
}

impl Request {
    /// The modules that it brings. Each viflet comes with its VIF's path, and a service's with the service.
    pub fn plugins(&self) -> Vec<(&str, &Plugin, Option<&Service>)> {
        let policies = match self {
            Request::AddService { path, service, plugin, .. } => return vec![(path, plugin, Some(service))],
            Request::AddVif(change) | Request::SetVif(change) => vec![(&change.path, &change.policy)],
            Request::Configure { vifs, .. } => vifs.iter().map(|change| (&change.path, &change.policy)).collect(),
            Request::Enter { path, policy, .. } | Request::Join { path, policy, .. } => vec![(path, policy)],
            _ => Vec::new(),
        };
        let viflets =
            policies.into_iter().filter_map(|(path, policy)| Some((path.as_str(), policy.viflet.as_ref()?, None)));
        viflets.filter(|(_, plugin, _)| !plugin.module.is_empty()).collect()
    }

    /// The least that a server needs. An older one would ignore a list or a filter, and let all pass.
    pub fn revision(&self) -> u32 {
        let guards = |policy: &Policy| {
            let filters = [&policy.up, &policy.down]
                .map(|way| way.filter.as_ref().is_some_and(|filter| !filter.program.is_empty()));
            matches!(policy.allow, Some(Allow::Only(_)))
                || policy.deny.as_ref().is_some_and(|rules| !rules.is_empty())
                || filters != [false; 2]
        };
        let changes = |change: &VifChange| guards(&change.policy) || change.match_program.is_some();
        match self {
            Request::RemoveService { .. } | Request::Plugins { .. } => return 4,
            _ if !self.plugins().is_empty() => return 4,
            Request::Join { settings, .. } if settings.link.is_some() => return 3,
            Request::Join { settings, .. } if settings.sockets => return 2,
            _ => {}
        }
        u32::from(match self {
            Request::AddVif(change) | Request::SetVif(change) => changes(change),
            Request::Configure { vifs, .. } => vifs.iter().any(changes),
            Request::Enter { policy, .. } => guards(policy),
            Request::Join { settings, policy, .. } => guards(policy) || settings.learn || settings.proxy.is_some(),
            Request::Rules { .. } | Request::Capture { .. } | Request::Divert { .. } | Request::Undivert { .. } => true,
            _ => false,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    #[serde(flatten)]
    pub ports: Publish,
    /// The guest's address that clients are sent to, if not the usual.
    pub to: Option<IpAddr>,
    /// Ports that are taken, or need privilege, are left out.
    #[serde(default)]
    pub lenient: bool,
}

impl From<Publish> for Forward {
    fn from(ports: Publish) -> Forward {
        Forward { ports, to: None, lenient: false }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MachineNews {
    /// The IPv6 address at which it can be reached.
    pub address: Option<Ipv6Addr>,
    /// How many of its frames have been dropped so far: for their source, and for being malformed.
    pub forged: u64,
    pub malformed: u64,
    /// It may have forgotten its connections.
    pub booted: bool,
    /// It has gone, and another may come.
    pub off: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VifChange {
    pub path: String,
    #[serde(default)]
    pub policy: Policy,
    /// Which of its parent's flows the VIF takes. An empty one takes none.
    #[serde(rename = "match")]
    pub matching: Option<String>,
    /// If given, it judges each flow's first packet, and `matching` is only for listings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub match_program: Option<Vec<(u16, u8, u8, u32)>>,
    /// A user id.
    pub owner: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changed {
    /// The VIF, as listings spell it.
    pub path: String,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Joined {
    pub guest: Guest,
    pub warnings: Vec<String>,
    /// Its VIF, or one above, delays or loses packets.
    pub impaired: bool,
    /// The server's [`REVISION`].
    #[serde(default)]
    pub revision: u32,
}

/// One VIF, and what the caller may do there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub vif: Vif,
    /// Its owner's user id.
    pub user: u32,
    /// Add to it, attach to it and capture it.
    pub may_use: bool,
    pub may_change: bool,
    /// Their names, if they were asked for.
    pub children: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Guest(Guest),
    GuestEnd(Guest),
    Flow(NewFlow),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewFlow {
    pub guest: String,
    pub pid: Option<i32>,
    pub vif: String,
    pub protocol: Transport,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The name by which the guest had looked its peer up.
    pub host: Option<String>,
    pub inbound: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Events {
    pub events: Vec<Event>,
    /// What to ask from next.
    pub next: u64,
    /// Some were forgotten before they were asked for.
    pub missed: bool,
}

/// One VIF's own lists, in no particular order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    pub allow: Allow,
    pub deny: Vec<Rule>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response<T> {
    Ok(T),
    Error(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Server {
    pub name: String,
    pub version: String,
    pub socket: PathBuf,
    pub keeper_pid: i32,
    pub spare_pid: i32,
    pub worker_pid: i32,
    pub controller_pid: i32,
    pub porter_pid: i32,
    /// The server's [`REVISION`].
    #[serde(default)]
    pub revision: u32,
    /// How often the worker has been replaced after dying.
    pub restarts: u32,
    pub upgrades: u32,
    pub shared: bool,
    /// The configuration file that was last applied.
    pub config: Option<PathBuf>,
    /// The guest that asked, if one did.
    pub caller: Option<Guest>,
    pub guests: Vec<Guest>,
    /// The root, and each guest's VIF.
    pub vifs: Vec<Vif>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {
    /// Never used twice by one server.
    pub id: u32,
    pub name: String,
    pub pid: i32,
    pub vif: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Vif {
    pub path: String,
    /// A user's name, or else the number.
    pub owner: String,
    #[serde(rename = "match")]
    pub matching: Option<String>,
    /// Of this VIF itself, not of those below it.
    pub guests: u32,
    pub flows: u32,
    /// How many rules its lists have. Null without an allow-list.
    #[serde(default)]
    pub allow: Option<u32>,
    #[serde(default)]
    pub deny: u32,
    /// The expression of the packets that are diverted; empty for all.
    #[serde(default)]
    pub divert: Option<String>,
    #[serde(default)]
    pub captures: u32,
    /// The name of its viflet's module.
    #[serde(default)]
    pub viflet: Option<String>,
    #[serde(default)]
    pub viflet_failed: bool,
    /// The VIF's own choice.
    #[serde(default)]
    pub flow_path: FlowPath,
    pub up: Lane,
    pub down: Lane,
}

/// One direction of a VIF. Counters are in IP bytes and 1500-byte packets, and include the VIFs below.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lane {
    pub rate: Rate,
    pub bytes: u64,
    pub packets: u64,
    pub drops: u64,
    /// How long traffic has lately waited for its turn, or in a `queue`.
    pub queue_delay_us: u64,
    pub min: Rate,
    pub weight: u32,
    pub priority: i32,
    pub background_us: u64,
    pub block: Block,
    pub delay_us: u64,
    pub jitter_us: u64,
    pub loss: f64,
    pub reorder: f64,
    pub seed: u64,
    pub queue: Queue,
    /// The trace's name.
    pub trace: Option<String>,
    /// The filter's text, and its sixteen scratch words.
    #[serde(default)]
    pub filter: Option<String>,
    #[serde(default)]
    pub filter_counters: Vec<u32>,
}

/// Bytes are payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub guest: String,
    pub pid: Option<i32>,
    pub vif: String,
    pub protocol: Transport,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub path: String,
    /// Why it is on frames, though its guest can be handed sockets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    pub state: String,
    pub up_bytes: u64,
    pub down_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stats {
    pub name: String,
    /// Payload, both ways.
    pub bytes: u64,
    /// Spliced runs, and frames read or written. One can stand for many packets.
    pub frames: u64,
    pub packets: u64,
    pub system_calls: u64,
    /// Bytes copied into or out of the worker's memory.
    pub copied_bytes: u64,
    pub wakeups: u64,
    pub connections: u64,
    pub refused_over_quota: u64,
    pub dropped_datagrams: u64,
    pub shelved: u64,
    /// Frames of machines that were dropped for their source, and for being malformed.
    #[serde(default)]
    pub forged_frames: u64,
    #[serde(default)]
    pub malformed_frames: u64,
    /// Nanoseconds in each layer, while `time` requests were in force.
    pub layers: Layers,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layers {
    pub flow: u64,
    pub guest: u64,
    pub uplink: u64,
    pub tree: u64,
    pub polling: u64,
    pub asleep: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub hosts: Vec<Host>,
    pub refusals: Vec<Refusal>,
    /// The guest has gone, and what it wrote is still leaving.
    pub draining: bool,
    /// How many flows the guest has begun.
    pub flows: u64,
    /// Under `learn`: the allow-list that it has needed so far, sorted.
    #[serde(default)]
    pub needs: Vec<Rule>,
    /// It needed more than could be noted.
    #[serde(default)]
    pub needs_more: bool,
}

/// Bytes are payload. For `inbound` traffic, `port` is the guest's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host {
    /// The name that the guest looked up, or else the address.
    pub host: String,
    pub address: Option<IpAddr>,
    pub port: u16,
    pub protocol: Transport,
    pub inbound: bool,
    pub up_bytes: u64,
    pub down_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub host: String,
    pub port: u16,
    pub protocol: Transport,
    /// `not-allowed`, `private`, `unreadable`, `denied`, `quic`, `retry`, `reverse`, `inbound`, `filter`, `proxy` or `quota`.
    pub reason: String,
    pub count: u64,
    /// It was a lookup of `host`.
    #[serde(default)]
    pub lookup: bool,
    /// What `--allow` needs to let it pass.
    #[serde(default)]
    pub rule: Option<Rule>,
    /// It counts for `--fail-on-refusal`.
    #[serde(default)]
    pub fails: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    /// Seconds since 1970.
    pub time: u64,
    pub message: String,
}
