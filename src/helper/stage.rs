//! How a helper stands to its caller: in the foreground or not, its log, and how it says that it is ready.

use crate::output;
use netweir_server::guests::command::describe;
use netweir_sys::process::{self, Status};
use netweir_sys::{Fd, inherited};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

const READY: &str = "1";

#[derive(Default)]
pub struct Stage {
    /// With the size at which it starts again.
    log: Option<(File, u64)>,
    pub pid_file: Option<PathBuf>,
    /// It gets one byte and is closed.
    ready: Option<File>,
    /// In the background: the descriptors that the caller may be waiting to see closed.
    inherited: Option<Vec<Fd>>,
}

/// Takes over a descriptor that a flag names. Call it before opening anything.
pub fn adopt(flag: &str, number: i32) -> Result<OwnedFd, String> {
    let copy = rustix::io::fcntl_dupfd_cloexec(Fd(number), 64);
    let copy = copy.map_err(|errno| format!("{flag} {number}: {}; pass a descriptor that is open", describe(errno)))?;
    if number > 2 {
        Fd(number).close();
    }
    Ok(copy)
}

impl Stage {
    /// Takes over the descriptor of `--ready-fd`, as [`adopt`] does.
    pub fn with_ready_fd(number: Option<i32>) -> Result<Stage, String> {
        let ready = number.map(|fd| adopt("--ready-fd", fd)).transpose()?.map(Into::into);
        Ok(Stage { ready, ..Stage::default() })
    }

    pub fn log_to(&mut self, path: &Path, size: u64) -> Result<(), String> {
        let file = File::options().append(true).create(true).open(path);
        let failed = |error| {
            format!("cannot write the log {}: {}; name a file that you can write", path.display(), describe(error))
        };
        self.log = Some((file.map_err(failed)?, size));
        Ok(())
    }

    /// Runs `work` in a process of its own, and returns once that is ready or has failed.
    pub fn in_background(mut self, work: impl FnOnce(&mut Stage) -> Result<u8, String>) -> Result<u8, String> {
        let failed =
            |error: std::io::Error| format!("cannot go into the background: {}; raise `ulimit -u`", describe(error));
        self.inherited = Some(inherited::descriptors());
        let (mut outcome, ready) = std::io::pipe().map_err(failed)?;
        self.ready = Some(OwnedFd::from(ready).into());
        netweir_sys::signal::ignore(libc::SIGCHLD, false);
        let child = process::fork(|| {
            let _ = rustix::process::setsid();
            match (work(&mut self), &mut self.ready) {
                (Ok(status), _) => return status.into(),
                (Err(message), Some(parent)) => drop(parent.write_all(message.as_bytes())),
                (Err(message), None) => output::say(&message),
            }
            1
        });
        drop(self);
        let (child, mut said) = (child.map_err(|errno| failed(errno.into()))?, String::new());
        let _ = outcome.read_to_string(&mut said);
        match said.as_str() {
            READY => Ok(0),
            "" => match process::wait(child, 0) {
                Some((_, Status::Killed(number))) => {
                    Err(format!("killed by signal {number} before the network was ready"))
                }
                _ => Err("ended before the network was ready; `weir doctor` may say why".into()),
            },
            _ => Err(said),
        }
    }

    /// From here on, messages go to the log, or in the background nowhere. `weir log` has them too.
    pub fn quieten(&mut self) {
        if let Some(inherited) = self.inherited.take() {
            inherited.into_iter().for_each(Fd::close);
            crate::output::let_go_of(&[0, 1, 2]);
        }
        if let Some((log, _)) = &self.log {
            let _ = Fd::of(log).copy_to(Fd(2));
        }
    }

    pub fn announce(&mut self) -> Result<(), String> {
        if let Some(path) = &self.pid_file {
            let failed = |error| {
                format!(
                    "cannot write the pid file {}: {}; name a file that you can write",
                    path.display(),
                    describe(error)
                )
            };
            std::fs::write(path, format!("{}\n", std::process::id())).map_err(failed)?;
        }
        let _ = self.ready.take().map(|mut ready| ready.write_all(READY.as_bytes()));
        Ok(())
    }

    pub fn trim_log(&self) {
        if let Some((log, _)) =
            self.log.as_ref().filter(|(log, most)| log.metadata().is_ok_and(|data| data.len() > *most))
        {
            let _ = log.set_len(0);
        }
    }
}
