//! A VIF's policy, as the protocol carries it.

use crate::Rule;
use serde::{Deserialize, Serialize};

pub const HIGHEST_WEIGHT: u32 = 10_000;
pub const HIGHEST_PRIORITY: i32 = 1000;
/// For a delay, a jitter, a queue and `background`.
pub const LONGEST_TIME_US: u64 = 60_000_000;
pub const LONGEST_QUEUE: u32 = 100_000;
pub const LONGEST_TRACE: usize = 2_000_000;

/// A change of policy. What it leaves out stays as it is, or has its default in a new VIF.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub up: Way,
    pub down: Way,
    /// Each list replaces the one before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Allow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny: Option<Vec<Rule>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<FlowPath>,
    /// It replaces the one before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub viflet: Option<crate::Plugin>,
}

/// How the connections of a guest that can be handed sockets are carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FlowPath {
    /// As the VIF above has it.
    #[default]
    Inherit,
    Frames,
    Sockets,
}

impl FlowPath {
    pub const ALL: [FlowPath; 3] = [FlowPath::Inherit, FlowPath::Frames, FlowPath::Sockets];

    pub fn word(self) -> &'static str {
        ["inherit", "frames", "sockets"][self as usize]
    }
}

impl std::str::FromStr for FlowPath {
    type Err = String;

    fn from_str(text: &str) -> Result<FlowPath, String> {
        let known = FlowPath::ALL.into_iter().find(|path| path.word().eq_ignore_ascii_case(text.trim()));
        known.ok_or("write frames or sockets, or inherit to leave it to the VIF above".into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Allow {
    /// There is no allow-list.
    All,
    Only(Vec<Rule>),
}

/// Classic BPF for Ethernet frames. One without instructions removes a filter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// For listings.
    pub text: String,
    /// Each instruction as `tcpdump -ddd` prints it.
    pub program: Vec<(u16, u8, u8, u32)>,
}

impl Policy {
    pub fn is_empty(&self) -> bool {
        *self == Policy::default()
    }
}

/// One direction of a [`Policy`]. Zero turns a rate, a time or a percentage off.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Way {
    /// Bits per second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub background_us: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block: Option<Block>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay_us: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jitter_us: Option<u64>,
    /// Per cent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reorder: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Queue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<Trace>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<Filter>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Block {
    #[default]
    None,
    /// Everything waits, and goes on when the block is lifted.
    Hold,
    /// Packets vanish.
    Drop,
    /// Connections are reset, and new ones fail at once.
    Refuse,
}

/// The depth of a drop-tail queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Queue {
    #[default]
    None,
    Us(u64),
    Packets(u32),
}

/// A Mahimahi trace. One without gaps removes the trace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    /// For listings.
    pub name: String,
    /// For each chance to deliver 1500 bytes, the milliseconds since the one before.
    pub gaps: Vec<u32>,
}
