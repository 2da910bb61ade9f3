//! The shelf keeps sockets that do not fit in the worker's descriptor table.
//!
//! A connection takes two descriptors here and one natively, so without the shelf a
//! guest could open only half as many as its hard limit allows. It is started when
//! first needed, as two processes that share one table and replace each other. They
//! have no other state, and go on through upgrades.

use crate::{fixed, keeper};
use netweir_sys::process::{self, Status};
use netweir_sys::signal;
use netweir_sys::{Fd, passing};
use rustix::event::{PollFd, PollFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PATIENCE_MS: i32 = 2000;

/// Keeps the attached socket.
pub const PUT: u32 = 1;
/// Answered with a copy of the socket.
pub const GET: u32 = 2;
pub const DROP: u32 = 3;

/// The answer repeats it. Each action is safe to repeat.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Errand {
    pub number: u64,
    pub action: u32,
    /// The flow's row.
    pub flow: u32,
}

pub fn run() -> i32 {
    keeper::name_process("shelf");
    fixed::keep_only(&[fixed::SHELF, fixed::SIGNALS]);
    serve()
}

/// Waits for an errand or a signal.
fn wait() {
    let mut sources = [&fixed::SHELF, &fixed::SIGNALS].map(|fd| PollFd::new(fd, PollFlags::IN));
    let _ = rustix::event::poll(&mut sources, None);
    while signal::next(fixed::SIGNALS).is_some() {}
}

/// The errand that is next, still unread; a blank one once the server has gone.
fn peek() -> Option<Errand> {
    let mut errand = Errand::default();
    fixed::SHELF.receive(errand.as_mut_bytes(), libc::MSG_PEEK | libc::MSG_DONTWAIT).ok().map(|_| errand)
}

fn serve() -> i32 {
    let me = std::process::id().cast_signed();
    let mut twin = None;
    loop {
        match twin.map(|twin| process::wait(twin, libc::WNOHANG | libc::WUNTRACED)) {
            Some(None) => {}
            Some(Some((stopped, Status::Stopped(_)))) => signal::send(stopped, libc::SIGKILL),
            _ => twin = process::fork_sharing_descriptors(|| stand_by(me)).ok(),
        }
        wait();
        if peek().is_some() && !answer() {
            signal::send(twin.unwrap_or(0), libc::SIGKILL);
            return 0;
        }
    }
}

/// Takes over when `server` dies, and sees to that if it leaves an errand lying.
fn stand_by(server: i32) -> i32 {
    while process::follow(server, libc::SIGUSR1) {
        wait();
        if let Some(errand) = peek()
            && fixed::SIGNALS.poll(libc::POLLIN, PATIENCE_MS) == 0
            && peek() == Some(errand)
            && process::follow(server, libc::SIGUSR1)
        {
            signal::send(server, libc::SIGKILL);
        }
    }
    serve()
}

/// Does one errand. False once the server has gone.
fn answer() -> bool {
    // A predecessor may have died holding a socket that was not yet in its place.
    netweir_sys::close_range(3, fixed::SIGNALS.0 - 1);
    let mut errand = Errand::default();
    let Ok((1.., attached)) = passing::receive(fixed::SHELF, errand.as_mut_bytes()) else { return false };
    let place = Fd(fixed::FIRST_FREE.0.saturating_add_unsigned(errand.flow));
    let mut reply = None;
    match (errand.action, attached.first()) {
        (PUT, Some(socket)) if Fd::of(socket).copy_to(place).is_err() => errand.action = 0,
        (GET, _) => reply = Some(place).filter(|place| place.is_open()),
        (DROP, _) => place.close(),
        _ => {}
    }
    drop(attached);
    let _ = passing::send(fixed::SHELF, errand.as_bytes(), reply.as_slice());
    true
}
