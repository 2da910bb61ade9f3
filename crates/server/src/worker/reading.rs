//! Reading a stream for the hosts that it names, or the lookups that it carries.
//!
//! Bytes are only peeked at, and then cleared to move in the usual way. How far they are cleared
//! is stored in one step with the reader's state, so a successor goes on from either.

use super::Worker;
use super::rules::{Refusal, topic_of_host};
use super::watch::Tag;
use crate::policy::Text;
use crate::state::{Cause, Flow, Protocol, Reading, Sight, Topic};
use netweir_flow::commit;
use netweir_flow::names::{DNS_PORT, Question};
use netweir_flow::sniff::Found;
use netweir_flow::stream::{Pause, Side};
use netweir_sys::Errno;
use netweir_tree::{MILLISECOND, SECOND};
use zerocopy::FromZeros;

/// How much is looked at in one go. A longer query is refused, and a longer answer teaches nothing.
const WINDOW: usize = 16 << 10;
/// A first message that has not named its host is held back up to this size and for this long,
/// so that a peer gets nothing of a refused connection. Its name is judged in any case.
const HELD_SIZE: usize = 2048;
const HELD_TIME: u64 = 500 * MILLISECOND;
const QUERY_TIME: u64 = 10 * SECOND;

/// What came of a look at some bytes.
enum Look {
    /// So many of them may pass.
    Cleared(usize),
    /// The rest of a message is to come.
    Waiting,
    /// Nothing more is looked for.
    Over,
    /// It has been noted why.
    Refused,
}

impl Worker {
    /// For a stream that has moved nothing yet.
    pub(super) fn start_reading(&mut self, id: u32) {
        let (flow, annex) = (&self.state.flows[id], &self.state.annexes[id as usize]);
        let tag = Tag::of(&flow.berth);
        let reading = match self.real_end(flow).port() {
            DNS_PORT if self.judges_lookups(tag) => Reading::LOOKUPS,
            _ if self.guests[tag.guest].settings.learn || self.chain(tag.vif).has_names() => Reading::HOSTS,
            _ => return,
        };
        annex.sight.set(Sight::new_zeroed());
        annex.host.set(Text::default());
        commit(&flow.berth.reading, reading);
        // A source that is reported again and again cannot be left waiting.
        if flow.level.get() {
            self.set_trigger(id, false);
        }
    }

    /// Makes the next turn look again at what is being held back.
    pub(super) fn read_again(&self, flow: &Flow) {
        if flow.berth.reading.get().goes_on() {
            Side::BOTH.into_iter().for_each(|side| flow.stream.from(side).readable.set(true));
        }
    }

    pub(super) fn is_read(&self, flow: &Flow, from: Side) -> bool {
        let reading = flow.berth.reading.get();
        reading == Reading::LOOKUPS || (reading == Reading::HOSTS && from == Side::Guest)
    }

    /// As `Stream::pump`, with only what is cleared. `None` if the flow has been refused and ended.
    pub(super) fn pump_cleared(&mut self, id: u32, from: Side, budget: usize) -> Option<Pause> {
        let flow = &self.state.flows[id];
        let half = flow.stream.from(from);
        let limit = half.taken.get() + budget as u64;
        loop {
            let room = limit.saturating_sub(half.taken.get());
            let (cleared, is_all) = if room > 0 && half.wants_budget() { self.clear(id, from)? } else { (0, false) };
            let most = usize::try_from(cleared.min(room)).unwrap_or(0);
            match flow.stream.pump(&mut self.splicer(id), from, most, false) {
                // Whatever comes later brings an event.
                Pause::Spent if is_all && cleared <= room && !half.hung_up.get() && !half.saw_urgent.get() => {
                    half.readable.set(false);
                    return Some(Pause::Idle);
                }
                Pause::Spent if half.taken.get() < limit => {}
                pause => return Some(pause),
            }
        }
    }

    /// How many bytes may now be read, and whether those are all that have come.
    fn clear(&mut self, id: u32, from: Side) -> Option<(u64, bool)> {
        let (flow, annex) = (&self.state.flows[id], &self.state.annexes[id as usize]);
        let (half, mut sight) = (flow.stream.from(from), annex.sight.get());
        let (taken, cleared) = (half.taken.get(), from as usize);
        match sight.sniffer.opaque() {
            _ if !self.is_read(flow, from) => return Some((u64::MAX, false)),
            _ if sight.cleared[cleared] > taken => return Some((sight.cleared[cleared] - taken, false)),
            0 => {}
            u64::MAX => {
                commit(&flow.berth.reading, Reading::DONE);
                return Some((u64::MAX, false));
            }
            body => {
                sight.sniffer.skip(body);
                sight.cleared[cleared] = taken.saturating_add(body);
                annex.sight.set(sight);
                return Some((body, false));
            }
        }
        let mut window = std::mem::take(&mut self.window);
        window.resize(WINDOW, 0);
        let peeked = flow.socket(from).receive(&mut window, libc::MSG_PEEK);
        let look = peeked.map(|size| (size > 0).then(|| self.look_at(id, from, &mut sight, &window[..size])));
        self.window = window;
        match look {
            Ok(Some(Look::Cleared(size))) => {
                (sight.cleared[cleared], sight.waiting_since) = (taken + size as u64, 0);
                annex.sight.set(sight);
                Some((size as u64, peeked == Ok(size) && size < WINDOW))
            }
            Ok(Some(Look::Waiting)) | Err(Errno::AGAIN) => {
                half.readable.set(false);
                Some((0, false))
            }
            Ok(Some(Look::Over)) => {
                commit(&flow.berth.reading, Reading::DONE);
                Some((u64::MAX, false))
            }
            Ok(Some(Look::Refused)) => {
                self.reset(id);
                None
            }
            // No byte follows an end or an error. The read is for the stream to learn which it is.
            Ok(None) => Some((1, false)),
            Err(_) => {
                flow.stream.break_side(from);
                Some((1, false))
            }
        }
    }

    fn look_at(&mut self, id: u32, from: Side, sight: &mut Sight, bytes: &[u8]) -> Look {
        let flow = &self.state.flows[id];
        self.meter.copied(bytes.len());
        // A peer that takes urgent bytes out of line would read another text than we do.
        let urgent = from == Side::Guest && flow.socket(from).at_mark();
        match flow.berth.reading.get() {
            Reading::HOSTS if urgent && sight.cleared[0] > 0 && sight.sniffer.is_in_head() => self.unreadable(flow),
            Reading::HOSTS => self.look_for_hosts(id, sight, bytes, urgent),
            _ if urgent => self.unreadable(flow),
            _ => self.look_at_lookup(id, from, bytes),
        }
    }

    fn unreadable(&mut self, flow: &Flow) -> Look {
        let (tag, chain) = (Tag::of(&flow.berth), self.chain(flow.vif()));
        let tolerated =
            if flow.berth.reading.get() == Reading::HOSTS { !chain.has_names() } else { self.tolerates_any_query(tag) };
        if tolerated {
            return Look::Over;
        }
        let peer = self.peer_of_stream(flow);
        let by = chain.lists.iter().find(|(_, lists)| lists.has_names()).map_or(tag.vif, |(vif, _)| *vif);
        self.refuse_reading(flow, &Refusal { by, topic: Topic::of_peer(Cause::UNREADABLE, Protocol::TCP, &peer) })
    }

    fn refuse_reading(&mut self, flow: &Flow, refusal: &Refusal) -> Look {
        self.note(Tag::of(&flow.berth), refusal.by, refusal.topic);
        self.mark_end(flow, refusal.topic.cause);
        Look::Refused
    }

    /// Whether to wait on for the rest of a message. If so, a timer is set.
    fn waits(&mut self, id: u32, from: Side, patience: u64) -> bool {
        let row = &self.state.annexes[id as usize].sight;
        let mut sight = row.get();
        if sight.waiting_since == 0 {
            sight.waiting_since = self.now;
            row.set(sight);
        }
        let half = self.state.flows[id].stream.from(from);
        let waits = self.now < sight.waiting_since + patience && !half.hung_up.get() && !half.broken.get();
        if waits {
            self.look_again(id);
        }
        waits
    }

    fn look_for_hosts(&mut self, id: u32, sight: &mut Sight, bytes: &[u8], urgent: bool) -> Look {
        let (flow, annex, mut rest) = (&self.state.flows[id], &self.state.annexes[id as usize], bytes);
        let before = sight.sniffer;
        loop {
            let (size, found) = sight.sniffer.feed(rest);
            rest = &rest[size..];
            match found {
                Found::Unreadable => return self.unreadable(flow),
                Found::More => break,
                // A change of the lists judges the last host again.
                Found::Host if sight.sniffer.host().as_bytes() == annex.host.get().bytes() => {}
                Found::Host => {
                    if let Err(refusal) = self.accept_host(id, sight.sniffer.host()) {
                        return self.refuse_reading(flow, &refusal);
                    }
                }
            }
        }
        // Without its urgent first byte, what seems to be another protocol may be one that names a host.
        let mut without = Sight::new_zeroed().sniffer;
        if urgent && sight.cleared[0] == 0 && (without.feed(&bytes[1..]).1 != Found::More || without.is_in_head()) {
            return self.unreadable(flow);
        }
        // A server may take the end of the stream for the end of a name, so no part of one passes before all of it.
        let unjudged = sight.sniffer.unjudged();
        if unjudged > 0 && self.chain(flow.vif()).has_names() {
            let half = flow.stream.from(Side::Guest);
            sight.sniffer = before;
            return match bytes.len().saturating_sub(unjudged) {
                0 if half.hung_up.get() || half.broken.get() => self.unreadable(flow),
                0 => Look::Waiting,
                size => self.look_for_hosts(id, sight, &bytes[..size], urgent),
            };
        }
        let nameless = sight.cleared[0] == 0 && sight.sniffer.is_in_first_head() && annex.host.get().is_empty();
        if nameless && bytes.len() < HELD_SIZE && self.waits(id, Side::Guest, HELD_TIME) {
            Look::Waiting
        } else {
            Look::Cleared(bytes.len())
        }
    }

    fn accept_host(&mut self, id: u32, host: &str) -> Result<(), Box<Refusal>> {
        let flow = &self.state.flows[id];
        let (tag, peer) = (Tag::of(&flow.berth), self.peer_of_stream(flow));
        self.judge_host(tag.vif, &peer, host)?;
        self.state.annexes[id as usize].host.set(Text::new(host).unwrap_or_default());
        if let row @ Some(_) = self.names.find(self.serial_of(tag.guest), peer.ip, host) {
            flow.berth.name.set(self.names.for_berth(row));
        }
        if self.guests[tag.guest].settings.learn && !peer.is_called(host) {
            self.note(tag, tag.vif, topic_of_host(Cause::NEEDED, &peer, host));
        }
        Ok(())
    }

    /// Each message has its size in front.
    fn look_at_lookup(&mut self, id: u32, from: Side, bytes: &[u8]) -> Look {
        let flow = &self.state.flows[id];
        let (tag, size) =
            (Tag::of(&flow.berth), bytes.first_chunk().map(|size| 2 + usize::from(u16::from_be_bytes(*size))));
        let Some(message) = size.and_then(|size| bytes.get(2..size)) else {
            let patience = if from == Side::Guest { QUERY_TIME } else { HELD_TIME };
            return match from {
                _ if size.is_none_or(|size| size <= WINDOW) && self.waits(id, from, patience) => Look::Waiting,
                Side::Guest => self.unreadable(flow),
                Side::Host => Look::Cleared(size.unwrap_or(bytes.len())),
            };
        };
        if from == Side::Host {
            self.overhear(tag, message);
            return Look::Cleared(2 + message.len());
        }
        let Some(question) = Question::parse(message) else { return self.unreadable(flow) };
        if let Err(cause) = self.judge_lookup(tag, &question) {
            self.mark_end(flow, cause);
            return Look::Refused;
        }
        if flow.berth.tunnelled.get() || self.is_direct(tag.guest, &question.name) {
            return Look::Cleared(2 + message.len());
        }
        self.refuse_reading(flow, &Refusal { by: tag.vif, topic: Topic::of_lookup(Cause::PROXY, &question.name) })
    }
}
