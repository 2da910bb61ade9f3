//! A host's name, gathered byte by byte.

use super::Read;
use std::net::Ipv6Addr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const LONGEST: usize = 253;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Name {
    /// With room for a final dot and a port.
    bytes: [u8; 264],
    /// More than there is room for, if it was too long.
    size: u16,
}

impl Name {
    pub fn clear(&mut self) {
        self.size = 0;
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    pub fn size(&self) -> usize {
        self.size.into()
    }

    pub fn is_full(&self) -> bool {
        self.size() >= self.bytes.len()
    }

    pub fn push(&mut self, byte: u8) {
        if let Some(place) = self.bytes.get_mut(usize::from(self.size)) {
            *place = byte.to_ascii_lowercase();
        }
        self.size = self.size.saturating_add(1);
    }

    fn text(&self) -> Option<&str> {
        str::from_utf8(self.bytes.get(..usize::from(self.size))?).ok()
    }

    pub fn as_str(&self) -> &str {
        self.text().unwrap_or_default()
    }

    /// Leaves the host alone. What servers could read in several ways is unreadable.
    pub fn finish(&mut self) -> Read {
        let Some(text) = self.text() else { return Read::Unreadable };
        if text.trim_ascii().is_empty() {
            return Read::More;
        }
        let Some(host) = host(text.trim_ascii()) else { return Read::Unreadable };
        let (start, size) = (host.as_ptr().addr() - text.as_ptr().addr(), host.len());
        self.bytes.copy_within(start..start + size, 0);
        self.size = u16::try_from(size).unwrap_or(u16::MAX);
        Read::Host
    }
}

fn host(text: &str) -> Option<&str> {
    let is_plain = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let is_port = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    if let Some((inside, rest)) = text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        let (address, zone) = inside.split_once('%').unwrap_or((inside, ""));
        let ends_well = is_plain(zone) && (rest.is_empty() || rest.strip_prefix(':').is_some_and(is_port));
        return Some(address).filter(|address| ends_well && address.parse::<Ipv6Addr>().is_ok());
    }
    let (name, port) = text.split_once(':').unwrap_or((text, ""));
    if !is_port(port) {
        return Some(text).filter(|text| text.parse::<Ipv6Addr>().is_ok());
    }
    let name = name.strip_suffix('.').unwrap_or(name);
    Some(name).filter(|name| name.len() <= LONGEST && is_plain(name) && !name.split('.').any(str::is_empty))
}
