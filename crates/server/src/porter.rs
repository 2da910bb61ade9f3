//! The porter makes sockets in the guest's two network namespaces for the worker.
//!
//! A process that enters them can never return to the host's, where the worker must stay.

use crate::fixed;
use netweir_sys::{Errno, Fd, Result, passing, process};
use netweir_wire::classify::OUR_MARK;
use rustix::process::DumpableBehavior;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::os::fd::AsFd;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A request for blank TCP sockets. The answer repeats it, with the sockets attached.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Errand {
    pub number: u64,
    /// In the guest's namespace, rather than the relay's.
    pub local: u16,
    pub v6: u16,
    pub count: u32,
}

pub fn run() -> Result<()> {
    fixed::keep_only(&[fixed::PORTER, fixed::USER_NAMESPACE, fixed::RELAY_NAMESPACE, fixed::GUEST_NAMESPACE]);
    // We are about to share the guest's user namespace: it must not be able to trace us.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let keeper = rustix::process::Pid::as_raw(rustix::process::getppid());
    enter(fixed::USER_NAMESPACE, LinkNameSpaceType::User)?;
    if !process::follow(keeper, libc::SIGKILL) {
        return Ok(());
    }
    loop {
        enter(fixed::RELAY_NAMESPACE, LinkNameSpaceType::Network)?;
        let mut errand = Errand::default();
        if passing::receive(fixed::PORTER, errand.as_mut_bytes())?.0 == 0 {
            return Err(Errno::PIPE);
        }
        if errand.local != 0 {
            enter(fixed::GUEST_NAMESPACE, LinkNameSpaceType::Network)?;
        }
        let sockets: Vec<_> = (0..errand.count).take(passing::MOST).map_while(|_| blank(errand).ok()).collect();
        let sent = passing::send(fixed::PORTER, errand.as_bytes(), &sockets);
        sockets.into_iter().for_each(Fd::close);
        sent?;
    }
}

fn enter(namespace: Fd, kind: LinkNameSpaceType) -> Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(kind))
}

fn blank(errand: Errand) -> Result<Fd> {
    let socket = Fd::socket(errand.v6 != 0, libc::SOCK_STREAM, 0)?;
    crate::uplinks::prepare_stream(socket)?;
    socket.enable(libc::SOL_SOCKET, libc::SO_REUSEADDR)?;
    if errand.v6 != 0 {
        socket.enable(libc::SOL_IPV6, libc::IPV6_V6ONLY)?;
    }
    if errand.local != 0 {
        socket.set(libc::SOL_SOCKET, libc::SO_MARK, &OUR_MARK)?;
    }
    Ok(socket)
}
