//! A kernel leaves TCP and UDP checksums to its device. tcpdump, and a machine without offloads, need them.

use crate::{Frame, TCP, UDP};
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
    let address = |address| match address {
        IpAddr::V4(v4) => sum(&v4.octets()),
        IpAddr::V6(v6) => sum(&v6.octets()),
    };
    let pseudo_header =
        address(ip.source) + address(ip.destination) + sum(&[0, ip.protocol]) + sum(&size.to_be_bytes());
    let total = pseudo_header + sum(&message[..at]) + sum(&message[at + 2..]);
    // In ones' complement, 65535 is zero, and it is how UDP writes a checksum of zero.
    let checksum = match u16::try_from(total % 0xffff).unwrap_or(0) {
        0 if ip.protocol == TCP => 0,
        rest => !rest,
    };
    let place = message.as_ptr().addr() - frame.as_ptr().addr() + at;
    frame[place..place + 2].copy_from_slice(&checksum.to_ne_bytes());
}

/// Of the 16-bit words, modulo 65535. This form is vectorised, which a capture at full speed needs.
fn sum(bytes: &[u8]) -> u64 {
    let ((words, rest), mut last) = (bytes.as_chunks(), [0; 4]);
    last[..rest.len()].copy_from_slice(rest);
    let value = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
    words.iter().map(value).fold(value(&last), u64::wrapping_add)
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
        let sizes = [0, 1, 3, 1401, 65_000].map(|size| vec![0xe7; size]);
        let every_sum = (0..=u16::MAX).map(|word| word.to_be_bytes().to_vec());
        for (right, place) in sizes.into_iter().chain(every_sum).flat_map(|data| frames(&data)) {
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
