//! The worker, a machine's pump and the compiler of plug-ins read what others send, so they give up all that they do not need:
//! capabilities, the file system, other processes, and most system calls.

use landlock::{ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};
use std::collections::BTreeMap;
use std::error::Error;

/// What a process keeps.
pub struct Needs {
    calls: &'static [&'static [libc::c_long]],
    /// Calls that are allowed if one argument, by its position, has one of these values.
    restricted: &'static [(libc::c_long, u8, &'static [i32])],
    capabilities: CapabilitySet,
}

const READ_AND_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const NO_CODE: &[i32] = &[READ_AND_WRITE, libc::PROT_NONE];
/// How the C library starts one. A thread shares all that we have, and our filter too.
const THREAD: i32 = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_CLEARTID;

pub const WORKER: Needs = Needs {
    calls: &[FOR_FRAMES, FOR_SOCKETS, FOR_PLUGINS],
    restricted: &[
        (libc::SYS_socket, 0, &[libc::AF_INET, libc::AF_INET6]),
        (libc::SYS_mmap, 2, NO_CODE),
        (libc::SYS_mprotect, 2, NO_CODE),
        (libc::SYS_clone, 0, &[THREAD]),
        (libc::SYS_fcntl, 1, &[libc::F_GETFD, libc::F_GET_SEALS, libc::F_SETPIPE_SZ]),
        // FIONREAD, SIOCOUTQ, SIOCATMARK and SIOCOUTQNSD.
        (libc::SYS_ioctl, 1, &[0x541b, 0x5411, 0x8905, 0x894b]),
    ],
    // Root's worker binds low ports, and pings.
    capabilities: CapabilitySet::NET_BIND_SERVICE.union(CapabilitySet::NET_RAW),
};

/// It cannot make a socket, so it has no way around the worker.
pub const PUMP: Needs = Needs {
    calls: &[FOR_FRAMES],
    restricted: &[(libc::SYS_mmap, 2, &[READ_AND_WRITE])],
    capabilities: CapabilitySet::empty(),
};

/// It runs the code that it has made, for a plug-in's trial.
pub const COMPILER: Needs = Needs {
    calls: &[
        FOR_FRAMES,
        &[libc::SYS_futex, libc::SYS_getrandom, libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_sigaltstack],
    ],
    restricted: &[],
    capabilities: CapabilitySet::empty(),
};

/// For services' threads. Wasmtime also gives each thread a signal stack, though we have no handlers.
const FOR_PLUGINS: &[libc::c_long] = &[
    libc::SYS_futex,
    libc::SYS_gettid,
    libc::SYS_rseq,
    libc::SYS_rt_sigprocmask,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
];

const FOR_FRAMES: &[libc::c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_read,
    libc::SYS_recvfrom,
    libc::SYS_recvmmsg,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_sched_yield,
    libc::SYS_sendmmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_write,
];

const FOR_SOCKETS: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_close_range,
    libc::SYS_connect,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait2,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_getrandom,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_inotify_init1,
    libc::SYS_listen,
    libc::SYS_pipe2,
    libc::SYS_pread64,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_splice,
];

pub fn enter(needs: &Needs) -> Result<(), String> {
    drop_capabilities(needs.capabilities)
        .and_then(|()| leave_the_file_system())
        .and_then(|()| filter_calls(needs))
        .map_err(|error| format!("cannot confine itself: {error}"))
}

pub fn has_landlock() -> bool {
    let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Execute);
    rules.and_then(Ruleset::create).is_ok()
}

fn drop_capabilities(needed: CapabilitySet) -> Result<(), Box<dyn Error>> {
    let kept = rustix::thread::capabilities(None)?.permitted & needed;
    Ok(rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}

/// As far as the kernel has Landlock. The filter forbids opening files in any case.
fn leave_the_file_system() -> Result<(), Box<dyn Error>> {
    let rules = Ruleset::default().handle_access(AccessFs::from_all(ABI::V6))?.scope(Scope::from_all(ABI::V6))?;
    // It also fails for a run that is nested deeper than Landlock's sixteen layers.
    let _ = rules.create()?.restrict_self();
    Ok(())
}

fn filter_calls(needs: &Needs) -> Result<(), Box<dyn Error>> {
    let mut rules: BTreeMap<_, _> = needs.calls.concat().into_iter().map(|call| (call, Vec::new())).collect();
    for &(call, argument, values) in needs.restricted {
        let rule = |value: &i32| {
            let condition = SeccompCondition::new(
                argument,
                SeccompCmpArgLen::Dword,
                SeccompCmpOp::Eq,
                value.cast_unsigned().into(),
            )?;
            SeccompRule::new(vec![condition])
        };
        rules.insert(call, values.iter().map(rule).collect::<Result<_, _>>()?);
    }
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let program: BpfProgram =
        SeccompFilter::new(rules, refuse, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?.try_into()?;
    // A filter cannot see the flags of `clone3`, and the C library turns to `clone` only if that seems to be missing.
    let step = |code: u32, jf, k| sock_filter { code: u16::try_from(code).unwrap_or(0), jt: 0, jf, k };
    let no_clone3 = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_clone3.try_into()?),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned()),
    ];
    Ok(seccompiler::apply_filter(&[&no_clone3, &program[..]].concat())?)
}
