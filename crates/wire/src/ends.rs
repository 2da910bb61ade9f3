//! Whose a packet is.

use crate::{Packet, Segment, UDP, Udp, icmp};
use std::net::SocketAddr;

/// An echo's identifier stands for the port of whoever asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// It is a connection's first SYN, or an echo request.
    pub opens: bool,
}

impl Ends {
    /// `None` for all but TCP, UDP and echoes.
    pub fn of(packet: &Packet) -> Option<Ends> {
        let (ip, payload) = (&packet.ip, packet.payload);
        let ends = |source, destination, opens| Ends { protocol: ip.protocol, source, destination, opens };
        let echo = |from, to, opens| ends((ip.source, from).into(), (ip.destination, to).into(), opens);
        match (Segment::parse(ip, payload), ip.protocol) {
            (Some(segment), _) => Some(ends(segment.source, segment.destination, segment.opens())),
            (None, UDP) => Udp::parse(ip, payload).map(|udp| ends(udp.source, udp.destination, false)),
            _ => (icmp::request_id(ip.protocol, payload).map(|id| echo(id, 0, true)))
                .or_else(|| icmp::reply_id(ip.protocol, payload).map(|id| echo(0, id, false))),
        }
    }
}
