//! `--path sockets`: carrying out a guest's socket calls, and handing it sockets of the host's.
//!
//! The guest can change its memory and its descriptors at any moment. So each is read once, and
//! we act on our copy. A call is left to the kernel only if that is harmless on any socket.

mod accepting;
mod caller;
mod choice;
mod connecting;
mod options;
mod register;
mod swap;
mod waiting;

use super::Controller;
use super::supervisor::{PATIENCE_SECONDS, int};
use crate::guests::command::calls::{self, Kind};
use crate::orders::{self, Order};
use crate::porter::Place;
use crate::state::{GuestId, Handle};
use caller::{Callers, Thread};
use netweir_flow::Endpoint;
use netweir_flow::recent::Recent;
use netweir_sys::notify::{self, Answer, Call};
use netweir_sys::{Errno, Fd, Result, process};
use std::collections::HashMap;
use std::os::fd::OwnedFd;

/// We set it on a guest's socket whose program has asked for frames.
const FRAMES_MARK: u32 = 0x7765_0001;

/// All of it is a cache, but for what `register` and `waiting` keep in the policy mapping.
#[derive(Default)]
pub struct Handover {
    callers: Callers,
    /// By the cookie of a network, and by whether it is IPv6: the options of a new socket.
    baselines: HashMap<(u64, bool), options::Values>,
    /// Tells whether a socket has other holders.
    probe: Option<OwnedFd>,
    /// Why a connection is on frames: by its guest's serial number and its ends.
    reasons: Recent<(u32, Endpoint, Endpoint), &'static str>,
    /// The guest that was last told of a process that we cannot look into.
    warned: Option<u32>,
    waits: Vec<waiting::Wait>,
    register: register::Register,
}

/// In whose network a TCP socket is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Home {
    Own,
    /// One that the guest has made.
    Nested,
    /// The host's, or another guest's.
    Foreign,
}

/// A call about a TCP socket.
struct Case {
    guest: GuestId,
    calls: Fd,
    call: Call,
    thread: Thread,
    /// Our copy of the descriptor that the call names.
    copy: OwnedFd,
    home: Home,
    network: u64,
    v6: bool,
    /// It is MPTCP.
    multipath: bool,
    /// A predecessor may have begun it.
    again: bool,
}

impl Case {
    fn socket(&self) -> Fd {
        Fd::of(&self.copy)
    }

    fn number(&self) -> i32 {
        int(self.call.arguments[0])
    }
}

enum Step {
    Answer(Answer),
    Answered,
    /// Until this socket is ready, or its time-out gives this error.
    Wait(OwnedFd, Errno),
}

fn done(result: Result<()>) -> Step {
    Step::Answer(Answer::Done(result))
}

/// A new socket in a guest's network.
fn blank(guest: GuestId, place: Place, v6: bool) -> Result<OwnedFd> {
    orders::give(&Order::Blank(guest, place, v6))?.1.pop().ok_or(Errno::MFILE)
}

impl Controller {
    pub(super) fn answer_confined(&mut self, guest: GuestId) {
        let roster = self.shared.roster;
        roster.caller.set(guest.0);
        roster.attempts.set(0u32);
        // As in `Supervisor::bounded`.
        process::die_in(PATIENCE_SECONDS);
        if notify::receive(self.visitors[&guest].handles[Handle::Calls], &roster.call).is_ok() {
            self.serve_call(guest, roster.call.get(), false, None);
        }
        process::die_in(0);
    }

    /// `held` is for a call that has waited. Its descriptor's number may name another socket by now.
    fn serve_call(&mut self, guest: GuestId, call: Call, again: bool, held: Option<(Thread, OwnedFd)>) {
        let calls = self.visitors[&guest].handles[Handle::Calls];
        match self.work_on(guest, calls, &call, again, held).unwrap_or_else(|errno| done(Err(errno))) {
            Step::Answer(answer) => call.answer(calls, answer),
            Step::Answered => {}
            Step::Wait(socket, late) => self.let_wait(guest, call, socket, late),
        }
    }

    fn work_on(
        &mut self,
        guest: GuestId,
        calls: Fd,
        raw: &Call,
        again: bool,
        held: Option<(Thread, OwnedFd)>,
    ) -> Result<Step> {
        let (call, leave) = (calls::translate(raw)?, Step::Answer(Answer::Continue));
        let kind = calls::kind(&call);
        match kind {
            Kind::Foreign => return self.trust_blindly(guest).map(|()| leave),
            Kind::Send => return Ok(Step::Answer(self.supervise(guest, &call, again))),
            Kind::NewEpoll => {
                self.handover.callers.expect_an_epoll(&call);
                return Ok(leave);
            }
            Kind::Bind => self.forget_dead_waits(),
            _ => {}
        }
        let (thread, copy) = match held.map_or_else(|| self.handover.callers.borrow(&call, calls), Ok) {
            // By the time that the kernel looks, the number could name a socket of the host's.
            Err(errno) if kind == Kind::Listen && self.is_restricted(guest) => return Err(errno),
            Err(Errno::PERM) if kind == Kind::Connect => {
                let visitor = &self.visitors[&guest];
                if self.handover.warned.replace(visitor.terms.serial) != Some(visitor.terms.serial) {
                    let message = format!(
                        "process {} runs a file that you cannot read, so it cannot use TCP; run it with --path frames",
                        call.thread
                    );
                    self.shared.roster.tell(visitor.handles[Handle::Notices], &message);
                }
                return Ok(leave);
            }
            Err(_) => return Ok(leave),
            Ok(found) => found,
        };
        let (socket, visitor) = (Fd::of(&copy), &self.visitors[&guest]);
        let option = |name| socket.get::<i32>(libc::SOL_SOCKET, name).unwrap_or(0);
        let (family, protocol) = (option(libc::SO_DOMAIN), option(libc::SO_PROTOCOL));
        let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&family)
            && [libc::IPPROTO_TCP, libc::IPPROTO_MPTCP].contains(&protocol)
            && option(libc::SO_TYPE) == libc::SOCK_STREAM;
        if !is_tcp {
            return Ok(match kind {
                Kind::Listen if self.is_restricted(guest) => done(socket.listen(int(call.arguments[1]))),
                Kind::Bind if family != libc::AF_UNIX => Step::Answer(self.supervise(guest, &call, again)),
                Kind::Connect if visitor.settings.pids => Step::Answer(self.supervise(guest, &call, again)),
                _ => leave,
            });
        }
        let network = socket.namespace()?;
        let home = match network {
            _ if network == visitor.terms.network => Home::Own,
            _ if network == self.network || self.visitors.values().any(|other| other.terms.network == network) => {
                Home::Foreign
            }
            _ => Home::Nested,
        };
        let (v6, multipath) = (family == libc::AF_INET6, protocol == libc::IPPROTO_MPTCP);
        let case = Case { guest, calls, call, thread, copy, home, network, v6, multipath, again };
        match kind {
            Kind::Connect => self.connect(case, raw.architecture == call.architecture),
            Kind::Accept => self.accept(case),
            Kind::ChoosePath => choose_path(&case).map(|()| done(Ok(()))),
            _ => self.bind_or_listen(case, kind),
        }
    }

    /// As for a guest that is handed nothing.
    fn supervise(&mut self, guest: GuestId, call: &Call, again: bool) -> Answer {
        let Some(visitor) = self.visitors.get_mut(&guest) else { return Answer::Continue };
        let calls = visitor.handles[Handle::Calls];
        self.supervisor.decide(visitor, calls, call, again)
    }

    /// For a 32-bit program's call that could aim a socket elsewhere, and whose arguments we cannot hold still.
    fn trust_blindly(&self, guest: GuestId) -> Result<()> {
        let history = &self.policies.histories[guest.0 as usize];
        if !history.was_handed.get() {
            history.was_trusted.set(true);
        } else if self.is_restricted(guest) {
            let message = "refused a 32-bit program's socket call, which cannot be checked; run it with --path frames";
            self.shared.roster.tell(self.visitors[&guest].handles[Handle::Notices], message);
            return Err(Errno::NOSYS);
        }
        Ok(())
    }

    fn bind_or_listen(&mut self, mut case: Case, kind: Kind) -> Result<Step> {
        if case.home == Home::Foreign {
            match case.socket().tcp_info()? {
                // It was inherited.
                info if info.is_listening() && kind == Kind::Listen => return Ok(done(Ok(()))),
                info if !info.is_closed() => return Err(Errno::INVAL),
                _ if kind == Kind::Bind => self.take_back(&mut case)?,
                // So was this, with its address, unless the guest has had one from us.
                _ if case.network == self.network
                    && !self.policies.histories[case.guest.0 as usize].was_handed.get() => {}
                // A new one would not have its address. One of ours has none, unless we tied it to one.
                _ if case.network == self.network
                    && !self.visitors[&case.guest].settings.uplink.is_pinned()
                    && !case.socket().local_address()?.ip().is_unspecified() =>
                {
                    return Err(Errno::INVAL);
                }
                _ => self.take_back(&mut case)?,
            }
        }
        let (socket, call) = (case.socket(), &case.call);
        if let (Home::Own, Some(visitor)) = (case.home, self.visitors.get_mut(&case.guest))
            && let answer @ Answer::Done(_) =
                self.supervisor.serve(visitor, (case.thread.pid, socket), call, case.again)?
        {
            return Ok(Step::Answer(answer));
        }
        if kind == Kind::Listen {
            return Ok(done(socket.listen(int(call.arguments[1]))));
        }
        let address = call.raw_address()?;
        let port = address.get(2..4).and_then(|port| port.try_into().ok()).map_or(0, u16::from_be_bytes);
        // We have privileges in the guest's network that the caller may lack.
        if case.home == Home::Own
            && (1..super::visitors::first_free_port()).contains(&port.into())
            && !case.thread.may_bind_low_ports()
        {
            return Err(Errno::ACCESS);
        }
        Ok(done(socket.bind_raw(&address)))
    }
}

/// `setsockopt(fd, PATH_LEVEL, 1, &path)`, with 1 for frames and 2 for sockets.
fn choose_path(case: &Case) -> Result<()> {
    let ([_, _, name, pointer, size, _], mut value) = (case.call.arguments, [0; 4]);
    if int(name) != 1 || case.home == Home::Nested {
        return Err(Errno::NOPROTOOPT);
    }
    case.call.read(pointer, &mut value)?;
    match (i32::from_ne_bytes(value), case.home) {
        (1 | 2, _) if int(size) < 4 => Err(Errno::INVAL),
        (1, Home::Foreign) => Err(Errno::ISCONN),
        (2, Home::Foreign) => Ok(()),
        (path @ (1 | 2), _) => {
            case.socket().set(libc::SOL_SOCKET, libc::SO_MARK, &if path == 1 { FRAMES_MARK } else { 0 })
        }
        _ => Err(Errno::INVAL),
    }
}
