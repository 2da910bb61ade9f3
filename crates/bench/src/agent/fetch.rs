//! A heavy HTTP load for a short turn. wrk cannot run for less than a second.

use super::connections::{BATCH, unless_blocked};
use crate::clock;
use crate::machine::number_after;
use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

const CHUNK: usize = 128 * 1024;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Load {
    /// An IPv4 one.
    pub server: SocketAddr,
    pub path: String,
    pub connections: u64,
    pub kept: bool,
}

/// A second's worth.
#[derive(Default, Deserialize, Serialize)]
pub struct Fetched {
    pub responses: f64,
    pub bytes: f64,
}

enum Phase {
    Connecting,
    Head,
    /// With the bytes that are still to come.
    Body(f64),
}

struct Client {
    stream: TcpStream,
    phase: Phase,
}

impl Client {
    fn open(server: SocketAddr, poller: &OwnedFd, index: u64) -> Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
        let started = rustix::net::connect(&socket, &server);
        ensure!(matches!(started, Ok(()) | Err(Errno::INPROGRESS)), "cannot connect to {server}: {started:?}");
        epoll::add(poller, &socket, EventData::new_u64(index), EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
        Ok(Self { stream: socket.into(), phase: Phase::Connecting })
    }

    fn ask(&mut self, request: &str) -> Result<()> {
        self.phase = Phase::Head;
        self.stream.write_all(request.as_bytes()).context("cannot send a request")
    }

    /// Reads until it would block or the time is up. Returns whether a response has ended. Unless the connection
    /// is kept, that is at the server's FIN, so that the server's end is the one to linger.
    fn read(&mut self, buffer: &mut [u8], kept: bool, bytes: &mut f64, until: f64) -> Result<bool> {
        while clock::now() < until
            && let Some(length) = unless_blocked(self.stream.read(buffer))?
        {
            let left = match self.phase {
                Phase::Body(left) => left - length as f64,
                _ => response_bytes(&buffer[..length])? - length as f64,
            };
            (self.phase, *bytes) = (Phase::Body(left), *bytes + length as f64);
            if left == 0.0 && (kept || length == 0) {
                return Ok(true);
            }
            ensure!(length > 0, "the server cut a response short");
        }
        Ok(false)
    }
}

/// The size of a whole response, from a beginning that holds its head.
fn response_bytes(start: &[u8]) -> Result<f64> {
    let end = start.windows(4).position(|four| four == b"\r\n\r\n").context("a response has no head")? + 4;
    let head = str::from_utf8(&start[..end])?;
    ensure!(head.starts_with("HTTP/1.1 200"), "the server answered {head:?}");
    Ok(end as f64 + number_after(head, "Content-Length:").context("a response has no length")?)
}

/// Counts what arrives between the two times.
pub fn run(load: &Load, from: f64, until: f64) -> Result<Fetched> {
    let last = if load.kept { "" } else { "Connection: close\r\n" };
    let request = format!("GET {} HTTP/1.1\r\nHost: far\r\n{last}\r\n", load.path);
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    let open = |index| Client::open(load.server, &poller, index);
    let mut clients = (0..load.connections).map(open).collect::<Result<Vec<_>>>()?;
    let (mut events, mut buffer) = (Vec::with_capacity(BATCH), vec![0; CHUNK]);
    let (mut total, mut start) = (Fetched::default(), None);
    while let Some(timeout) = clock::timeout(until) {
        if start.is_none() && clock::now() >= from {
            (total, start) = (Fetched::default(), Some(clock::now()));
        }
        epoll::wait(&poller, spare_capacity(&mut events), Some(&timeout))?;
        for event in events.drain(..) {
            let client = &mut clients[usize::try_from(event.data.u64())?];
            if matches!(client.phase, Phase::Connecting) {
                client.ask(&request)?;
            } else if client.read(&mut buffer, load.kept, &mut total.bytes, until)? {
                total.responses += 1.0;
                if load.kept { client.ask(&request)? } else { *client = open(event.data.u64())? }
            }
        }
    }
    // A turn that the machine held up throughout counts as nothing.
    let seconds = start.map_or(f64::INFINITY, |start| clock::now() - start);
    Ok(Fetched { responses: total.responses / seconds, bytes: total.bytes / seconds })
}

#[cfg(test)]
mod tests {
    use super::response_bytes;

    #[test]
    fn a_response_is_its_head_and_its_body() {
        assert_eq!(response_bytes(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n\xff").unwrap(), 140.0);
        assert!(response_bytes(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 1\r\n\r\n").is_err());
        assert!(response_bytes(b"").is_err());
    }
}
