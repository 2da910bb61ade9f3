//! A service's port on the host, and its turns in the tree. What it receives counts as down, and what it sends as up.

use super::connections::Connections;
use super::datagrams::Datagrams;
use super::{Key, Origin, Site};
use crate::guests::command::describe;
use crate::plugins::ServiceTerms;
use crate::state::Protocol;
use crate::worker::recovery::watch_again;
use crate::worker::shaping::Waiter;
use crate::worker::token::Token;
use crate::worker::{EPOLL, Worker};
use netweir_control::plugins::{Binding, HostPort};
use netweir_flow::{Endpoint, commit};
use netweir_plugin::{Action, Failure, Target};
use netweir_sys::datagram::UDP_GRO;
use netweir_sys::{Errno, Fd, epoll};
use netweir_tree::rules::{Peer, Standing};
use netweir_tree::{Block, Direction, Load, VifId};
use netweir_wire::{Ip, TCP, UDP, build};
use rustc_hash::FxHashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

const MOST_VERDICTS: usize = 16384;

pub struct Port {
    pub row: u32,
    /// Tells its place in line from that of an earlier port of its row.
    serial: u32,
    pub socket: Fd,
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub readable: bool,
    pub datagrams: Datagrams,
    pub connections: Connections,
    /// By direction: it is in the tree's line.
    waits: [bool; 2],
    /// What the lists say of a peer: as a client, and as a destination.
    verdicts: FxHashMap<(Endpoint, bool), bool>,
}

impl Port {
    /// Forgets all that belongs to one instance of the module. Its connections are reset.
    pub fn clear(&mut self) {
        self.datagrams = Datagrams::default();
        self.connections.reset_all();
    }

    pub fn note_deferred(&mut self, origin: &Origin, deferred: bool) {
        self.connections.note_deferred(origin, deferred);
    }

    /// The number that the service knows an origin's connection by; `None` if that has gone.
    pub fn connection_for(&self, origin: &Origin) -> Option<u32> {
        if self.protocol == Protocol::TCP { self.connections.number_of(origin) } else { Some(0) }
    }

    fn has_work(&self, direction: Direction) -> bool {
        match (self.protocol == Protocol::TCP, direction) {
            (true, Direction::Down) => self.connections.wants_to_read(self.readable),
            (true, Direction::Up) => self.connections.wants_to_write(),
            (false, Direction::Down) => self.readable,
            (false, Direction::Up) => !self.datagrams.is_empty(),
        }
    }
}

fn open(protocol: Protocol, address: SocketAddr) -> Result<Fd, Errno> {
    let v6 = address.is_ipv6();
    let socket = Fd::socket(v6, crate::uplinks::kind_of(protocol, v6).0, 0)?;
    let prepare = || {
        if v6 {
            socket.set(libc::SOL_IPV6, libc::IPV6_V6ONLY, &0i32)?;
        }
        if protocol == Protocol::TCP {
            socket.enable(libc::SOL_SOCKET, libc::SO_REUSEADDR)?;
            super::connections::prepare(socket)?;
            return socket.bind(address).and_then(|()| socket.listen(libc::SOMAXCONN));
        }
        // A reply must come from the address that was asked.
        for (level, name) in
            [(libc::SOL_IP, libc::IP_PKTINFO), (libc::SOL_IPV6, libc::IPV6_RECVPKTINFO), (libc::SOL_UDP, UDP_GRO)]
        {
            let _ = socket.enable(level, name);
        }
        socket.bind(address)
    };
    prepare().map(|()| socket).inspect_err(|_| socket.close())
}

fn open_port(protocol: Protocol, port: HostPort) -> Result<Fd, Failure> {
    let at = |ip: IpAddr| open(protocol, (ip, port.port).into());
    let opened = match at(port.address.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
        Err(Errno::AFNOSUPPORT) if port.address.is_none() => at(Ipv4Addr::UNSPECIFIED.into()),
        other => other,
    };
    opened.map_err(|errno| {
        let why = match errno {
            Errno::ADDRINUSE => "it is in use; choose another".into(),
            Errno::ACCESS => "it needs privilege; choose one from 1024 up".into(),
            Errno::ADDRNOTAVAIL => "the host has no such address; see `ip address`".into(),
            other => describe(other),
        };
        format!("cannot have port {port}: {why}")
    })
}

impl Worker {
    /// Opens a service's port if need be, and has it follow the policy.
    pub(super) fn follow_service(&mut self, site: &mut Site, terms: Option<ServiceTerms>) -> Result<(), Failure> {
        let (Key::Service(row), Some(terms)) = (site.key, terms) else { return Ok(()) };
        let stored = &self.state.service_sockets[row as usize];
        if stored.service.get() != terms.serial {
            self.close_service_port(site);
        }
        let (protocol, port) = match site.loaded.as_ref().and_then(|it| it.setup.service.as_ref()).map(|it| &it.binding)
        {
            Some(Binding::Udp(port)) => (Protocol::UDP, *port),
            Some(Binding::Tcp(port)) => (Protocol::TCP, *port),
            _ => return Ok(()),
        };
        if !stored.socket.get().is_some() {
            stored.service.set(terms.serial);
            commit(&stored.socket, open_port(protocol, port)?);
        }
        if site.port.is_none() {
            let socket = stored.socket.get();
            watch_again(socket, epoll::IN | epoll::EDGE, Token::Service { row, connection: 0 });
            let (address, (datagrams, connections, waits, verdicts)) =
                (socket.local_address().map_err(describe)?, Default::default());
            self.plugins.last_port = self.plugins.last_port.wrapping_add(1);
            site.port = Some(Port {
                row,
                serial: self.plugins.last_port,
                socket,
                address,
                protocol,
                readable: true,
                datagrams,
                connections,
                waits,
                verdicts,
            });
        }
        if let Some(port) = &mut site.port {
            // A client that is forgotten could no longer be answered.
            let clients: Vec<_> = port.verdicts.drain().filter(|((_, inbound), passes)| *inbound && *passes).collect();
            clients.into_iter().for_each(|((peer, _), _)| _ = self.lists_let(site.vif, port, peer, true));
            if protocol == Protocol::UDP {
                super::datagrams::size_buffers(port.socket, self.path(site.vif, Direction::Down).rate);
            }
        }
        self.review_connections(site);
        Ok(())
    }

    pub(super) fn close_service_port(&mut self, site: &mut Site) {
        if let Some(mut port) = site.port.take() {
            port.clear();
        }
        if let Key::Service(row) = site.key {
            self.close_service_socket(row);
        }
    }

    fn close_service_socket(&self, row: u32) {
        let socket = self.state.service_sockets[row as usize].socket.take();
        if socket.is_some() {
            EPOLL.remove(socket);
            socket.close();
        }
    }

    /// Those of services that went while there was no worker.
    pub(super) fn close_stray_ports(&self) {
        let has_port = |row| self.plugins.sites.get(&Key::Service(row)).is_some_and(|site| site.port.is_some());
        (0..self.policies.services.used()).filter(|&row| !has_port(row)).for_each(|row| self.close_service_socket(row));
    }

    pub(in crate::worker) fn service_event(&mut self, row: u32, connection: u32, flags: u32) {
        let Some(port) = self.plugins.sites.get_mut(&Key::Service(row)).and_then(|site| site.port.as_mut()) else {
            return;
        };
        match connection {
            0 => port.readable = true,
            number => port.connections.note_event(number, flags),
        }
        self.plugins.wake(Key::Service(row));
    }

    pub(in crate::worker) fn vif_of_service(&self, row: u32, serial: u32) -> Option<VifId> {
        let site = self.plugins.sites.get(&Key::Service(row))?;
        site.port.as_ref().filter(|port| port.serial == serial).map(|_| site.vif)
    }

    /// For a service that has waited for its turn.
    pub(in crate::worker) fn service_turn(&mut self, row: u32, direction: Direction, bytes: u64) {
        self.with_site(Key::Service(row), |worker, site, _| worker.serve_port(site, Some((direction, bytes))));
    }

    /// Reads, has the service do its work, and writes. `turn` is what the tree has just granted.
    pub(super) fn serve_port(&mut self, site: &mut Site, turn: Option<(Direction, u64)>) -> Result<(), Failure> {
        let Some(port) = &mut site.port else { return Ok(()) };
        turn.inspect(|&(direction, _)| port.waits[direction] = false);
        let (streams, mut inbox, mut window) =
            (port.protocol == Protocol::TCP, std::mem::take(&mut self.inbox), std::mem::take(&mut self.plugins.arena));
        let is_ready =
            |site: &mut Site, now| site.machine().is_some_and(|it| !it.is_behind() && it.rests_until() <= now);
        self.tend_connections(site);
        if turn.is_none_or(|(direction, _)| direction == Direction::Down)
            && is_ready(site, self.now)
            && let Some(budget) = self.budget(site, Direction::Down, turn)
        {
            if streams {
                self.read_connections(site, &mut window, budget)
            } else {
                self.receive_datagrams(site, &mut inbox, budget)
            }
        }
        let (arena, mut actions) = (if streams { &mut window } else { inbox.arena() }, Vec::new());
        let mut outcome =
            self.run(site, |site, now| site.machine().map_or(Ok(()), |it| it.serve(now, arena, &mut actions)));
        outcome = actions.into_iter().try_for_each(|action| self.carry_out_action(site, action, arena)).and(outcome);
        if let Some(budget) = self.budget(site, Direction::Up, turn) {
            if streams { self.write_connections(site, arena, budget) } else { self.send_datagrams(site, arena, budget) }
        }
        let is_ready = is_ready(site, self.now);
        if let Some(port) = &mut site.port {
            port.datagrams.keep(arena);
            port.connections.keep(arena);
            for direction in Direction::BOTH {
                if port.waits[direction] || !port.has_work(direction) || (direction == Direction::Down && !is_ready) {
                    continue;
                }
                if self.path(site.vif, direction).is_free() || self.discards(site.vif, port, direction) {
                    self.plugins.wake(site.key);
                } else {
                    port.waits[direction] = true;
                    self.tree[direction].enqueue(self.now, site.vif, Waiter::Service(port.row, port.serial), true);
                }
            }
        }
        (self.inbox, self.plugins.arena) = (inbox, window);
        outcome
    }

    /// Whether a block has it throw away what it would otherwise keep waiting.
    pub(super) fn discards(&self, vif: VifId, port: &Port, direction: Direction) -> bool {
        match port.protocol {
            Protocol::TCP => self.block(vif) == Block::REFUSE,
            _ => self.path(vif, direction).block >= Block::DROP,
        }
    }

    /// The IP bytes that it may move now, if it has any to move.
    fn budget(&mut self, site: &Site, direction: Direction, turn: Option<(Direction, u64)>) -> Option<u64> {
        let port = site.port.as_ref().filter(|port| port.has_work(direction))?;
        match turn {
            _ if self.discards(site.vif, port, direction) => Some(u64::MAX),
            Some((granted, bytes)) if granted == direction => Some(bytes),
            _ if port.waits[direction] => None,
            _ => self.tree[direction].admit(self.now, site.vif),
        }
    }

    pub(super) fn carry_out_action(
        &mut self,
        site: &mut Site,
        action: Action<Origin>,
        arena: &[u8],
    ) -> Result<(), Failure> {
        match (action, site.port.as_ref().map(|port| port.protocol)) {
            (Action::Defer(packet), _) => self.defer(site, packet),
            (Action::Send(packet, Target::Address(to)), _) => self.queue_datagram(site, packet, Some(to.into()), arena),
            (Action::Send(packet, _), Some(Protocol::UDP)) => self.queue_datagram(site, packet, None, arena),
            (action, _) => return self.act_on_connection(site, action),
        }
        Ok(())
    }

    /// Whether the lists let a peer be a client, or else a destination. A client may be answered.
    pub(super) fn lists_let(&self, vif: VifId, port: &mut Port, peer: Endpoint, inbound: bool) -> bool {
        if self.watch.is_idle() {
            return true;
        }
        let answers = port.protocol == Protocol::UDP && port.verdicts.get(&(peer, true)) == Some(&true);
        if port.verdicts.len() >= MOST_VERDICTS {
            port.verdicts.clear();
        }
        let judge = || {
            let (ip, service) = (peer.ip(), port.protocol.service());
            let standing = if ip.is_loopback() || ip.is_unspecified() { Standing::Own } else { Standing::Other };
            let names = self.watch.resolution.names_of(ip).cloned().collect();
            // The kernel takes the unspecified address for the loopback.
            let ip = if ip.is_unspecified() { netweir_control::link::localhost(ip.is_ipv6()) } else { ip };
            let peer = Peer { ip, port: peer.port(), service, standing, names, earlier: Vec::new() };
            let chain = self.chain(vif);
            chain
                .judge(|lists| if inbound { lists.admit(&peer, port.address.port(), true) } else { lists.reach(&peer) })
                .is_ok()
        };
        answers || *port.verdicts.entry((peer, inbound)).or_insert_with(judge)
    }

    /// Whether the filters let a datagram with this payload pass, or a SYN. `ends` are ours and the peer's.
    pub(super) fn filters_let(
        &self,
        vif: VifId,
        direction: Direction,
        ends: (Endpoint, Endpoint),
        data: Option<&[u8]>,
    ) -> bool {
        let Some(chain) = self.packet_chain(vif).filter(|chain| chain.has_filters(direction)) else { return true };
        let any: IpAddr = if ends.1.is_v6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let own = if ends.0.is_v6() == ends.1.is_v6() { ends.0 } else { Endpoint::new(any, ends.0.port()) };
        let (from, to) = if direction == Direction::Up { (own, ends.1) } else { (ends.1, own) };
        let (protocol, message) = match data {
            Some(data) => (UDP, build::udp(from.port(), to.port(), data)),
            None => (TCP, build::syn(from.port(), to.port(), 0)),
        };
        let frame = build::whole(&Ip::new(from.ip(), to.ip(), protocol), message);
        chain.gates.iter().all(|gates| self.passes_filter(gates, direction, &frame))
    }

    /// Its packets pass no viflet, so where there is one they must be paid for at the VIF's true rate.
    pub(super) fn charge_service(&mut self, vif: VifId, direction: Direction, load: Load, payload: u64) {
        self.charge(vif, direction, load, payload);
        if self.path(vif, direction).has_queue {
            for above in self.tree[direction].charge_past_viflets(self.now, vif, load.bytes) {
                self.plugins
                    .sites
                    .get(&Key::Viflet(above))
                    .inspect(|site| site.outflow.owe(self.now, direction, load.bytes));
            }
        }
    }

    /// Counts packets of a port service that go nowhere.
    pub(super) fn count_lost(&self, site: &Site, direction: Direction, packets: u64) {
        self.tree[direction].count_drops(site.vif, packets);
        site.record().inspect(|record| record.tally(|totals| totals.dropped += packets));
    }

    pub(super) fn refuse_service(&self, site: &Site, to: Endpoint) {
        self.tree[Direction::Up].count_drops(site.vif, 1);
        self.count_refused(site, 1, || format!("{} by a list, a filter or a block", to.address()));
    }
}
