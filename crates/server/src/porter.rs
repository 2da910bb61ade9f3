//! The porter makes the sockets that the worker cannot: those in a guest's two network
//! namespaces, and another user's host sockets.
//!
//! A process that enters a user namespace or becomes another user can never return. So on a
//! shared server, each errand is run by a child of the porter.

use crate::fixed;
use netweir_sys::{Errno, Fd, Result, passing, process};
use netweir_wire::classify::OUR_MARK;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, OwnedFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Where sockets are made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Place(u16);

impl Place {
    pub const RELAY: Place = Place(0);
    pub const GUEST: Place = Place(1);
    pub const HOST: Place = Place(2);
    /// In the guest's network, with no option set.
    pub const PLAIN: Place = Place(3);
    /// There too, for diagnostics.
    pub const DIAGNOSTICS: Place = Place(4);
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Blank {
    pub place: Place,
    pub v6: u16,
    pub kind: i32,
    pub protocol: i32,
}

/// A request for blank sockets, which comes with the user and the network namespace unless
/// they are for the host. The answer repeats it, with the sockets attached.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Errand {
    pub number: u64,
    pub blank: Blank,
    pub count: u32,
    pub user: u32,
    pub group: u32,
}

pub fn run() -> std::result::Result<(), String> {
    serve(fixed::settings()?.shared).map_err(|errno| errno.to_string())
}

fn serve(shared: bool) -> Result<()> {
    fixed::keep_only(&[fixed::PORTER]);
    // We are about to share a guest's user namespace: it must not be able to trace us.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let keeper = rustix::process::Pid::as_raw(rustix::process::getppid());
    let mut inside = false;
    loop {
        let mut errand = Errand::default();
        let (1.., namespaces) = passing::receive(fixed::PORTER, errand.as_mut_bytes())? else {
            return Err(Errno::PIPE);
        };
        if shared {
            let child = process::fork(|| i32::from(answer(errand, arrive(errand, &namespaces, false)).is_err()))?;
            // Once it is another user's, that user can stop it.
            if let Some((_, process::Status::Stopped(_))) = process::wait(child, libc::WUNTRACED) {
                netweir_sys::signal::send(child, libc::SIGKILL);
                process::wait(child, 0);
            }
        } else {
            let arrived = arrive(errand, &namespaces, inside);
            // Entering a user namespace undoes this.
            if !std::mem::replace(&mut inside, true) && !process::follow(keeper, libc::SIGKILL) {
                return Ok(());
            }
            answer(errand, arrived)?;
        }
    }
}

fn arrive(errand: Errand, namespaces: &[OwnedFd], inside: bool) -> Result<()> {
    match namespaces {
        [] if errand.blank.place == Place::HOST => {
            let (user, group) = (Uid::from_raw(errand.user), Gid::from_raw(errand.group));
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_res_gid(group, group, group)?;
            rustix::thread::set_thread_res_uid(user, user, user)
        }
        [_, network] if inside => enter_network(Fd::of(network)),
        [user, network] => enter_user(Fd::of(user)).and_then(|()| enter_network(Fd::of(network))),
        _ => Err(Errno::INVAL),
    }
}

pub fn enter_user(namespace: Fd) -> Result<()> {
    // podman starts us in its containers' own, and the kernel refuses to enter that again.
    let is_ours = || {
        rustix::fs::fstat(namespace).map(|file| file.st_ino)
            == rustix::fs::stat("/proc/self/ns/user").map(|file| file.st_ino)
    };
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))
        .or_else(|errno| if is_ours() { Ok(()) } else { Err(errno) })
}

pub fn enter_network(namespace: Fd) -> Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
}

fn answer(errand: Errand, arrived: Result<()>) -> Result<()> {
    let count = if arrived.is_ok() { errand.count } else { 0 };
    let sockets: Vec<_> = (0..count).take(passing::MOST).map_while(|_| make(errand.blank).ok()).collect();
    let sent = passing::send(fixed::PORTER, errand.as_bytes(), &sockets);
    sockets.into_iter().for_each(Fd::close);
    sent
}

fn make(blank: Blank) -> Result<Fd> {
    if blank.place == Place::DIAGNOSTICS {
        return crate::diagnostics::socket().map(Fd::from);
    }
    let socket = Fd::socket(blank.v6 != 0, blank.kind, blank.protocol)?;
    if [Place::HOST, Place::PLAIN].contains(&blank.place) {
        return Ok(socket);
    }
    crate::uplinks::prepare_stream(socket)?;
    socket.enable(libc::SOL_SOCKET, libc::SO_REUSEADDR)?;
    if blank.v6 != 0 {
        socket.enable(libc::SOL_IPV6, libc::IPV6_V6ONLY)?;
    }
    if blank.place == Place::GUEST {
        socket.set(libc::SOL_SOCKET, libc::SO_MARK, &OUR_MARK)?;
    }
    Ok(socket)
}
