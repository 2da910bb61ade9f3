//! A link behind a drop-tail queue: at a steady rate, or following a trace.
//!
//! It holds no packets. Each is told on arrival when it will have left.

use crate::{Lane, Load, MILLISECOND, PACKET, Shape, Stage, scale, time_of};
use std::cell::Cell;
use std::collections::VecDeque;

/// For a trace with no queue of its own.
const USUAL_DEPTH: u64 = 200 * MILLISECOND;
const USUAL_PACKETS: u64 = 64;

enum Link<'a> {
    Steady {
        rate: u64,
    },
    /// `chance` counts the trace's lines through all its repeats. `room` is what is left of it.
    Traced {
        trace: &'a [Cell<u32>],
        period: u64,
        chance: u64,
        room: u64,
    },
}

pub struct Bottleneck<'a> {
    link: Link<'a>,
    lane: &'a Lane,
    longest_wait: u64,
    most_packets: u64,
    departures: VecDeque<u64>,
}

impl<'a> Bottleneck<'a> {
    pub fn new(shape: &Shape, lane: &'a Lane, trace: &'a [Cell<u32>]) -> Bottleneck<'a> {
        let (link, longest_wait, by_time) = match trace.last() {
            None if shape.queue_time == 0 => (Link::Steady { rate: shape.rate }, u64::MAX, u64::MAX),
            None => (Link::Steady { rate: shape.rate }, shape.queue_time, u64::MAX),
            // A time counts at the mean rate, so that packets can outlast a gap in the trace.
            Some(last) => {
                let period = u64::from(last.get().max(1)) * MILLISECOND;
                let packets = |time| scale(trace.len() as u64, time, period).max(1);
                let usual = packets(USUAL_DEPTH).max(USUAL_PACKETS);
                let link = Link::Traced { trace, period, chance: 0, room: PACKET };
                (link, u64::MAX, if shape.queue_time == 0 { usual } else { packets(shape.queue_time) })
            }
        };
        let most_packets = if shape.queue_packets == 0 { by_time } else { shape.queue_packets.into() };
        Bottleneck { link, lane, longest_wait, most_packets, departures: VecDeque::new() }
    }
}

impl Stage for Bottleneck<'_> {
    fn pass(&mut self, time: u64, load: Load) -> Option<u64> {
        while self.departures.pop_front_if(|departure| *departure <= time).is_some() {}
        let free_at = self.departures.back().copied().unwrap_or(time);
        if free_at - time > self.longest_wait || self.departures.len() as u64 >= self.most_packets {
            return None;
        }
        let departure = match &mut self.link {
            Link::Steady { rate } => free_at + time_of(load.bytes, *rate),
            Link::Traced { trace, period, chance, room } => {
                let (began, lines) = (self.lane.began.get(), trace.len() as u64);
                let offset = |line: &Cell<u32>| u64::from(line.get()) * MILLISECOND;
                let time_of = |chance: u64| {
                    began + chance / lines * *period + offset(&trace[usize::try_from(chance % lines).unwrap_or(0)])
                };
                if time_of(*chance) < time {
                    // The last line of one repeat has the time at which the next begins.
                    let repeats = (time - began - 1) / *period;
                    let line = trace.partition_point(|line| offset(line) < time - began - repeats * *period);
                    (*chance, *room) = (repeats * lines + line as u64, PACKET);
                }
                let more = load.bytes.saturating_sub(*room).div_ceil(PACKET);
                (*chance, *room) = (*chance + more, *room + more * PACKET - load.bytes);
                time_of(*chance).max(free_at)
            }
        };
        self.departures.push_back(departure);
        self.lane.note_wait(time, departure - time);
        Some(departure)
    }
}
