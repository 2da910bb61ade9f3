//! Starting, replacing and awaiting processes.

use crate::fd::check;
use crate::{Errno, Fd, Result};
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;

/// Runs `child` in a copy of this process and returns its pid.
pub fn fork(child: impl FnOnce() -> i32) -> Result<i32> {
    // SAFETY: our processes have one thread, so the copy inherits no held lock.
    started(unsafe { libc::fork() }.into(), child)
}

/// Like [`fork`], but both processes go on using one table of descriptors.
pub fn fork_sharing_descriptors(child: impl FnOnce() -> i32) -> Result<i32> {
    let flags = libc::c_long::from(libc::CLONE_FILES | libc::SIGCHLD);
    // SAFETY: as for `fork`; with no new stack the child continues on a copy of
    // this one. It never returns, so it drops none of the parent's descriptors.
    started(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) }, child)
}

fn started(result: libc::c_long, child: impl FnOnce() -> i32) -> Result<i32> {
    match check(result)? {
        0 => exit(child()),
        pid => Ok(pid as i32),
    }
}

/// Ends the process without running destructors.
pub fn exit(status: i32) -> ! {
    // SAFETY: takes no memory and does not return.
    unsafe { libc::_exit(status) }
}

/// Moves into new namespaces (`CLONE_NEWNET`...).
pub fn unshare(namespaces: i32) -> Result<()> {
    // SAFETY: takes no memory; the descriptor table is never among the flags.
    check(unsafe { libc::unshare(namespaces & !libc::CLONE_FILES) }).map(drop)
}

/// Asks for `signal` when `parent` dies. False if it is dead already.
pub fn follow(parent: i32, signal: i32) -> bool {
    // SAFETY: neither call takes memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, signal as libc::c_ulong) == 0 && libc::getppid() == parent }
}

/// Has the command get SIGTERM when this process dies.
pub fn end_with_us(command: &mut std::process::Command) {
    let us = std::process::id() as i32;
    let ask = move || follow(us, libc::SIGTERM).then_some(()).ok_or(std::io::ErrorKind::NotFound.into());
    // SAFETY: it makes two system calls, and allocates nothing.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, ask) };
}

/// Sleeps until `parent` has died. All signals must be blocked.
pub fn outlive(parent: i32) {
    while follow(parent, libc::SIGUSR2) {
        crate::signal::Set::of(&[libc::SIGUSR2]).take(true);
    }
}

/// Whether `pid` is a living child of ours. A dead one is reaped.
pub fn is_running_child(pid: i32) -> bool {
    // SAFETY: a null status is allowed.
    pid > 0 && unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::WNOHANG) } == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Exited(i32),
    Killed(i32),
    Stopped(i32),
    Continued,
}

/// The next change in the child `pid`, or in any child for -1.
pub fn wait(pid: i32, flags: i32) -> Option<(i32, Status)> {
    let mut raw = 0;
    // SAFETY: the kernel writes one `int`.
    let child = rustix::io::retry_on_intr(|| check(unsafe { libc::waitpid(pid, &raw mut raw, flags) }));
    let child = child.ok().filter(|&child| child != 0)? as i32;
    Some(if libc::WIFEXITED(raw) {
        (child, Status::Exited(libc::WEXITSTATUS(raw)))
    } else if libc::WIFSTOPPED(raw) {
        (child, Status::Stopped(libc::WSTOPSIG(raw)))
    } else if libc::WIFCONTINUED(raw) {
        (child, Status::Continued)
    } else {
        (child, Status::Killed(libc::WTERMSIG(raw)))
    })
}

fn with_pointers(words: &[impl AsRef<OsStr>], call: impl FnOnce(&[*const libc::c_char]) -> libc::c_long) -> Errno {
    let words = words.iter().map(|word| CString::new(word.as_ref().as_bytes()));
    let Ok(words) = words.collect::<std::result::Result<Vec<_>, _>>() else { return Errno::INVAL };
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    if words.is_empty() {
        return Errno::NOENT;
    }
    check(call(&pointers)).err().unwrap_or(Errno::NOEXEC)
}

/// Becomes `command`, found as `env` finds it, with one more environment variable.
/// Unlike `std`, it leaves signal masks and actions alone. Returns only on failure.
pub fn exec(command: &[impl AsRef<OsStr>], variable: (&str, &str)) -> Errno {
    set_variable(variable.0, variable.1);
    // SAFETY: a null-terminated array of at least one C string.
    with_pointers(command, |words| unsafe { libc::execvp(words[0], words.as_ptr()) }.into())
}

/// Puts a variable in the environment, before [`exec`].
pub fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: one thread, so nobody is reading the environment.
    unsafe { std::env::set_var(name, value) };
}

/// Takes a variable out of the environment, before [`exec`].
pub fn remove_variable(name: impl AsRef<OsStr>) {
    // SAFETY: one thread, so nobody is reading the environment.
    unsafe { std::env::remove_var(name) };
}

/// Becomes the program in an open file, with an empty environment. Returns only on failure.
pub fn exec_file(program: Fd, arguments: &[&str]) -> Errno {
    let environment = [std::ptr::null::<libc::c_char>()];
    // SAFETY: two null-terminated arrays of C strings, and an empty path.
    with_pointers(arguments, |words| unsafe {
        libc::syscall(
            libc::SYS_execveat,
            program.0,
            c"".as_ptr(),
            words.as_ptr(),
            environment.as_ptr(),
            libc::AT_EMPTY_PATH,
        )
    })
}

/// Lets another process that is ready have this processor.
pub fn give_way() {
    // SAFETY: takes no memory.
    let _ = check(unsafe { libc::sched_yield() });
}

/// Gives a thread `SCHED_FIFO` with this priority, or normal scheduling for zero. Threads that it starts are normal.
pub fn set_realtime(thread: i32, priority: u8) -> Result<()> {
    let policy = if priority == 0 { libc::SCHED_OTHER } else { libc::SCHED_FIFO } | libc::SCHED_RESET_ON_FORK;
    let priority = i32::from(priority);
    // SAFETY: the kernel reads one `sched_param`, which is one `int`.
    check(unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread, policy, &raw const priority) }).map(drop)
}

/// Sleeps for less than a second.
pub fn pause(nanoseconds: u64) {
    let mut time = [0, nanoseconds as i64];
    // SAFETY: no descriptors and no signal mask; `time` is a timespec that the kernel may update.
    let _ = check(unsafe { libc::syscall(libc::SYS_ppoll, 0usize, 0usize, time.as_mut_ptr(), 0usize, 0usize) });
}

/// Reads, and may first replace, the soft and hard `RLIMIT_LOCKS` of a process. Linux has not
/// enforced it since 2.4, but children inherit it: so it can carry a tag.
pub fn lock_limits(pid: i32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let (mut old, new) = ([0u64; 2], new.as_ref().map_or(std::ptr::null(), |new| new.as_ptr()));
    // SAFETY: `new` is null or two words, and the kernel writes two words to `old`.
    check(unsafe { libc::syscall(libc::SYS_prlimit64, pid, libc::RLIMIT_LOCKS, new, old.as_mut_ptr()) }).map(|_| old)
}

/// The user namespace that owns a network namespace.
pub fn user_namespace_of(network: Fd) -> Result<Fd> {
    const NS_GET_USERNS: u32 = 0xb701;
    const NS_GET_NSTYPE: u32 = 0xb703;
    let is_a_namespace = rustix::fs::fstatfs(network)?.f_type == libc::NSFS_MAGIC as rustix::fs::FsWord;
    // SAFETY: for a namespace, this request takes no memory.
    if !is_a_namespace || unsafe { libc::ioctl(network.0, NS_GET_NSTYPE as _) } != libc::CLONE_NEWNET {
        return Err(Errno::INVAL);
    }
    // SAFETY: nor does this one.
    Fd::opened(unsafe { libc::ioctl(network.0, NS_GET_USERNS as _) })
}

/// The user who made the user namespace that owns a network namespace, and that one's inode.
pub fn namespace_owner(network: Fd) -> Result<(u32, u64)> {
    const NS_GET_OWNER_UID: u32 = 0xb704;
    let namespace = user_namespace_of(network)?;
    let mut user = 0u32;
    // SAFETY: for a user namespace, this request writes one `uid_t`.
    let asked = check(unsafe { libc::ioctl(namespace.0, NS_GET_OWNER_UID as _, &raw mut user) });
    let owner = asked.and(rustix::fs::fstat(namespace)).map(|file| (user, file.st_ino));
    namespace.close();
    owner
}

/// Has the kernel end this process in so many seconds, unless it is called again. Zero is never.
pub fn die_in(seconds: u32) {
    // SAFETY: takes no memory.
    unsafe { libc::alarm(seconds) };
}

/// Whether a thread's epoll instance has an entry under the number of another of its descriptors.
pub fn is_watched_by(thread: i32, epoll: i32, fd: i32) -> Result<bool> {
    const KCMP_EPOLL_TFD: i32 = 7;
    let slot = [epoll, fd, 0];
    // SAFETY: the kernel reads one `kcmp_epoll_slot`, which is three 32-bit numbers.
    match check(unsafe {
        libc::syscall(libc::SYS_kcmp, thread, thread, KCMP_EPOLL_TFD, libc::c_long::from(fd), slot.as_ptr())
    }) {
        Err(Errno::NOENT) => Ok(false),
        other => other.map(|_| true),
    }
}

/// The soft limit on a process's open files.
pub fn descriptor_limit(pid: i32) -> Result<u64> {
    let mut limits = [0u64; 2];
    // SAFETY: the kernel writes two 64-bit numbers, and is given no new limits.
    check(unsafe { libc::syscall(libc::SYS_prlimit64, pid, libc::RLIMIT_NOFILE, 0usize, limits.as_mut_ptr()) })?;
    Ok(limits[0])
}
