use super::*;

const MACHINE: Mac = [0x52, 0x54, 0, 1, 2, 3];

fn offer() -> Offer {
    Offer {
        v4: Some(Lease { address: [10, 0, 2, 15].into(), prefix: 24, gateway: [10, 0, 2, 2].into() }),
        v6: "fd00::15".parse().ok(),
        mtu: Some(9000),
        resolvers: ["10.0.2.3", "fd00::3"].map(|ip| ip.parse().unwrap()).into(),
        search: vec!["lab.test".into(), "not a name".into()],
        ..Offer::default()
    }
}

fn sent(source: &str, destination: &str, protocol: u8, message: Vec<u8>) -> Vec<u8> {
    let mut frame = build::whole(&Ip::new(source.parse().unwrap(), destination.parse().unwrap(), protocol), message);
    frame[..12].copy_from_slice(&[ROUTER_MAC, MACHINE].concat());
    frame
}

fn has(frame: &[u8], part: &[u8]) -> bool {
    frame.windows(part.len()).any(|window| window == part)
}

fn dhcp(options: &[u8]) -> Vec<u8> {
    let message = [&[1, 1, 6, 0, 9, 9, 9, 9][..], &[0; 228], &[99, 130, 83, 99], options, &[255]].concat();
    sent("0.0.0.0", "255.255.255.255", UDP, build::udp(68, 67, &message))
}

fn dhcp6(kind: u8, address: &str) -> Vec<u8> {
    let address = address.parse::<Ipv6Addr>().unwrap().octets();
    let association = [&[0, 3, 0, 40, 7, 7, 7, 7][..], &[0; 8], &[0, 5, 0, 24], &address, &[0; 8]].concat();
    let message = [&[kind, 1, 2, 3, 0, 1, 0, 2, 8, 8][..], &association].concat();
    sent("fe80::9", "ff02::1:2", UDP, build::udp(546, 547, &message))
}

fn arp(to: Mac, sender: [u8; 4], target: [u8; 4]) -> Vec<u8> {
    [&to[..], &MACHINE, &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &MACHINE, &sender, &[0; 6], &target].concat()
}

fn solicitation(source: &str, target: &str) -> Vec<u8> {
    let message = [&[135, 0, 0, 0, 0, 0, 0, 0][..], &target.parse::<Ipv6Addr>().unwrap().octets()].concat();
    sent(source, "ff02::1:ff00:1", icmp::V6, message)
}

#[test]
fn only_the_machines_own_addresses_are_routed() {
    let fate = |source, destination| offer().judge(&sent(source, destination, UDP, build::udp(1, 2, b"")), None);
    for (source, destination) in [("10.0.2.15", "192.0.2.2"), ("fd00::abcd", "2001:db8::1")] {
        assert_eq!(fate(source, destination), Fate::Routed(Offload::default()));
    }
    for (source, destination) in
        [("10.0.2.16", "192.0.2.2"), ("127.0.0.1", "192.0.2.2"), ("fd00:0:0:1::15", "2001:db8::1")]
    {
        assert_eq!(fate(source, destination), Fate::Forged(source.parse().unwrap()));
    }
    assert_eq!([fate("10.0.2.15", "224.0.0.251"), fate("fe80::9", "ff02::fb")], [Fate::Ignored; 2]);
    let early = sent("fe80::9", "2001:db8::1", TCP, build::syn(1, 2, 3));
    assert_eq!(
        (offer().judge(&early, None), &offer().answer(&early).reply.unwrap()[54..56]),
        (Fate::Local, &[1, 2][..])
    );
    let syn = sent("10.0.2.15", "192.0.2.2", TCP, build::syn(1, 2, 3));
    assert_eq!(offer().judge(&syn, Some(1)), Fate::Routed(Offload::for_tcp(false, 34, 54, Some(8))));
    assert_eq!(offer().judge(&syn[..30], None), Fate::Malformed);
}

#[test]
fn dhcp_offers_the_one_address_and_refuses_another() {
    let reply = |options: &[u8]| offer().answer(&dhcp(options)).reply.unwrap();
    let offered = reply(&[0, 53, 1, 1]);
    assert_eq!((&offered[..6], &offered[46..50], &offered[58..62]), (&MACHINE[..], &[9; 4][..], &[10, 0, 2, 15][..]));
    for option in [
        &[53, 1, 2][..],
        &[1, 4, 255, 255, 255, 0],
        &[6, 4, 10, 0, 2, 3],
        &[26, 2, 0x23, 0x28],
        b"\x77\x0a\x03lab\x04test\0",
    ] {
        assert!(has(&offered, option), "{option:?}");
    }
    assert!(has(&reply(&[53, 1, 3, 50, 4, 10, 0, 2, 15]), &[53, 1, 5]));
    assert!(has(&reply(&[53, 1, 3, 50, 4, 10, 0, 2, 16]), &[53, 1, 6]));
    assert_eq!(Offer { off: vec![Service::Dhcp], ..offer() }.answer(&dhcp(&[53, 1, 1])).reply, None);
}

#[test]
fn dhcp6_gives_the_one_address_and_ends_another() {
    let reply = |kind, address| offer().answer(&dhcp6(kind, address)).reply.unwrap();
    let lease = |address: &str, life| [&address.parse::<Ipv6Addr>().unwrap().octets()[..], &[life; 8]].concat();
    assert_eq!(reply(1, "::")[62..66], [2, 1, 2, 3]);
    assert!(has(&reply(3, "::"), &lease("fd00::15", 0xff)) && has(&reply(5, "fd00::16"), &lease("fd00::16", 0)));
    assert!(has(&reply(4, "fd00::16"), &[0, 13, 0, 2, 0, 4]) && has(&reply(4, "fd00::15"), &[0, 13, 0, 2, 0, 0]));
}

#[test]
fn a_machine_that_checks_its_own_address_hears_nothing() {
    let (own, gateway) = ([10, 0, 2, 15], [10, 0, 2, 2]);
    assert_eq!([[0; 4], own].map(|sender| offer().answer(&arp(BROADCAST, sender, own)).reply), [None, None]);
    let checked = offer().answer(&solicitation("::", "fd00::9"));
    assert_eq!((checked.reply, checked.address), (None, "fd00::9".parse().ok()));
    let asked = [BROADCAST, ROUTER_MAC].map(|to| offer().answer(&arp(to, own, gateway)));
    assert_eq!(asked.each_ref().map(|outcome| outcome.booted), [true, false]);
    assert!(has(asked[0].reply.as_ref().unwrap(), &[&[0, 2][..], &ROUTER_MAC, &gateway, &MACHINE, &own].concat()));
}

#[test]
fn no_damage_to_a_frame_makes_a_panic_or_a_large_reply() {
    let frames = [
        dhcp(&[53, 1, 3, 61, 2, 1, 1]),
        dhcp6(5, "fd00::16"),
        arp(BROADCAST, [1; 4], [2; 4]),
        solicitation("fe80::9", "fe80::1"),
    ];
    let (mut random, offer) = (fastrand::Rng::with_seed(7), offer());
    for mut frame in frames.into_iter().cycle().take(40_000) {
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..frame.len());
            frame[at] = random.u8(..);
        }
        frame.truncate(random.usize(..2 * frame.len()));
        offer.judge(&frame[..frame.len().min(HEAD)], None);
        assert!(offer.answer(&frame).reply.is_none_or(|reply| reply.len() < 1000));
    }
}
