//! The table of the host's ports that stand for the guest's: twins, published ports and mappings.

use super::token::Token;
use super::{EPOLL, Worker};
use crate::orders::GuestSocket;
use crate::state::{GuestId, HostKey, Origin, Port, Protocol, Slots, State};
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Fd, Result, epoll};
use rustc_hash::FxHashMap;

pub const BACKLOG: i32 = 4096;

pub struct Ports {
    slots: Slots,
    by_number: FxHashMap<(GuestId, Protocol, u16), Vec<u32>>,
    pub by_owner: FxHashMap<u64, u32>,
    pub by_watch: FxHashMap<i32, u32>,
}

impl Ports {
    pub fn new(state: &State) -> Ports {
        let slots = Slots::scan(&state.ports, Port::is_live);
        let mut ports = Ports {
            slots,
            by_number: FxHashMap::default(),
            by_owner: FxHashMap::default(),
            by_watch: FxHashMap::default(),
        };
        state.ports.rows().filter(|(_, port)| port.is_live()).for_each(|(id, port)| ports.index(id, port));
        ports
    }

    pub fn live(&self) -> usize {
        self.slots.live()
    }

    /// The ports for this port number of the guest's.
    pub fn numbered(&self, guest: GuestId, protocol: Protocol, number: u16) -> &[u32] {
        self.by_number.get(&(guest, protocol, number)).map_or(&[], Vec::as_slice)
    }

    fn index(&mut self, id: u32, port: &Port) {
        self.by_number.entry((port.guest_id.get(), port.protocol.get(), port.guest.get().port())).or_default().push(id);
        if matches!(port.origin.get(), Origin::TWIN | Origin::TARGET) {
            self.by_owner.insert(port.owner.get(), id);
            self.by_watch.insert(port.watch.get(), id);
        }
    }

    fn unindex(&mut self, id: u32, port: &Port) {
        let key = (port.guest_id.get(), port.protocol.get(), port.guest.get().port());
        if self.by_number.get_mut(&key).is_some_and(|ids| {
            ids.retain(|&other| other != id);
            ids.is_empty()
        }) {
            self.by_number.remove(&key);
        }
        if matches!(port.origin.get(), Origin::TWIN | Origin::TARGET) {
            self.by_owner.remove(&port.owner.get());
            self.by_watch.remove(&port.watch.get());
        }
    }
}

/// What a new port's record says.
#[derive(Clone, Copy)]
pub struct NewPort {
    pub whose: GuestId,
    pub origin: Origin,
    pub protocol: Protocol,
    pub socket: Fd,
    pub guest: Endpoint,
    pub host: Endpoint,
    pub v6: bool,
    pub raw: bool,
    /// The guest's socket, and the number of the order about it.
    pub owner: Option<(GuestSocket, u64)>,
}

impl Worker {
    pub(super) fn add_port(&mut self, new: NewPort) -> Result<u32> {
        let Some(id) = self.ports.slots.take(&self.state.ports) else {
            new.socket.close();
            return Err(Errno::NOBUFS);
        };
        let port = &self.state.ports[id];
        port.guest_id.set(new.whose);
        port.paced.take();
        port.socket.set(new.socket);
        port.protocol.set(new.protocol);
        port.guest.set(new.guest);
        port.host.set(new.host);
        port.v6.set(new.v6);
        port.raw.set(new.raw);
        port.listening.set(false);
        port.last_used.set(self.now);
        port.dual.set(new.owner.is_some_and(|(socket, _)| is_dual(&socket)));
        port.owner.set(new.owner.map_or(0, |(socket, _)| socket.inode));
        port.watch.set(new.owner.map_or(0, |(socket, _)| socket.watch));
        port.order.set(new.owner.map_or(0, |(_, order)| order));
        if new.protocol != Protocol::TCP && new.socket.is_some() {
            let _ = EPOLL.add(new.socket, epoll::IN, Token::Port(id).pack());
        }
        commit(&port.origin, new.origin);
        self.ports.index(id, port);
        self.guests[new.whose].ports += 1;
        Ok(id)
    }

    /// Frees the record, and returns the socket that it owned.
    pub(super) fn remove_port(&mut self, id: u32) -> Fd {
        let port = &self.state.ports[id];
        self.end_conversations(id);
        self.ports.unindex(id, port);
        commit(&port.origin, Origin::FREE);
        self.ports.slots.give_back(id);
        self.guests[port.guest_id.get()].ports -= 1;
        port.socket.get()
    }

    pub(super) fn close_port(&mut self, id: u32) {
        let port = &self.state.ports[id];
        let was_target = port.origin.get() == Origin::TARGET;
        let socket = self.remove_port(id);
        // A process that was just forked from the keeper may still hold a copy.
        if socket.is_some() {
            EPOLL.remove(socket);
        }
        socket.close();
        if was_target {
            self.match_published(port.guest_id.get(), port.guest.get().port());
        }
    }

    pub(super) fn port_event(&mut self, id: u32, flags: u32) {
        match self.state.ports.get(id).filter(|port| port.is_live()).map(|port| port.protocol.get()) {
            Some(Protocol::TCP) => self.accept_at_port(id),
            Some(_) => self.read_datagrams(id, flags),
            None => {}
        }
    }

    pub(super) fn find_port(
        &self,
        guest: GuestId,
        protocol: Protocol,
        number: u16,
        wanted: impl Fn(&Port) -> bool,
    ) -> Option<u32> {
        self.ports.numbered(guest, protocol, number).iter().copied().find(|&id| wanted(&self.state.ports[id]))
    }

    pub(super) fn check_port_quota(&mut self, whose: GuestId, protocol: Protocol, guest: Endpoint) -> Result<()> {
        self.make_room();
        if self.within_quota(whose, HostKey::new(protocol, guest, guest, true)) { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    pub(super) fn start_listening(&mut self, id: u32) -> Result<()> {
        let port = &self.state.ports[id];
        let socket = port.socket.get();
        if socket.is_some() && !port.listening.get() {
            let pacing = self.pacing(self.guests[port.guest_id.get()].terms.vif);
            pacing.prepare_host(socket);
            port.paced.set(pacing.on_host_only());
            if !self.is_shut(port) {
                socket.listen(BACKLOG)?;
            }
        }
        port.listening.set(true);
        self.watch_port(id);
        Ok(())
    }

    /// Closes the port of a socket that the guest has closed, once its last datagrams have left.
    pub(super) fn retire(&mut self, id: u32) {
        let port = &self.state.ports[id];
        if port.protocol.get() == Protocol::UDP {
            self.guests[port.guest_id.get()].refusals.forget(port.guest.get().port());
            self.refilter_loopback(port.guest_id.get());
        }
        // A published port must be free for the next guest at once.
        if self.has_backlog(id) && port.origin.get() != Origin::PUBLISHED {
            self.ports.unindex(id, port);
            commit(&port.origin, Origin::MAPPING);
            self.ports.index(id, port);
            self.sweep_mappings_soon();
        } else {
            self.close_port(id);
        }
    }
}

pub fn is_dual(socket: &GuestSocket) -> bool {
    socket.address.is_ipv6() && socket.address.ip().is_unspecified() && !socket.v6_only
}

pub fn reuse_address(socket: Fd, reuse: bool) -> Result<()> {
    socket.set(libc::SOL_SOCKET, libc::SO_REUSEADDR, &i32::from(reuse))
}
