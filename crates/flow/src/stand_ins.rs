//! Addresses that stand for names which only a proxy can look up. They are from 198.18.0.0/15,
//! which is set aside for benchmarks and leads nowhere.

use std::net::{IpAddr, Ipv4Addr};

const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
const COUNT: u32 = 1 << 17;
/// No name gets this one. It is for a guest whose host has no IPv4 address to lend it.
pub const SPARE: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 255);

pub fn contains(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V4(ip) if ip.to_bits().wrapping_sub(FIRST) < COUNT - 1)
}

/// A proxy would read some names as addresses, or as its own loopback, and so go past the rules for those.
pub fn is_for_a_proxy(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or_default();
    !name.contains('?') && last.starts_with(|c: char| !c.is_ascii_digit()) && last != "localhost"
}

/// The addresses to try for a name. It gets the same in every run, unless another name has that.
pub fn candidates(name: &str) -> impl Iterator<Item = Ipv4Addr> + use<> {
    let hash = name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let all = (0..64).map(move |step| Ipv4Addr::from_bits(FIRST + (hash % COUNT + step * 257) % COUNT));
    // Some programs take these for networks and broadcasts.
    all.filter(|ip| ![0, 255].contains(&ip.octets()[3]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_in_any_spelling_is_no_name() {
        for name in ["192.0.2.1", "3221225985", "0xc0.0x201", "localhost", "a.localhost", "a?b.test", ""] {
            assert!(!is_for_a_proxy(name), "{name}");
        }
        assert!(["1.2.test", "db", "localhost.test"].into_iter().all(is_for_a_proxy));
    }

    #[test]
    fn every_name_has_many_candidates_and_the_spare_is_none() {
        for name in (0..500).map(|n| format!("host{n}.test")) {
            let all: std::collections::BTreeSet<_> = candidates(&name).collect();
            assert!(all.len() >= 62 && all.iter().all(|&ip| contains(ip.into())), "{name}");
        }
        assert!(!contains(SPARE.into()) && !contains([198, 17, 255, 255].into()));
    }
}
