//! A command as a guest: a child process in namespaces of its own, held back until
//! its server is ready.

pub mod calls;
mod identity;
mod resolver;
mod surroundings;

use super::{Step, StepError, link, mirror};
use crate::state::Handle;
use netweir_control::Settings;
use netweir_sys::{Errno, Fd, notify, passing, process, signal};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::OwnedFd;

/// An error's text, without the "(os error 1)" that Rust appends.
pub fn describe(error: impl Into<std::io::Error>) -> String {
    let text = error.into().to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

/// What the child tells its parent.
#[derive(Serialize, Deserialize)]
enum Progress {
    NeedsIds,
    Ready { supervised: bool, sockets: bool },
    Failed(StepError),
}

/// A child that waits to run its command. If this is dropped, it is killed.
pub struct Held {
    pid: Option<i32>,
    channel: OwnedFd,
}

impl Held {
    /// Makes the child and its network, and returns the descriptors that its server needs.
    /// Fills in what `settings` says about the guest. Once released, the child runs `command` with its VIF.
    pub fn spawn(
        settings: &mut Settings,
        command: impl FnOnce(&str) -> i32,
    ) -> Result<(Held, Vec<OwnedFd>), StepError> {
        let (name, index) = mirror::primary_interface(&settings.uplink);
        settings.link_index = index;
        let (channel, childs_end) = passing::pair().map_err(Step::Process.failed())?;
        let parent = std::process::id().cast_signed();
        let pid = process::fork(|| {
            Fd::of(&channel).close();
            // Killing `weir` must kill the command, as it would natively.
            let vif = process::follow(parent, libc::SIGKILL).then(|| prepare(settings, &name, Fd::of(&childs_end)));
            vif.flatten().map_or(125, |vif| command(&vif))
        });
        drop(childs_end);
        settings.pid = pid.map_err(Step::Process.failed())?;
        let held = Held { pid: Some(settings.pid), channel };
        loop {
            let mut buffer = [0; 256];
            let (size, fds) = passing::receive(Fd::of(&held.channel), &mut buffer).map_err(Step::Process.failed())?;
            match serde_json::from_slice(&buffer[..size]) {
                Ok(Progress::NeedsIds) => {
                    identity::map(settings.pid).map_err(Step::IdMap.failed())?;
                    held.proceed("!");
                }
                Ok(Progress::Ready { supervised, sockets }) => {
                    (settings.supervised, settings.sockets) = (supervised, sockets);
                    let complete = fds.len() == Handle::Calls as usize - 1 + usize::from(supervised);
                    return if complete { Ok((held, fds)) } else { Err(Step::Process.failed()(Errno::MFILE)) };
                }
                Ok(Progress::Failed(error)) => return Err(error),
                // Killed, as by a seccomp profile that kills rather than refuses.
                Err(_) => return Err(Step::UserNamespace.failed()(Errno::PERM)),
            }
        }
    }

    fn proceed(&self, word: &str) {
        let _ = Fd::of(&self.channel).send(word.as_bytes(), 0);
    }

    /// Lets the command run, and returns its pid.
    pub fn release(mut self, vif: &str) -> i32 {
        self.proceed(vif);
        self.pid.take().unwrap_or(0)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            signal::send(pid, libc::SIGKILL);
            process::wait(pid, 0);
        }
    }
}

/// In the child. Returns its VIF once it may run its command.
fn prepare(settings: &Settings, interface: &str, parent: Fd) -> Option<String> {
    let tell = |progress: Progress, fds: &[Fd]| {
        let message = serde_json::to_vec(&progress).unwrap_or_default();
        let mut word = [0; 4096];
        let size = passing::send(parent, &message, fds)
            .and_then(|()| parent.receive(&mut word, 0))
            .ok()
            .filter(|&size| size > 0)?;
        String::from_utf8(word[..size].into()).ok()
    };
    let set_up = || {
        process::unshare(libc::CLONE_NEWUSER).map_err(Step::UserNamespace.failed())?;
        if tell(Progress::NeedsIds, &[]).is_none() {
            return Err(Step::IdMap.failed()(Errno::PIPE));
        }
        let mut fds = vec![File::open("/proc/self/ns/user").map_err(Step::IdMap.failed())?.into()];
        fds.extend(link::build_for_command(settings, interface, &identity::groups())?);
        surroundings::arrange(settings.uplink.dns).map_err(Step::Mounts.failed())?;
        // Last, since from here on `bind` waits for a server.
        match notify::install(&calls::filter(settings.pids, settings.sockets)) {
            Ok(listener) => Ok((fds, Some(listener))),
            Err(Errno::BUSY) => Ok((fds, None)),
            Err(errno) => Err(Step::Seccomp.failed()(errno)),
        }
    };
    match set_up() {
        // All of these close on `exec`.
        Ok((fds, listener)) => tell(
            Progress::Ready {
                supervised: listener.is_some(),
                sockets: settings.sockets && listener.is_some() && calls::forbid_tcp(),
            },
            &fds.iter().map(Fd::of).chain(listener).collect::<Vec<_>>(),
        ),
        Err(error) => {
            tell(Progress::Failed(error), &[]);
            None
        }
    }
}
