//! The first line of an HTTP/1 request, and the host in its target.
//!
//! It is read as leniently as any server might. Only its version tells it from another protocol's command.

use super::name::Name;
use super::{Read, stored};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

const VERSION: &[u8] = b"HTTP/";

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct RequestLine {
    /// The method's last bytes, and the line's, in upper case.
    method: [u8; 8],
    recent: [u8; 8],
    part: u8,
    /// The version's first digit, as text.
    major: u8,
    minor: u8,
    /// Servers would differ on its host or on where it ends.
    is_odd: u8,
    /// Its target is an `http` or `https` URL, whose host is told without waiting for a version.
    is_web: u8,
    is_told: u8,
}

#[derive(Clone, Copy, PartialEq, TryFromBytes)]
#[repr(u8)]
enum Part {
    Before,
    Method,
    Gap,
    Scheme,
    Colon,
    Slash,
    Authority,
    Rest,
}

fn shift(window: &mut [u8; 8], byte: u8) {
    *window = (u64::from_be_bytes(*window) << 8 | u64::from(byte.to_ascii_uppercase())).to_be_bytes();
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b'\t'..=b'\r' | b' ')
}

impl RequestLine {
    pub fn has_begun(&self) -> bool {
        self.part != Part::Before as u8
    }

    pub fn is_http(&self) -> bool {
        self.major != 0
    }

    /// HTTP/1.0 has no chunks, so servers differ on what to do with them.
    pub fn knows_chunks(&self) -> bool {
        (self.major, self.minor) >= (b'1', b'1')
    }

    /// `PRI` begins HTTP/2's preface. A line without a version is all of its request.
    pub fn may_switch(&self) -> bool {
        self.is_method(b"CONNECT") || self.is_method(b"PRI") || !self.is_http()
    }

    fn is_method(&self, method: &[u8]) -> bool {
        self.method.strip_suffix(method).is_some_and(|before| before.ends_with(&[0]))
    }

    /// How many of the last bytes are of a URL's host that has not ended.
    pub fn unjudged(&self, name: &Name) -> usize {
        if self.is_web != 0 && self.part == Part::Authority as u8 && !name.is_full() { name.size() } else { 0 }
    }

    pub fn read(&mut self, byte: u8, name: &mut Name) -> Read {
        let Some(part) = stored(self.part) else { return Read::Unreadable };
        if part == Part::Before && is_blank(byte) {
            return Read::More;
        }
        if part == Part::Before {
            name.clear();
        }
        if byte == b'\n' {
            return self.end(name);
        }
        self.note_version(byte);
        let next = match (part, byte) {
            (Part::Method | Part::Gap, _) if is_blank(byte) => Part::Gap,
            (Part::Before | Part::Method, _) if byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte) => {
                shift(&mut self.method, byte);
                Part::Method
            }
            (Part::Before | Part::Method, _) => return Read::Other,
            (Part::Gap, _) if self.is_method(b"CONNECT") => self.read_authority(byte, name),
            (Part::Gap | Part::Scheme, _) if byte.is_ascii_alphanumeric() || b"+-.".contains(&byte) => Part::Scheme,
            (Part::Scheme, b':') => {
                self.is_web = u8::from(self.recent.ends_with(b"HTTP:") || self.recent.ends_with(b"HTTPS:"));
                Part::Colon
            }
            (Part::Colon, b'/') => Part::Slash,
            (Part::Slash, b'/') => Part::Authority,
            (Part::Authority, _) => self.read_authority(byte, name),
            _ => Part::Rest,
        };
        self.part = next as u8;
        if (part, next) == (Part::Authority, Part::Rest) && self.is_web != 0 && name.finish() == Read::Host {
            self.is_told = 1;
            return Read::Host;
        }
        Read::More
    }

    fn note_version(&mut self, byte: u8) {
        match self.recent {
            [.., b'\r'] if self.is_http() => self.is_odd = 1,
            _ if !byte.is_ascii_digit() => {}
            [_, _, before, ref word @ ..] if word == VERSION && !before.is_ascii_graphic() => self.major = byte,
            [ref word @ .., _, b'.'] if word.ends_with(VERSION) => self.minor = byte,
            _ => {}
        }
        shift(&mut self.recent, byte);
    }

    fn read_authority(&mut self, byte: u8, name: &mut Name) -> Part {
        match byte {
            b'/' | b'?' | b'#' => return Part::Rest,
            _ if is_blank(byte) => return Part::Rest,
            b'@' => name.clear(),
            _ => name.push(byte),
        }
        self.is_odd |= u8::from(byte == b'\\');
        Part::Authority
    }

    fn end(&mut self, name: &mut Name) -> Read {
        if self.is_told != 0 {
            name.clear();
        }
        if !self.is_http() {
            // HTTP/0.9 has no version, and servers still take the host from its target.
            return if self.is_method(b"GET") && name.finish() == Read::Host { Read::Host } else { Read::Other };
        }
        match name.finish() {
            _ if self.is_odd != 0 => Read::Unreadable,
            Read::More => Read::End,
            read => read,
        }
    }
}
