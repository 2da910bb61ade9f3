//! Compiling plug-ins and trying them, in confined children, while the controller goes on.
//!
//! A request that brings a module is put aside until every trial that it needs has ended.

use super::rights::Party;
use crate::confinement;
use crate::guests::command::describe;
use crate::plugins::Setup;
use netweir_control::plugins::COMPILE_SECONDS;
use netweir_plugin::{Code, Machine};
use netweir_sys::process::{self, Status};
use netweir_sys::{Errno, Fd, signal};
use netweir_tree::SECOND;
use rustix::process::{Resource, Rlimit};
use std::collections::HashMap;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::Arc;

const MOST_MEMORY: u64 = 1 << 30;
const LARGEST_IMAGE: usize = 32 << 20;
/// Of the owner's, and of all others'.
const REMEMBERED: usize = 8;
/// Each party has one child at most, and the owner always has room for one.
const MOST_CHILDREN: usize = 3;
/// A start runs in the worker's loop, so others than the owner may load only so many at once, and then one a second.
const LOADS_AT_ONCE: u64 = 16;

#[derive(Clone)]
pub struct Compiled {
    pub image: Arc<[u8]>,
    pub warnings: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub struct Job {
    pub module: Arc<[u8]>,
    pub setup: Setup,
}

struct Child {
    party: Party,
    job: Job,
    pid: i32,
    output: OwnedFd,
    said: Vec<u8>,
}

#[derive(Default)]
pub struct Compiler {
    children: Vec<Child>,
    /// The latest come last.
    trials: Vec<(Job, Result<Compiled, String>)>,
    /// When each party's loads so far will have been paid for.
    loads: HashMap<Party, u64>,
}

/// The child's work.
fn compile_and_try(job: &Job, image: Option<&[u8]>) -> Result<(Vec<String>, Vec<u8>), String> {
    let most = Some(MOST_MEMORY);
    let _ = rustix::process::setrlimit(Resource::Data, Rlimit { current: most, maximum: most });
    process::die_in(COMPILE_SECONDS);
    confinement::enter(&confinement::COMPILER)?;
    let image = match image.filter(|image| Code::copy_of(image).is_ok()) {
        Some(image) => image.to_vec(),
        None => netweir_plugin::compile(&job.module)?,
    };
    if image.len() > LARGEST_IMAGE {
        return Err(format!("compiles to more than {} MiB; make it smaller", LARGEST_IMAGE >> 20));
    }
    let machine = Machine::<u64>::new(&Code::copy_of(&image)?, job.setup.terms()?, netweir_sys::now())?;
    Ok((machine.warnings(), image))
}

impl Child {
    /// It writes a line of JSON, and then the image.
    fn start(party: Party, job: Job, image: Option<&[u8]>) -> Result<Child, Errno> {
        let (output, theirs) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let parent = std::process::id().cast_signed();
        let pid = process::fork(|| {
            crate::keeper::name_process("compiler");
            crate::fixed::keep_only(&[Fd::of(&theirs)]);
            if !process::follow(parent, libc::SIGKILL) {
                return 1;
            }
            let (verdict, image) = match compile_and_try(&job, image) {
                Ok((warnings, image)) => (Ok(warnings), image),
                Err(why) => (Err(why), Vec::new()),
            };
            let line = serde_json::to_vec(&verdict).unwrap_or_default();
            std::fs::File::from(theirs).write_all(&[&line[..], b"\n", &image].concat()).is_err().into()
        })?;
        Ok(Child { party, job, pid, output, said: Vec::new() })
    }

    /// For one that is ready. False once it has said all.
    fn listen(&mut self) -> bool {
        let mut part = vec![0; 64 << 10];
        let size = Fd::of(&self.output).read(&mut part).unwrap_or(0);
        self.said.extend(&part[..size]);
        if self.said.len() > 2 * LARGEST_IMAGE {
            signal::send(self.pid, libc::SIGKILL);
        }
        size != 0
    }

    fn verdict(&self) -> Result<Compiled, String> {
        let status = process::wait(self.pid, 0).map(|(_, status)| status);
        let end = self.said.iter().position(|&byte| byte == b'\n').unwrap_or(0);
        match (status, serde_json::from_slice::<Result<Vec<String>, String>>(&self.said[..end])) {
            (Some(Status::Exited(0)), Ok(verdict)) => {
                verdict.map(|warnings| Compiled { image: self.said[end + 1..].into(), warnings })
            }
            (Some(Status::Killed(libc::SIGALRM)), _) => {
                Err(format!("did not compile in {COMPILE_SECONDS} s; make it smaller"))
            }
            _ => Err(format!("ended the compiler, which has {} MiB of memory; make it smaller", MOST_MEMORY >> 20)),
        }
    }
}

impl Compiler {
    pub fn sources(&self) -> impl Iterator<Item = Fd> {
        self.children.iter().map(|child| Fd::of(&child.output))
    }

    /// `ready` is in the order of [`Compiler::sources`]. True if a trial has ended.
    pub fn tend(&mut self, mut ready: impl Iterator<Item = bool>) -> bool {
        let ended: Vec<_> =
            self.children.extract_if(.., |child| ready.next() == Some(true) && !child.listen()).collect();
        for child in &ended {
            self.trials.push((child.job.clone(), child.verdict()));
        }
        !ended.is_empty()
    }

    /// An error is in words that follow the module's name.
    pub fn outcome(&self, job: &Job) -> Option<&Result<Compiled, String>> {
        self.trials.iter().find(|(tried, _)| tried == job).map(|(_, outcome)| outcome)
    }

    /// Starts a trial if there is room; if not, another one will end. `image` is the module's, if it is in use.
    pub fn try_soon(&mut self, party: Party, job: Job, image: Option<&[u8]>) -> Result<(), String> {
        let crowded = party != Party::Owner && self.children.len() >= MOST_CHILDREN;
        if crowded || self.children.iter().any(|child| child.party == party) {
            return Ok(());
        }
        self.forget(false);
        let known = self.trials.iter().filter(|(tried, _)| tried.module == job.module);
        let image = known.filter_map(|(_, outcome)| Some(&outcome.as_ref().ok()?.image[..])).next().or(image);
        let child = Child::start(party, job, image);
        self.children.push(child.map_err(|errno| format!("cannot start the compiler: {}", describe(errno)))?);
        Ok(())
    }

    /// For a request that is about to load a plug-in.
    pub fn admit(&mut self, party: Party, now: u64) -> Result<(), String> {
        self.loads.retain(|&party, paid_at| *paid_at > now && party != Party::Owner);
        let paid_at = self.loads.entry(party).or_insert(now);
        if *paid_at > now + (LOADS_AT_ONCE - 1) * SECOND {
            return Err(format!(
                "a guest or a user may load {LOADS_AT_ONCE} plug-ins at once, and then one a second; try again"
            ));
        }
        *paid_at += SECOND;
        Ok(())
    }

    /// Keeps only the latest trials of the owner's, or of others'.
    pub fn forget(&mut self, of_owner: bool) {
        let theirs = |job: &Job| job.setup.of_owner == of_owner;
        let mut excess = self.trials.iter().filter(|(job, _)| theirs(job)).count().saturating_sub(REMEMBERED);
        self.trials.retain(|(job, _)| {
            let goes = excess > 0 && theirs(job);
            excess -= usize::from(goes);
            !goes
        });
    }

    /// One that failed is tried again next time, since the machine may have been to blame.
    pub fn forget_failure(&mut self, job: &Job) {
        self.trials.retain(|(tried, _)| tried != job);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_owner_may_load_without_pause() {
        let mut compiler = Compiler::default();
        let mut loads = |party, now| (0..100).filter(|_| compiler.admit(party, now).is_ok()).count();
        assert_eq!([loads(Party::Guest(1), 0), loads(Party::User(7), 0), loads(Party::Owner, 0)], [16, 16, 100]);
        assert_eq!(loads(Party::Guest(1), 2 * SECOND), 2);
    }
}
