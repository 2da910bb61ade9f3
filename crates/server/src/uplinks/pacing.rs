//! Making a rate hold on the real link, where the queues are the sockets' buffers.

use netweir_sys::Fd;

/// The kernel's first receive buffer. Above it, autotuning follows what we read.
const DEFAULT_BUFFER: u64 = 128 << 10;
const SMALLEST_BUFFER: u64 = 8 << 10;
const SO_BUF_LOCK: i32 = 72;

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
        if let Some(size) = self.down.map(|rate| buffer(rate, 100)).filter(|&size| size < DEFAULT_BUFFER) {
            // A small first window. Unlocked, it keeps the full window scale and can grow.
            set_size(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, size / 2);
            set_size(socket, libc::SOL_SOCKET, SO_BUF_LOCK, 0);
        }
    }

    /// For a socket that faces the guest, so that its writes do not run far ahead of the rate.
    pub fn prepare_guest(self, socket: Fd) {
        if let Some(size) = self.up.map(|rate| buffer(rate, 50)).filter(|&size| size < DEFAULT_BUFFER) {
            set_size(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, size);
        }
    }
}
