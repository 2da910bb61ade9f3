//! Adding, changing and removing VIFs.

use super::Controller;
use super::catalog::{self, MOST_LEVELS};
use super::draft::{Checked, Draft};
use super::rights::Caller;
use crate::orders::{self, Order};
use crate::policy::{Tenure, Text, VifTerms};
use netweir_control::protocol::{Changed, VifChange};
use netweir_tree::{Shape, VifId};
use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MOST_OF_A_GUEST: usize = 256;
/// For each user but the server's owner, with those that the user's guests make.
const MOST_OF_A_USER: usize = 4096;

impl Controller {
    /// A VIF's path, as listings spell it.
    pub(super) fn spell(&self, vif: VifId) -> String {
        self.prefixed(&self.catalog.path(vif))
    }

    fn prefixed(&self, path: &str) -> String {
        if self.settings.shared { path.into() } else { format!("{}:{path}", self.settings.name) }
    }

    fn names<'a>(&self, path: &'a str) -> Result<Vec<&'a str>, String> {
        catalog::names(path.strip_prefix(&self.prefixed("")).unwrap_or(path))
    }

    fn follow(&self, names: &[&str]) -> Result<VifId, String> {
        names.iter().try_fold(VifId::ROOT, |vif, name| {
            self.catalog.child(vif, name).ok_or_else(|| {
                let path = format!("{}/{name}", self.spell(vif).trim_end_matches('/'));
                format!("there is no VIF {path}; `weir vif ls` lists them, and `weir vif add {path}` makes it")
            })
        })
    }

    pub(super) fn find_vif(&self, path: &str) -> Result<VifId, String> {
        self.follow(&self.names(path)?)
    }

    pub(super) fn add_vif(&mut self, caller: Caller, change: &VifChange) -> Result<Changed, String> {
        let names = self.names(&change.path)?;
        let exists = |vif| format!("{} exists already; `weir vif set` changes it", self.spell(vif));
        let (name, above) = names.split_last().ok_or_else(|| exists(VifId::ROOT))?;
        let parent = self.follow(above)?;
        self.may_use(caller, parent)?;
        if let Some(vif) = self.catalog.child(parent, name) {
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
        let stem = Some(&wish[..wish.floor_char_boundary(56)]).filter(|stem| catalog::is_name(stem)).unwrap_or("guest");
        let mut names = [stem.to_owned()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
        let name = names.find(|name| self.catalog.child(parent, name).is_none()).unwrap_or_default();
        self.make_vif(caller, parent, &name, Tenure::TRANSIENT, change)
    }

    fn make_vif(
        &mut self,
        caller: Caller,
        mut parent: VifId,
        name: &str,
        tenure: Tenure,
        change: &VifChange,
    ) -> Result<(VifId, Changed), String> {
        self.may_give(caller, change)?;
        let (owner, maker) = match caller {
            Caller::Guest(guest, _) => (self.visitors[&guest].terms.user, self.visitors[&guest].terms.serial),
            _ => (caller.peer().user, 0),
        };
        if maker != 0 && self.catalog.count(|_, other| other == maker) > MOST_OF_A_GUEST {
            return Err(format!("a guest may make {MOST_OF_A_GUEST} VIFs at most; remove some"));
        }
        let admin = [0, rustix::process::geteuid().as_raw()].contains(&owner);
        if !admin && self.catalog.count(|other, _| other == owner) >= MOST_OF_A_USER {
            return Err(format!("a user may own {MOST_OF_A_USER} VIFs at most on another's server; remove some"));
        }
        if catalog::names(&self.catalog.path(parent))?.len() >= MOST_LEVELS {
            return Err(format!("a tree may be {MOST_LEVELS} deep at most"));
        }
        let mut draft = Draft::new(&self.catalog, self.policies);
        let blank = VifTerms { parent, owner, maker, ..VifTerms::default() };
        if maker != 0 && self.catalog.terms(parent).maker != maker {
            let lodging = VifTerms { tenure: Tenure::LODGING, ..blank };
            parent = self.catalog.lodging(parent, maker).map_or_else(|| draft.add(lodging), Ok)?;
        }
        let vif = draft.add(VifTerms { parent, tenure, name: Text::new(name).unwrap_or_default(), ..blank })?;
        let changed = Self::finish(draft, vif, change);
        Ok((vif, self.commit(vif, changed)?))
    }

    fn may_give(&self, caller: Caller, change: &VifChange) -> Result<(), String> {
        match (change.owner, caller) {
            (None, _) | (_, Caller::Owner(_)) => Ok(()),
            _ => Err("permission denied: only the server's owner may choose a VIF's owner".into()),
        }
    }

    pub(super) fn set_vif(&mut self, caller: Caller, vif: VifId, change: &VifChange) -> Result<Changed, String> {
        self.may_change(caller, vif).and_then(|()| self.may_give(caller, change))?;
        let changed = Self::finish(Draft::new(&self.catalog, self.policies), vif, change);
        self.commit(vif, changed)
    }

    fn finish(mut draft: Draft, vif: VifId, change: &VifChange) -> Result<Checked, String> {
        draft.change(vif, change).map_err(|error| format!("{}: {error}", draft.path(vif)))?;
        draft.check()
    }

    /// Writes the rows, and returns once all that follows from them is in force.
    fn commit(&mut self, vif: VifId, checked: Result<Checked, String>) -> Result<Changed, String> {
        let Checked { rows, warnings } = checked.map_err(|error| self.prefixed(&error))?;
        // A new rate or share holds from the worker's next byte on. These need more than that.
        let deep = |terms: VifTerms| {
            let shapes = terms.shapes.map(|shape| (Shape::needs_packets(&shape), shape.block));
            (terms.matching, terms.maker, shapes)
        };
        let mut rearranged = false;
        for (vif, terms) in rows {
            rearranged |= deep(self.catalog.terms(vif)) != deep(terms);
            self.catalog.write(vif, terms);
        }
        if rearranged {
            self.rearrange(None)?;
        }
        Ok(Changed { path: self.spell(vif), warnings: warnings.iter().map(|warning| self.prefixed(warning)).collect() })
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
        let vif = self.find_vif(path)?;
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
                || controller.attachments().any(|(_, attachment)| attachment.vif == vif);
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

    /// Gives each VIF of the file exactly the file's policy. Those that it no longer has go
    /// once nothing uses them; those that were added by hand stay as they are.
    pub(super) fn configure(&mut self, file: &Path, vifs: &[VifChange]) -> Result<Changed, String> {
        let file = Text::new(file.as_os_str().as_bytes()).ok_or("the file's path is too long")?;
        let mut draft = Draft::new(&self.catalog, self.policies);
        let owner = rustix::process::geteuid().as_raw();
        let cleared = |terms: VifTerms, tenure| {
            let shapes = terms.shapes.map(|old| Shape { seed: old.seed, edition: old.edition, ..Shape::default() });
            VifTerms { shapes, tenure, owner, maker: 0, matching: Text::default(), ..terms }
        };
        let declared =
            (0..self.policies.vifs.used()).map(VifId).filter(|&vif| self.catalog.terms(vif).tenure == Tenure::DECLARED);
        let mut dropped: std::collections::BTreeSet<_> = declared.collect();
        let mut known = HashMap::from([(Vec::new(), VifId::ROOT)]);
        for change in vifs {
            let names = self.names(&change.path)?;
            let about = |error: String| format!("{}: {error}", change.path);
            let vif = match (self.follow(&names), names.split_last()) {
                (Ok(vif), _) => vif,
                (Err(error), None) => return Err(about(error)),
                (Err(_), Some((name, above))) => match known.get(&names) {
                    Some(&vif) => vif,
                    None => {
                        let parent = known.get(above).copied().map_or_else(|| self.follow(above), Ok).map_err(about)?;
                        draft
                            .add(VifTerms { parent, name: Text::new(name).unwrap_or_default(), ..VifTerms::default() })
                            .map_err(about)?
                    }
                },
            };
            known.insert(names, vif);
            dropped.remove(&vif);
            draft.put(vif, cleared(draft.terms(vif), Tenure::DECLARED));
            draft.change(vif, change).map_err(about)?;
        }
        // A limit stays on those that are still in it, but it takes no new flows and promises nothing.
        for &vif in &dropped {
            let terms = draft.terms(vif);
            let shapes = terms.shapes.map(|shape| Shape { min: 0, ..shape });
            let lingering = VifTerms { shapes, tenure: Tenure::TRANSIENT, matching: Text::default(), ..terms };
            draft.put(vif, if vif == VifId::ROOT { cleared(terms, Tenure::ADDED) } else { lingering });
        }
        let mut checked = draft.check()?;
        // A VIF that the file leaves as it was goes on with its random numbers and its trace.
        for (vif, terms) in &mut checked.rows {
            for (before, shape) in self.catalog.terms(*vif).shapes.iter().zip(&mut terms.shapes) {
                if !super::shapes::starts_afresh(before, shape) {
                    shape.edition = before.edition;
                }
            }
        }
        let mut changed = self.commit(VifId::ROOT, Ok(checked))?;
        self.policies.config.set(file);
        self.tidy();
        let lingering = dropped.into_iter().filter(|&vif| self.catalog.terms(vif).tenure == Tenure::TRANSIENT);
        let warn = |vif| {
            format!("{}: it is no longer in the file, and goes once nothing is in it or below it", self.spell(vif))
        };
        changed.warnings.extend(lingering.map(warn));
        Ok(changed)
    }
}
