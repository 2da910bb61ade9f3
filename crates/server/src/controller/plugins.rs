//! What viflets and services have in common: their trials, their quotas and their listing.

use super::Controller;
use super::compiling::{Compiled, Job};
use super::rights::{Caller, Party};
use crate::guards::Guards;
use crate::orders::{self, Order};
use crate::plugins::{MOST_PLUGINS, Plugin, ServiceTerms, Setup};
use crate::state::Health;
use netweir_control::plugins::Loaded;
use netweir_control::protocol::Request;
use netweir_tree::{MICROSECOND, VifId};
use std::collections::BTreeMap;

/// For each guest, and each user but the server's owner. Those of all leave the owner this many.
const MOST_OF_ONE: usize = 4;
const RESERVED: usize = 32;

impl Controller {
    /// Viflets, then services.
    pub(super) fn plugins(&self) -> impl Iterator<Item = (VifId, Plugin)> {
        let viflets = self.catalog.guarded.iter().map(|(vif, guards)| (*vif, guards.viflet));
        let services = self.policies.services().map(|(_, terms)| (terms.vif, terms.plugin));
        viflets.filter(|(_, plugin)| plugin.exists()).chain(services)
    }

    /// One that is in use and has this module.
    pub(super) fn plugin_like(&self, module: &[u8]) -> Option<Plugin> {
        self.plugins().map(|(_, plugin)| plugin).find(|plugin| self.store.bytes(plugin.module) == module)
    }

    /// False while a request must wait for a trial.
    pub(super) fn is_prepared(&mut self, caller: Caller, request: &Request) -> Result<bool, String> {
        let (party, plugins) = (self.party(caller), request.plugins());
        if let Request::Configure { .. } = request {
            caller.must_own_the_server()?;
        }
        if plugins.len() > MOST_PLUGINS {
            return Err(format!("a server has {MOST_PLUGINS} viflets and services at most; use fewer"));
        }
        let brings_any = !plugins.is_empty();
        for (path, plugin, service) in plugins {
            if matches!(caller, Caller::User(peer) if self.catalog.count(|owner, _| owner == peer.user) == 0) {
                self.may_use(caller, VifId::ROOT)?;
            }
            if !self.store.runs_code() {
                return Err("plug-ins need an x86-64 processor, and a system that lets a memfd be executed".into());
            }
            let about = |why| if matches!(request, Request::Configure { .. }) { format!("{path}: {why}") } else { why };
            plugin.check().map_err(about)?;
            let job = Job { module: plugin.module.clone(), setup: Setup::new(plugin, service, party == Party::Owner) };
            job.setup.terms().map_err(about)?;
            if let Some(outcome) = self.trial(party, &job)? {
                outcome.map_err(|why| about(format!("{} {why}", job.setup.name)))?;
            } else {
                return Ok(false);
            }
        }
        if brings_any {
            self.compiler.admit(party, netweir_sys::now())?;
        }
        Ok(true)
    }

    /// `None` until it has ended.
    fn trial(&mut self, party: Party, job: &Job) -> Result<Option<Result<Compiled, String>>, String> {
        let outcome = self.compiler.outcome(job).cloned();
        match outcome {
            Some(Ok(_)) => {}
            Some(Err(_)) => self.compiler.forget_failure(job),
            None => {
                let fresh = self.plugin_like(&job.module).filter(|it| !self.outdated.contains(&it.edition));
                self.compiler.try_soon(party, job.clone(), fresh.map(|it| self.store.bytes(it.image)))?;
            }
        }
        Ok(outcome)
    }

    /// Gives the plug-ins of an upgraded server the code of this binary's compiler, one after the other.
    pub(super) fn recompile(&mut self) {
        while let Some(&edition) = self.outdated.last() {
            let found = self.plugins().find(|(_, plugin)| plugin.edition == edition);
            if let Some((vif, before)) = found {
                let job = Job { module: self.store.bytes(before.module).into(), setup: before.setup(self.store) };
                let Some(outcome) = self.trial(Party::Owner, &job).transpose() else { return };
                let stored =
                    outcome.flatten().and_then(|compiled| self.armourer().store(before.image, &compiled.image));
                let written = stored.and_then(|image| self.rewrite(vif, before, Plugin { image, ..before }));
                if let Err(why) = written {
                    self.shared.roster.log.write(&format!("{}: {} {why}", self.spell(vif), job.setup.title()));
                    // Without an image, one that waits for it fails.
                    let _ = orders::give(&Order::Sync);
                    if self.state.plugin(edition).is_some_and(|record| record.health.get() == Health::WAITING) {
                        let _ = self.rewrite(vif, before, Plugin { image: Default::default(), ..before });
                    }
                }
            }
            self.outdated.pop();
        }
    }

    fn rewrite(&mut self, vif: VifId, before: Plugin, plugin: Plugin) -> Result<(), String> {
        match self.policies.services().find(|(_, terms)| terms.plugin == before) {
            Some((row, terms)) => self.catalog.write_service(row, ServiceTerms { plugin, ..terms }),
            None => drop(self.replace_guards(vif, Guards { viflet: plugin, ..self.catalog.guards(vif) })?),
        }
        Ok(())
    }

    /// For a change that brings these guards, and so many services.
    pub(super) fn check_plugins(
        &self,
        author: Party,
        changed: &BTreeMap<VifId, Guards>,
        services: usize,
    ) -> Result<(), String> {
        let had = |vif: &VifId| self.catalog.guarded.get(vif).is_some_and(|guards| guards.viflet.exists());
        let count =
            |has: bool| changed.iter().filter(|(vif, new)| new.viflet.exists() == has && had(vif) != has).count();
        let added = (count(true) + services).saturating_sub(count(false));

        let (all, own) = (
            self.plugins().count(),
            self.plugins().filter(|(vif, _)| author.answers_for(&self.catalog.terms(*vif))).count(),
        );
        match author {
            _ if added == 0 => Ok(()),
            _ if all + added > MOST_PLUGINS => {
                Err(format!("a server has {MOST_PLUGINS} viflets and services at most; remove some"))
            }
            Party::User(_) | Party::Guest(_) if own + added > MOST_OF_ONE || all + added > MOST_PLUGINS - RESERVED => {
                Err(format!(
                    "a guest or a user may have {MOST_OF_ONE} viflets and services, if the server has room; remove one"
                ))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn viflet_of(&self, caller: Caller, vif: VifId) -> Result<Option<netweir_control::Plugin>, String> {
        self.may_change(caller, vif)?;
        let viflet = self.catalog.guards(vif).viflet;
        Ok(viflet.exists().then(|| {
            let Setup { name, settings, .. } = viflet.setup(self.store);
            netweir_control::Plugin { name, module: self.store.bytes(viflet.module).into(), settings }
        }))
    }

    pub(super) fn has_failed(&self, plugin: &Plugin) -> bool {
        self.state.plugin(plugin.edition).is_some_and(|record| record.health.get() == Health::FAILED)
    }

    pub(super) fn describe_plugins(&self, caller: Caller, top: VifId) -> Vec<Loaded> {
        let visible = |vif: VifId| match caller {
            Caller::Guest(guest, peer) => {
                self.may_use(caller, vif).is_ok() || self.catalog.is_within(self.given_vif(guest, peer.pid), vif)
            }
            _ => true,
        };
        let describe = |(vif, plugin): (VifId, Plugin)| {
            let (Setup { name, settings, service, .. }, record) =
                (plugin.setup(self.store), self.state.plugin(plugin.edition));
            let (totals, health) =
                record.map_or((Default::default(), Health::WAITING), |it| (it.totals(), it.health.get()));
            let own = record.filter(|_| self.may_change(caller, vif).is_ok());
            let state = match health {
                Health::RUNNING => "running",
                Health::WAITING => "compiling",
                _ => "failed",
            };
            Loaded {
                vif: self.spell(vif),
                service,
                module: name,
                settings: own.map_or(Vec::new(), |_| settings),
                counters: own.iter().flat_map(|record| record.counters()).collect(),
                log: own.map_or(Vec::new(), |record| record.log()),
                state: state.into(),
                failure: record.filter(|_| health == Health::FAILED).map(|record| record.failure.get().as_str().into()),
                received: totals.received,
                sent: totals.sent,
                dropped: totals.dropped,
                refused: totals.refused,
                held: totals.held,
                cpu_us: totals.nanoseconds / MICROSECOND,
                memory_bytes: totals.memory,
            }
        };
        self.plugins().filter(|&(vif, _)| self.catalog.is_within(vif, top) && visible(vif)).map(describe).collect()
    }
}
