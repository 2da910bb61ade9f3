//! Applying a configuration file.
//!
//! Each VIF that it declares gets exactly its policy. Those that it no longer declares go once
//! nothing uses them, and those that were added by hand stay as they are.

use super::Controller;
use super::draft::Draft;
use super::rights::Caller;
use super::shapes::starts_afresh;
use crate::guards::Guards;
use crate::policy::{Tenure, Text, VifTerms};
use netweir_control::protocol::{Changed, VifChange};
use netweir_tree::{Shape, Span, VifId};
use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

fn cleared(terms: VifTerms, tenure: Tenure) -> VifTerms {
    let shapes = terms.shapes.map(|old| Shape { seed: old.seed, edition: old.edition, ..Shape::default() });
    VifTerms { shapes, tenure, owner: rustix::process::geteuid().as_raw(), matching: Text::default(), ..terms }
}

/// A diversion is no part of a configuration.
fn unguarded(guards: Guards) -> Guards {
    Guards { serial: guards.serial, diversion: guards.diversion, ..Guards::default() }
}

impl Controller {
    pub(super) fn configure(&mut self, caller: Caller, file: &Path, vifs: &[VifChange]) -> Result<Changed, String> {
        let file = Text::new(file.as_os_str().as_bytes()).ok_or("the file's path is too long")?;
        let mut draft = self.draft(caller);
        let all = (0..self.policies.vifs.used()).map(VifId);
        let mut dropped: BTreeSet<_> = all.filter(|&vif| self.catalog.terms(vif).tenure == Tenure::DECLARED).collect();
        // Each VIF that the file declares or implies, by its parent and name.
        let mut known = HashMap::new();
        for change in vifs {
            let (about, mut vif) = (|error: String| format!("{}: {error}", change.path), VifId::ROOT);
            for name in self.names(&change.path)? {
                let found = known.get(&(vif, name)).copied();
                let child = found.map_or_else(|| self.find_or_imply(&mut draft, vif, name), Ok).map_err(about)?;
                known.insert((vif, name), child);
                vif = child;
            }
            dropped.remove(&vif);
            draft.put(vif, cleared(draft.terms(vif), Tenure::DECLARED));
            draft.guard(vif, unguarded(draft.guards(vif)));
            draft.change(vif, change).map_err(about)?;
        }
        let implied: BTreeSet<_> = known.into_values().collect();
        for &vif in &dropped {
            // A limit stays on those that are still in it, but it takes no new flows and promises nothing.
            let terms = draft.terms(vif);
            let shapes = terms.shapes.map(|shape| Shape { min: 0, ..shape });
            let guards = draft.guards(vif);
            let lifted = vif == VifId::ROOT || implied.contains(&vif);
            draft.guard(vif, if lifted { unguarded(guards) } else { Guards { matcher: Span::default(), ..guards } });
            let terms = match vif {
                VifId::ROOT => cleared(terms, Tenure::ADDED),
                _ if implied.contains(&vif) => cleared(terms, Tenure::TRANSIENT),
                _ => VifTerms { shapes, tenure: Tenure::TRANSIENT, matching: Text::default(), ..terms },
            };
            draft.put(vif, terms);
        }
        let mut checked = draft.check()?;
        // A VIF that the file leaves as it was goes on with its random numbers and its trace.
        for (vif, terms) in &mut checked.rows {
            for (before, shape) in self.catalog.terms(*vif).shapes.iter().zip(&mut terms.shapes) {
                if !starts_afresh(before, shape) {
                    shape.edition = before.edition;
                }
            }
        }
        let mut changed = self.commit(VifId::ROOT, Ok(checked))?;
        self.policies.config.set(file);
        self.tidy();
        let lingering =
            dropped.difference(&implied).filter(|&&vif| self.catalog.terms(vif).tenure == Tenure::TRANSIENT);
        let warn = |&vif| {
            format!("{}: it is no longer in the file, and goes once nothing is in it or below it", self.spell(vif))
        };
        changed.warnings.extend(lingering.map(warn));
        Ok(changed)
    }

    /// One that a guest has made gives up its name. The guest still finds it by that.
    fn find_or_imply(&self, draft: &mut Draft, parent: VifId, name: &str) -> Result<VifId, String> {
        match self.catalog.child(parent, name).map(|vif| (vif, self.catalog.terms(vif))) {
            Some((vif, terms)) if terms.maker == 0 => return Ok(vif),
            Some((vif, terms)) => {
                let name = self.catalog.free_name(parent, &format!("guest-{}", terms.serial));
                draft.put(vif, VifTerms { name: Text::new(name).unwrap_or_default(), ..terms });
            }
            None => {}
        }
        let terms = VifTerms { parent, name: Text::new(name).unwrap_or_default(), ..VifTerms::default() };
        draft.add(cleared(terms, Tenure::TRANSIENT))
    }
}
