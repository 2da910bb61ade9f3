//! Reading a capture as the packets that a viflet would have got.

use super::replay::Arrival;
use netweir_plugin::Buffer;
use netweir_tree::Direction;
use netweir_wire::{Device, ETHERNET_HEADER, Ends, Frame, OFFLOAD_HEADER, Packet, cut};
use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketOption;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionOption;
use pcap_file::pcapng::{Block, PcapNgReader};
use pcap_file::{DataLink, PcapError};
use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;

pub const MOST_PACKETS: usize = 10_000_000;
const MOST_BYTES: usize = 2 << 30;
/// What a buffer takes at least.
const SMALLEST: usize = 128;
const PCAPNG: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];

#[derive(Default)]
struct Collector {
    arrivals: Vec<Arrival>,
    bytes: usize,
    skipped: u64,
    /// The first packet's time.
    start: Option<u128>,
    /// Each flow as its first packet had it. That way is up, unless the capture says.
    flows: HashSet<(u8, SocketAddr, SocketAddr)>,
}

fn without_link_header(link: DataLink, frame: &[u8]) -> Result<Option<&[u8]>, String> {
    let after_type = |mut at: usize, header: usize| {
        let start = at;
        while matches!(frame.get(at..at + 2)?, [0x81, 0] | [0x88, 0xa8]) {
            at += 4;
        }
        matches!(frame.get(at..at + 2)?, [8, 0] | [0x86, 0xdd]).then(|| frame.get(header + at - start..))?
    };
    Ok(match link {
        DataLink::ETHERNET => after_type(12, ETHERNET_HEADER),
        DataLink::LINUX_SLL => after_type(14, 16),
        DataLink::LINUX_SLL2 => after_type(0, 20),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => Some(frame),
        DataLink::NULL | DataLink::LOOP => frame.get(4..),
        other => return Err(format!("its link type is {other:?}; capture on Ethernet, on `any`, or raw IP")),
    })
}

impl Collector {
    /// `time` is in nanoseconds.
    fn add(&mut self, link: DataLink, time: u128, frame: &[u8], direction: Option<Direction>) -> Result<(), String> {
        let mut bytes = without_link_header(link, frame)?.unwrap_or_default().to_vec();
        // A capture may have cut it short, or its link padded it.
        match bytes[..] {
            [0x40..0x50, _, high, low, ..] => bytes.resize(u16::from_be_bytes([high, low]).into(), 0),
            [0x60..0x70, _, _, _, high, low, ..] => bytes.resize(40 + usize::from(u16::from_be_bytes([high, low])), 0),
            _ => bytes.clear(),
        }
        let packet = Packet::parse(&bytes).filter(|packet| packet.fragment.is_none());
        let Some((packet, ends)) = packet.and_then(|packet| Some((packet, Ends::of(&packet)?))) else {
            self.skipped += 1;
            return Ok(());
        };
        let answers = self.flows.contains(&(ends.protocol, ends.destination, ends.source));
        self.flows.extend((!answers).then_some((ends.protocol, ends.source, ends.destination)));
        let direction = direction.unwrap_or(Direction::BOTH[usize::from(answers)]);
        let since =
            u64::try_from(time.saturating_sub(*self.start.get_or_insert(time))).unwrap_or(u64::MAX).min(1 << 60);
        let time = since.max(self.arrivals.last().map_or(0, |last| last.time));
        let pieces = cut::into_packets(Device::Link, &Frame { packet, segment: None });
        let pieces = pieces
            .map(|pieces| pieces.into_iter().map(|piece| piece[OFFLOAD_HEADER + ETHERNET_HEADER..].to_vec()).collect());
        for all in pieces.unwrap_or(vec![bytes]) {
            self.bytes += all.len().max(SMALLEST);
            self.arrivals.push(Arrival { time, direction, buffer: Buffer { all, hidden: 0 } });
        }
        if self.bytes > MOST_BYTES || self.arrivals.len() > MOST_PACKETS {
            return Err(format!(
                "it has more than {MOST_PACKETS} packets or {} GiB; cut it with `editcap -c`",
                MOST_BYTES >> 30
            ));
        }
        Ok(())
    }

    fn classic(&mut self, input: impl BufRead) -> Result<(), String> {
        let mut reader =
            PcapReader::new(input).map_err(|_| "it is not a pcap or pcapng file; `weir capture` writes one")?;
        let header = reader.header();
        let unit = if header.ts_resolution == pcap_file::TsResolution::NanoSecond { 1 } else { 1000 };
        // The checked form refuses a packet that was longer than the snapshot.
        while let Some(record) = reader.next_raw_packet() {
            let record = record.map_err(damaged)?;
            let time = u128::from(record.ts_sec) * 1_000_000_000 + u128::from(record.ts_frac) * unit;
            self.add(header.datalink, time, &record.data, None)?;
        }
        Ok(())
    }

    fn modern(&mut self, input: impl BufRead) -> Result<(), String> {
        let (mut reader, mut interfaces) = (PcapNgReader::new(input).map_err(damaged)?, Vec::new());
        while let Some(block) = reader.next_block() {
            match block.map_err(damaged)? {
                Block::SectionHeader(_) => interfaces.clear(),
                Block::InterfaceDescription(interface) => {
                    let ticks = interface.options.iter().find_map(|option| match option {
                        InterfaceDescriptionOption::IfTsResol(power @ ..0x80) => 10u128.checked_pow((*power).into()),
                        InterfaceDescriptionOption::IfTsResol(power) => Some(1 << (power & 0x7f)),
                        _ => None,
                    });
                    interfaces.push((interface.linktype, ticks.unwrap_or(1_000_000)));
                }
                Block::EnhancedPacket(packet) => {
                    let &(link, ticks) =
                        interfaces.get(packet.interface_id as usize).ok_or("a packet names no interface")?;
                    let direction = packet.options.iter().find_map(|option| match option {
                        EnhancedPacketOption::Flags(flags) => {
                            [None, Some(Direction::Down), Some(Direction::Up), None][*flags as usize & 3]
                        }
                        _ => None,
                    });
                    // The library takes every tick for a nanosecond.
                    self.add(link, packet.timestamp.as_nanos() * 1_000_000_000 / ticks, &packet.data, direction)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn damaged(error: PcapError) -> String {
    match error {
        PcapError::IoError(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => error.to_string(),
        PcapError::IoError(_) | PcapError::IncompleteBuffer => {
            "it ends within a packet; `editcap` copies the whole ones".into()
        }
        other => format!("it is damaged: {other}"),
    }
}

/// With the number of packets that no viflet would get: all but whole TCP, UDP and echoes.
pub fn read(path: &Path) -> Result<(Vec<Arrival>, u64), String> {
    let mut collector = Collector::default();
    let mut collect = || {
        let file = std::fs::File::open(if path == "-" { Path::new("/dev/stdin") } else { path });
        let mut input = BufReader::new(file.map_err(|error| error.to_string())?);
        let is_modern = input.fill_buf().map_err(|error| error.to_string())?.starts_with(&PCAPNG);
        if is_modern { collector.modern(input) } else { collector.classic(input) }
    };
    collect().map_err(|cause| format!("cannot read the trace {}: {cause}", path.display()))?;
    Ok((collector.arrivals, collector.skipped))
}
