//! Adding and removing services.

use super::Controller;
use super::rights::Caller;
use crate::orders::{self, Order};
use crate::plugins::{ServiceTerms, Setup};
use crate::roster::Role;
use crate::scheduling::Scheduling;
use netweir_control::plugins::{Binding, Service};
use netweir_control::protocol::Changed;
use netweir_control::{Plugin, printable};
use netweir_tree::{Span, VifId};
use std::collections::BTreeMap;

const HIGHEST_PRIORITY: u8 = 99;

impl Controller {
    /// Each with its row.
    pub(super) fn services(&self) -> impl Iterator<Item = (u32, ServiceTerms, Service)> {
        self.policies.services().filter_map(|(row, terms)| Some((row, terms, terms.plugin.setup(self.store).service?)))
    }

    /// The VIFs whose packets a service may take.
    pub(super) fn served_vifs(&self) -> impl Iterator<Item = VifId> {
        self.policies.services().filter(|(_, terms)| terms.takes_packets != 0).map(|(_, terms)| terms.vif)
    }

    fn check_service(&self, caller: Caller, vif: VifId, service: &Service) -> Result<(), String> {
        self.may_change(caller, vif)?;
        let takes_packets = matches!(service.binding, Binding::Packets(_));
        let others = self.services().filter(|(_, terms, other)| (terms.vif, &other.name) != (vif, &service.name));
        match others.map(|(.., other)| other).find(|other| other.cpu.zip(service.cpu).is_some_and(|(a, b)| a != b)) {
            _ if !netweir_control::is_name(&service.name) => {
                Err("a service's name has 1 to 64 letters, digits or any of ._+-@, and does not start with -".into())
            }
            _ if !matches!(caller, Caller::Owner(_)) && (!takes_packets || service.realtime.is_some() || service.cpu.is_some()) => {
                Err("permission denied: only the server's owner may give a service a port, real time or a processor; use --packets".into())
            }
            _ if self.catalog.terms(vif).maker != 0 && (service.realtime.is_some() || service.cpu.is_some()) => {
 Err(format!("{} goes when its guest does; give a service with --realtime or --cpu another VIF", self.spell(vif)))
}
_ if service.realtime.is_some_and(|priority| !(1..=HIGHEST_PRIORITY).contains(&priority)) => {
                Err(format!("a real-time priority goes from 1 to {HIGHEST_PRIORITY}"))
            }
            Some(other) => Err(format!("all services share one worker, which {} has pinned; give the same --cpu, or none", other.name)),
            None => Ok(()),
        }
    }

    pub(super) fn add_service(
        &mut self,
        caller: Caller,
        vif: VifId,
        service: &Service,
        plugin: &Plugin,
        replace: bool,
    ) -> Result<Changed, String> {
        self.check_service(caller, vif, service)?;
        let (party, name, path) = (self.party(caller), &service.name, self.spell(vif));
        let takes_packets = |service: &Service| matches!(service.binding, Binding::Packets(_));
        let (row, before) = match self.services().find(|(_, terms, other)| terms.vif == vif && other.name == *name) {
            Some(_) if !replace => {
                return Err(format!("{path} has a service {name} already; use --replace, or another name"));
            }
            Some((row, terms, old))
                if old.binding == service.binding || (takes_packets(&old) && takes_packets(service)) =>
            {
                (row, terms)
            }
            Some((.., old)) => {
                return Err(format!("{name} has {}, and --replace keeps that; remove it first", old.binding));
            }
            None => {
                self.check_plugins(party, &BTreeMap::new(), 1)?;
                let table = &self.policies.services;
                let vacant = table.rows().find(|(_, terms)| terms.get().serial == 0).map(|(row, _)| row);
                (
                    vacant.or_else(|| table.push(|_| {})).ok_or("the server has no room for more services")?,
                    ServiceTerms::default(),
                )
            }
        };
        let mut armourer = self.armourer();
        let setup = Setup::new(plugin, Some(service), matches!(caller, Caller::Owner(_)));
        let terms = ServiceTerms {
            serial: if before.serial == 0 { self.policies.next_serial() } else { before.serial },
            vif,
            plugin: armourer.plugin(Default::default(), plugin, setup)?,
            filter: match &service.binding {
                Binding::Packets(filter) => armourer.image(before.filter, &filter.program)?,
                _ => Span::default(),
            },
            takes_packets: takes_packets(service).into(),
            realtime: service.realtime.unwrap_or(0),
            cpu: service.cpu.map_or(0, |cpu| cpu.saturating_add(1)),
        };
        armourer.check_room(party, &BTreeMap::new(), terms.spans())?;
        let mut warnings = armourer.warnings;
        self.put_service(row, terms)?;
        // Only the worker can tell whether the port is free.
        if before.serial == 0 && self.has_failed(&terms.plugin) {
            let why = self.state.plugin(terms.plugin.edition).map(|record| record.failure.get()).unwrap_or_default();
            self.put_service(row, before)?;
            return Err(format!("{name} {}", why.as_str()));
        }
        warnings.extend(takes_packets(service).then(|| self.warn_of_handed(vif)).flatten());
        Ok(Changed { path, warnings })
    }

    pub(super) fn remove_service(&mut self, caller: Caller, vif: Option<VifId>, name: &str) -> Result<Changed, String> {
        let named = self.services().filter(|(_, terms, it)| it.name == name && vif.is_none_or(|vif| vif == terms.vif));
        let (own, others): (Vec<_>, Vec<_>) =
            named.partition(|(_, terms, _)| self.may_change(caller, terms.vif).is_ok());
        match &own[..] {
            &[(row, terms, _)] => {
                self.put_service(row, ServiceTerms::default())?;
                let path = self.spell(terms.vif);
                self.tidy();
                Ok(Changed { path, warnings: Vec::new() })
            }
            [] => {
                others.iter().try_for_each(|(_, terms, _)| self.may_change(caller, terms.vif))?;
                let name = printable(&name[..name.floor_char_boundary(64)]);
                Err(format!("there is no service {name}; `weir service ls` lists them"))
            }
            _ => Err(format!("several VIFs have a service {name}; pick one with --vif")),
        }
    }

    /// Returns once the worker has followed.
    fn put_service(&mut self, row: u32, terms: ServiceTerms) -> Result<(), String> {
        let (policies, old) = (self.policies, self.policies.services[row].get());
        let with = |terms| Scheduling::of(policies.services().filter(|it| it.0 != row).map(|it| it.1).chain([terms]));
        let give = |wanted: Scheduling, before| {
            if wanted == before {
                return Ok(());
            }
            // Its answer shows that there is a worker.
            let _ = orders::give(&Order::Sync);
            Some(self.shared.roster.pid(Role::Worker))
                .filter(|&pid| pid > 0)
                .map_or(Ok(()), |pid| wanted.give(before, pid))
        };
        give(with(terms), with(old)).inspect_err(|_| drop(give(with(old), with(terms))))?;
        self.catalog.write_service(row, terms);
        let _ = orders::give(&Order::Sync);
        let outcome = if old.takes_packets != terms.takes_packets { self.rearrange(None) } else { Ok(()) };
        self.tidy_pool();
        outcome
    }
}
