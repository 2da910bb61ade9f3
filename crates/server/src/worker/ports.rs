//! The host's ports that stand for the guest's: twins of the sockets that it binds, and
//! published ports. A TCP port listens only while the guest does, so that a client is
//! refused rather than accepted and reset.

use super::token::Token;
use super::{EPOLL, Worker};
use crate::orders::{Done, GuestSocket};
use crate::state::{HostKey, Origin, Port, Protocol, Slots, State};
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Fd, Result, epoll};
use rustc_hash::FxHashMap;
use std::net::{IpAddr, SocketAddr};

const BACKLOG: i32 = 4096;

pub struct Ports {
    slots: Slots,
    by_number: FxHashMap<(Protocol, u16), Vec<u32>>,
    by_owner: FxHashMap<u64, u32>,
    by_watch: FxHashMap<i32, u32>,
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
    pub fn numbered(&self, protocol: Protocol, number: u16) -> &[u32] {
        self.by_number.get(&(protocol, number)).map_or(&[], Vec::as_slice)
    }

    fn index(&mut self, id: u32, port: &Port) {
        self.by_number.entry((port.protocol.get(), port.guest.get().port())).or_default().push(id);
        if matches!(port.origin.get(), Origin::TWIN | Origin::TARGET) {
            self.by_owner.insert(port.owner.get(), id);
            self.by_watch.insert(port.watch.get(), id);
        }
    }

    fn unindex(&mut self, id: u32, port: &Port) {
        let key = (port.protocol.get(), port.guest.get().port());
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
        Ok(id)
    }

    /// Frees the record, and returns the socket that it owned.
    fn remove_port(&mut self, id: u32) -> Fd {
        let port = &self.state.ports[id];
        self.end_conversations(id);
        self.ports.unindex(id, port);
        commit(&port.origin, Origin::FREE);
        self.ports.slots.give_back(id);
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
            self.match_published(port.guest.get().port());
        }
    }

    pub(super) fn port_event(&mut self, id: u32, flags: u32) {
        match self.state.ports.get(id).filter(|port| port.is_live()).map(|port| port.protocol.get()) {
            Some(Protocol::TCP) => self.accept_at_port(id),
            Some(_) => self.read_datagrams(id, flags),
            None => {}
        }
    }

    fn find_port(&self, protocol: Protocol, number: u16, wanted: impl Fn(&Port) -> bool) -> Option<u32> {
        self.ports.numbered(protocol, number).iter().copied().find(|&id| wanted(&self.state.ports[id]))
    }

    pub(super) fn twin_listens(&self, guest: Endpoint) -> bool {
        let listens =
            |port: &Port| port.origin.get() == Origin::TWIN && port.listening.get() && port.covers(guest.ip());
        self.find_port(Protocol::TCP, guest.port(), listens).is_some()
    }

    /// The twin of a socket that the guest bound and now connects.
    pub(super) fn take_twin(&mut self, guest: Endpoint) -> Option<Fd> {
        let waits = |port: &Port| port.origin.get() == Origin::TWIN && !port.listening.get() && port.covers(guest.ip());
        self.find_port(Protocol::TCP, guest.port(), waits).map(|id| self.remove_port(id))
    }

    /// Where in the guest a client of this port is sent, given the host's address that it asked.
    pub(super) fn guest_address(&self, id: u32, asked: IpAddr) -> Endpoint {
        let port = &self.state.ports[id];
        let (protocol, number) = (port.protocol.get(), port.guest.get().port());
        let serves = |other: &Port| other.origin.get() == Origin::TARGET && other.covers(asked);
        // The guest may serve a published port on just one other address.
        let narrow = |other: &Port| {
            let ip = other.guest.get().ip();
            other.origin.get() == Origin::TARGET
                && ip.is_ipv6() == asked.is_ipv6()
                && (asked.is_loopback() || !ip.is_loopback())
        };
        let target = self.find_port(protocol, number, serves).or_else(|| self.find_port(protocol, number, narrow));
        let bound = target
            .filter(|_| port.origin.get() == Origin::PUBLISHED)
            .map_or(port, |target| &self.state.ports[target])
            .guest
            .get()
            .ip();
        Endpoint::new(if bound.is_unspecified() { asked } else { bound }, number)
    }

    fn check_port_quota(&mut self, protocol: Protocol, guest: Endpoint) -> Result<()> {
        self.make_room();
        if self.within_quota(HostKey::new(protocol, guest, guest, true)) { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    pub(super) fn publish(&mut self, protocol: Protocol, host: SocketAddr, number: u16) -> Result<()> {
        let same = |port: &Port| port.origin.get() == Origin::PUBLISHED && port.host.get() == host.into();
        if self.find_port(protocol, number, same).is_some() {
            return Ok(());
        }
        let (v6, guest) = (host.is_ipv6(), Endpoint::new(crate::uplinks::unspecified(host.is_ipv6()), number));
        self.check_port_quota(protocol, guest)?;
        let socket = self.uplink.open(protocol, v6, host.ip().is_loopback(), |socket| {
            if v6 {
                socket.enable(libc::SOL_IPV6, libc::IPV6_V6ONLY)?;
            }
            // On, to get past an earlier guest's closed connections. Off, to keep others out.
            reuse_address(socket, protocol == Protocol::TCP)?;
            socket.bind(self.uplink.spell(v6, host))?;
            if protocol == Protocol::TCP {
                // Until a port has listened once, the kernel lets others that reuse addresses bind it unchecked.
                socket.listen(0)?;
                socket.shutdown(libc::SHUT_RD)?;
            }
            reuse_address(socket, false)
        })?;
        self.add_port(NewPort {
            origin: Origin::PUBLISHED,
            protocol,
            socket,
            guest,
            host: host.into(),
            v6,
            raw: false,
            owner: None,
        })?;
        self.match_published(number);
        Ok(())
    }

    /// Has each published TCP port of this number listen if the guest does, and only then.
    pub(super) fn match_published(&mut self, number: u16) {
        for id in self.ports.numbered(Protocol::TCP, number).to_vec() {
            let port = &self.state.ports[id];
            let serves = |other: &Port| {
                other.origin.get() == Origin::TARGET
                    && other.listening.get()
                    && (other.dual.get() || other.guest.get().is_v6() == port.v6.get())
            };
            if port.origin.get() != Origin::PUBLISHED {
                continue;
            }
            let socket = port.socket.get();
            if self.find_port(Protocol::TCP, number, serves).is_some() {
                if let Err(errno) = reuse_address(socket, true).and_then(|()| self.start_listening(id)) {
                    let (number, why) = (port.host.get().port(), crate::guests::command::describe(errno));
                    self.roster.tell(&format!(
                        "cannot listen on the published port {number}: {why}; free it, and start the command again"
                    ));
                }
            } else if port.listening.get() {
                EPOLL.remove(socket);
                port.listening.set(false);
                let _ = socket.shutdown(libc::SHUT_RD).and_then(|()| reuse_address(socket, false));
            }
        }
    }

    fn start_listening(&mut self, id: u32) -> Result<()> {
        let port = &self.state.ports[id];
        let socket = port.socket.get();
        if socket.is_some() && !port.listening.get() {
            self.pacing.prepare_host(socket);
            socket.listen(BACKLOG)?;
        }
        port.listening.set(true);
        self.watch_port(id);
        Ok(())
    }

    pub(super) fn bind(&mut self, described: GuestSocket, order: u64) -> Result<Done> {
        let known = self.ports.by_owner.get(&described.inode).copied();
        let id = match known.filter(|&id| self.state.ports[id].order.get() == order) {
            Some(id) => id,
            None => {
                known.into_iter().for_each(|id| self.close_port(id));
                self.add_twin(described, order)?
            }
        };
        let port = &self.state.ports[id];
        Ok(Done { port: port.guest.get().port(), published: port.origin.get() == Origin::TARGET })
    }

    pub(super) fn listen(&mut self, described: GuestSocket, order: u64) -> Result<()> {
        let id =
            self.ports.by_owner.get(&described.inode).copied().map_or_else(|| self.add_twin(described, order), Ok)?;
        let port = &self.state.ports[id];
        if port.socket.get().is_some() {
            // It may have been set since the bind.
            reuse_address(port.socket.get(), described.reuse_address)?;
        }
        self.start_listening(id)?;
        self.match_published(port.guest.get().port());
        Ok(())
    }

    fn add_twin(&mut self, described: GuestSocket, order: u64) -> Result<u32> {
        let (protocol, v6) = (Protocol::from(described.protocol), described.address.is_ipv6());
        let guest = Endpoint::from(described.address);
        self.check_port_quota(protocol, guest)?;
        let mut new = NewPort {
            origin: Origin::TARGET,
            protocol,
            socket: Fd::NONE,
            guest,
            host: guest,
            v6,
            raw: false,
            owner: Some((described, order)),
        };
        if self.find_port(protocol, guest.port(), |port| port.origin.get() == Origin::PUBLISHED).is_some() {
            return self.add_port(new);
        }
        // A mapping on this port is left over from a closed socket, unless polling found its own.
        while let Some(id) = self.find_port(protocol, guest.port(), |port| port.origin.get().is_mapping()) {
            if described.watch == 0 {
                return self.add_port(new);
            }
            self.close_port(id);
        }
        let host = SocketAddr::new(self.uplink.narrow(guest.ip(), is_dual(&described)), guest.port());
        let opened = self.uplink.open(protocol, v6, host.ip().is_loopback(), |socket| {
            if v6 {
                socket.set(libc::SOL_IPV6, libc::IPV6_V6ONLY, &i32::from(described.v6_only))?;
            }
            reuse_address(socket, described.reuse_address)?;
            socket.set(libc::SOL_SOCKET, libc::SO_REUSEPORT, &i32::from(described.reuse_port))?;
            if !host.ip().is_unspecified() {
                // Whether the guest may bind this address is for its own kernel to say.
                socket.enable(libc::SOL_IP, libc::IP_FREEBIND)?;
            }
            socket.bind(self.uplink.spell(v6, host))?;
            new.host = socket.local_address()?.into();
            Ok(())
        });
        // While `--interface` is missing, the guest can bind, but nobody can reach it.
        if opened != Err(Errno::NODEV) {
            (new.origin, new.socket, new.guest) = (Origin::TWIN, opened?, Endpoint::new(guest.ip(), new.host.port()));
        }
        self.add_port(new)
    }

    pub(super) fn release(&mut self, inode: u64) {
        if let Some(&id) = self.ports.by_owner.get(&inode) {
            self.retire(id);
        }
    }

    /// Closes the port of a socket that the guest has closed, once its last datagrams have left.
    pub(super) fn retire(&mut self, id: u32) {
        let port = &self.state.ports[id];
        if port.protocol.get() == Protocol::UDP {
            self.refusals.forget(port.guest.get().port());
            self.refilter_loopback();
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

    /// Retires the ports of the sockets that inotify reports closed.
    pub(super) fn close_watched(&mut self) {
        let (watcher, journal) = (self.state.watcher.get(), &self.state.journal.closed);
        // The first round is for what a predecessor read. Watches are not numbered twice.
        loop {
            let closed: Vec<_> = journal
                .get()
                .iter()
                .filter(|event| event[0] > 0)
                .filter_map(|event| self.ports.by_watch.get(&event[0]).copied())
                .collect();
            if closed.iter().any(|&id| self.state.ports[id].protocol.get() == Protocol::UDP) {
                self.read_waiting_frames();
            }
            for id in closed {
                if matches!(self.state.ports[id].origin.get(), Origin::TWIN | Origin::TARGET) {
                    self.retire(id);
                }
            }
            commit(journal, Default::default());
            if !watcher.is_some() || watcher.read_into(journal).is_err() {
                break;
            }
        }
    }
}

fn is_dual(socket: &GuestSocket) -> bool {
    socket.address.is_ipv6() && socket.address.ip().is_unspecified() && !socket.v6_only
}

fn reuse_address(socket: Fd, reuse: bool) -> Result<()> {
    socket.set(libc::SOL_SOCKET, libc::SO_REUSEADDR, &i32::from(reuse))
}
