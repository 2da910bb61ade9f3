//! Our frames against an independent parser, and our parsers against arbitrary bytes.

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use netweir_wire::template::Template;
use netweir_wire::{Device, Frame, Ip, OFFLOAD_HEADER, Segment, UDP, Udp, build, icmp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn ip() -> impl Strategy<Value = Ip> {
    let v4 = any::<([u8; 4], [u8; 4])>().prop_map(|(from, to)| Ip::new(from.into(), to.into(), UDP));
    let v6 = any::<([u8; 16], [u8; 16])>().prop_map(|(from, to)| Ip::new(from.into(), to.into(), UDP));
    (prop_oneof![v4, v6], any::<u8>(), any::<u8>()).prop_map(|(ip, ttl, tos)| Ip { ttl, tos, ..ip })
}

fn datagram() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..1452)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_built_datagram_has_the_right_checksums(ip in ip(), data in datagram()) {
        let frames = build::frames(Device::Link, &ip, build::udp(7, 9, &data), 0);
        let packet = SlicedPacket::from_ethernet(&frames[0][OFFLOAD_HEADER..]).unwrap();
        let Some(TransportSlice::Udp(udp)) = packet.transport else { panic!("not UDP") };
        let expected = match packet.net.unwrap() {
            NetSlice::Ipv4(v4) => {
                let header = v4.header().to_header();
                prop_assert_eq!(header.header_checksum, header.calc_header_checksum());
                udp.to_header().calc_checksum_ipv4(&header, &data)
            }
            NetSlice::Ipv6(v6) => udp.to_header().calc_checksum_ipv6(&v6.header().to_header(), &data),
            other => panic!("{other:?}"),
        };
        prop_assert_eq!((udp.checksum(), udp.payload()), (expected.unwrap(), &data[..]));
        prop_assert_eq!(Frame::parse(&frames[0]).unwrap().packet.ip, ip);
    }

    #[test]
    fn a_template_gives_the_built_frame_once_the_device_has_summed_it(ip in ip(), data in datagram()) {
        let template = Template::new(Device::Link, &Ip::new(ip.source, ip.destination, UDP), 7, 9);
        let mut frame = [template.fill(data.len(), None, ip.ttl, ip.tos).bytes(), &data].concat();
        let start = OFFLOAD_HEADER + usize::from(u16::from_ne_bytes([frame[6], frame[7]]));
        let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&frame[start..]).to_ones_complement_with_no_zero();
        frame[start + 6..start + 8].copy_from_slice(&sum.to_ne_bytes());
        let built = build::frames(Device::Link, &ip, build::udp(7, 9, &data), 0);
        prop_assert_eq!(&frame[OFFLOAD_HEADER..], &built[0][OFFLOAD_HEADER..]);
    }

    #[test]
    fn a_damaged_frame_never_yields_more_than_it_holds(
        ip in ip(),
        damage in prop::collection::vec((0..100usize, any::<u8>()), 0..6),
        length in 0..140usize,
    ) {
        let mut frame = build::frames(Device::Link, &ip, build::udp(7, 9, &[3; 64]), 0).remove(0);
        damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
        frame.truncate(length);
        if let Some(Frame { packet, .. }) = Frame::parse(&frame) {
            let sizes = [
                Udp::parse(&packet.ip, packet.payload).map(|udp| udp.data.len()),
                Segment::parse(&Ip { protocol: 6, ..packet.ip }, packet.payload).map(|tcp| tcp.header.len()),
                icmp::refused(&packet).map(|quoted| quoted.payload.len()),
            ];
            prop_assert!(sizes.into_iter().flatten().all(|size| size <= packet.payload.len()));
        }
    }
}
