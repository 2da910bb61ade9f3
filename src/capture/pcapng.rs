//! The blocks of a pcapng file, appended to a buffer in this machine's byte order.

use netweir_control::printable;
use netweir_ring::packet::Packet;
use std::collections::HashMap;
use std::io::Write;

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const STATISTICS: u32 = 5;
const PACKET: u32 = 6;
const SECRETS: u32 = 10;

const COMMENT: u16 = 1;
const SECTION_APPLICATION: u16 = 4;
const INTERFACE_NAME: u16 = 2;
const INTERFACE_RESOLUTION: u16 = 9;
const PACKET_FLAGS: u16 = 2;
const STATISTICS_DROPPED: u16 = 5;

const BYTE_ORDER: u32 = 0x1a2b_3c4d;
const TLS_KEY_LOG: u32 = 0x544c_534b;
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;
pub const ETHERNET: u16 = 1;
/// More than any frame has.
pub const SNAPSHOT_LENGTH: u32 = 262_144;

/// A block that is being appended.
struct Block<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
}

fn length(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
}

impl Block<'_> {
    fn new(out: &mut Vec<u8>, kind: u32) -> Block<'_> {
        Block { start: out.len(), out }.words(&[kind, 0])
    }

    fn words(self, words: &[u32]) -> Self {
        words.iter().for_each(|word| self.out.extend(word.to_ne_bytes()));
        self
    }

    fn halves(self, halves: [u16; 2]) -> Self {
        self.out.extend(halves.map(u16::to_ne_bytes).as_flattened());
        self
    }

    fn time(self, nanoseconds: u64) -> Self {
        self.words(&[nanoseconds >> 32, nanoseconds & 0xffff_ffff].map(|half| u32::try_from(half).unwrap_or(0)))
    }

    fn padded(self, bytes: &[u8]) -> Self {
        self.out.extend_from_slice(bytes);
        self.out.extend_from_slice(&[0; 3][..bytes.len().wrapping_neg() % 4]);
        self
    }

    /// An empty one is left out.
    fn option(self, code: u16, value: &[u8]) -> Self {
        match u16::try_from(value.len()) {
            Ok(size @ 1..) => self.halves([code, size]).padded(value),
            _ => self,
        }
    }

    /// Ends the options, and the block.
    fn end(self) {
        let size = length(self.out.len() - self.start + 8);
        self.out[self.start + 4..self.start + 8].copy_from_slice(&size.to_ne_bytes());
        self.words(&[0, size]);
    }
}

/// One file. It has an interface for each VIF.
#[derive(Default)]
pub struct Section {
    interfaces: HashMap<String, u32>,
    comment: Vec<u8>,
}

impl Section {
    /// `path` is the VIF that is captured.
    pub fn begin(out: &mut Vec<u8>, path: &str) -> Section {
        let header = Block::new(out, SECTION).words(&[BYTE_ORDER]).halves([1, 0]).words(&[u32::MAX; 2]);
        header.option(SECTION_APPLICATION, concat!("weir ", env!("CARGO_PKG_VERSION")).as_bytes()).end();
        let mut section = Section::default();
        section.interface(out, path);
        section
    }

    fn interface(&mut self, out: &mut Vec<u8>, path: &str) -> u32 {
        if let Some(&number) = self.interfaces.get(path) {
            return number;
        }
        let block = Block::new(out, INTERFACE).halves([ETHERNET, 0]).words(&[SNAPSHOT_LENGTH]);
        block.option(INTERFACE_NAME, printable(path).as_bytes()).option(INTERFACE_RESOLUTION, &[9]).end();
        let number = length(self.interfaces.len());
        self.interfaces.insert(path.into(), number);
        number
    }

    pub fn packet(&mut self, out: &mut Vec<u8>, packet: &Packet) {
        let (interface, size) = (self.interface(out, packet.path), length(packet.frame.len()));
        let direction = if packet.note.down == 0 { OUTBOUND } else { INBOUND };
        comment(&mut self.comment, packet);
        let block = Block::new(out, PACKET).words(&[interface]).time(packet.note.time).words(&[size, size]);
        let block = block.padded(packet.frame).option(PACKET_FLAGS, &direction.to_ne_bytes());
        block.option(COMMENT, self.comment.trim_ascii_end()).end();
    }
}

/// The command comes last, since a guest chooses it.
fn comment(text: &mut Vec<u8>, packet: &Packet) {
    text.clear();
    if !packet.reason.is_empty() {
        let _ = write!(text, "refused={} ", printable(packet.reason));
    }
    if packet.note.pid != 0 {
        let _ = write!(text, "pid={} ", packet.note.pid);
    }
    if let Some(command @ [_, ..]) = packet.note.command.split(|&byte| byte == 0).next() {
        let _ = write!(text, "command={}", printable(&String::from_utf8_lossy(command)));
    }
}

/// Whole lines of a key log.
pub fn secrets(out: &mut Vec<u8>, lines: &[u8]) {
    Block::new(out, SECRETS).words(&[TLS_KEY_LOG, length(lines.len())]).padded(lines).end();
}

/// The drops of the whole capture go under its first interface.
pub fn statistics(out: &mut Vec<u8>, time: u64, dropped: u64) {
    Block::new(out, STATISTICS).words(&[0]).time(time).option(STATISTICS_DROPPED, &dropped.to_ne_bytes()).end();
}

/// The blocks in a buffer that this module filled.
pub fn blocks(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let size = u32::from_ne_bytes(*bytes.get(4..)?.first_chunk()?);
        bytes.split_off(..size as usize)
    })
}

pub fn is_a_packet(block: &[u8]) -> bool {
    block.starts_with(&PACKET.to_ne_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use netweir_ring::packet::Note;

    #[test]
    fn each_vif_is_declared_once_and_blocks_are_framed_by_their_sizes() {
        let mut out = Vec::new();
        let mut section = Section::begin(&mut out, "/a");
        for (size, path) in [(60, "/a"), (61, "/a/b"), (62, "/a/b"), (63, "/a")] {
            section.packet(&mut out, &Packet { note: Note::default(), path, reason: "", frame: &mut vec![7; size] });
        }
        secrets(&mut out, b"KEY 1\n");
        statistics(&mut out, 0, 0);
        let kinds: Vec<_> = blocks(&out).map(|block| u32::from_ne_bytes(*block.first_chunk().unwrap())).collect();
        assert_eq!(kinds, [SECTION, INTERFACE, PACKET, INTERFACE, PACKET, PACKET, PACKET, SECRETS, STATISTICS]);
        assert!(blocks(&out).all(|block| block.len() % 4 == 0 && block.ends_with(&block[4..8])));
    }

    #[test]
    fn a_commands_name_stays_text() {
        let (note, mut text) = (Note { pid: 7, command: *b"a\n\x1b\xff\0rest of it.", ..Note::default() }, Vec::new());
        comment(&mut text, &Packet { note, path: "/", reason: "denied", frame: &mut [] });
        assert_eq!(String::from_utf8(text).unwrap(), "refused=denied pid=7 command=a\\n\\u{1b}\u{fffd}");
    }
}
