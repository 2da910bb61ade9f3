//! Noting what was refused or needed, once for each destination, and telling the user.

use super::Worker;
use super::timers::Timer;
use super::watch::Tag;
use crate::policy::Text;
use crate::state::{Cause, MOST_GUESTS, MOST_NOTES, Note, Protocol, Slots, State, Topic};
use crate::uplinks::unspecified;
use netweir_flow::names::DNS_PORT;
use netweir_flow::{Endpoint, commit};
use netweir_tree::rules::{Peer, Standing};
use netweir_tree::{MILLISECOND, VifId, add};
use rustc_hash::FxHashMap;

/// For one guest. Further ones are added up by cause.
const MOST_REFUSED: usize = 1000;
const MOST_NEEDED: usize = 10_000;
/// The last rows are kept for those sums.
const MOST_NAMED: usize = MOST_NOTES - 16 * MOST_GUESTS;
const MOST_LINES: usize = 100;
/// How long a line waits for a resolver's next tries.
const DOUBT: u64 = 250 * MILLISECOND;

#[derive(Default)]
struct Page {
    rows: FxHashMap<Topic, u32>,
    /// Of refusals, and of needs.
    counts: [usize; 2],
    lines: usize,
}

/// Guests are known here by their serial numbers.
pub struct Notes {
    state: &'static State,
    slots: Slots,
    pages: FxHashMap<u32, Page>,
}

fn kind(topic: &Topic) -> usize {
    usize::from(topic.cause == Cause::NEEDED)
}

impl Topic {
    /// By the peer's name, if a rule for that would do.
    pub fn of_peer(cause: Cause, protocol: Protocol, peer: &Peer) -> Topic {
        let name: Text<255> = peer.names.first().and_then(Text::new).unwrap_or_default();
        let by_name = !name.is_empty() && !peer.is_private() && peer.standing != Standing::Resolver;
        let endpoint = Endpoint::new(if by_name { unspecified(false) } else { peer.ip }, peer.port);
        Topic { endpoint, protocol, cause, lookup: 0, name }
    }

    pub fn of_lookup(cause: Cause, name: &str) -> Topic {
        let name = Text::new(if name.is_empty() { "." } else { name }).unwrap_or_default();
        Topic { endpoint: Endpoint::new(unspecified(false), DNS_PORT), protocol: Protocol::UDP, cause, lookup: 1, name }
    }
}

impl Notes {
    pub fn new(state: &'static State) -> Notes {
        let mut pages: FxHashMap<u32, Page> = FxHashMap::default();
        for (row, note) in state.notes.rows().filter(|(_, note)| note.guest.get() != 0) {
            let (page, topic) = (pages.entry(note.guest.get()).or_default(), note.topic.get());
            page.rows.insert(topic, row);
            page.counts[kind(&topic)] += 1;
        }
        Notes { state, slots: Slots::scan(&state.notes, |note| note.guest.get() != 0), pages }
    }

    /// Returns the note if it is new.
    fn count(&mut self, guest: u32, vif: VifId, mut topic: Topic) -> Option<&'static Note> {
        let (table, page) = (&self.state.notes, self.pages.entry(guest).or_default());
        let full =
            page.counts[kind(&topic)] >= [MOST_REFUSED, MOST_NEEDED][kind(&topic)] || self.slots.live() >= MOST_NAMED;
        if full && !page.rows.contains_key(&topic) {
            let endpoint = Endpoint::new(unspecified(false), 0);
            topic = Topic { endpoint, protocol: Protocol::TCP, lookup: 0, name: Text::default(), ..topic };
        }
        if let Some(&row) = page.rows.get(&topic) {
            add(&table[row].count, 1);
            return None;
        }
        let row = self.slots.take(table)?;
        let note = &table[row];
        note.count.set(1);
        note.vif.set(vif);
        note.topic.set(topic);
        note.untold.set(![Cause::NEEDED, Cause::QUIC, Cause::RETRY, Cause::REVERSE].contains(&topic.cause));
        commit(&note.guest, guest);
        page.rows.insert(topic, row);
        page.counts[kind(&topic)] += 1;
        Some(note)
    }

    /// Takes a note back. False if there was none.
    pub fn retract(&mut self, guest: u32, topic: Topic) -> bool {
        let Some(page) = self.pages.get_mut(&guest) else { return false };
        let Some(row) = page.rows.remove(&topic) else { return false };
        page.counts[kind(&topic)] -= 1;
        self.free(row);
        true
    }

    fn free(&mut self, row: u32) {
        commit(&self.state.notes[row].guest, 0);
        self.slots.give_back(row);
    }

    pub fn forget(&mut self, guest: u32) {
        self.pages.remove(&guest).unwrap_or_default().rows.into_values().for_each(|row| self.free(row));
    }
}

/// `place` names the VIF, if it is not the guest's own.
fn line(topic: &Topic, place: &str) -> String {
    let (what, port) = (topic.spelling(true), topic.endpoint.port());
    let what = if topic.lookup == 0 { what } else { format!("a lookup of {what}") };
    let fix = topic.rule().map_or(String::new(), |rule| format!("; allow it with --allow {rule}{place}"));
    match topic.cause {
        Cause::PRIVATE => format!("refused {what}: it leads to the private address {}{fix}", topic.endpoint.ip()),
        Cause::UNREADABLE => {
            format!("refused {what}: what was sent is malformed, and could hide a name from the rules{place}")
        }
        Cause::DENIED => format!("refused {what}: a --deny rule{place} covers it"),
        Cause::INBOUND if topic.protocol == Protocol::UDP => {
            format!(
                "dropped what {} sent to UDP port {port}; allow that peer{place}, or use -p {port}/udp",
                topic.host()
            )
        }
        Cause::INBOUND => format!("refused a connection from {} to port {port}; open it with -p {port}", topic.host()),
        Cause::FILTER if port == DNS_PORT => {
            format!("refused lookups at {what}: the --filter{place} does not pass them; add `or port 53`")
        }
        Cause::FILTER => format!("refused {what}: the --filter{place} does not pass it"),
        Cause::PROXY if topic.lookup != 0 => format!("refused {what} over TCP: under --proxy, lookups work over UDP"),
        Cause::PROXY => format!("refused {what}: the proxy carries only TCP; to reach it directly, add it to NO_PROXY"),
        _ => format!("refused {what}{fix}"),
    }
}

impl Worker {
    /// `by` is the VIF that refused.
    pub(super) fn note(&mut self, tag: Tag, by: VifId, topic: Topic) {
        if let Some(note) = self.notes.count(self.serial_of(tag.guest), by, topic) {
            self.tell_note(tag, note, None);
        }
    }

    pub(super) fn note_saying(&mut self, tag: Tag, topic: Topic, why: &str) {
        if let Some(note) = self.notes.count(self.serial_of(tag.guest), tag.vif, topic) {
            self.tell_note(tag, note, Some(why));
        }
    }

    /// For a refusal that may yet be retracted.
    pub(super) fn note_for_later(&mut self, tag: Tag, by: VifId, topic: Topic) {
        self.notes.count(self.serial_of(tag.guest), by, topic);
        self.tell_notes_soon();
    }

    pub(super) fn tell_notes_soon(&mut self) {
        self.timers.set(self.now + DOUBT, Timer::Notes);
    }

    pub(super) fn tell_notes(&mut self) {
        for guest in self.guests.ids() {
            let rows = self.notes.pages.get(&self.serial_of(guest)).into_iter().flat_map(|page| page.rows.values());
            let mut untold: Vec<_> = rows.copied().filter(|&row| self.state.notes[row].untold.get()).collect();
            untold.sort_unstable();
            for row in untold {
                self.tell_note(self.tag(guest), &self.state.notes[row], None);
            }
        }
    }

    fn tell_note(&mut self, tag: Tag, note: &Note, why: Option<&str>) {
        if !note.untold.get() {
            return;
        }
        note.untold.set(false);
        let (page, topic, vif) =
            (self.notes.pages.entry(note.guest.get()).or_default(), note.topic.get(), note.vif.get());
        page.lines += 1;
        let message = match (page.lines, why) {
            (..=MOST_LINES, _) if topic.is_overflow() => return,
            (..=MOST_LINES, Some(why)) => format!("cannot reach {}: {why}", topic.spelling(true)),
            (..=MOST_LINES, None) if vif == self.guests[tag.guest].terms.vif => line(&topic, ""),
            (..=MOST_LINES, None) => line(&topic, &format!(" on {}", self.spell(vif))),
            (lines, _) if lines == MOST_LINES + 1 => "further refusals are not shown; --summary lists them".into(),
            _ => return,
        };
        self.tell(tag.guest, &message);
    }
}
