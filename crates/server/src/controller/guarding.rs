//! From the protocol's rules and filters to the guards that the worker reads, and back.

use super::Controller;
use super::rights::{Caller, Party};
use super::stocking::Gaps;
use crate::guards::{Guards, Program};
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
}

impl Armourer<'_> {
    /// What is there already stays where it is.
    fn store(&mut self, before: Span, bytes: &[u8]) -> Result<Span, String> {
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

    /// Changes `guards`. `before` is what the VIF has now.
    pub fn apply(&mut self, before: &Guards, guards: &mut Guards, change: &VifChange) -> Result<(), String> {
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

    /// Guests and other users must leave room in the pool.
    pub fn check(&self, author: Party, changed: &BTreeMap<VifId, Guards>) -> Result<(), String> {
        if author == Party::Owner || self.gaps.is_none() {
            return Ok(());
        }
        let (catalog, (mut own, mut others)) = (&self.controller.catalog, (0, 0));
        let unchanged = catalog.guarded.iter().filter(|(vif, _)| !changed.contains_key(vif));
        for (vif, guards) in unchanged.chain(changed) {
            let terms = catalog.terms(*vif);
            let party = if changed.contains_key(vif) { author } else { Party::new(terms.owner, terms.maker) };
            let size: usize = guards.spans().map(|span| span.range().len()).sum();
            own += if party == author { size } else { 0 };
            others += if party == Party::Owner { 0 } else { size };
        }
        if own > MOST_OF_ONE || others > MOST_OF_OTHERS {
            let (one, all) = (MOST_OF_ONE >> 20, MOST_OF_OTHERS >> 20);
            return Err(format!(
                "the rules of one guest or user may take {one} MiB, and those of all {all}; use fewer"
            ));
        }
        Ok(())
    }
}

impl Controller {
    pub(super) fn armourer(&self) -> Armourer<'_> {
        Armourer { controller: self, gaps: None }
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
        described.flow_path = guards.flow_path();
        for (direction, lane) in Direction::BOTH.into_iter().zip([&mut described.up, &mut described.down]) {
            let (filter, scratch) = (guards.filters[direction], &self.state.scratch[vif.index()][direction]);
            lane.filter = text(filter);
            if filter.exists() {
                lane.filter_counters =
                    if scratch.edition.get() == filter.edition { scratch.words.get() } else { [0; 16] }.into();
            }
        }
        described
    }
}
