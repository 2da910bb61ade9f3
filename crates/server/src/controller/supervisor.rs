//! Answering the guest's `bind` and `listen`, so that the host's port is taken first
//! and the host's errors are the guest's. Under `--pids`, noting who connects and sends.
//!
//! Nothing is enforced here, unlike in `sockets`: a guest that slips past has a port that nobody can reach.

use super::census::{Ends, status_of};
use super::visitors::Visitor;
use crate::guests::command::calls::{self, Kind};
use crate::orders::{self, Done, GuestSocket, Order};
use crate::roster::Roster;
use netweir_control::Transport;
use netweir_sys::notify::{self, Answer, Call};
use netweir_sys::{Errno, Fd, Result, process};
use rustix::fs::inotify::{self, WatchFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

/// A port that the host picked may be in use in the guest alone.
const PORT_ATTEMPTS: usize = 16;
pub const PATIENCE_SECONDS: u32 = 2;
/// A call that so many successors have died over is left to the kernel.
const MOST_ATTEMPTS: u32 = 3;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub struct Supervisor {
    roster: &'static Roster,
    shared: bool,
    watcher: Option<OwnedFd>,
}

impl Supervisor {
    pub fn new(roster: &'static Roster, shared: bool) -> Supervisor {
        Supervisor { roster, shared, watcher: None }
    }

    /// Answers the call that a predecessor died over, if it was this guest's.
    pub fn resume(&mut self, visitor: &mut Visitor) {
        let waiting =
            |calls: &Fd| self.roster.caller.get() == visitor.id.0 && self.roster.call.get().is_waiting(*calls);
        match visitor.calls().filter(waiting) {
            Some(calls) if self.roster.attempts.count() < MOST_ATTEMPTS => {
                self.bounded(|supervisor| supervisor.answer(visitor, calls, true))
            }
            Some(calls) => {
                visitor.amend(|terms| terms.polled = 1);
                self.roster.call.get().answer(calls, Answer::Continue);
            }
            None => {}
        }
    }

    pub fn answer_next(&mut self, visitor: &mut Visitor) {
        self.roster.caller.set(visitor.id.0);
        self.roster.attempts.set(0u32);
        self.bounded(|supervisor| {
            if let Some(calls) =
                visitor.calls().filter(|&calls| notify::receive(calls, &supervisor.roster.call).is_ok())
            {
                supervisor.answer(visitor, calls, false);
            }
        });
    }

    /// A guest can make us wait, as by putting an address in a file system of its own. Rather
    /// than keep other guests waiting, we die and are replaced.
    fn bounded(&mut self, work: impl FnOnce(&mut Supervisor)) {
        let shared = self.shared;
        shared.then(|| process::die_in(PATIENCE_SECONDS));
        work(self);
        shared.then(|| process::die_in(0));
    }

    fn answer(&mut self, visitor: &mut Visitor, calls: Fd, again: bool) {
        let call = self.roster.call.get();
        call.answer(calls, self.decide(visitor, calls, &call, again));
    }

    pub fn decide(&mut self, visitor: &mut Visitor, calls: Fd, call: &Call, again: bool) -> Answer {
        self.carry_out(visitor, calls, call, again).unwrap_or_else(|errno| {
            // We cannot look into this process, so its sockets must be found the slow way.
            if errno != Errno::BADF && call.is_waiting(calls) {
                visitor.amend(|terms| terms.polled = 1);
            }
            Answer::Continue
        })
    }

    fn carry_out(&mut self, visitor: &mut Visitor, calls: Fd, call: &Call, again: bool) -> Result<Answer> {
        match calls::kind(call) {
            Kind::Foreign => Err(Errno::NOSYS),
            // The filter of a guest that was to be handed sockets, and could not be.
            Kind::Accept | Kind::ChoosePath | Kind::NewEpoll => Ok(Answer::Continue),
            _ => socket_of(call, calls).and_then(|(pid, copy)| self.serve(visitor, (pid, Fd::of(&copy)), call, again)),
        }
    }

    /// With the caller's process, and our copy of its socket.
    pub fn serve(
        &mut self,
        visitor: &mut Visitor,
        (pid, socket): (i32, Fd),
        call: &Call,
        again: bool,
    ) -> Result<Answer> {
        let Some(ends @ Ends { protocol, .. }) = Ends::of(socket, visitor.terms.network) else {
            return Ok(Answer::Continue);
        };
        let bound = socket.local_address()?;
        Ok(match (calls::kind(call), protocol) {
            (kind @ (Kind::Connect | Kind::Send), _) => {
                let to = if let Kind::Connect = kind { call.address()? } else { None };
                visitor.name_process(pid);
                visitor.census.claim(pid, int(call.arguments[0]), socket, ends, to)?;
                Answer::Continue
            }
            (Kind::Listen, Transport::Tcp) => {
                Answer::Done(listen(socket, self.describe(visitor, socket, protocol, bound)?, int(call.arguments[1])))
            }
            (Kind::Bind, Transport::Tcp | Transport::Udp) => {
                match call.address()?.filter(|address| address.is_ipv6() == bound.is_ipv6()) {
                    _ if bound.port() != 0 && again => Answer::Done(Ok(())),
                    Some(address) if bound.port() == 0 => {
                        let described = self.describe(visitor, socket, protocol, address)?;
                        bind(socket, described).unwrap_or_else(|errno| Answer::Done(Err(errno)))
                    }
                    // The kernel has the right error for these.
                    _ => Answer::Continue,
                }
            }
            _ => Answer::Continue,
        })
    }

    fn describe(
        &mut self,
        visitor: &mut Visitor,
        socket: Fd,
        protocol: Transport,
        address: SocketAddr,
    ) -> Result<GuestSocket> {
        let is_set = |level, name| socket.get::<i32>(level, name).is_ok_and(|value| value != 0);
        let watch = self.watch(socket);
        if watch.is_none() {
            visitor.amend(|terms| terms.polled = 1);
        }
        Ok(GuestSocket {
            guest: visitor.id,
            inode: rustix::fs::fstat(socket)?.st_ino,
            watch: watch.unwrap_or(0),
            protocol,
            address,
            v6_only: address.is_ipv6() && is_set(libc::SOL_IPV6, libc::IPV6_V6ONLY),
            reuse_address: is_set(libc::SOL_SOCKET, libc::SO_REUSEADDR),
            reuse_port: is_set(libc::SOL_SOCKET, libc::SO_REUSEPORT),
        })
    }

    /// Has inotify tell the worker of the socket's last close. Holding it would prevent that close.
    fn watch(&mut self, socket: Fd) -> Option<i32> {
        if self.watcher.is_none() {
            self.watcher = orders::give(&Order::Watcher).ok()?.1.pop();
        }
        inotify::add_watch(
            self.watcher.as_ref()?,
            format!("/proc/self/fd/{}", socket.0),
            WatchFlags::CLOSE | WatchFlags::ONESHOT,
        )
        .ok()
    }
}

/// A system call's `int` argument.
pub fn int(argument: u64) -> i32 {
    u32::try_from(argument & 0xffff_ffff).unwrap_or(0).cast_signed()
}

/// The caller's process, and a copy of the descriptor that the call names.
fn socket_of(call: &Call, calls: Fd) -> Result<(i32, OwnedFd)> {
    let open = |pid: Option<i32>| {
        let pid = pid.and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
        pidfd_open(pid, PidfdFlags::empty()).map(|process| (pid.as_raw_pid(), process))
    };
    let thread = call.thread.try_into().ok();
    let (pid, process) = open(thread).or_else(|_| open(thread.and_then(|thread| status_of(thread, "Tgid"))))?;
    if !call.is_waiting(calls) {
        return Err(Errno::SRCH);
    }
    Ok((pid, pidfd_getfd(process, int(call.arguments[0]), PidfdGetfdFlags::empty())?))
}

fn bind(socket: Fd, described: GuestSocket) -> Result<Answer> {
    let mut address = described.address;
    let mut attempts = if address.port() == 0 { PORT_ATTEMPTS } else { 1 };
    loop {
        let (Done { port, published, .. }, _) = orders::give(&Order::Bind(described))?;
        if port < FIRST_UNPRIVILEGED_PORT && !published {
            // We have privileges in the guest's network that the caller may lack.
            return Ok(Answer::Continue);
        }
        address.set_port(port);
        attempts -= 1;
        match socket.bind(address) {
            Ok(()) => return Ok(Answer::Done(Ok(()))),
            Err(Errno::ADDRINUSE) if attempts > 0 => {}
            Err(errno) => {
                orders::give(&Order::Release { inode: described.inode })?;
                return Err(errno);
            }
        }
    }
}

/// The guest listens first: no client of the twin may find it unready.
fn listen(socket: Fd, mut described: GuestSocket, backlog: i32) -> Result<()> {
    if described.address.port() == 0 {
        bind(socket, described)?;
    }
    socket.listen(backlog)?;
    described.address = socket.local_address()?;
    orders::give(&Order::Listen(described)).map(drop).inspect_err(|_| {
        let _ = socket.shutdown(libc::SHUT_RD);
    })
}
