//! Limits on processes that are in no guest. They live in the kernel, and need no process of ours.

use super::cgroups::{self, Hierarchy};
use super::policer::{Policer, Terms};
use super::processes;
use crate::output;
use netweir_control::Rate;
use netweir_server::guests::command::describe;
use netweir_sys::ebpf::MOST_PROGRAMS;
use netweir_sys::{Errno, Fd, process};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::fs::{self, File};
use std::io;
use std::path::Path;

/// Children may be born while their parents are moved.
const MOST_PASSES: usize = 20;

/// As `weir ls` shows it. Bytes are IP bytes.
#[derive(serde::Serialize)]
pub struct Limited {
    pub name: String,
    pub pid: i32,
    pub rate: Rate,
    pub up_bytes: u64,
    pub down_bytes: u64,
    pub drops: u64,
}

/// None, unless we are root.
pub fn list() -> Vec<Limited> {
    let hierarchy = Some(()).filter(|()| rustix::process::geteuid().is_root()).and_then(|()| Hierarchy::find());
    let policers = hierarchy.and_then(|hierarchy| Policer::all(Fd::of(&hierarchy.top)).ok());
    let describe = |policer: &Policer| {
        let (Terms { rate, pid, name }, [up, down]) = (policer.terms(), policer.buckets());
        let (name, drops) = (String::from_utf8_lossy(&name).trim_end_matches('\0').into(), up.drops + down.drops);
        Limited { name, pid, rate: Rate(Some(rate)), up_bytes: up.bytes, down_bytes: down.bytes, drops }
    };
    policers.unwrap_or_default().iter().map(describe).collect()
}

/// Why it cannot be done, and what can.
fn refusal(pid: i32, rate: Rate, why: &str) -> String {
    let again = processes::command_line(pid).filter(|_| rate.0.is_some());
    let again =
        again.map(|line| format!("; to limit it without that, start it again: weir run --rate {rate} -- {line}"));
    format!("no guest has the process {pid}, and {why}{}", again.unwrap_or_default())
}

fn no_such_process(pid: i32) -> String {
    format!("there is no process {pid}; `ps` lists the pids, and `weir ls` those under weir")
}

pub fn limit(pid: i32, rate: Rate) -> Result<(), String> {
    let pid = processes::living(pid).unwrap_or(pid);
    if !rustix::process::geteuid().is_root() {
        processes::living(pid).ok_or_else(|| no_such_process(pid))?;
        let why = format!(
            "the kernel can neither move its sockets into one nor police them without CAP_BPF and CAP_NET_ADMIN; \
             run `sudo weir nice {rate} {pid}`"
        );
        return Err(refusal(pid, rate, &why));
    }
    let unmounted = "limiting it needs control groups of version 2; `mount -t cgroup2 none DIR` gives them";
    let hierarchy = Hierarchy::find().ok_or_else(|| refusal(pid, rate, unmounted))?;
    let refused = |errno| {
        let fix = match errno {
            Errno::PERM | Errno::ACCESS => "it needs the host's own root, not a container's".into(),
            Errno::TOOBIG => format!("{MOST_PROGRAMS} processes can be limited at once, so lift a limit"),
            _ => "it needs CONFIG_CGROUP_BPF".into(),
        };
        refusal(pid, rate, &format!("the kernel refuses eBPF on its control group: {}; {fix}", describe(errno)))
    };
    // Against another `weir nice`.
    let _ = hierarchy.top.lock();
    let policers = sweep(&hierarchy).map_err(refused)?;
    let own = policers.iter().find(|policer| policer.terms().pid == pid);
    let Some(bits) = rate.0 else { return lift(&hierarchy, pid, own) };
    if let Some(policer) = own {
        policer.set(&Terms { rate: bits, ..policer.terms() }).map_err(refused)?;
        return enrol(&hierarchy, pid, policer);
    }
    let mut terms = Terms { rate: bits, pid, name: [0; _] };
    let name = processes::living(pid).and_then(processes::name).ok_or_else(|| no_such_process(pid))?;
    terms.name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
    let policer = Policer::attach(Fd::of(&hierarchy.top), &terms).map_err(refused)?;
    // A group that an earlier limit could not remove marks sockets for that one.
    let mut left = hierarchy.groups_of(pid).filter_map(|group| File::open(group).ok());
    let marked = left.try_for_each(|group| policer.mark_new_sockets(Fd::of(&group))).map_err(refused);
    marked
        .and_then(|()| enrol(&hierarchy, pid, &policer))
        .inspect_err(|_| drop(lift(&hierarchy, pid, Some(&policer))))?;
    // If it cannot start, the next `weir nice` does its work.
    let _ = process::fork(|| tidy_when_ended(pid));
    Ok(())
}

/// Removes the limits whose processes have all ended, and returns the others.
fn sweep(hierarchy: &Hierarchy) -> Result<Vec<Policer>, Errno> {
    let (groups, mut policers) = (hierarchy.ours(), Policer::all(Fd::of(&hierarchy.top))?);
    let is_in_use = |pid| groups.iter().any(|(of, group)| *of == pid && cgroups::events_if_populated(group).is_some());
    for spent in policers.extract_if(.., |policer| !policer.is_whole() || !is_in_use(policer.terms().pid)) {
        spent.detach(Fd::of(&hierarchy.top))?;
    }
    for (_, group) in groups.iter().filter(|(of, _)| policers.iter().all(|policer| policer.terms().pid != *of)) {
        let _ = cgroups::dissolve(group);
    }
    Ok(policers)
}

fn enrol(hierarchy: &Hierarchy, pid: i32, policer: &Policer) -> Result<(), String> {
    for _ in 0..MOST_PASSES {
        let mut moved = false;
        for member in processes::family(pid) {
            let failed = |why: String| format!("cannot limit process {member}: {why}");
            let Some(group) = hierarchy.group_of(member) else {
                match processes::living(member) {
                    Some(_) => return Err(failed("its control group is outside ours; run weir on the host".into())),
                    None => continue,
                }
            };
            match cgroups::limit_of(&group) {
                Some(other) if other == pid => continue,
                Some(other) if member == pid => return Err(failed(overlap(other))),
                Some(other) => {
                    return Err(format!("a child of {pid} has a limit; lift it first with `weir nice none {other}`"));
                }
                None => moved = true,
            }
            match adopt(&cgroups::below(&group, pid), member, policer) {
                Err(error) if processes::living(member).is_some() => {
                    return Err(failed(format!("{} in {}; use `weir run` for it", describe(error), group.display())));
                }
                _ => {}
            }
        }
        if !moved {
            break;
        }
    }
    let groups = hierarchy.groups_of(pid);
    groups.flat_map(|group| cgroups::members(&group)).try_for_each(|member| {
        mark_open_sockets(member, policer).map_err(|errno| {
            format!("cannot reach the sockets of process {member}: {}; root needs CAP_SYS_PTRACE", describe(errno))
        })
    })
}

fn overlap(limit: i32) -> String {
    format!("it is under the limit of process {limit}; change that one, or lift it with `weir nice none {limit}`")
}

fn adopt(group: &Path, pid: i32, policer: &Policer) -> io::Result<()> {
    if cgroups::events_if_populated(group).is_none() {
        fs::create_dir_all(group)?;
        policer.mark_new_sockets(Fd::of(&File::open(group)?))?;
    }
    cgroups::enter(group, pid)
}

fn mark_open_sockets(pid: i32, policer: &Policer) -> Result<(), Errno> {
    let mark = |socket: Result<_, Errno>| match socket.and_then(|socket| policer.mark(Fd::of(&socket))) {
        // It has been closed meanwhile.
        Err(Errno::BADF | Errno::NOTSOCK) => Ok(()),
        other => other,
    };
    match processes::sockets(pid).and_then(|mut sockets| sockets.try_for_each(mark)) {
        Err(Errno::SRCH) => Ok(()),
        other => other,
    }
}

fn lift(hierarchy: &Hierarchy, pid: i32, policer: Option<&Policer>) -> Result<(), String> {
    let Some(policer) = policer else {
        processes::living(pid).ok_or_else(|| no_such_process(pid))?;
        let above = hierarchy.group_of(pid).and_then(|group| cgroups::limit_of(&group));
        output::say(&format!(
            "{pid} has no limit of its own{}",
            above.map(|it| format!(": {}", overlap(it))).unwrap_or_default()
        ));
        return Ok(());
    };
    policer.detach(Fd::of(&hierarchy.top)).map_err(|errno| format!("cannot lift the limit: {}", describe(errno)))?;
    for group in hierarchy.groups_of(pid) {
        if let Err(error) = cgroups::dissolve(&group) {
            let (group, cause) = (group.display(), describe(error));
            output::say(&format!("the limit is lifted, but {group} stays: {cause}; remove it once it is empty"));
        }
    }
    Ok(())
}

/// In a process of its own, which ends with the limit.
fn tidy_when_ended(pid: i32) -> i32 {
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"weir-nice");
    let _ = std::env::set_current_dir("/");
    netweir_sys::close_range(3, i32::MAX);
    output::let_go_of(&[0, 1, 2]);
    let Some(hierarchy) = Hierarchy::find() else { return 1 };
    loop {
        let mut groups = hierarchy.groups_of(pid);
        let Some(events) = groups.find_map(|group| cgroups::events_if_populated(&group)) else {
            let _ = hierarchy.top.lock();
            return sweep(&hierarchy).is_err().into();
        };
        // A group that is removed at once may never say that it was empty.
        let _ = rustix::event::poll(
            &mut [PollFd::new(&events, PollFlags::PRI)],
            Some(&Timespec { tv_sec: 10, tv_nsec: 0 }),
        );
    }
}
