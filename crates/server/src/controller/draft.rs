//! Changes to the tree that are checked together before any of them applies.

use super::catalog::Catalog;
use super::guarding::Armourer;
use super::rights::Party;
use super::shapes;
use crate::guards::Guards;
use crate::policy::{Policies, TRACE_LINES, Tenure, Text, VifTerms};
use crate::state::MOST_VIFS;
use netweir_control::protocol::VifChange;
use netweir_control::{Match, Rate};
use netweir_tree::{DEEPEST, Direction, Shape, Span, VifId};
use std::collections::{BTreeMap, BTreeSet};

pub struct Draft<'a> {
    catalog: &'a Catalog,
    policies: &'static Policies,
    /// Who asks for it.
    author: Party,
    vacancies: Box<dyn Iterator<Item = VifId> + 'a>,
    rows: BTreeMap<VifId, VifTerms>,
    armourer: Armourer<'a>,
    guards: BTreeMap<VifId, Guards>,
    /// In the order in which they were first touched: parents before their children.
    order: Vec<VifId>,
    /// The traces that it has added to the pool.
    spans: Vec<Span>,
    /// Those that were given a share.
    sharing: Vec<VifId>,
}

/// A draft that has passed.
pub struct Checked {
    pub rows: Vec<(VifId, VifTerms)>,
    /// Those that have changed.
    pub guards: BTreeMap<VifId, Guards>,
    pub warnings: Vec<String>,
}

impl<'a> Draft<'a> {
    pub fn new(catalog: &'a Catalog, policies: &'static Policies, armourer: Armourer<'a>, author: Party) -> Draft<'a> {
        let (rows, guards, order, spans, sharing) = Default::default();
        let vacancies = Box::new(catalog.vacancies());
        Draft { catalog, policies, author, vacancies, armourer, guards, rows, order, spans, sharing }
    }

    pub fn terms(&self, vif: VifId) -> VifTerms {
        self.rows.get(&vif).copied().unwrap_or_else(|| self.catalog.terms(vif))
    }

    pub fn put(&mut self, vif: VifId, terms: VifTerms) {
        if self.rows.insert(vif, terms).is_none() {
            self.order.push(vif);
        }
    }

    /// What a VIF has outside this draft.
    fn standing_guards(&self, vif: VifId) -> Guards {
        self.policies.guards_of(vif, self.terms(vif).serial)
    }

    pub fn guards(&self, vif: VifId) -> Guards {
        self.guards.get(&vif).copied().unwrap_or_else(|| self.standing_guards(vif))
    }

    pub fn guard(&mut self, vif: VifId, guards: Guards) {
        self.put(vif, self.terms(vif));
        if guards == self.standing_guards(vif) {
            self.guards.remove(&vif)
        } else {
            self.guards.insert(vif, guards)
        };
    }

    pub fn add(&mut self, terms: VifTerms) -> Result<VifId, String> {
        let vif = self.vacancies.next().ok_or(format!("a server has {MOST_VIFS} VIFs at most; remove some"))?;
        self.put(vif, VifTerms { serial: self.policies.next_serial(), ..terms });
        Ok(vif)
    }

    pub fn change(&mut self, vif: VifId, change: &VifChange) -> Result<(), String> {
        let mut terms = self.terms(vif);
        shapes::apply(&mut terms, &change.policy, &mut |times| self.store(times))?;
        let (standing, mut guards) = (self.standing_guards(vif), self.guards(vif));
        self.armourer.apply(self.author, &standing, &mut guards, change)?;
        self.guard(vif, guards);
        if let Some(mut text) = change.matching.as_deref().map(str::trim) {
            if guards.matcher.length != 0 {
                text = if text.is_empty() { "a program" } else { &text[..text.floor_char_boundary(256)] };
            } else if !text.is_empty() {
                text.parse::<Match>()?;
            }
            if !text.is_empty() && vif == VifId::ROOT {
                return Err("the root has all flows already; give the match to a VIF below it".into());
            }
            terms.matching = Text::new(text).ok_or("the match is too long")?;
        }
        terms.owner = change.owner.unwrap_or(terms.owner);
        let ways = [&change.policy.up, &change.policy.down];
        let random = u64::from(terms.serial).wrapping_add(netweir_sys::now()) % u64::from(u32::MAX) + 1;
        for (shape, way) in terms.shapes.iter_mut().zip(ways) {
            let by_chance = shape.loss != 0 || shape.jitter != 0 || shape.reorder != 0;
            // An edition of zero has never had a seed.
            if way.seed.is_some() || (by_chance && shape.edition == 0) {
                shape.seed = way.seed.unwrap_or(if shape.seed == 0 { random } else { shape.seed });
                shape.edition = self.policies.next_serial().into();
            }
        }
        if ways.iter().any(|way| way.priority.is_some_and(|n| n != 0) || way.weight > Some(1) || way.min > Some(0)) {
            self.sharing.push(vif);
        }
        self.put(vif, terms);
        Ok(())
    }

    /// A trace's place: that of an equal one, or else the first gap between those in use.
    fn store(&mut self, times: &[u32]) -> Result<Span, String> {
        let used =
            self.catalog.impaired.iter().flat_map(|&vif| self.catalog.terms(vif).shapes).map(|shape| shape.trace);
        let used: BTreeSet<_> = used.chain(self.spans.iter().copied()).collect();
        let equal =
            |span: &&Span| self.policies.trace(**span).iter().map(std::cell::Cell::get).eq(times.iter().copied());
        if let Some(span) = used.iter().find(equal) {
            return Ok(*span);
        }
        let mut span = Span { start: 0, length: u32::try_from(times.len()).unwrap_or(u32::MAX) };
        for other in &used {
            if span.range().end > other.range().start {
                span.start = span.start.max(other.start + other.length);
            }
        }
        if span.range().end > TRACE_LINES {
            return Err(format!(
                "a server's traces may have {TRACE_LINES} lines together; remove one, or use shorter ones"
            ));
        }
        self.policies.trace(span).iter().zip(times).for_each(|(place, &time)| place.set(time));
        self.spans.push(span);
        Ok(span)
    }

    fn ancestry(&self, vif: VifId) -> impl Iterator<Item = VifTerms> {
        let up = |vif: &VifId| (*vif != VifId::ROOT).then(|| self.terms(*vif).parent);
        std::iter::successors(Some(vif), up).take(DEEPEST).map(|vif| self.terms(vif))
    }

    pub fn path(&self, vif: VifId) -> String {
        crate::policy::path_of(self.ancestry(vif))
    }

    /// An error starts with the path of the VIF at fault.
    pub fn check(self) -> Result<Checked, String> {
        let rates = |terms: VifTerms| terms.shapes.map(|shape| (shape.rate, shape.min));
        if self.rows.iter().any(|(&vif, &terms)| rates(terms) != rates(self.catalog.terms(vif))) {
            Direction::BOTH.into_iter().try_for_each(|direction| self.check_minimums(direction))?;
        }
        self.check_traces()?;
        let blame = |error| format!("{}: {error}", self.path(self.order.last().copied().unwrap_or_default()));
        self.armourer.check(self.author, &self.guards).map_err(blame)?;
        let limited = |terms: VifTerms| terms.shapes.iter().any(|shape| shape.rate != 0);
        let idle = self.sharing.iter().filter(|&&vif| !self.ancestry(vif).skip(1).any(limited));
        let warn = |&vif: &VifId| {
            let fix = match vif {
                VifId::ROOT => "programs can share one only below a VIF with a rate: see --vif".into(),
                _ => format!("give {} a rate a little below the real link's", self.path(self.terms(vif).parent)),
            };
            format!("{}: a priority, weight or minimum does nothing without a rate above it; {fix}", self.path(vif))
        };
        let changed = self.order.last().filter(|_| !self.armourer.warnings.is_empty()).map(|&vif| self.path(vif));
        let unread =
            self.armourer.warnings.iter().map(|warning| format!("{}: {warning}", changed.as_deref().unwrap_or("/")));
        let warnings = idle.map(warn).chain(unread).collect();
        let row = |&vif: &VifId| {
            let (before, mut terms) = (self.catalog.terms(vif), self.terms(vif));
            for (before, shape) in before.shapes.iter().zip(&mut terms.shapes) {
                if shapes::starts_afresh(before, shape) {
                    shape.edition = self.policies.next_serial().into();
                }
            }
            (vif, terms)
        };
        Ok(Checked { rows: self.order.iter().map(row).collect(), guards: self.guards, warnings })
    }

    /// Guests and other users must leave room in the pool.
    fn check_traces(&self) -> Result<(), String> {
        let Some(&changed) = self.order.last().filter(|_| self.author != Party::Owner && !self.spans.is_empty()) else {
            return Ok(());
        };
        let lines = |counts: &dyn Fn(Party) -> bool| {
            let all = self.catalog.impaired.iter().chain(&self.order).map(|&vif| self.terms(vif));
            let spans = all.filter(|terms| counts(Party::new(terms.owner, terms.maker))).flat_map(|terms| terms.shapes);
            spans.map(|shape| shape.trace).collect::<BTreeSet<_>>().iter().map(|span| span.range().len()).sum::<usize>()
        };
        let (most, all) = (TRACE_LINES / 4, TRACE_LINES / 2);
        if lines(&|party| party == self.author) > most || lines(&|party| party != Party::Owner) > all {
            return Err(format!(
                "{}: the traces of one guest or user may have {most} lines, and those of all {all}; use shorter ones",
                self.path(changed)
            ));
        }
        Ok(())
    }

    /// A VIF can promise its children only what it is sure to get: its own minimum if it
    /// competes for a rate above it, and otherwise its rate. What others have promised in
    /// VIFs of their own does not bind those above them.
    fn check_minimums(&self, direction: Direction) -> Result<(), String> {
        let shape = |terms: VifTerms| -> Shape { terms.shapes[direction] };
        let mut promised: BTreeMap<VifId, u64> = BTreeMap::new();
        let touched: BTreeSet<_> = self
            .rows
            .iter()
            .filter(|&(&vif, &terms)| shape(terms).min > shape(self.catalog.terms(vif)).min)
            .map(|(_, terms)| terms.parent)
            .collect();
        let binds =
            |vif: VifId, terms: VifTerms| touched.contains(&vif) || Party::new(terms.owner, terms.maker) == self.author;
        // Those that are being changed come last, so that one of them is blamed.
        let unchanged = self.catalog.assured.iter().filter(|vif| !self.rows.contains_key(vif));
        for &vif in unchanged.chain(&self.order).filter(|&&vif| vif != VifId::ROOT) {
            let terms = self.terms(vif);
            if shape(terms).min == 0 || !binds(terms.parent, self.terms(terms.parent)) {
                continue;
            }
            let sum = promised.entry(terms.parent).or_default();
            *sum += shape(terms).min;
            let mut above = self.ancestry(terms.parent).filter(|terms| terms.tenure != Tenure::LODGING).map(shape);
            let parent = above.next().unwrap_or_default();
            let competes = above.any(|shape| shape.rate != 0);
            let (has, word) = if competes { (parent.min, "minimum") } else { (parent.rate, "rate") };
            if *sum > has && (competes || has != 0) {
                let (way, parent) = (["up", "down"][direction as usize], self.path(terms.parent));
                let blamed = [vif, terms.parent].into_iter().find(|vif| self.rows.contains_key(vif));
                let blamed = self.path(blamed.or(self.order.first().copied()).unwrap_or(vif));
                let (sum, has) = (Rate(Some(*sum)), if has == 0 { "none".into() } else { Rate(Some(has)).to_string() });
                return Err(format!(
                    "{blamed}: {parent} cannot guarantee its children {sum} {way}, as its own {word} is {has}; raise that, or lower their minimums"
                ));
            }
        }
        Ok(())
    }
}
