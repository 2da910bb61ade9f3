//! The control protocol: one JSON object a line, each way. See `docs/control.md`.
//!
//! Within a version, requests and fields are only added. Readers ignore unknown fields.

use crate::{Publish, Rate, Transport};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

pub const VERSION: u32 = 1;
pub const LONGEST_REQUEST: usize = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub version: u32,
    #[serde(flatten)]
    pub request: Request,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    /// Gives a [`Server`].
    Status,
    /// Gives a list of [`Flow`].
    Flows,
    /// Gives [`Stats`].
    Stats,
    /// Gives [`Traffic`].
    Traffic,
    /// Gives a list of [`LogEntry`].
    Log,
    /// Measures the time in each layer for this long.
    Time {
        milliseconds: u32,
    },
    Publish(Publish),
    /// Returns once the ports that the guest has closed are free on the host.
    Settle,
    /// Returns once the binary has shown that it can read the state. The change follows.
    Upgrade {
        binary: PathBuf,
    },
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
    /// How often the worker has been replaced after dying.
    pub restarts: u32,
    pub upgrades: u32,
    pub guests: Vec<Guest>,
    pub vifs: Vec<Vif>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {
    pub name: String,
    pub pid: i32,
    pub vif: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vif {
    pub path: String,
    pub up: Lane,
    pub down: Lane,
}

/// One direction of a VIF, in IP bytes and 1500-byte packets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lane {
    pub rate: Rate,
    pub bytes: u64,
    pub packets: u64,
    pub drops: u64,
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
    pub reason: String,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    /// Seconds since 1970.
    pub time: u64,
    pub message: String,
}
