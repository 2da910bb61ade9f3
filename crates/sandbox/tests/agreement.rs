//! The compiled code, our interpreter and libpcap's must give one verdict.

use netweir_sandbox::{ALIGNMENT, Instruction, LONGEST_PROGRAM, Program, Scratch, run, source};
use netweir_sys::Fd;
use netweir_sys::pcap::Library;
use netweir_sys::pool::{Pool, RUNS_CODE};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use std::os::unix::fs::FileExt;

const PLACE: usize = 3 * ALIGNMENT;
const RETURN_A: Instruction = (0x16, 0, 0, 0);

/// A program in a pool that runs its code, and in one that cannot.
struct Loaded {
    program: Program,
    pools: [Pool; 2],
    size: usize,
}

fn pools_with(image: &[u8]) -> [Pool; 2] {
    let file = std::fs::File::from(rustix::fs::memfd_create("pool", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.set_len(1 << 30).unwrap();
    let pools = [Pool::map, Pool::map_to_read].map(|map| map(Fd::of(&file)).unwrap());
    assert_eq!(pools.each_ref().map(Pool::is_executable), [RUNS_CODE, false]);
    file.write_all_at(image, PLACE as u64).unwrap();
    pools
}

impl Loaded {
    fn new(instructions: &[Instruction]) -> Loaded {
        let program = Program::new(instructions).unwrap();
        let image = program.image().unwrap();
        assert_eq!(Program::from_image(&image).as_ref(), Some(&program));
        Loaded { program, pools: pools_with(&image), size: image.len() }
    }

    /// Checks that all our ways of running it agree, on the scratch words too.
    fn judge(&self, packet: &[u8], scratch: &mut Scratch) -> u32 {
        let before = *scratch;
        let verdict = self.program.interpret(packet, scratch);
        for pool in &self.pools {
            let mut words = before;
            let got = run(pool, PLACE, self.size, packet, &mut words);
            assert_eq!((got, words), (verdict, *scratch), "{:?} on {packet:?}", self.program);
        }
        verdict
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn libpcap() -> Library {
    Library::load().expect("libpcap, which comes with tcpdump")
}

fn operand() -> impl Strategy<Value = u32> {
    let edges = vec![0, 1, 31, 32, 33, 255, 0x7fff_ffff, 0x8000_0000, 0xffdf_ffff, u32::MAX - 1, u32::MAX];
    prop_oneof![6 => 0..48u32, 1 => select(edges), 1 => any::<u32>()]
}

/// Valid programs of every kind of instruction.
fn programs() -> impl Strategy<Value = Vec<Instruction>> {
    let is_known = |&code: &u16| Program::new(&[(code, 0, 0, 1), RETURN_A, RETURN_A]).is_ok();
    let codes: Vec<_> = (0..=255).filter(is_known).collect();
    assert_eq!(codes.len(), 49);
    vec((select(codes), any::<[Index; 2]>(), operand()), 0..40).prop_map(|drafts| {
        let finish = |(index, &(code, ways, k)): (usize, &(u16, [Index; 2], u32))| {
            let [yes, no] = ways.map(|way| u8::try_from(way.index((drafts.len() - index).min(6))).unwrap());
            let k = match code {
                0x05 => yes.into(),
                0x02 | 0x03 | 0x60 | 0x61 => k % 16,
                0x34 | 0x94 => k.max(1),
                0x64 | 0x74 => k % 32,
                0x20 | 0x28 | 0x30 | 0x40 | 0x48 | 0x50 | 0xb1 => k.min(0xffdf_ffff),
                _ => k,
            };
            (code, yes, no, k)
        };
        drafts.iter().enumerate().map(finish).chain([RETURN_A]).collect()
    })
}

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![0..40u8, any::<u8>()], 0..100)
}

/// Frames whose fields come from the few values that [`EXPRESSIONS`] name. Some are cut short.
fn frames() -> impl Strategy<Value = Vec<u8>> {
    let kinds =
        (select(vec![0x800u16, 0x800, 0x86dd, 0x806]), prop::bool::weighted(0.1), select(vec![6u8, 6, 17, 1, 58]));
    let hosts = [1..4u8, 1..4u8];
    let ports = [(); 2].map(|()| select(vec![22u16, 53, 80, 443, 6005, 0x0800]));
    let rest = (5..8u8, select(vec![0u8, 0, 0, 9]), select(vec![2u8, 0x12, 0x10, 4]), any::<bool>(), 0..400usize);
    (kinds, hosts, ports, rest, bytes()).prop_map(|((kind, tagged, protocol), hosts, ports, rest, data)| {
        let (words, fragment, flags, is_request, cut) = rest;
        let mut frame = vec![hosts[0]; 12];
        frame.extend(if tagged { &[0x81, 0, 0, 7][..] } else { &[] });
        frame.extend(kind.to_be_bytes());
        if kind == 0x86dd {
            frame.extend([0x60, 0, 0, 0, 0, 20, protocol, 64]);
            frame.extend(
                hosts
                    .iter()
                    .flat_map(|&host| std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).octets()),
            );
        } else {
            frame.extend([0x40 | words, 0, 0, 40 + flags, 0, 0, 0, fragment, hosts[1], protocol, 0, 0]);
            frame.extend(hosts.iter().flat_map(|&host| [192, 0, 2, host]));
            frame.extend(vec![1; usize::from(words - 5) * 4]);
        }
        frame.extend(ports.iter().flat_map(|port| port.to_be_bytes()));
        frame.extend([0, 9, 0, 0, 0, 0, 0, 0, 0x50, flags, 0, 0, 0, 0, 0, 0]);
        frame.extend(if is_request { b"GET " } else { b"HTTP" });
        frame.extend(data);
        frame.truncate(cut);
        frame
    })
}

const EXPRESSIONS: [&str; 30] = [
    "ip",
    "ip6",
    "arp",
    "not tcp",
    "udp or icmp or icmp6",
    "tcp port 80",
    "udp dst port 53",
    "not port 22 and not port 53",
    "tcp or udp and port 53",
    "portrange 6000-6010",
    "host 192.0.2.1",
    "src 192.0.2.1 and not dst 192.0.2.2",
    "dst net 192.0.2.2/31",
    "host 2001:db8::1",
    "ip6 and src net 2001:db8::2/127 and tcp dst port 443",
    "ether src 01:01:01:01:01:01",
    "ether multicast",
    "vlan 7 and ip",
    "greater 100",
    "less 60",
    "ip[8] < 2",
    "ip[6:2] & 0x1fff != 0",
    "ip[0] & 0xf > 5",
    "icmp[icmptype] == icmp-echo",
    "tcp[tcpflags] & (tcp-syn|tcp-ack) == tcp-syn",
    "tcp[((tcp[12:1] & 0xf0) >> 2):4] = 0x47455420",
    "tcp port 80 and (((ip[2:2] - ((ip[0]&0xf)<<2)) - ((tcp[12]&0xf0)>>2)) != 0)",
    "len % 3 == 1 or len / ip[7] > 9",
    "(ip[15] ^ ip[19]) * 5 > 9 or -ip[8] == -1",
    "1 << ip[3] - 20 != 0",
];

#[test]
fn real_expressions_judge_as_in_libpcap() {
    let (library, mut runner) = (libpcap(), TestRunner::new(seeded(1)));
    let frames = vec(frames(), 3000).new_tree(&mut runner).unwrap().current();
    let long = (1..=53).map(|port| format!("port {port}")).collect::<Vec<_>>().join(" or ");
    for expression in EXPRESSIONS.into_iter().chain([&*long]) {
        let instructions = source::parse(expression).unwrap();
        let (ours, theirs) = (Loaded::new(&instructions), library.interpreter(&instructions).unwrap());
        let (mut scratch, mut passed) = ([0; 16], 0);
        for frame in &frames {
            assert_eq!(ours.judge(frame, &mut scratch), theirs(frame), "{expression} on {frame:?}");
            passed += usize::from(theirs(frame) != 0);
        }
        assert!(0 < passed && passed < frames.len(), "{expression} passed {passed}");
    }
}

#[test]
fn scratch_words_count_from_packet_to_packet() {
    let (counter, mut scratch) =
        (Loaded::new(&source::parse("4,96 0 0 15,4 0 0 1,2 0 0 15,22 0 0 0").unwrap()), [0; 16]);
    assert_eq!([(); 3].map(|()| counter.judge(&[], &mut scratch)), [1, 2, 3]);
}

#[test]
fn an_index_does_not_wrap_into_the_packet() {
    let program = Loaded::new(&[(0x01, 0, 0, u32::MAX), (0x50, 0, 0, 2), (6, 0, 0, 1)]);
    assert_eq!(program.judge(&[7; 8], &mut [0; 16]), 0);
}

#[test]
fn the_longest_program_compiles() {
    let steps = [(0x50, 0, 0, 0), (0x45, 0, 2, 1), (0x07, 0, 0, 0), (0x02, 0, 0, 3)];
    let instructions: Vec<_> = steps.into_iter().cycle().take(LONGEST_PROGRAM - 4).chain([RETURN_A; 4]).collect();
    assert_eq!(Loaded::new(&instructions).judge(&[1, 3, 0, 5, 0, 1], &mut [0; 16]), 5);
}

#[test]
fn a_place_without_a_whole_image_of_this_version_rejects() {
    let mut image = Program::new(&[(6, 0, 0, 1)]).unwrap().image().unwrap();
    let verdicts =
        |image: &[u8], offset, size| pools_with(image).map(|pool| run(&pool, offset, size, &[], &mut [0; 16]));
    let size = image.len();
    assert_eq!(verdicts(&image, PLACE, size + 9), [1, 1]);
    for (offset, size) in
        [(0, size), (PLACE, size - 1), (PLACE, 0), (1 << 30, size), (usize::MAX, 2), (PLACE, usize::MAX)]
    {
        assert_eq!(verdicts(&image, offset, size), [0, 0]);
    }
    image[3] += 1;
    assert_eq!((verdicts(&image, PLACE, size), Program::from_image(&image)), ([0, 0], None));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn generated_programs_judge_alike(body in programs(), packets in vec(bytes(), 30), mut scratch: Scratch) {
        // libpcap keeps no scratch words, so its copy of the program starts by storing them.
        let (library, ours) = (libpcap(), Loaded::new(&body));
        for packet in &packets {
            let stores = (0..).zip(scratch).flat_map(|(word, value)| [(0, 0, 0, value), (2, 0, 0, word)]);
            let whole: Vec<_> = stores.chain([(0, 0, 0, 0)]).chain(body.iter().copied()).collect();
            prop_assert_eq!(ours.judge(packet, &mut scratch), library.interpreter(&whole).unwrap()(packet));
        }
    }

    #[test]
    fn whatever_is_accepted_can_be_run(draft in vec((0..0xb2u16, 0..3u8, 0..3u8, operand()), 1..3), packet in bytes()) {
        let instructions = [&draft[..], &[RETURN_A]].concat();
        match Program::new(&instructions) {
            Ok(_) => drop(Loaded::new(&instructions).judge(&packet, &mut [0; 16])),
            Err(error) => prop_assert!(error.starts_with("instruction ")),
        }
    }
}
