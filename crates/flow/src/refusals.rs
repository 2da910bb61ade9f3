//! Finding the loopback datagrams that are meant for the host.
//!
//! We see each datagram on the guest's loopback, and then a refusal if the guest has
//! no socket for it. Only refused ones go to the host. A refusal quotes just the start
//! of a datagram, so the latest few are kept.

use netweir_wire::classify::MOST_IGNORED_PORTS;
use netweir_wire::{Ip, Udp};
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

/// Covers datagrams that other processors send between one datagram and its refusal.
const RECENT: usize = 16;
/// After this many unrefused datagrams, a port is taken to be the guest's own.
const PROOF: u32 = 64;

pub struct Seen {
    pub ip: Ip,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub segment: Option<u16>,
    pub data: Vec<u8>,
}

impl Seen {
    fn new(ip: &Ip, udp: &Udp, segment: Option<u16>) -> Seen {
        Seen { ip: *ip, source: udp.source, destination: udp.destination, segment, data: udp.data.to_vec() }
    }
}

#[derive(Default)]
pub struct Refusals {
    recent: VecDeque<Seen>,
    unrefused: BTreeMap<u16, u32>,
    ignored: Vec<u16>,
    changed: bool,
}

impl Refusals {
    pub fn saw(&mut self, ip: &Ip, udp: &Udp, segment: Option<u16>) {
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(Seen::new(ip, udp, segment));
        if self.unrefused.len() > 1024 {
            self.unrefused.clear();
        }
        let count = self.unrefused.entry(udp.destination.port()).or_default();
        *count = count.saturating_add(1);
        if *count == PROOF {
            if self.ignored.len() == MOST_IGNORED_PORTS {
                self.ignored.remove(0);
            }
            self.ignored.push(udp.destination.port());
            self.changed = true;
        }
    }

    /// The datagram that a refusal quotes, if we have all of it.
    pub fn refused(&mut self, ip: &Ip, quoted: &Udp) -> Option<Seen> {
        self.forget(quoted.destination.port());
        let matches = |seen: &Seen| {
            (seen.source, seen.destination, seen.data.len()) == (quoted.source, quoted.destination, quoted.size)
                && seen.data.starts_with(quoted.data)
        };
        let kept = self.recent.iter().rposition(matches).and_then(|index| self.recent.remove(index));
        kept.or_else(|| quoted.is_whole().then(|| Seen::new(ip, quoted, None)))
    }

    /// Notes that the guest no longer has this port.
    pub fn forget(&mut self, port: u16) {
        self.unrefused.remove(&port);
        self.changed |= self.ignored.contains(&port);
        self.ignored.retain(|&ignored| ignored != port);
    }

    /// Ignores no port, and says so.
    pub fn start_afresh(&mut self) {
        *self = Refusals { changed: true, ..Refusals::default() };
    }

    /// The ports not worth capturing, if they have changed since the last call.
    pub fn newly_ignored(&mut self) -> Option<&[u16]> {
        std::mem::take(&mut self.changed).then_some(&self.ignored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn udp(port: u16, data: &[u8], size: usize) -> (Ip, Udp<'_>) {
        let local = [127, 0, 0, 1].into();
        let ip = Ip::new(local, local, netweir_wire::UDP);
        (ip, Udp { source: (local, 9).into(), destination: (local, port).into(), size, data })
    }

    #[test]
    fn a_refusal_gives_the_whole_datagram_once() {
        let mut refusals = Refusals::default();
        for port in [53, 54] {
            let (ip, whole) = udp(port, &[7; 2000], 2000);
            refusals.saw(&ip, &whole, None);
        }
        let (ip, quoted) = udp(53, &[7; 500], 2000);
        assert_eq!(refusals.refused(&ip, &quoted).unwrap().data, [7; 2000]);
        assert!(refusals.refused(&ip, &quoted).is_none());
    }

    #[test]
    fn a_port_is_ignored_only_while_the_guest_serves_it() {
        let mut refusals = Refusals::default();
        let (ip, datagram) = udp(53, b"x", 1);
        for _ in 0..PROOF {
            assert_eq!(refusals.newly_ignored(), None);
            refusals.saw(&ip, &datagram, None);
        }
        assert_eq!(refusals.newly_ignored(), Some(&[53][..]));
        refusals.refused(&ip, &datagram);
        assert_eq!(refusals.newly_ignored(), Some(&[][..]));
    }
}
