//! What is known of one server: its last snapshot, and the rates between snapshots.

use super::watch::Snapshot;
use netweir_control::Transport;
use netweir_control::protocol::{Flow, Vif};
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

/// The readings that a graph can show.
pub const HISTORY: usize = 40;

/// Bits per second, up and down.
pub type Speeds = [f64; 2];

type FlowKey = (String, Transport, SocketAddr, SocketAddr);

fn flow_key(flow: &Flow) -> FlowKey {
    (flow.guest.clone(), flow.protocol, flow.local, flow.remote)
}

fn speeds(before: [u64; 2], after: [u64; 2], seconds: f64) -> Speeds {
    // A counter that fell belongs to a new VIF or flow of the same name.
    [0, 1].map(|way| after[way].checked_sub(before[way]).unwrap_or(after[way]) as f64 * 8.0 / seconds)
}

#[derive(Default)]
pub struct Meter {
    bytes: [u64; 2],
    drops: u64,
    /// Oldest first.
    pub history: VecDeque<Speeds>,
    /// Whether the last period had drops.
    pub dropping: bool,
}

pub struct Board {
    pub snapshot: Snapshot,
    pub trouble: Option<String>,
    /// Of each flow of the snapshot.
    pub flow_speeds: Vec<Option<Speeds>>,
    measured: Option<Instant>,
    meters: HashMap<String, Meter>,
    flows: HashMap<FlowKey, ([u64; 2], Option<Speeds>)>,
}

impl Board {
    /// The board after a snapshot.
    pub fn next(last: Option<Board>, snapshot: Snapshot) -> Board {
        let (measured, meters, flows) = last.map(|last| (last.measured, last.meters, last.flows)).unwrap_or_default();
        let mut board = Board { snapshot, trouble: None, flow_speeds: Vec::new(), measured, meters, flows };
        if board.snapshot.regular {
            board.measure();
        }
        board.flow_speeds = board.snapshot.flows.iter().map(|flow| board.flows.get(&flow_key(flow))?.1).collect();
        board
    }

    fn measure(&mut self) {
        let Snapshot { time, vifs, flows, .. } = &self.snapshot;
        let period = self.measured.replace(*time).map(|last| time.duration_since(last).as_secs_f64());
        let period = period.filter(|seconds| *seconds > 0.0);
        let meter = |vif: &Vif| {
            let mut meter = self.meters.remove(&vif.path).unwrap_or_default();
            let (bytes, drops) = ([vif.up.bytes, vif.down.bytes], vif.up.drops.saturating_add(vif.down.drops));
            if meter.history.len() == HISTORY {
                meter.history.pop_front();
            }
            meter.history.extend(period.map(|seconds| speeds(meter.bytes, bytes, seconds)));
            let dropping = period.is_some() && drops > meter.drops;
            (vif.path.clone(), Meter { bytes, drops, dropping, ..meter })
        };
        self.meters = vifs.iter().map(meter).collect();
        let flow = |flow: &Flow| {
            let (key, bytes) = (flow_key(flow), [flow.up_bytes, flow.down_bytes]);
            let before = self.flows.get(&key).map_or([0; 2], |known| known.0);
            (key, (bytes, period.map(|seconds| speeds(before, bytes, seconds))))
        };
        self.flows = flows.iter().map(flow).collect();
    }

    pub fn meter(&self, vif: &Vif) -> Option<&Meter> {
        self.meters.get(&vif.path)
    }

    /// `None` before the second reading, and while the server is silent.
    pub fn speeds(&self, vif: &Vif) -> Option<Speeds> {
        self.meter(vif).filter(|_| self.trouble.is_none())?.history.back().copied()
    }
}
