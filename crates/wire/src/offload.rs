//! The `virtio_net_hdr` before a frame, and doing in software what it asks of a device.

use crate::build::{checksum as header_checksum, length};
use crate::{ETHERNET_HEADER, Frame, OFFLOAD_HEADER, Segment, TCP, UDP_HEADER, checksum};

const NEEDS_CHECKSUM: u8 = 1;
const TCP_V4: u8 = 1;
const TCP_V6: u8 = 4;
const CONGESTED: u8 = 0x80;
/// The least that Linux sends. Smaller segments would only make work.
const SMALLEST_SEGMENT: u16 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload(pub [u8; OFFLOAD_HEADER]);

impl Offload {
    /// For a TCP segment whose header is at `start`, and whose checksum is not to be checked. All but the
    /// segment size is ours, since a machine could ask for anything.
    pub fn for_tcp(v6: bool, start: u16, headers: u16, segment: Option<u16>) -> Offload {
        let kind = segment.map_or(0, |_| if v6 { TCP_V6 } else { TCP_V4 });
        let size = segment.map_or(0, |size| size.max(SMALLEST_SEGMENT));
        let [[a, b], [c, d], [e, f], [g, h]] = [headers, size, start, 16].map(u16::to_ne_bytes);
        Offload([NEEDS_CHECKSUM, kind, a, b, c, d, e, f, g, h])
    }

    /// The size of the packets that the frame stands for.
    pub fn segment(self) -> Option<u16> {
        Some(u16::from_ne_bytes([self.0[4], self.0[5]])).filter(|&size| self.0[1] != 0 && size != 0)
    }

    /// The same for a machine that takes TCP's offloads, or `None` if it asks for others.
    pub fn within_tcp(mut self) -> Option<Offload> {
        self.0[1] &= !CONGESTED;
        [0, TCP_V4, TCP_V6].contains(&self.0[1]).then_some(self)
    }

    /// Finishes a frame in place if it is one packet. If not, returns the packets that it stands for.
    pub fn carry_out(self, frame: &mut [u8]) -> Option<Vec<Vec<u8>>> {
        let pieces = self.segment().and_then(|size| cut(frame, size.into()));
        if pieces.is_none() && self.0[0] & NEEDS_CHECKSUM != 0 {
            checksum::finish(frame);
        }
        pieces
    }
}

fn cut(frame: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
    let packet = Frame::bare(frame)?;
    let start = packet.payload.as_ptr().addr() - frame.as_ptr().addr();
    let segment = Segment::parse(&packet.ip, packet.payload);
    let header = if packet.ip.protocol == TCP { segment?.header.len() } else { UDP_HEADER };
    let data = packet.payload.get(header..).filter(|data| data.len() > size)?;
    let piece = |(part, offset): (&[u8], usize)| {
        let mut piece = [&frame[..start + header], part].concat();
        let (ip, message) = piece[ETHERNET_HEADER..].split_at_mut(start - ETHERNET_HEADER);
        if packet.ip.source.is_ipv4() {
            let total = length(ip.len() + message.len());
            ip[2..4].copy_from_slice(&total);
            ip[10..12].fill(0);
            let sum = header_checksum(&[ip]);
            ip[10..12].copy_from_slice(&sum);
        } else {
            let payload = length(ip.len() - 40 + message.len());
            ip[4..6].copy_from_slice(&payload);
        }
        if segment.is_some() {
            crate::cut::advance(message, offset, offset + size < data.len());
        } else {
            let total = length(message.len());
            message[4..6].copy_from_slice(&total);
        }
        checksum::finish(&mut piece);
        piece
    };
    Some(data.chunks(size).zip((0..).step_by(size)).map(piece).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::PacketBuilder;

    fn frame(v6: bool, tcp: bool, sequence: u32, data: &[u8]) -> Vec<u8> {
        let (ethernet, mut frame) = (PacketBuilder::ethernet2([2; 6], [4; 6]), Vec::new());
        let ip = if v6 {
            ethernet.ipv6([0x20; 16], [0x21; 16], 64)
        } else {
            ethernet.ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64)
        };
        if tcp { ip.tcp(1, 2, sequence, 4).write(&mut frame, data) } else { ip.udp(1, 2).write(&mut frame, data) }
            .unwrap();
        frame
    }

    #[test]
    fn the_pieces_are_the_packets_that_a_sender_without_offloads_would_make() {
        let data: Vec<u8> = (0..=250).cycle().take(2500).collect();
        for (v6, tcp) in [(false, false), (false, true), (true, false), (true, true)] {
            let pieces = Offload::for_tcp(v6, 0, 0, Some(1000)).carry_out(&mut frame(v6, tcp, u32::MAX - 999, &data));
            let expected = data.chunks(1000).zip([u32::MAX - 999, 0, 1000]).map(|(part, at)| frame(v6, tcp, at, part));
            assert_eq!(pieces, Some(expected.collect()));
        }
    }
}
