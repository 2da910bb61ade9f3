//! Where a request's body ends.

use super::{Read, stored};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Body {
    /// What is to come of the body or the chunk, or the chunk's size so far.
    left: u64,
    place: u8,
    after_return: u8,
    spare: [u8; 6],
}

#[derive(Clone, Copy, PartialEq, TryFromBytes)]
#[repr(u8)]
enum Place {
    /// In a body that has a length.
    Whole,
    BeforeSize,
    Size,
    AfterSize,
    Extension,
    Chunk,
    AfterChunk,
}

impl Body {
    pub fn of_length(left: u64) -> Body {
        Body { left, place: Place::Whole as u8, after_return: 0, spare: [0; 6] }
    }

    pub fn chunked() -> Body {
        Body { place: Place::BeforeSize as u8, ..Body::of_length(0) }
    }

    pub fn is_empty(&self) -> bool {
        self.place == Place::Whole as u8 && self.left == 0
    }

    /// Never `u64::MAX`, which would mean for ever.
    pub fn opaque(&self) -> u64 {
        if matches!(stored(self.place), Some(Place::Whole | Place::Chunk)) { self.left.min(u64::MAX - 1) } else { 0 }
    }

    /// `End` is the end of the request.
    pub fn skip(&mut self, bytes: u64) -> Read {
        self.left = self.left.saturating_sub(bytes);
        if self.left == 0 && self.place == Place::Chunk as u8 {
            self.place = Place::AfterChunk as u8;
        }
        if self.is_empty() { Read::End } else { Read::More }
    }

    /// Takes a byte between chunks. After `End` come the trailers.
    pub fn read(&mut self, byte: u8) -> Read {
        let Some(place) = stored(self.place) else { return Read::Unreadable };
        let after_return = std::mem::replace(&mut self.after_return, u8::from(byte == b'\r')) != 0;
        let next = match (place, byte) {
            // Some servers would read on to the next CRLF.
            (Place::Extension, b'\n') if !after_return => return Read::Unreadable,
            (Place::Size | Place::AfterSize | Place::Extension, b'\n') if self.left == 0 => return Read::End,
            (Place::Size | Place::AfterSize | Place::Extension, b'\n') => Place::Chunk,
            (Place::AfterChunk, b'\n') => Place::BeforeSize,
            _ if after_return => return Read::Unreadable,
            (_, b'\r') | (Place::Extension, _) => place,
            (Place::Size | Place::AfterSize, b' ' | b'\t') => Place::AfterSize,
            (Place::Size | Place::AfterSize, b';') => Place::Extension,
            (Place::BeforeSize | Place::Size, _) => match (self.left.checked_mul(16), char::from(byte).to_digit(16)) {
                (Some(size), Some(digit)) => {
                    self.left = size | u64::from(digit);
                    Place::Size
                }
                _ => return Read::Unreadable,
            },
            _ => return Read::Unreadable,
        };
        self.place = next as u8;
        Read::More
    }
}
