//! Datagrams of a watched guest: through the lists, then the gates.

use super::Worker;
use super::diversions::Route;
use super::gates::{Gate, Leg, Resume};
use super::lookups::Fate;
use super::rules::Refusal;
use super::shaping::by_conversation;
use super::watch::{Chain, Tag};
use crate::orders::FlowRef;
use crate::state::{Cause, Conversation, Opening, Protocol, Topic, Verdict};
use netweir_flow::names::DNS_PORT;
use netweir_flow::quic;
use netweir_flow::runs::Datagram;
use netweir_tree::Direction;
use netweir_wire::{Frame, Ip, OFFLOAD_HEADER, UDP, UDP_HEADER, build, icmp};

/// A datagram as an Ethernet frame.
pub fn frame_of(talk: &Conversation, direction: Direction, datagram: &Datagram<&[u8]>) -> Vec<u8> {
    if talk.internal.get() {
        return datagram.data.get(OFFLOAD_HEADER..).unwrap_or_default().to_vec();
    }
    let (guest, remote) = (talk.guest.get(), talk.remote.get());
    let (from, to) = if direction == Direction::Up { (guest, remote) } else { (remote, guest) };
    let (protocol, message) = match talk.protocol.get() {
        Protocol::UDP => (UDP, build::udp(from.port(), to.port(), datagram.data)),
        _ => (icmp::protocol_for(guest.ip()), icmp::with_id(datagram.data, guest.port())),
    };
    build::whole(
        &Ip { source: from.ip(), destination: to.ip(), protocol, ttl: datagram.ttl, tos: datagram.tos },
        message,
    )
}

impl Worker {
    /// A lookup may be for another guest.
    #[inline]
    pub(super) fn is_screened(&self, talk: &Conversation) -> bool {
        self.is_watched(talk.guest_id())
            || (talk.remote.get().port() == DNS_PORT && self.guests[talk.guest_id()].settings.address.is_some())
    }

    /// Those of an unsorted conversation come here again once it has its VIF.
    pub(super) fn screen(&mut self, direction: Direction, datagrams: &[Datagram<&[u8]>], after: Option<Resume>) {
        let mut passing = Vec::with_capacity(datagrams.len());
        for group in by_conversation(datagrams) {
            let (id, talk) = (group[0].conversation, &self.state.conversations[group[0].conversation]);
            if talk.berth.unsorted.get() {
                passing.extend(group);
                continue;
            }
            if after.is_some_and(|after| after.redirected && !self.may_be_redirected(talk, after.vif)) {
                self.count_drops(id, direction, group.len());
                continue;
            }
            let (chain, leg) = (self.packet_chain(talk.vif()), Leg { tag: Tag::of(&talk.berth), direction, after });
            match self.verdict_of(id) {
                Ok(Verdict::PASS) if chain.is_none() => passing.extend(group),
                Ok(verdict) => {
                    passing.extend(group.iter().filter(|one| self.screen_one(verdict, chain.as_deref(), leg, one)))
                }
                Err(refusal) => group.iter().for_each(|one| self.refuse_datagram(&refusal, chain.as_deref(), leg, one)),
            }
        }
        self.stage(direction, &passing, after);
    }

    fn verdict_of(&mut self, id: u32) -> Result<Verdict, Box<Refusal>> {
        let talk = &self.state.conversations[id];
        let before = talk.berth.verdict.get();
        if ![Verdict::NONE, Verdict::REFUSE].contains(&before) {
            return Ok(before);
        }
        let outcome = self.judge_conversation(talk);
        talk.berth.verdict.set(*outcome.as_ref().unwrap_or(&Verdict::REFUSE));
        if outcome.is_err() && before == Verdict::NONE {
            self.refused.push(FlowRef::Conversation(id, talk.berth.generation.get()));
        }
        outcome
    }

    /// Not sooner, since a batch at hand may still name them.
    pub(super) fn end_refused_conversations(&mut self) {
        while let Some(flow) = self.refused.pop() {
            if let FlowRef::Conversation(id, _) = flow
                && self.berth(flow).is_some_and(|berth| berth.verdict.get() == Verdict::REFUSE)
            {
                self.end_conversation(id);
            }
        }
    }

    /// After a change of the lists. What a forbidden conversation has waiting goes with it.
    pub(super) fn judge_afresh(&mut self, id: u32) {
        let talk = &self.state.conversations[id];
        talk.berth.verdict.set(Verdict::NONE);
        if self.is_watched(talk.guest_id()) && !self.parcels.awaits_sorting(id) && self.verdict_of(id).is_err() {
            if talk.protocol.get() == Protocol::TCP {
                self.kill_internal(id);
            }
            self.end_conversation(id);
        }
    }

    /// Whether it goes on.
    fn screen_one(&mut self, verdict: Verdict, chain: Option<&Chain>, leg: Leg, datagram: &Datagram<&[u8]>) -> bool {
        let (talk, up) = (&self.state.conversations[datagram.conversation], leg.direction == Direction::Up);
        let refusal = |worker: &Worker, by, cause| {
            let peer = worker.peer_of_conversation(talk);
            Refusal { by, topic: Topic::of_peer(cause, talk.protocol.get(), &peer) }
        };
        if up && verdict == Verdict::PASS_BUT_QUIC && quic::is_initial(datagram.data) {
            self.refuse_datagram(&refusal(self, leg.tag.vif, Cause::QUIC), chain, leg, datagram);
            return false;
        }
        match if up && verdict == Verdict::LOOKUPS { self.look_up(talk, datagram.data) } else { Fate::Leaves } {
            Fate::Leaves => {}
            Fate::Answered(answer, cause) => {
                self.capture_datagram(chain, leg, cause.map_or("", Cause::word), datagram);
                self.tree[Direction::Up].count_drops(leg.tag.vif, cause.is_some().into());
                let (guest, remote) = (talk.guest.get(), talk.remote.get());
                let message = build::udp(remote.port(), guest.port(), &answer);
                self.send_to_guest(leg.tag, talk.device(), &Ip::new(remote.ip(), guest.ip(), UDP), message);
                return false;
            }
            Fate::Refused(cause) => {
                self.capture_datagram(chain, leg, cause.word(), datagram);
                self.turn_away(talk, leg.direction, datagram.data);
                return false;
            }
        }
        let Some(chain) = chain.filter(|chain| up || !chain.gates.is_empty()) else { return true };
        let route = Route::Conversation(datagram.conversation, talk.berth.generation.get());
        let frame = if chain.reads_frames { frame_of(talk, leg.direction, datagram) } else { Vec::new() };
        let gate = self.pass_gates(chain, leg, route, &frame);
        if let Gate::Plugin(key) = gate {
            self.hand_datagram_over(key, leg, route, datagram);
        }
        // A resolver would wait for seconds.
        if let Gate::Filtered(by) = gate
            && up
            && talk.remote.get().port() == DNS_PORT
            && !talk.internal.get()
        {
            self.note_refusal(leg.tag, &refusal(self, by, Cause::FILTER), false);
            self.bounce(talk, leg.direction, datagram.data);
        }
        gate == Gate::Open
    }

    fn refuse_datagram(&mut self, refusal: &Refusal, chain: Option<&Chain>, leg: Leg, datagram: &Datagram<&[u8]>) {
        let talk = &self.state.conversations[datagram.conversation];
        self.capture_datagram(chain, leg, refusal.topic.cause.word(), datagram);
        self.note_refusal(leg.tag, refusal, talk.inbound.get());
        self.turn_away(talk, leg.direction, datagram.data);
    }

    fn capture_datagram(&mut self, chain: Option<&Chain>, leg: Leg, reason: &str, datagram: &Datagram<&[u8]>) {
        if let Some(chain) = chain.filter(|chain| !chain.captures.is_empty()) {
            let frame = frame_of(&self.state.conversations[datagram.conversation], leg.direction, datagram);
            self.capture(chain, leg.tag, leg.direction, reason, &frame);
        }
    }

    /// Stores an unsorted conversation's first payload for the controller.
    pub(super) fn note_opening(&mut self, datagram: &Datagram<&[u8]>) {
        let (id, talk) = (datagram.conversation, &self.state.conversations[datagram.conversation]);
        let (row, generation) = (&self.state.openings[id as usize], talk.berth.generation.get() + 1);
        if row.get().generation != generation {
            let skipped = if talk.protocol.get() == Protocol::UDP { UDP_HEADER } else { 0 };
            let inner = || Frame::parse(datagram.data)?.packet.payload.get(skipped..);
            let (data, mut bytes) =
                (if talk.internal.get() { inner().unwrap_or_default() } else { datagram.data }, [0; 96]);
            bytes.iter_mut().zip(data).for_each(|(place, byte)| *place = *byte);
            row.set(Opening { generation, size: data.len().try_into().unwrap_or(0), bytes });
            self.news = true;
        }
    }
}
