//! `--background`: watching each stream's round trip on the real link.

use super::Worker;
use crate::uplinks::Pacing;
use netweir_flow::stream::Side;
use netweir_tree::{Direction, MICROSECOND, SECOND, Sample, Yielding};
use rustc_hash::FxHashMap;
use std::net::IpAddr;

/// How long a peer's shortest round trip is believed. Routes change.
const MEMORY: u64 = 600 * SECOND;
const MOST_PEERS: usize = 4096;

#[derive(Default)]
pub struct GivingWay {
    streams: FxHashMap<u32, [Yielding; 2]>,
    /// Each peer's shortest round trip, and when it was seen. A stream that starts beside
    /// another would otherwise take that one's queue for distance.
    bases: FxHashMap<IpAddr, (u64, u64)>,
}

impl GivingWay {
    pub fn forget(&mut self, flow: u32) {
        if !self.streams.is_empty() {
            self.streams.remove(&flow);
        }
    }
}

impl Worker {
    /// For a background stream that has just moved.
    pub(super) fn give_way(&mut self, id: u32, direction: Direction) {
        let (flow, now) = (&self.state.flows[id], self.now);
        let (socket, pacing) = (flow.socket(Side::Host), flow.paced.get());
        let GivingWay { streams, bases } = &mut self.giving_way;
        let stream = &mut streams.entry(id).or_default()[direction];
        let Some(info) = stream.is_due(now).then(|| socket.tcp_info().ok()).flatten() else { return };
        let (delivered, round_trip) = match direction {
            Direction::Up => (info.bytes_acked, info.rtt_us),
            Direction::Down => (info.bytes_received, info.receiver_rtt_us),
        };
        // A receiver measures its round trip apart from the sender's minimum.
        let shortest = if round_trip == 0 { info.min_rtt_us } else { info.min_rtt_us.min(round_trip) };
        let [shortest, round_trip] = [shortest, round_trip].map(|time| u64::from(time) * MICROSECOND);
        if bases.len() >= MOST_PEERS {
            bases.clear();
        }
        let base = bases.entry(flow.remote.get().ip()).or_insert((shortest, now));
        if shortest <= base.0 || now > base.1 + MEMORY {
            *base = (shortest, now);
        }
        stream.look(now, Sample { delivered, round_trip, base: base.0 }, pacing.background[direction]);
        match direction {
            Direction::Up => pacing.limit_upload(socket, stream.pace(round_trip), stream.window()),
            Direction::Down => Pacing::limit_download(socket, stream.window()),
        }
    }
}
