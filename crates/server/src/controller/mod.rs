//! The controller does everything that may be slow or needs files: control requests, the
//! guests' `bind` and `listen` calls, sorting flows into VIFs, and following the host's network.
//!
//! All that matters is in the policy mapping, so it can be killed at any time.

mod attaching;
mod catalog;
mod census;
mod chronicle;
mod clients;
mod compiling;
mod configuring;
mod draft;
mod guarding;
mod host_changes;
mod injecting;
mod notes;
mod outlets;
mod plugins;
mod polling;
mod publishing;
mod requests;
mod resolution;
mod rights;
mod services;
mod shapes;
mod sockets;
mod sorting;
mod stocking;
mod supervisor;
mod upgrade;
mod vetting;
mod views;
mod vifs;
mod visitors;

pub use resolution::host_resolvers;

use crate::fixed;
use crate::guards::{Resolution, Store};
use crate::keeper::Shared;
use crate::orders::{self, Order};
use crate::policy::{Change, Policies};
use crate::state::{GuestId, State};
use catalog::Catalog;
use clients::Clients;
use host_changes::HostChanges;
use netweir_control::ServerSettings;
use netweir_sys::{Fd, now};

use rustix::event::{PollFd, PollFlags};
use std::cell::RefCell;
use std::collections::BTreeMap;
use supervisor::Supervisor;
use visitors::Visitor;

struct Controller {
    shared: Shared,
    state: &'static State,
    policies: &'static Policies,
    settings: ServerSettings,
    /// The cookie of the network namespace that the server is in.
    network: u64,
    store: Store,
    resolution: Resolution,
    handover: sockets::Handover,
    /// Of the files that the host's resolution was read from.
    stamps: Option<resolution::Stamps>,
    /// How many there were when the guests were last arranged.
    known_outlets: usize,
    catalog: Catalog,
    chronicle: RefCell<Option<chronicle::Chronicle>>,
    compiler: compiling::Compiler,
    /// The editions of the plug-ins that another binary may have compiled.
    outdated: Vec<u32>,
    visitors: BTreeMap<GuestId, Visitor>,
    supervisor: Supervisor,
    /// When to look for attachments that nothing uses any more.
    next_tidying: Option<u64>,
    /// An upgrade is due once its answer has been sent.
    upgrading: bool,
}

pub fn run(shared: Shared) -> Result<(), String> {
    let settings = fixed::settings()?;
    let failed = |errno| format!("cannot start: {errno}");
    let mut clients = Clients::new().map_err(failed)?;
    let bells = [fixed::WORKER_BELL, fixed::CONTROLLER_BELL];
    let mappings = [fixed::STATE, fixed::POLICY, fixed::POOL, fixed::ROSTER, fixed::SETTINGS];
    fixed::keep_only(&[&bells[..], &mappings, &[fixed::CONTROL, fixed::NOTICES, fixed::TO_WORKER]].concat());
    // Keeps the number from being given to anything else.
    fixed::NULL.copy_to(fixed::NEW_BINARY).map_err(failed)?;

    // The supervisor relies on it, and our starter may have ignored it.
    netweir_sys::signal::ignore(libc::SIGALRM, false);
    let mut host = HostChanges::new().map_err(failed)?;
    let mut controller = Controller {
        shared,
        state: shared.state,
        policies: shared.policies,
        network: fixed::CONTROL.namespace().map_err(failed)?,
        store: Store::open()?,
        stamps: None,
        resolution: Resolution::default(),
        handover: sockets::Handover::default(),
        known_outlets: 0,
        catalog: Catalog::open(shared.policies),
        chronicle: RefCell::default(),
        compiler: compiling::Compiler::default(),
        outdated: Vec::new(),
        visitors: BTreeMap::new(),
        supervisor: Supervisor::new(shared.roster, settings.shared),
        settings,
        next_tidying: None,
        upgrading: false,
    };
    // A predecessor may have died between a change and its announcement.
    controller.announce(Change::Everything);
    controller.restore_visitors().map_err(failed)?;
    controller.refresh_resolution(false);
    if shared.roster.upgrades.is_set() {
        controller.outdated = controller.plugins().map(|(_, plugin)| plugin.edition).collect();
        controller.recompile();
    }
    loop {
        if controller.policies.stopping.get() {
            let _ = orders::give(&Order::Stop);
        }
        controller.turn(&mut host, &mut clients);
        if std::mem::take(&mut controller.upgrading) {
            upgrade::begin();
        }
    }
}

/// What each source is ready for.
fn wait(sources: &[(Fd, PollFlags)], until: Option<u64>) -> Vec<PollFlags> {
    let mut polled: Vec<_> = sources.iter().map(|(fd, flags)| PollFd::new(fd, *flags)).collect();
    let left = until.map(netweir_sys::time_until);
    let _ = rustix::event::poll(&mut polled, left.as_ref());
    polled.iter().map(PollFd::revents).collect()
}

impl Controller {
    fn turn(&mut self, host: &mut HostChanges, clients: &mut Clients) {
        let running = || self.visitors.values().filter(|visitor| !self.state.guest(visitor.id).gone.get());
        let calling: Vec<_> = running().filter_map(|visitor| Some((visitor.id, visitor.calls()?))).collect();
        let polled: Vec<_> = running().filter_map(|visitor| Some((visitor.id, visitor.next_poll()?))).collect();
        let mut sources = vec![(fixed::CONTROLLER_BELL, PollFlags::IN), (host.socket(), PollFlags::IN)];
        sources.extend(calling.iter().map(|&(_, calls)| (calls, PollFlags::IN)));
        let attached: Vec<_> = running().filter_map(|visitor| Some((visitor.id, visitor.tether()?))).collect();
        let first_tether = sources.len();
        sources.extend(attached.iter().map(|&(_, tether)| (tether, PollFlags::RDHUP)));
        let first_awaited = sources.len();
        sources.extend(self.awaited());
        let first_report = sources.len();
        sources.extend(self.report_sources());
        let first_compiler = sources.len();
        sources.extend(self.compiler.sources().map(|output| (output, PollFlags::IN)));
        let first_client = sources.len();
        sources.extend(clients.sources());
        let due = [host.due(), self.next_tidying, self.next_look(), self.register_due()];
        let ready = wait(&sources, polled.iter().map(|poll| poll.1).chain(due.into_iter().flatten()).min());
        self.tend_waits(&ready[first_awaited..first_report]);
        self.tend_register(ready[first_report..first_compiler].iter().any(|flags| !flags.is_empty()));
        let is_due = |time: Option<u64>| time.is_some_and(|time| time <= now());

        // Before the next calls: a claim on a port may be replaced by them.
        if !ready[0].is_empty() {
            let _ = fixed::CONTROLLER_BELL.read(&mut [0; 8]);
            self.refresh_resolution(false);
            self.sort_new_flows();
            self.follow_outlets();
        }
        for (&(guest, _), flags) in calling.iter().zip(&ready[2..]) {
            match self.visitors.get_mut(&guest) {
                Some(visitor) if flags.contains(PollFlags::IN) && visitor.settings.sockets => {
                    self.answer_confined(guest)
                }
                Some(visitor) if flags.contains(PollFlags::IN) => self.supervisor.answer_next(visitor),
                Some(_) if !flags.is_empty() => self.settle(guest),
                _ => {}
            }
        }
        for (&(guest, _), _) in attached.iter().zip(&ready[first_tether..]).filter(|(_, flags)| !flags.is_empty()) {
            self.settle(guest);
        }
        host.notice(!ready[1].is_empty());
        if is_due(host.due()) {
            self.refresh_resolution(false);
            host.follow(|| self.visitors.values_mut().for_each(|visitor| visitor.mirror(self.shared.roster)));
        }
        for (guest, _) in polled.into_iter().filter(|&(_, time)| is_due(Some(time))) {
            self.poll(guest);
        }
        if is_due(self.next_tidying) {
            self.tidy();
        }
        self.see_visitors_off();
        let tried = self.compiler.tend(ready[first_compiler..first_client].iter().map(|flags| !flags.is_empty()));
        clients.serve(&ready[first_client..], tried, |line, peer, fds| self.answer(line, peer, fds));
        if tried {
            self.recompile();
        }
    }

    /// The worker follows before it moves another byte.
    fn announce(&self, change: Change) {
        self.policies.announce(change);
        fixed::ring(fixed::WORKER_BELL);
    }
}
