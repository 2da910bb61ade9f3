//! The process that writes a capture.
//!
//! It is apart from `weir`, in a session of its own, so that a slow disk holds nothing else up and
//! `kill -9` of `weir` or its group leaves a finished file. If it is killed itself, `weir` mends the file.

use super::Plan;
use super::destination::Destination;
use super::recorder::Recorder;
use super::sink::Sink;
use super::tap::Tap;
use netweir_control::Client;
use netweir_control::protocol::Request;
use netweir_server::guests::command::describe;
use netweir_sys::process::{self, Status};
use netweir_sys::signal::Set;
use netweir_sys::{Fd, mapping};
use rustix::fs::OFlags;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A tenth of a second at 5 Gbit/s.
const RING_SIZE: usize = 64 << 20;

pub struct Writer {
    pid: i32,
    /// The writer stops when this is closed, and closes it when it has stopped.
    pub channel: UnixStream,
    /// The VIF, as listings spell it.
    pub path: String,
    destination: Destination,
    /// A pipe's flags, which whoever gave it to us shares.
    flags: OFlags,
    whole: &'static AtomicU64,
    /// The writer removes the key log, unless it is killed.
    _plan: Option<Plan>,
}

fn failed(error: impl Into<std::io::Error>) -> String {
    format!("cannot start the capture: {}; raise `ulimit -n` or `ulimit -u`", describe(error))
}

impl Writer {
    /// The capture is in force when this returns. SIGCHLD must not be ignored.
    pub fn start(
        client: &Client,
        request: Request,
        mut destination: Destination,
        plan: Plan,
    ) -> Result<Writer, String> {
        let tap = Tap::open(client, request, RING_SIZE, None)?;
        let (channel, orders) = UnixStream::pair().map_err(failed)?;
        let whole: &AtomicU64 = mapping::create::<AtomicU64>("weir-capture")
            .and_then(|file| mapping::map(Fd::of(&file)))
            .map_err(failed)?;
        let flags = rustix::fs::fcntl_getfl(&destination.file).map_err(failed)?;
        destination.begin(plan.keys.is_some())?;
        if destination.is_regular {
            let size = rustix::fs::seek(&destination.file, rustix::fs::SeekFrom::End(0));
            whole.store(size.map_err(failed)?, Relaxed);
        } else {
            rustix::fs::fcntl_setfl(&destination.file, flags | OFlags::NONBLOCK).map_err(failed)?;
        }
        let (path, mut plan) = (tap.path.clone(), Some(plan));
        let pid = process::fork(|| {
            let (Some(plan), orders) = (plan.take(), Fd::of(&orders)) else { return 1 };
            let keys = plan.keys.as_ref().map(|keys| Fd::of(&keys.file));
            detach([Fd(2), orders, Fd::of(&tap.socket), Fd::of(&destination.file)].into_iter().chain(keys).collect());
            Recorder::new(tap, Sink::new(&destination, orders, whole), orders, plan).run();
            0
        });
        Ok(Writer { pid: pid.map_err(failed)?, channel, path, destination, flags, whole, _plan: plan })
    }

    /// Ends the capture, and waits until it has been written.
    pub fn finish(self) -> Result<(), String> {
        let _ = self.channel.shutdown(Shutdown::Write);
        let (status, Destination { file, name, is_regular, .. }) = (process::wait(self.pid, 0), &self.destination);
        let _ = rustix::fs::fcntl_setfl(file, self.flags);
        if let Some((_, Status::Exited(0))) = status {
            return Ok(());
        }
        if *is_regular {
            let _ = file.set_len(self.whole.load(Relaxed));
        }
        Err(format!("the capture's writer was killed, so {name} ends early; capture again"))
    }
}

/// Leaves behind `weir`'s name, its signals and all its other descriptors.
fn detach(mut kept: Vec<Fd>) {
    Set::ALL.block_only();
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"capture-writer");
    kept.sort();
    let mut first = 0;
    for fd in kept {
        netweir_sys::close_range(first, fd.0 - 1);
        first = fd.0 + 1;
    }
    netweir_sys::close_range(first, i32::MAX);
}
