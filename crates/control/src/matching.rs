//! Which flows a VIF takes: `--match`.
//!
//! The grammar is a subset of tcpdump's, with `name` and `interface` added. It is about flows
//! rather than packets, so `src` is whoever opened the flow.

use crate::Transport;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

const LONGEST: usize = 255;
const DEEPEST: usize = 16;
const EXAMPLE: &str = "write it like 'tcp port 443', 'host *.example.org' or 'udp and not net 10.0.0.0/8'";

/// What is known of a flow.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub protocol: Transport,
    /// The guest's end.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The remote opened it.
    pub inbound: bool,
    /// The name by which the guest looked the remote up, in lower case.
    pub name: Option<&'a str>,
    /// The host's interface that it leaves by; `lo` for loopback.
    pub interface: Option<&'a str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match(Test);

#[derive(Clone, Debug, PartialEq)]
enum Test {
    Protocol(Transport),
    Ipv6(bool),
    Ports(End, u16, u16),
    Net(End, IpAddr, u32),
    /// With a leading dot, any name that ends so.
    Name(End, String),
    Interface(String),
    Not(Box<Test>),
    And(Box<[Test; 2]>),
    Or(Box<[Test; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Either,
    Source,
    Destination,
}

impl Match {
    pub fn accepts(&self, facts: &Facts) -> bool {
        self.0.accepts(facts)
    }

    /// Whether [`Facts::interface`] can change the answer.
    pub fn needs_interface(&self) -> bool {
        self.0.contains(|test| matches!(test, Test::Interface(_)))
    }

    /// Whether [`Facts::name`] can change the answer.
    pub fn needs_name(&self) -> bool {
        self.0.contains(|test| matches!(test, Test::Name(..)))
    }
}

impl Test {
    fn and(self, other: Test) -> Test {
        Test::And(Box::new([self, other]))
    }

    fn contains(&self, wanted: fn(&Test) -> bool) -> bool {
        match self {
            Test::Not(inner) => inner.contains(wanted),
            Test::And(both) | Test::Or(both) => both.iter().any(|test| test.contains(wanted)),
            leaf => wanted(leaf),
        }
    }

    fn accepts(&self, facts: &Facts) -> bool {
        let remote = if facts.inbound { End::Source } else { End::Destination };
        let covers_remote = |end: End| end == End::Either || end == remote;
        let at = |end: End, holds: &dyn Fn(SocketAddr) -> bool| {
            (covers_remote(end) && holds(facts.remote)) || (end != remote && holds(facts.local))
        };
        match self {
            Test::Protocol(protocol) => facts.protocol == *protocol,
            Test::Ipv6(wanted) => facts.remote.ip().to_canonical().is_ipv6() == *wanted,
            Test::Ports(end, first, last) => {
                facts.protocol != Transport::Icmp && at(*end, &|address| (*first..=*last).contains(&address.port()))
            }
            Test::Net(end, net, length) => at(*end, &|address| masked(address.ip().to_canonical(), *length) == *net),
            Test::Name(end, pattern) => {
                let fits =
                    |name: &str| if pattern.starts_with('.') { name.ends_with(pattern) } else { name == pattern };
                // Nobody asks a resolver for this one.
                let localhost = pattern == "localhost" && facts.remote.ip().to_canonical().is_loopback();
                covers_remote(*end) && (localhost || facts.name.is_some_and(|name| fits(name.trim_end_matches('.'))))
            }
            Test::Interface(name) => facts.interface == Some(name),
            Test::Not(inner) => !inner.accepts(facts),
            Test::And(both) => both.iter().all(|test| test.accepts(facts)),
            Test::Or(both) => both.iter().any(|test| test.accepts(facts)),
        }
    }
}

/// The first `length` bits.
fn masked(address: IpAddr, length: u32) -> IpAddr {
    match address {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() & !u32::MAX.unbounded_shr(length)).into()),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() & !u128::MAX.unbounded_shr(length)).into()),
    }
}

impl FromStr for Match {
    type Err = String;

    fn from_str(text: &str) -> Result<Match, String> {
        if text.len() > LONGEST {
            return Err(format!("a match has at most {LONGEST} bytes; use `net`, `portrange` or several VIFs"));
        }
        let spaced = ["(", ")", "!", "&&", "||"]
            .iter()
            .fold(text.to_owned(), |text, sign| text.replace(sign, &format!(" {sign} ")));
        let tokens: Vec<_> = spaced.split_whitespace().collect();
        if tokens.is_empty() {
            return Err(format!("the match is empty; {EXAMPLE}"));
        }
        let mut parser = Parser { rest: &tokens, inherited: None };
        let test = parser.expression(0)?;
        match parser.next() {
            None => Ok(Match(test)),
            Some(token) => Err(unjoined(token)),
        }
    }
}

fn unjoined(token: &str) -> String {
    match token {
        ")" => "a `)` closes nothing; remove it".into(),
        _ => format!("expected `and` or `or` before {token:?}; {EXAMPLE}"),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Port,
    PortRange,
    Host,
    Net,
    Name,
    Interface,
}

/// The words before a value. A value without any has those of the one before it.
#[derive(Clone)]
struct Qualifiers {
    protocol: Option<Test>,
    end: End,
    kind: Kind,
}

struct Parser<'a> {
    rest: &'a [&'a str],
    inherited: Option<Qualifiers>,
}

fn protocol(word: &str) -> Option<Test> {
    Some(match word {
        "tcp" => Test::Protocol(Transport::Tcp),
        "udp" => Test::Protocol(Transport::Udp),
        "icmp" | "icmp6" => Test::Protocol(Transport::Icmp).and(Test::Ipv6(word == "icmp6")),
        "ip" | "ip6" => Test::Ipv6(word == "ip6"),
        _ => return None,
    })
}

fn end(word: &str) -> Option<End> {
    match word {
        "src" => Some(End::Source),
        "dst" => Some(End::Destination),
        _ => None,
    }
}

fn kind(word: &str) -> Option<Kind> {
    Some(match word {
        "port" => Kind::Port,
        "portrange" => Kind::PortRange,
        "host" => Kind::Host,
        "net" => Kind::Net,
        "name" => Kind::Name,
        "interface" => Kind::Interface,
        _ => return None,
    })
}

fn is_keyword(word: &str) -> bool {
    ["and", "&&", "or", "||", ")"].contains(&word)
        || protocol(word).is_some()
        || end(word).is_some()
        || kind(word).is_some()
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> Option<&'a str> {
        self.rest.split_off_first().copied()
    }

    /// Takes the next token if it has a meaning. Keywords may be in any case.
    fn take<T>(&mut self, meaning: impl Fn(&str) -> Option<T>) -> Option<T> {
        meaning(&self.rest.first()?.to_ascii_lowercase()).inspect(|_| self.rest = &self.rest[1..])
    }

    fn skip(&mut self, words: &[&str]) -> bool {
        self.take(|word| words.contains(&word).then_some(())).is_some()
    }

    fn expression(&mut self, depth: usize) -> Result<Test, String> {
        let mut test = self.term(depth)?;
        loop {
            if self.skip(&["and", "&&"]) {
                test = test.and(self.term(depth)?);
            } else if self.skip(&["or", "||"]) {
                test = Test::Or(Box::new([test, self.term(depth)?]));
            } else {
                return Ok(test);
            }
        }
    }

    fn term(&mut self, depth: usize) -> Result<Test, String> {
        if depth > DEEPEST {
            return Err(format!("parentheses and `not` nest at most {DEEPEST} deep; simplify the match"));
        }
        if self.skip(&["not", "!"]) {
            return Ok(Test::Not(Box::new(self.term(depth + 1)?)));
        }
        if self.skip(&["("]) {
            let before = self.inherited.clone();
            let test = self.expression(depth + 1)?;
            self.inherited = before;
            return match self.next() {
                Some(")") => Ok(test),
                Some(token) => Err(unjoined(token)),
                None => Err("a `(` is never closed; add `)`".into()),
            };
        }
        match (self.take(protocol), self.take(end), self.take(kind)) {
            (None, None, None) => self.value(),
            (Some(protocol), None, None) => {
                self.inherited = None;
                Ok(protocol)
            }
            (protocol, end, kind) => {
                if end.is_some() && kind == Some(Kind::Interface) {
                    return Err("an interface has no `src` or `dst`; write it like 'interface eth0'".into());
                }
                if self.rest.first().is_some_and(|word| is_keyword(&word.to_ascii_lowercase())) {
                    return Err(format!("expected a value before {:?}; {EXAMPLE}", self.rest[0]));
                }
                let (end, kind) = (end.unwrap_or(End::Either), kind.unwrap_or(Kind::Host));
                self.inherited = Some(Qualifiers { protocol, end, kind });
                self.term(depth)
            }
        }
    }

    fn value(&mut self) -> Result<Test, String> {
        let text = self.next().ok_or_else(|| format!("the match ends too early; {EXAMPLE}"))?;
        if is_keyword(&text.to_ascii_lowercase()) {
            return Err(format!("expected a condition before {text:?}; {EXAMPLE}"));
        }
        let Some(Qualifiers { protocol, end, kind }) = self.inherited.clone() else {
            return Err(format!(
                "{text:?} is not one of tcp, udp, icmp, icmp6, ip, ip6, port, portrange, host, net, name or \
                 interface; {EXAMPLE}"
            ));
        };
        let test = match kind {
            Kind::Port if text.contains('-') => return Err(format!("a range needs `portrange {text}`")),
            Kind::Port | Kind::PortRange => ports(end, text)?,
            Kind::Host if text.contains('/') => return Err(format!("a network needs `net {text}`")),
            Kind::Host if text.parse::<IpAddr>().is_ok() => net(end, text)?,
            Kind::Host | Kind::Name => Test::Name(end, name(text)?),
            Kind::Net => net(end, text)?,
            Kind::Interface if text.len() > 15 || text.contains(['/', ':', '*', ',']) => {
                return Err(format!("{text:?} is not an interface's name; `ip link` lists them"));
            }
            Kind::Interface => Test::Interface(text.into()),
        };
        Ok(protocol.into_iter().fold(test, Test::and))
    }
}

/// Without a sign, or the leading zero that means octal to tcpdump.
fn decimal<T: FromStr + ToString>(text: &str) -> Option<T> {
    text.parse().ok().filter(|number: &T| number.to_string() == text)
}

fn ports(end: End, text: &str) -> Result<Test, String> {
    let port = |text| {
        decimal::<u16>(text).ok_or_else(|| {
            format!("{text:?} is not a port from 0 to 65535; write it like 'port 80 or 443' or 'portrange 8000-8010'")
        })
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (port(first)?, port(last)?);
    Ok(Test::Ports(end, first.min(last), first.max(last)))
}

fn net(end: End, text: &str) -> Result<Test, String> {
    let wrong = || format!("{text:?} is not a network; write it like 'net 10.0.0.0/8' or 'net 2001:db8::/32'");
    let (address, length) = text.split_once('/').map_or((text, None), |(address, length)| (address, Some(length)));
    let address: IpAddr = address.parse().map_err(|_| wrong())?;
    let bits = if address.is_ipv4() { 32 } else { 128 };
    let length = length.map_or(Some(bits), decimal).filter(|&length| length <= bits).ok_or_else(wrong)?;
    let net = masked(address, length);
    if net != address {
        return Err(format!("{text} has bits set beyond its prefix; write {net}/{length}"));
    }
    let mapped = net != net.to_canonical();
    Ok(Test::Net(end, net.to_canonical(), if mapped { length - 96 } else { length }))
}

fn name(text: &str) -> Result<String, String> {
    let lower = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let bare = lower.strip_prefix("*.").unwrap_or(&lower);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len()) && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let is_numeric = bare.rsplit('.').next().is_some_and(|last| last.chars().all(|c| c.is_ascii_digit()));
    if is_numeric || !bare.split('.').all(is_label) {
        return Err(format!(
            "{text:?} is not a host; write it like 'host 192.0.2.1', 'host example.org and port 443' or \
             'name *.example.org', in ASCII"
        ));
    }
    Ok(lower.trim_start_matches('*').into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn web() -> Facts<'static> {
        Facts {
            protocol: Transport::Tcp,
            local: "192.0.2.1:40000".parse().unwrap(),
            remote: "198.51.100.7:443".parse().unwrap(),
            inbound: false,
            name: Some("a.cdn.example.org"),
            interface: Some("eth0"),
        }
    }

    #[track_caller]
    fn judges(facts: Facts, accepted: &[&str], rejected: &[&str]) {
        for (texts, expected) in [(accepted, true), (rejected, false)] {
            for text in texts {
                assert_eq!(text.parse::<Match>().map(|parsed| parsed.accepts(&facts)), Ok(expected), "{text}");
            }
        }
    }

    #[test]
    fn protocols_and_ports() {
        judges(
            web(),
            &[
                "tcp",
                "ip",
                "port 443",
                "port 40000",
                "TCP dst Port 443",
                "src portrange 40000-40001",
                "portrange 500-1",
            ],
            &["udp", "icmp", "ip6", "udp port 443", "src port 443", "dst port 40000", "portrange 1-442"],
        );
        let ping = Facts { protocol: Transport::Icmp, ..web() };
        judges(ping, &["icmp"], &["icmp6", "port 443"]);
        judges(Facts { remote: "[::1]:0".parse().unwrap(), ..ping }, &["icmp6", "ip6"], &["icmp"]);
    }

    #[test]
    fn addresses() {
        judges(
            web(),
            &[
                "host 192.0.2.1",
                "dst 198.51.100.7",
                "net 0.0.0.0/0",
                "dst net 198.51.100.0/29",
                "host ::ffff:192.0.2.1",
            ],
            &["dst host 192.0.2.1", "net 198.51.100.0/30", "net ::/0", "ip6 host 192.0.2.1"],
        );
        let remote = |text: &str| Facts { remote: text.parse().unwrap(), ..web() };
        judges(remote("[2001:db8::2]:1"), &["net 2001:db8::/32", "host 2001:DB8::2"], &["dst net 0.0.0.0/0"]);
        judges(remote("[::ffff:10.0.0.1]:1"), &["ip", "net 10.0.0.0/8", "net ::ffff:10.0.0.0/104"], &["ip6"]);
        judges(remote("127.0.0.1:1"), &["host localhost"], &[]);
    }

    #[test]
    fn the_source_is_whoever_opened_the_flow() {
        judges(
            Facts { inbound: true, ..web() },
            &["src port 443", "dst port 40000", "src host *.org", "dst host 192.0.2.1"],
            &["dst port 443", "dst host *.org"],
        );
    }

    #[test]
    fn names_and_interfaces() {
        judges(
            web(),
            &["name A.cdn.example.org.", "host *.example.org", "dst host *.org", "interface eth0"],
            &["name example.org", "name *.a.cdn.example.org", "name *.ample.org", "host localhost", "interface ETH0"],
        );
        judges(Facts { name: None, interface: None, ..web() }, &["not name *.org"], &["name *.org", "interface eth0"]);
        let needs = |text: &str| text.parse::<Match>().map(|parsed| (parsed.needs_interface(), parsed.needs_name()));
        assert_eq!(needs("tcp and not (udp or interface lo)"), Ok((true, false)));
        assert_eq!(needs("host example.org"), Ok((false, true)));
    }

    #[test]
    fn conditions_combine_as_in_tcpdump() {
        judges(
            web(),
            &["port 80 or 443", "port (80 or 443)", "port 443 and not 80", "!udp&&(ip6||tcp)", "udp and ip6 or tcp"],
            &["tcp or udp and ip6", "not tcp and udp", "udp port 80 or 443", "src port 80 or 443", "not port 443"],
        );
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            (" ", "empty"),
            ("443", "not one of"),
            ("port 1 or tcp or 2", "not one of"),
            ("port", "ends too early"),
            ("tcp and", "ends too early"),
            ("and tcp", "expected a condition"),
            ("()", "expected a condition"),
            ("port or tcp", "expected a value"),
            ("tcp udp", "expected `and` or `or`"),
            ("(tcp", "never closed"),
            ("tcp)", "closes nothing"),
            ("port 65536", "not a port"),
            ("port 010", "not a port"),
            ("port 80,443", "not a port"),
            ("port 1-2", "portrange 1-2"),
            ("host 10.0.0.0/8", "net 10.0.0.0/8"),
            ("host 10.0.0.256", "not a host"),
            ("host example.org:443", "not a host"),
            ("name *", "not a host"),
            ("name é.org", "not a host"),
            ("net 10.0.0.1/8", "write 10.0.0.0/8"),
            ("net 10.0.0.0/33", "not a network"),
            ("src interface lo", "no `src`"),
            ("interface eth*", "not an interface"),
            (&"(".repeat(200), "nest"),
            (&"port !".repeat(40), "nest"),
            (&"tcp or ".repeat(40), "255 bytes"),
        ] {
            let error = text.parse::<Match>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
