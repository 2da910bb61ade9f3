//! Runs a command under slirp4netns, which unlike the other contenders only attaches to a process.

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use std::io::{Read, Write, pipe};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::process::{Command, ExitCode, Stdio};

pub fn run(mtu: &str, command: &[String]) -> Result<ExitCode> {
    let (mut unshared, guest_reports) = pipe()?;
    let (guest_waits, mut release) = pipe()?;
    // By path, because a shell's own syntax reaches only descriptors below 10.
    let gate = format!(
        r#"echo >/proc/self/fd/{} && read -r _ </proc/self/fd/{} && exec "$@""#,
        inherit(&guest_reports)?,
        inherit(&guest_waits)?
    );
    let mut guest = Command::new("unshare")
        .args(["--user", "--map-root-user", "--net", "sh", "-c", &gate, "sh"])
        .args(command)
        .spawn()
        .context("cannot run unshare")?;
    drop((guest_reports, guest_waits));
    unshared.read_exact(&mut [0]).context("cannot make the guest's namespaces")?;

    let (mut ready, slirp_reports) = pipe()?;
    let mut slirp = Command::new("slirp4netns")
        .args(["--configure", "--mtu", mtu, "--ready-fd", &inherit(&slirp_reports)?.to_string()])
        .args([&guest.id().to_string(), "tap0"])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .spawn()
        .context("cannot run slirp4netns")?;
    drop(slirp_reports);
    ready.read_exact(&mut [0]).context("slirp4netns ended before it was ready")?;

    release.write_all(b"\n")?;
    let status = guest.wait()?;
    // Not waited for: closing its device takes tens of milliseconds that no user would wait for.
    slirp.kill()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn inherit(fd: &impl AsFd) -> Result<RawFd> {
    fcntl_setfd(fd, FdFlags::empty())?;
    Ok(fd.as_fd().as_raw_fd())
}
