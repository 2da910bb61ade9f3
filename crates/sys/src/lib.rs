//! System calls behind safe types. All of Netweir's `unsafe` is in this crate, but for loading a plug-in's code.
//!
//! Only what `rustix` lacks, or what the worker counts, is here. Netweir's
//! processes have one thread each; [`process::fork`] and [`calls`] rely on it.
//! Only the worker, `weir mount` and `weir script` have more, and then never call it.
#![allow(unsafe_code)]
// Kernel structures mix signed and unsigned fields of several widths.
#![allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]

pub mod address;
pub mod datagram;
pub mod ebpf;
pub mod epoll;
pub mod ethtool;
mod fd;
pub mod inherited;
pub mod mapping;
pub mod notify;
pub mod packet;
pub mod passing;
pub mod pcap;
pub mod pool;
pub mod process;
pub mod procfs;
pub mod scatter;
pub mod shared;
pub mod signal;
mod socket;
pub mod spool;
mod tcp;
pub mod tray;
pub mod users;

pub use fd::{Fd, calls, close_range, pipe, splice};
pub use rustix::io::{Errno, Result};
pub use tcp::TcpInfo;

/// Nanoseconds on a clock that all processes share and that never goes back.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Nanoseconds that this thread has run. Unlike [`now`], it costs a system call.
pub fn cpu_time() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// What is left until a time on that clock, for `poll`.
pub fn time_until(time: u64) -> rustix::time::Timespec {
    let left = time.saturating_sub(now());
    rustix::time::Timespec { tv_sec: (left / 1_000_000_000) as _, tv_nsec: (left % 1_000_000_000) as _ }
}
