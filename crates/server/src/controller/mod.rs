//! The controller does everything that may be slow or needs files: control requests,
//! the guest's `bind` and `listen` calls, and following the host's network.
//!
//! It keeps nothing that matters, so it can be killed at any time.

mod clients;
mod host_changes;
mod polling;
mod requests;
mod supervisor;
mod upgrade;
mod views;

use crate::fixed;
use crate::keeper::Shared;
use crate::orders::{self, Order};
use clients::Clients;
use host_changes::HostChanges;
use netweir_control::Settings;
use netweir_sys::{Fd, now};
use netweir_tree::SECOND;
use polling::Polling;
use rustix::event::{PollFd, PollFlags, Timespec};
use supervisor::Supervisor;

struct Controller {
    shared: Shared,
    settings: Settings,
    supervisor: Supervisor,
    polling: Polling,
    /// An upgrade is due once its answer has been sent.
    upgrading: bool,
}

pub fn run(shared: Shared) -> Result<(), String> {
    let settings = fixed::settings()?;
    let failed = |errno| format!("cannot start: {errno}");
    let guest_network = fixed::LINK_REPLAY.namespace().map_err(failed)?;
    let mut clients = Clients::new(guest_network).map_err(failed)?;
    let polling = Polling::new().map_err(failed)?;
    let talking = [fixed::STATE, fixed::ROSTER, fixed::SETTINGS, fixed::CONTROL, fixed::NOTICES, fixed::TO_WORKER];
    let guest = [fixed::RELAY_NETLINK, fixed::GUEST_NETLINK, fixed::CALLS];
    fixed::keep_only(&[&talking[..], &guest, &fixed::TCP_TABLES, &fixed::UDP_TABLES].concat());
    // Keeps the number from being given to anything else.
    fixed::NULL.copy_to(fixed::NEW_BINARY).map_err(failed)?;

    let mut host = HostChanges::new().map_err(failed)?;
    host.follow(&settings, shared.roster);
    let supervisor = Supervisor::new(shared.roster, guest_network);
    let mut controller = Controller { shared, settings, supervisor, polling, upgrading: false };
    if controller.settings.supervised {
        controller.supervisor.resume();
    } else {
        shared.roster.polling.set(true);
    }
    loop {
        let alive = !shared.state.guest_gone.get();
        let calls = if alive && controller.settings.supervised { fixed::CALLS } else { Fd(-1) };
        let polling = (alive && shared.roster.polling.is_set()).then(|| controller.polling.due());
        let mut sources = vec![(calls, PollFlags::IN), (host.socket(), PollFlags::IN)];
        sources.extend(clients.sources());
        let ready = wait(&sources, polling.into_iter().chain(host.due()).min());

        if ready[0].contains(PollFlags::IN) {
            controller.supervisor.answer_next();
        } else if ready[0].contains(PollFlags::HUP) {
            controller.settle();
        }
        host.notice(!ready[1].is_empty());
        if host.due().is_some_and(|time| time <= now()) {
            host.follow(&controller.settings, shared.roster);
        }
        if polling.is_some_and(|time| time <= now()) {
            controller.polling.scan(shared.state);
            if controller.guest_has_gone() {
                controller.settle();
            }
        }
        clients.serve(&ready[2..], |line, rights| controller.answer(line, rights));
        if std::mem::take(&mut controller.upgrading) {
            upgrade::begin();
        }
    }
}

/// What each source is ready for. A negative descriptor is passed over.
fn wait(sources: &[(Fd, PollFlags)], until: Option<u64>) -> Vec<PollFlags> {
    let mut polled: Vec<_> =
        sources.iter().filter(|(fd, _)| fd.0 >= 0).map(|(fd, flags)| PollFd::new(fd, *flags)).collect();
    let left = until.map(|time| time.saturating_sub(now()));
    let left =
        left.map(|ns| Timespec { tv_sec: (ns / SECOND).cast_signed(), tv_nsec: (ns % SECOND).cast_signed() as _ });
    let _ = rustix::event::poll(&mut polled, left.as_ref());
    let mut results = polled.iter().map(PollFd::revents);
    sources.iter().map(|(fd, _)| (fd.0 >= 0).then(|| results.next()).flatten().unwrap_or(PollFlags::empty())).collect()
}

impl Controller {
    /// Whether the command and all its descendants have ended.
    fn guest_has_gone(&mut self) -> bool {
        if self.settings.supervised {
            fixed::CALLS.poll(libc::POLLIN, 0) & libc::POLLHUP != 0
        } else {
            !self.polling.finds_a_process(self.settings.pid, self.shared.roster)
        }
    }

    fn settle(&mut self) {
        let guest_gone = self.shared.state.guest_gone.get() || self.guest_has_gone();
        let _ = orders::give(&Order::Settle { guest_gone });
    }
}
