//! A guest's notes, as the control protocol shows them: what was refused, and what was needed.

use crate::state::{Cause, Note, State};
use netweir_control::protocol::{Refusal, Traffic};
use netweir_control::rules::Service;
use std::collections::BTreeSet;

/// Adds those of the guest with this serial number.
pub fn with_notes(state: &State, guest: u32, mut traffic: Traffic) -> Traffic {
    let mut needs = BTreeSet::new();
    let notes = state.notes.rows().map(|(_, note)| note).filter(|note: &&Note| note.guest.get() == guest);
    for (topic, count) in notes.map(|note| (note.topic.get(), note.count.get())) {
        if topic.cause == Cause::NEEDED {
            traffic.needs_more |= topic.is_overflow();
            needs.extend(topic.rule());
            continue;
        }
        traffic.refusals.push(Refusal {
            host: topic.host(),
            port: topic.endpoint.port(),
            protocol: topic.protocol.transport(),
            reason: topic.cause.word().into(),
            count,
            lookup: topic.lookup != 0,
            rule: topic.rule(),
            fails: topic.cause.fails(),
        });
    }
    // Any rule for a name lets it be looked up.
    let reached: BTreeSet<_> =
        needs.iter().filter(|rule| rule.service != Service::Lookup).map(|rule| rule.host.clone()).collect();
    traffic.needs =
        needs.into_iter().filter(|rule| rule.service != Service::Lookup || !reached.contains(&rule.host)).collect();
    traffic
}
