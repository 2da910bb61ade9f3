//! Packets on their way through the stages of impaired VIFs.
//!
//! They are only in our memory. If we die they are lost, as packets may be: TCP sends its own again.

use super::Worker;
use super::gates::Resume;
use super::watch::Tag;
use crate::orders::FlowRef;
use crate::state::{GuestId, Handle, Layer, Phase};
use netweir_flow::runs::Datagram;
use netweir_tree::{Direction, Lane, Line, Load, MICROSECOND, MILLISECOND, Shape, Stage, Stages, VifId};
use rustc_hash::FxHashMap;
use std::cell::Cell;

/// For one guest. More are dropped.
const MOST_BYTES: usize = 128 << 20;
/// What a parcel takes up beyond its packet.
const OVERHEAD: usize = 128;
/// The kernel wakes us about this late, plus a thousandth of the sleep.
const LATENESS: u64 = 150 * MICROSECOND;

pub enum Cargo {
    /// It goes on by this packet socket, and is of this process.
    Frame(Handle, i32, Vec<u8>),
    Datagram {
        generation: u32,
        after: Option<Resume>,
        datagram: Datagram<Vec<u8>>,
    },
    /// Stands for the SYN of a held flow.
    Syn {
        flow: u32,
        generation: u32,
    },
}

pub struct Parcel {
    guest: GuestId,
    vif: VifId,
    direction: Direction,
    /// How many VIFs it has entered, and the last.
    hops: usize,
    at: VifId,
    load: Load,
    cargo: Cargo,
}

impl Parcel {
    fn size(&self) -> usize {
        OVERHEAD
            + match &self.cargo {
                Cargo::Frame(_, _, data) | Cargo::Datagram { datagram: Datagram { data, .. }, .. } => data.len(),
                Cargo::Syn { .. } => 0,
            }
    }
}

#[derive(Default)]
pub struct Parcels {
    stages: FxHashMap<(VifId, Direction), Stages<'static>>,
    line: Line<Parcel>,
    /// By conversation: those that wait for it to be sorted.
    unsorted: FxHashMap<u32, Vec<Parcel>>,
    /// By conversation: how many it has.
    counts: FxHashMap<u32, usize>,
    /// The time that we woke early for.
    awaited: u64,
}

impl Parcels {
    /// Follows a change of shape. What the VIF holds waits no longer than its new delay.
    pub fn restage(
        &mut self,
        now: u64,
        key: (VifId, Direction),
        shapes: [Shape; 2],
        lane: &'static Lane,
        trace: &'static [Cell<u32>],
    ) {
        let [before, shape] = shapes.map(|shape| {
            let rate = if shape.has_queue() { shape.rate } else { 0 };
            Shape { rate, min: 0, weight: 0, priority: 0, background: 0, ..shape }
        });
        if before != shape {
            self.stages.remove(&key);
            self.stages.extend(shape.needs_packets().then(|| (key, Stages::new(&shape, lane, trace, key.1 as u64))));
            self.line.hurry(now + shape.delay, |parcel| (parcel.at, parcel.direction) == key);
        }
    }

    pub fn holds(&self, conversation: u32) -> bool {
        self.counts.contains_key(&conversation)
    }

    pub fn awaits_sorting(&self, conversation: u32) -> bool {
        self.unsorted.contains_key(&conversation)
    }

    /// When to wake. After a long sleep that is a little early, and the rest is polled away.
    pub fn alarm(&mut self, now: u64) -> Option<u64> {
        let due = self.line.due()?;
        let left = due.saturating_sub(now);
        if left > MILLISECOND {
            self.awaited = due;
        }
        Some(if self.awaited == due { due - LATENESS - left / 1000 } else { due })
    }
}

impl Worker {
    /// Sends a packet through the stages between a VIF and the root.
    pub(super) fn post(&mut self, guest: GuestId, vif: VifId, direction: Direction, load: Load, cargo: Cargo) {
        let parcel = Parcel { guest, vif, direction, hops: 0, at: vif, load, cargo };
        let full = self.guests[guest].parcel_bytes > MOST_BYTES;
        self.guests[guest].parcel_bytes += parcel.size();
        self.meter.copied(parcel.size() - OVERHEAD);
        if let Cargo::Datagram { datagram: Datagram { conversation, .. }, .. } = parcel.cargo {
            *self.parcels.counts.entry(conversation).or_default() += 1;
            if !full && self.state.conversations[conversation].berth.unsorted.get() {
                return self.parcels.unsorted.entry(conversation).or_default().push(parcel);
            }
        }
        // It may have come after this turn of the loop began.
        if full { self.lose(parcel) } else { self.carry(parcel, netweir_sys::now()) }
    }

    /// Sends on what has waited for a conversation to be sorted.
    pub(super) fn release_parcels(&mut self, conversation: u32) {
        for parcel in self.parcels.unsorted.remove(&conversation).unwrap_or_default() {
            match &parcel.cargo {
                Cargo::Datagram { datagram, after, .. }
                    if self.is_screened(&self.state.conversations[conversation]) =>
                {
                    self.account_for(&parcel);
                    self.screen(parcel.direction, &[datagram.with(&datagram.data[..])], *after);
                }
                _ => self.carry(Parcel { vif: self.state.conversations[conversation].vif(), ..parcel }, self.now),
            }
        }
    }

    /// For a conversation that has ended. Those that are under way are dropped when they arrive.
    pub(super) fn discard_parcels(&mut self, conversation: u32) {
        self.parcels
            .unsorted
            .remove(&conversation)
            .unwrap_or_default()
            .into_iter()
            .for_each(|parcel| self.lose(parcel));
    }

    pub(super) fn drop_parcels(&mut self, guest: GuestId) {
        self.parcels.line.remove(|parcel| parcel.guest == guest).into_iter().for_each(|parcel| self.lose(parcel));
    }

    pub(super) fn deliver_parcels(&mut self) {
        // Few at a time: each may bring an answer, for which the taps must have room.
        for _ in 0..32 {
            let Some((time, parcel)) = self.parcels.line.pop(self.now) else { break };
            self.carry(parcel, time);
        }
    }

    /// `time` is when it left the last stage, so that our lateness does not add up.
    fn carry(&mut self, mut parcel: Parcel, time: u64) {
        self.meter.enter(Layer::Tree);
        let mut vifs: Vec<_> = self.tree[parcel.direction].ancestry(parcel.vif).collect();
        if parcel.direction == Direction::Down {
            vifs.reverse();
        }
        for vif in vifs.into_iter().skip(parcel.hops) {
            (parcel.hops, parcel.at) = (parcel.hops + 1, vif);
            match self.parcels.stages.get_mut(&(vif, parcel.direction)).map(|stages| stages.pass(time, parcel.load)) {
                Some(None) => return self.lose(parcel),
                Some(Some(later)) if later > time => {
                    self.parcels.line.push(later, parcel);
                    return self.meter.enter(Layer::Flow);
                }
                _ => {}
            }
        }
        self.meter.enter(Layer::Flow);
        self.account_for(&parcel);
        match parcel.cargo {
            Cargo::Frame(exit, pid, frame) => {
                self.deliver_segment(Tag { guest: parcel.guest, vif: parcel.vif, pid }, parcel.direction, exit, &frame)
            }
            Cargo::Datagram { generation, datagram, .. } => {
                if self.berth(FlowRef::Conversation(datagram.conversation, generation)).is_some() {
                    self.schedule(parcel.direction, &[datagram.with(&datagram.data[..])]);
                }
            }
            Cargo::Syn { flow, generation } if self.is_held(flow, generation) => self.connect_host(flow),
            Cargo::Syn { .. } => {}
        }
    }

    fn is_held(&self, flow: u32, generation: u32) -> bool {
        self.still(flow, generation).is_some_and(|flow| flow.phase.get() == Phase::HELD)
    }

    fn lose(&mut self, parcel: Parcel) {
        self.meter.enter(Layer::Flow);
        self.account_for(&parcel);
        self.tree[parcel.direction].count_drops(parcel.vif, parcel.load.packets);
        if let Cargo::Syn { flow, generation } = parcel.cargo
            && self.is_held(flow, generation)
        {
            self.reset(flow);
        }
    }

    fn account_for(&mut self, parcel: &Parcel) {
        self.guests[parcel.guest].parcel_bytes -= parcel.size();
        if let Cargo::Datagram { datagram, .. } = &parcel.cargo
            && let Some(count) = self.parcels.counts.get_mut(&datagram.conversation)
        {
            *count -= 1;
            if *count == 0 {
                self.parcels.counts.remove(&datagram.conversation);
            }
        }
    }
}
