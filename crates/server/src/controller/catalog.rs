//! The tree in the policy mapping, with the indexes that find things in it.

use crate::fixed;
use crate::guards::Guards;
use crate::plugins::ServiceTerms;
use crate::policy::{Change, Policies, Tenure, VifTerms};
use crate::state::MOST_VIFS;
use netweir_control::{LONGEST_NAME, Match, is_name, printable};
use netweir_tree::{Shape, Span, VifId};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// Each level may hide a lodging.
pub const MOST_LEVELS: usize = 32;

/// What takes flows into a VIF.
pub enum Matcher {
    Words(Match),
    /// It judges a flow's first packet.
    Program(Span),
}

#[derive(Default)]
struct Entry {
    /// As paths see them: those in its lodgings too.
    named: BTreeMap<String, VifId>,
    /// Its own children, as the guest that made them calls them.
    wished: BTreeMap<String, VifId>,
    children: usize,
    /// The children that take flows, by serial number.
    matchers: BTreeMap<u32, (VifId, Matcher)>,
    /// By the guest's serial number.
    lodgings: BTreeMap<u32, VifId>,
}

pub struct Catalog {
    policies: &'static Policies,
    entries: FxHashMap<VifId, Entry>,
    free: BTreeSet<VifId>,
    /// Those with a minimum.
    pub assured: BTreeSet<VifId>,
    /// Those that need packets.
    pub impaired: BTreeSet<VifId>,
    pub guarded: BTreeMap<VifId, Guards>,
    /// Places in the pool that rows have given up, and that the worker may still read.
    pub retired: Vec<Span>,
    /// And those that rows are about to point to.
    pub drafted: Vec<Span>,
    /// Those that may go without being removed.
    pub mortal: BTreeSet<VifId>,
    /// How many there are of each owner and maker.
    counts: FxHashMap<(u32, u32), usize>,
}

/// The names in a path.
pub fn names(path: &str) -> Result<Vec<&str>, String> {
    let shown = || printable(&path[..path.floor_char_boundary(200)]);
    let Some(rest) = path.strip_prefix('/') else {
        return Err(format!("{}: a VIF's path starts with /", shown()));
    };
    let names: Vec<_> = rest.split('/').filter(|name| !name.is_empty()).collect();
    if names.len() > MOST_LEVELS {
        return Err(format!("{}: a tree may be {MOST_LEVELS} deep at most", shown()));
    }
    match names.iter().all(|name| is_name(name)) {
        true => Ok(names),
        false => Err(format!(
            "{}: a name has 1 to {LONGEST_NAME} letters, digits or any of ._+-@, does not start with -, and is not . or ..",
            shown()
        )),
    }
}

impl Catalog {
    pub fn open(policies: &'static Policies) -> Catalog {
        if policies.vifs.used() == 0 {
            let (serial, owner) = (policies.next_serial(), rustix::process::geteuid().as_raw());
            policies.vifs.push(|row| row.set(VifTerms { serial, owner, ..VifTerms::default() }));
        }
        let (entries, free, assured, impaired, guarded, retired, drafted, mortal, counts) = Default::default();
        let mut catalog =
            Catalog { policies, entries, free, assured, impaired, guarded, retired, drafted, mortal, counts };
        for vif in (0..policies.vifs.used()).map(VifId) {
            catalog.index(vif, &catalog.terms(vif), true);
        }
        catalog
    }

    pub fn terms(&self, vif: VifId) -> VifTerms {
        self.policies.vifs[vif.0].get()
    }

    pub fn guards(&self, vif: VifId) -> Guards {
        self.policies.guards_of(vif, self.terms(vif).serial)
    }

    /// Before the VIF's own row, which announces both.
    pub fn write_guards(&mut self, vif: VifId, guards: Guards) {
        let table = &self.policies.guards;
        while table.used() <= vif.0 && table.push(|_| {}).is_some() {}
        table[vif.0].set(guards);
    }

    /// Rows that can be written, in order.
    pub fn vacancies(&self) -> impl Iterator<Item = VifId> {
        let fresh = (self.policies.vifs.used()..).map(VifId).take_while(|vif| vif.index() < MOST_VIFS);
        self.free.iter().copied().chain(fresh)
    }

    /// A row whose serial number is zero is free.
    pub fn write(&mut self, vif: VifId, terms: VifTerms) {
        if vif.0 == self.policies.vifs.used() {
            self.policies.vifs.push(|_| {});
        }
        let before = self.guarded.get(&vif).copied().unwrap_or_default();
        self.index(vif, &self.terms(vif), false);
        self.policies.vifs[vif.0].set(terms);
        self.index(vif, &terms, true);
        let kept: Vec<_> = self.guards(vif).spans().collect();
        self.retired.extend(before.spans().filter(|span| span.length != 0 && !kept.contains(span)));
        self.policies.announce(Change::Vif(vif));
        fixed::ring(fixed::WORKER_BELL);
    }

    /// A row whose serial number is zero is free.
    pub fn write_service(&mut self, row: u32, terms: ServiceTerms) {
        self.retired.extend(self.policies.services[row].get().spans().filter(|span| span.length != 0));
        self.policies.services[row].set(terms);
        self.policies.announce(Change::Guests);
        fixed::ring(fixed::WORKER_BELL);
    }

    /// Its services go with it.
    pub fn remove(&mut self, vif: VifId) {
        for (row, _) in self.policies.services().filter(|(_, terms)| terms.vif == vif) {
            self.write_service(row, ServiceTerms::default());
        }
        self.write(vif, VifTerms { parent: self.terms(vif).parent, ..VifTerms::default() });
        self.entries.remove(&vif);
    }

    fn index(&mut self, vif: VifId, terms: &VifTerms, present: bool) {
        let note = |set: &mut BTreeSet<VifId>, applies: bool| {
            if applies && present {
                set.insert(vif)
            } else {
                set.remove(&vif)
            };
        };
        note(&mut self.free, terms.serial == 0);
        note(&mut self.assured, terms.shapes.iter().any(|shape| shape.min != 0));
        note(&mut self.impaired, terms.shapes.iter().any(Shape::needs_packets));
        note(&mut self.mortal, terms.maker != 0 || terms.tenure == Tenure::TRANSIENT);
        let guards = self.policies.guards_of(vif, terms.serial);
        if present && !guards.is_empty() {
            self.guarded.insert(vif, guards)
        } else {
            self.guarded.remove(&vif)
        };
        if terms.serial == 0 || vif == VifId::ROOT {
            return;
        }
        let step = |count: &mut usize| *count = if present { *count + 1 } else { *count - 1 };
        step(self.counts.entry((terms.owner, terms.maker)).or_default());
        self.counts.retain(|_, count| *count != 0);
        let parent = self.entries.entry(terms.parent).or_default();
        step(&mut parent.children);
        if !terms.wish.is_empty() {
            let wish = terms.wish.as_str();
            if present {
                parent.wished.insert(wish.into(), vif)
            } else {
                parent.wished.remove(wish)
            };
        }
        let words = || terms.matching.as_str().parse().map(Matcher::Words);
        match if guards.matcher.length == 0 { words() } else { Ok(Matcher::Program(guards.matcher)) } {
            Ok(matching) if present && !terms.matching.is_empty() => {
                parent.matchers.insert(terms.serial, (vif, matching))
            }
            _ => parent.matchers.remove(&terms.serial),
        };
        if terms.tenure == Tenure::LODGING {
            if present {
                parent.lodgings.insert(terms.maker, vif)
            } else {
                parent.lodgings.remove(&terms.maker)
            };
        } else {
            let (name, named) =
                (terms.name.as_str(), &mut self.entries.entry(self.shown(terms.parent)).or_default().named);
            if present {
                named.insert(name.into(), vif)
            } else {
                named.remove(name)
            };
        }
    }

    /// The VIF that stands for this one in listings.
    pub fn shown(&self, vif: VifId) -> VifId {
        let terms = self.terms(vif);
        if terms.tenure == Tenure::LODGING { terms.parent } else { vif }
    }

    /// A VIF, then each of its ancestors.
    pub fn ancestry(&self, vif: VifId) -> impl Iterator<Item = (VifId, VifTerms)> {
        self.policies.ancestry(vif)
    }

    pub fn is_within(&self, vif: VifId, top: VifId) -> bool {
        top == VifId::ROOT || self.ancestry(vif).any(|(vif, _)| vif == top)
    }

    /// The nearest VIF at or above this one that a guest has not made.
    pub fn anchor(&self, vif: VifId, guest: u32) -> VifId {
        self.ancestry(vif).find(|(_, terms)| terms.maker != guest).map_or(VifId::ROOT, |(vif, _)| vif)
    }

    pub fn path(&self, vif: VifId) -> String {
        self.policies.path(vif)
    }

    pub fn child(&self, vif: VifId, name: &str) -> Option<VifId> {
        self.entries.get(&vif)?.named.get(name).copied()
    }

    /// The child that a guest has made under this name, whatever others call it.
    pub fn own_child(&self, vif: VifId, guest: u32, wish: &str) -> Option<VifId> {
        self.entries.get(&self.lodging(vif, guest)?)?.wished.get(wish).copied()
    }

    /// A name like this one that no child of a VIF has.
    pub fn free_name(&self, vif: VifId, wish: &str) -> String {
        let stem = &wish[..wish.floor_char_boundary(LONGEST_NAME - 8)];
        let mut names = [wish.to_owned()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
        names.find(|name| self.child(vif, name).is_none()).unwrap_or_default()
    }

    /// By name.
    pub fn children(&self, vif: VifId) -> impl DoubleEndedIterator<Item = VifId> {
        self.entries.get(&vif).into_iter().flat_map(|entry| entry.named.values().copied())
    }

    pub fn is_leaf(&self, vif: VifId) -> bool {
        self.entries.get(&vif).is_none_or(|entry| entry.children == 0)
    }

    pub fn lodging(&self, vif: VifId, guest: u32) -> Option<VifId> {
        self.entries.get(&vif)?.lodgings.get(&guest).copied()
    }

    pub fn count(&self, wanted: impl Fn(u32, u32) -> bool) -> usize {
        self.counts.iter().filter(|((owner, maker), _)| wanted(*owner, *maker)).map(|(_, count)| count).sum()
    }

    /// The children that take some of a VIF's flows, oldest first.
    pub fn matchers(&self, vif: VifId) -> impl Iterator<Item = &(VifId, Matcher)> {
        self.entries.get(&vif).into_iter().flat_map(|entry| entry.matchers.values())
    }

    /// Where a flow of a guest belongs that starts out in `base`. The matches of the VIF that
    /// the guest was given come before all that the guest has made itself.
    pub fn sort(&self, base: VifId, guest: u32, accepts: impl Fn(&Matcher) -> bool) -> VifId {
        let taker = |vif: &VifId| self.matchers(*vif).find(|(_, matching)| accepts(matching)).map(|(vif, _)| *vif);
        let anchor = self.anchor(base, guest);
        let own = || if base == anchor { self.lodging(anchor, guest) } else { Some(base) };
        std::iter::successors(taker(&anchor).or_else(own), taker).last().unwrap_or(anchor)
    }

    /// Whether [`Catalog::sort`] could send a flow through `vif`.
    pub fn can_reach(&self, base: VifId, guest: u32, vif: VifId) -> bool {
        let enters =
            |terms: &VifTerms| !terms.matching.is_empty() || (terms.tenure == Tenure::LODGING && terms.maker == guest);
        let anchor = self.anchor(base, guest);
        let top = self.ancestry(vif).find(|(vif, terms)| [base, anchor].contains(vif) || !enters(terms));
        self.is_within(base, vif) || top.is_some_and(|(top, _)| [base, anchor].contains(&top))
    }
}
