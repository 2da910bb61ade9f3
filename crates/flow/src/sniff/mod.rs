//! The hosts that a guest names on a TCP connection: in TLS hellos and in HTTP/1 requests.
//!
//! Bytes are read one by one and only the name is kept, so it cannot matter how they are split.
//! The state is plain data that outlives a worker: any bit pattern is harmless, and zeroes are a new stream.

mod body;
mod head;
mod name;
mod request_line;
#[cfg(test)]
mod tests;
mod tls;

use body::Body;
use head::Head;
use name::Name;
use request_line::RequestLine;
use tls::Tls;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, TryFromBytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    More,
    /// Judge [`Sniffer::host`], and feed the rest.
    Host,
    /// It is TLS or HTTP, but malformed in a way that could hide a name.
    Unreadable,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Sniffer {
    body: Body,
    head: Head,
    tls: Tls,
    line: RequestLine,
    name: Name,
    stage: u8,
    /// A message has ended.
    is_later: u8,
    /// The byte that ended a name was read but not taken, and comes again: 1, or 2 in the first head.
    repeats: u8,
    spare: [u8; 5],
}

const _: () = assert!(size_of::<Sniffer>() <= 384);

#[derive(Clone, Copy, PartialEq, TryFromBytes)]
#[repr(u8)]
enum Stage {
    /// Any protocol may begin.
    Start,
    Tls,
    /// What may be a request line.
    Line,
    /// What must be one, since it follows a request.
    NextLine,
    Head,
    Body,
    Trailers,
    Opaque,
    Unreadable,
}

/// What one byte meant to the part that read it.
#[derive(Clone, Copy, PartialEq)]
enum Read {
    More,
    Host,
    /// The part is complete.
    End,
    /// It is another protocol, or no name can follow.
    Other,
    Unreadable,
}

/// A state that is stored as a byte.
fn stored<T: TryFromBytes>(byte: u8) -> Option<T> {
    T::try_read_from_bytes(&[byte]).ok()
}

impl Default for Sniffer {
    fn default() -> Sniffer {
        Sniffer::new_zeroed()
    }
}

impl Sniffer {
    /// Returns how much it took, which with `More` is all. Otherwise it stops short of the byte that
    /// completes the name or the fault, so a server can act on nothing that was taken.
    pub fn feed(&mut self, bytes: &[u8]) -> (usize, Found) {
        if self.stage() == Stage::Unreadable {
            return (0, Found::Unreadable);
        }
        let mut taken = 0;
        while let Some(&byte) = bytes.get(taken) {
            let unseen = usize::try_from(self.opaque()).unwrap_or(usize::MAX).min(bytes.len() - taken);
            if unseen > 0 {
                self.skip(unseen as u64);
                taken += unseen;
                continue;
            }
            if std::mem::take(&mut self.repeats) == 0 {
                let is_first = self.is_in_first_head();
                match self.read(byte) {
                    Found::More => {}
                    found => {
                        self.repeats = 1 + u8::from(is_first);
                        return (taken, found);
                    }
                }
            }
            taken += 1;
        }
        (taken, Found::More)
    }

    /// In lower case, with no port, final dot or brackets. It may be an address.
    pub fn host(&self) -> &str {
        self.name.as_str()
    }

    /// After `More`: how many of the last bytes, a few hundred at most, are a host that has not ended.
    /// They must not pass yet, since some servers take the end of a stream for the end of its request.
    pub fn unjudged(&self) -> usize {
        match self.stage() {
            Stage::Line | Stage::NextLine => self.line.unjudged(&self.name),
            Stage::Head | Stage::Trailers => self.head.unjudged(&self.name),
            _ => 0,
        }
    }

    /// How many coming bytes need no look; `u64::MAX` if none ever will.
    pub fn opaque(&self) -> u64 {
        match self.stage() {
            _ if self.repeats != 0 => 0,
            Stage::Opaque => u64::MAX,
            Stage::Body => self.body.opaque(),
            Stage::Tls => self.tls.opaque(),
            _ => 0,
        }
    }

    /// Passes over at most [`Sniffer::opaque`] bytes.
    pub fn skip(&mut self, bytes: u64) {
        match (self.stage(), bytes.min(self.opaque())) {
            (_, 0) => {}
            (Stage::Tls, bytes) => self.tls.skip(bytes),
            (Stage::Body, bytes) if self.body.skip(bytes) == Read::End => self.end_request(),
            _ => {}
        }
    }

    /// In the middle of a ClientHello or a request's head, or of what may yet be one.
    pub fn is_in_head(&self) -> bool {
        match self.stage() {
            Stage::Unreadable => false,
            _ if self.repeats != 0 => true,
            Stage::Tls => self.tls.is_in_hello(),
            Stage::Line | Stage::NextLine => self.line.has_begun(),
            Stage::Head => true,
            Stage::Start | Stage::Body | Stage::Trailers | Stage::Opaque => false,
        }
    }

    /// The same for the stream's first message, and only once it surely is TLS or HTTP.
    pub fn is_in_first_head(&self) -> bool {
        match self.stage() {
            Stage::Unreadable => false,
            _ if self.repeats == 2 => true,
            _ if self.is_later != 0 => false,
            Stage::Tls => self.tls.is_surely_in_hello(),
            Stage::Line => self.line.is_http(),
            stage => stage == Stage::Head,
        }
    }

    fn stage(&self) -> Stage {
        stored(self.stage).unwrap_or(Stage::Unreadable)
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage as u8;
    }

    fn read(&mut self, byte: u8) -> Found {
        if self.stage() == Stage::Start {
            self.enter(if tls::may_begin(byte) { Stage::Tls } else { Stage::Line });
        }
        let stage = self.stage();
        let read = match stage {
            Stage::Tls => self.tls.read(byte, &mut self.name),
            Stage::Line | Stage::NextLine => self.line.read(byte, &mut self.name),
            Stage::Head | Stage::Trailers => self.head.read(byte, &mut self.name),
            Stage::Body => self.body.read(byte),
            Stage::Start | Stage::Opaque | Stage::Unreadable => Read::Unreadable,
        };
        match (stage, read) {
            (_, Read::Unreadable) | (Stage::NextLine, Read::Other) => self.enter(Stage::Unreadable),
            (_, Read::Other) => self.enter(Stage::Opaque),
            (Stage::Tls, _) => self.is_later |= u8::from(self.tls.has_read_a_hello()),
            (Stage::Line | Stage::NextLine, _) if byte == b'\n' && read != Read::More => {
                self.head = Head::after(&self.line);
                self.enter(Stage::Head);
            }
            (Stage::Head, Read::End) => self.end_head(),
            (Stage::Body, Read::End) => self.enter(Stage::Trailers),
            (Stage::Trailers, Read::End) => self.end_request(),
            _ => {}
        }
        match read {
            _ if self.stage() == Stage::Unreadable => Found::Unreadable,
            Read::Host => Found::Host,
            _ => Found::More,
        }
    }

    fn end_head(&mut self) {
        self.is_later = 1;
        match self.head.body() {
            None => self.enter(Stage::Unreadable),
            Some(body) if body.is_empty() => self.end_request(),
            Some(body) => {
                self.body = body;
                self.enter(Stage::Body);
            }
        }
    }

    /// We do not see whether the server agrees to another protocol, so a request may follow even then.
    fn end_request(&mut self) {
        self.line = RequestLine::new_zeroed();
        self.enter(if self.head.may_switch() { Stage::Start } else { Stage::NextLine });
    }
}
