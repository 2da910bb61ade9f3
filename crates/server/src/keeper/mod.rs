//! The keeper holds what must outlive the other processes, and restarts them.
//!
//! It shares its descriptor table with the worker and with a spare, which takes its
//! place if it dies. All its children but the spare die with it, so that there is never
//! more than one of each. It reads nothing that a guest or a peer sent.

mod backoff;

use crate::policy::Policies;
use crate::roster::{Role, Roster};
use crate::state::State;
use crate::{controller, fixed, migration, porter, shelf, worker};
use backoff::Backoff;
use netweir_sys::process::{self, Status};
use netweir_sys::{Fd, mapping, now, signal};
use netweir_tree::MILLISECOND;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, Resource};

/// Hangs are counted in the keeper's own ticks, so that time in which the whole
/// machine stood still counts as one tick at most.
const TICK: u64 = 500 * MILLISECOND;
const HUNG_AFTER_TICKS: u32 = 4;
/// In the order in which they start. Until there is a spare, the keeper's death is the server's.
const CHILDREN: [Role; 4] = [Role::Spare, Role::Worker, Role::Controller, Role::Porter];
/// The signals that a process brings upon itself.
const FAULTS: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS];
/// What [`check`] prints if it can take over.
pub(crate) const COMPATIBLE: &str = "compatible";

/// What all of a server's processes share.
#[derive(Clone, Copy)]
pub(crate) struct Shared {
    pub state: &'static State,
    pub policies: &'static Policies,
    pub roster: &'static Roster,
    /// The path of the control socket.
    pub socket: &'static str,
}

/// Whether this binary could take over the server whose descriptors it was started with.
pub fn check() -> Result<&'static str, String> {
    migration::prepare(migration::OURS)?;
    fixed::settings().map(|_| COMPATIBLE)
}

/// Becomes the keeper of the server whose descriptors this process was started with.
pub fn run(socket: String) -> Result<(), String> {
    let state = migration::open_state(migration::OURS)?;
    let roster: &Roster = mapping::map(fixed::ROSTER).map_err(|error| format!("cannot map the roster: {error}"))?;
    let log = &roster.log;
    std::panic::set_hook(Box::new(|panic| {
        log.write(&panic.to_string().replace('\n', " "));
        process::exit(101);
    }));
    for number in FAULTS.into_iter().chain([libc::SIGCHLD]) {
        signal::ignore(number, false);
    }
    grow_table();
    let (upgraded, old_spare) = (roster.pid(Role::Keeper) != 0, roster.pid(Role::Spare));
    let mut keeper =
        Keeper::new(Shared { state, policies: Policies::open(fixed::POLICY)?, roster, socket: socket.leak() });
    if upgraded {
        // The old spare stands by until there is a new one. Its table is a copy of ours
        // only for as long as no worker runs.
        keeper.start(Role::Spare);
        if process::is_running_child(old_spare) {
            end(old_spare);
        }
        roster.upgrades.count();
        roster.log.write(concat!("upgraded to version ", env!("CARGO_PKG_VERSION")));
    }
    keeper.keep();
    Ok(())
}

/// Growing a shared table stops the worker for a grace period, so do it while it is ours alone.
fn grow_table() {
    let size = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(0).min(32768);
    let _ = rustix::io::fcntl_dupfd_cloexec(fixed::NULL, i32::try_from(size).unwrap_or(0) - 1);
}

fn end(child: i32) {
    signal::send(child, libc::SIGKILL);
    process::wait(child, 0);
}

/// Sets the name that `ps` and `top` show.
pub(crate) fn name_process(role: &str) {
    if let Ok(name) = std::ffi::CString::new(format!("weir-{role}")) {
        let _ = rustix::thread::set_name(&name);
    }
}

struct Child {
    role: Role,
    pid: Option<i32>,
    backoff: Backoff,
    stopped: bool,
    /// Ticks in a row with no sign of life.
    silent: u32,
}

struct Keeper {
    shared: Shared,
    pid: i32,
    children: [Child; 4],
    heartbeat: u32,
    next_tick: Option<u64>,
}

impl Keeper {
    fn new(shared: Shared) -> Keeper {
        name_process("keeper");
        let pid = std::process::id().cast_signed();
        shared.roster.set_pid(Role::Keeper, pid);
        let child = |role| Child { role, pid: None, backoff: Backoff::default(), stopped: false, silent: 0 };
        let children = CHILDREN.map(child);
        Keeper { shared, pid, children, heartbeat: 0, next_tick: None }
    }

    fn keep(mut self) {
        loop {
            let next_start = self.start_children();
            self.watch_for_hangs();
            let wait = next_start.into_iter().chain(self.next_tick).min().map(netweir_sys::time_until);
            let mut sources = [&fixed::SIGNALS, &fixed::DOORBELL].map(|fd| PollFd::new(fd, PollFlags::IN));
            let _ = rustix::event::poll(&mut sources, wait.as_ref());
            let _ = fixed::DOORBELL.read(&mut [0; 8]);
            while let Some(delivery) = signal::next(fixed::SIGNALS) {
                if delivery.number == libc::SIGUSR1
                    && delivery.killer.is_some()
                    && delivery.killer == self.child(Role::Controller).pid
                {
                    self.upgrade();
                }
            }
            if self.reap() {
                // The path of a server that was stopped may be its successor's by now.
                if !self.shared.policies.stopping.get() {
                    let _ = std::fs::remove_file(self.shared.socket);
                }
                self.end_children(&[Role::Spare, Role::Controller, Role::Porter]);
                return;
            }
        }
    }

    fn child(&mut self, role: Role) -> &mut Child {
        let index = self.children.iter().position(|child| child.role == role);
        &mut self.children[index.unwrap_or(0)]
    }

    /// Starts a child if it is missing and due.
    fn start(&mut self, role: Role) {
        let (shared, keeper) = (self.shared, self.pid);
        let child = self.child(role);
        if child.pid.is_none() && child.backoff.due() <= now() {
            child.backoff.started(now());
            child.pid = spawn(role, shared, keeper).ok();
            match child.pid {
                Some(pid) => shared.roster.set_pid(role, pid),
                None => child.backoff.died(now(), true),
            }
        }
    }

    /// Starts those that are due, and returns when the next one is.
    fn start_children(&mut self) -> Option<u64> {
        CHILDREN.into_iter().for_each(|role| self.start(role));
        let roster = self.shared.roster;
        if roster.shelf_wanted.is_set() && !roster.shelf_started.is_set() {
            roster.shelf_started.set(process::fork(shelf::run).is_ok());
        }
        self.children.iter().filter(|child| child.pid.is_none()).map(|child| child.backoff.due()).min()
    }

    /// Notes what became of the children. True once the worker has finished its job.
    fn reap(&mut self) -> bool {
        let roster = self.shared.roster;
        while let Some((pid, status)) = process::wait(-1, libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED) {
            let Some(child) = self.children.iter_mut().find(|child| child.pid == Some(pid)) else { continue };
            let hung = child.silent >= HUNG_AFTER_TICKS;
            let fate = match status {
                Status::Stopped(_) | Status::Continued => {
                    child.stopped = status != Status::Continued;
                    continue;
                }
                Status::Exited(0) if child.role == Role::Worker => return true,
                _ if hung => "hung".into(),
                Status::Exited(code) => format!("failed with status {code}"),
                Status::Killed(number) => format!("was killed by signal {number}"),
            };
            let faulted = match status {
                Status::Killed(libc::SIGKILL) => hung && !child.stopped,
                Status::Killed(number) => FAULTS.contains(&number),
                _ => true,
            };
            roster.log.write(&format!("the {} {fate}; starting another", child.role.name()));
            if child.role == Role::Worker {
                roster.faulted.set(faulted);
                roster.restarts.count();
            }
            roster.set_pid(child.role, 0);
            (child.pid, child.stopped, child.silent) = (None, false, 0);
            child.backoff.died(now(), faulted);
        }
        false
    }

    /// Ticks while the worker is busy or a child is stopped, and sleeps otherwise.
    fn watch_for_hangs(&mut self) {
        let roster = self.shared.roster;
        if self.next_tick.is_some_and(|time| now() < time) {
            return;
        }
        // Set before looking: a worker that wakes later sees it and rings.
        roster.keeper_asleep.set(true);
        let beating = std::mem::replace(&mut self.heartbeat, roster.heartbeat.get()) != self.heartbeat;
        let stuck = !beating && !roster.worker_asleep.is_set();
        let mut watching = beating;
        for child in &mut self.children {
            let suspect = child.pid.filter(|_| child.stopped || (stuck && child.role == Role::Worker));
            child.silent = if suspect.is_some() { child.silent + 1 } else { 0 };
            watching |= suspect.is_some();
            if let Some(pid) = suspect.filter(|_| child.silent >= HUNG_AFTER_TICKS) {
                signal::send(pid, libc::SIGKILL);
            }
        }
        roster.keeper_asleep.set(!watching);
        self.next_tick = watching.then(|| now() + TICK);
    }

    fn end_children(&mut self, roles: &[Role]) {
        let pids: Vec<_> = roles.iter().filter_map(|&role| self.child(role).pid.take()).collect();
        pids.iter().for_each(|&pid| signal::send(pid, libc::SIGKILL));
        pids.into_iter().for_each(end);
    }

    /// Executes the binary that the controller holds open. If that fails, we carry on.
    fn upgrade(&mut self) {
        let roster = self.shared.roster;
        let path = format!("/proc/{}/fd/{}", self.child(Role::Controller).pid.unwrap_or(0), fixed::NEW_BINARY.0);
        // The worker goes first: it closes descriptors that it does not know.
        self.end_children(&[Role::Worker]);
        roster.faulted.set(false);
        let binary = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.end_children(&[Role::Controller, Role::Porter]);
        let errno = match binary {
            Ok(binary) => process::exec_file(Fd::of(&binary), &["weir", "keeper", self.shared.socket]),
            Err(errno) => errno,
        };
        roster.log.write(&format!("cannot upgrade: {errno}"));
    }
}

fn spawn(role: Role, shared: Shared, keeper: i32) -> netweir_sys::Result<i32> {
    let body = move || {
        // Before the check, so that a spare that takes over knows whom to wait for.
        shared.roster.set_pid(role, std::process::id().cast_signed());
        name_process(role.name());
        if role != Role::Spare {
            signal::Set::of(&[libc::SIGPIPE]).block_only();
        }
        let result = match role {
            Role::Spare => return stand_by(shared, keeper),
            _ if !process::follow(keeper, libc::SIGKILL) => return 1,
            Role::Worker => worker::run(shared),
            Role::Controller => controller::run(shared),
            _ => porter::run(),
        };
        result.map_or_else(
            |error| {
                shared.roster.log.write(&format!("{}: {error}", role.name()));
                1
            },
            |()| 0,
        )
    };
    match role {
        Role::Worker | Role::Spare => process::fork_sharing_descriptors(body),
        _ => process::fork(body),
    }
}

/// The spare's life: wait for the keeper's death, then be the keeper.
fn stand_by(shared: Shared, keeper: i32) -> i32 {
    process::outlive(keeper);
    let roster = shared.roster;
    // For a moment in an upgrade there are two spares.
    if !roster.succeed(keeper) {
        return 0;
    }
    for role in [Role::Worker, Role::Controller, Role::Porter] {
        let dying = Pid::from_raw(roster.pid(role).max(0))
            .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok());
        if let Some(dying) = dying {
            // Bounded, in case the number already names another process.
            Fd::of(&dying).poll(libc::POLLIN, 5000);
        }
    }
    roster.log.write("the keeper died; the spare takes its place");
    roster.faulted.set(false);
    roster.restarts.count();
    Keeper::new(shared).keep();
    0
}
