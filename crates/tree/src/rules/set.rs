//! A list of rules as plain bytes, which one process writes and another searches in place.
//!
//! A header comes first, then the entries in the order of their keys' hashes, then the keys.
//! The layout and the hash are part of the state format.

use super::{Host, Rule, Service};
use std::net::IpAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const SERVICES: [Service; 5] = [Service::All, Service::Tcp, Service::Udp, Service::Icmp, Service::Lookup];

// What a key is. That of a network is its address and the length of its prefix.
const ANY: u8 = 0;
const LOCALHOST: u8 = 1;
const NAME: u8 = 2;
const BELOW: u8 = 3;
const NET: u8 = 4;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    rules: u32,
    entries: u32,
    /// A bit for each kind of key that there is.
    kinds: u32,
    /// For IPv4 and IPv6, a bit for each length of prefix that there is.
    lengths: [[u32; 5]; 2],
}

/// One range of ports of one rule.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Entry {
    hash: u32,
    key_start: u32,
    /// Both are zero for any port.
    ports: [u16; 2],
    key_size: u16,
    kind: u8,
    service: u8,
}

impl Entry {
    pub fn service(&self) -> Service {
        SERVICES.get(usize::from(self.service)).copied().unwrap_or(Service::Lookup)
    }

    pub fn has_ports(&self) -> bool {
        self.ports != [0; 2]
    }

    pub fn covers(&self, service: Service, port: u16) -> bool {
        let ported = matches!(service, Service::Tcp | Service::Udp) && (self.ports[0]..=self.ports[1]).contains(&port);
        [Service::All, service].contains(&self.service()) && (ported || !self.has_ports())
    }
}

/// FNV-1a. Keys that collide cost only time, and only to flows that their author's rules judge.
fn hash(kind: u8, key: &[u8]) -> u32 {
    [kind].iter().chain(key).fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// The key of the network of this length around an address, and its size.
fn net_key(ip: IpAddr, length: u8) -> ([u8; 17], usize) {
    let (bits, size) = match ip {
        IpAddr::V4(v4) => (u128::from(v4.to_bits()) << 96, 4),
        IpAddr::V6(v6) => (v6.to_bits(), 16),
    };
    let mut key = [0; 17];
    key[..16].copy_from_slice(&(bits & !u128::MAX.checked_shr(length.into()).unwrap_or(0)).to_be_bytes());
    key[size] = length;
    (key, size + 1)
}

#[derive(Clone, Copy, Default)]
pub struct RuleSet<'a> {
    header: Header,
    entries: &'a [Entry],
    keys: &'a [u8],
}

impl<'a> RuleSet<'a> {
    pub fn compile(rules: &[Rule]) -> Vec<u8> {
        let (mut header, mut entries, mut keys) = (Header::default(), Vec::new(), Vec::new());
        let mut rules: Vec<_> = rules.iter().collect();
        rules.sort_unstable();
        rules.dedup();
        for rule in &rules {
            let start = keys.len();
            let kind = match &rule.host {
                Host::Any => ANY,
                Host::Localhost => LOCALHOST,
                Host::Name(name) | Host::Below(name) => {
                    keys.extend(name.bytes());
                    if let Host::Name(_) = rule.host { NAME } else { BELOW }
                }
                &Host::Net(ip, length) => {
                    let (key, size) = net_key(ip, length);
                    keys.extend(&key[..size]);
                    header.lengths[usize::from(ip.is_ipv6())][usize::from(length.min(128) / 32)] |= 1 << (length % 32);
                    NET
                }
            };
            header.kinds |= 1 << kind;
            let entry = |&(first, last): &(u16, u16)| Entry {
                hash: hash(kind, &keys[start..]),
                key_start: u32::try_from(start).unwrap_or(u32::MAX),
                ports: [first, last],
                key_size: u16::try_from(keys.len() - start).unwrap_or(0),
                kind,
                service: rule.service as u8,
            };
            entries.extend(rule.ports.iter().chain(rule.ports.is_empty().then_some(&(0, 0))).map(entry));
        }
        entries.sort_by_key(|entry| entry.hash);
        [header.rules, header.entries] = [rules.len(), entries.len()].map(|count| u32::try_from(count).unwrap_or(0));
        [header.as_bytes(), entries.as_bytes(), &keys].concat()
    }

    /// Bytes that are not a set, or not aligned to four, give an empty one.
    pub fn new(bytes: &'a [u8]) -> RuleSet<'a> {
        let read = || {
            let (header, rest) = Header::read_from_prefix(bytes).ok()?;
            let (entries, keys) = <[Entry]>::ref_from_prefix_with_elems(rest, header.entries as usize).ok()?;
            Some(RuleSet { header, entries, keys })
        };
        read().unwrap_or_default()
    }

    /// How many rules it was made of.
    pub fn count(&self) -> u32 {
        self.header.rules
    }

    pub fn has_names(&self) -> bool {
        self.header.kinds & (1 << NAME | 1 << BELOW) != 0
    }

    /// In order.
    pub fn rules(&self) -> Vec<Rule> {
        let same_rule = |one: &Entry, other: &Entry| {
            (one.kind, one.key_start, one.service) == (other.kind, other.key_start, other.service)
                && one.has_ports()
                && other.has_ports()
        };
        let rule = |entries: &[Entry]| {
            let key = self.key(&entries[0]);
            let name = || String::from_utf8_lossy(key).into_owned();
            let host = match (entries[0].kind, key) {
                (ANY, _) => Host::Any,
                (LOCALHOST, _) => Host::Localhost,
                (NAME, _) => Host::Name(name()),
                (BELOW, _) => Host::Below(name()),
                (_, &[a, b, c, d, length]) => Host::Net([a, b, c, d].into(), length),
                _ => Host::Net((*key.first_chunk::<16>()?).into(), *key.last()?),
            };
            let ports = entries.iter().filter(|entry| entry.has_ports()).map(|entry| entry.ports.into()).collect();
            Some(Rule { host, ports, service: entries[0].service() })
        };
        let mut rules: Vec<_> = self.entries.chunk_by(same_rule).filter_map(rule).collect();
        rules.sort_unstable();
        rules
    }

    fn key(&self, entry: &Entry) -> &'a [u8] {
        self.keys.get(entry.key_start as usize..).and_then(|rest| rest.get(..entry.key_size.into())).unwrap_or_default()
    }

    fn has(&self, kind: u8, key: &[u8], wanted: impl Fn(&Entry) -> bool) -> bool {
        if self.header.kinds & 1 << kind == 0 {
            return false;
        }
        let hash = hash(kind, key);
        let from = &self.entries[self.entries.partition_point(|entry| entry.hash < hash)..];
        let mut alike = from.iter().take_while(|entry| entry.hash == hash);
        alike.any(|entry| entry.kind == kind && wanted(entry) && self.key(entry) == key)
    }

    pub(super) fn has_any(&self, wanted: impl Fn(&Entry) -> bool) -> bool {
        self.has(ANY, &[], wanted)
    }

    pub(super) fn has_localhost(&self, wanted: impl Fn(&Entry) -> bool) -> bool {
        self.has(LOCALHOST, &[], wanted)
    }

    pub(super) fn has_name(&self, name: &str, wanted: impl Fn(&Entry) -> bool) -> bool {
        let mut above = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
        self.has(NAME, name.as_bytes(), &wanted) || above.any(|above| self.has(BELOW, above.as_bytes(), &wanted))
    }

    /// Networks with a prefix below `shortest` do not count.
    pub(super) fn has_address(&self, ip: IpAddr, shortest: u8, wanted: impl Fn(&Entry) -> bool) -> bool {
        let lengths = &self.header.lengths[usize::from(ip.is_ipv6())];
        let longest = if ip.is_ipv6() { 128 } else { 32 };
        (shortest..=longest).filter(|length| lengths[usize::from(length / 32)] & 1 << (length % 32) != 0).any(
            |length| {
                let (key, size) = net_key(ip, length);
                self.has(NET, &key[..size], &wanted)
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_gives_its_rules_back_once_each() {
        let texts =
            "* *:80,443/tcp localhost:22 a.test a.test:1-9,20 a.test/dns *.a.test 10.0.0.0/8 [2001:db8::1]:53/udp ::/0";
        let mut rules: Vec<Rule> = texts.split(' ').map(|text| text.parse().unwrap()).collect();
        let bytes = RuleSet::compile(&[&rules[..], &rules].concat());
        rules.sort();
        assert_eq!((RuleSet::new(&bytes).rules(), RuleSet::new(&bytes).count()), (rules, 10));
    }

    #[test]
    fn each_of_many_rules_is_found_and_no_neighbour() {
        let name = |n: u32| format!("host{n}.test");
        let address = |n: u32| IpAddr::from((0x0b00_0000 + n).to_be_bytes());
        let hosts = (0..20_000).step_by(2).flat_map(|n| [Host::Name(name(n)), Host::Net(address(n), 32)]);
        let rules: Vec<_> = hosts.map(|host| Rule { host, ports: Vec::new(), service: Service::All }).collect();
        let bytes = RuleSet::compile(&rules);
        let set = RuleSet::new(&bytes);
        for n in 0..20_000 {
            assert_eq!([set.has_name(&name(n), |_| true), set.has_address(address(n), 0, |_| true)], [n % 2 == 0; 2]);
        }
    }

    #[test]
    fn stored_sets_keep_their_layout() {
        assert_eq!((size_of::<Header>(), size_of::<Entry>(), hash(b'a', &[])), (52, 16, 0xe40c_292c));
    }
}
