//! Telling a signal sent to our process group from one sent to us alone.
//!
//! The kernel does not say. So a process in the same group keeps all signals blocked, and
//! we ask whether it got the signal too. Newer members are signalled first, so it has by then.

use netweir_sys::signal::{self, Set};
use netweir_sys::{Fd, Result, passing, process};
use std::os::fd::OwnedFd;

/// It may have been stopped along with the group.
const PATIENCE_MS: i32 = 500;

pub struct Witness {
    pid: i32,
    channel: OwnedFd,
}

impl Witness {
    pub fn start() -> Result<Witness> {
        let (channel, theirs) = passing::pair()?;
        Ok(Witness { pid: process::fork(|| testify(Fd::of(&theirs)))?, channel })
    }

    pub fn also_got(&self, number: i32) -> bool {
        let (channel, mut answer) = (Fd::of(&self.channel), [0; 4]);
        while channel.receive(&mut answer, libc::MSG_DONTWAIT).is_ok_and(|size| size > 0) {}
        channel.send(&number.to_ne_bytes(), libc::MSG_DONTWAIT).is_ok()
            && channel.poll(libc::POLLIN, PATIENCE_MS) != 0
            && channel.receive(&mut answer, libc::MSG_DONTWAIT) == Ok(4)
            && i32::from_ne_bytes(answer) == number
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        signal::send(self.pid, libc::SIGKILL);
        process::wait(self.pid, 0);
    }
}

fn testify(channel: Fd) -> i32 {
    // Not "weir", or `pkill weir` would look like a signal to the group.
    let _ = rustix::thread::set_name(c"signal-witness");
    netweir_sys::close_range(0, channel.0 - 1);
    netweir_sys::close_range(channel.0 + 1, i32::MAX);
    let mut question = [0; 4];
    while channel.receive(&mut question, 0) == Ok(4) {
        let got = Set::of(&[i32::from_ne_bytes(question)]).take(false);
        let _ = channel.send(&got.unwrap_or(0).to_ne_bytes(), 0);
    }
    0
}
