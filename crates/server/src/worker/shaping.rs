//! Taking flows through the tree: who waits, and who goes next.

use super::Worker;
use crate::state::{Layer, State};
use netweir_flow::backlog::{Backlog, Queued};
use netweir_flow::runs::Datagram;
use netweir_tree::{Allowance, Direction, Framing, Load, Path, Turns, VifId, add};

/// Turns given between two looks at the sockets.
const TURNS_AT_ONCE: usize = 64;

#[derive(Clone, Copy)]
pub enum Waiter {
    Stream { flow: u32, generation: u32 },
    Conversation(u32),
}

/// One direction of the guest's VIF.
pub struct Lane {
    pub path: Path<'static>,
    pub turns: Turns<Waiter>,
    pub backlog: Backlog,
}

impl Lane {
    pub fn new(state: &'static State, direction: Direction) -> Lane {
        Lane {
            path: Path::resolve(&state.vifs, VifId::ROOT, direction),
            turns: Turns::default(),
            backlog: Backlog::default(),
        }
    }
}

impl Worker {
    /// Gives waiting flows their turns, and returns when the next one is due.
    pub(super) fn serve_turns(&mut self) -> Option<u64> {
        Direction::BOTH.map(|direction| self.serve_lane(direction)).into_iter().flatten().min()
    }

    fn serve_lane(&mut self, direction: Direction) -> Option<u64> {
        let lane = &self.lanes[direction];
        // With no limit, a turn is long: each flow gets one, and then the sockets have theirs.
        let turns = if lane.path.is_free() { lane.turns.len().min(TURNS_AT_ONCE) } else { TURNS_AT_ONCE };
        for _ in 0..turns {
            let lane = &mut self.lanes[direction];
            if lane.turns.is_empty() {
                break;
            }
            let bytes = match self.meter.within(Layer::Tree, || lane.path.allowance(self.now)) {
                Allowance::Bytes(bytes) => bytes,
                Allowance::NotBefore(time) => return Some(time),
            };
            match lane.turns.take()? {
                Waiter::Stream { flow, generation } => self.stream_turn(flow, generation, direction, bytes),
                Waiter::Conversation(conversation) => self.conversation_turn(conversation, direction, bytes),
            }
        }
        (!self.lanes[direction].turns.is_empty()).then_some(self.now)
    }

    fn conversation_turn(&mut self, conversation: u32, direction: Direction, bytes: u64) {
        let lane = &mut self.lanes[direction];
        let (taken, stale) = lane.backlog.take(self.now, conversation, bytes);
        lane.path.count_drops(stale);
        if lane.backlog.holds(conversation) {
            lane.turns.again(Waiter::Conversation(conversation));
        }
        self.transmit(direction, &taken.iter().map(|datagram| datagram.with(&datagram.data[..])).collect::<Vec<_>>());
    }

    /// Sends datagrams on, at once or in their turn.
    pub(super) fn forward(&mut self, direction: Direction, datagrams: &[Datagram<&[u8]>]) {
        self.sleep.tempo.saw_datagrams(direction, datagrams.len());
        let lane = &mut self.lanes[direction];
        let Some(rate) = lane.path.rate() else { return self.transmit(direction, datagrams) };
        self.meter.enter(Layer::Tree);
        for datagram in datagrams {
            match lane.backlog.push(self.now, datagram, rate) {
                Queued::First => lane.turns.wake(Waiter::Conversation(datagram.conversation)),
                Queued::Behind => {}
                Queued::Dropped => {
                    lane.path.count_drops(1);
                    continue;
                }
            }
            self.meter.copied(datagram.data.len());
        }
        self.meter.enter(Layer::Flow);
    }

    fn transmit(&mut self, direction: Direction, datagrams: &[Datagram<&[u8]>]) {
        for group in datagrams.chunk_by(|one, other| one.conversation == other.conversation) {
            let talk = &self.state.conversations[group[0].conversation];
            let framing = Framing::new(talk.remote.get().is_v6());
            // An echo comes with its own eight-byte header.
            let header = if talk.protocol.get() == crate::state::Protocol::PING { 8 } else { 0 };
            let (mut load, mut payload) = (Load::default(), 0);
            for size in group.iter().map(|datagram| datagram.data.len().saturating_sub(header) as u64) {
                let one = framing.datagram(size);
                load = Load { bytes: load.bytes + one.bytes, packets: load.packets + one.packets };
                payload += size;
            }
            add(&talk.bytes[direction], payload);
            self.charge(direction, load, payload);
        }
        match direction {
            Direction::Up => self.send_up(datagrams),
            Direction::Down => self.send_down(datagrams),
        }
    }

    pub(super) fn charge(&mut self, direction: Direction, load: Load, payload: u64) {
        self.meter.within(Layer::Tree, || self.lanes[direction].path.charge(self.now, load));
        add(&self.state.counters.bytes, payload);
    }
}
