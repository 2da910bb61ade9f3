//! The addresses by which guests of one server reach each other. They are from 240.0.0.0/4, which
//! no real network routes.

use std::net::{IpAddr, Ipv4Addr};

/// Each guest has one address in this /16, on its link.
pub const NETWORK: Ipv4Addr = Ipv4Addr::new(247, 119, 0, 0);
/// And one in this /16, which every guest takes for its own: a socket that is joined directly comes from it.
pub const JOINED: Ipv4Addr = Ipv4Addr::new(247, 120, 0, 0);
pub const PREFIX: u8 = 16;
pub(crate) const MASK: u32 = u32::MAX << PREFIX;
/// A guest's name may always be followed by this.
pub const DOMAIN: &str = ".weir";

pub fn contains(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V4(ip) if ip.to_bits() & MASK == NETWORK.to_bits())
}

/// Those to try for a new guest. A guest's address is not given again soon after it has gone.
pub fn candidates(serial: u32) -> impl Iterator<Item = Ipv4Addr> {
    let all = (0..=!MASK).map(move |step| Ipv4Addr::from_bits(NETWORK.to_bits() | serial.wrapping_add(step) & !MASK));
    all.filter(|ip| ![0, 255].contains(&ip.octets()[3]))
}

pub fn joined(address: Ipv4Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(JOINED.to_bits() | address.to_bits() & !MASK)
}

/// What rules and lookups call a guest. A name with a dot could be a real host's, and so needs the domain.
pub fn names(guest: &str) -> Vec<String> {
    let name = guest.to_ascii_lowercase();
    let full = format!("{name}{DOMAIN}");
    if name.contains('.') || name == "localhost" { vec![full] } else { vec![name, full] }
}
