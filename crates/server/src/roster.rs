//! The small mapping through which a server's processes know of each other.

use crate::fixed;
use netweir_control::protocol::LogEntry;
use netweir_sys::notify::Call;
use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::time::SystemTime;
use zerocopy::FromBytes;

const LOG_LINES: u32 = 128;
const LINE: usize = 248;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Worker,
    Controller,
    Porter,
    Spare,
    Keeper,
}

impl Role {
    pub fn name(self) -> &'static str {
        ["worker", "controller", "porter", "spare", "keeper"][self as usize]
    }
}

/// A number that any of the processes may change.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Word(AtomicU32);

impl Word {
    pub fn get(&self) -> u32 {
        self.0.load(SeqCst)
    }

    pub fn is_set(&self) -> bool {
        self.get() != 0
    }

    pub fn set(&self, value: impl Into<u32>) {
        self.0.store(value.into(), SeqCst);
    }

    /// Adds one, and returns the value before.
    pub fn count(&self) -> u32 {
        self.0.fetch_add(1, SeqCst)
    }
}

#[derive(FromBytes)]
#[repr(C)]
struct Line {
    time: AtomicU64,
    text: [AtomicU8; LINE],
}

/// The latest lines, for `weir log`.
#[derive(FromBytes)]
#[repr(C)]
pub struct Log {
    written: Word,
    lines: [Line; LOG_LINES as usize],
}

impl Log {
    pub fn write(&self, message: &str) {
        let line = &self.lines[(self.written.count() % LOG_LINES) as usize];
        line.time.store(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(), Relaxed);
        for (place, byte) in line.text.iter().zip(message.bytes().chain(std::iter::repeat(0))) {
            place.store(byte, Relaxed);
        }
    }

    pub fn entries(&self) -> Vec<LogEntry> {
        let end = self.written.get();
        let entry = |number| {
            let line = &self.lines[(number % LOG_LINES) as usize];
            let text: Vec<_> = line.text.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0).collect();
            LogEntry { time: line.time.load(Relaxed), message: String::from_utf8_lossy(&text).into_owned() }
        };
        (end.saturating_sub(LOG_LINES)..end).map(entry).collect()
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Roster {
    pids: [AtomicI32; 8],
    /// Grows with each turn of the worker's loop.
    pub heartbeat: Word,
    pub worker_asleep: Word,
    /// The keeper has stopped watching the heartbeat, and must be woken with the worker.
    pub keeper_asleep: Word,
    /// The last worker died by its own fault, rather than being killed.
    pub faulted: Word,
    pub restarts: Word,
    pub upgrades: Word,
    pub shelf_wanted: Word,
    pub shelf_started: Word,
    /// The row of the guest whose call is below, and how many successors have taken it up.
    pub caller: Word,
    pub attempts: Word,
    /// The guest's system call that the controller is answering.
    pub call: Cell<Call>,
    pub log: Log,
}

impl Roster {
    pub fn pid(&self, role: Role) -> i32 {
        self.pids[role as usize].load(SeqCst)
    }

    pub fn set_pid(&self, role: Role, pid: i32) {
        self.pids[role as usize].store(pid, SeqCst);
    }

    /// Makes this process the keeper, unless another has already succeeded `dead`.
    pub fn succeed(&self, dead: i32) -> bool {
        self.pids[Role::Keeper as usize]
            .compare_exchange(dead, std::process::id().cast_signed(), SeqCst, SeqCst)
            .is_ok()
    }

    pub fn wake_keeper(&self) {
        fixed::ring(fixed::DOORBELL);
    }

    /// Logs a line, and has whoever reads these notices print it.
    pub fn tell(&self, notices: netweir_sys::Fd, message: &str) {
        self.log.write(message);
        let _ = notices.send(message.as_bytes(), libc::MSG_DONTWAIT);
    }
}
