//! Watches the counters of the host's link, which no contender can flatter.

use super::DATAGRAM_PAYLOAD;
use crate::clock;
use crate::timeline::Timeline;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::fs::read_to_string;

const PERIOD: f64 = 0.004;
/// A reading that took longer was interrupted, so its time is unknown.
const LONGEST_READING: f64 = 0.001;
/// Less waits for the next reading: a stray small packet must not mark the edge of a window.
const LEAST_STEP_BYTES: f64 = 500.0;
const ETHERNET_HEADER: f64 = 14.0;

/// As the guest sees it.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Up, Self::Down];

    pub fn name(self) -> &'static str {
        if self == Self::Up { "up" } else { "down" }
    }
}

impl Transport {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    pub fn name(self) -> &'static str {
        if self == Self::Tcp { "TCP" } else { "UDP" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Counters {
    bytes: f64,
    frames: f64,
}

pub fn watch(direction: Direction, transport: Transport, until: f64) -> Result<Timeline> {
    let routes = read_to_string("/proc/net/route")?;
    let link = routes.lines().nth(1).and_then(|route| route.split_whitespace().next());
    let link = link.context("the host has no route")?;
    let read = || counters(&read_to_string("/proc/net/dev")?, link, direction).context("cannot parse /proc/net/dev");
    let mut timeline = Timeline::default();
    let mut last = read()?;
    while clock::now() < until {
        clock::sleep(PERIOD);
        let (before, counters, after) = (clock::now(), read()?, clock::now());
        if after - before < LONGEST_READING && counters.bytes - last.bytes >= LEAST_STEP_BYTES {
            let step = Counters { bytes: counters.bytes - last.bytes, frames: counters.frames - last.frames };
            timeline.record(after, ip_bytes(step, transport));
            last = counters;
        }
    }
    Ok(timeline)
}

fn counters(table: &str, link: &str, direction: Direction) -> Option<Counters> {
    let row = table.lines().find_map(|line| line.trim_start().strip_prefix(link)?.strip_prefix(':'))?;
    let mut fields = row.split_whitespace().skip(if direction == Direction::Up { 8 } else { 0 });
    Some(Counters { bytes: fields.next()?.parse().ok()?, frames: fields.next()?.parse().ok()? })
}

/// A veth counts an offloaded frame's headers once, where a wire would repeat them in each packet.
/// Counters do not show where frames end, so this may miss one header of a frame's last packet.
fn ip_bytes(Counters { bytes, frames }: Counters, transport: Transport) -> f64 {
    let (headers, full_payload) = match transport {
        Transport::Tcp => (52.0, 1448.0), // IPv4, and TCP with timestamps
        Transport::Udp => (28.0, DATAGRAM_PAYLOAD as f64),
    };
    let payload = bytes - frames * (ETHERNET_HEADER + headers);
    payload + headers * (payload / full_payload).ceil().max(frames)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_is_what_the_host_transmits() {
        let table = "  eth01: 9 9 0 0 0 0 0 0 9 9\n   eth0: 100 2 0 0 0 0 0 0 3000 4 0 0\n";
        assert_eq!(counters(table, "eth0", Direction::Down), Some(Counters { bytes: 100.0, frames: 2.0 }));
        assert_eq!(counters(table, "eth0", Direction::Up), Some(Counters { bytes: 3000.0, frames: 4.0 }));
    }

    #[test]
    fn an_offloaded_frame_counts_as_the_packets_it_stands_for() {
        let tcp = |bytes, frames| ip_bytes(Counters { bytes, frames }, Transport::Tcp);
        assert_eq!(tcp(66.0 + 10.0 * 1448.0, 1.0), 15_000.0);
        assert_eq!(tcp(10.0 * 1514.0, 10.0), 15_000.0);
        assert_eq!(tcp(3.0 * 66.0, 3.0), 3.0 * 52.0);
        assert_eq!(ip_bytes(Counters { bytes: 42.0 + 2800.0, frames: 1.0 }, Transport::Udp), 2.0 * 1428.0);
    }
}
