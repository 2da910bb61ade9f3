//! A request's header fields, or its trailers: the hosts that they name, and how its body ends.
//!
//! Whatever some server could take for a `Host` is one. If servers could differ on where the
//! request ends, the next one could hide in it, so that is unreadable.

use super::body::Body;
use super::name::Name;
use super::request_line::RequestLine;
use super::{Read, stored};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, TryFromBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Head {
    length: u64,
    /// A [`Field`]: the one that is being read, or else the one of the line before.
    field: u8,
    place: u8,
    after_return: u8,
    /// The field's name had blanks before or after it.
    is_padded: u8,
    has_length: u8,
    is_chunked: u8,
    knows_chunks: u8,
    may_switch: u8,
}

#[derive(Clone, Copy, PartialEq, TryFromBytes)]
#[repr(u8)]
enum Field {
    Other,
    Host,
    /// A `Host` whose value may yet come, on a folded line.
    EmptyHost,
    Length,
    Encoding,
}

#[derive(Clone, Copy, PartialEq, TryFromBytes)]
#[repr(u8)]
enum Place {
    LineStart,
    Name,
    Value,
}

impl Head {
    pub fn after(line: &RequestLine) -> Head {
        Head { knows_chunks: line.knows_chunks().into(), may_switch: line.may_switch().into(), ..Head::new_zeroed() }
    }

    pub fn may_switch(&self) -> bool {
        self.may_switch != 0
    }

    /// Once the head has ended. None if it is in doubt.
    pub fn body(&self) -> Option<Body> {
        match self.is_chunked {
            0 => Some(Body::of_length(self.length)),
            _ => (self.has_length == 0 && self.knows_chunks != 0).then(Body::chunked),
        }
    }

    /// How many of the last bytes are of a `Host` that has not ended.
    pub fn unjudged(&self, text: &Name) -> usize {
        let is_in_host = (self.place, self.field) == (Place::Value as u8, Field::Host as u8) && !text.is_empty();
        if is_in_host { text.size() + usize::from(self.after_return != 0) } else { 0 }
    }

    /// `text` holds a field's name, and then its value.
    pub fn read(&mut self, byte: u8, text: &mut Name) -> Read {
        let (Some(place), Some(field)) = (stored(self.place), stored(self.field)) else { return Read::Unreadable };
        if std::mem::replace(&mut self.after_return, u8::from(byte == b'\r')) != 0 && byte != b'\n' {
            return Read::Unreadable;
        }
        let is_blank = byte == b' ' || byte == b'\t';
        match (place, byte) {
            (_, b'\r') => {}
            (Place::LineStart, b'\n') => {
                self.field = Field::Other as u8;
                return Read::End;
            }
            (_, b'\n') => {
                self.place = Place::LineStart as u8;
                return self.end_field(field, text);
            }
            (Place::LineStart, _) if is_blank && field == Field::EmptyHost => self.begin_value(Field::Host, text),
            (Place::LineStart, _) if is_blank && field != Field::Other => return Read::Unreadable,
            (Place::LineStart, _) => {
                text.clear();
                (self.place, self.field, self.is_padded) = (Place::Name as u8, Field::Other as u8, 0);
                return self.read(byte, text);
            }
            (Place::Name, b':') => return self.end_name(text),
            (Place::Name, _) if !byte.is_ascii_graphic() => self.is_padded = 1,
            (Place::Value, _) if field == Field::Other || (is_blank && text.is_empty()) => {}
            (Place::Value, _) if text.is_full() => return Read::Unreadable,
            (Place::Name | Place::Value, _) => text.push(byte),
        }
        Read::More
    }

    fn end_name(&mut self, text: &mut Name) -> Read {
        let field = match text.as_str() {
            "host" => Field::Host,
            "content-length" | "transfer-encoding" if self.is_padded != 0 => return Read::Unreadable,
            "content-length" => Field::Length,
            "transfer-encoding" => Field::Encoding,
            other => {
                self.may_switch |= u8::from(other == "upgrade");
                Field::Other
            }
        };
        self.begin_value(field, text);
        Read::More
    }

    fn begin_value(&mut self, field: Field, text: &mut Name) {
        (self.place, self.field) = (Place::Value as u8, field as u8);
        text.clear();
    }

    fn end_field(&mut self, field: Field, text: &mut Name) -> Read {
        let value = text.as_str().trim_end_matches([' ', '\t']);
        match field {
            Field::Other | Field::EmptyHost => {}
            Field::Host if text.is_empty() => self.field = Field::EmptyHost as u8,
            Field::Host => return text.finish(),
            Field::Length => match value.parse() {
                Ok(length) if !value.starts_with('+') && (self.has_length == 0 || length == self.length) => {
                    (self.length, self.has_length) = (length, 1);
                }
                _ => return Read::Unreadable,
            },
            Field::Encoding => match value.rsplit(',').next().map(|last| last.trim_start_matches([' ', '\t'])) {
                Some("chunked") if self.is_chunked == 0 => self.is_chunked = 1,
                _ => return Read::Unreadable,
            },
        }
        Read::More
    }
}
