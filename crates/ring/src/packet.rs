//! The records of a capture and of a diversion.
//!
//! To the client, each is a [`Note`], then the VIF's path, then the reason for a refusal, then an
//! Ethernet frame whose checksum may be unfinished. From the client, each is a bare frame.

use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Note {
    /// Nanoseconds since 1970.
    pub time: u64,
    /// Zero if unknown.
    pub pid: i32,
    pub path_size: u16,
    /// Zero for a packet that passed.
    pub reason_size: u8,
    /// One if it is on its way to the guest.
    pub down: u8,
    /// The process's name, padded with zeroes.
    pub command: [u8; 16],
}

#[derive(Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub note: Note,
    pub path: &'a str,
    pub reason: &'a str,
    pub frame: &'a mut [u8],
}

impl Packet<'_> {
    pub fn parse(record: &mut [u8]) -> Option<Packet<'_>> {
        let (note, rest) = record.split_at_mut_checked(size_of::<Note>())?;
        let note = Note::read_from_bytes(note).ok()?;
        let (path, rest) = rest.split_at_mut_checked(note.path_size.into())?;
        let (reason, frame) = rest.split_at_mut_checked(note.reason_size.into())?;
        Some(Packet { note, path: str::from_utf8(path).ok()?, reason: str::from_utf8(reason).ok()?, frame })
    }
}
