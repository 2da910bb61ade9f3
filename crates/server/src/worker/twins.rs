//! Twins: for each socket that the guest binds, a host socket on the same address and
//! port, for as long as the guest's is open.

use super::Worker;
use super::ports::{BACKLOG, NewPort, is_dual, reuse_address};
use crate::orders::{Done, GuestSocket};
use crate::state::{GuestId, Origin, Port, Protocol};
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Fd, Result};
use std::net::SocketAddr;

impl Worker {
    /// Whether the host's port `real` is only the way to the guest's own port `guest`.
    pub(super) fn leads_back(&self, whose: GuestId, guest: Endpoint, real: Endpoint) -> bool {
        let listens = |port: &Port| {
            let ours = matches!(port.origin.get(), Origin::TWIN | Origin::PUBLISHED);
            ours && port.listening.get() && port.covers(guest.ip()) && port.host.get().port() == real.port()
        };
        self.find_port(whose, Protocol::TCP, guest.port(), listens).is_some()
    }

    /// The twin of a socket that the guest bound and now connects.
    pub(super) fn take_twin(&mut self, whose: GuestId, guest: Endpoint) -> Option<Fd> {
        let waits = |port: &Port| port.origin.get() == Origin::TWIN && !port.listening.get() && port.covers(guest.ip());
        self.find_port(whose, Protocol::TCP, guest.port(), waits).map(|id| self.remove_port(id))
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
        Ok(Done { port: port.guest.get().port(), published: port.origin.get() == Origin::TARGET, ..Done::default() })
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
        self.match_published(described.guest, port.guest.get().port());
        Ok(())
    }

    fn add_twin(&mut self, described: GuestSocket, order: u64) -> Result<u32> {
        let (protocol, v6) = (Protocol::from(described.protocol), described.address.is_ipv6());
        let (whose, guest) = (described.guest, Endpoint::from(described.address));
        self.check_port_quota(whose, protocol, guest)?;
        let mut new = NewPort {
            whose,
            origin: Origin::TARGET,
            protocol,
            socket: Fd::NONE,
            guest,
            host: guest,
            v6,
            raw: false,
            owner: Some((described, order)),
        };
        if self.find_port(whose, protocol, guest.port(), |port| port.origin.get() == Origin::PUBLISHED).is_some() {
            return self.add_port(new);
        }
        // A mapping on this port is left over from a closed socket, unless polling found its own.
        while let Some(id) = self.find_port(whose, protocol, guest.port(), |port| port.origin.get().is_mapping()) {
            if described.watch == 0 {
                return self.add_port(new);
            }
            self.close_port(id);
        }
        let blank = self.host_blank(whose, protocol, v6)?;
        let uplink = &self.guests[whose].uplink;
        // The host does not have a layout's address.
        let laid_out = self.layout(whose).and_then(|it| it.network(v6)).is_some_and(|it| it.address == guest.ip());
        let ip = if laid_out { crate::uplinks::unspecified(v6) } else { guest.ip() };
        let host = SocketAddr::new(uplink.narrow(ip, is_dual(&described)), guest.port());
        let opened = uplink.prepare(blank, protocol, v6, host.ip().is_loopback(), |socket| {
            if v6 {
                socket.set(libc::SOL_IPV6, libc::IPV6_V6ONLY, &i32::from(described.v6_only || laid_out))?;
            }
            reuse_address(socket, described.reuse_address)?;
            socket.set(libc::SOL_SOCKET, libc::SO_REUSEPORT, &i32::from(described.reuse_port))?;
            if !host.ip().is_unspecified() {
                // Whether the guest may bind this address is for its own kernel to say.
                socket.enable(libc::SOL_IP, libc::IP_FREEBIND)?;
            }
            uplink.bind(socket, v6, host)?;
            new.host = socket.local_address()?.into();
            Ok(())
        });
        // While `--interface` is missing, the guest can bind, but nobody can reach it.
        if opened != Err(Errno::NODEV) {
            (new.origin, new.socket, new.guest) = (Origin::TWIN, opened?, Endpoint::new(guest.ip(), new.host.port()));
        }
        self.add_port(new)
    }

    /// Has the twins of listeners stop listening under an allow-list, and start again without one.
    pub(super) fn match_twins(&mut self) {
        for (id, port) in
            self.state.ports.rows().filter(|(_, port)| port.origin.get() == Origin::TWIN && port.listening.get())
        {
            let socket = port.socket.get();
            match (socket.get(libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Ok(1i32), self.is_shut(port)) {
                (true, true) => {
                    super::EPOLL.remove(socket);
                    let _ = socket.shutdown(libc::SHUT_RD);
                }
                (false, false) => {
                    // A socket that let the kernel choose its port gives it up when it stops listening.
                    let bound =
                        self.guests[port.guest_id.get()].uplink.bind(socket, port.v6.get(), port.host.get().address());
                    if matches!(bound, Ok(()) | Err(Errno::INVAL)) && socket.listen(BACKLOG).is_ok() {
                        self.watch_port(id);
                    }
                }
                _ => {}
            }
        }
    }

    pub(super) fn release(&mut self, inode: u64) {
        if let Some(&id) = self.ports.by_owner.get(&inode) {
            self.retire(id);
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
            let senders =
                closed.iter().map(|&id| &self.state.ports[id]).filter(|port| port.protocol.get() == Protocol::UDP);
            for guest in senders.map(|port| port.guest_id.get()).collect::<std::collections::BTreeSet<_>>() {
                self.read_waiting_frames(guest);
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
