//! A TCP service's connections. They are only in our memory, as the service's own state is: if we die, they are reset.
//!
//! A connection is read only while little that came from it waits to be sent, so a slow reader holds back its own writer and no other.

use super::{Origin, Site};
use crate::state::Layer;
use crate::uplinks::Pacing;
use crate::worker::token::Token;
use crate::worker::{EPOLL, Worker};
use netweir_flow::Endpoint;
use netweir_plugin::{Action, Bytes, Event, Failure, MOST_CONNECTIONS, Packet, Target};
use netweir_sys::{Errno, Fd, Result, epoll};
use netweir_tree::{Block, Direction, Framing};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::collections::VecDeque;

/// The most that is read at once, and that may wait to be sent before more is.
const WINDOW: usize = 65535;
const ARENA: usize = 8 * WINDOW;
const ACCEPTS_AT_ONCE: usize = 16;
/// What a part costs beyond its bytes.
const OVERHEAD: usize = 128;

struct Part {
    bytes: Bytes,
    sent: usize,
    /// The connection that it came from, which it holds back.
    source: (u32, u32),
}

#[derive(Default)]
struct Connection {
    socket: Fd,
    serial: u32,
    peer: Endpoint,
    local: Endpoint,
    inbound: bool,
    paced: Pacing,
    connecting: bool,
    /// What epoll has said, and we have not yet acted on.
    flags: u32,
    readable: bool,
    writable: bool,
    /// The peer's half has ended; ours is to end; ours has.
    ended: bool,
    finishing: bool,
    finished: bool,
    queue: VecDeque<Part>,
    /// What came from it and waits to be sent, and how many of its packets the thread has.
    owed: usize,
    deferred: usize,
    /// By direction: it is in the list of those that can move.
    listed: [bool; 2],
}

#[derive(Default)]
pub struct Connections {
    all: FxHashMap<u32, Connection>,
    lists: [VecDeque<u32>; 2],
    stirred: Vec<u32>,
    /// Those that were given parts which may lie in the arena.
    lent_to: Vec<u32>,
    last_serial: u32,
    /// What all queues take, and may.
    queued: usize,
    most_queued: usize,
    /// There was no descriptor for the last client.
    starved: bool,
}

/// For a listener, whose clients inherit it, or a socket that is to connect.
pub fn prepare(socket: Fd) -> Result<()> {
    socket.enable(libc::SOL_SOCKET, libc::SO_KEEPALIVE)?;
    crate::uplinks::prepare_stream(socket)
}

impl Connections {
    pub fn reset_all(&mut self) {
        self.all.keys().copied().collect::<Vec<_>>().into_iter().for_each(|number| self.close(number));
        *self = Connections { last_serial: self.last_serial, ..Connections::default() };
    }

    fn close(&mut self, number: u32) {
        let Some(connection) = self.all.remove(&number) else { return };
        EPOLL.remove(connection.socket);
        connection.socket.close();
        connection.queue.iter().for_each(|part| self.repay(part));
        self.starved = false;
    }

    fn repay(&mut self, part: &Part) {
        self.queued -= part.bytes.size() + OVERHEAD;
        self.change(part.source, |source| source.owed -= part.bytes.size());
    }

    /// Changes a connection that has this number and serial number, and lists it if it can then move.
    fn change(&mut self, (number, serial): (u32, u32), change: impl FnOnce(&mut Connection)) {
        if let Some(connection) = self.all.get_mut(&number).filter(|connection| connection.serial == serial) {
            change(connection);
            self.list(number);
        }
    }

    fn list(&mut self, number: u32) {
        let Some(it) = self.all.get_mut(&number).filter(|it| !it.connecting) else { return };
        for direction in Direction::BOTH {
            if it.can_move(direction) && !std::mem::replace(&mut it.listed[direction], true) {
                self.lists[direction].push_back(number);
            }
        }
    }

    fn next(&mut self, direction: Direction) -> Option<(u32, &mut Connection)> {
        let number = loop {
            let number = self.lists[direction].pop_front()?;
            let Some(it) = self.all.get_mut(&number) else { continue };
            if std::mem::take(&mut it.listed[direction]) && it.can_move(direction) {
                break number;
            }
        };
        Some((number, self.all.get_mut(&number)?))
    }

    pub fn number_of(&self, origin: &Origin) -> Option<u32> {
        let Origin::Peer { connection: (number, serial), .. } = *origin else { return Some(0) };
        self.all.get(&number).filter(|it| it.serial == serial).map(|_| number)
    }

    pub fn note_deferred(&mut self, origin: &Origin, deferred: bool) {
        if let Origin::Peer { connection, .. } = *origin {
            self.change(connection, |it| it.deferred = if deferred { it.deferred + 1 } else { it.deferred - 1 });
        }
    }

    pub fn note_event(&mut self, number: u32, flags: u32) {
        if let Some(connection) = self.all.get_mut(&number) {
            connection.flags |= flags;
            self.stirred.push(number);
        }
    }

    fn may_accept(&self) -> bool {
        self.all.len() < MOST_CONNECTIONS as usize && !self.starved
    }

    pub fn wants_to_read(&self, has_clients: bool) -> bool {
        (has_clients && self.may_accept()) || (!self.lists[Direction::Down].is_empty() && self.may_read())
    }

    fn may_read(&self) -> bool {
        self.queued <= self.most_queued / 4 * 3
    }

    pub fn wants_to_write(&self) -> bool {
        !self.lists[Direction::Up].is_empty()
    }

    /// Copies what lies in the arena.
    pub fn keep(&mut self, arena: &[u8]) {
        self.lent_to.dedup();
        for number in self.lent_to.drain(..) {
            self.all
                .get_mut(&number)
                .into_iter()
                .flat_map(|it| &mut it.queue)
                .for_each(|part| _ = part.bytes.keep(arena));
        }
    }

    fn add(&mut self, row: u32, number: u32, connection: Connection) -> Result<()> {
        let (socket, flags) = (connection.socket, epoll::IN | epoll::OUT | epoll::PEER_CLOSED | epoll::EDGE);
        self.last_serial = self.last_serial.wrapping_add(1);
        self.all.insert(number, Connection { serial: self.last_serial, ..connection });
        EPOLL.add(socket, flags, Token::Service { row, connection: number }.pack())
    }
}

impl Connection {
    fn can_move(&self, direction: Direction) -> bool {
        match direction {
            Direction::Down => self.readable && !self.ended && self.owed < WINDOW && self.deferred == 0,
            Direction::Up if self.queue.is_empty() => self.finishing && !self.finished,
            Direction::Up => self.writable,
        }
    }
}

impl Site {
    /// Closes a connection, and tells the service.
    fn end_connection(&mut self, number: u32, event: Event) {
        if let Some(port) = &mut self.port {
            if let Some(connection) = port.connections.all.get(&number).filter(|_| event == Event::Closed) {
                let _ = connection.socket.reset_on_close(false);
            }
            port.connections.close(number);
        }
        self.tell(number, event);
    }

    fn tell(&mut self, number: u32, event: Event) {
        if let Some(machine) = self.machine() {
            machine.tell(number, event);
        }
    }
}

impl Worker {
    /// Acts on what epoll has said.
    pub(super) fn tend_connections(&mut self, site: &mut Site) {
        while let Some(all) = site.port.as_mut().map(|port| &mut port.connections)
            && let Some(number) = all.stirred.pop()
        {
            let Some(it) = all.all.get_mut(&number) else { continue };
            let flags = std::mem::take(&mut it.flags);
            it.readable |= flags & (epoll::IN | epoll::PEER_CLOSED | epoll::HANGUP | epoll::ERROR) != 0;
            it.writable |= flags & (epoll::OUT | epoll::ERROR) != 0;
            // What came before a reset is read first.
            if flags & epoll::ERROR != 0 && (it.ended || (it.connecting && it.socket.unread().unwrap_or(0) == 0)) {
                site.end_connection(number, Event::Failed);
                continue;
            }
            let connected = it.writable && std::mem::take(&mut it.connecting);
            all.list(number);
            if connected {
                site.tell(number, Event::Connected);
            }
        }
    }

    /// After a change of policy.
    pub(super) fn review_connections(&mut self, site: &mut Site) {
        let Some(port) = &mut site.port else { return };
        let (pacing, refusing) = (self.pacing(site.vif), self.block(site.vif) == Block::REFUSE);
        let mut peers = Vec::new();
        for (number, it) in &mut port.connections.all {
            pacing.adjust_host(std::mem::replace(&mut it.paced, pacing), it.socket, &Cell::new(0));
            peers.push((*number, it.peer, it.inbound));
        }
        peers.retain(|&(_, peer, inbound)| refusing || !self.lists_let(site.vif, port, peer, inbound));
        peers.into_iter().for_each(|(number, ..)| site.end_connection(number, Event::Failed));
    }

    fn accept_client(&mut self, site: &mut Site) -> Option<()> {
        let (port, machine) = (site.port.as_mut()?, &mut site.running.as_mut()?.machine);
        if !(port.readable && port.connections.may_accept()) {
            return None;
        }
        let accepted = port.socket.accept();
        port.readable = matches!(accepted, Ok(_) | Err(Errno::CONNABORTED | Errno::MFILE | Errno::NFILE));
        port.connections.starved =
            matches!(accepted, Err(Errno::MFILE | Errno::NFILE)) && !port.connections.all.is_empty();
        port.readable &= accepted.is_ok() || port.connections.starved || accepted == Err(Errno::CONNABORTED);
        let (socket, peer) = accepted.ok()?;
        let (peer, local) =
            (peer.map(Endpoint::from).unwrap_or_default(), socket.local_address().unwrap_or(port.address).into());
        let welcome = !self.discards(site.vif, port, Direction::Down)
            && self.lists_let(site.vif, port, peer, true)
            && self.filters_let(site.vif, Direction::Down, (local, peer), None);
        let Some(number) = welcome.then(|| machine.accept()).flatten() else {
            socket.close();
            self.count_lost(site, Direction::Down, 1);
            return Some(());
        };
        let paced = self.pacing(site.vif);
        paced.prepare_host(socket);
        let connection =
            Connection { socket, peer, local, paced, inbound: true, writable: true, ..Connection::default() };
        if port.connections.add(port.row, number, connection).is_err() {
            site.end_connection(number, Event::Failed);
        }
        Some(())
    }

    pub(super) fn read_connections(&mut self, site: &mut Site, arena: &mut Vec<u8>, budget: u64) {
        (0..ACCEPTS_AT_ONCE).try_for_each(|_| self.accept_client(site));
        arena.resize(ARENA, 0);
        let (mut used, mut left) =
            (0, usize::try_from(Framing::new(false).stream_payload(budget)).unwrap_or(ARENA).min(ARENA));
        // Each once, since what the service does with one part decides whether the next may be read.
        for _ in 0..site.port.as_ref().map_or(0, |port| port.connections.lists[Direction::Down].len()) {
            let (Some(port), Some(running)) = (&mut site.port, &mut site.running) else { return };
            let all = &mut port.connections;
            // Once the queues are long, many stalled connections must still leave room for the others.
            let size = if all.queued > all.most_queued / 4 { WINDOW / 16 } else { WINDOW }.min(left);
            let Some((number, it)) = (size > 0 && all.may_read()).then(|| all.next(Direction::Down)).flatten() else {
                return;
            };
            match self.meter.within(Layer::Uplink, || it.socket.receive(&mut arena[used..used + size], 0)) {
                Ok(0) => {
                    it.ended = true;
                    let closed = it.finished;
                    site.tell(number, Event::Ended);
                    if closed {
                        site.end_connection(number, Event::Closed);
                    }
                }
                Ok(size) => {
                    let origin = Origin::Peer { peer: it.peer, local: it.local, connection: (number, it.serial) };
                    running
                        .machine
                        .offer(Packet::new(Bytes::Lent(used..used + size), origin, Direction::Down, self.now), number);
                    self.charge_service(
                        site.vif,
                        Direction::Down,
                        Framing::new(it.peer.is_v6()).stream(size as u64),
                        size as u64,
                    );
                    (used, left) = (used + size, left - size);
                    all.list(number);
                    site.record().inspect(|record| record.tally(|totals| totals.received += 1));
                }
                Err(Errno::AGAIN) => it.readable = false,
                Err(_) => site.end_connection(number, Event::Failed),
            }
        }
    }

    pub(super) fn write_connections(&mut self, site: &mut Site, arena: &[u8], budget: u64) {
        let mut left = usize::try_from(Framing::new(false).stream_payload(budget)).unwrap_or(usize::MAX).min(2 * ARENA);
        while let Some(all) = site.port.as_mut().map(|port| &mut port.connections).filter(|_| left > 0)
            && let Some((number, it)) = all.next(Direction::Up)
        {
            let Some(part) = it.queue.front_mut() else {
                it.finished = true;
                match it.socket.shutdown(libc::SHUT_WR) {
                    Ok(()) if it.ended => site.end_connection(number, Event::Closed),
                    Err(_) if it.ended => site.end_connection(number, Event::Failed),
                    _ => {}
                }
                continue;
            };
            let rest = &part.bytes.view(arena)[part.sent..];
            match self.meter.within(Layer::Uplink, || it.socket.send(&rest[..rest.len().min(left)], 0)) {
                Ok(size) => {
                    (part.sent, left) = (part.sent + size, left.saturating_sub(size.max(OVERHEAD)));
                    self.charge_service(
                        site.vif,
                        Direction::Up,
                        Framing::new(it.peer.is_v6()).stream(size as u64),
                        size as u64,
                    );
                    let done = it.queue.pop_front_if(|part| part.sent == part.bytes.size());
                    let drained = it.queue.is_empty();
                    done.as_ref().inspect(|part| all.repay(part));
                    all.list(number);
                    site.record().inspect(|record| record.tally(|totals| totals.sent += u64::from(done.is_some())));
                    if drained {
                        site.tell(number, Event::Drained);
                    }
                }
                Err(Errno::AGAIN) => it.writable = false,
                Err(_) => site.end_connection(number, Event::Failed),
            }
        }
    }

    fn connect_for(&mut self, site: &mut Site, number: u32, peer: Endpoint) -> Option<()> {
        let port = site.port.as_mut()?;
        let allowed = self.block(site.vif) != Block::REFUSE
            && self.lists_let(site.vif, port, peer, false)
            && self.filters_let(site.vif, Direction::Up, (Endpoint::default(), peer), None);
        if !allowed {
            self.refuse_service(site, peer);
            return None;
        }
        let (socket, paced) = (Fd::socket(peer.is_v6(), libc::SOCK_STREAM, 0).ok()?, self.pacing(site.vif));
        paced.prepare_host(socket);
        prepare(socket).and_then(|()| socket.connect(peer.address())).inspect_err(|_| socket.close()).ok()?;
        let local = socket.local_address().map(Endpoint::from).unwrap_or_default();
        port.connections
            .add(port.row, number, Connection { socket, peer, local, paced, connecting: true, ..Connection::default() })
            .ok()
    }

    pub(super) fn act_on_connection(
        &mut self,
        site: &mut Site,
        action: Action<Origin>,
    ) -> std::result::Result<(), Failure> {
        let (Some(port), Some(running)) = (&mut site.port, &site.running) else { return Ok(()) };
        let all = &mut port.connections;
        match action {
            Action::Connect(number, peer) => {
                if self.connect_for(site, number, peer.into()).is_none() {
                    site.end_connection(number, Event::Failed);
                }
            }
            Action::Abort(number) => all.close(number),
            Action::Finish(number) => {
                all.all.entry(number).and_modify(|it| it.finishing = true);
                all.list(number);
            }
            Action::Send(Packet { bytes, origin, .. }, target) => {
                let source = if let Origin::Peer { connection, .. } = origin { connection } else { (0, 0) };
                let number =
                    if let Target::Connection(number) = target { Some(number) } else { all.number_of(&origin) };
                let Some((number, it)) =
                    number.and_then(|number| Some((number, all.all.get_mut(&number).filter(|it| !it.finishing)?)))
                else {
                    return Ok(());
                };
                let size = bytes.size();
                it.queue.push_back(Part { bytes, sent: 0, source });
                all.change(source, |source| source.owed += size);
                all.list(number);
                all.lent_to.push(number);
                (all.queued, all.most_queued) = (all.queued + size + OVERHEAD, running.machine.most_bytes());
                if all.queued > all.most_queued + 2 * ARENA {
                    return Err(format!(
                        "had {} bytes waiting to be sent, past what max-packets allows; wait for drained",
                        all.queued
                    ));
                }
            }
            Action::Defer(_) => {}
        }
        Ok(())
    }
}
