//! What `/proc` tells of the thread that a request comes from.

/// Each network has its own files there, which need no right to trace the process.
pub fn network_of(thread: impl std::fmt::Display) -> Option<u64> {
    rustix::fs::stat(format!("/proc/{thread}/net/dev")).ok().map(|file| file.st_ino)
}

pub fn are_of_one_process(thread: u32, other: u32) -> bool {
    thread == other || std::path::Path::new(&format!("/proc/{thread}/task/{other}")).exists()
}

/// Whether its files are being closed because a signal has killed it.
pub fn is_being_killed(thread: u32) -> bool {
    const PF_SIGNALED: u64 = 0x400;
    let stat = std::fs::read(format!("/proc/{thread}/stat")).unwrap_or_default();
    let flags =
        String::from_utf8_lossy(&stat).rsplit(") ").next().and_then(|rest| rest.split(' ').nth(6)?.parse().ok());
    flags.is_some_and(|flags: u64| flags & PF_SIGNALED != 0)
}
