//! Runs other programs under a time limit.

use crate::clock;
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::fs::File;
use std::io::{Seek, read_to_string};
use std::process::{Child, Command, ExitStatus, Stdio};

/// Namespaces are freed in the background, so starts must not pile up without bound.
const MOST_STARTS: usize = 100;
const START_LIMIT: f64 = 5.0;

/// Waits for a child; if it is still there at the deadline, kills it and returns nothing.
pub fn finish(child: &mut Child, deadline: f64) -> Result<Option<ExitStatus>> {
    let pidfd = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    while let Some(timeout) = clock::timeout(deadline) {
        if poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&timeout)).is_ok_and(|ready| ready > 0) {
            return Ok(Some(child.wait()?));
        }
    }
    child.kill()?;
    child.wait()?;
    Ok(None)
}

/// The standard output of a program that succeeded, or nothing if it ran for `limit` seconds.
pub fn output(argv: &[String], limit: f64) -> Result<Option<String>> {
    run(argv, &[], limit)
}

/// The seconds from start to exit of each of a series of runs.
pub fn time_starts(argv: &[String], env: &[(String, String)], seconds: f64) -> Result<Vec<f64>> {
    let end = clock::now() + seconds;
    let mut times = Vec::new();
    while times.len() < MOST_STARTS && clock::now() < end {
        let start = clock::now();
        run(argv, env, START_LIMIT)?.context("a start did not finish")?;
        times.push(clock::now() - start);
    }
    Ok(times)
}

fn run(argv: &[String], env: &[(String, String)], limit: f64) -> Result<Option<String>> {
    let (program, arguments) = argv.split_first().context("no program to run")?;
    // Files, because a pipe would have to be drained meanwhile and may be held by a grandchild.
    let file = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let (stdout, stderr) = (file()?, file()?);
    let mut child = Command::new(program)
        .args(arguments)
        .envs(env.iter().cloned())
        .stdin(Stdio::null())
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let Some(status) = finish(&mut child, clock::now() + limit)? else {
        return Ok(None);
    };
    let text = |mut file: File| file.rewind().and_then(|()| read_to_string(file));
    let stdout = text(stdout)?;
    ensure!(status.success(), "{program} ended with {status}: {}", last_line(&(stdout + &text(stderr)?)));
    Ok(Some(stdout))
}

/// Where programs say what went wrong.
pub fn last_line(text: &str) -> &str {
    text.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or("no message")
}
