//! slirp4netns's API socket: one JSON request a connection.

use crate::helper::{self, Duty, Listener};
use netweir_control::link::Layout;
use netweir_control::protocol::{Forward, Request};
use netweir_control::{Publish, Transport};
use netweir_server::Running;
use netweir_sys::{Errno, Fd};
use rustix::net::{SocketFlags, SocketType, accept_with};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::path::Path;

const LONGEST: usize = 4096;
/// So that their list fits one write.
const MOST_ENTRIES: usize = 1024;
/// A further one takes the place of the oldest.
const MOST_CLIENTS: usize = 64;

#[derive(Deserialize)]
struct Addition {
    proto: Transport,
    #[serde(default)]
    host_addr: String,
    host_port: u16,
    #[serde(default)]
    guest_addr: String,
    guest_port: u16,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
struct Entry {
    id: u64,
    proto: Transport,
    host_addr: IpAddr,
    host_port: u16,
    guest_addr: IpAddr,
    guest_port: u16,
}

impl Entry {
    fn ports(&self) -> Publish {
        Publish {
            address: Some(self.host_addr),
            host: self.host_port,
            guest: self.guest_port,
            count: 1,
            protocol: self.proto,
        }
    }
}

pub struct Api {
    _file: Listener,
    listener: OwnedFd,
    layout: Layout,
    clients: Vec<(OwnedFd, Vec<u8>)>,
    entries: Vec<Entry>,
    last_id: u64,
}

impl Api {
    pub fn open(path: &Path, layout: &Layout) -> Result<Api, String> {
        let (_file, listener) = Listener::open(path, SocketType::STREAM)?;
        Ok(Api { _file, listener, layout: layout.clone(), clients: Vec::new(), entries: Vec::new(), last_id: 0 })
    }

    fn carry_out(&mut self, request: &Value, server: &Running) -> Result<Value, String> {
        match request["execute"].as_str() {
            Some("add_hostfwd") => self.add(&request["arguments"], server).map_err(|why| format!("add_hostfwd: {why}")),
            // Unlike the others, this answer is not inside "return".
            Some("list_hostfwd") => Ok(json!({ "entries": self.entries })),
            Some("remove_hostfwd") => {
                let at = self.entries.iter().position(|entry| request["arguments"]["id"] == entry.id);
                let at = at.ok_or("remove_hostfwd: bad arguments.id; list_hostfwd shows the ids")?;
                let request =
                    Request::Unpublish { ports: self.entries[at].ports(), guest: Some(server.joined.guest.id) };
                server.client.ask::<()>(request).map_err(|error| format!("remove_hostfwd: {error}"))?;
                self.entries.remove(at);
                Ok(json!({ "return": {} }))
            }
            _ => Err("unknown execute; there are add_hostfwd, remove_hostfwd and list_hostfwd".into()),
        }
    }

    fn add(&mut self, arguments: &Value, server: &Running) -> Result<Value, String> {
        let Addition { proto, host_addr, host_port, guest_addr, guest_port } =
            Addition::deserialize(arguments).map_err(|error| format!("bad arguments: {error}"))?;
        let address = |name: &str, text: &str| match text {
            "" => Ok(IpAddr::from(Ipv4Addr::UNSPECIFIED)),
            _ => text.parse().map_err(|_| format!("bad arguments.{name}; write an IP address")),
        };
        let (host_addr, guest_addr) = (address("host_addr", &host_addr)?, address("guest_addr", &guest_addr)?);
        let network =
            self.layout.network(host_addr.is_ipv6()).ok_or("bad arguments.host_addr; it needs --enable-ipv6")?;
        let guest_addr = if guest_addr.is_unspecified() { network.address } else { guest_addr };
        if guest_addr.is_ipv6() != host_addr.is_ipv6() || guest_addr.is_loopback() {
            return Err(
                "bad arguments.guest_addr; write an address on the guest's link, in host_addr's IP version".into()
            );
        }
        if self.entries.iter().any(|old| (old.proto, old.host_addr, old.host_port) == (proto, host_addr, host_port)) {
            return Err(format!("port {host_port}/{proto} is forwarded already; remove that entry first"));
        }
        if self.entries.len() >= MOST_ENTRIES {
            return Err(format!("{MOST_ENTRIES} ports are forwarded already; remove one, or give ranges to --publish"));
        }
        let entry = Entry { id: self.last_id + 1, proto, host_addr, host_port, guest_addr, guest_port };
        helper::publish(server, Forward { ports: entry.ports(), to: Some(guest_addr), lenient: false })?;
        self.entries.push(entry);
        self.last_id = entry.id;
        Ok(json!({ "return": { "id": entry.id } }))
    }

    /// `None` while the request is not whole.
    fn answer(&mut self, socket: Fd, input: &mut Vec<u8>, server: &Running) -> Option<Value> {
        let mut part = [0; LONGEST];
        let received = socket.receive(&mut part, libc::MSG_DONTWAIT);
        input.extend(&part[..received.unwrap_or(0)]);
        let is_over = received != Err(Errno::AGAIN) && !matches!(received, Ok(1..));
        let outcome = match serde_json::from_slice(input.strip_prefix("\u{feff}".as_bytes()).unwrap_or(input)) {
            _ if input.len() > LONGEST => Err(format!("it may be {LONGEST} bytes long at most")),
            Ok(request) => self.carry_out(&request, server),
            Err(error) if error.is_eof() && !is_over => return None,
            Err(error) => Err(format!("cannot parse JSON: {error}")),
        };
        Some(outcome.unwrap_or_else(|why| json!({ "error": { "desc": format!("bad request: {why}") } })))
    }
}

impl Duty for Api {
    fn sources(&self) -> Vec<Fd> {
        self.clients.iter().map(|(socket, _)| socket).chain([&self.listener]).map(Fd::of).collect()
    }

    fn tend(&mut self, server: &Running) -> Option<i32> {
        let mut clients = std::mem::take(&mut self.clients);
        clients.extend(accept_with(&self.listener, SocketFlags::CLOEXEC).map(|socket| (socket, Vec::new())));
        clients.drain(..clients.len().saturating_sub(MOST_CLIENTS));
        clients.retain_mut(|(socket, input)| {
            let answer = self.answer(Fd::of(socket), input, server);
            answer.map(|answer| Fd::of(socket).send(answer.to_string().as_bytes(), libc::MSG_DONTWAIT)).is_none()
        });
        self.clients = clients;
        None
    }
}
