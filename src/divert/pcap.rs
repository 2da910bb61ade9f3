//! The classic pcap stream that a diverting program, and a mount's `port`, read and write.

use crate::capture::pcapng::{ETHERNET, SNAPSHOT_LENGTH};
use netweir_ring::packet::Packet;
use netweir_wire::checksum;

const MICROSECONDS: u32 = 0xa1b2_c3d4;
const NANOSECONDS: u32 = 0xa1b2_3c4d;
const PCAPNG: u32 = 0x0a0d_0d0a;
const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;
/// An Ethernet header, an IPv6 header and the most that this can announce.
pub const LONGEST_FRAME: usize = 14 + 40 + 65_535;

/// In this machine's byte order, with times in microseconds, which every reader knows.
pub fn file_header() -> Vec<u8> {
    let rest = [0, 0, SNAPSHOT_LENGTH, ETHERNET.into()].map(u32::to_ne_bytes);
    [&MICROSECONDS.to_ne_bytes(), [2, 4].map(u16::to_ne_bytes).as_flattened(), rest.as_flattened()].concat()
}

/// For a record of a capture's ring.
pub fn push_packet(out: &mut Vec<u8>, record: &mut [u8]) {
    if let Some(packet) = Packet::parse(record) {
        checksum::finish(packet.frame);
        push_record(out, packet.note.time, packet.frame);
    }
}

fn push_record(out: &mut Vec<u8>, nanoseconds: u64, frame: &[u8]) {
    let size = frame.len() as u64;
    let header = [nanoseconds / 1_000_000_000, nanoseconds / 1000 % 1_000_000, size, size];
    out.extend(header.map(|word| u32::try_from(word).unwrap_or(u32::MAX).to_ne_bytes()).as_flattened());
    out.extend(frame);
}

/// Reads a stream of either byte order, however it is split.
#[derive(Default)]
pub struct Reader {
    /// Known once the file header has been read.
    is_big_endian: Option<bool>,
}

fn word(bytes: &[u8], offset: usize, is_big_endian: bool) -> Option<u32> {
    let bytes = *bytes.get(offset..)?.first_chunk()?;
    Some(if is_big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
}

impl Reader {
    /// Gives each whole frame to `deliver` until that has no room. Returns how many bytes are done with.
    /// An error says what the program wrote.
    pub fn read(&mut self, bytes: &[u8], mut deliver: impl FnMut(&[u8]) -> bool) -> Result<usize, String> {
        let mut done = 0;
        if self.is_big_endian.is_none() {
            (self.is_big_endian, done) = (byte_order(bytes)?, FILE_HEADER);
        }
        let Some(is_big_endian) = self.is_big_endian else { return Ok(0) };
        while let Some(size) = word(&bytes[done..], 8, is_big_endian).map(|size| size as usize) {
            if size > LONGEST_FRAME {
                return Err(format!(
                    "a record of {size} bytes, where a frame has at most {LONGEST_FRAME}; \
                     check its lengths, and that its messages go to standard error"
                ));
            }
            match bytes[done..].get(RECORD_HEADER..RECORD_HEADER + size) {
                Some(frame) if deliver(frame) => done += RECORD_HEADER + size,
                _ => break,
            }
        }
        Ok(done)
    }
}

/// Whether these are the first bytes of a capture, of either format.
pub fn begins_a_capture(bytes: &[u8]) -> bool {
    [true, false]
        .into_iter()
        .filter_map(|order| word(bytes, 0, order))
        .any(|it| [MICROSECONDS, NANOSECONDS, PCAPNG].contains(&it))
}

/// Whether a file header is big-endian. `None` until it is whole.
fn byte_order(bytes: &[u8]) -> Result<Option<bool>, String> {
    let is_big_endian = match word(bytes, 0, true) {
        None => return Ok(None),
        Some(MICROSECONDS | NANOSECONDS) => true,
        Some(magic) if [MICROSECONDS, NANOSECONDS].contains(&magic.swap_bytes()) => false,
        Some(PCAPNG) => return Err("pcapng; make it write classic pcap, as `tshark -F pcap` does".into()),
        Some(_) => {
            return Err("something other than pcap; it must begin with the 24 bytes that it reads first, \
                        and its messages must go to standard error"
                .into());
        }
    };
    match word(bytes, FILE_HEADER - 4, is_big_endian) {
        Some(kind) if kind != u32::from(ETHERNET) => {
            Err(format!("pcap of link type {kind}; make it write Ethernet (1)"))
        }
        kind => Ok(kind.map(|_| is_big_endian)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn stream(frames: &[Vec<u8>], magic: u32, spell: fn(u32) -> [u8; 4]) -> Vec<u8> {
        let mut out = [magic, 0, 0, 0, 65_535, 1].map(spell).concat();
        for frame in frames {
            out.extend([0, 0, frame.len().try_into().unwrap(), 9999].map(spell).concat());
            out.extend(frame);
        }
        out
    }

    /// Feeds it in pieces, to a taker that has no room at every third try.
    fn read(stream: &[u8], piece: usize) -> Result<Vec<Vec<u8>>, String> {
        let (mut reader, mut waiting, mut frames, mut tries) = (Reader::default(), Vec::new(), Vec::new(), 0);
        for piece in stream.chunks(piece).chain([&[][..]; 10]) {
            waiting.extend(piece);
            let done = reader.read(&waiting, |frame| {
                tries += 1;
                frames.extend((tries % 3 != 0).then(|| frame.to_vec()));
                tries % 3 != 0
            })?;
            waiting.drain(..done);
        }
        Ok(frames)
    }

    #[test]
    fn mistakes_are_named() {
        let with = |offset: usize, value: u32| {
            let mut bytes = stream(&[vec![0; 60]], MICROSECONDS, u32::to_le_bytes);
            bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
            bytes
        };
        for (bytes, cause) in [
            (b"hello\n".to_vec(), "other than pcap"),
            (with(0, PCAPNG), "-F pcap"),
            (with(20, 101), "link type 101"),
            (with(32, u32::MAX), "at most 65589"),
        ] {
            assert!(read(&bytes, 5).unwrap_err().contains(cause), "{cause}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn frames_come_whole_in_every_dialect(frames in vec(vec(any::<u8>(), 0..80), 0..8), piece in 1..200usize) {
            let mut ours = file_header();
            frames.iter().for_each(|frame| push_record(&mut ours, u64::MAX, frame));
            for bytes in [ours, stream(&frames, NANOSECONDS, u32::to_le_bytes), stream(&frames, MICROSECONDS, u32::to_be_bytes)] {
                prop_assert_eq!(&read(&bytes, piece).unwrap(), &frames);
            }
        }

        #[test]
        fn any_bytes_read_the_same_however_they_are_split(rest in vec(prop_oneof![9 => Just(0u8), 1 => any::<u8>()], 0..120), piece in 1..50usize) {
            let bytes = [file_header(), rest].concat();
            prop_assert_eq!(read(&bytes, piece), read(&bytes, bytes.len()));
        }
    }
}
