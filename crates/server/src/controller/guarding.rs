//! From the protocol's rules and filters to the guards that the worker reads, and back.

use super::Controller;
use super::compiling::Job;
use super::rights::{Caller, Party};
use super::stocking::Gaps;
use crate::guards::{Guards, Program};
use crate::plugins::{Plugin, Setup};
use netweir_control::protocol::{Rules, Vif, VifChange};
use netweir_control::rules::{MOST_RULES, RuleSet};
use netweir_control::{Allow, Filter, Rule};
use netweir_sandbox::Instruction;
use netweir_tree::{Direction, Span, VifId};
use std::collections::BTreeMap;

/// Of a filter's text, listings show this much.
const LONGEST_TEXT: usize = 1024;
/// What the guards of one guest or user may take of the pool, and those of all but the server's owner.
const MOST_OF_ONE: usize = 64 << 20;
const MOST_OF_OTHERS: usize = 512 << 20;

/// Puts guards into the pool. They count once a row points to them.
pub struct Armourer<'a> {
    controller: &'a Controller,
    gaps: Option<Gaps>,
    /// Those that it has stored.
    plugins: Vec<Plugin>,
    pub warnings: Vec<String>,
}

impl Armourer<'_> {
    /// What is there already stays where it is.
    pub fn store(&mut self, before: Span, bytes: &[u8]) -> Result<Span, String> {
        if self.controller.store.bytes(before) == bytes {
            return Ok(before);
        }
        self.gaps.get_or_insert_with(|| self.controller.gaps()).fill(bytes)
    }

    fn list(&mut self, before: Span, rules: &[Rule]) -> Result<Span, String> {
        if rules.len() > MOST_RULES || rules.iter().map(|rule| rule.ports.len()).sum::<usize>() > 4 * MOST_RULES {
            return Err(format!(
                "a list may have {MOST_RULES} rules, and four times as many ranges of ports; use wider rules"
            ));
        }
        self.store(before, &RuleSet::compile(rules))
    }

    pub fn image(&mut self, before: Span, program: &[Instruction]) -> Result<Span, String> {
        if program.is_empty() {
            return Ok(Span::default());
        }
        self.store(before, &netweir_sandbox::Program::new(program)?.image()?)
    }

    pub fn program(&mut self, before: Program, filter: &Filter) -> Result<Program, String> {
        let image = self.image(before.image, &filter.program)?;
        let text = self.store(before.text, &filter.text.as_bytes()[..filter.text.floor_char_boundary(LONGEST_TEXT)])?;
        let same = before.exists() && image == before.image;
        Ok(Program { image, text, edition: if same { before.edition } else { self.controller.policies.next_serial() } })
    }

    /// For one that has passed its trial. If it is the same as a running one before it, that goes on.
    pub fn plugin(&mut self, before: Plugin, plugin: &netweir_control::Plugin, setup: Setup) -> Result<Plugin, String> {
        let (controller, job) = (self.controller, Job { module: plugin.module.clone(), setup });
        let Some(Ok(compiled)) = controller.compiler.outcome(&job) else {
            return Err("the request has no module".into());
        };
        self.warnings.extend(compiled.warnings.iter().map(|warning| format!("{} {warning}", job.setup.name)));
        let is_alike = |other: &Plugin| controller.store.bytes(other.module) == &job.module[..];
        if is_alike(&before) && before.setup(controller.store) == job.setup && !controller.has_failed(&before) {
            return Ok(before);
        }
        let sees = |setup: &Setup| setup.terms().map_or([true; 2], |terms| terms.limits.sees);
        let (old, new) = (before.setup(controller.store), sees(&job.setup));
        if before.exists()
            && !controller.has_failed(&before)
            && sees(&old).into_iter().zip(new).any(|(old, new)| old && !new)
        {
            self.warnings.push(format!("a VIF has one viflet, so {} no longer sees the other direction", old.name));
        }
        let alike = self
            .plugins
            .iter()
            .copied()
            .find(is_alike)
            .or_else(|| controller.plugin_like(&job.module))
            .unwrap_or_default();
        let stored = Plugin {
            module: self.store(alike.module, &job.module)?,
            image: self.store(alike.image, &compiled.image)?,
            setup: self.store(before.setup, &serde_json::to_vec(&job.setup).unwrap_or_default())?,
            edition: controller.policies.next_serial(),
        };
        self.plugins.push(stored);
        Ok(stored)
    }

    /// Changes `guards`. `before` is what the VIF has now.
    pub fn apply(
        &mut self,
        author: Party,
        before: &Guards,
        guards: &mut Guards,
        change: &VifChange,
    ) -> Result<(), String> {
        guards.viflet = match &change.policy.viflet {
            Some(viflet) if viflet.module.is_empty() => Plugin::default(),
            Some(viflet) => self.plugin(before.viflet, viflet, Setup::new(viflet, None, author == Party::Owner))?,
            None => guards.viflet,
        };
        match &change.policy.allow {
            Some(Allow::Only(rules)) => guards.allow = self.list(before.allow, rules)?,
            Some(Allow::All) => guards.allow = Span::default(),
            None => {}
        }
        if let Some(rules) = &change.policy.deny {
            guards.deny = if rules.is_empty() { Span::default() } else { self.list(before.deny, rules)? };
        }
        for (direction, way) in Direction::BOTH.into_iter().zip([&change.policy.up, &change.policy.down]) {
            guards.filters[direction] = match &way.filter {
                Some(filter) if filter.program.is_empty() => Program::default(),
                Some(filter) => self.program(before.filters[direction], filter)?,
                None => guards.filters[direction],
            };
        }
        guards.path = change.policy.path.map_or(guards.path, |path| path as u32);
        if change.matching.is_some() {
            guards.matcher = self.image(before.matcher, change.match_program.as_deref().unwrap_or_default())?;
        }
        Ok(())
    }

    pub fn check(&self, author: Party, changed: &BTreeMap<VifId, Guards>) -> Result<(), String> {
        if !self.plugins.is_empty() {
            self.controller.check_plugins(author, changed, 0)?;
        }
        self.check_room(author, changed, std::iter::empty())
    }

    /// Guests and other users must leave room in the pool.
    pub fn check_room(
        &self,
        author: Party,
        changed: &BTreeMap<VifId, Guards>,
        more: impl Iterator<Item = Span>,
    ) -> Result<(), String> {
        if author == Party::Owner || self.gaps.is_none() {
            return Ok(());
        }
        let (catalog, (mut own, mut others)) = (&self.controller.catalog, (0, 0));
        let unchanged = catalog.guarded.iter().filter(|(vif, _)| !changed.contains_key(vif));
        let party = |vif: VifId| {
            if changed.contains_key(&vif) || author.answers_for(&catalog.terms(vif)) {
                author
            } else {
                Party::new(catalog.terms(vif).owner, catalog.terms(vif).maker)
            }
        };
        let size = |spans: &mut dyn Iterator<Item = Span>| spans.map(|span| span.range().len()).sum::<usize>();
        let guards = unchanged.chain(changed).map(|(vif, guards)| (party(*vif), size(&mut guards.spans())));
        let services =
            self.controller.policies.services().map(|(_, terms)| (party(terms.vif), size(&mut terms.spans())));
        for (party, size) in guards.chain(services).chain([(author, size(&mut { more }))]) {
            own += if party == author { size } else { 0 };
            others += if party == Party::Owner { 0 } else { size };
        }
        if own > MOST_OF_ONE || others > MOST_OF_OTHERS {
            let (one, all) = (MOST_OF_ONE >> 20, MOST_OF_OTHERS >> 20);
            return Err(format!(
                "the rules and plug-ins of one guest or user may take {one} MiB, and those of all {all}; use fewer"
            ));
        }
        Ok(())
    }
}

impl Controller {
    pub(super) fn armourer(&self) -> Armourer<'_> {
        Armourer { controller: self, gaps: None, plugins: Vec::new(), warnings: Vec::new() }
    }

    pub(super) fn describe_rules(&self, caller: Caller, vif: VifId) -> Result<Rules, String> {
        self.may_use(caller, vif)?;
        let lists = self.store.lists(&self.catalog.guards(vif));
        Ok(Rules {
            allow: lists.allow.map_or(Allow::All, |allow| Allow::Only(allow.rules())),
            deny: lists.deny.rules(),
        })
    }

    /// Adds to a VIF's description.
    pub(super) fn with_guards(&self, vif: VifId, mut described: Vif) -> Vif {
        described.captures = self.captures().map(|subject| u32::from(self.place_of(&subject) == Some(vif))).sum();
        let Some(guards) = self.catalog.guarded.get(&vif) else { return described };
        let (lists, text) =
            (self.store.lists(guards), |program: Program| program.exists().then(|| self.store.text(program.text)));
        (described.allow, described.deny) = (lists.allow.map(|allow| allow.count()), lists.deny.count());
        described.divert = text(guards.diversion);
        described.viflet_failed = guards.viflet.exists() && self.has_failed(&guards.viflet);
        described.viflet = guards.viflet.exists().then(|| guards.viflet.setup(self.store).name);
        described.flow_path = guards.flow_path();
        for (direction, lane) in Direction::BOTH.into_iter().zip([&mut described.up, &mut described.down]) {
            let (filter, scratch) = (guards.filters[direction], &self.state.scratch[vif.index()][direction]);
            lane.filter = text(filter);
            if filter.exists() {
                lane.filter_counters = scratch.words_of(filter.edition).into();
            }
        }
        described
    }
}
