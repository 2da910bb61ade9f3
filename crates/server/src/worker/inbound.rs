//! Connections to the guest. We dial it from the client's own address: in the relay
//! every address is ours, and the host's addresses are on the guest's loopback too.

use super::Worker;
use super::token::{GENERATIONS, Token};
use crate::guests::{guest_index, relay_index};
use crate::state::{Flow, HostKey, Layer, Protocol};
use crate::uplinks::set_first_window;
use netweir_flow::stream::Side;
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Fd, Result, epoll};
use std::net::SocketAddr;

/// Connections accepted before other work has its turn.
const ACCEPTS_AT_ONCE: usize = 16;
/// Clients of one port that may wait for room in the guest's backlog. Others wait in the host's.
const MOST_DIALING: usize = 64;
const PAUSE: u64 = 20 * netweir_tree::MILLISECOND;

impl Worker {
    pub(super) fn accept_at_port(&mut self, port: u32) {
        for _ in 0..ACCEPTS_AT_ONCE {
            let listener = self.state.ports[port].socket.get();
            if self.flows.dialing(self.state, port).len() >= MOST_DIALING {
                super::EPOLL.remove(listener);
                return self.timers.set(self.now + PAUSE, super::timers::Timer::Accept(port));
            }
            let Some((socket, client)) = self.accept(listener, Token::Port(port), Layer::Uplink) else { break };
            self.receive_client(port, socket, client);
        }
    }

    /// Asks for a TCP port's clients, if it listens.
    pub(super) fn watch_port(&self, id: u32) {
        let port = &self.state.ports[id];
        if port.is_live() && port.listening.get() && port.socket.get().is_some() && !self.is_shut(port) {
            let _ = super::EPOLL.add(port.socket.get(), epoll::IN, Token::Port(id).pack());
        }
    }

    pub(super) fn receive_client(&mut self, port: u32, socket: Fd, client: SocketAddr) {
        let client = Endpoint::from(client);
        let guest = socket.local_address().ok().map(|asked| self.guest_address(port, Endpoint::from(asked).ip()));
        let whose = self.state.ports[port].guest_id.get();
        let id = guest.and_then(|guest| {
            // A machine that has shown no IPv6 address would not even refuse.
            let silent = self.guests[whose].settings.is_a_machine() && self.machine_address(whose).is_none();
            let as_asked = (guest, self.present(whose, guest.ip(), client, true));
            let (guest, (client, local)) = self.over_ipv4(whose, guest, client).filter(|_| silent).unwrap_or(as_asked);
            self.within_quota(whose, HostKey::new(Protocol::TCP, guest, client, true))
                .then(|| self.new_flow(whose, guest, client, local || client.ip() == guest.ip(), true))?
        });
        if let Some(id) = id {
            self.state.flows[id].sockets[Side::Host as usize].set(socket);
            self.state.flows[id].paced.set(self.state.ports[port].paced.get());
            self.begin(id);
            self.flows.dialing(self.state, port).push(id);
        } else {
            socket.close();
        }
        commit(&self.state.journal.accepting, 0);
        if let Some(id) = id {
            self.proceed(id);
        }
    }

    /// Connects to the guest. If its own `connect` is under way, the two meet in a simultaneous open.
    pub(super) fn dial(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        self.meter.enter(Layer::Guest);
        let mut dialed = self.dial_from(id, flow.remote.get());
        if flow.inbound.get() && matches!(dialed, Err(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL)) {
            dialed = self.dial_from(id, Endpoint::new(flow.remote.get().ip(), 0));
        }
        self.meter.enter(Layer::Flow);
        if dialed.is_err() || !self.watch(id, Side::Guest) || (flow.inbound.get() && !self.watch(id, Side::Host)) {
            self.give_up_dialing(id);
        }
    }

    fn dial_from(&mut self, id: u32, source: Endpoint) -> Result<()> {
        let flow = &self.state.flows[id];
        let (place, v6) = (&flow.sockets[Side::Guest as usize], source.is_v6());
        // A predecessor may have got this far.
        if !place.get().is_some() {
            let socket = self.guest_blank(flow.guest_id(), flow.local.get(), v6)?;
            if let size @ 1.. = self.pacing(flow.vif()).guest_buffer {
                set_first_window(socket, size);
            }
            socket.bind(self.on_link(flow, source)).inspect_err(|_| socket.close())?;
            if source.port() == 0 {
                self.unindex_flow(id);
                flow.remote.set(socket.local_address().map_or(source, Endpoint::from));
                self.index_flow(id);
            }
            commit(place, socket);
        }
        let socket = place.get();
        socket.connect(self.on_link(flow, flow.guest.get())).inspect_err(|_| {
            commit(place, Fd::NONE);
            socket.close();
        })
    }

    /// An address with the scope that it has in the guest's namespace, or in the relay's.
    fn on_link(&self, flow: &Flow, endpoint: Endpoint) -> SocketAddr {
        let mut address = endpoint.address();
        if let SocketAddr::V6(v6) = &mut address {
            let settings = &self.guests[flow.guest_id()].settings;
            v6.set_scope_id(if flow.local.get() { guest_index(settings) } else { relay_index(settings) });
        }
        address
    }

    pub(super) fn guest_answered(&mut self, id: u32, flags: u32) {
        let socket = self.state.flows[id].socket(Side::Guest);
        if flags & (epoll::ERROR | epoll::HANGUP) != 0 && socket.tcp_info().is_ok_and(|info| info.bytes_acked == 0) {
            self.give_up_dialing(id);
        } else {
            self.mark_open(id);
            self.advance(id);
        }
    }

    pub(super) fn give_up_dialing(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        if !flow.inbound.get() {
            return self.refuse(id, Errno::CONNREFUSED);
        }
        let Some((guest, (client, local))) = self.over_ipv4(flow.guest_id(), flow.guest.get(), self.real_end(flow))
        else {
            return self.reset(id);
        };
        let refused = flow.socket(Side::Guest);
        commit(&flow.sockets[Side::Guest as usize], Fd::NONE);
        refused.close();
        // What the refused socket has said is void, and the host's says its part again.
        flow.berth.generation.set((flow.berth.generation.get() + 1) % GENERATIONS);
        super::EPOLL.remove(flow.socket(Side::Host));
        flow.stream.clear();
        self.unindex_flow(id);
        flow.remote.set(client);
        flow.local.set(local || client.ip() == guest.ip());
        commit(&flow.guest, guest);
        self.index_flow(id);
        self.dial(id);
    }
}
