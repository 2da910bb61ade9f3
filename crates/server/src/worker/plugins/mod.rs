//! Viflets and services in the worker's loop: whose turn it is, what each has used, and its end if it fails.
//!
//! A plug-in is never called from the middle of other work. Packets are left for it, and it has its turn before the worker sleeps.

mod connections;
mod datagrams;
mod loading;
mod packets;
mod ports;
mod stopwatch;
mod threads;

pub use packets::Origin;

use super::Worker;
use super::timers::Timer;
use crate::plugins::Setup;
use crate::policy::Text;
use crate::state::{Health, PluginRecord};
use netweir_flow::commit;
use netweir_plugin::{Code, Failure, Machine, Outflow, Packet, Report, Thread};
use netweir_tree::{Direction, SECOND, Span, VifId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{Cell, OnceCell};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Viflet(VifId),
    /// By row.
    Service(u32),
}

/// Its fields are dropped in this order, so the code outlasts the machine.
struct Running {
    machine: Machine<Origin>,
    thread: Option<Thread<Origin>>,
    code: Arc<Code>,
}

/// A plug-in that the policy has, whether or not it has failed.
struct Loaded {
    record: &'static PluginRecord,
    setup: Setup,
    /// The image that it was last started from.
    image: Span,
    blocks: bool,
    sees: [bool; 2],
    has_rested: Cell<bool>,
}

/// Where a plug-in stands. A viflet's outlasts it until the packets that it held have left.
struct Site {
    key: Key,
    vif: VifId,
    loaded: Option<Loaded>,
    running: Option<Running>,
    outflow: Outflow<Origin>,
    /// A packet service's.
    filter: Option<Span>,
    port: Option<ports::Port>,
    /// When a timer of ours will wake it.
    alarm: Option<u64>,
}

impl Site {
    fn machine(&mut self) -> Option<&mut Machine<Origin>> {
        self.running.as_mut().map(|running| &mut running.machine)
    }

    fn record(&self) -> Option<&'static PluginRecord> {
        self.loaded.as_ref().map(|loaded| loaded.record)
    }
}

#[derive(Default)]
pub struct Plugins {
    /// One is taken out for its turn.
    sites: FxHashMap<Key, Box<Site>>,
    awake: Vec<Key>,
    /// By the start of the image.
    code: FxHashMap<u32, Arc<Code>>,
    lingering: Vec<threads::Lingering>,
    stopwatch: stopwatch::Stopwatch,
    /// The conversations, with their generations, that have datagrams here. It is worked out when it is needed.
    holders: OnceCell<FxHashSet<(u32, u32)>>,
    /// For what TCP services read.
    arena: Vec<u8>,
    spare: Vec<Packet<Origin>>,
    last_port: u32,
}

impl Plugins {
    #[inline]
    pub fn wake(&mut self, key: Key) {
        if self.awake.last() != Some(&key) {
            self.awake.push(key);
        }
    }

    pub fn is_awake(&self) -> bool {
        !self.awake.is_empty()
    }
}

impl Worker {
    /// Gives each plug-in that has something to do one turn.
    #[inline]
    pub(super) fn serve_plugins(&mut self) {
        if self.plugins.is_awake() {
            let mut keys = std::mem::take(&mut self.plugins.awake);
            keys.sort_unstable();
            keys.dedup();
            keys.into_iter().for_each(|key| self.with_site(key, Worker::serve_site));
        }
    }

    fn serve_site(&mut self, site: &mut Site, leaving: &mut Vec<Packet<Origin>>) -> Result<(), Failure> {
        self.hear_from_thread(site, leaving)?;
        match site.key {
            Key::Viflet(_) => self.run(site, |site, now| {
                site.outflow.turn(now, site.running.as_mut().map(|running| &mut running.machine), leaving)
            }),
            Key::Service(_) if site.port.is_some() => self.serve_port(site, None),
            Key::Service(_) => self.serve_packets(site, leaving),
        }
    }

    /// Has a site in hand. The packets that are to leave it do so once it is back, since they may come to it again.
    fn with_site(
        &mut self,
        key: Key,
        work: impl FnOnce(&mut Worker, &mut Site, &mut Vec<Packet<Origin>>) -> Result<(), Failure>,
    ) {
        let Some(mut site) = self.plugins.sites.remove(&key) else { return };
        let mut leaving = std::mem::take(&mut self.plugins.spare);
        let outcome = work(self, &mut site, &mut leaving);
        if let Err(why) = outcome {
            self.fail(&mut site, &why, &mut leaving);
        }
        let vif = site.vif;
        self.plugins.holders.take();
        if site.loaded.is_some() || site.outflow.leftover().next().is_some() {
            self.set_alarm(&mut site);
            self.plugins.sites.insert(key, site);
        } else {
            self.forget_chains();
        }
        self.let_go(key, vif, true, &mut leaving);
        self.plugins.spare = leaving;
    }

    fn set_alarm(&mut self, site: &mut Site) {
        let machine = site.running.as_ref().map(|running| &running.machine);
        let due =
            if let Key::Viflet(_) = site.key { site.outflow.due(machine) } else { machine.and_then(Machine::due) };
        let resting =
            machine.map(Machine::rests_until).filter(|&time| time > self.now && matches!(site.key, Key::Service(_)));
        // Our timers cannot be cancelled, so none may be far off.
        match due.into_iter().chain(resting).min().map(|due| due.min(self.now + SECOND)) {
            Some(due) if due <= self.now => self.plugins.wake(site.key),
            Some(due) if site.alarm.is_none_or(|alarm| alarm <= self.now || due < alarm) => {
                site.alarm = Some(due);
                self.timers.set(due, Timer::Plugin(site.key));
            }
            _ => {}
        }
    }

    /// Calls into a plug-in, charges it for the time, and takes note of what it has done.
    fn run(
        &mut self,
        site: &mut Site,
        work: impl FnOnce(&mut Site, u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let start = self.plugins.stopwatch.start();
        commit(&self.state.plugin_at_hand, site.record().map_or(0, |record| record.edition.get()));
        let outcome = work(site, start);
        commit(&self.state.plugin_at_hand, 0);
        let spent = self.plugins.stopwatch.stop(start);
        let (Some(Running { machine, .. }), Some(loaded)) = (&mut site.running, &site.loaded) else { return outcome };
        loaded.record.tally(|totals| {
            totals.nanoseconds += spent;
            (totals.held, totals.memory) = (machine.held() as u64, machine.memory() as u64);
        });
        self.take_note(site.vif, loaded, machine.report(), false);
        outcome.and_then(|()| machine.charge(start, spent))?;
        if machine.rests_until() > start + spent && !loaded.has_rested.replace(true) {
            self.log_for(site.vif, loaded, "has reached max-cpu, which slows its packets down");
        }
        Ok(())
    }

    /// With `all`, counters that have not moved are noted too.
    fn take_note(&self, vif: VifId, loaded: &Loaded, report: &mut Report<Origin>, all: bool) {
        for (name, amount) in report.counters.iter_mut().filter(|(_, amount)| all || *amount != 0) {
            loaded.record.count(name, std::mem::take(amount));
        }
        report.lines.drain(..).for_each(|line| self.log_for(vif, loaded, &line));
        for (origin, direction) in report.dropped.drain(..) {
            // To a port service, dropping is how a request ends.
            if let Some(vif) = origin.vif() {
                loaded.record.tally(|totals| totals.dropped += 1);
                self.tree[direction].count_drops(vif, 1);
            }
        }
    }

    /// The log is told of the first.
    fn count_refused(&self, site: &Site, count: u64, what: impl FnOnce() -> String) {
        let Some(loaded) = site.loaded.as_ref().filter(|_| count != 0) else { return };
        if loaded.record.totals().refused == 0 {
            self.log_for(site.vif, loaded, &format!("was refused {}; more are only counted", what()));
        }
        loaded.record.tally(|totals| totals.refused += count);
    }

    /// Others' lines would push the server's own out of its log.
    fn log_for(&self, vif: VifId, loaded: &Loaded, line: &str) {
        loaded.record.write(line);
        if loaded.setup.of_owner {
            self.roster.log.write(&format!("{}: {}: {line}", self.spell(vif), loaded.setup.title()));
        }
    }

    fn fail(&mut self, site: &mut Site, why: &str, leaving: &mut Vec<Packet<Origin>>) {
        let Some(loaded) = &site.loaded else { return };
        loaded.record.failure.set(Text::cut(why));
        commit(&loaded.record.health, Health::FAILED);
        loaded.record.write(why);
        let sequel = match loaded.setup.kind().has_headers() {
            true if loaded.blocks => "its packets are now dropped",
            true => "its packets now pass without it",
            false => "its port is closed",
        };
        let why = &why[..why.floor_char_boundary(150)];
        let message = format!("{}: {} {why}; it is removed, and {sequel}", self.spell(site.vif), loaded.setup.title());
        self.roster.log.write(&message);
        let is_below = |vif, top| self.tree[Direction::Up].ancestry(vif).any(|vif| vif == top);
        let maker = self.policies.vifs[site.vif.0].get().maker;
        for guest in self.guests.present().filter(|_| loaded.setup.kind().has_headers()) {
            if is_below(self.guests[guest].terms.vif, site.vif) || self.serial_of(guest) == maker {
                let _ = self
                    .state
                    .guest(guest)
                    .fd(crate::state::Handle::Notices)
                    .send(message.as_bytes(), libc::MSG_DONTWAIT);
            }
        }
        self.halt(site);
        self.close_service_port(site);
        self.fall_back(site, leaving);
        if let Key::Viflet(vif) = site.key {
            self.set_viflet_lanes(vif, [false; 2]);
        }
    }
}
