//! The monotonic clock in seconds, which unlike `Instant` can be passed between processes.

use rustix::time::{ClockId, Timespec, clock_gettime};
use std::time::Duration;

pub fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The time left until `deadline`, unless it has passed.
pub fn left(deadline: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(deadline - now()).ok().filter(|left| !left.is_zero())
}

/// [`left`], as `poll` and `epoll` take it.
pub fn timeout(deadline: f64) -> Option<Timespec> {
    left(deadline)?.try_into().ok()
}

pub fn sleep_until(deadline: f64) {
    std::thread::sleep(left(deadline).unwrap_or_default());
}

pub fn sleep(seconds: f64) {
    sleep_until(now() + seconds);
}
