//! A guest's `accept`. We accept for it, and if the worker has parked that client, the program
//! gets the client's own socket instead.

use super::connecting::blocks;
use super::{Case, Home, Step, done, options};
use crate::controller::Controller;
use crate::controller::supervisor::int;
use crate::diagnostics::Identity;
use crate::handed::Handed;
use crate::orders::{self, Order};
use netweir_sys::notify::{Answer, Call};
use netweir_sys::{Errno, Fd, Result, address};
use netweir_tree::VifId;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::net::SocketFlags;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

/// As much of the client's address as the caller has room for, and its whole size.
fn tell_address(call: &Call, client: SocketAddr) -> Result<()> {
    let ([_, place, size_place, ..], bytes, mut room) = (call.arguments, address::bytes(client), [0; 4]);
    if place == 0 {
        return Ok(());
    }
    call.read(size_place, &mut room)?;
    let room = usize::try_from(i32::from_ne_bytes(room)).map_err(|_| Errno::INVAL)?;
    call.write(place, &bytes[..room.min(bytes.len())])?;
    call.write(size_place, &u32::try_from(bytes.len()).unwrap_or(0).to_ne_bytes())
}

impl Controller {
    pub(super) fn accept(&mut self, case: Case) -> Result<Step> {
        let (listener, call, visitor) = (case.socket(), &case.call, &self.visitors[&case.guest]);
        let flags = if libc::c_long::from(call.number) == libc::SYS_accept4 { int(call.arguments[3]) } else { 0 };
        let hopeless = visitor.terms.sorted == 0 && self.need_of(case.guest, visitor.terms.vif).is_some();
        let usual = flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == 0 && listener.tcp_info()?.is_listening();
        if case.home != Home::Own || hopeless || !usual {
            return Ok(Step::Answer(Answer::Continue));
        }
        if listener.poll(libc::POLLIN, 0) == 0 {
            return Ok(if blocks(listener) { Step::Wait(case.copy, Errno::AGAIN) } else { done(Err(Errno::AGAIN)) });
        }
        // The kernel leaves the client in the queue.
        if !case.thread.has_room_for_a_descriptor() {
            return Ok(Step::Answer(Answer::Continue));
        }
        let accepted = rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?;
        let ends = [Fd::of(&accepted).local_address()?, Fd::of(&accepted).peer_address()?];
        let (socket, row) = match self.claim_client(&case, ends) {
            Some((socket, row)) => (socket, Some(row)),
            None => (accepted, None),
        };
        tell_address(call, ends[1])?;
        fcntl_setfl(&socket, if flags & libc::SOCK_NONBLOCK == 0 { OFlags::empty() } else { OFlags::NONBLOCK })?;
        let fd = call.answer_with(case.calls, Fd::of(&socket), flags & libc::SOCK_CLOEXEC != 0)?;
        if let Some(row) = row {
            self.enrol(Fd::of(&socket), vec![Handed { fd, ..row }]);
        }
        Ok(Step::Answered)
    }

    /// The host's socket for a connection that the guest's listener has given us.
    fn claim_client(&mut self, case: &Case, ends: [SocketAddr; 2]) -> Option<(OwnedFd, Handed)> {
        let (guest, socket) =
            (case.guest, Identity { local: ends[0].into(), remote: ends[1].into(), ..Identity::default() });
        let mut row = Handed {
            socket,
            guest,
            holder: guest,
            pid: case.thread.pid,
            tag: self.tag_for(case),
            inbound: 1,
            ..Handed::default()
        };
        let history = &self.policies.histories[guest.0 as usize];
        let hindrance = options::hindrance(case.socket()).or(history.was_trusted.get().then_some("a 32-bit program"));
        let defers = case.socket().get(libc::SOL_TCP, libc::TCP_DEFER_ACCEPT) != Ok(0i32);
        let hindrance = hindrance
            .or(defers.then_some("a socket option"))
            .or_else(|| self.clear(&mut row).and_then(|()| self.make_room(None)).err());
        if let Some(why) = hindrance {
            self.handover.reasons.insert((self.visitors[&guest].terms.serial, socket.local, socket.remote), why);
        }
        let (answer, mut sockets) =
            orders::give(&Order::Yield { guest, ends, wanted: hindrance.is_none(), defers }).ok()?;
        let socket = sockets.pop()?;
        history.was_handed.set(true);
        // The worker's own options go, and the listener's are handed down.
        let _ = Fd::of(&socket).reset_on_close(false);
        for (level, name) in [(libc::SOL_TCP, libc::TCP_NODELAY), (libc::SOL_SOCKET, libc::SO_OOBINLINE)] {
            let _ = Fd::of(&socket).set(level, name, &0i32);
        }
        let _ = self.carry_options(case, Fd::of(&socket));
        Some((socket, Handed { vif: VifId(answer.vif), ..row }))
    }
}
