//! Open streams: events in, bytes across, and the end.

use super::Worker;
use super::shaping::Waiter;
use crate::state::{Flow, Phase, Reading};
use crate::uplinks::Turn;
use netweir_flow::stream::{Pause, Side};
use netweir_flow::tempo::BULK;
use netweir_sys::epoll;
use netweir_tree::{Direction, Framing, PACKET, SECOND};

/// What one direction may move before other flows have their turn.
pub const TURN: usize = 1 << 20;

/// With this many flows waiting, one that fills its turn has a window that is large enough.
const CROWD: usize = 8;
const SHORT_TURNS_BEFORE_LEVEL: u8 = 16;
/// After a reset, the data that came before it gets this long to find room at the other end.
const RESET_PATIENCE: u64 = SECOND;
/// Surely within the guest's first window.
const FIRST_WINDOW: u64 = 8 << 10;

impl Worker {
    pub(super) fn stream_event(&mut self, id: u32, generation: u32, side: Side, flags: u32) {
        let Some(flow) = self.still(id, generation) else { return };
        let (half, has) = (flow.stream.from(side), |wanted| flags & wanted != 0);
        if has(epoll::URGENT) {
            half.saw_urgent.set(true);
        }
        if has(epoll::PEER_CLOSED | epoll::HANGUP) {
            half.hung_up.set(true);
        }
        if has(epoll::IN | epoll::URGENT | epoll::PEER_CLOSED | epoll::HANGUP) {
            half.readable.set(true);
        }
        if has(epoll::ERROR) {
            flow.stream.break_side(side);
        }
        if has(epoll::OUT | epoll::ERROR | epoll::HANGUP) {
            flow.blocked[side.other().direction()].set(false);
        }
        match (flow.phase.get(), side) {
            (Phase::OPEN, _) => self.advance(id),
            (Phase::CONNECTING, Side::Host) => self.host_answered(id, flags),

            (Phase::TUNNELLING, Side::Host) => self.tunnel(id),
            (Phase::DIALING, Side::Guest) => self.guest_answered(id, flags),
            _ => {}
        }
    }

    /// Moves what can move without waiting for a turn, and ends the flow if it is over.
    pub(super) fn advance(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        if flow.berth.reading.get() == Reading::PARKED && self.stays_parked(id) {
            return;
        }
        let has_work = |side: Side| {
            let (half, direction) = (flow.stream.from(side), side.direction());
            let can_move = half.is_holding() || (half.wants_budget() && !flow.queued[direction].get());
            can_move && !flow.blocked[direction].get()
        };
        let ending = flow.stream.is_broken() || flow.stream.is_over();
        if !(ending || Side::BOTH.into_iter().any(has_work)) || !self.unshelve(id) {
            return;
        }
        for side in Side::BOTH.into_iter().filter(|&side| has_work(side)) {
            let direction = side.direction();
            let admitted =
                (!flow.queued[direction].get()).then(|| self.tree[direction].admit(self.now, flow.vif())).flatten();
            // One packet out of turn does not make a flow a busy one.
            self.pump(id, side, admitted.map_or(0, |bytes| budget(flow, bytes)), admitted > Some(PACKET));
            if !flow.is_live() {
                return;
            }
        }
        self.review(id);
    }

    pub(super) fn stream_turn(&mut self, id: u32, generation: u32, direction: Direction, bytes: u64) {
        if let Some(flow) = self.still(id, generation)
            && self.unshelve(id)
        {
            flow.queued[direction].set(false);
            self.pump(id, Side::source_of(direction), budget(flow, bytes), true);
            if flow.is_live() {
                self.review(id);
            }
        }
    }

    /// With a budget, it may find something that is refused, and end the flow.
    fn pump(&mut self, id: u32, from: Side, budget: usize, busy: bool) {
        let flow = &self.state.flows[id];
        let (half, direction) = (flow.stream.from(from), from.direction());
        #[cfg(debug_assertions)]
        assert!(
            from == Side::Guest || Some(flow.remote.get().port()) != self.settings.fatal_port,
            "a stream came from the fatal port"
        );
        let unusual = half.hung_up.get() || half.saw_urgent.get() || flow.stream.is_broken();
        let reminded = flow.level.get() && !unusual;
        let short = reminded && self.recovered;
        let pause = if self.is_read(flow, from) {
            let Some(pause) = self.pump_cleared(id, from, budget) else { return };
            pause
        } else {
            let mut kernel = self.splicer(id);
            kernel.short = short;
            flow.stream.pump(&mut kernel, from, budget, reminded)
        };
        let moved = self.charge_stream(flow, from);

        self.sleep.tempo.saw_stream(id, moved);
        if flow.paced.get().background[direction] != 0 {
            self.give_way(id, direction);
        } else if from == Side::Host && budget > 0 {
            let read = half.taken.get() - moved..half.taken.get();
            let turn = match pause {
                Pause::Idle => Turn::Dry,
                Pause::Spent if busy && self.tree[direction].waiting() >= CROWD => Turn::Crowded,
                _ => Turn::Full,
            };
            flow.paced.get().tune_window(flow.socket(from), read, turn, &flow.dry_turns);
        }
        match pause {
            Pause::Idle => {}
            Pause::Blocked => flow.blocked[direction].set(true),
            Pause::NoPipe => self.look_again(id),
            Pause::Spent if flow.queued[direction].get() => {}
            Pause::Spent => {
                flow.queued[direction].set(true);
                self.tree[direction].enqueue(
                    self.now,
                    flow.vif(),
                    Waiter::Stream(id, flow.berth.generation.get()),
                    busy,
                );
            }
        }
        let short = pause == Pause::Idle && moved < BULK && !unusual;
        flow.short_turns.set(if short { flow.short_turns.get().saturating_add(1) } else { 0 });
        let may_level = self.remedies.quiet
            && !flow.berth.reading.get().goes_on()
            && !flow.on_shelf.get()
            && flow.short_turns.get() >= SHORT_TURNS_BEFORE_LEVEL;
        let calm = |side: Side| {
            let (half, direction) = (flow.stream.from(side), side.direction());
            self.path(flow.vif(), direction).is_free()
                && !half.hung_up.get()
                && !half.is_holding()
                && !flow.blocked[direction].get()
                && !flow.queued[direction].get()
        };
        self.set_trigger(id, may_level && Side::BOTH.into_iter().all(calm));
    }

    /// Tells the tree of what has been read since it was last told, and returns how much.
    pub(super) fn charge_stream(&mut self, flow: &Flow, from: Side) -> u64 {
        let taken = flow.stream.from(from).taken.get();
        let moved = taken - flow.charged[from.direction()].get();
        if moved > 0 {
            self.charge(flow.vif(), from.direction(), framing(flow).stream(moved), moved);
            flow.charged[from.direction()].set(taken);
        }
        moved
    }

    fn review(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let (up, down) = (flow.stream.from(Side::Guest), flow.stream.from(Side::Host));
        if flow.stream.is_broken() {
            self.wind_up(id);
        } else if up.has_ended() && self.state.guest(flow.guest_id()).gone.get() {
            self.finish(id);
        } else if up.has_ended() && down.has_ended() {
            // The kernel gives up on a closed socket whose reader sleeps, so stay until it has all.
            let surely_there = down.given.get() <= FIRST_WINDOW && !self.is_impaired(flow);
            if surely_there || flow.socket(Side::Guest).unacknowledged() == Ok(0) {
                self.finish(id);
            }
        } else if up.has_ended() && !flow.watched.get() {
            self.sweep_soon();
        }
    }

    /// Passes a reset on, behind the data that came before it.
    fn wind_up(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let Some(survivor) = Side::BOTH.into_iter().find(|&side| !flow.stream.from(side).broken.get()) else {
            return self.reset(id);
        };
        // The first drops what was bound for the broken side. The second finds its last bytes.
        self.pump(id, survivor, 0, false);
        let direction = survivor.other().direction();
        if !flow.queued[direction].get() {
            self.pump(id, survivor.other(), 0, false);
        }
        let delivered = flow.stream.is_over() && self.undelivered(flow, survivor) == 0;
        let round_trip: u64 = self.paths(flow.vif()).iter().map(|path| path.delay).sum();
        if delivered || self.stalled_for(flow, survivor) > RESET_PATIENCE + 4 * round_trip {
            self.reset(id);
        } else {
            self.look_again(id);
        }
    }
}

fn framing(flow: &Flow) -> Framing {
    Framing::new(flow.remote.get().is_v6())
}

/// The payload that so many IP bytes carry.
fn budget(flow: &Flow, bytes: u64) -> usize {
    usize::try_from(framing(flow).stream_payload(bytes)).unwrap_or(TURN).min(TURN)
}
