//! A service's turn, and the calls that only a service can make. What it asks for is left to the worker, in order.

use crate::Failure;
use crate::host::{Host, Kind, address};
use crate::machine::Machine;
use crate::packet::{Buffer, Bytes, Origin, Packet};
use netweir_tree::Direction;
use std::collections::VecDeque;
use std::net::SocketAddr;
use wasmtime::{Result, bail, ensure};

pub const MOST_CONNECTIONS: u32 = 1024;
const MOST_DEFERRED: usize = 256;
const SERVICES: [Kind; 3] = [Kind::Packets, Kind::Udp, Kind::Tcp];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Accepted = 1,
    Connected,
    Ended,
    Drained,
    Closed,
    Failed,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// On its way, or to where it came from.
    Implied,
    Address(SocketAddr),
    Connection(u32),
}

pub enum Action<O> {
    Send(Packet<O>, Target),
    Connect(u32, SocketAddr),
    Finish(u32),
    Abort(u32),
    /// To the other of the loop and the thread.
    Defer(Packet<O>),
}

/// Each has its connection.
pub enum Arrival<O> {
    Packet(Packet<O>, u32),
    Resumed(Packet<O>, u32),
    Event(Event, u32),
}

impl<O> Arrival<O> {
    fn connection(&self) -> u32 {
        let (Arrival::Packet(_, connection) | Arrival::Resumed(_, connection) | Arrival::Event(_, connection)) = self;
        *connection
    }
}

/// What comes to a plug-in, and what a service sends.
#[derive(Default)]
pub struct Desk<O> {
    pub arrivals: VecDeque<Arrival<O>>,
    pub actions: Vec<Action<O>>,
    /// What the packets among the actions take.
    bytes: usize,
    /// By number: whether the service has that connection.
    connections: Vec<bool>,
    last_connection: u32,
    pub has_thread: bool,
    pub is_thread: bool,
    deferred: usize,
    /// What the packets take that wait for `resume`.
    resumed: usize,
}

impl<O> Desk<O> {
    fn has(&self, connection: u32) -> bool {
        self.connections.get(connection as usize) == Some(&true)
    }

    pub fn forget_connections(&mut self) {
        self.connections.clear();
    }

    /// In rotation, so that the use of an old number is noticed.
    fn open(&mut self) -> Option<u32> {
        self.connections.resize(MOST_CONNECTIONS as usize + 1, false);
        let mut numbers = (0..MOST_CONNECTIONS).map(|step| (self.last_connection + step) % MOST_CONNECTIONS + 1);
        self.last_connection = numbers.find(|&number| !self.has(number))?;
        self.connections[self.last_connection as usize] = true;
        Some(self.last_connection)
    }
}

impl<O: Origin> Host<O> {
    /// What it costs the worker afterwards is charged here.
    fn act(&mut self, action: Action<O>, cost: usize) -> Result<()> {
        if let Action::Send(packet, _) | Action::Defer(packet) = &action {
            self.desk.bytes += packet.bytes.room();
        }
        self.desk.actions.push(action);
        // Several of a thread's outcomes can wait for the loop.
        let most = if self.desk.is_thread {
            self.holding.most_bytes() / 4 + (1 << 20)
        } else {
            self.holding.most_bytes() + (16 << 20)
        };
        ensure!(self.desk.bytes <= most, "sent more at once than max-packets={} allows", self.terms.limits.packets);
        self.spend(cost)
    }

    fn send_as(&mut self, packet: u32, target: Target) -> Result<()> {
        let packet = self.holding.take(packet)?;
        self.act(Action::Send(packet, target), 200)
    }

    fn must_have(&self, function: &str, connection: u32) -> Result<()> {
        self.must_be(function, &[Kind::Tcp])?;
        ensure!(self.desk.has(connection), "called {function} with connection {connection}, which it does not have");
        Ok(())
    }

    pub fn send(&mut self, packet: u32) -> Result<()> {
        self.must_be("send", &SERVICES)?;
        if !self.terms.kind.has_headers() && self.holding.get(packet)?.origin.ends().is_none() {
            bail!("called send with a packet that came from nowhere; use send_to or send_on");
        }
        self.send_as(packet, Target::Implied)
    }

    pub fn send_to(&mut self, memory: &mut [u8], packet: u32, to: u32) -> Result<()> {
        self.must_be("send_to", &[Kind::Udp])?;
        self.send_as(packet, Target::Address(address(memory, to)?))
    }

    pub fn create(&mut self, size: u32) -> Result<u32> {
        self.must_be("create", &[Kind::Udp, Kind::Tcp])?;
        let size = self.afford(size as usize)?;
        let mut buffer = Buffer::with_room(size, 0);
        buffer.all.resize(size, 0);
        self.make(Bytes::Own(buffer), O::default(), Direction::Up)
    }

    pub fn connect(&mut self, memory: &mut [u8], to: u32) -> Result<u32> {
        self.must_be("connect", &[Kind::Tcp])?;
        ensure!(!self.desk.is_thread, "called connect in its own thread; defer a packet to resume, and connect there");
        let to = address(memory, to)?;
        self.spend(50_000)?;
        self.desk.open().map_or(Ok(0), |connection| self.act(Action::Connect(connection, to), 0).map(|()| connection))
    }

    pub fn send_on(&mut self, packet: u32, connection: u32) -> Result<()> {
        self.must_have("send_on", connection)?;
        self.send_as(packet, Target::Connection(connection))
    }

    pub fn finish(&mut self, connection: u32) -> Result<()> {
        self.must_have("finish", connection)?;
        self.act(Action::Finish(connection), 200)
    }

    pub fn abort(&mut self, connection: u32) -> Result<()> {
        self.must_have("abort", connection)?;
        self.desk.connections[connection as usize] = false;
        let Desk { arrivals, resumed, .. } = &mut self.desk;
        arrivals.retain(|arrival| {
            if let Arrival::Resumed(packet, of) = arrival
                && *of == connection
            {
                *resumed -= packet.bytes.room();
            }
            arrival.connection() != connection
        });
        let cost = 2000 + 5 * arrivals.len();
        self.act(Action::Abort(connection), cost)
    }

    pub fn defer(&mut self, packet: u32) -> Result<u32> {
        self.must_be("defer", &SERVICES)?;
        ensure!(self.desk.has_thread, "called defer, but does not export work");
        self.holding.get(packet)?.bytes.keep(&self.arena);
        if self.desk.deferred >= MOST_DEFERRED {
            return Ok(0);
        }
        self.desk.deferred += 1;
        let packet = self.holding.take(packet)?;
        self.act(Action::Defer(packet), 1000).map(|()| 1)
    }
}

impl<O: Origin> Machine<O> {
    /// A number for a client, unless it has all its connections.
    pub fn accept(&mut self) -> Option<u32> {
        self.core.host().desk.open().inspect(|&connection| self.tell(connection, Event::Accepted))
    }

    /// Unless the service has aborted the connection.
    pub fn tell(&mut self, connection: u32, event: Event) {
        let desk = &mut self.core.host().desk;
        if desk.has(connection) {
            desk.arrivals.push_back(Arrival::Event(event, connection));
        }
    }

    /// For a packet that its thread has deferred back.
    pub fn resume(&mut self, packet: Packet<O>, connection: u32) -> Result<(), Failure> {
        let (most, host) = (self.most_bytes(), self.core.host());
        host.desk.resumed += packet.bytes.room();
        host.desk.arrivals.push_back(Arrival::Resumed(packet, connection));
        if host.desk.resumed > most {
            return Err(format!("deferred more to resume than max-packets={} allows", host.terms.limits.packets));
        }
        Ok(())
    }

    /// Its thread is done with one packet, and has left so many actions to the loop.
    pub fn finished_work(&mut self, actions: usize) {
        let host = self.core.host();
        host.desk.deferred = host.desk.deferred.saturating_sub(1);
        host.caused += actions as u64;
    }

    pub fn has_thread(&self) -> bool {
        self.exports.work.is_some() && self.host().terms.kind != Kind::Viflet
    }

    /// What the packets that it has sent and that have not left may take.
    pub fn most_bytes(&self) -> usize {
        self.host().holding.most_bytes()
    }

    /// Gives a service its turn. Lent packets lie in `arena`: afterwards, only those among the actions do.
    pub fn serve(&mut self, now: u64, arena: &mut Vec<u8>, actions: &mut Vec<Action<O>>) -> Result<(), Failure> {
        std::mem::swap(arena, &mut self.core.host().arena);
        let outcome = if now < self.rests_until() { Ok(()) } else { self.work_through(now) };
        let host = self.core.host();
        std::mem::swap(arena, &mut host.arena);
        host.holding.keep_all(arena);
        for arrival in &mut host.desk.arrivals {
            if let Arrival::Packet(packet, _) = arrival {
                packet.bytes.keep(arena);
            }
        }
        self.take_actions(actions);
        outcome
    }

    pub(crate) fn take_actions(&mut self, actions: &mut Vec<Action<O>>) {
        let desk = &mut self.core.host().desk;
        desk.bytes = 0;
        actions.append(&mut desk.actions);
    }

    fn work_through(&mut self, now: u64) -> Result<(), Failure> {
        self.begin_turn(now)?;
        let (core, exports) = (&mut self.core, &self.exports);
        while !core.is_spent()
            && let Some(arrival) = core.host().desk.arrivals.pop_front()
        {
            let (function, packet, connection) = match arrival {
                Arrival::Packet(packet, connection) => (&exports.take, packet, connection),
                Arrival::Resumed(packet, connection) => {
                    core.host().desk.resumed -= packet.bytes.room();
                    let resume =
                        exports.resume.as_ref().ok_or("deferred a packet in work, but does not export resume")?;
                    (resume, packet, connection)
                }
                Arrival::Event(event, connection) => {
                    match &exports.event {
                        Some(function) => core.call(function, (connection, event as u32))?,
                        None if event == Event::Ended => core.host().desk.actions.push(Action::Finish(connection)),
                        None => {}
                    }
                    if matches!(event, Event::Closed | Event::Failed) {
                        core.host().desk.connections[connection as usize] = false;
                    }
                    continue;
                }
            };
            let packet = core.host().holding.put(packet);
            core.call(function, (packet, connection))?;
        }
        Ok(())
    }

    /// In the service's own thread.
    pub(crate) fn work_on(&mut self, now: u64, packet: Packet<O>) -> Result<(), Failure> {
        let Some(work) = &self.exports.work else { return Ok(()) };
        let host = self.core.host();
        (host.now, host.desk.deferred) = (now, 0);
        let packet = host.holding.put(packet);
        let outcome = self.core.call(work, packet);
        let host = self.core.host();
        let left = host.holding.take_all();
        host.report.dropped.extend(left.iter().map(|packet| (packet.origin, packet.direction)));
        outcome
    }
}
