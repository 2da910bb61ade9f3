//! The real-time priority and the processor that services ask the worker to have.
//!
//! The controller gives them to a running worker. A new one takes them itself, before it is confined.

use crate::guests::command::describe;
use crate::plugins::ServiceTerms;
use netweir_sys::{Errno, process};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// As in [`ServiceTerms`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Scheduling {
    pub realtime: u8,
    pub cpu: u16,
}

impl Scheduling {
    pub fn of(services: impl Iterator<Item = ServiceTerms>) -> Scheduling {
        services.fold(Scheduling::default(), |all, one| Scheduling {
            realtime: all.realtime.max(one.realtime),
            cpu: all.cpu.max(one.cpu),
        })
    }

    /// Changes what differs from `before`. The processors that the caller may use are those that the worker may.
    pub fn give(self, before: Scheduling, worker: i32) -> Result<(), String> {
        if self.cpu != before.cpu {
            let mut set = sched_getaffinity(None).map_err(describe)?;
            if let Some(cpu) = self.cpu.checked_sub(1).map(usize::from) {
                let usable: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect();
                if !usable.contains(&cpu) {
                    return Err(format!("the server may not use processor {cpu}; choose from {usable:?}"));
                }
                set = CpuSet::new();
                set.set(cpu);
            }
            sched_setaffinity(Pid::from_raw(worker), &set)
                .map_err(|errno| format!("cannot pin the worker: {}", describe(errno)))?;
        }
        match (self.realtime != before.realtime).then(|| process::set_realtime(worker, self.realtime)) {
            Some(Err(Errno::PERM)) => Err(format!(
                "the server may not use real-time priority {0}; start it with `ulimit -r {0}` or more (rtprio in \
                 /etc/security/limits.conf), or leave --realtime out",
                self.realtime
            )),
            Some(Err(errno)) => Err(format!("cannot give the worker real-time priority: {}", describe(errno))),
            _ => Ok(()),
        }
    }
}
