//! A guest's kernel leaves TCP and UDP checksums to its device, and tcpdump would call them wrong.

use etherparse::checksum::Sum16BitWords;
use netweir_wire::{Frame, TCP, UDP};
use std::net::IpAddr;

/// Writes the checksum of a TCP segment or a UDP datagram. Fragments have theirs already.
pub fn finish(frame: &mut [u8]) {
    let Some(packet) = Frame::bare(frame).filter(|packet| packet.fragment.is_none()) else { return };
    let (ip, message) = (packet.ip, packet.payload);
    let at = match (ip.protocol, message) {
        (TCP, _) if message.len() >= 20 => 16,
        // Over IPv4, zero means that the sender wants none.
        (UDP, [_, _, _, _, _, _, high, low, ..]) if [*high, *low] != [0; 2] || ip.source.is_ipv6() => 6,
        _ => return,
    };
    let Ok(size) = u16::try_from(message.len()) else { return };
    let add = |sum: Sum16BitWords, address| match address {
        IpAddr::V4(v4) => sum.add_slice(&v4.octets()),
        IpAddr::V6(v6) => sum.add_slice(&v6.octets()),
    };
    let pseudo_header = [ip.source, ip.destination].into_iter().fold(Sum16BitWords::new(), add);
    let sum = pseudo_header.add_2bytes([0, ip.protocol]).add_2bytes(size.to_be_bytes());
    let sum = sum.add_slice(&message[..at]).add_slice(&message[at + 2..]);
    let sum = if ip.protocol == UDP { sum.to_ones_complement_with_no_zero() } else { sum.ones_complement() };
    let place = message.as_ptr().addr() - frame.as_ptr().addr() + at;
    frame[place..place + 2].copy_from_slice(&sum.to_ne_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::PacketBuilder;

    /// Frames with right checksums, and where those are.
    fn frames(data: &[u8]) -> [(Vec<u8>, usize); 4] {
        let v4 = || PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64);
        let v6 = || PacketBuilder::ethernet2([2; 6], [4; 6]).ipv6([0x20; 16], [0x21; 16], 64);
        let mut frames = [50, 40, 70, 60].map(|place| (Vec::new(), place));
        v4().tcp(1, 2, 3, 4).write(&mut frames[0].0, data).unwrap();
        v4().udp(1, 2).write(&mut frames[1].0, data).unwrap();
        v6().tcp(1, 2, 3, 4).write(&mut frames[2].0, data).unwrap();
        v6().udp(1, 2).write(&mut frames[3].0, data).unwrap();
        frames
    }

    #[test]
    fn only_the_checksum_changes() {
        for (right, place) in [0, 1, 1401, 65_000].into_iter().flat_map(|size| frames(&vec![0xe7; size])) {
            let mut frame = right.clone();
            frame[place..place + 2].fill(1);
            finish(&mut frame);
            assert_eq!(frame, right);
        }
    }

    #[test]
    fn fragments_and_stumps_are_left_alone() {
        let [(mut fragment, place), ..] = frames(b"data");
        (fragment[20], fragment[place]) = (0x20, !fragment[place]);
        let stumps =
            frames(b"").into_iter().flat_map(|(frame, _)| (0..frame.len()).map(move |size| frame[..size].to_vec()));
        for before in stumps.chain([fragment]) {
            let mut frame = before.clone();
            finish(&mut frame);
            assert_eq!(frame, before);
        }
    }
}
