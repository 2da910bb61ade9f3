//! The client's end of a capture or a diversion: a ring that the worker fills, and a socket to be woken by.

use netweir_control::Client;
use netweir_control::protocol::{Changed, Request};
use netweir_ring::Ring;
use netweir_server::guests::command::describe;
use netweir_sys::{Errno, Fd, signal};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// A worker may die between writing and waking, so a reader sleeps for no more milliseconds than this.
pub const LONGEST_SLEEP: u16 = 200;

pub struct Tap {
    pub ring: Ring,
    pub socket: UnixStream,
    /// The VIF, as listings spell it.
    pub path: String,
}

fn failed(error: impl Into<std::io::Error>) -> String {
    format!("cannot make a buffer for packets: {}; raise `ulimit -n`, `-v` or `-f`", describe(error))
}

pub fn ring(size: usize) -> Result<(Ring, OwnedFd), String> {
    // A low limit on file size is to be an error, not our death.
    signal::ignore(libc::SIGXFSZ, true);
    Ring::create(size).map_err(failed)
}

impl Tap {
    /// `way_back` is a diversion's second ring.
    pub fn open(client: &Client, request: Request, size: usize, way_back: Option<OwnedFd>) -> Result<Tap, String> {
        let (ring, file) = ring(size)?;
        let (socket, theirs) = UnixStream::pair().map_err(failed)?;
        let fds = [Some(file.as_fd()), way_back.as_ref().map(AsFd::as_fd), Some(theirs.as_fd())];
        let fds: Vec<_> = fds.into_iter().flatten().collect();
        let changed: Changed = client.ask_with(request, &fds).map_err(|error| error.to_string())?;
        changed.warnings.iter().for_each(|warning| crate::output::say(warning));
        Ok(Tap { ring, socket, path: changed.path })
    }

    /// Takes the wake-ups that wait. False if the server has closed its end.
    pub fn is_open(&self) -> bool {
        match Fd::of(&self.socket).receive(&mut [0; 256], libc::MSG_DONTWAIT) {
            Ok(size) => size > 0,
            Err(errno) => errno == Errno::AGAIN,
        }
    }

    pub fn wake_worker(&self) {
        let _ = Fd::of(&self.socket).send(&[0], libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    }
}

/// Waits until one of these descriptors has its events or has failed, and tells which. `None` is passed over.
pub fn wait<const N: usize>(wanted: [(Option<Fd>, PollFlags); N], milliseconds: u16) -> [bool; N] {
    let present = wanted.iter().filter_map(|(fd, events)| Some(PollFd::new(fd.as_ref()?, *events)));
    let mut entries: Vec<_> = present.collect();
    let time = Timespec::try_from(Duration::from_millis(milliseconds.into())).ok();
    let _ = rustix::event::poll(&mut entries, time.as_ref());
    let mut results = entries.iter().map(|entry| !entry.revents().is_empty());
    wanted.map(|(fd, _)| fd.is_some() && results.next() == Some(true))
}
