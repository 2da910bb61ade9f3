//! What the caller gave us and Rust's runtime changes before `main`: it ignores
//! `SIGPIPE` and opens `/dev/null` on closed standard descriptors. A wrapped
//! command must get the originals.

use crate::signal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];
static IGNORED: [(i32, AtomicBool); 2] =
    [(libc::SIGPIPE, AtomicBool::new(false)), (libc::SIGCHLD, AtomicBool::new(false))];

#[used]
// SAFETY: the C runtime calls each pointer in this section once, before `main`.
#[unsafe(link_section = ".init_array")]
static RECORD: extern "C" fn() = record;

extern "C" fn record() {
    for (fd, closed) in (0..).zip(&CLOSED) {
        closed.store(!crate::Fd(fd).is_open(), Relaxed);
    }
    for (number, ignored) in &IGNORED {
        ignored.store(signal::is_ignored(*number), Relaxed);
    }
}

/// Puts back what the process started with. Call it just before `exec`.
pub fn restore() {
    for (fd, closed) in (0..).zip(&CLOSED) {
        if closed.load(Relaxed) {
            crate::close_range(fd, fd);
        }
    }
    for (number, ignored) in &IGNORED {
        signal::ignore(*number, ignored.load(Relaxed));
    }
}

/// The descriptors beyond the standard three that stay open on `exec`, unlike those that we open ourselves.
pub fn descriptors() -> Vec<crate::Fd> {
    let all = crate::procfs::numbers_in("/proc/self/fd").map(crate::Fd);
    all.filter(|&fd| fd.0 > 2 && rustix::io::fcntl_getfd(fd).is_ok_and(|flags| flags.is_empty())).collect()
}
