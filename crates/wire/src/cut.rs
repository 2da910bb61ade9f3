//! Cutting large frames into the packets that they stand for.

use crate::{Device, Frame, Ip, MTU, Segment, UDP, Udp, build};

const FLAGS: usize = 13;
const FIN_AND_PUSH: u8 = 0x09;
const URGENT: u8 = 0x20;
const WINDOW_REDUCED: u8 = 0x80;

/// The frames of a link's size that this one stands for, or `None` if it is one already.
pub fn into_packets(device: Device, frame: &Frame) -> Option<Vec<Vec<u8>>> {
    let (ip, payload) = (&frame.packet.ip, frame.packet.payload);
    let build = |message| build::frames(device, ip, message, 0);
    if ip.protocol == UDP {
        let (udp, size) = (Udp::parse(ip, payload)?, frame.segment?);
        let datagram = |part| build(build::udp(udp.source.port(), udp.destination.port(), part));
        return Some(udp.data.chunks(size.into()).flat_map(datagram).collect());
    }
    let segment = Segment::parse(ip, payload)?;
    let data = &payload[segment.header.len()..];
    let size = (MTU - ip.header_size() - segment.header.len()).min(frame.segment.map_or(MTU, usize::from));
    let piece = |(part, offset): (&[u8], usize)| {
        let mut message = [segment.header, part].concat();
        advance(&mut message, offset, offset + size < data.len());
        build(message)
    };
    // Only a forged frame asks for tiny pieces by the thousand.
    let wanted = data.len() > size && data.len() / size < 2048;
    wanted.then(|| data.chunks(size).zip((0..).step_by(size)).flat_map(piece).collect())
}

/// Makes a copy of a TCP header that of the piece which starts `offset` bytes on.
pub(crate) fn advance(header: &mut [u8], offset: usize, more: bool) {
    let moved = u16::try_from(offset).unwrap_or(u16::MAX);
    let sequence = u32::from_be_bytes([header[4], header[5], header[6], header[7]]);
    header[4..8].copy_from_slice(&sequence.wrapping_add(moved.into()).to_be_bytes());
    let urgent = u16::from_be_bytes([header[18], header[19]]).saturating_sub(moved);
    header[18..20].copy_from_slice(&urgent.to_be_bytes());
    for (flags, clear) in [(FIN_AND_PUSH, more), (WINDOW_REDUCED, offset > 0), (URGENT, urgent == 0)] {
        header[FLAGS] &= if clear { !flags } else { !0 };
    }
}

/// A SYN, changed to ask for segments of a link's size. TCP recovers badly
/// from losing parts of larger ones.
pub fn with_small_segments(device: Device, frame: &Frame) -> Option<Vec<u8>> {
    let (ip, mut message) = (&frame.packet.ip, frame.packet.payload.to_vec());
    Segment::parse(ip, &message).filter(|syn| syn.syn)?;
    ask_for_small_segments(ip, &mut message).then(|| build::frames(device, ip, message, 0).pop())?
}

/// The same for a SYN's header. False if it needs no change.
pub fn ask_for_small_segments(ip: &Ip, header: &mut [u8]) -> bool {
    let most = build::length(MTU - ip.header_size() - 20);
    // Linux puts this option first.
    match header.get_mut(20..24) {
        Some([2, 4, size @ ..]) if *size > most[..] => size.copy_from_slice(&most),
        _ => return false,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TCP;

    #[test]
    fn the_pieces_carry_the_same_stream_and_only_the_last_ends_it() {
        let ip = Ip::new([127, 0, 0, 1].into(), [127, 0, 0, 2].into(), TCP);
        let mut header = etherparse::TcpHeader::new(1, 2, u32::MAX - 1499, 9);
        header.fin = true;
        let data: Vec<u8> = (0..=250).cycle().take(3000).collect();
        let whole = build::frames(Device::Loopback, &ip, [&header.to_bytes()[..], &data].concat(), 0).remove(0);
        let pieces = into_packets(Device::Loopback, &Frame::parse(&whole).unwrap()).unwrap();
        let payloads: Vec<_> = pieces.iter().map(|piece| Frame::parse(piece).unwrap().packet.payload).collect();
        let marks =
            payloads.iter().map(|payload| Segment::parse(&ip, payload).unwrap()).map(|one| (one.sequence, one.fin));
        assert_eq!(marks.collect::<Vec<_>>(), [(u32::MAX - 1499, false), (u32::MAX - 39, false), (1420, true)]);
        assert_eq!(payloads.iter().flat_map(|payload| &payload[20..]).copied().collect::<Vec<_>>(), data);
        assert_eq!(into_packets(Device::Loopback, &Frame::parse(&pieces[0]).unwrap()), None);
    }
}
