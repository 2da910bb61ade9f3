//! The guest's sockets, as `/proc/net` lists them.

use crate::fixed;
use crate::state::{Handle, Handles};
use netweir_sys::Fd;
use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub local: SocketAddr,
    pub remote_port: u16,
    pub connected: bool,
    pub inode: u64,
}

const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";
/// The states of a socket whose FIN is not yet acknowledged.
const CLOSING: [&str; 3] = ["04", "09", "0B"];

pub fn udp(guest: Handles) -> Vec<Entry> {
    read([guest[Handle::Udp], guest[Handle::Udp6]], |_| false, &[])
}

pub fn tcp_listeners(guest: Handles) -> Vec<Entry> {
    // Listeners come first, so stop at the first connection.
    let past_listeners = |part: &[u8]| String::from_utf8_lossy(part).contains(&format!(" {ESTABLISHED} "));
    read([guest[Handle::Tcp], guest[Handle::Tcp6]], past_listeners, &[LISTENING])
}

/// The local and the remote port of each connection that has been closed and still has something to send.
pub fn tcp_closing(guest: Handles) -> HashSet<(u16, u16)> {
    let entries = read([guest[Handle::Tcp], guest[Handle::Tcp6]], |_| false, &CLOSING);
    entries.iter().map(|entry| (entry.local.port(), entry.remote_port)).collect()
}

fn read(tables: [Fd; 2], enough: impl Fn(&[u8]) -> bool, states: &[&str]) -> Vec<Entry> {
    let text = tables.map(|table| fixed::contents(table, &enough)).join(&b'\n');
    String::from_utf8_lossy(&text).lines().filter_map(|line| parse(line, states)).collect()
}

/// In any state, if none is wanted.
fn parse(line: &str, wanted: &[&str]) -> Option<Entry> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, _, _, inode, _, ..] = fields[..] else { return None };
    let (ip, port) = local.split_once(':').filter(|_| wanted.is_empty() || wanted.contains(&state))?;
    // The address is printed as 32-bit words in the machine's byte order.
    let word = |at| Some(u32::from_str_radix(ip.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(Entry {
        local: SocketAddr::new(ip.ok()?, u16::from_str_radix(port, 16).ok()?),
        remote_port: u16::from_str_radix(remote.split_once(':')?.1, 16).ok()?,
        connected: state == ESTABLISHED,
        inode: inode.parse().ok()?,
    })
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn both_versions_are_read() {
        for (hex, local) in [("0100007F", "127.0.0.1:8080"), ("00000000000000000000000001000000", "[::1]:8080")] {
            let line = format!("0: {hex}:1F90 {hex}:0000 0A 00000000:00000000 00:00000000 00000000 1000 0 4242 1 0");
            let entry = Entry { local: local.parse().unwrap(), remote_port: 0, connected: false, inode: 4242 };
            assert_eq!(parse(&line, &[LISTENING]), Some(entry));
            assert_eq!(parse(&line, &[ESTABLISHED]), None);
        }
    }
}
