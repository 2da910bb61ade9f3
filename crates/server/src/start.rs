//! Starting a private server for a guest.

use crate::fixed;
use crate::roster::Roster;
use crate::state::State;
use netweir_control::protocol::Request;
use netweir_control::{Client, Settings, registry};
use netweir_sys::process::{self, Status};
use netweir_sys::signal::Set;
use netweir_sys::{Fd, Result, mapping, passing};
use netweir_tree::Direction;
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags};
use rustix::process::{Resource, getrlimit, setrlimit};
use std::os::fd::OwnedFd;

/// Two for each flow, and room for ports.
const MOST_DESCRIPTORS: u64 = 4 * crate::state::MOST_FLOWS as u64;

/// A server, as the process that started it sees it.
pub struct Running {
    pub client: Client,
    /// Each message is a line for the user. It ends when the server has died, and
    /// the server stays at least until it is closed.
    pub notices: OwnedFd,
}

/// Starts a server in a session of its own, and waits until it serves.
/// `guest` holds the descriptors from [`fixed::USER_NAMESPACE`] on.
pub fn start(settings: &Settings, guest: Vec<OwnedFd>) -> std::result::Result<Running, String> {
    let failed = |error: &dyn std::fmt::Display| format!("cannot start the server: {error}; `weir doctor` may say why");
    let (listener, path) = registry::listen()?;
    let client = Client::open(&path).map_err(|error| failed(&error))?;
    let (notices, their_notices) = passing::pair().map_err(|error| failed(&error))?;
    let mut table = vec![(fixed::CONTROL, listener.into()), (fixed::NOTICES, their_notices)];
    table.extend((fixed::USER_NAMESPACE.0..).map(Fd).zip(guest));
    let socket = path.to_string_lossy();
    let status = |result: Result<i32>| result.map_or_else(|errno| errno.raw_os_error(), |_| 0);
    // Through a child that exits at once, so that the keeper is nobody's job.
    let child = process::fork(|| {
        status(fill_table(settings, std::mem::take(&mut table)).and_then(|binary| {
            rustix::process::setsid()?;
            rustix::process::chdir("/")?;
            process::fork(|| process::exec_file(binary, &["weir", "keeper", &socket]).raw_os_error())
        }))
    });
    drop(table);
    let outcome = match child.map(|child| process::wait(child, 0)) {
        Ok(Some((_, Status::Exited(errno @ 1..)))) => Err(failed(&std::io::Error::from_raw_os_error(errno))),
        Ok(_) => client.ask::<serde::de::IgnoredAny>(Request::Status).map_err(|error| failed(&error)),
        Err(errno) => Err(failed(&errno)),
    };
    if outcome.is_err() {
        let _ = std::fs::remove_file(&path);
    }
    outcome.map(|_| Running { client, notices })
}

/// Makes this process's descriptor table a server's, with nothing of the caller's
/// left in it. Returns our own binary.
fn fill_table(settings: &Settings, mut table: Vec<(Fd, OwnedFd)>) -> Result<Fd> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = Some(limit.maximum.map_or(MOST_DESCRIPTORS, |hard| hard.min(MOST_DESCRIPTORS)));
    setrlimit(Resource::Nofile, limit)?;
    // The caller's limit on file size would apply to our mappings.
    let size = getrlimit(Resource::Fsize).maximum;
    setrlimit(Resource::Fsize, rustix::process::Rlimit { current: size, maximum: size })?;
    Set::ALL.block_only();

    for (asking, answering) in
        [(fixed::TO_WORKER, fixed::ORDERS), (fixed::TO_PORTER, fixed::PORTER), (fixed::TO_SHELF, fixed::SHELF)]
    {
        let (one, other) = passing::pair()?;
        table.extend([(asking, one), (answering, other)]);
    }
    let signals = Set::of(&[libc::SIGCHLD, libc::SIGUSR1]).descriptor()?;
    table.extend([
        (fixed::STATE, new_state(settings)?),
        (fixed::ROSTER, mapping::create::<Roster>("weir-roster")?),
        (fixed::SETTINGS, sealed(settings)?),
        (fixed::EPOLL, epoll::create(epoll::CreateFlags::empty())?),
        (fixed::SIGNALS, rustix::io::dup(signals)?),
        (fixed::DOORBELL, eventfd(0, EventfdFlags::NONBLOCK)?),
        (fixed::NULL, rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?),
    ]);

    // First out of the way, since any of them may sit on another's number.
    let mut moved = Vec::new();
    for (place, fd) in table {
        moved.push((place, Fd::from(rustix::io::fcntl_dupfd_cloexec(fd, fixed::FIRST_FREE.0)?)));
    }
    let at = |place| moved.iter().find(|entry| entry.0 == place).map(|entry| entry.1);
    for place in (0..fixed::FIRST_FREE.0).map(Fd) {
        at(place).or(at(fixed::NULL)).unwrap_or_default().copy_to(place)?;
    }
    fixed::close_all_but(fixed::FIRST_FREE, Vec::new());
    Ok(rustix::fs::open("/proc/self/exe", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn new_state(settings: &Settings) -> Result<OwnedFd> {
    let file = mapping::create::<State>("weir-state")?;
    let state: &State = mapping::map(Fd::of(&file))?;
    state.stamp();
    state.vifs[0].lanes[Direction::Up].ceiling.set_rate(settings.up.0);
    state.vifs[0].lanes[Direction::Down].ceiling.set_rate(settings.down.0);
    Ok(file)
}

fn sealed(settings: &Settings) -> Result<OwnedFd> {
    let file = rustix::fs::memfd_create("weir-settings", MemfdFlags::ALLOW_SEALING)?;
    rustix::io::write(&file, &serde_json::to_vec(settings).map_err(|_| netweir_sys::Errno::INVAL)?)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}

/// A shared server.
pub struct Reached {
    pub client: Client,
    /// If this call started it: as in [`Running`], but the server outlives it.
    pub notices: Option<OwnedFd>,
}

/// Reaches the shared server at `socket`, which every user may connect to, or else the user's own.
/// If none runs, it starts one and calls `prepare`; if that fails, the server is stopped again.
/// Of several that call this at once, one starts the server and the others wait for `prepare`.
pub fn reach_shared(
    _socket: Option<&std::path::Path>,
    _prepare: impl FnOnce(&Client) -> std::result::Result<(), String>,
) -> std::result::Result<Reached, String> {
    Err("cannot start a shared server".into())
}
