//! The connections of guests that we did not start, when those restart or leave.

use super::Worker;
use super::timers::Timer;
use crate::socket_table;
use crate::state::{GuestId, Phase};
use netweir_control::protocol::MachineNews;
use netweir_flow::Endpoint;
use netweir_flow::stream::Side;
use netweir_tree::{Direction, SECOND, add};
use std::net::IpAddr;

/// How long a machine that may have booted is asked about its connections.
const PROBING: u64 = 10 * SECOND;

impl Worker {
    pub(super) fn machine_address(&self, guest: GuestId) -> Option<IpAddr> {
        Some(self.state.machines[guest.0 as usize].address.get().ip()).filter(|ip| !ip.is_unspecified())
    }

    pub(super) fn hear_of_machine(&mut self, guest: GuestId, news: MachineNews) {
        let (state, machine) = (self.state, &self.state.machines[guest.0 as usize]);
        machine.address.set(news.address.map_or(Endpoint::default(), |ip| Endpoint::new(ip.into(), 0)));
        let totals = [(news.forged, &state.forged_frames), (news.malformed, &state.malformed_frames)];
        for (counted, (total, sum)) in machine.dropped.iter().zip(totals) {
            let new = total.saturating_sub(counted.replace(total));
            add(sum, new);
            self.tree[Direction::Up].count_drops(self.guests[guest].terms.vif, new);
        }
        if news.off {
            self.cut_connections(guest);
        } else if news.booted {
            self.probe_machine(guest, true);
            self.timers.set(self.now + PROBING, Timer::Probes(guest));
        }
    }

    /// A predecessor may have been probing.
    pub(super) fn end_probes_soon(&mut self) {
        for guest in self.guests.ids().into_iter().filter(|&guest| self.guests[guest].settings.is_a_machine()) {
            self.timers.set(self.now + PROBING, Timer::Probes(guest));
        }
    }

    fn flows_of(&self, guest: GuestId) -> impl Iterator<Item = u32> + use<> {
        self.state.flows.rows().filter(move |(_, flow)| flow.is_live() && flow.guest_id() == guest).map(|(id, _)| id)
    }

    /// A kernel answers a keep-alive probe with a reset if it has forgotten the connection.
    pub(super) fn probe_machine(&mut self, guest: GuestId, wanted: bool) {
        for id in self.flows_of(guest) {
            let flow = self.take_in_hand(id);
            if flow.phase.get() == Phase::OPEN && self.unshelve(id) {
                let socket = flow.socket(Side::Guest);
                let _ = socket.set(libc::SOL_SOCKET, libc::SO_KEEPALIVE, &i32::from(wanted));
                for (option, value) in [(libc::TCP_KEEPCNT, 127), (libc::TCP_KEEPINTVL, 1), (libc::TCP_KEEPIDLE, 1)] {
                    let _ = socket.set(libc::SOL_TCP, option, &value);
                }
                // The sweep sets its own probes again.
                flow.watched.set(wanted);
            }
        }
        self.sweep_soon();
    }

    /// Resets the connections that the guest has not finished writing to. Its processes may live on,
    /// and must not keep a network.
    pub(super) fn cut_connections(&mut self, guest: GuestId) {
        let closing = socket_table::tcp_closing(self.state.guest(guest).handles.get());
        for id in self.flows_of(guest) {
            let flow = self.take_in_hand(id);
            if flow.phase.get() == Phase::OPEN && !self.unshelve(id) {
                continue;
            }
            let finished = flow.phase.get() == Phase::OPEN
                && (closing.contains(&(flow.guest.get().port(), flow.remote.get().port()))
                    || flow.socket(Side::Guest).poll(libc::POLLRDHUP, 0) != 0);
            if !finished {
                self.reset(id);
            }
        }
    }
}
