//! Checked views of frames from a guest. Checksums are not verified: the guest's
//! kernel leaves them to the device, and no wire lies between us.

use crate::{DEFAULT_TTL, ETHERNET_HEADER, OFFLOAD_HEADER, UDP_HEADER};
use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice, TcpHeaderSlice, UdpHeaderSlice};
use std::net::{IpAddr, SocketAddr};

/// The fields of an IP header of either version that we carry over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub ttl: u8,
    pub tos: u8,
}

impl Ip {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8) -> Ip {
        Ip { source, destination, protocol, ttl: DEFAULT_TTL, tos: 0 }
    }

    pub fn header_size(&self) -> usize {
        if self.source.is_ipv4() { 20 } else { 40 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub id: u32,
    pub offset: usize,
    pub more: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub ip: Ip,
    pub fragment: Option<Fragment>,
    /// What follows the IP headers; cut short if the packet was.
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Packet<'a>> {
        if bytes.first()? >> 4 == 4 { Packet::v4(bytes) } else { Packet::v6(bytes) }
    }

    /// What it carries behind its TCP header, or behind the eight bytes of any other.
    pub fn data_size(&self) -> u64 {
        let header = Segment::parse(&self.ip, self.payload).map_or(UDP_HEADER, |segment| segment.header.len());
        self.payload.len().saturating_sub(header) as u64
    }

    fn v4(bytes: &'a [u8]) -> Option<Packet<'a>> {
        let header = Ipv4HeaderSlice::from_slice(bytes).ok()?;
        let (source, destination) = (header.source().into(), header.destination().into());
        Some(Packet {
            ip: Ip { source, destination, protocol: header.protocol().0, ttl: header.ttl(), tos: bytes[1] },
            fragment: header.is_fragmenting_payload().then(|| Fragment {
                id: header.identification().into(),
                offset: usize::from(header.fragments_offset().value()) * 8,
                more: header.more_fragments(),
            }),
            payload: bytes.get(header.slice().len()..bytes.len().min(header.total_len().into()))?,
        })
    }

    fn v6(bytes: &'a [u8]) -> Option<Packet<'a>> {
        const OPTIONS: [u8; 2] = [0, 60];
        const FRAGMENT: u8 = 44;
        let header = Ipv6HeaderSlice::from_slice(bytes).ok()?;
        let mut payload = bytes.get(40..bytes.len().min(40 + usize::from(header.payload_length())))?;
        let mut protocol = header.next_header().0;
        while OPTIONS.contains(&protocol) {
            let [next, size] = *payload.first_chunk()?;
            (protocol, payload) = (next, payload.get(8 + usize::from(size) * 8..)?);
        }
        let mut fragment = None;
        if protocol == FRAGMENT {
            let ([next, _, high, low, id @ ..], rest) = payload.split_first_chunk::<8>()?;
            let offset = usize::from(u16::from_be_bytes([*high, *low]) & !7);
            fragment = Some(Fragment { id: u32::from_be_bytes(*id), offset, more: low & 1 == 1 });
            (protocol, payload) = (*next, rest);
        }
        let (source, destination) = (header.source().into(), header.destination().into());
        let ip = Ip { source, destination, protocol, ttl: header.hop_limit(), tos: header.traffic_class() };
        Some(Packet { ip, fragment, payload })
    }
}

/// An Ethernet frame behind its offload header.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub packet: Packet<'a>,
    /// If set, the frame stands for several datagrams of this size.
    pub segment: Option<u16>,
}

impl<'a> Frame<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Frame<'a>> {
        let ([_, kind, _, _, size @ .., _, _, _, _], ethernet) = bytes.split_first_chunk::<OFFLOAD_HEADER>()?;
        let segment = Some(u16::from_ne_bytes(*size)).filter(|&size| *kind != 0 && size != 0);
        Some(Frame { packet: Frame::bare(ethernet)?, segment })
    }

    /// The packet in a frame that has no offload header.
    pub fn bare(ethernet: &'a [u8]) -> Option<Packet<'a>> {
        let (header, packet) = ethernet.split_first_chunk::<ETHERNET_HEADER>()?;
        matches!(header[12..], [8, 0] | [0x86, 0xdd]).then(|| Packet::parse(packet))?
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Udp<'a> {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The size that the header states, which `data` falls short of in a quotation.
    pub size: usize,
    pub data: &'a [u8],
}

impl<'a> Udp<'a> {
    pub fn parse(ip: &Ip, payload: &'a [u8]) -> Option<Udp<'a>> {
        let header = UdpHeaderSlice::from_slice(payload).ok()?;
        let size = usize::from(header.length()).checked_sub(UDP_HEADER)?;
        Some(Udp {
            source: (ip.source, header.source_port()).into(),
            destination: (ip.destination, header.destination_port()).into(),
            size,
            data: &payload[UDP_HEADER..payload.len().min(UDP_HEADER + size)],
        })
    }

    pub fn is_whole(&self) -> bool {
        self.data.len() == self.size
    }
}

/// The header of a TCP segment.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub sequence: u32,
    pub acknowledgement: u32,
    pub syn: bool,
    pub ack: bool,
    pub fin: bool,
    pub reset: bool,
    pub header: &'a [u8],
}

impl<'a> Segment<'a> {
    /// Whether it is a connection's first SYN.
    pub fn opens(&self) -> bool {
        self.syn && !self.ack
    }

    pub fn parse(ip: &Ip, payload: &'a [u8]) -> Option<Segment<'a>> {
        let header = TcpHeaderSlice::from_slice(payload).ok().filter(|_| ip.protocol == crate::TCP)?;
        Some(Segment {
            source: (ip.source, header.source_port()).into(),
            destination: (ip.destination, header.destination_port()).into(),
            sequence: header.sequence_number(),
            acknowledgement: header.acknowledgment_number(),
            syn: header.syn(),
            ack: header.ack(),
            fin: header.fin(),
            reset: header.rst(),
            header: header.slice(),
        })
    }
}
