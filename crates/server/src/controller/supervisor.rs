//! Answering the guest's `bind` and `listen`, so that the host's port is taken first
//! and the host's errors are the guest's.
//!
//! Nothing is enforced here: a guest that slips past has a port that nobody can reach.

use crate::fixed;
use crate::guests::command::calls::{self, Kind};
use crate::orders::{self, Done, GuestSocket, Order};
use crate::roster::Roster;
use netweir_control::Transport;
use netweir_sys::notify::{self, Answer, Call};
use netweir_sys::{Errno, Fd, Result};
use rustix::fs::inotify::{self, WatchFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

/// A port that the host picked may be in use in the guest alone.
const PORT_ATTEMPTS: usize = 16;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub struct Supervisor {
    roster: &'static Roster,
    guest_network: u64,
    watcher: Option<OwnedFd>,
}

impl Supervisor {
    pub fn new(roster: &'static Roster, guest_network: u64) -> Supervisor {
        Supervisor { roster, guest_network, watcher: None }
    }

    /// Answers the call that a predecessor died over, if any.
    pub fn resume(&mut self) {
        if self.roster.call.get().is_waiting(fixed::CALLS) {
            self.answer(true);
        }
    }

    pub fn answer_next(&mut self) {
        if notify::receive(fixed::CALLS, &self.roster.call).is_ok() {
            self.answer(false);
        }
    }

    fn answer(&mut self, again: bool) {
        let call = self.roster.call.get();
        let answer = self.carry_out(&call, again).unwrap_or_else(|errno| {
            // We cannot look into this process, so its sockets must be found the slow way.
            if errno != Errno::BADF && call.is_waiting(fixed::CALLS) {
                self.roster.polling.set(true);
            }
            Answer::Continue
        });
        call.answer(fixed::CALLS, answer);
    }

    fn carry_out(&mut self, call: &Call, again: bool) -> Result<Answer> {
        let binding = match calls::kind(call) {
            Kind::Bind => true,
            Kind::Listen => false,
            Kind::Foreign => return Err(Errno::NOSYS),
        };
        let copy = socket_of(call)?;
        let socket = Fd::of(&copy);
        let Some(protocol) = self.protocol_of(socket) else { return Ok(Answer::Continue) };
        let bound = socket.local_address()?;
        if !binding {
            let backlog = int(call.arguments[1]);
            return Ok(match protocol {
                Transport::Tcp => Answer::Done(listen(socket, self.describe(socket, protocol, bound)?, backlog)),
                _ => Answer::Continue,
            });
        }
        Ok(match call.address()?.filter(|address| address.is_ipv6() == bound.is_ipv6()) {
            _ if bound.port() != 0 && again => Answer::Done(Ok(())),
            Some(address) if bound.port() == 0 => {
                let described = self.describe(socket, protocol, address)?;
                bind(socket, described).unwrap_or_else(|errno| Answer::Done(Err(errno)))
            }
            // The kernel has the right error for these.
            _ => Answer::Continue,
        })
    }

    /// `None` for a socket that is not TCP or UDP in the guest's network.
    fn protocol_of(&self, socket: Fd) -> Option<Transport> {
        let option = |name| socket.get::<i32>(libc::SOL_SOCKET, name).ok();
        if !matches!(option(libc::SO_DOMAIN)?, libc::AF_INET | libc::AF_INET6)
            || socket.namespace() != Ok(self.guest_network)
        {
            return None;
        }
        match (option(libc::SO_TYPE)?, option(libc::SO_PROTOCOL)?) {
            (libc::SOCK_STREAM, libc::IPPROTO_TCP | libc::IPPROTO_MPTCP) => Some(Transport::Tcp),
            (libc::SOCK_DGRAM, libc::IPPROTO_UDP) => Some(Transport::Udp),
            _ => None,
        }
    }

    fn describe(&mut self, socket: Fd, protocol: Transport, address: SocketAddr) -> Result<GuestSocket> {
        let is_set = |level, name| socket.get::<i32>(level, name).is_ok_and(|value| value != 0);
        let watch = self.watch(socket);
        if watch.is_none() {
            self.roster.polling.set(true);
        }
        Ok(GuestSocket {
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
fn int(argument: u64) -> i32 {
    u32::try_from(argument & 0xffff_ffff).unwrap_or(0).cast_signed()
}

/// A copy of the descriptor that the call names.
fn socket_of(call: &Call) -> Result<OwnedFd> {
    let open = |pid: Option<i32>| pidfd_open(pid.and_then(Pid::from_raw).ok_or(Errno::SRCH)?, PidfdFlags::empty());
    let process = open(call.thread.try_into().ok()).or_else(|_| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", call.thread)).unwrap_or_default();
        open(status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok()))
    })?;
    if !call.is_waiting(fixed::CALLS) {
        return Err(Errno::SRCH);
    }
    pidfd_getfd(process, int(call.arguments[0]), PidfdGetfdFlags::empty())
}

fn bind(socket: Fd, described: GuestSocket) -> Result<Answer> {
    let mut address = described.address;
    let mut attempts = if address.port() == 0 { PORT_ATTEMPTS } else { 1 };
    loop {
        let (Done { port, published }, _) = orders::give(&Order::Bind(described))?;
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
