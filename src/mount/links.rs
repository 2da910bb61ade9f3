//! The symbolic links in `proc`, each of which keeps a process or a socket in a VIF until it is removed.

use super::failure::{Outcome, fail};
use super::nodes::{Node, entry_of};
use crate::subtree::{Subtree, plain};
use fuser::Errno;
use netweir_control::protocol::{Changed, Request};
use netweir_control::{Error, Fault};
use std::collections::BTreeMap;
use std::path::{Component, Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attached {
    pid: i32,
    fd: Option<i32>,
}

impl Attached {
    pub fn parse(text: &str) -> Option<Attached> {
        crate::vif::target(text).ok().map(|(pid, fd)| Attached { pid, fd })
    }

    fn locate(self, subtree: &Subtree) -> Result<String, Error> {
        subtree.ask(Request::Locate { pid: self.pid, fd: self.fd }).map(|path: String| plain(&path).into())
    }

    pub fn move_to(self, subtree: &Subtree, path: &str) -> Result<Changed, Error> {
        subtree.ask(Request::Move { pid: Some(self.pid), fd: self.fd, path: path.into() })
    }
}

impl std::fmt::Display for Attached {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}{}", self.pid, self.fd.map(|fd| format!(":{fd}")).unwrap_or_default())
    }
}

struct Link {
    vif: String,
    before: String,
}

#[derive(Default)]
pub struct Links(BTreeMap<Attached, Link>);

/// The VIF that a link in `proc` would lead to.
fn vif_at(target: &Path, mount_point: &Path, top: &str) -> Option<String> {
    let inside = match target.strip_prefix("..") {
        Ok(inside) => inside.to_owned(),
        // No further than the mount, in which a request of our own could wait for this one.
        Err(_) => {
            let mut ancestors: Vec<_> = target.ancestors().filter(|it| it.is_absolute()).collect();
            ancestors.reverse();
            let is_the_mount = |it: &&Path| it.canonicalize().is_ok_and(|it| it == mount_point);
            target.strip_prefix(ancestors.into_iter().find(is_the_mount)?).ok()?.to_owned()
        }
    };
    let step = |node: Node, name| match name {
        Component::Normal(name) => node.child(name.to_str()?, top).filter(|node| matches!(node, Node::Vif(_))),
        _ => None,
    };
    inside.components().try_fold(Node::Vif(top.into()), step).map(|node| node.path().into())
}

impl Links {
    pub fn make(&mut self, subtree: &Subtree, mount_point: &Path, it: Attached, target: &Path) -> Outcome<Changed> {
        let Some(vif) = vif_at(target, mount_point, &subtree.top) else {
            return fail(Errno::EINVAL, format!("{} is no VIF's directory; write it like ../bulk", target.display()));
        };
        let before = it.locate(subtree)?;
        let changed = it.move_to(subtree, &vif)?;
        self.0.insert(it, Link { vif, before });
        Ok(changed)
    }

    /// A link goes when its process ends, or is moved in another way.
    pub fn target(&mut self, subtree: &Subtree, it: Attached) -> Outcome<String> {
        let Some(Link { vif, .. }) = self.0.get(&it) else { return fail(Errno::ENOENT, "") };
        match it.locate(subtree) {
            Ok(now) if now == *vif => {
                let names = vif.strip_prefix(&subtree.top).unwrap_or(vif).split('/').filter(|name| !name.is_empty());
                Ok(names
                    .enumerate()
                    .fold("..".into(), |path, (depth, name)| format!("{path}/{}", entry_of(name, depth == 0))))
            }
            Ok(_) | Err(Error::Refused(_)) => {
                self.0.remove(&it);
                fail(Errno::ENOENT, "")
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn list(&mut self, subtree: &Subtree) -> Vec<Attached> {
        let all: Vec<_> = self.0.keys().copied().collect();
        all.into_iter().filter(|&it| self.target(subtree, it).is_ok()).collect()
    }

    /// Puts it back where it was, or if that VIF has gone, in the nearest above.
    pub fn remove(&mut self, subtree: &Subtree, it: Attached) -> Outcome<()> {
        let Some(Link { before, .. }) = self.0.get(&it) else { return fail(Errno::ENOENT, "") };
        let is_gone =
            |moved: &Result<_, _>| matches!(moved, Err(Error::Refused(why)) if Fault::of(why) == Fault::NoVif);
        let mut tries = Path::new(before).ancestors().map(|path| it.move_to(subtree, &path.to_string_lossy()));
        tries.find(|moved| !is_gone(moved)).transpose()?;
        self.0.remove(&it);
        Ok(())
    }
}
