//! A service's own thread, with a second instance of its module. Nobody ever waits for it.

use crate::Failure;
use crate::code::Code;
use crate::host::Report;
use crate::machine::{Machine, Terms};
use crate::packet::{Origin, Packet};
use crate::service::Action;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel, sync_channel};

/// With more waiting for the loop, the thread waits too.
const MOST_OUTCOMES: usize = 8;

/// What came of one packet.
pub struct Outcome<O> {
    pub origin: O,
    pub actions: Vec<Action<O>>,
    pub report: Report<O>,
    pub failure: Option<Failure>,
}

pub struct Thread<O> {
    jobs: Option<Sender<(u64, Packet<O>)>>,
    outcomes: Receiver<Outcome<O>>,
    stopping: Arc<AtomicBool>,
    /// Of the packets that it has.
    origins: VecDeque<O>,
}

fn start<O: Origin>(code: &Code, terms: Terms, now: u64) -> Result<Machine<O>, Failure> {
    let work = terms.limits.work;
    let mut machine = Machine::new(code, terms, now)?;
    // The first instance has done all that.
    machine.take_actions(&mut Vec::new());
    take_report(&mut machine);
    machine.core.host().desk.forget_connections();
    (machine.core.host().desk.is_thread, machine.core.fuel) = (true, (work, "max-work="));
    Ok(machine)
}

fn take_report<O: Origin>(machine: &mut Machine<O>) -> Report<O> {
    let Report { lines, counters, dropped } = machine.report();
    let counters = counters.iter_mut().map(|(name, sum)| (name.clone(), std::mem::take(sum))).collect();
    Report { lines: std::mem::take(lines), counters, dropped: std::mem::take(dropped) }
}

impl<O: Origin> Thread<O> {
    /// `ring` is called after each outcome, and at the end.
    pub fn spawn(code: Arc<Code>, terms: Terms, now: u64, ring: fn()) -> Result<Thread<O>, Failure> {
        let ((jobs, waiting), (done, outcomes)) = (channel::<(u64, Packet<O>)>(), sync_channel(MOST_OUTCOMES));
        let stopping = Arc::new(AtomicBool::new(false));
        let stopped = stopping.clone();
        let body = move || {
            let mut machine = start(&code, terms, now);
            for (now, packet) in waiting {
                let mut outcome =
                    Outcome { origin: packet.origin, actions: Vec::new(), report: Report::default(), failure: None };
                match &mut machine {
                    Ok(running) if !stopped.load(SeqCst) => {
                        outcome.failure = running.work_on(now, packet).err();
                        running.take_actions(&mut outcome.actions);
                        outcome.report = take_report(running);
                    }
                    // It goes back as it came.
                    other => {
                        outcome.failure = other.as_ref().err().cloned();
                        outcome.actions.push(Action::Defer(packet));
                    }
                }
                stopped.fetch_or(outcome.failure.is_some(), SeqCst);
                let _ = done.send(outcome);
                ring();
            }
            // In this order: the end of `done` says that the code is no longer used.
            drop((machine, code));
            drop(done);
            ring();
        };
        let spawned = std::thread::Builder::new().name("weir-service".into()).spawn(body);
        spawned.map_err(|error| format!("cannot have its thread: {error}"))?;
        Ok(Thread { jobs: Some(jobs), outcomes, stopping, origins: VecDeque::new() })
    }

    pub fn give(&mut self, now: u64, packet: Packet<O>) {
        self.origins.push_back(packet.origin);
        self.jobs.as_ref().map(|jobs| jobs.send((now, packet)));
    }

    /// The next outcome. An error is `Disconnected` once the thread has ended.
    pub fn outcome(&mut self) -> Result<Outcome<O>, TryRecvError> {
        self.outcomes.try_recv().inspect(|_| _ = self.origins.pop_front())
    }

    pub fn origins(&self) -> impl Iterator<Item = &O> {
        self.origins.iter()
    }

    /// It finishes the packet at hand, and defers the others back.
    pub fn stop(&mut self) {
        self.stopping.store(true, SeqCst);
        self.jobs = None;
    }
}
