//! Netweir's plug-in interface, version 1, for Rust on `wasm32-unknown-unknown`.
//!
//! Implement [`Viflet`] or [`Service`] in a `cdylib`, and name the type in [`viflet!`] or [`service!`]. A panic ends
//! the plug-in, with its message as the reason. So does a call that is for another kind of plug-in.

mod exports;
mod host;
mod packet;
pub mod settings;

#[doc(hidden)]
pub use exports::start;
pub use exports::{Service, Viflet, Work};
pub use packet::{Address, Direction, Info, Packet};

use std::num::NonZeroU32;
use std::ops::{Add, Sub};
use std::time::Duration;

/// Writes a line of at most 160 bytes to the plug-in's log.
pub fn log(text: &str) {
    host::log(text);
}

/// Ends the plug-in. In `start`, it refuses the settings.
pub fn fail(reason: &str) -> ! {
    host::fail(reason)
}

/// The Internet checksum. Store it with `to_be_bytes`.
pub fn checksum(bytes: &[u8]) -> u16 {
    host::checksum(bytes) as u16
}

/// A time on the host's clock, which never goes back, and stands still during a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Time {
    pub nanoseconds: u64,
}

impl Time {
    #[inline]
    pub fn now() -> Self {
        Self { nanoseconds: host::now() }
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        let span = span.as_secs().saturating_mul(1_000_000_000).saturating_add(span.subsec_nanos().into());
        Self { nanoseconds: self.nanoseconds.saturating_add(span) }
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is later.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanoseconds.saturating_sub(earlier.nanoseconds))
    }
}

/// One of the timers 0 to 15.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Timer(pub u32);

impl Timer {
    /// It comes once, 100 µs from now at the earliest.
    pub fn set(self, time: Time) {
        host::set_timer(self.0, time.nanoseconds.max(1));
    }

    pub fn cancel(self) {
        host::set_timer(self.0, 0);
    }
}

/// One of 16 numbers that the server shows beside the plug-in.
#[derive(Clone, Copy, Debug)]
pub struct Counter(u32);

impl Counter {
    /// A name has up to 32 letters, digits or `_`.
    pub fn new(name: &str) -> Self {
        Self(host::counter(name))
    }

    #[inline]
    pub fn add(self, amount: i64) {
        host::count(self.0, amount);
    }
}

/// One of 64 tests of a packet, which the host applies.
#[derive(Clone, Copy, Debug)]
pub struct Classifier(u32);

impl Classifier {
    /// Only in `start`. The text is like `tcp dst port 443`; the host refuses one that it cannot read.
    pub fn new(text: &str) -> Self {
        Self(host::classifier(text))
    }

    #[inline]
    pub fn matches(self, packet: &Packet) -> bool {
        host::matches(packet.number(), self.0) != 0
    }
}

/// A TCP service's connection. Forget it after its last event or [`abort`](Self::abort): its number is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Connection(NonZeroU32);

impl Connection {
    /// How many a service may have.
    pub const MOST: usize = 1024;

    /// One can send on it at once. `None` if the service has [`MOST`](Self::MOST) already.
    pub fn connect(address: &Address) -> Option<Self> {
        NonZeroU32::new(host::connect(address)).map(Self)
    }

    /// Below [`MOST`](Self::MOST), for a table of connections.
    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }

    #[inline]
    pub fn send(self, packet: Packet) {
        host::send_on(packet.give_up(), self.0.get());
    }

    /// Ends our half, after all that was sent.
    pub fn finish(self) {
        host::finish(self.0.get());
    }

    /// Resets it. No event follows.
    pub fn abort(self) {
        host::abort(self.0.get());
    }
}

/// What has happened to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A client has come.
    Accepted,
    /// A [`Connection::connect`] has succeeded.
    Connected,
    /// The peer has ended its half. Ours stays open until [`Connection::finish`].
    Ended,
    /// All that was sent has gone to the kernel: time to send more of a long answer.
    Drained,
    /// Both halves have ended. It is the last event.
    Closed,
    /// It was reset, refused or timed out. It is the last event.
    Failed,
}

impl Event {
    #[doc(hidden)]
    #[inline]
    pub fn from_number(kind: u32) -> Option<Self> {
        Some(match kind {
            1 => Self::Accepted,
            2 => Self::Connected,
            3 => Self::Ended,
            4 => Self::Drained,
            5 => Self::Closed,
            6 => Self::Failed,
            _ => return None,
        })
    }
}
