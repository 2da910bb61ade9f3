//! Carrying out the controller's orders.

use super::token::Token;
use super::{EPOLL, Worker};
use crate::fixed;
use crate::orders::{Answer, Done, LONGEST, Order};
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Fd, Result, epoll, passing};
use netweir_tree::MILLISECOND;
use rustix::fs::inotify;

impl Worker {
    pub(super) fn obey(&mut self) {
        let mut buffer = vec![0; LONGEST];
        let Ok(size) = fixed::ORDERS.receive(&mut buffer, libc::MSG_PEEK | libc::MSG_DONTWAIT) else { return };
        // One that cannot be read is from before an upgrade, and nobody waits for its answer.
        if let Ok((number, order)) = serde_json::from_slice::<(u64, Order)>(&buffer[..size]) {
            let lends_watcher = matches!(order, Order::Watcher);
            // One that the last worker died of is refused, or every worker would.
            let fatal = self.state.journal.obeying.get() && self.roster.faulted.is_set();
            self.state.journal.obeying.set(true);
            let result = if fatal { Err(netweir_sys::Errno::IO) } else { self.carry_out(order, number) };
            let answer: Answer = (number, result.map_err(|errno| errno.raw_os_error()));
            let watcher = Some(self.state.watcher.get()).filter(|watcher| lends_watcher && watcher.is_some());
            let _ = passing::send(fixed::ORDERS, &serde_json::to_vec(&answer).unwrap_or_default(), watcher.as_slice());
        }
        let _ = fixed::ORDERS.receive(&mut [], libc::MSG_DONTWAIT);
        self.state.journal.obeying.set(false);
    }

    fn carry_out(&mut self, order: Order, number: u64) -> Result<Done> {
        // A port that the guest closed before it asked for this must be free by now.
        self.close_watched();
        match order {
            Order::Bind(socket) => return self.bind(socket, number),
            Order::Listen(socket) => self.listen(socket, number)?,
            Order::Release { inode } => self.release(inode),
            Order::Publish { protocol, host, guest } => self.publish(protocol.into(), host, guest)?,
            Order::Addresses(addresses) => {
                self.state.addresses.truncate(0);
                for ip in addresses {
                    self.state.addresses.push(|row| row.set(Endpoint::new(ip, 0)));
                }
            }
            Order::Watcher => self.start_watcher()?,
            Order::Time { milliseconds } => self.meter.time_for(u64::from(milliseconds) * MILLISECOND),
            Order::Settle { guest_gone: true } => self.see_guest_off(),
            Order::Settle { guest_gone: false } => {}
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

    fn see_guest_off(&mut self) {
        self.read_waiting_frames();
        for (id, port) in self.state.ports.rows() {
            if port.is_live() {
                self.retire(id);
            }
        }
        self.state.guest_gone.set(true);
        self.sweep_flows();
    }
}
