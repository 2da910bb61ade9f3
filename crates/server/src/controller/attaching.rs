//! Moving a guest, a process or a socket to another VIF.
//!
//! A moved process gets its attachment's tag as a resource limit that Linux no longer uses.
//! So the kernel hands it to every future child, also to one that leaves its parent.

use super::Controller;
use super::census::{self, Ends, Found, Holder, tag_of};
use super::rights::Caller;

use crate::guests::command::describe;
use crate::policy::{Attachment, Tenure};
use crate::state::GuestId;
use netweir_control::protocol::{Changed, VifChange};
use netweir_control::{Policy, Rate, Way};
use netweir_sys::{Fd, now, process};
use netweir_tree::{Block, SECOND, VifId};
use std::collections::HashSet;

const MOST_OF_A_GUEST: usize = 1024;
const TIDYING_INTERVAL: u64 = 5 * SECOND;

/// What a pid names.
#[derive(Clone, Copy)]
struct Target {
    guest: GuestId,
    pid: i32,
    /// The command's first process or its `weir run`, named from outside.
    whole: bool,
}

impl Controller {
    pub(super) fn attachments(&self) -> impl Iterator<Item = (u32, Attachment)> + use<> {
        self.policies.attachments.rows().map(|(index, row)| (index, row.get())).filter(|(_, row)| row.tag != 0)
    }

    pub(super) fn detach(&self, chosen: impl Fn(&Attachment) -> bool) -> usize {
        let chosen = self.attachments().filter(|(_, row)| chosen(row));
        chosen.map(|(index, _)| self.policies.attachments[index].set(Attachment::default())).count()
    }

    pub(super) fn vif_of_process(&self, guest: GuestId, pid: i32) -> VifId {
        let mut rows =
            self.attachments().map(|(_, row)| row).filter(|row| row.guest == guest && row.socket == 0).peekable();
        let tag = if pid > 0 && rows.peek().is_some() { tag_of(pid) } else { 0 };
        rows.find(|row| row.tag == tag).map_or(self.visitors[&guest].terms.vif, |row| row.vif)
    }

    /// A guest or a process that is in a VIF, described.
    pub(super) fn user_of(&self, vif: VifId) -> Option<String> {
        let guest = self.visitors.values().find(|visitor| visitor.terms.vif == vif);
        guest.map(|visitor| format!("the guest {} ({})", visitor.settings.name, visitor.settings.pid)).or_else(|| {
            self.attachments().filter(|(_, row)| row.vif == vif && row.socket == 0).find_map(|(_, row)| {
                let pid = self.visitors.get(&row.guest)?.census.processes().find(|&pid| tag_of(pid) == row.tag)?;
                Some(format!("process {pid}"))
            })
        })
    }

    fn target(&self, caller: Caller, pid: Option<i32>) -> Result<Target, String> {
        let own = caller.peer().pid;
        let pids = |pid: &str| rustix::fs::stat(format!("/proc/{pid}/ns/pid")).ok().map(|link| link.st_ino);
        if pid.is_some() && pids(&own.to_string()).is_some_and(|theirs| Some(theirs) != pids("self")) {
            return Err("pids mean nothing to the server from another pid namespace; ask from outside it".into());
        }
        let pid = pid.unwrap_or(own);
        let namespace = census::namespace_of(pid);
        let outside = !matches!(caller, Caller::Guest(..));
        for visitor in self.visitors.values().filter(|visitor| pid > 0 && self.may_watch(caller, visitor.id)) {
            let (guest, first) = (visitor.id, visitor.settings.pid);
            if outside && visitor.tether().is_some() && [first, visitor.terms.launcher].contains(&pid) {
                return Ok(Target { guest, pid: first, whole: true });
            }
            if namespace == Some(visitor.census.namespace) {
                return Ok(Target { guest, pid, whole: outside && pid == first });
            }
            if outside && visitor.terms.launcher == pid && census::status_of(first, "PPid") == Some(pid) {
                return Ok(Target { guest, pid: first, whole: true });
            }
        }
        Err(format!("no guest has a process {pid} that you may move; `weir ls` and `weir flows` show pids"))
    }

    fn vif_of(&self, target: Target) -> VifId {
        if target.whole {
            self.visitors[&target.guest].terms.vif
        } else {
            self.vif_of_process(target.guest, target.pid)
        }
    }

    pub(super) fn members(&self, caller: Caller, vif: VifId) -> Vec<i32> {
        let has_some = |guest: GuestId| {
            self.visitors[&guest].terms.vif == vif
                || self.attachments().any(|(_, row)| (row.guest, row.vif) == (guest, vif))
        };
        let mut pids = Vec::new();
        for (&guest, visitor) in self.visitors.iter().filter(|(id, _)| self.may_watch(caller, **id) && has_some(**id)) {
            pids.extend(visitor.census.processes().filter(|&pid| self.vif_of_process(guest, pid) == vif));
            pids.extend(visitor.tether().filter(|_| visitor.terms.vif == vif).map(|_| visitor.settings.pid));
        }
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    pub(super) fn locate(&self, caller: Caller, pid: i32, fd: Option<i32>) -> Result<String, String> {
        let target = self.target(caller, Some(pid))?;
        let Some(fd) = fd else { return Ok(self.spell(self.vif_of(target))) };
        let inode = rustix::fs::stat(format!("/proc/{}/fd/{fd}", target.pid))
            .map_err(|errno| format!("no guest has a socket {pid}:{fd}: {}", describe(errno)))?
            .st_ino;
        let attached = self.attachments().find(|(_, row)| row.guest == target.guest && row.socket == inode);
        Ok(self.spell(attached.map_or(self.vif_of_process(target.guest, target.pid), |(_, row)| row.vif)))
    }

    pub(super) fn move_to(
        &mut self,
        caller: Caller,
        pid: Option<i32>,
        fd: Option<i32>,
        vif: VifId,
    ) -> Result<Changed, String> {
        let target = self.target(caller, pid)?;
        self.may_use(caller, vif)?;
        match fd {
            Some(fd) => self.move_socket(caller, target, fd, vif)?,
            None => self.may_use(caller, self.vif_of(target)).and_then(|()| self.move_target(target, vif))?,
        }
        let blocked =
            self.catalog.ancestry(vif).any(|(_, terms)| terms.shapes.iter().any(|shape| shape.block != Block::NONE));
        let leaks = blocked && fd.is_none() && !target.whole && !self.visitors[&target.guest].settings.pids;
        let warning =
            "a datagram whose socket is closed at once can slip past a process's block; start the guest with --pids";
        Ok(Changed {
            path: self.spell(vif),
            warnings: leaks.then(|| warning.into()).into_iter().chain(self.warn_of_handed(vif)).collect(),
        })
    }

    fn move_target(&mut self, Target { guest, pid, whole }: Target, vif: VifId) -> Result<(), String> {
        if whole {
            self.visitors.entry(guest).and_modify(|visitor| visitor.amend(|terms| terms.vif = vif));
            self.detach(|row| row.guest == guest);
        } else {
            let failed =
                |errno| format!("cannot move process {pid}: {}; its `ulimit -Hx` must be unlimited", describe(errno));
            let [_, hard] = process::lock_limits(pid, None).map_err(failed)?;
            let tag = if vif == self.visitors[&guest].terms.vif { hard } else { self.attach(guest, 0, vif)? };
            process::lock_limits(pid, Some([tag, hard])).map_err(failed)?;
            self.retag(guest, |row| row.pid == pid, tag);
        }
        let found =
            self.visitors.get_mut(&guest).filter(|_| !whole).map(|visitor| (guest, visitor.census.everything()));
        self.rearrange(found).inspect(|()| self.tidy())
    }

    fn move_socket(
        &mut self,
        caller: Caller,
        Target { guest, pid, .. }: Target,
        fd: i32,
        vif: VifId,
    ) -> Result<(), String> {
        let listed = format!("`ss -tunp` inside the guest or `ls -l /proc/{pid}/fd` lists its sockets");
        let socket = census::borrow(pid, fd)
            .map_err(|errno| format!("cannot move {pid}:{fd}: {}; {listed}", describe(errno)))?;
        let cookie = Fd::of(&socket).get(libc::SOL_SOCKET, libc::SO_COOKIE);
        if self.handed().any(|(_, row)| Ok(row.socket.cookie) == cookie) {
            return Err(format!(
                "{pid}:{fd} is on the socket path, where no VIF can act on it; move it before it connects"
            ));
        }
        let ends = Ends::of(Fd::of(&socket), self.visitors[&guest].terms.network)
            .zip(rustix::fs::fstat(&socket).ok().map(|file| file.st_ino));
        let (ends, inode) =
            ends.ok_or(format!("{pid}:{fd} is not a TCP, UDP or ping socket of the guest's; {listed}"))?;
        drop(socket);
        let before = self.attachments().find(|(_, row)| row.guest == guest && row.socket == inode);
        self.may_use(caller, before.map_or(self.vif_of_process(guest, pid), |(_, row)| row.vif))?;
        if vif == self.vif_of_process(guest, pid) {
            self.detach(|row| row.guest == guest && row.socket == inode);
        } else {
            self.attach(guest, inode, vif)?;
        }
        self.rearrange(Some((guest, Found::only(Holder { pid, fd, tag: tag_of(pid), inode }, ends))))
    }

    /// Returns the tag. A socket has one row, and all of a guest's processes in one VIF share one.
    fn attach(&mut self, guest: GuestId, socket: u64, vif: VifId) -> Result<u64, String> {
        let table = &self.policies.attachments;
        self.next_tidying.get_or_insert(now() + TIDYING_INTERVAL);
        let same = |row: &Attachment| row.guest == guest && row.socket == socket && (socket != 0 || row.vif == vif);
        if let Some((index, row)) = self.attachments().find(|(_, row)| same(row)) {
            table[index].set(Attachment { vif, ..row });
            return Ok(row.tag);
        }
        let crowded = |controller: &Controller| {
            controller.attachments().filter(|(_, row)| row.guest == guest).count() >= MOST_OF_A_GUEST
        };
        if crowded(self) {
            self.detach_unused();
        }
        let vacant =
            table.rows().find(|(_, row)| row.get().tag == 0).map(|(index, _)| index).or_else(|| table.push(|_| {}));
        let full = format!(
            "a guest may have {MOST_OF_A_GUEST} sockets moved at once, and a server four times that; use --match"
        );
        // Unlike any tag that the guest may have inherited from an outer server.
        let tag = (now() >> 8 & 0x3fff_ffff) << 32 | u64::from(self.policies.next_serial());
        table[vacant.filter(|_| !crowded(self)).ok_or(full)?].set(Attachment { tag, socket, guest, vif });
        Ok(tag)
    }

    /// Forgets the attachments that no process, socket or flow has any more. True if there were any.
    fn detach_unused(&mut self) -> bool {
        let rows: Vec<_> = self.attachments().map(|(_, row)| row).collect();
        if rows.is_empty() {
            return false;
        }
        let mut used: HashSet<_> =
            self.state.berths().map(|berth| berth.tag.get()).chain(self.handed().map(|(_, row)| row.tag)).collect();
        for visitor in self.visitors.values_mut() {
            let own = rows.iter().filter(|row| row.guest == visitor.id);
            // Twice, since a process that forks and exits can slip through one pass.
            for _ in 0..2 {
                if own.clone().any(|row| row.socket == 0 && !used.contains(&row.tag)) {
                    used.extend(visitor.census.processes().map(tag_of));
                }
            }
            if own.clone().any(|row| row.socket != 0 && !used.contains(&row.tag)) {
                let found = visitor.census.everything();
                used.extend(own.filter(|row| found.has(row.socket)).map(|row| row.tag));
            }
        }
        self.detach(|row| !used.contains(&row.tag) || !self.visitors.contains_key(&row.guest)) > 0
    }

    pub(super) fn tidy(&mut self) {
        if self.detach_unused() | self.remove_spent_vifs() {
            let _ = self.rearrange(None);
        }
        self.tidy_pool();
        self.next_tidying = self.attachments().next().map(|_| now() + TIDYING_INTERVAL);
    }

    /// Sets the rate of the VIF that a guest or a process has to itself, and makes that if need be.
    pub(super) fn nice(&mut self, caller: Caller, pid: i32, rate: Rate) -> Result<Changed, String> {
        let target = self.target(caller, Some(pid))?;
        let way = Way { rate: Some(rate.0.unwrap_or(0)), ..Way::default() };
        let change =
            VifChange { policy: Policy { up: way.clone(), down: way, ..Policy::default() }, ..VifChange::default() };
        let (vif, name) = (self.vif_of(target), format!("nice-{}", target.pid));
        let terms = self.catalog.terms(vif);
        let alone = self.visitors.values().filter(|visitor| visitor.terms.vif == vif).count() == 1;
        let niced = terms.tenure == Tenure::TRANSIENT && terms.name.as_str() == name;
        let its_own = terms.tenure == Tenure::TRANSIENT || (!self.settings.shared && vif == VifId::ROOT);
        let parent = self.catalog.shown(terms.parent);
        match rate.0 {
            None if niced => {
                self.set_vif(caller, vif, &change)?;
                self.move_to(caller, Some(pid), None, parent)
            }
            _ if niced || (target.whole && alone && its_own) => self.set_vif(caller, vif, &change),
            None => {
                let path = self.spell(vif);
                let warning = format!("{pid} has no limit of its own; it is in {path}, which `weir vif set` changes");
                Ok(Changed { warnings: vec![warning], path })
            }
            Some(_) => {
                let mut changed = self.move_to_new(caller, target, vif, &name, &change)?;
                let is_child =
                    |&child: &i32| child != caller.peer().pid && census::status_of(child, "PPid") == Some(pid);
                if let Some(child) =
                    self.visitors[&target.guest].census.processes().find(is_child).filter(|_| !target.whole)
                {
                    let warning = format!(
                        "children that {pid} has already, such as {child}, are not limited; name them too, or the guest's pid"
                    );
                    changed.warnings.push(warning);
                }
                Ok(changed)
            }
        }
    }

    /// For `weir run --vif` inside a guest.
    pub(super) fn enter(&mut self, caller: Caller, name: &str, vif: VifId, policy: Policy) -> Result<Changed, String> {
        if policy.is_empty() {
            return self.move_to(caller, None, None, vif);
        }
        self.move_to_new(caller, self.target(caller, None)?, vif, name, &VifChange { policy, ..VifChange::default() })
    }

    fn move_to_new(
        &mut self,
        caller: Caller,
        target: Target,
        parent: VifId,
        name: &str,
        change: &VifChange,
    ) -> Result<Changed, String> {
        let made = self.make_transient(caller, parent, name, change);
        made.and_then(|(vif, changed)| self.move_target(target, vif).map(|()| changed)).inspect_err(|_| self.tidy())
    }
}
