//! Published ports. A command's TCP port listens only while the command does, so that a client is
//! refused rather than accepted and reset. Of other guests, we do not see every listener.

use super::ports::{NewPort, reuse_address};
use super::{EPOLL, Worker};
use crate::state::{GuestId, Origin, Port, Protocol};
use netweir_flow::Endpoint;
use netweir_sys::Result;
use std::net::{IpAddr, SocketAddr};

impl Worker {
    /// Where in the guest a client of this port is sent, given the host's address that it asked.
    pub(super) fn guest_address(&self, id: u32, asked: IpAddr) -> Endpoint {
        let port = &self.state.ports[id];
        let (whose, protocol, number) = (port.guest_id.get(), port.protocol.get(), port.guest.get().port());
        let serves = |other: &Port| other.origin.get() == Origin::TARGET && other.covers(asked);
        // The guest may serve a published port on just one other address.
        let narrow = |other: &Port| {
            let ip = other.guest.get().ip();
            other.origin.get() == Origin::TARGET
                && ip.is_ipv6() == asked.is_ipv6()
                && (asked.is_loopback() || !ip.is_loopback())
        };
        let target =
            self.find_port(whose, protocol, number, serves).or_else(|| self.find_port(whose, protocol, number, narrow));
        let bound = target
            .filter(|_| port.origin.get() == Origin::PUBLISHED)
            .map_or(port, |target| &self.state.ports[target])
            .guest
            .get()
            .ip();
        Endpoint::new(if bound.is_unspecified() { self.inside(whose, asked) } else { bound }, number)
    }

    pub(super) fn publish(
        &mut self,
        whose: GuestId,
        protocol: Protocol,
        host: SocketAddr,
        guest: Endpoint,
    ) -> Result<()> {
        let (v6, number) = (host.is_ipv6(), guest.port());
        let same = |port: &Port| port.origin.get() == Origin::PUBLISHED && port.host.get() == host.into();
        if self.find_port(whose, protocol, number, same).is_some() {
            return Ok(());
        }
        self.check_port_quota(whose, protocol, guest)?;
        let blank = self.host_blank(whose, protocol, v6)?;
        let uplink = &self.guests[whose].uplink;
        let socket = uplink.prepare(blank, protocol, v6, host.ip().is_loopback(), |socket| {
            if v6 {
                socket.enable(libc::SOL_IPV6, libc::IPV6_V6ONLY)?;
            }
            // On, to get past an earlier guest's closed connections. Off, to keep others out.
            reuse_address(socket, protocol == Protocol::TCP)?;
            uplink.bind(socket, v6, host)?;
            if protocol == Protocol::TCP {
                // Until a port has listened once, the kernel lets others that reuse addresses bind it unchecked.
                socket.listen(0)?;
                socket.shutdown(libc::SHUT_RD)?;
            }
            reuse_address(socket, false)
        })?;
        self.add_port(NewPort {
            whose,
            origin: Origin::PUBLISHED,
            protocol,
            socket,
            guest,
            host: host.into(),
            v6,
            raw: false,
            owner: None,
        })?;
        self.match_published(whose, number);
        Ok(())
    }

    pub(super) fn unpublish(&mut self, whose: GuestId, protocol: Protocol, host: SocketAddr, number: u16) {
        let same = |port: &Port| port.origin.get() == Origin::PUBLISHED && port.host.get() == host.into();
        self.find_port(whose, protocol, number, same).into_iter().for_each(|id| self.close_port(id));
    }

    /// Has each published TCP port of this number listen if the guest does, and only then.
    pub(super) fn match_published(&mut self, whose: GuestId, number: u16) {
        for id in self.ports.numbered(whose, Protocol::TCP, number).to_vec() {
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
            if self.guests[whose].settings.link.is_some()
                || self.find_port(whose, Protocol::TCP, number, serves).is_some()
            {
                if let Err(errno) = reuse_address(socket, true).and_then(|()| self.start_listening(id)) {
                    let (number, why) = (port.host.get().port(), crate::guests::command::describe(errno));
                    self.tell(
                        whose,
                        &format!(
                            "cannot listen on the published port {number}: {why}; free it, and start the command again"
                        ),
                    );
                }
            } else if port.listening.get() {
                EPOLL.remove(socket);
                port.listening.set(false);
                let _ = socket.shutdown(libc::SHUT_RD).and_then(|()| reuse_address(socket, false));
            }
        }
    }
}
