//! The server names in ClientHellos, which may be cut into any number of records.
//!
//! A second hello may follow a HelloRetryRequest, which we do not see. So records are followed
//! until one shows that the handshake has gone on.

use super::name::Name;
use super::{Read, stored};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const CLIENT_HELLO: u32 = 1;
const SERVER_NAME: u32 = 0;
const EARLY_DATA: u32 = 42;
/// Its lists cannot fill more.
const LONGEST_HELLO: u32 = 1 << 18;
/// A server that asks for a second hello passes over early data, though far less than this.
const MOST_EARLY_DATA: u32 = 1 << 20;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Tls {
    /// What is still to come of each.
    message_left: u32,
    extension_left: u32,
    field_left: u32,
    early_data_left: u32,
    /// The field so far, as a number.
    value: u32,
    record_left: u16,
    header: [u8; 5],
    header_size: u8,
    field: u8,
    /// This is a hello, and not another protocol or an encrypted message that begins like one.
    is_sure: u8,
    has_read_a_hello: u8,
    spare: u8,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, TryFromBytes)]
#[repr(u8)]
enum Field {
    Kind,
    Size,
    VersionAndRandom,
    SessionSize,
    Session,
    SuitesSize,
    Suites,
    MethodsSize,
    Methods,
    ExtensionsSize,
    ExtensionKind,
    ExtensionSize,
    Extension,
    NamesExtensionSize,
    /// From here, they are inside the extension.
    NamesSize,
    NameKind,
    NameSize,
    Name,
}

/// Servers put up with some records before the hello.
pub fn may_begin(byte: u8) -> bool {
    [CHANGE_CIPHER_SPEC, ALERT, HANDSHAKE].contains(&byte)
}

impl Tls {
    pub fn opaque(&self) -> u64 {
        if self.header[0] == HANDSHAKE { 0 } else { self.record_left.into() }
    }

    pub fn skip(&mut self, bytes: u64) {
        self.record_left = self.record_left.saturating_sub(u16::try_from(bytes).unwrap_or(u16::MAX));
    }

    pub fn is_in_hello(&self) -> bool {
        let in_record = self.header[0] == HANDSHAKE && (self.header_size > 0 || self.record_left > 0);
        in_record || self.field != Field::Kind as u8
    }

    pub fn is_surely_in_hello(&self) -> bool {
        self.is_sure != 0
    }

    pub fn has_read_a_hello(&self) -> bool {
        self.has_read_a_hello != 0
    }

    /// Takes a byte that is not [`Tls::opaque`].
    pub fn read(&mut self, byte: u8, name: &mut Name) -> Read {
        if self.record_left == 0 {
            return self.read_header(byte);
        }
        let Some(field) = stored(self.field) else { return Read::Unreadable };
        for left in [&mut self.message_left, &mut self.extension_left, &mut self.field_left] {
            *left = left.saturating_sub(1);
        }
        self.record_left -= 1;
        self.value = self.value << 8 | u32::from(byte);
        if field == Field::Name {
            name.push(byte);
        }
        if self.field_left == 0 { self.end_field(field, name) } else { Read::More }
    }

    fn give_up(&self) -> Read {
        if self.is_surely_in_hello() { Read::Unreadable } else { Read::Other }
    }

    fn read_header(&mut self, byte: u8) -> Read {
        let index = usize::from(self.header_size) % self.header.len();
        self.header[index] = byte;
        self.header_size = self.header_size.wrapping_add(1) % 5;
        let is_expected = match (index, byte) {
            (0, HANDSHAKE) => true,
            (0, _) if self.is_surely_in_hello() => false,
            (0, APPLICATION_DATA) => self.early_data_left > 0,
            (0, kind) => may_begin(kind),
            // Some servers take any version that is not absurd.
            (1, major) => major < 0x10,
            _ => true,
        };
        if index == 4 {
            self.record_left = u16::from_be_bytes([self.header[3], byte]);
            if self.header[0] == APPLICATION_DATA {
                self.early_data_left = self.early_data_left.saturating_sub(self.record_left.into());
            }
        }
        if is_expected { Read::More } else { self.give_up() }
    }

    fn end_field(&mut self, field: Field, name: &mut Name) -> Read {
        let value = std::mem::take(&mut self.value);
        let (next, size) = match field {
            Field::Kind if value != CLIENT_HELLO => return Read::Other,
            Field::Kind => {
                self.message_left = 3;
                (Field::Size, 3)
            }
            Field::Size => {
                self.is_sure = u8::from(!self.has_read_a_hello() && self.header[1] == 3 && value < LONGEST_HELLO);
                self.message_left = value;
                (Field::VersionAndRandom, 34)
            }
            Field::VersionAndRandom => (Field::SessionSize, 1),
            Field::SessionSize => (Field::Session, value),
            Field::Session => (Field::SuitesSize, 2),
            Field::SuitesSize => (Field::Suites, value),
            Field::Suites => (Field::MethodsSize, 1),
            Field::MethodsSize => (Field::Methods, value),
            Field::Methods => (Field::ExtensionsSize, 2),
            Field::ExtensionsSize if value != self.message_left && self.is_surely_in_hello() => {
                return Read::Unreadable;
            }
            Field::ExtensionsSize => {
                self.is_sure = u8::from(value == self.message_left);
                (Field::ExtensionKind, 2)
            }
            Field::ExtensionKind if value == SERVER_NAME => (Field::NamesExtensionSize, 2),
            Field::ExtensionKind => {
                if value == EARLY_DATA {
                    self.early_data_left = MOST_EARLY_DATA;
                }
                (Field::ExtensionSize, 2)
            }
            Field::ExtensionSize => (Field::Extension, value),
            Field::NamesExtensionSize if value > 0 => {
                (self.extension_left, self.is_sure) = (value, 1);
                (Field::NamesSize, 2)
            }
            Field::Extension | Field::NamesExtensionSize => (Field::ExtensionKind, 2),
            Field::NamesSize if value != self.extension_left => return Read::Unreadable,
            Field::NamesSize | Field::Name if self.extension_left == 0 => (Field::ExtensionKind, 2),
            Field::NamesSize | Field::Name => (Field::NameKind, 1),
            Field::NameKind => (Field::NameSize, 2),
            Field::NameSize => {
                name.clear();
                (Field::Name, value)
            }
        };
        let found = if field == Field::Name { name.finish() } else { Read::More };
        match self.expect(next, size, name) {
            Read::More => found,
            fault => fault,
        }
    }

    fn expect(&mut self, field: Field, size: u32, name: &mut Name) -> Read {
        if self.message_left == 0 && matches!(field, Field::ExtensionsSize | Field::ExtensionKind) {
            (self.field, self.is_sure, self.has_read_a_hello) = (Field::Kind as u8, 0, 1);
            return Read::More;
        }
        if size > self.message_left || (field >= Field::NamesSize && size > self.extension_left) {
            return self.give_up();
        }
        (self.field, self.field_left) = (field as u8, size);
        if size == 0 { self.end_field(field, name) } else { Read::More }
    }
}
