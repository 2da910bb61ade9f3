//! Adding, changing and removing VIFs.

use super::Controller;
use super::catalog::{self, MOST_LEVELS};
use super::draft::{Checked, Draft};
use super::rights::{Caller, Party, owns_the_server};
use crate::guards::Guards;
use crate::orders::{self, Order};
use crate::policy::{Tenure, Text, VifTerms};
use netweir_control::protocol::{Changed, VifChange};
use netweir_tree::{Shape, VifId};

const MOST_OF_A_GUEST: usize = 256;
/// For each user but the server's owner, with those that the user's guests make.
const MOST_OF_A_USER: usize = 4096;

impl Controller {
    /// A VIF's path, as listings spell it.
    pub(super) fn spell(&self, vif: VifId) -> String {
        self.prefixed(&self.catalog.path(vif))
    }

    fn prefixed(&self, path: &str) -> String {
        crate::policy::spell(&self.settings, path)
    }

    pub(super) fn names<'a>(&self, path: &'a str) -> Result<Vec<&'a str>, String> {
        catalog::names(path.strip_prefix(&self.prefixed("")).unwrap_or(path))
    }

    /// A guest finds what it has made under the names that it gave.
    fn child(&self, caller: Caller, vif: VifId, name: &str) -> Option<VifId> {
        let own = self.maker(caller).and_then(|maker| self.catalog.own_child(vif, maker, name));
        own.or_else(|| self.catalog.child(vif, name))
    }

    pub(super) fn maker(&self, caller: Caller) -> Option<u32> {
        if let Caller::Guest(guest, _) = caller { Some(self.visitors[&guest].terms.serial) } else { None }
    }

    fn follow(&self, caller: Caller, names: &[&str]) -> Result<VifId, String> {
        names.iter().try_fold(VifId::ROOT, |vif, name| {
            self.child(caller, vif, name).ok_or_else(|| {
                let path = format!("{}/{name}", self.spell(vif).trim_end_matches('/'));
                format!("there is no VIF {path}; `weir vif ls` lists them, and `weir vif add {path}` makes it")
            })
        })
    }

    pub(super) fn find_vif(&self, caller: Caller, path: &str) -> Result<VifId, String> {
        self.follow(caller, &self.names(path)?)
    }

    pub(super) fn add_vif(&mut self, caller: Caller, change: &VifChange) -> Result<Changed, String> {
        let names = self.names(&change.path)?;
        let exists = |vif| format!("{} exists already; `weir vif set` changes it", self.spell(vif));
        let (name, above) = names.split_last().ok_or_else(|| exists(VifId::ROOT))?;
        let parent = self.follow(caller, above)?;
        self.may_use(caller, parent)?;
        // Guests that share a VIF do not know of each other, and may all choose one name.
        let anothers =
            |vif: &VifId| self.maker(caller).is_some_and(|maker| ![0, maker].contains(&self.catalog.terms(*vif).maker));
        if let Some(vif) = self.child(caller, parent, name).filter(|vif| !anothers(vif)) {
            return Err(exists(vif));
        }
        self.make_vif(caller, parent, name, Tenure::ADDED, change).map(|(_, changed)| changed)
    }

    /// Adds a VIF that goes when nothing uses it, under a name like the one wished for.
    pub(super) fn make_transient(
        &mut self,
        caller: Caller,
        parent: VifId,
        wish: &str,
        change: &VifChange,
    ) -> Result<(VifId, Changed), String> {
        self.may_use(caller, parent)?;
        let name = self.catalog.free_name(parent, if netweir_control::is_name(wish) { wish } else { "guest" });
        let (vif, mut changed) = self.make_vif(caller, parent, &name, Tenure::TRANSIENT, change)?;
        // A flow takes one way through the tree. Only a guest cannot choose it against its owner's matches.
        let passed_by =
            self.maker(caller).map_or(Some(parent), |maker| self.catalog.lodging(parent, maker).or(Some(parent)));
        if let Some(&(taker, _)) = passed_by.and_then(|vif| self.catalog.matchers(vif).next()) {
            let (taker, path) = (self.spell(taker), &changed.path);
            changed
                .warnings
                .push(format!("flows in {path} do not pass the matches beside it, such as that of {taker}"));
        }
        Ok((vif, changed))
    }

    fn make_vif(
        &mut self,
        caller: Caller,
        mut parent: VifId,
        wish: &str,
        tenure: Tenure,
        change: &VifChange,
    ) -> Result<(VifId, Changed), String> {
        self.may_give(caller, change)?;
        let maker = self.maker(caller).unwrap_or(0);
        let owner =
            if let Caller::Guest(guest, _) = caller { self.visitors[&guest].terms.user } else { caller.peer().user };
        if maker != 0 && self.catalog.count(|_, other| other == maker) > MOST_OF_A_GUEST {
            return Err(format!("a guest may make {MOST_OF_A_GUEST} VIFs at most; remove some"));
        }
        if !owns_the_server(owner) && self.catalog.count(|other, _| other == owner) >= MOST_OF_A_USER {
            return Err(format!("a user may own {MOST_OF_A_USER} VIFs at most on another's server; remove some"));
        }
        if catalog::names(&self.catalog.path(parent))?.len() >= MOST_LEVELS {
            return Err(format!("a tree may be {MOST_LEVELS} deep at most"));
        }
        let mut draft = self.draft(caller);
        let blank = VifTerms { parent, owner, maker, ..VifTerms::default() };
        let [name, wish] =
            [&self.catalog.free_name(parent, wish), wish].map(|name| Text::new(name).unwrap_or_default());
        if maker != 0 && self.catalog.terms(parent).maker != maker {
            let lodging = VifTerms { tenure: Tenure::LODGING, ..blank };
            parent = self.catalog.lodging(parent, maker).map_or_else(|| draft.add(lodging), Ok)?;
        }
        let wish = if maker == 0 { Text::default() } else { wish };
        let vif = draft.add(VifTerms { parent, tenure, name, wish, ..blank })?;
        let changed = Self::finish(draft, vif, change);
        Ok((vif, self.commit(vif, changed)?))
    }

    pub(super) fn draft(&self, caller: Caller) -> Draft<'_> {
        self.draft_by(self.party(caller))
    }

    pub(super) fn draft_by(&self, author: Party) -> Draft<'_> {
        Draft::new(&self.catalog, self.policies, self.armourer(), author)
    }

    pub(super) fn party(&self, caller: Caller) -> Party {
        Party::new(caller.peer().user, self.maker(caller).unwrap_or(0))
    }

    fn may_give(&self, caller: Caller, change: &VifChange) -> Result<(), String> {
        match (change.owner, caller) {
            (None, _) | (_, Caller::Owner(_)) => Ok(()),
            _ => Err("permission denied: only the server's owner may choose a VIF's owner".into()),
        }
    }

    pub(super) fn set_vif(&mut self, caller: Caller, vif: VifId, change: &VifChange) -> Result<Changed, String> {
        self.may_change(caller, vif).and_then(|()| self.may_give(caller, change))?;
        // A match takes flows from the parent, which may be others'.
        if change.matching.is_some() && matches!(caller, Caller::User(_)) {
            self.may_use(caller, self.catalog.terms(vif).parent)
                .map_err(|why| format!("{why}; a match would take its flows"))?;
        }
        let changed = Self::finish(self.draft(caller), vif, change);
        self.commit(vif, changed)
    }

    fn finish(mut draft: Draft, vif: VifId, change: &VifChange) -> Result<Checked, String> {
        draft.change(vif, change).map_err(|error| format!("{}: {error}", draft.path(vif)))?;
        draft.check()
    }

    /// Writes the rows, and returns once all that follows from them is in force.
    pub(super) fn commit(&mut self, vif: VifId, checked: Result<Checked, String>) -> Result<Changed, String> {
        let Checked { rows, guards, warnings } = checked.map_err(|error| self.prefixed(&error))?;
        if guards.values().any(Guards::has_lists) {
            // No row points to the new guards yet, so their places would count as free.
            self.catalog.drafted = guards.values().flat_map(Guards::spans).collect();
            self.refresh_resolution(true);
            self.catalog.drafted.clear();
        }
        // A new rate or share holds from the worker's next byte on. These need more than that.
        let deep = |terms: VifTerms| {
            let shapes = terms.shapes.map(|shape| (Shape::needs_packets(&shape), shape.block));
            (terms.matching, terms.maker, shapes)
        };
        let mut rearranged = false;
        for (vif, terms) in rows {
            rearranged |= deep(self.catalog.terms(vif)) != deep(terms);
            if let Some(&guards) = guards.get(&vif) {
                let before = self.catalog.guards(vif);
                rearranged |= (before.has_gates(), before.matcher) != (guards.has_gates(), guards.matcher);
                self.catalog.write_guards(vif, guards);
            }
            self.catalog.write(vif, terms);
        }
        if rearranged {
            self.rearrange(None)?;
        } else if !guards.is_empty() && (!self.visitors.is_empty() || self.plugins().next().is_some()) {
            // The flows that are now forbidden have ended by the time that we answer.
            let _ = orders::give(&Order::Sync);
            self.review_handed();
        }
        self.tidy_pool();
        let escaping = self.warn_of_handed(vif);
        Ok(Changed {
            path: self.spell(vif),
            warnings: warnings.iter().map(|warning| self.prefixed(warning)).chain(escaping).collect(),
        })
    }

    pub(super) fn remove_vif(&mut self, caller: Caller, path: &str) -> Result<Changed, String> {
        // A guest whose command has just ended is not in the way.
        for _ in 0..2 {
            let _ = orders::give(&Order::Sync);
        }
        self.see_visitors_off();
        if let Caller::Guest(guest, _) = caller
            && !self.visitors.contains_key(&guest)
        {
            return Err("the guest has ended".into());
        }
        self.tidy();
        let vif = self.find_vif(caller, path)?;
        let path = self.spell(vif);
        self.may_change(caller, vif)?;
        if vif == VifId::ROOT {
            return Err(format!("cannot remove {path}: it is the root; `weir stop` ends a shared server"));
        }
        if let Some(child) = self.catalog.children(vif).next() {
            return Err(format!("cannot remove {path}: it has children; remove {} first", self.spell(child)));
        }
        if let Some(user) = self.user_of(vif) {
            return Err(format!("cannot remove {path}: {user} is in it; let it end, or use `weir vif move`"));
        }
        if let Some((.., service)) = self.services().find(|(_, terms, _)| terms.vif == vif) {
            return Err(format!(
                "cannot remove {path}: it has a service; run `weir service rm {}` first",
                service.name
            ));
        }
        self.detach(|attachment| attachment.vif == vif);
        self.catalog.remove(vif);
        self.rearrange(None)?;
        self.tidy();
        Ok(Changed { path, warnings: Vec::new() })
    }

    /// Removes the VIFs that have outlived their purpose. True if there were any.
    pub(super) fn remove_spent_vifs(&mut self) -> bool {
        let is_spent = |controller: &Controller, vif: VifId| {
            let terms = controller.catalog.terms(vif);
            let kept = terms.tenure == Tenure::ADDED
                && controller.visitors.values().any(|guest| guest.terms.serial == terms.maker);
            let in_use = controller.visitors.values().any(|guest| guest.terms.vif == vif)
                || controller.attachments().any(|(_, attachment)| attachment.vif == vif)
                || (terms.maker == 0 && controller.policies.services().any(|(_, service)| service.vif == vif));
            !kept && !in_use && controller.catalog.is_leaf(vif)
        };
        let mut any = false;
        while let spent @ [_, ..] =
            &self.catalog.mortal.iter().copied().filter(|&vif| is_spent(self, vif)).collect::<Vec<_>>()[..]
        {
            spent.iter().for_each(|&vif| self.catalog.remove(vif));
            any = true;
        }
        any
    }
}
