//! What payload costs: the IP bytes of the 1500-byte packets that it stands for.

pub const PACKET: u64 = 1500;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub bytes: u64,
    pub packets: u64,
}

/// The headers that a flow's packets carry.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    ip_header: u64,
}

impl Framing {
    pub fn new(v6: bool) -> Framing {
        Framing { ip_header: if v6 { 40 } else { 20 } }
    }

    /// With the timestamps that Linux sends.
    fn tcp_headers(self) -> u64 {
        self.ip_header + 32
    }

    pub fn stream(self, payload: u64) -> Load {
        let packets = payload.div_ceil(PACKET - self.tcp_headers());
        Load { bytes: payload + packets * self.tcp_headers(), packets }
    }

    /// The stream payload that fills whole packets, at least one, within `bytes`.
    pub fn stream_payload(self, bytes: u64) -> u64 {
        (bytes / PACKET).max(1) * (PACKET - self.tcp_headers())
    }

    /// A segment, which may carry nothing.
    pub fn segment(self, payload: u64) -> Load {
        if payload == 0 { Load { bytes: self.tcp_headers(), packets: 1 } } else { self.stream(payload) }
    }

    /// A datagram with an eight-byte header, in fragments if need be.
    pub fn datagram(self, payload: u64) -> Load {
        let message = payload + 8;
        if message + self.ip_header <= PACKET {
            return Load { bytes: message + self.ip_header, packets: 1 };
        }
        let header = if self.ip_header == 40 { 48 } else { 20 };
        let packets = message.div_ceil((PACKET - header) & !7);
        Load { bytes: message + packets * header, packets }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_costs_the_packets_it_stands_for() {
        assert_eq!(Framing::new(false).stream(14480), Load { bytes: 15000, packets: 10 });
        assert_eq!(Framing::new(true).stream(1429), Load { bytes: 1573, packets: 2 });
        assert_eq!(Framing::new(false).stream(0), Load::default());
    }

    #[test]
    fn a_large_datagram_costs_its_fragments() {
        assert_eq!(Framing::new(false).datagram(1472), Load { bytes: 1500, packets: 1 });
        assert_eq!(Framing::new(false).datagram(1473), Load { bytes: 1521, packets: 2 });
        assert_eq!(Framing::new(true).datagram(3000), Load { bytes: 3152, packets: 3 });
    }
}
