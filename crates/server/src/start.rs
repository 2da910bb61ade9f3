//! Starting servers, and giving them guests.

use crate::fixed;
use crate::guests::command::describe;
use crate::policy::Policies;
use crate::roster::Roster;
use crate::state::State;
use netweir_control::protocol::{Joined, Request};
use netweir_control::{Client, Error, Policy, ServerSettings, Settings, registry};
use netweir_sys::process::{self, Status};
use netweir_sys::signal::Set;
use netweir_sys::{Fd, Result, mapping, passing};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags};
use rustix::process::{Resource, getrlimit, setrlimit};
use serde::de::IgnoredAny;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;

/// Two for each flow, and room for ports.
const MOST_DESCRIPTORS: u64 = 4 * crate::state::MOST_FLOWS as u64;

/// A guest's server, as the process that brought the guest sees it.
pub struct Running {
    pub client: Client,
    pub joined: Joined,
    /// Each message is a line for the user. It ends when the server has died, and
    /// the server remembers the guest at least until it is closed.
    pub notices: OwnedFd,
}

/// A shared server.
pub struct Reached {
    pub client: Client,
    /// If this call started it: as in [`Running`], but the server outlives it.
    pub notices: Option<OwnedFd>,
}

/// A guest that is ready to be served.
pub struct Arrival {
    pub settings: Settings,
    pub policy: Policy,
    pub descriptors: Vec<OwnedFd>,
}

fn failed(error: impl std::fmt::Display) -> String {
    format!("cannot start the server: {error}; `weir doctor` may say why")
}

/// Starts a private server for a guest, and waits until it serves.
pub fn start(settings: &ServerSettings, guest: Arrival) -> std::result::Result<Running, String> {
    let (listener, path) = registry::listen()?;
    // While we hold the second of these, the server waits for its guest.
    let started = launch(settings, listener, &path).and_then(|(client, _notices)| join(client, "/", guest));
    started.inspect_err(|_| drop(std::fs::remove_file(&path)))
}

/// Gives a server a guest, in or below the VIF at `path`.
pub fn join(client: Client, path: &str, guest: Arrival) -> std::result::Result<Running, String> {
    let (notices, theirs) = passing::pair().map_err(failed)?;
    let fds: Vec<_> = [&theirs].into_iter().chain(&guest.descriptors).map(AsFd::as_fd).collect();
    match client.ask_with(Request::Join { settings: guest.settings, path: path.into(), policy: guest.policy }, &fds) {
        Ok(joined) => Ok(Running { client, joined, notices }),
        Err(Error::Refused(message)) => Err(message),
        Err(error) => Err(failed(error)),
    }
}

/// Reaches the shared server at `socket`, which every user may connect to, or else the user's own.
/// If none runs, it starts one and calls `prepare`; if that fails, the server is stopped again.
/// Of several that call this at once, one starts the server and the others wait for `prepare`.
pub fn reach_shared(
    socket: Option<&Path>,
    prepare: impl FnOnce(&Client) -> std::result::Result<(), String>,
) -> std::result::Result<Reached, String> {
    let own = || registry::shared_socket();
    let path = socket.map_or_else(own, |socket| std::path::absolute(socket).map_err(failed))?;
    let unusable = |error: std::io::Error| {
        format!(
            "cannot listen on {}: {}; name a socket in a directory that you can write",
            path.display(),
            describe(error)
        )
    };
    if path.to_str().is_none() || path.symlink_metadata().is_ok_and(|data| !data.file_type().is_socket()) {
        return Err(format!("{} is not a socket's path; remove what is there, or name another", path.display()));
    }
    let mut options = File::options();
    options.write(true).create(true).truncate(false).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let lock = options.open(path.with_added_extension("lock")).map_err(unusable)?;
    lock.lock().map_err(unusable)?;
    match Client::open(&path).and_then(|client| client.ask::<IgnoredAny>(Request::Status).map(|_| client)) {
        Ok(client) => return Ok(Reached { client, notices: None }),
        Err(Error::Gone) => {}
        Err(error) => return Err(format!("{}: {error}", path.display())),
    }
    if crate::guests::is_inside() {
        return Err(
            "a guest cannot start the shared server; run this outside `weir run`, or use a VIF below $WEIR_VIF".into(),
        );
    }
    let listener = registry::listen_at(&path, if socket.is_some() { 0o666 } else { 0o600 }).map_err(unusable)?;
    let settings = ServerSettings { name: "shared".into(), shared: true, ..ServerSettings::default() };
    let (client, notices) = launch(&settings, listener, &path)?;
    match client.ask::<IgnoredAny>(Request::Status).map_err(failed).and_then(|_| prepare(&client)) {
        Ok(()) => Ok(Reached { client, notices: Some(notices) }),
        Err(error) => {
            let _ = client.ask::<()>(Request::Stop);
            Err(error)
        }
    }
}

/// Starts a server in a session of its own.
fn launch(
    settings: &ServerSettings,
    listener: UnixListener,
    path: &Path,
) -> std::result::Result<(Client, OwnedFd), String> {
    let client = Client::open(path).map_err(failed)?;
    let (notices, their_notices) = passing::pair().map_err(failed)?;
    let mut table = vec![(fixed::CONTROL, listener.into()), (fixed::NOTICES, their_notices)];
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
    match process::wait(child.map_err(failed)?, 0) {
        Some((_, Status::Exited(errno @ 1..))) => Err(failed(std::io::Error::from_raw_os_error(errno))),
        _ => Ok((client, notices)),
    }
}

/// Makes this process's descriptor table a server's, with nothing of the caller's
/// left in it. Returns our own binary.
fn fill_table(settings: &ServerSettings, mut table: Vec<(Fd, OwnedFd)>) -> Result<Fd> {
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
        (fixed::STATE, new_state()?),
        (fixed::POLICY, mapping::create::<Policies>("weir-policy")?),
        (fixed::ROSTER, mapping::create::<Roster>("weir-roster")?),
        (fixed::POOL, crate::guards::new_pool()?),
        (fixed::SETTINGS, sealed(settings)?),
        (fixed::EPOLL, epoll::create(epoll::CreateFlags::empty())?),
        (fixed::SIGNALS, rustix::io::dup(signals)?),
        (fixed::DOORBELL, eventfd(0, EventfdFlags::NONBLOCK)?),
        (fixed::WORKER_BELL, eventfd(0, EventfdFlags::NONBLOCK)?),
        (fixed::CONTROLLER_BELL, eventfd(0, EventfdFlags::NONBLOCK)?),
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

fn new_state() -> Result<OwnedFd> {
    let file = mapping::create::<State>("weir-state")?;
    let state: &State = mapping::map(Fd::of(&file))?;
    state.stamp();

    Ok(file)
}

fn sealed(settings: &ServerSettings) -> Result<OwnedFd> {
    let file = rustix::fs::memfd_create("weir-settings", MemfdFlags::ALLOW_SEALING)?;
    rustix::io::write(&file, &serde_json::to_vec(settings).map_err(|_| netweir_sys::Errno::INVAL)?)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}
