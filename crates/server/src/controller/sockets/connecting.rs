//! A guest's `connect`, on a socket of the host's if that can take the place of its own.

use super::choice::Why;
use super::{Case, Home, Step, blank, done, options};
use crate::controller::Controller;
use crate::controller::census::{Ends, tag_of};
use crate::diagnostics::Identity;
use crate::handed::Handed;
use crate::porter::Place;
use crate::uplinks::{Sockets, unspecified};
use netweir_control::Transport;
use netweir_flow::Endpoint;
use netweir_sys::{Errno, Fd, Result, address};
use netweir_wire::classify::OUR_MARK;
use netweir_wire::neighbours;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

const NO_SOCKET: Why = "the host gave no socket";

pub fn host_socket(v6: bool) -> Result<OwnedFd> {
    let family = if v6 { AddressFamily::INET6 } else { AddressFamily::INET };
    rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

pub fn blocks(socket: Fd) -> bool {
    fcntl_getfl(socket).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
}

/// Starts to connect without waiting, even if the socket is one that waits.
fn start(socket: Fd, address: &[u8]) -> Result<()> {
    let flags = fcntl_getfl(socket)?;
    if flags.contains(OFlags::NONBLOCK) {
        return socket.connect_raw(address);
    }
    fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    let outcome = socket.connect_raw(address);
    fcntl_setfl(socket, flags).and(outcome)
}

/// What a second `connect` says of the first. On a socket that is idle, it connects nothing, since
/// TCP reaches no multicast address: that is `ENETUNREACH`.
pub fn outcome(socket: Fd) -> Result<()> {
    let nowhere = if socket.local_address()?.is_ipv6() {
        Ipv6Addr::from_bits(0xff0e << 112).into()
    } else {
        Ipv4Addr::new(224, 0, 0, 0).into()
    };
    start(socket, &address::bytes(SocketAddr::new(nowhere, 1)))
}

/// The program has been told nothing yet of the connection that this result is about.
fn reply(case: Case, result: Result<()>) -> Step {
    match result {
        Err(errno @ (Errno::INPROGRESS | Errno::ALREADY)) if blocks(case.socket()) => Step::Wait(case.copy, errno),
        Err(Errno::ALREADY) if case.again => done(Err(Errno::INPROGRESS)),
        Err(Errno::ISCONN) if case.again => done(Ok(())),
        result => done(result),
    }
}

impl Controller {
    /// A 32-bit program is not `native`.
    pub(super) fn connect(&mut self, mut case: Case, native: bool) -> Result<Step> {
        let raw = case.call.raw_address()?;
        if raw.starts_with(&[0; 2]) {
            self.count_last(case.socket());
            return Ok(done(case.socket().connect_raw(&raw)));
        }
        let mut idle = case.socket().tcp_info()?.is_closed();
        if case.home == Home::Foreign {
            // What the program asks for never reaches this socket.
            match outcome(case.socket()) {
                Err(Errno::NETUNREACH) if idle => self.take_back(&mut case)?,
                result => return Ok(reply(case, result)),
            }
            idle = true;
        }
        let to = address::parse(&raw).filter(|to| idle && case.home == Home::Own && to.is_ipv6() == case.v6);
        let chosen = to.map(|to| if native { self.hand_over(&mut case, to) } else { Err("a 32-bit program") });
        let result = match chosen {
            Some(Ok(rows)) => {
                let result = start(case.socket(), &raw);
                if matches!(result, Ok(()) | Err(Errno::INPROGRESS)) {
                    self.enrol(case.socket(), rows);
                }
                result
            }
            // An attempt to swap may have been left half undone.
            Some(Err(_)) if case.socket().namespace() != Ok(case.network) => Err(Errno::NOBUFS),
            _ => self.connect_own(&case, &raw, to.zip(chosen.and_then(|chosen| chosen.err()))),
        };
        Ok(reply(case, result))
    }

    fn connect_own(&mut self, case: &Case, raw: &[u8], why: Option<(SocketAddr, Why)>) -> Result<()> {
        let (Some((to, why)), Some(visitor)) = (why, self.visitors.get_mut(&case.guest)) else {
            return start(case.socket(), raw);
        };
        if visitor.terms.sorted != 0 {
            let ends = Ends { protocol: Transport::Tcp, local: Endpoint::default(), peer: None };
            visitor.name_process(case.thread.pid);
            visitor.census.claim(case.thread.pid, case.number(), case.socket(), ends, Some(to))?;
        }
        let result = start(case.socket(), raw);
        if let Ok(local) = case.socket().local_address() {
            self.handover.reasons.insert((visitor.terms.serial, local.into(), to.into()), why);
        }
        result
    }

    /// Puts a socket that is ready to connect in the place of the guest's. Returns a row for each guest that it will serve.
    fn hand_over(&mut self, case: &mut Case, to: SocketAddr) -> std::result::Result<Vec<Handed>, Why> {
        let (guest, remote) = (case.guest, Endpoint::from(to));
        let is_bound =
            || case.socket().local_address().map_or(true, |own| own.port() != 0 || !own.ip().is_unspecified());
        let hindrance = self.hindrance_to(guest, remote).or_else(|| is_bound().then_some("it was bound first"));
        let hindrance =
            hindrance.or(case.multipath.then_some("it is MPTCP")).or_else(|| options::hindrance(case.socket()));
        hindrance.map_or(Ok(()), Err)?;

        let socket = Identity { local: Endpoint::new(unspecified(remote.is_v6()), 0), remote, ..Identity::default() };
        let (pid, fd) = (case.thread.pid, case.number());
        let mut rows =
            vec![Handed { socket, guest, holder: guest, pid, fd, tag: self.tag_for(case), ..Handed::default() }];
        let other = self.guest_at(remote.ip());
        if let Some(other) = other {
            rows[0].network = self.visitors[&other].terms.serial;
            rows.push(Handed { guest: other, inbound: 1, tag: 0, ..rows[0] });
            // Which of its processes will accept is not known yet.
            if self.attachments().any(|(_, attachment)| attachment.guest == other) {
                return Err("the other guest is divided");
            }
        }
        rows.iter_mut().try_for_each(|row| self.clear(row))?;
        self.make_room(other)?;

        let new = other
            .map_or_else(|| host_socket(case.v6), |other| blank(other, Place::PLAIN, case.v6))
            .map_err(|_| NO_SOCKET)?;
        self.carry_options(case, Fd::of(&new)).map_err(|_| "a socket option")?;
        let settings = &self.visitors[&guest].settings;
        let (uplink, socket) = (Sockets::new(settings, 0), Fd::of(&new));
        let pinned = match settings.address.filter(|_| other.is_some()) {
            // With the mark, the other guest's filter lets its kernel's refusal through.
            Some(own) => (socket.set(libc::SOL_SOCKET, libc::SO_MARK, &OUR_MARK))
                .and_then(|()| socket.enable(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT))
                .and_then(|()| socket.bind(uplink.spell(case.v6, (neighbours::joined(own), 0).into()))),
            None if other.is_some() => Err(Errno::NETUNREACH),
            None if !uplink.is_pinned() || self.state.guest(guest).is_local(remote.ip()) => Ok(()),
            None => uplink.pin(socket, case.v6, remote.ip()),
        };
        pinned.map_err(|_| NO_SOCKET)?;
        self.policies.histories[guest.0 as usize].was_handed.set(true);
        self.swap(case, new).map(|()| rows)
    }

    /// That of the attachment of the case's socket, or else of its process.
    pub(super) fn tag_for(&self, case: &Case) -> u64 {
        let rows: Vec<_> = self.attachments().map(|(_, row)| row).filter(|row| row.guest == case.guest).collect();
        if rows.is_empty() {
            return 0;
        }
        let (inode, tag) =
            (rustix::fs::fstat(&case.copy).map_or(u64::MAX, |file| file.st_ino), tag_of(case.thread.pid));
        rows.iter()
            .find(|row| row.socket == inode)
            .or(rows.iter().find(|row| row.socket == 0 && row.tag == tag))
            .map_or(0, |row| row.tag)
    }
}
