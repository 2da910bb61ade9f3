//! The part of the benchmark that runs inside the lab: on a host, or as a contender's guest.
//!
//! An agent prints one line when it is ready, and then answers each [`Request`] on its standard input
//! with one line of JSON, a `Result`. So starting a contender is never part of a measurement. It ends
//! with its input, and every request is bounded in time. Times are those of [`crate::clock`].

mod connections;
mod control;
mod datagrams;
pub mod echo;
pub mod fetch;
mod flood;
pub mod link;
pub mod offer;
pub mod probes;
pub mod processes;
pub mod programs;
pub mod services;
pub mod stamps;
mod trickle;

use crate::clock;
use anyhow::{Context, Result};
use connections::Connections;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use services::{Server, Service};
use stamps::Carrier;
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};

pub use datagrams::PAYLOAD as DATAGRAM_PAYLOAD;

#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    /// Runs a program. Answers with its output, or null if it outlasted the limit.
    Run {
        argv: Vec<String>,
        limit: f64,
    },
    /// Runs a program over and over. Answers with the seconds that each run took.
    TimeStarts {
        argv: Vec<String>,
        env: Vec<(String, String)>,
        seconds: f64,
    },
    /// Replaces this agent's server, and answers once the new one listens.
    Serve {
        service: Service,
        address: SocketAddr,
    },
    /// As `Serve`, beside the servers that it has.
    AlsoServe {
        service: Service,
        address: SocketAddr,
    },
    /// Answers with a name's IPv4 address.
    Resolve {
        name: String,
    },
    /// Makes HTTP requests as fast as they are answered. Answers with the rates since `from`.
    Fetch {
        load: fetch::Load,
        from: f64,
        until: f64,
    },
    /// Makes evenly spaced HTTP requests on one connection.
    Trickle {
        server: SocketAddr,
        per_second: u32,
        count: u32,
    },
    /// Asks for the document on new connections at a fixed rate, however many are answered.
    Offer {
        server: SocketAddr,
        per_second: u32,
        seconds: u32,
    },
    /// Opens connections and keeps them. Answers with how many opened in time.
    Connect {
        server: SocketAddr,
        count: usize,
        until: f64,
    },
    /// As `Connect`, with one connection to each.
    ConnectEach {
        servers: Vec<SocketAddr>,
        until: f64,
    },
    Listen {
        address: SocketAddr,
    },
    /// Takes connections from the listener and keeps them.
    Accept {
        count: usize,
        until: f64,
    },
    /// Writes to all connections as fast as they take it.
    Send {
        until: f64,
    },
    /// As `Send`, with a time to begin and a time to end for each connection.
    SendDuring {
        spans: Vec<(f64, f64)>,
    },
    /// Reads from all connections. Answers with a timeline.
    Receive {
        until: f64,
    },
    /// Has a byte echoed on `count` of the connections, evenly spread, after killing a process if one
    /// is named. Answers with the seconds until the last came back.
    Sweep {
        count: usize,
        kill: Option<i32>,
        until: f64,
    },
    /// Has a byte echoed on each connection, gently.
    Touch {
        until: f64,
    },
    /// Binds the datagram socket.
    Bind {
        address: SocketAddr,
    },
    /// Binds the datagram socket, and connects it.
    Aim {
        address: SocketAddr,
        server: SocketAddr,
    },
    /// Makes the datagram socket known to a server that waits in `AwaitGreeting`.
    Greet {
        server: SocketAddr,
    },
    AwaitGreeting {
        until: f64,
    },
    SendDatagrams {
        bits_per_second: f64,
        until: f64,
    },
    /// Answers with a timeline.
    ReceiveDatagrams {
        until: f64,
    },
    /// Sends datagrams as fast as it can. Answers with how many a second.
    Flood {
        gso: bool,
        until: f64,
    },
    /// Answers with the datagrams a second that arrived since `from`.
    CountFlood {
        from: f64,
        until: f64,
    },
    /// Sends bursts of records that bear the time, on the datagram socket or the first connection.
    SendStamps {
        transport: link::Transport,
        burst: usize,
        until: f64,
    },
    /// Answers with the rate and the delays of those that arrived since `from`.
    ReceiveStamps {
        transport: link::Transport,
        from: f64,
        until: f64,
    },
    /// Keeps a core busy.
    Spin {
        until: f64,
    },
    /// Answers with a timeline of the IP bytes that cross this host's link.
    WatchLink {
        direction: link::Direction,
        transport: link::Transport,
        until: f64,
    },
    /// Sends a probe to an echo server every `gap` seconds. Answers with their round trips.
    Probe {
        server: SocketAddr,
        transport: link::Transport,
        gap: f64,
        until: f64,
    },
    /// Has a byte echoed over and over on the first connection. Answers with the median seconds.
    PingPong {
        until: f64,
    },
    /// Makes these calls on one connection to the shared server. Answers with the seconds of each.
    Control {
        calls: Vec<netweir_control::protocol::Request>,
    },
    /// Opens, writes and closes a file for each text. Answers with the seconds that each took.
    WriteFile {
        path: String,
        texts: Vec<String>,
    },
    /// Answers with every other process in the lab.
    Processes,
    /// Answers with the CPU seconds so far of the lab's living processes that are not load.
    ContendersCpu,
}

#[derive(Default)]
struct Agent {
    servers: Vec<Server>,
    connections: Connections,
    datagrams: datagrams::Endpoint,
}

pub fn serve() -> Result<()> {
    let mut agent = Agent::default();
    reply(Ok(Value::Null))?;
    for line in io::stdin().lines() {
        let request = serde_json::from_str(&line?).context("cannot parse a request")?;
        reply(agent.answer(request))?;
    }
    Ok(())
}

fn reply(answer: Result<Value>) -> Result<()> {
    let line = serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?;
    Ok(writeln!(io::stdout(), "{line}")?)
}

impl Agent {
    fn carrier(&self, transport: link::Transport) -> Result<Carrier<'_>> {
        match transport {
            link::Transport::Udp => self.datagrams.socket().map(Carrier::Datagrams),
            link::Transport::Tcp => self.connections.first().map(Carrier::Connection),
        }
    }

    fn answer(&mut self, request: Request) -> Result<Value> {
        let Self { servers, connections, datagrams } = self;
        Ok(match request {
            Request::WriteFile { path, texts } => to_value(control::time_writes(&path, &texts)?),
            Request::Run { argv, limit } => to_value(programs::output(&argv, limit)?),
            Request::TimeStarts { argv, env, seconds } => to_value(programs::time_starts(&argv, &env, seconds)?),
            Request::Serve { service, address } => {
                servers.clear();
                servers.push(Server::start(service, address)?);
                Ok(Value::Null)
            }
            Request::AlsoServe { service, address } => {
                servers.push(Server::start(service, address)?);
                Ok(Value::Null)
            }
            Request::Resolve { name } => {
                let address = (&*name, 0).to_socket_addrs()?.find(SocketAddr::is_ipv4);
                to_value(address.with_context(|| format!("{name} has no IPv4 address"))?.ip())
            }
            Request::Fetch { load, from, until } => to_value(fetch::run(&load, from, until)?),
            Request::Trickle { server, per_second, count } => to_value(trickle::run(server, per_second, count)?),
            Request::Offer { server, per_second, seconds } => to_value(offer::run(server, per_second, seconds)?),
            Request::Connect { server, count, until } => to_value(connections.connect(&vec![server; count], until)?),
            Request::ConnectEach { servers, until } => to_value(connections.connect(&servers, until)?),
            Request::Listen { address } => to_value(connections.listen(address)?),
            Request::Accept { count, until } => to_value(connections.accept(count, until)?),
            Request::Send { until } => to_value(connections.send(until)?),
            Request::SendDuring { spans } => to_value(connections.send_during(&spans)?),
            Request::Receive { until } => to_value(connections.receive(until)?),
            Request::Sweep { count, kill, until } => to_value(connections.sweep(count, kill, until)?),
            Request::Touch { until } => to_value(connections.touch(until)?),
            Request::Bind { address } => to_value(datagrams.bind(address)?),
            Request::Aim { address, server } => to_value(datagrams.aim(address, server)?),
            Request::Greet { server } => to_value(datagrams.greet(server)?),
            Request::AwaitGreeting { until } => to_value(datagrams.await_greeting(until)?),
            Request::SendDatagrams { bits_per_second, until } => to_value(datagrams.send(bits_per_second, until)?),
            Request::ReceiveDatagrams { until } => to_value(datagrams.receive(until)?),
            Request::Flood { gso, until } => to_value(flood::send(datagrams.socket()?, gso, until)?),
            Request::CountFlood { from, until } => to_value(flood::count(datagrams.socket()?, from, until)?),
            Request::SendStamps { transport, burst, until } => {
                to_value(stamps::send(&self.carrier(transport)?, burst, until)?)
            }
            Request::ReceiveStamps { transport, from, until } => {
                to_value(stamps::receive(&self.carrier(transport)?, from, until)?)
            }
            Request::Spin { until } => {
                while clock::now() < until {}
                Ok(Value::Null)
            }
            Request::WatchLink { direction, transport, until } => to_value(link::watch(direction, transport, until)?),
            Request::Probe { server, transport, gap, until } => to_value(probes::run(server, transport, gap, until)?),
            Request::PingPong { until } => to_value(connections.ping_pong(until)?),
            Request::Control { calls } => to_value(control::time(calls)?),
            Request::ContendersCpu => to_value(processes::contenders_cpu()?),
            Request::Processes => to_value(processes::list()?),
        }?)
    }
}
