//! Lookups: judging each before it leaves, answering those that must not, and learning from the rest.

use super::Worker;
use super::watch::Tag;
use crate::guards::Resolution;
use crate::state::{Cause, Conversation, GuestId, Topic};
use netweir_flow::names::{self, Question};
use netweir_flow::search::{self, Intent};
use netweir_flow::stand_ins;
use netweir_tree::rules::{Reason, Standing};
use netweir_wire::neighbours;
use std::net::Ipv4Addr;

/// What becomes of a datagram to port 53.
pub enum Fate {
    Leaves,
    /// We answer, perhaps with a refusal.
    Answered(Vec<u8>, Option<Cause>),
    Refused(Cause),
}

impl Worker {
    pub(super) fn judges_lookups(&self, tag: Tag) -> bool {
        let settings = &self.guests[tag.guest].settings;
        settings.learn
            || settings.proxy.is_some()
            || settings.address.is_some()
            || !self.chain(tag.vif).lists.is_empty()
    }

    /// Whether something that is no plain query may be sent to port 53.
    pub(super) fn tolerates_any_query(&self, tag: Tag) -> bool {
        let chain = self.chain(tag.vif);
        !chain.has_allow_list() && !chain.has_names() && self.guests[tag.guest].settings.proxy.is_none()
    }

    pub(super) fn judge_lookup(&mut self, tag: Tag, question: &Question) -> Result<(), Cause> {
        let (chain, name, serial) = (self.chain(tag.vif), &question.name, self.serial_of(tag.guest));
        let outcome = chain.judge(|lists| lists.look_up(name));
        let served = &mut self.guests[tag.guest];
        // Programs ask about their own machine, and do without the answer.
        let Resolution { own_name, search: domains, .. } = &self.watch.resolution;
        let is_idle =
            question.is_reverse() || name == own_name || search::stems(name, domains).any(|stem| stem == own_name);
        let learning = served.settings.learn && !is_idle;
        let listed = outcome.is_ok() && chain.has_allow_list();
        let (intent, retries) = served.searches.note(self.now, name, listed, &self.watch.resolution.search);
        for retry in retries {
            self.notes.retract(serial, Topic::of_lookup(Cause::NEEDED, &retry));
            if self.notes.retract(serial, Topic::of_lookup(Cause::NOT_ALLOWED, &retry)) {
                self.note(tag, tag.vif, Topic::of_lookup(Cause::RETRY, &retry));
            }
        }
        let Err((by, reason)) = outcome else {
            if learning && intent != Intent::Retry {
                self.note(tag, tag.vif, Topic::of_lookup(Cause::NEEDED, name));
            }
            return Ok(());
        };
        let cause = match (reason, intent) {
            (_, Intent::Retry) => Cause::RETRY,
            (Reason::NotAllowed, _) if is_idle => Cause::REVERSE,
            (reason, _) => reason.into(),
        };
        let topic = Topic::of_lookup(cause, name);
        if intent == Intent::Doubtful {
            self.note_for_later(tag, by, topic)
        } else {
            self.note(tag, by, topic)
        }
        Err(cause)
    }

    pub(super) fn look_up(&mut self, talk: &Conversation, message: &[u8]) -> Fate {
        let tag = Tag::of(&talk.berth);
        let peer = |worker: &Worker| worker.peer_of_conversation(talk);
        let Some(mut question) = Question::parse(message) else {
            if self.tolerates_any_query(tag) {
                return Fate::Leaves;
            }
            self.note(tag, tag.vif, Topic::of_peer(Cause::UNREADABLE, talk.protocol.get(), &peer(self)));
            return Fate::Refused(Cause::UNREADABLE);
        };
        // Either of a guest's two names stands for both.
        if let Some(other) = self.address_of(tag.guest, &question.name).and_then(|ip| self.guest_at(ip.into())) {
            let rank = |name: &String| match self.chain(tag.vif).judge(|lists| lists.look_up(name)) {
                Err((_, Reason::Denied)) => 0,
                Ok(()) => 1,
                Err(_) => 2,
            };
            question.name = neighbours::names(&self.guests[other].settings.name)
                .into_iter()
                .min_by_key(rank)
                .unwrap_or(question.name);
        }
        if let Err(cause) = self.judge_lookup(tag, &question) {
            return Fate::Answered(question.denial(), Some(cause));
        }
        match self.address_of(tag.guest, &question.name) {
            Some(ip) => {
                self.names.learn(self.serial_of(tag.guest), ip.into(), &question.name);
                return Fate::Answered(question.answer(question.wants_ipv4().then_some(ip)), None);
            }
            None if self.guests[tag.guest].settings.address.is_some()
                && question.name.ends_with(neighbours::DOMAIN) =>
            {
                return Fate::Answered(question.denial(), None);
            }
            None => {}
        }
        let reachable = || {
            Some(peer(self))
                .is_some_and(|peer| peer.standing == Standing::Resolver || !self.needs_proxy(tag.guest, &peer))
        };
        if self.guests[tag.guest].settings.proxy.is_none() || (self.is_direct(tag.guest, &question.name) && reachable())
        {
            return Fate::Leaves;
        }
        let answer = match question.wants_ipv4() {
            _ if question.is_reverse()
                || !stand_ins::is_for_a_proxy(&question.name)
                || self.is_a_guess(tag, &question.name) =>
            {
                None
            }
            true => self.stand_in(tag.guest, &question.name).map(|ip| question.answer(Some(ip))),
            false => Some(question.answer(None)),
        };
        Fate::Answered(answer.unwrap_or_else(|| question.denial()), None)
    }

    /// Whether a resolver is trying a search domain before the name that was meant. Every name has a
    /// stand-in, so it would never get to that.
    fn is_a_guess(&self, tag: Tag, name: &str) -> bool {
        let Resolution { search: domains, dots, .. } = &self.watch.resolution;
        let comes_later = |stem: &str| (1..*dots).contains(&stem.matches('.').count());
        search::stems(name, domains).any(comes_later) && !self.guests[tag.guest].searches.has_expanded(name, domains)
    }

    /// An address that has this name and no other.
    fn stand_in(&mut self, guest: GuestId, name: &str) -> Option<Ipv4Addr> {
        let (serial, candidates) = (self.serial_of(guest), || stand_ins::candidates(name));
        let known = candidates().find(|&ip| self.names.find(serial, ip.into(), name).is_some());
        let free = |&ip: &Ipv4Addr| {
            self.names.latest(serial, ip.into()).is_none() && !self.state.guest(guest).is_local(ip.into())
        };
        known.or_else(|| candidates().find(free)).filter(|&ip| self.names.learn(serial, ip.into(), name))
    }

    /// Learns from an answer on its way to the guest.
    pub(super) fn overhear(&mut self, tag: Tag, message: &[u8]) {
        let Some((name, addresses)) = names::answered(message) else { return };
        if self.guests[tag.guest].settings.learn && !addresses.is_empty() {
            self.note(tag, tag.vif, Topic::of_lookup(Cause::NEEDED, &name));
        }
        for ip in addresses {
            self.names.learn(self.serial_of(tag.guest), ip, &name);
        }
    }
}
