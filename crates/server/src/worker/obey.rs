//! Carrying out the controller's orders.

use super::token::Token;
use super::{EPOLL, Worker};
use crate::fixed;
use crate::orders::{Answer, Done, LONGEST, Order};
use netweir_flow::stream::Side;
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Fd, Result, epoll, passing};
use netweir_tree::{MILLISECOND, VifId};
use rustix::fs::inotify;
use std::os::fd::OwnedFd;

/// What we part with once an answer has taken a copy.
#[derive(Clone, Copy)]
enum Loan {
    None,
    Blank(Fd),
    Client(u32),
}

impl Worker {
    pub(super) fn obey(&mut self) {
        let mut buffer = vec![0; LONGEST];
        let Ok((size, fds)) = passing::peek(fixed::ORDERS, &mut buffer) else { return };
        // One that cannot be read is from before an upgrade, and nobody waits for its answer.
        if let Ok((number, order)) = serde_json::from_slice::<(u64, Order)>(&buffer[..size]) {
            // One that the last worker died of is refused, or every worker would.
            let fatal = self.state.journal.obeying.get() && self.roster.faulted.is_set();
            self.state.journal.obeying.set(true);
            let mut loan = Loan::None;
            let result = if fatal { Err(Errno::IO) } else { self.carry_out(&order, number, fds, &mut loan) };
            let lent: Vec<_> = match (order, loan) {
                _ if result.is_err() => Vec::new(),
                (Order::Watcher, _) => vec![self.state.watcher.get()],
                (Order::Lend(guest), _) => self.state.guest(guest).handles.get().open().collect(),
                (_, Loan::Blank(socket)) => vec![socket],
                (_, Loan::Client(id)) => vec![self.state.flows[id].socket(Side::Host)],
                _ => Vec::new(),
            };
            let answer: Answer = (number, result.map_err(|errno| errno.raw_os_error()));
            let _ = passing::send(fixed::ORDERS, &serde_json::to_vec(&answer).unwrap_or_default(), &lent);
            match loan {
                Loan::Blank(socket) => socket.close(),
                Loan::Client(id) => self.give_up(id),
                Loan::None => {}
            }
        }
        let _ = fixed::ORDERS.receive(&mut [], libc::MSG_DONTWAIT);
        self.state.journal.obeying.set(false);
    }

    fn carry_out(&mut self, order: &Order, number: u64, fds: Vec<OwnedFd>, loan: &mut Loan) -> Result<Done> {
        self.follow_policy();
        if order.guest().is_some_and(|guest| !self.state.guest(guest).is_live()) {
            return Err(Errno::SRCH);
        }
        // A port that the guest closed before it asked for this must be free by now.
        self.close_watched();
        match *order {
            Order::Sync | Order::Lend(_) => {}
            Order::Settle { gone: false, .. } => self.tell_notes(),
            Order::Blank(guest, place, v6) => *loan = Loan::Blank(self.blank_in(guest, place, v6)?),
            Order::Yield { guest, ends, wanted, defers } => {
                let deferring = &mut self.guests[guest].deferring;
                if defers {
                    deferring.insert(ends[0].port())
                } else {
                    deferring.remove(&ends[0].port())
                };
                let id = self.offer(guest, ends, wanted)?;
                *loan = Loan::Client(id);
                return Ok(Done { vif: self.state.flows[id].vif().0, ..Done::default() });
            }
            Order::Count(ref tallies) => self.count_handed(tallies),
            Order::OpenOutlet(subject) => self.open_outlet(subject, fds)?,
            Order::CloseDiversion(row) => {
                self.diversion_of(VifId(row)).into_iter().for_each(|row| self.close_outlet(row))
            }
            Order::Inject { guest, up } => self.take_injected(guest, up, fds.first().ok_or(Errno::MFILE)?)?,
            Order::Join(guest) => self.welcome_guest(guest, fds)?,
            Order::Taps(guest) => self.take_taps(guest, fds)?,
            Order::Sort(ref flows) => self.sort_flows(flows),
            Order::Kill(ref flows) => self.kill_flows(flows),
            Order::Stop => self.stopped = true,
            Order::Bind(socket) => return self.bind(socket, number),
            Order::Listen(socket) => self.listen(socket, number)?,
            Order::Release { inode } => self.release(inode),
            Order::Publish { guest, protocol, host, to } => self.publish(guest, protocol.into(), host, to.into())?,
            Order::Unpublish { guest, protocol, host, port } => self.unpublish(guest, protocol.into(), host, port),
            Order::Machine(guest, news) => self.hear_of_machine(guest, news),
            Order::Addresses(guest, ref addresses) => {
                let table = &self.state.guest(guest).addresses;
                table.truncate(0);
                for &ip in addresses {
                    table.push(|row| row.set(Endpoint::new(ip, 0)));
                }
            }
            Order::Watcher => self.start_watcher()?,
            Order::Time { milliseconds } => self.meter.time_for(u64::from(milliseconds) * MILLISECOND),
            Order::Settle { guest, gone: true } => self.see_guest_off(guest),
        }
        Ok(Done::default())
    }

    /// Not before it is needed: a user has only 128 inotify instances.
    fn start_watcher(&mut self) -> Result<()> {
        if !self.state.watcher.get().is_some() {
            let watcher = Fd::from(inotify::init(inotify::CreateFlags::NONBLOCK)?);
            EPOLL.add(watcher, epoll::IN, Token::Watcher.pack()).inspect_err(|_| watcher.close())?;
            commit(&self.state.watcher, watcher);
        }
        Ok(())
    }
}
