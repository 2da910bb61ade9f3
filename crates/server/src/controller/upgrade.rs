//! The controller's part of an upgrade: making sure that the new binary can take over.

use crate::fixed;
use crate::guests::command::describe;
use crate::keeper::COMPATIBLE;
use netweir_control::printable;
use netweir_sys::{Fd, process, signal};
use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use std::path::Path;

const PATIENCE_MS: i32 = 5000;

/// Has the binary look at our state, and holds it open for the keeper if it approves.
/// So the file that was checked is the one that runs, whatever happens to its path.
pub fn prepare(path: &Path) -> Result<(), String> {
    let name = printable(&path.to_string_lossy());
    let failed = |errno| format!("cannot run {name}: {}", describe(errno));
    let binary = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(failed)?;
    let (output, theirs) = pipe_with(PipeFlags::CLOEXEC).map_err(failed)?;
    let child = process::fork(|| {
        let _ = [Fd(1), Fd(2)].map(|standard| Fd::of(&theirs).copy_to(standard));
        let errno = process::exec_file(Fd::of(&binary), &["weir", "keeper", "--check"]);
        let _ = Fd(2).write(describe(errno).as_bytes());
        1
    });
    drop(theirs);
    let child = child.map_err(failed)?;
    let (mut said, mut part) = (Vec::new(), [0; 512]);
    while said.len() < part.len() && !said.contains(&b'\n') && Fd::of(&output).poll(libc::POLLIN, PATIENCE_MS) != 0 {
        let Ok(size @ 1..) = Fd::of(&output).read(&mut part) else { break };
        said.extend(&part[..size]);
    }
    signal::send(child, libc::SIGKILL);
    process::wait(child, 0);
    match String::from_utf8_lossy(&said).lines().next() {
        Some(COMPATIBLE) => Fd::of(&binary).copy_to(fixed::NEW_BINARY).map_err(failed),
        said => {
            let why = said.map_or("it is not weir".into(), |said| printable(said.trim_start_matches("weir: ")));
            Err(format!("{name} cannot take over: {why}; the old server keeps serving until its guest is restarted"))
        }
    }
}

pub fn begin() {
    signal::send(rustix::process::Pid::as_raw(rustix::process::getppid()), libc::SIGUSR1);
}
