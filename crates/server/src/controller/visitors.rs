//! Guests, as the controller knows them: from their arrival until the worker has let them go.

use super::Controller;
use super::census::Census;
use super::polling::Polling;
use super::rights::Caller;
use super::vetting;
use crate::fixed;
use crate::guards::Guards;
use crate::guests::command::describe;
use crate::guests::detour;
use crate::guests::mirror::{self, Plan};
use crate::orders::{self, Order};
use crate::policy::{Change, GuestTerms, Policies};
use crate::roster::Roster;
use crate::state::{GuestId, Handle, Handles, MOST_GUESTS};
use netweir_control::protocol::{Event, Joined, VifChange};
use netweir_control::{Policy, Settings};
use netweir_sys::{Errno, Fd, process};
use netweir_tree::{Shape, VifId};
use netweir_wire::neighbours;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

/// For each user but the server's owner.
const MOST_OF_A_USER: usize = MOST_GUESTS / 4;
/// The values of [`GuestTerms::detour`] besides zero. The second is for a switch under way.
const DIVERTED: u8 = 1;
const UNSETTLED: u8 = 2;

pub struct Visitor {
    pub id: GuestId,
    pub settings: Settings,
    pub terms: GuestTerms,
    /// Our own copies.
    pub handles: Handles,
    pub census: Census,
    pub polling: Polling,
    /// A capture can get some of its packets.
    pub captured: bool,
    policies: &'static Policies,
    mirrored: Option<Plan>,
}

impl Visitor {
    fn new(policies: &'static Policies, id: GuestId, handles: Handles) -> Visitor {
        let terms = policies.guests[id.0].get();
        let namespace = rustix::fs::fstat(handles[Handle::GuestNamespace]).map_or(0, |file| file.st_ino);
        let (census, polling) = (Census::new(terms.network, namespace), Polling::default());
        Visitor {
            id,
            settings: policies.settings_of(id),
            terms,
            handles,
            census,
            polling,
            captured: false,
            policies,
            mirrored: None,
        }
    }

    pub fn amend(&mut self, change: impl FnOnce(&mut GuestTerms)) {
        let before = self.terms;
        change(&mut self.terms);
        if self.terms != before {
            self.policies.guests[self.id.0].set(self.terms);
            self.policies.announce(Change::Guests);
            fixed::ring(fixed::WORKER_BELL);
        }
    }

    /// For captures, while the process is still there.
    pub fn name_process(&self, pid: i32) {
        if self.captured
            && pid > 0
            && let Ok(text) = std::fs::read(format!("/proc/{pid}/comm"))
        {
            let mut name = [0; 16];
            name.iter_mut().zip(text.strip_suffix(b"\n").unwrap_or(&text)).for_each(|(place, byte)| *place = *byte);
            self.policies.note_command(pid, name);
        }
    }

    pub fn calls(&self) -> Option<Fd> {
        Some(self.handles[Handle::Calls]).filter(|calls| calls.is_some())
    }

    /// A guest that is no command has its network until the other end of this is shut or closed.
    pub fn tether(&self) -> Option<Fd> {
        self.settings.link.is_some().then(|| self.handles[Handle::Notices])
    }

    fn is_untethered(&self) -> bool {
        self.tether().is_some_and(|tether| tether.poll(libc::POLLRDHUP, 0) != 0)
    }

    pub fn next_poll(&self) -> Option<u64> {
        (self.terms.polled != 0).then(|| self.polling.due())
    }

    /// Brings the guest's addresses and routes level with the host's.
    pub fn mirror(&mut self, roster: &Roster) {
        self.announce_plan(self.apply_plan(), roster);
    }

    /// Returns the plan if it is new.
    fn apply_plan(&self) -> netweir_sys::Result<Option<Plan>> {
        let plan = Some(mirror::survey(&self.settings)?).filter(|plan| self.mirrored.as_ref() != Some(plan));
        plan.iter()
            .filter(|_| self.settings.layout().is_none())
            .try_for_each(|plan| mirror::apply(plan, &self.settings, self.handles))
            .map(|()| plan)
    }

    fn announce_plan(&mut self, plan: netweir_sys::Result<Option<Plan>>, roster: &Roster) {
        let result = plan.and_then(|plan| {
            if let Some(plan) = plan {
                orders::give(&Order::Addresses(self.id, plan.addresses.iter().map(|address| address.ip).collect()))?;
                self.mirrored = Some(plan);
            }
            Ok(())
        });
        if let Some(errno) = result.err().filter(|&errno| errno != Errno::SRCH) {
            let message = format!(
                "cannot give the command the host's addresses: {errno}; it has only the loopback until they change"
            );
            roster.tell(self.handles[Handle::Notices], &message);
        }
    }

    /// Has the guest's TCP segments pass through the worker, or not.
    pub fn divert(&mut self, wanted: bool) -> Result<(), String> {
        let detour = if wanted { DIVERTED } else { 0 };
        if self.terms.detour == detour || self.is_untethered() {
            return Ok(());
        }
        self.amend(|terms| terms.detour = UNSETTLED);
        let switched =
            self.open_taps().map_err(describe).and_then(|()| detour::switch(&self.settings, self.handles, wanted));
        switched.map_err(|why| {
            format!("cannot get at the packets of {}: {why}; `weir doctor` may say why", self.settings.name)
        })?;
        self.amend(|terms| terms.detour = detour);
        Ok(())
    }

    pub fn open_taps(&mut self) -> netweir_sys::Result<()> {
        if self.handles[Handle::LoopbackTap].is_some() {
            return Ok(());
        }
        let taps = detour::open_taps(&self.settings, self.handles)?;
        orders::give_with(&Order::Taps(self.id), &taps.iter().map(Fd::of).collect::<Vec<_>>())?;
        self.handles = self.handles.with(Handle::RelayTap, taps);
        Ok(())
    }
}

/// The lowest that needs no privilege.
pub fn first_free_port() -> u32 {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start").unwrap_or_default();
    text.trim().parse().unwrap_or(1024)
}

/// Closes descriptors in a child, since the last close of each packet socket takes many milliseconds.
fn bury(fds: Vec<Fd>) {
    if let Ok((ended, ending)) = rustix::pipe::pipe() {
        let _ = process::fork(|| {
            fixed::keep_only(&[&fds[..], &[Fd::of(&ended)]].concat());
            // Through a child that exits at once, so that we need not wait for it.
            i32::from(process::fork(|| i32::from(Fd::of(&ended).read(&mut [0]).is_err())).is_err())
        })
        .map(|child| process::wait(child, 0));
        fds.into_iter().for_each(Fd::close);
        drop(ending);
    } else {
        fds.into_iter().for_each(Fd::close);
    }
}

impl Controller {
    /// Takes over a predecessor's guests, and finishes what it was doing to them.
    pub(super) fn restore_visitors(&mut self) -> netweir_sys::Result<()> {
        if self.policies.guests.used() == 0 {
            return Ok(());
        }
        for (id, row) in self.policies.guests.rows().filter(|(_, row)| row.get().serial != 0) {
            let id = GuestId(id);
            match orders::give(&Order::Lend(id)) {
                Ok((_, mut fds)) => {
                    let taps = fds.split_off(
                        fds.len().min(Handle::Calls as usize + usize::from(self.policies.settings_of(id).supervised)),
                    );
                    let handles = Handles::default().with(Handle::Notices, fds).with(Handle::RelayTap, taps);
                    let mut visitor = Visitor::new(self.policies, id, handles);
                    visitor.mirror(self.shared.roster);
                    if !visitor.settings.sockets {
                        self.supervisor.resume(&mut visitor);
                    }
                    self.visitors.insert(id, visitor);
                }
                Err(Errno::SRCH) => {
                    self.detach(|row| row.guest == id);
                    row.set(GuestTerms::default());
                }
                Err(errno) => return Err(errno),
            }
        }
        self.refresh_resolution(false);
        self.restore_register();
        let _ = self.rearrange(None);
        self.tidy();
        self.resume_calls();
        Ok(())
    }

    pub(super) fn join(
        &mut self,
        caller: Caller,
        mut settings: Settings,
        vif: VifId,
        policy: Policy,
        fds: Vec<OwnedFd>,
    ) -> Result<Joined, String> {
        if let Caller::Guest(..) = caller {
            return Err("permission denied: a guest cannot bring another to its server".into());
        }
        let mut handles = Handles::default();
        handles.0.iter_mut().zip(&fds).for_each(|(place, fd)| *place = Fd::of(fd));
        let peer = caller.peer();
        let foreign = peer.user != rustix::process::geteuid().as_raw();
        vetting::check(&settings, handles, peer, foreign)?;
        let network = handles[Handle::LinkReplay].namespace().map_err(describe)?;
        // The client asks again if our predecessor died before it could answer.
        if let Some(visitor) = self.visitors.values().find(|visitor| visitor.terms.network == network) {
            return Ok(self.joined(visitor.id, Vec::new()));
        }
        self.may_use(caller, vif)?;
        let id = self.vacancy(caller)?;
        let serial = self.policies.next_serial();
        let is_free = |ip: &Ipv4Addr| self.visitors.values().all(|visitor| visitor.settings.address != Some(*ip));
        settings.address =
            neighbours::candidates(serial).find(is_free).filter(|_| self.settings.shared && settings.neighbourly);
        let history = &self.policies.histories[id.0 as usize];
        [&history.was_handed, &history.was_trusted].iter().for_each(|flag| flag.set(false));
        self.policies.store_settings(id, &settings).ok_or("the guest's settings are too long; shorten NO_PROXY")?;
        self.refresh_resolution(settings.learn || settings.proxy.is_some() || settings.layout().is_some());

        let change = VifChange { policy, ..VifChange::default() };
        let (vif, warnings) = match (change.policy.is_empty(), self.settings.shared) {
            (true, _) => (vif, Vec::new()),
            (_, false) => (vif, self.set_vif(caller, vif, &change)?.warnings),
            (_, true) => {
                self.make_transient(caller, vif, &settings.name, &change).map(|(vif, made)| (vif, made.warnings))?
            }
        };
        self.policies.guests[id.0].set(GuestTerms {
            network,
            serial,
            vif,
            launcher: peer.pid,
            user: peer.user,
            group: peer.group,
            lowest_port: if foreign { first_free_port() } else { 0 },
            foreign: foreign.into(),
            sorted: 0,
            polled: (!settings.supervised && settings.layout().is_none_or(|layout| !layout.automatic.is_empty()))
                .into(),
            detour: if settings.loopback.is_empty() { 0 } else { UNSETTLED },
        });
        let mut visitor = Visitor::new(self.policies, id, handles);
        // First, since a new server's worker is still confining itself.
        let plan = visitor.apply_plan();
        if let Err(errno) = orders::give_with(&Order::Join(id), &handles.open().collect::<Vec<_>>()) {
            self.policies.guests[id.0].set(GuestTerms::default());
            self.tidy();
            return Err(format!("the server cannot take another guest: {}; raise its `ulimit -Hn`", describe(errno)));
        }
        visitor.handles = Handles::default().with(Handle::Notices, fds);
        visitor.announce_plan(plan, self.shared.roster);
        self.chronicle_guest(&visitor, Event::Guest);
        self.visitors.insert(id, visitor);
        let gated = self.catalog.guarded.values().any(Guards::has_gates)
            || self.served_vifs().next().is_some()
            || self.outlets().next().is_some();
        let plain = !settings.pids && settings.loopback.is_empty() && self.catalog.impaired.is_empty() && !gated;
        if !plain || self.catalog.matchers(vif).next().is_some() {
            self.rearrange(None)?;
        }
        Ok(self.joined(id, warnings))
    }

    fn vacancy(&self, caller: Caller) -> Result<GuestId, String> {
        let table = &self.policies.guests;
        if !self.settings.shared && !self.visitors.is_empty() {
            return Err(format!(
                "{}'s server is private; only the shared server takes more guests",
                self.settings.name
            ));
        }
        let theirs = self.visitors.values().filter(|visitor| visitor.terms.user == caller.peer().user).count();
        if matches!(caller, Caller::User(_)) && theirs >= MOST_OF_A_USER {
            return Err(format!("a user may have {MOST_OF_A_USER} guests at most on another's server; let some end"));
        }
        let vacant =
            table.rows().find(|(_, row)| row.get().serial == 0).map(|(id, _)| id).or_else(|| table.push(|_| {}));
        vacant.map(GuestId).ok_or(format!("a server has {MOST_GUESTS} guests at most; run several commands in one"))
    }

    fn joined(&self, guest: GuestId, warnings: Vec<String>) -> Joined {
        let visitor = &self.visitors[&guest];
        let impaired =
            self.catalog.ancestry(visitor.terms.vif).any(|(_, terms)| terms.shapes.iter().any(Shape::needs_packets));
        Joined {
            guest: self.describe_guest(visitor),
            warnings,
            impaired,
            revision: netweir_control::protocol::REVISION,
        }
    }

    /// Frees the ports that a guest has closed; all of them if it has gone.
    pub(super) fn settle(&mut self, guest: GuestId) {
        let Some(visitor) = self.visitors.get_mut(&guest) else { return };
        let gone = self.state.guest(guest).gone.get()
            || match visitor.calls() {
                _ if visitor.tether().is_some() => visitor.is_untethered(),
                Some(calls) => calls.poll(libc::POLLIN, 0) & !libc::POLLIN != 0,
                None => !visitor.polling.finds_a_process(visitor.settings.pid, &visitor.census, self.shared.roster),
            };
        if gone && visitor.tether().is_some() {
            crate::guests::leave_loopback(&visitor.settings, visitor.handles);
        }
        if visitor.settings.sockets {
            self.forget_dead_waits();
            self.count_handed();
        }
        let _ = orders::give(&Order::Settle { guest, gone });
    }

    pub(super) fn poll(&mut self, guest: GuestId) {
        if let Some(visitor) = self.visitors.get_mut(&guest) {
            visitor.polling.scan(self.state, guest, &visitor.settings, visitor.handles);
            self.settle(guest);
        }
    }

    /// Forgets the guests that the worker has let go, and what was theirs.
    pub(super) fn see_visitors_off(&mut self) {
        let state = self.state;
        let has_left = |id: GuestId, visitor: &Visitor| state.guest(id).serial.get() != visitor.terms.serial;
        if !self.visitors.iter().any(|(&id, visitor)| has_left(id, visitor)) {
            return;
        }
        self.chronicle_flows();
        let left: Vec<_> = self.visitors.extract_if(.., |&id, visitor| has_left(id, visitor)).collect();
        for (id, visitor) in &left {
            self.chronicle_guest(visitor, Event::GuestEnd);
            self.detach(|row| row.guest == *id);
            self.policies.guests[id.0].set(GuestTerms::default());
        }
        self.forget_departed();
        if self.settings.shared {
            bury(left.iter().flat_map(|(_, visitor)| visitor.handles.open()).collect());
            self.tidy();
        }
    }
}
