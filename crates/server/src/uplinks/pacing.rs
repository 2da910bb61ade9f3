//! Sizing sockets' buffers, which are the queues of the real link: so that a rate holds
//! there too, and so that bulk data stays in the processor's cache.

use netweir_sys::{Fd, TcpInfo};
use std::cell::Cell;
use std::ops::Range;

/// The kernel's first receive buffer. Above it, autotuning follows what we read.
const DEFAULT_BUFFER: u64 = 128 << 10;
/// Below this, the link carries more than the payload accounts for.
const SMALLEST_BUFFER: u64 = 8 << 10;
const SO_BUF_LOCK: i32 = 72;
const RECEIVE_LOCK: u64 = 2;
/// A small window that has failed this often to keep up with the rate is left to grow.
const DRY_TURNS: u8 = 8;

/// For a peer this near, in microseconds, the buffer is enough for any speed that we reach.
const NEAR: u32 = 100;
const NEAR_BUFFER: u64 = 384 << 10;
/// A round trip that shows a queue on the way, and so needs a window that can grow.
const QUEUED: u32 = 5000;
/// A stream is looked at once it has brought this much, and again at this interval.
const FIRST_LOOK: u64 = 64 << 10;
const LOOK_EVERY: u64 = 16 << 20;

/// How a stream's turn ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// The socket ran out before the budget did.
    Dry,
    /// The budget ran out, and many other flows wait for theirs.
    Crowded,
    Full,
}

/// The ceilings that a stream passes, in bits per second.
#[derive(Clone, Copy)]
pub struct Pacing {
    pub up: Option<u64>,
    pub down: Option<u64>,
}

/// What a rate carries in `milliseconds`, as a buffer size.
fn buffer(rate: u64, milliseconds: u64) -> u64 {
    (rate / 8000 * milliseconds).max(SMALLEST_BUFFER)
}

fn set_size(socket: Fd, level: i32, name: i32, size: u64) {
    let _ = socket.set(level, name, &i32::try_from(size).unwrap_or(i32::MAX));
}

impl Pacing {
    /// For a host socket, before it connects or listens.
    pub fn prepare_host(self, socket: Fd) {
        if let Some(rate) = self.up {
            // Bytes that pile up while the peer stalls must not leave in a burst afterwards.
            set_size(socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, buffer(rate, 20));
            let _ = socket.set(libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, &(rate / 8));
        }
        if let Some(size) = self.small_window() {
            // A small first window. Unlocked, it keeps the full window scale and can grow.
            set_size(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, size / 2);
            set_size(socket, libc::SOL_SOCKET, SO_BUF_LOCK, 0);
        }
    }

    /// For a host socket from which the stream's bytes `read` have just been read.
    ///
    /// The kernel lets a window grow far beyond need. Under a rate, that growth would
    /// cross the link on top of the rate, so it is allowed only while the socket runs dry.
    pub fn tune_window(self, socket: Fd, read: Range<u64>, turn: Turn, dry_turns: &Cell<u8>) {
        let lock = |locked| set_size(socket, libc::SOL_SOCKET, SO_BUF_LOCK, if locked { RECEIVE_LOCK } else { 0 });
        let small = self.small_window().is_some();
        if self.down.is_none() {
            let is = |test: fn(&TcpInfo) -> bool| socket.tcp_info().is_ok_and(|info| test(&info));
            if read.contains(&FIRST_LOOK) && is(|info| info.rtt_us < NEAR) {
                set_size(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, NEAR_BUFFER / 2);
            } else if read.start / LOOK_EVERY != read.end / LOOK_EVERY && is(|info| info.receiver_rtt_us > QUEUED) {
                lock(false);
            }
        } else if (small && read.contains(&0)) || turn == Turn::Crowded {
            dry_turns.set(0);
            lock(true);
        } else if turn == Turn::Dry && read.end > 0 {
            let before = dry_turns.replace(dry_turns.get().saturating_add(1));
            if before == if small { DRY_TURNS } else { 0 } {
                lock(false);
            }
        }
    }

    fn small_window(self) -> Option<u64> {
        self.down.map(|rate| buffer(rate, 100)).filter(|&size| size < DEFAULT_BUFFER)
    }

    /// For a socket that faces the guest, so that its writes do not run far ahead of the rate.
    pub fn prepare_guest(self, socket: Fd) {
        if let Some(size) = self.up.map(|rate| buffer(rate, 50)).filter(|&size| size < DEFAULT_BUFFER) {
            set_size(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, size);
        }
    }
}
