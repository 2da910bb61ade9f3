//! Following the policy: starting plug-ins, replacing them and ending them, without losing a packet.

use super::{Key, Loaded, Origin, Running, Site};
use crate::fixed;
use crate::plugins::{Plugin, ServiceTerms};
use crate::scheduling::Scheduling;
use crate::state::{Health, PluginRecord};
use crate::worker::Worker;
use netweir_flow::commit;
use netweir_plugin::{Code, Failure, Machine, Packet, Thread};
use netweir_tree::{Direction, VifId};
use std::collections::BTreeMap;
use std::sync::Arc;
use zerocopy::FromZeros;

struct Wanted {
    vif: VifId,
    plugin: Plugin,
    service: Option<ServiceTerms>,
}

impl Worker {
    /// Brings every site level with the policy. `replaced` says which rows have gone to other VIFs.
    pub(in crate::worker) fn load_plugins(&mut self, replaced: impl Fn(VifId) -> bool) {
        if self.plugins.sites.is_empty()
            && self.policies.services.used() == 0
            && self.state.plugins.used() == 0
            && self.watch.viflets().next().is_none()
        {
            return;
        }
        let viflets =
            self.watch.viflets().map(|(vif, plugin)| (Key::Viflet(vif), Wanted { vif, plugin, service: None }));
        // One whose VIF we do not know yet is announced again.
        let known = self.policies.services().filter(|(_, it)| self.tree[Direction::Up].shape(it.vif).is_some());
        let services =
            known.map(|(row, it)| (Key::Service(row), Wanted { vif: it.vif, plugin: it.plugin, service: Some(it) }));
        let wanted: BTreeMap<_, _> = viflets.chain(services).collect();
        for (&key, wanted) in &wanted {
            let (loaded, running, outflow, filter, port, alarm) = Default::default();
            let blank = || Box::new(Site { key, vif: wanted.vif, loaded, running, outflow, filter, port, alarm });
            self.plugins.sites.entry(key).or_insert_with(blank);
        }
        // No packet may leave a site while another is not yet what it should be.
        let mut changed: Vec<_> =
            std::mem::take(&mut self.plugins.sites).into_values().map(|site| (site, Vec::new())).collect();
        for (site, leaving) in &mut changed {
            if let Err(why) = self.load_site(site, wanted.get(&site.key), leaving) {
                self.fail(site, &why, leaving);
            }
            if replaced(site.vif) {
                leaving.extend(site.outflow.flush(|_| true));
            }
            if let Key::Viflet(vif) = site.key {
                let sees = site.loaded.as_ref().filter(|_| site.running.is_some()).map(|loaded| loaded.sees);
                self.set_viflet_lanes(vif, sees.unwrap_or_default());
                for direction in Direction::BOTH {
                    site.outflow.set_rate(self.now, direction, self.path(vif, direction).rate.unwrap_or(0));
                }
            }
        }
        let mut leavers = Vec::new();
        for (site, leaving) in changed {
            leavers.push((site.key, site.vif, leaving));
            self.plugins.wake(site.key);
            self.plugins.sites.insert(site.key, site);
        }
        self.plugins.holders.take();
        self.forget_chains();
        leavers.into_iter().for_each(|(key, vif, mut leaving)| self.let_go(key, vif, false, &mut leaving));
        self.close_stray_ports();
        self.free_records();
        self.sleep.may_poll = Scheduling::of(wanted.values().filter_map(|it| it.service)) == Scheduling::default();
    }

    pub(super) fn set_viflet_lanes(&mut self, vif: VifId, sees: [bool; 2]) {
        Direction::BOTH
            .into_iter()
            .for_each(|direction| self.tree[direction].set_viflet(self.now, vif, sees[direction]));
    }

    fn load_site(
        &mut self,
        site: &mut Site,
        wanted: Option<&Wanted>,
        leaving: &mut Vec<Packet<Origin>>,
    ) -> Result<(), Failure> {
        let edition = site.record().map(|record| record.edition.get());
        if edition != wanted.map(|wanted| wanted.plugin.edition) {
            self.halt(site);
            site.loaded = None;
        }
        let Some(wanted) = wanted else {
            self.close_service_port(site);
            self.fall_back(site, leaving);
            return Ok(());
        };
        (site.vif, site.filter) = (wanted.vif, wanted.service.filter(|it| it.takes_packets != 0).map(|it| it.filter));
        let is_new = site.loaded.is_none();
        if is_new {
            let (setup, record) = (wanted.plugin.setup(self.watch.store), self.record_for(wanted.plugin.edition));
            let (blocks, sees) = setup.terms().map_or((true, [true; 2]), |it| (it.limits.blocks, it.limits.sees));
            site.loaded =
                Some(Loaded { record, setup, image: wanted.plugin.image, blocks, sees, has_rested: false.into() });
        }
        let Some(loaded) = &mut site.loaded else { return Ok(()) };
        let (record, is_recompiled) =
            (loaded.record, std::mem::replace(&mut loaded.image, wanted.plugin.image) != wanted.plugin.image);
        if record.health.get() == Health::FAILED {
            return Ok(());
        }
        if self.state.plugin_at_hand.get() == wanted.plugin.edition && self.roster.faulted.is_set() {
            return Err("crashed the worker; please report this".into());
        }
        self.follow_service(site, wanted.service)?;
        if site.running.is_none() && (is_new || is_recompiled) {
            self.start(site)?;
        }
        if site.running.is_none() {
            self.fall_back(site, leaving);
        } else if let Some(loaded) = &site.loaded {
            // Segments that no longer come this way would overtake them.
            let is_passed_by =
                |packet: &Packet<Origin>| !loaded.sees[packet.direction] && packet.origin.conversation().is_none();
            leaving.extend(site.outflow.flush(|packet| matches!(site.key, Key::Service(_)) || is_passed_by(packet)));
        }
        Ok(())
    }

    /// If the table is full, it gets one of our own in which it has failed, so that a firewall blocks.
    fn record_for(&self, edition: u32) -> &'static PluginRecord {
        let (state, table) = (self.state, &self.state.plugins);
        let fresh =
            || state.plugin(0).or_else(|| table.get(table.push(|_| {})?)).inspect(|record| record.begin(edition));
        state.plugin(edition).or_else(fresh).unwrap_or_else(|| {
            let record = Box::leak(Box::new(PluginRecord::new_zeroed()));
            record.begin(edition);
            record.health.set(Health::FAILED);
            self.roster
                .log
                .write("a plug-in cannot start, as too many threads of earlier ones still run; load it again");
            record
        })
    }

    fn start(&mut self, site: &mut Site) -> Result<(), Failure> {
        let Some(loaded @ &Loaded { record, image, .. }) = site.loaded.as_ref() else { return Ok(()) };
        let known = self.plugins.code.get(&image.start).cloned();
        let code = match known.map_or_else(|| Code::in_place(self.watch.store.bytes(image)).map(Arc::new), Ok) {
            Ok(code) => code,
            Err(_) if self.roster.upgrades.is_set() && image.length != 0 => {
                commit(&record.health, Health::WAITING);
                return Ok(());
            }
            Err(why) => return Err(why),
        };
        commit(&record.image, image);
        commit(&record.health, Health::RUNNING);
        self.plugins.code.insert(image.start, code.clone());
        let terms = loaded.setup.terms()?;
        let before = self.state.plugin_at_hand.replace(record.edition.get());
        let machine = Machine::new(&code, terms.clone(), self.now);
        commit(&self.state.plugin_at_hand, before);
        self.roster.heartbeat.count();
        let mut machine = machine?;
        self.take_note(site.vif, loaded, machine.report(), true);
        record.tally(|totals| (totals.held, totals.memory) = (0, machine.memory() as u64));
        let spawn = || Thread::spawn(code.clone(), terms, self.now, || fixed::ring(fixed::WORKER_BELL));
        let thread = machine.has_thread().then(spawn).transpose()?;
        site.running = Some(Running { machine, thread, code });
        Ok(())
    }

    /// Ends a site's plug-in. What it held is left in the outflow.
    pub(super) fn halt(&mut self, site: &mut Site) {
        let (Some(Running { mut machine, thread, code }), Some(loaded)) = (site.running.take(), &site.loaded) else {
            return;
        };
        self.take_note(site.vif, loaded, machine.report(), false);
        loaded.record.tally(|totals| (totals.held, totals.memory) = (0, 0));
        let (packets, passes) = (machine.into_packets(), loaded.setup.kind().has_headers());
        site.outflow.inherit(if passes { packets } else { Vec::new() });
        if let Some(thread) = thread {
            self.linger(site, thread, code);
        }
        if let Some(port) = &mut site.port {
            port.clear();
        }
    }

    /// For a site with no plug-in. A viflet's datagrams leave at the rate, as the queues behind it are short. Segments
    /// leave at once, before those that no longer come this way, and the rate makes up for that.
    pub(super) fn fall_back(&mut self, site: &mut Site, leaving: &mut Vec<Packet<Origin>>) {
        let blocking = site.loaded.as_ref().filter(|loaded| loaded.blocks);
        for packet in site.outflow.flush(|packet| blocking.is_some_and(|it| it.sees[packet.direction])) {
            packet.origin.vif().inspect(|&vif| self.tree[packet.direction].count_drops(vif, 1));
        }
        let paced = matches!(site.key, Key::Viflet(_));
        let hurried = site.outflow.flush(|packet| !paced || packet.origin.conversation().is_none());
        // Those that go up have their turns still to come.
        let ahead = hurried
            .iter()
            .filter(|packet| paced && packet.direction == Direction::Down)
            .map(|packet| packet.bytes.size() as u64);
        self.tree[Direction::Down].owe(self.now, site.vif, ahead.sum());
        leaving.extend(hurried);
    }

    /// Frees the code that nothing runs, and then the records that kept its place in the pool.
    pub(super) fn free_records(&mut self) {
        self.plugins.code.retain(|_, code| Arc::strong_count(code) > 1);
        let sites = self.plugins.sites.values().filter_map(|site| site.record());
        let used: Vec<_> =
            sites.chain(self.plugins.lingering.iter().map(|it| it.record)).map(|it| it.edition.get()).collect();
        for (_, record) in self.state.plugins.rows().filter(|(_, record)| !used.contains(&record.edition.get())) {
            commit(&record.edition, 0);
        }
        commit(&self.state.plugin_at_hand, 0);
    }
}
