//! Sizing sockets' buffers, which are the queues of the real link: so that a rate holds
//! there too, and so that bulk data stays in the processor's cache.

use netweir_sys::{Fd, TcpInfo};
use netweir_tree::{MILLISECOND, Path};
use std::cell::Cell;
use std::ops::Range;
use zerocopy::FromBytes;

/// The kernel's first receive buffer. Above it, autotuning follows what we read.
const DEFAULT_BUFFER: u64 = 128 << 10;
/// Below this, the link carries more than the payload accounts for.
const SMALLEST_BUFFER: u64 = 8 << 10;
/// For a first window of ten packets.
const BACKGROUND_BUFFER: u64 = 30_000;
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

/// What the tree asks of a stream's sockets. The default asks nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct Pacing {
    /// The ceilings that it passes, in bits per second, or zero.
    up: u64,
    down: u64,
    /// The receive buffer of the socket that faces the guest, so that the guest's writes do not
    /// run far ahead of the rate. Zero leaves it to the kernel.
    pub guest_buffer: u64,
    /// By direction: how far the real link's round trip may rise, or zero.
    pub background: [u64; 2],
}

/// What a rate carries in `milliseconds`, as a buffer size.
fn buffer(rate: u64, milliseconds: u64) -> u64 {
    (rate / 8000 * milliseconds).max(SMALLEST_BUFFER)
}

fn set_size(socket: Fd, level: i32, name: i32, size: u64) {
    let _ = socket.set(level, name, &i32::try_from(size).unwrap_or(i32::MAX));
}

fn lock_window(socket: Fd, locked: bool) {
    set_size(socket, libc::SOL_SOCKET, SO_BUF_LOCK, if locked { RECEIVE_LOCK } else { 0 });
}

fn clamp_window(socket: Fd, window: Option<u64>) {
    set_size(socket, libc::SOL_TCP, libc::TCP_WINDOW_CLAMP, window.unwrap_or(u64::MAX).min(1 << 30));
}

/// For a socket that has not connected. Unlocked, it keeps the full window scale and can grow.
pub fn set_first_window(socket: Fd, size: u64) {
    set_size(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, if size == 0 { DEFAULT_BUFFER } else { size } / 2);
    lock_window(socket, false);
}

impl Pacing {
    pub fn new([up, down]: [Path; 2]) -> Pacing {
        // An emulated link needs a window for its round trip, and its queue must be able to fill.
        let span = 50 + (up.delay + down.delay) / MILLISECOND;
        let guest_buffer = up.rate.filter(|_| !up.has_queue).map(|rate| 2 * buffer(rate, span));
        Pacing {
            up: up.rate.unwrap_or(0),
            down: down.rate.unwrap_or(0),
            guest_buffer: guest_buffer.filter(|&size| size < 2 * DEFAULT_BUFFER).unwrap_or(0),
            background: [up, down].map(|path| path.background.unwrap_or(0)),
        }
    }

    /// What holds once the host socket is prepared, while there is none for the guest.
    pub fn on_host_only(self) -> Pacing {
        Pacing { guest_buffer: 0, ..self }
    }

    /// Whether the host socket takes only a little at a time.
    pub fn bounds_unsent(self) -> bool {
        self.up != 0 || self.background[0] != 0
    }

    fn pace(self, socket: Fd) {
        // Bytes that pile up while the peer stalls must not leave in a burst afterwards.
        let (unsent, rate) = if self.up == 0 { (0, u64::MAX) } else { (buffer(self.up, 20), self.up / 8) };
        set_size(socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, unsent);
        let _ = socket.set(libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, &rate);
    }

    /// For a host socket, before it connects or listens.
    pub fn prepare_host(self, socket: Fd) {
        if self.up != 0 {
            self.pace(socket);
        }
        if let Some(size) = self.small_window() {
            set_first_window(socket, size);
        }
    }

    /// For a connected host socket that was set up for `before`.
    pub fn adjust_host(self, before: Pacing, socket: Fd, dry_turns: &Cell<u8>) {
        if (self.up, self.background[0]) != (before.up, before.background[0]) {
            self.pace(socket);
        }

        if (self.down, self.background) != (before.down, before.background) {
            dry_turns.set(0);
            lock_window(socket, self.down != 0);
            // A buffer that has grown for a higher rate would otherwise let the peer go on at that rate until it is full.
            if self.down != 0
                && socket.get::<u32>(libc::SOL_SOCKET, libc::SO_RCVBUF).is_ok_and(|size| u64::from(size) > self.clamp())
            {
                clamp_window(socket, Some(self.clamp()));
            } else if before.down != 0 || before.background[1] != 0 {
                clamp_window(socket, None);
            }
        }
    }

    /// For a connected socket that faces the guest. What it has offered cannot be taken back,
    /// so its buffer is only ever kept or let go.
    pub fn adjust_guest(self, before: Pacing, socket: Fd) {
        if self.guest_buffer != before.guest_buffer {
            lock_window(socket, self.guest_buffer != 0 && !(1..self.guest_buffer).contains(&before.guest_buffer));
        }
    }

    /// Keeps a background download to so many bytes in flight.
    pub fn limit_download(socket: Fd, window: u64) {
        set_size(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, (2 * window).max(DEFAULT_BUFFER));
        clamp_window(socket, Some(window));
    }

    /// Keeps a background upload to so many bytes a second. If the link slows down suddenly, the
    /// send buffer stops it at little more than `window`, before any round trip shows the queue.
    pub fn limit_upload(self, socket: Fd, pace: u64, window: u64) {
        set_size(socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, (window / 4).max(SMALLEST_BUFFER));
        // The kernel doubles this, and asks for more when a third of the result is free.
        set_size(socket, libc::SOL_SOCKET, libc::SO_SNDBUF, window * 3 / 4);
        let pace = if self.up == 0 { pace } else { pace.min(self.up / 8) };
        let _ = socket.set(libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, &pace);
    }

    /// For a host socket from which the stream's bytes `read` have just been read.
    ///
    /// The kernel lets a window grow far beyond need. Under a rate, that growth would
    /// cross the link on top of the rate, so it is allowed only while the socket runs dry.
    pub fn tune_window(self, socket: Fd, read: Range<u64>, turn: Turn, dry_turns: &Cell<u8>) {
        let lock = |locked| lock_window(socket, locked);
        let small = self.small_window().is_some();
        if self.down == 0 {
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
                if socket.get::<u32>(libc::SOL_TCP, libc::TCP_WINDOW_CLAMP).map(u64::from) == Ok(self.clamp()) {
                    clamp_window(socket, None);
                }
            }
        }
    }

    /// For a download whose rate is lowered while it runs.
    fn clamp(self) -> u64 {
        2 * buffer(self.down, 100)
    }

    fn small_window(self) -> Option<u64> {
        let for_rate = (self.down != 0).then(|| buffer(self.down, 100)).filter(|&size| size < DEFAULT_BUFFER);
        for_rate.into_iter().chain((self.background[1] != 0).then_some(BACKGROUND_BUFFER)).min()
    }
}
