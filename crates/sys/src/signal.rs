//! Signals, taken as data. Netweir installs no handlers.

use crate::fd::check;
use crate::{Fd, Result};

/// A set of signals in the kernel's layout.
#[derive(Clone, Copy)]
pub struct Set(u64);

impl Set {
    pub const ALL: Set = Set(u64::MAX);

    pub fn of(numbers: &[i32]) -> Set {
        Set(numbers.iter().filter(|n| (1..=64).contains(*n)).fold(0, |set, n| set | 1 << (n - 1)))
    }

    /// Blocks exactly these signals, and returns those that were blocked.
    pub fn block_only(self) -> Set {
        self.mask(libc::SIG_SETMASK)
    }

    fn mask(self, how: i32) -> Set {
        let mut old = 0u64;
        // SAFETY: both sets are the 8 bytes stated.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const self.0, &raw mut old, 8usize) };
        Set(old)
    }

    /// A non-blocking descriptor from which each process reads its own blocked signals.
    pub fn descriptor(self) -> Result<Fd> {
        // SAFETY: the set is the 8 bytes stated.
        Fd::opened(unsafe {
            libc::syscall(libc::SYS_signalfd4, -1, &raw const self.0, 8usize, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC)
        })
    }

    /// Takes one of these blocked signals: at once if one is pending, or else by waiting if asked.
    pub fn take(self, wait: bool) -> Option<i32> {
        let zero = [0i64; 2];
        let time = if wait { std::ptr::null() } else { zero.as_ptr() };
        // SAFETY: the set is the 8 bytes stated; no details are asked for; `time` is null or a timespec.
        let number = unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &raw const self.0, 0usize, time, 8usize) };
        check(number).ok().map(|number| number as i32)
    }
}

pub struct Delivery {
    pub number: i32,
    /// The process that sent it with `kill`; the kernel vouches for this.
    pub killer: Option<i32>,
}

/// The next signal on a descriptor from [`Set::descriptor`].
pub fn next(signals: Fd) -> Option<Delivery> {
    let mut info = [0i32; 32];
    signals.read(zerocopy::IntoBytes::as_mut_bytes(&mut info)).ok()?;
    let [number, _, code, pid, ..] = info;
    Some(Delivery { number, killer: (code == libc::SI_USER).then_some(pid) })
}

/// Sends a signal to a process, or to a process group if `pid` is negative.
pub fn send(pid: i32, number: i32) {
    // 0 and -1 mean "my group" and "everyone", which no caller wants.
    if pid != 0 && pid != -1 {
        // SAFETY: takes no memory.
        unsafe { libc::kill(pid, number) };
    }
}

/// Ignores a signal, or gives it its default action.
pub fn ignore(number: i32, ignored: bool) {
    // SAFETY: neither action runs code of ours.
    unsafe { libc::signal(number, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

pub fn is_ignored(number: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Undergoes a signal's default action now: dies, or stops until continued.
pub fn undergo(number: i32) {
    ignore(number, false);
    send(std::process::id() as i32, number);
    Set::of(&[number]).mask(libc::SIG_UNBLOCK).block_only();
}

/// As [`undergo`], in a process where another thread waits to take the signal.
pub fn undergo_in_thread(number: i32) {
    ignore(number, false);
    // SAFETY: takes no memory, and the default action runs no code of ours.
    unsafe { libc::raise(number) };
    Set::of(&[number]).mask(libc::SIG_UNBLOCK).block_only();
}
