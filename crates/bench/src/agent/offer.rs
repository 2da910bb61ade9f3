//! HTTP requests at a fixed rate, which does not wait for the server. httperf does the same, but spins on a core.

use super::services::{DOCUMENT_BYTES, DOCUMENT_PATH};
use crate::{clock, stats};
use anyhow::Result;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, sockopt};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// A client gives up after so many seconds.
pub const TIMEOUT: f64 = 1.0;

#[derive(Deserialize, Serialize)]
pub struct Served {
    /// Whole documents that arrived while requests were being made.
    pub per_second: f64,
    pub median_seconds: Option<f64>,
}

struct Client {
    stream: TcpStream,
    since: f64,
    has_asked: bool,
    received: usize,
}

impl Client {
    /// Once it has ended, whether it got its document.
    fn advance(&mut self, buffer: &mut [u8]) -> Option<bool> {
        if !std::mem::replace(&mut self.has_asked, true) {
            return self
                .stream
                .write_all(format!("GET {DOCUMENT_PATH} HTTP/1.0\r\n\r\n").as_bytes())
                .err()
                .map(|_| false);
        }
        loop {
            match self.stream.read(buffer) {
                Ok(0) => return Some(self.received > DOCUMENT_BYTES),
                Ok(size) => self.received += size,
                Err(error) => return (error.kind() != ErrorKind::WouldBlock).then_some(false),
            }
        }
    }
}

pub fn run(server: SocketAddr, per_second: u32, seconds: u32) -> Result<Served> {
    let (poller, start) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, clock::now());
    let due = |number: u64| start + number as f64 / f64::from(per_second);
    let (mut clients, mut next, mut times) = (BTreeMap::<u64, Client>::new(), 0, Vec::new());
    let (mut buffer, mut events) = (vec![0; 2 * DOCUMENT_BYTES], Vec::with_capacity(256));
    while clock::now() < start + f64::from(seconds) {
        if due(next) <= clock::now() {
            let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::NONBLOCK, None)?;
            // A failure shows when the request is written.
            let _ = connect(&socket, &server);
            epoll::add(&poller, &socket, EventData::new_u64(next), EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
            clients.insert(next, Client { stream: socket.into(), since: due(next), has_asked: false, received: 0 });
            next += 1;
        }
        while let Some(oldest) = clients.first_entry().filter(|it| it.get().since + TIMEOUT < clock::now()) {
            sockopt::set_socket_linger(oldest.remove().stream, Some(Duration::ZERO))?;
        }
        events.clear();
        let timeout = clock::timeout(due(next)).unwrap_or_default();
        epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), Some(&timeout))?;
        for number in events.iter().map(|event| event.data.u64()) {
            if let Some(is_whole) = clients.get_mut(&number).and_then(|client| client.advance(&mut buffer)) {
                times.extend(clients.remove(&number).filter(|_| is_whole).map(|client| clock::now() - client.since));
            }
        }
    }
    Ok(Served { per_second: times.len() as f64 / f64::from(seconds), median_seconds: stats::percentile(times, 50) })
}
