//! What `/proc` tells of a process that we did not start.

use netweir_sys::Result;
use netweir_sys::procfs::{numbers_in, read, status, status_of};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::collections::HashMap;
use std::fs;
use std::os::fd::OwnedFd;

pub fn name(pid: i32) -> Option<String> {
    status(pid, "Name")
}

/// The process that a thread belongs to. `None` if it has ended.
pub fn living(pid: i32) -> Option<i32> {
    let is_over = status(pid, "State")?.starts_with('Z') && status(pid, "Threads")? == "1";
    status_of(pid, "Tgid").filter(|_| !is_over)
}

/// As a shell would take it.
pub fn command_line(pid: i32) -> Option<String> {
    shlex::try_join(read(pid, "cmdline")?.split_terminator('\0')).ok().filter(|line| !line.is_empty())
}

/// Its control group in the unified hierarchy.
pub fn group(pid: i32) -> Option<String> {
    Some(read(pid, "cgroup")?.lines().find_map(|line| line.strip_prefix("0::"))?.into())
}

/// The process and all below it, parents first, but for ourselves.
pub fn family(pid: i32) -> Vec<i32> {
    let mut children = HashMap::<i32, Vec<i32>>::new();
    for child in numbers_in("/proc").filter(|&child| child.cast_unsigned() != std::process::id()) {
        children.entry(status_of(child, "PPid").unwrap_or(0)).or_default().push(child);
    }
    let (mut family, mut done) = (vec![pid], 0);
    while let Some(parent) = family.get(done) {
        family.extend(children.remove(parent).unwrap_or_default());
        done += 1;
    }
    family.retain(|&pid| living(pid).is_some());
    family
}

/// Copies of its sockets, one at a time.
pub fn sockets(pid: i32) -> Result<impl Iterator<Item = Result<OwnedFd>>> {
    let process = pidfd_open(Pid::from_raw(pid).ok_or(netweir_sys::Errno::SRCH)?, PidfdFlags::empty())?;
    let is_a_socket = move |fd: &i32| {
        fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|link| link.to_string_lossy().starts_with("socket:"))
    };
    let sockets = numbers_in(&format!("/proc/{pid}/fd")).filter(is_a_socket);
    Ok(sockets.map(move |fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty())))
}
