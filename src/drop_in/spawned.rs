//! `pasta COMMAND`: a command as root of a new user and network namespace.

use crate::helper::{Duty, Target};
use crate::output;
use netweir_server::Running;
use netweir_server::guests::command::describe;
use netweir_sys::process::{self, Status};
use netweir_sys::{Fd, inherited, passing, signal};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::Path;

pub struct Spawned {
    pid: i32,
    ended: Box<dyn Duty>,
    /// The command waits on it until its network is ready.
    channel: Option<OwnedFd>,
}

fn enter() -> std::io::Result<()> {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    process::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET)?;
    for (file, text) in
        [("setgroups", "deny".into()), ("uid_map", format!("0 {user} 1")), ("gid_map", format!("0 {group} 1"))]
    {
        std::fs::write(Path::new("/proc/self").join(file), text)?;
    }
    std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0")
}

impl Spawned {
    pub fn start(words: &[OsString]) -> Result<Target, String> {
        let shell = [std::env::var_os("SHELL").unwrap_or("/bin/sh".into())];
        let (command, parent) = (if words.is_empty() { &shell } else { words }, std::process::id().cast_signed());
        let failed = |why: String| format!("cannot make a namespace: {why}; `weir doctor` may say why");
        let (channel, theirs) = passing::pair().map_err(|errno| failed(describe(errno)))?;
        let pid = process::fork(|| {
            Fd::of(&channel).close();
            let _ = Fd::of(&theirs).send(enter().map_or_else(describe, |()| "!".into()).as_bytes(), 0);
            let mut vif = [0; 4096];
            let (true, Ok(size @ 1..)) = (process::follow(parent, libc::SIGKILL), Fd::of(&theirs).receive(&mut vif, 0))
            else {
                return 1;
            };
            inherited::restore();
            let errno = process::exec(command, ("WEIR_VIF", &String::from_utf8_lossy(&vif[..size])));
            output::say(&format!("cannot run {}: {}; check its name and PATH", command[0].display(), describe(errno)));
            127
        });
        drop(theirs);
        let (pid, mut said) = (pid.map_err(|errno| failed(describe(errno)))?, [0; 256]);
        let size = Fd::of(&channel).receive(&mut said, 0).unwrap_or(0);
        if said[..size] != *b"!" {
            return Err(failed(String::from_utf8_lossy(&said[..size]).into()));
        }
        // The terminal's signals are for the command.
        [libc::SIGINT, libc::SIGQUIT].into_iter().for_each(|number| signal::ignore(number, true));
        let target = Target::process(pid, None)?;
        let watch = target.watch.map(|ended| Box::new(Spawned { pid, ended, channel: Some(channel) }) as Box<dyn Duty>);
        Ok(Target { subject: command[0].clone().into(), watch, ..target })
    }
}

impl Duty for Spawned {
    fn sources(&self) -> Vec<Fd> {
        self.ended.sources()
    }

    fn tend(&mut self, server: &Running) -> Option<i32> {
        let _ = self.channel.take().map(|channel| Fd::of(&channel).send(server.joined.guest.vif.as_bytes(), 0));
        match process::wait(self.pid, libc::WNOHANG)?.1 {
            Status::Exited(code) => Some(code),
            Status::Killed(number) => Some(128 + number),
            Status::Stopped(_) | Status::Continued => None,
        }
    }
}
