//! Reading, mending and answering the headers of IP packets, which a plug-in may have made into anything.

use netweir_wire::{Ends, Ip, Packet, Segment, UDP, UDP_HEADER, build, icmp};
use std::net::{IpAddr, SocketAddr};

/// The size of an address in a plug-in's memory.
pub const ADDRESS: usize = 20;

pub fn write_address(address: SocketAddr, out: &mut [u8]) {
    let ip = match address.ip() {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    };
    out[..16].copy_from_slice(&ip.octets());
    out[16..ADDRESS].copy_from_slice(&u32::from(address.port()).to_le_bytes());
}

pub fn read_address([ip @ .., low, high, _, _]: [u8; ADDRESS]) -> SocketAddr {
    SocketAddr::new(IpAddr::from(ip).to_canonical(), u16::from_le_bytes([low, high]))
}

fn whole(bytes: &[u8]) -> Option<Packet<'_>> {
    Packet::parse(bytes).filter(|packet| packet.fragment.is_none())
}

pub fn ends(bytes: &[u8]) -> Option<Ends> {
    Ends::of(&whole(bytes)?)
}

fn start_of_message(bytes: &[u8], packet: &Packet) -> usize {
    packet.payload.as_ptr().addr() - bytes.as_ptr().addr()
}

/// Its ends, where its message and its payload start, and its TOS.
pub fn survey(bytes: &[u8]) -> Option<(Ends, [usize; 2], u8)> {
    let packet = whole(bytes)?;
    let start = start_of_message(bytes, &packet);
    let header = Segment::parse(&packet.ip, packet.payload).map_or(UDP_HEADER, |segment| segment.header.len());
    Some((Ends::of(&packet)?, [start, start + header], packet.ip.tos))
}

/// Makes the lengths and the checksums agree with the bytes, as far as those can be read.
pub fn seal(bytes: &mut [u8]) -> Option<()> {
    let (size, v4) = (bytes.len(), bytes.first()? >> 4 == 4);
    let (place, length) = if v4 { (2..4, size) } else { (4..6, size.checked_sub(40)?) };
    bytes.get_mut(place)?.copy_from_slice(&build::length(length));
    let packet = whole(bytes)?;
    let (ip, start) = (packet.ip, start_of_message(bytes, &packet));
    let (header, message) = bytes.split_at_mut(start);
    if v4 {
        header[10..12].fill(0);
        let sum = build::checksum(&[header]);
        header[10..12].copy_from_slice(&sum);
    }
    if ip.protocol == UDP {
        message.get_mut(4..6)?.copy_from_slice(&build::length(size - start));
    }
    build::seal(&ip, message);
    Some(())
}

/// Appends the packet that answers this one, with a payload of so many zeroes.
pub fn answer(bytes: &[u8], size: usize, out: &mut Vec<u8>) -> Option<()> {
    const ACK_AND_PUSH: u8 = 0x18;
    let packet = whole(bytes)?;
    let Ends { protocol, source, destination, opens } = Ends::of(&packet)?;
    let header = match Segment::parse(&packet.ip, packet.payload) {
        Some(segment) => {
            let used = u32::try_from(packet.data_size()).ok()? + u32::from(segment.syn) + u32::from(segment.fin);
            let mut header = build::syn(destination.port(), source.port(), segment.acknowledgement);
            header[8..12].copy_from_slice(&segment.sequence.wrapping_add(used).to_be_bytes());
            header[13] = ACK_AND_PUSH;
            header
        }
        None if protocol == UDP => build::udp(destination.port(), source.port(), &[]),
        None => {
            let [reply, request] = if protocol == icmp::V4 { [0, 8] } else { [129, 128] };
            [&[if opens { reply } else { request }], &packet.payload[1..8]].concat()
        }
    };
    build::push_ip_header(out, &Ip::new(destination.ip(), source.ip(), protocol), header.len() + size, None);
    out.extend(header);
    out.resize(out.len() + size, 0);
    seal(out)
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::PacketBuilder;
    use proptest::prelude::*;

    fn datagram(v6: bool, back: bool, data: &[u8]) -> Vec<u8> {
        let ([from, to], mut out) = (if back { [2, 1] } else { [1, 2] }, Vec::new());
        let ip = if v6 {
            PacketBuilder::ipv6([from; 16], [to; 16], 64)
        } else {
            PacketBuilder::ipv4([from; 4], [to; 4], 64)
        };
        ip.udp(from.into(), to.into()).write(&mut out, data).unwrap();
        out
    }

    #[test]
    fn a_sealed_packet_is_what_a_sender_would_have_made() {
        for v6 in [false, true] {
            let mut grown = [&datagram(v6, false, b"some")[..], b" more"].concat();
            seal(&mut grown);
            assert_eq!(grown, datagram(v6, false, b"some more"));
        }
        let mut back = Vec::new();
        answer(&datagram(true, false, b"ask"), 2, &mut back);
        assert_eq!(back, datagram(true, true, &[0; 2]));
    }

    #[test]
    fn the_answer_to_a_segment_acknowledges_it() {
        let (mut asked, mut back) = (Vec::new(), Vec::new());
        PacketBuilder::ipv4([1; 4], [2; 4], 64).tcp(1, 2, u32::MAX, 9).ack(77).fin().write(&mut asked, b"abc").unwrap();
        answer(&asked, 0, &mut back);
        let packet = Packet::parse(&back).unwrap();
        let segment = Segment::parse(&packet.ip, packet.payload).unwrap();
        assert_eq!((segment.sequence, segment.acknowledgement, segment.ack, segment.syn), (77, 3, true, false));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 4000, failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn any_bytes_are_sealed_for_good_and_answered_the_other_way(
            v6: bool, size in 0..80usize, marks in prop::collection::vec((0..60usize, any::<u8>()), 0..4)
        ) {
            let mut bytes = datagram(v6, false, &[7; 40]);
            marks.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(size);
            seal(&mut bytes);
            let (mut again, mut back) = (bytes.clone(), Vec::new());
            seal(&mut again);
            prop_assert_eq!(&again, &bytes);
            answer(&bytes, 1, &mut back);
            prop_assert_eq!(ends(&back).map(|it| it.source), survey(&bytes).map(|it| it.0.destination));
        }
    }
}
