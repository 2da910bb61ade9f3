//! Calls that block: a `connect` until it is answered, an `accept` until a client comes.
//!
//! Each is noted in the policy mapping, so that a successor takes it up again.

use super::caller::{Signalled, Thread};
use super::connecting::outcome;
use crate::controller::Controller;
use crate::guests::command::calls::{self, Kind};
use crate::handed::{MOST_WAITING, Waiting};
use crate::state::{GuestId, Handle};
use netweir_sys::notify::{Answer, Call};
use netweir_sys::{Errno, Fd, now, process};
use netweir_tree::{MICROSECOND, MILLISECOND, SECOND};
use rustix::event::PollFlags;
use std::os::fd::OwnedFd;

/// How often we look for a thread's signals: after as long as it has waited, within these.
const LOOKS: (u64, u64) = (2 * MILLISECOND, 50 * MILLISECOND);
/// The kernel runs the handler, and then makes the call again or fails it with `EINTR`, as the handler has asked.
const RESTART: i32 = 512;
const MOST_ATTEMPTS: u32 = 3;

pub struct Wait {
    guest: GuestId,
    row: u32,
    call: Call,
    thread: Thread,
    socket: OwnedFd,
    accepts: bool,
    since: u64,
    /// From `SO_SNDTIMEO` or `SO_RCVTIMEO`.
    deadline: Option<u64>,
    late: Errno,
    next_look: u64,
    /// What the last look found.
    signalled: Signalled,
}

impl Controller {
    pub(super) fn let_wait(&mut self, guest: GuestId, call: Call, socket: OwnedFd, late: Errno) {
        let (table, visitor) = (&self.policies.waiting, &self.visitors[&guest]);
        let (calls, accepts) = (visitor.handles[Handle::Calls], calls::kind(&call) == Kind::Accept);
        let row = table.rows().find(|(_, row)| row.get().guest == 0).map(|(row, _)| row).or_else(|| table.push(|_| {}));
        let has_room = self.handover.waits.iter().filter(|wait| wait.guest == guest).count() < MOST_WAITING / 4;
        let (Some(row), Ok(thread)) =
            (row.filter(|_| has_room), self.handover.callers.thread(call.thread.cast_signed()))
        else {
            return call.answer(calls, if accepts { Answer::Continue } else { Answer::Done(Err(Errno::NOBUFS)) });
        };
        table[row].set(Waiting { call, guest: visitor.terms.serial });
        let limit = Fd::of(&socket).get(libc::SOL_SOCKET, if accepts { libc::SO_RCVTIMEO } else { libc::SO_SNDTIMEO });
        let [seconds, microseconds]: [u64; 2] = limit.unwrap_or_default();
        let (since, limit) = (now(), seconds.saturating_mul(SECOND).saturating_add(microseconds * MICROSECOND));
        let (deadline, next_look) = ((limit != 0).then(|| since.saturating_add(limit)), since + LOOKS.0);
        self.handover.waits.push(Wait {
            guest,
            row,
            call,
            thread,
            socket,
            accepts,
            since,
            deadline,
            late,
            next_look,
            signalled: Signalled::No,
        });
    }

    /// For each call, its socket and its thread.
    pub(in crate::controller) fn awaited(&self) -> impl Iterator<Item = (Fd, PollFlags)> {
        let wanted = |wait: &Wait| if wait.accepts { PollFlags::IN } else { PollFlags::OUT };
        self.handover
            .waits
            .iter()
            .flat_map(move |wait| [(Fd::of(&wait.socket), wanted(wait)), (wait.thread.handle(), PollFlags::IN)])
    }

    pub(in crate::controller) fn next_look(&self) -> Option<u64> {
        self.handover.waits.iter().map(|wait| wait.next_look.min(wait.deadline.unwrap_or(u64::MAX))).min()
    }

    /// `ready` is in the order of [`Controller::awaited`].
    pub(in crate::controller) fn tend_waits(&mut self, ready: &[PollFlags]) {
        let (time, crowd) = (now(), ready.len() as u64 * MILLISECOND / 4);
        for (index, [socket, thread]) in ready.as_chunks().0.iter().enumerate().rev() {
            let wait = &mut self.handover.waits[index];
            let calls = self.visitors.get(&wait.guest).map_or(Fd::NONE, |visitor| visitor.handles[Handle::Calls]);
            let is_ready = !socket.is_empty();
            let answer = if !thread.is_empty() {
                None
            } else if wait.deadline.is_some_and(|deadline| deadline <= time) && !is_ready {
                Some(Answer::Done(Err(wait.late)))
            } else if is_ready {
                // Another thread may have had the client.
                if wait.accepts && Fd::of(&wait.socket).poll(libc::POLLIN, 0) == 0 {
                    continue;
                }
                let socket = Fd::of(&wait.socket);
                (!wait.accepts).then(|| {
                    Answer::Done(match outcome(socket) {
                        Err(Errno::ISCONN) => Ok(()),
                        // Another thread may have shut it down.
                        Err(Errno::NETUNREACH) => Err(socket.take_error().unwrap_or(Errno::NETUNREACH)),
                        result => result,
                    })
                })
            } else if time < wait.next_look {
                continue;
            } else {
                wait.next_look = time + (time - wait.since).clamp(LOOKS.0, LOOKS.1).max(crowd);
                let signalled = wait.thread.signalled();
                match (signalled, std::mem::replace(&mut wait.signalled, signalled)) {
                    _ if !wait.call.is_waiting(calls) => None,
                    (Signalled::No, _) | (Signalled::Perhaps, Signalled::No) => continue,
                    _ if wait.accepts => Some(Answer::Continue),
                    (Signalled::Yes, _) if wait.deadline.is_none() => {
                        Some(Answer::Done(Err(Errno::from_raw_os_error(RESTART))))
                    }
                    _ => Some(Answer::Done(Err(Errno::INTR))),
                }
            };
            let Wait { guest, row, call, socket, thread, .. } = self.handover.waits.swap_remove(index);
            match answer {
                Some(answer) => {
                    // First, so that the program's `close` is the last.
                    drop(socket);
                    call.answer(calls, answer);
                }
                None if call.is_waiting(calls) => self.take_up(guest, call, Some((thread, socket))),
                None => {}
            }
            self.policies.waiting[row].set(Waiting::default());
        }
    }

    fn take_up(&mut self, guest: GuestId, call: Call, held: Option<(Thread, OwnedFd)>) {
        process::die_in(crate::controller::supervisor::PATIENCE_SECONDS);
        self.serve_call(guest, call, true, held);
        process::die_in(0);
    }

    /// Closes our copies of the listeners of threads that have died, so that their ports are free.
    pub(in crate::controller) fn forget_dead_waits(&mut self) {
        let is_dead = |wait: &mut Wait| {
            self.visitors.get(&wait.guest).is_none_or(|visitor| !wait.call.is_waiting(visitor.handles[Handle::Calls]))
        };
        for wait in self.handover.waits.extract_if(.., is_dead) {
            self.policies.waiting[wait.row].set(Waiting::default());
        }
    }

    /// Takes up the calls that a predecessor left: those that wait, and the one that it died over.
    pub(in crate::controller) fn resume_calls(&mut self) {
        let roster = self.shared.roster;
        let confined = || self.visitors.values().filter(|visitor| visitor.settings.sockets);
        let guest_of = |serial| confined().find(|visitor| visitor.terms.serial == serial).map(|visitor| visitor.id);
        let mut left: Vec<_> = self
            .policies
            .waiting
            .rows()
            .map(|(row, waiting)| (Some(row), guest_of(waiting.get().guest), waiting.get().call))
            .collect();
        left.push((
            None,
            confined().map(|visitor| visitor.id).find(|guest| guest.0 == roster.caller.get()),
            roster.call.get(),
        ));
        let stubborn = confined().next().is_some() && roster.attempts.count() >= MOST_ATTEMPTS;
        for (row, guest, call) in left {
            let taken = self.handover.waits.iter().any(|wait| (Some(wait.guest), wait.call.id) == (guest, call.id));
            let calls = guest.map(|guest| (guest, self.visitors[&guest].handles[Handle::Calls]));
            match calls.filter(|&(_, calls)| !taken && call.is_waiting(calls)) {
                Some((_, calls)) if stubborn && row.is_none() => call.answer(calls, Answer::Done(Err(Errno::NOBUFS))),
                Some((guest, _)) => self.take_up(guest, call, None),
                None => {}
            }
            // A free row may have been taken meanwhile.
            if let Some(row) = row.filter(|&row| self.handover.waits.iter().all(|wait| wait.row != row)) {
                self.policies.waiting[row].set(Waiting::default());
            }
        }
    }
}
