//! Rules as users write them: `HOST[:PORTS][/PROTOCOL]`.
//!
//! What is displayed reads back as the same rule. A near miss is never guessed at, since a wrong
//! guess would open or close the wrong door: its error shows the right spelling.

use super::{Host, Rule, Service};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

const LONGEST_RULE: usize = 1024;
const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;
const EXAMPLE: &str = "write it like example.org, *.example.org:443 or 192.0.2.0/24:53/udp";
/// They stand for whole lists. A host of such a name is written with its final dot.
const KEYWORDS: [&str; 2] = ["all", "none"];
const SERVICES: [(&str, Service); 4] =
    [("tcp", Service::Tcp), ("udp", Service::Udp), ("icmp", Service::Icmp), ("dns", Service::Lookup)];
/// Only for errors, to show the number.
const USUAL_PORTS: [(&str, u16); 8] =
    [("http", 80), ("https", 443), ("ws", 80), ("wss", 443), ("ssh", 22), ("git", 9418), ("ftp", 21), ("dns", 53)];

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Rule, String> {
        let text = text.trim();
        if text.len() > LONGEST_RULE {
            return Err(format!("a rule has at most {LONGEST_RULE} bytes; use port ranges, or several rules"));
        }
        exact(text).map_err(|cause| near_miss(text).unwrap_or(cause))
    }
}

fn exact(text: &str) -> Result<Rule, String> {
    if KEYWORDS.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Err(format!("{text} stands for a whole list; write * for any host, or {text}. for one of that name"));
    }
    let (rest, service) = match text.rsplit_once('/') {
        Some((rest, word)) if !word.starts_with(|c: char| c.is_ascii_digit()) => (rest, service(word)?),
        _ => (text, Service::All),
    };
    let (host, ports) = split_ports(rest)?;
    let rule = Rule { host: host.parse()?, ports: ports.map_or(Ok(Vec::new()), port_list)?, service };
    match (service, &rule.host) {
        (Service::Lookup, Host::Net(..)) => {
            Err(format!("/dns is for names; for a resolver, write {}", on_port(rule.host, 53)))
        }
        (Service::Icmp | Service::Lookup, _) if ports.is_some() => {
            Err(format!("pings and lookups have no ports; write {}", Rule { ports: Vec::new(), ..rule }))
        }
        _ => Ok(rule),
    }
}

fn on_port(host: Host, port: u16) -> Rule {
    Rule { host, ports: vec![(port, port)], service: Service::All }
}

fn service(word: &str) -> Result<Service, String> {
    let known = SERVICES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    known.map(|known| known.1).ok_or_else(|| "a rule may end in /tcp, /udp, /icmp or /dns, and has no path".into())
}

fn split_ports(text: &str) -> Result<(&str, Option<&str>), String> {
    // The colons of an IPv6 address end at its bracket or its prefix. With neither, all are its own.
    let from = match text.rfind([']', '/']) {
        Some(end) => end,
        None if text.matches(':').count() > 1 => return Ok((text, None)),
        None => 0,
    };
    match text[from..].find(':').map(|colon| (&text[..from + colon], &text[from + colon + 1..])) {
        Some(("", _)) => Err(format!("the host is missing; {EXAMPLE}")),
        Some((host, ports)) => Ok((host, Some(ports))),
        None => Ok((text, None)),
    }
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

fn usual_port(word: &str) -> Option<u16> {
    USUAL_PORTS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|known| known.1)
}

/// Sorted, with ranges that overlap made one.
fn port_list(text: &str) -> Result<Vec<(u16, u16)>, String> {
    if text == "*" {
        return Ok(Vec::new());
    }
    let port = |text: &str| {
        number(text.trim()).filter(|&port: &u16| port > 0).ok_or_else(|| match usual_port(text) {
            Some(port) => format!("ports are numbers; write {port} for {text}"),
            None => "ports are from 1 to 65535; write them like :443, :80,443 or :8000-8100".into(),
        })
    };
    let mut ranges = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (port(first)?, port(last)?) {
            (first, last) if first > last => return Err(format!("the range runs backwards; write {last}-{first}")),
            range => ranges.push(range),
        }
    }
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    Ok(ranges)
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Host, String> {
        if text.contains([':', '/', '[', ']']) || text.parse::<IpAddr>().is_ok() {
            return net(text);
        }
        match text.strip_prefix("*.") {
            _ if text == "*" => Ok(Host::Any),
            Some(parent) => name(parent).map(Host::Below),
            None => name(text).map(|name| if name == "localhost" { Host::Localhost } else { Host::Name(name) }),
        }
    }
}

fn net(text: &str) -> Result<Host, String> {
    fn bare(text: &str) -> &str {
        text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
    }
    let (address, prefix) = bare(text).split_once('/').map_or((bare(text), None), |(ip, bits)| (bare(ip), Some(bits)));
    let ip: IpAddr = address.parse().map_err(|_| match address {
        _ if address.contains('%') => "a rule holds on every interface; leave out the % and what follows it".into(),
        _ if address.contains(':') => "write an IPv6 address like 2001:db8::1, or [2001:db8::1]:443".into(),
        _ => format!("that is no address or network; {EXAMPLE}"),
    })?;
    let length = prefix.map_or(Some(width(ip)), number).filter(|&length| length <= width(ip));
    let length = length.ok_or_else(|| format!("a prefix has 0 to {} bits; ports follow a colon", width(ip)))?;
    let (ip, length) = match ip.to_canonical() {
        IpAddr::V4(mapped) if ip.is_ipv6() && length >= 96 => (mapped.into(), length - 96),
        _ => (ip, length),
    };
    let network: IpAddr = match ip {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() & !u32::MAX.unbounded_shr(length.into())).into()),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() & !u128::MAX.unbounded_shr(length.into())).into()),
    };
    if network != ip {
        return Err(format!("the address has bits beyond its prefix; write {network}/{length}, or {ip} for one host"));
    }
    Ok(Host::Net(ip, length))
}

fn width(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 32 } else { 128 }
}

fn name(text: &str) -> Result<String, String> {
    let mut name = match text.is_ascii() {
        true => text.to_ascii_lowercase(),
        false => idna::domain_to_ascii(text).map_err(|_| "that is no valid international name; give its xn-- form")?,
    };
    if name.ends_with('.') {
        name.pop();
    }
    match name.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.".contains(c)) {
        Some('*') => return Err("* stands alone, or for all that is before a dot, like *.example.org".into()),
        Some(odd) => return Err(format!("a name cannot have {odd:?}; {EXAMPLE}")),
        None if name.is_empty() => return Err(format!("the host is missing; {EXAMPLE}")),
        None => {}
    }
    if name.split('.').any(str::is_empty) {
        return Err("the name has a dot too many; remove it".into());
    }
    if name.len() > LONGEST_NAME || name.split('.').any(|label| label.len() > LONGEST_LABEL) {
        return Err(format!("a name has at most {LONGEST_NAME} bytes, and {LONGEST_LABEL} between two dots"));
    }
    if name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')) {
        return Err("that is neither a name nor an address; write an address like 192.0.2.1 or 192.0.2.0/24".into());
    }
    Ok(name)
}

/// The error for what is not a rule, but shows which one was meant.
fn near_miss(text: &str) -> Option<String> {
    let write = |cause: &str, meant: &str| exact(meant).ok().map(|rule| format!("{cause}; write {rule}"));
    if let Some((scheme, rest)) = text.split_once("://") {
        let authority = rest.split(['/', '?', '#']).next()?.rsplit('@').next()?;
        let mut rule = exact(authority).ok()?;
        if rule.ports.is_empty() {
            rule.ports.extend(usual_port(scheme).map(|port| (port, port)));
        }
        rule.service =
            service(scheme).ok().filter(|&it| matches!(it, Service::Tcp | Service::Udp)).unwrap_or(rule.service);
        return Some(format!("a rule names a host, not a URL; write {rule}"));
    }
    if let Some(Ok(rule)) = text.strip_prefix('.').map(|rest| exact(&format!("*.{rest}"))) {
        return Some(format!("write {rule} for the names below it, and {} for itself", &text[1..]));
    }
    if let Some(ports) = text.strip_prefix(':').or(Some(text)).filter(|ports| port_list(ports).is_ok()) {
        return Some(format!("the host is missing; write *:{ports} for any, or localhost:{ports} for this one"));
    }
    let words: Vec<_> = text.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty()).collect();
    if let [first, _, ..] = words[..]
        && words.iter().all(|word| exact(word).is_ok())
    {
        return Some(format!("these are {} rules; give each its own flag or line, like {first}", words.len()));
    }
    let after_user = || write("a rule has no user", text.rsplit_once('@')?.1.split(':').next()?);
    let with_colon = || write("ports follow a colon", &text.replacen(' ', ":", 1));
    let unbracketed = || {
        let (address, port) = text.rsplit_once(':').filter(|(address, _)| address.parse::<Ipv6Addr>().is_ok())?;
        write("an IPv6 address needs brackets before a port", &format!("[{address}]:{port}"))
    };
    let starred_net = || {
        let fixed = text.trim_end_matches(".*");
        let octets = Some(fixed.split('.').count()).filter(|&octets| octets < 4 && fixed != text)?;
        write("a network has a prefix", &format!("{fixed}{}/{}", ".0".repeat(4 - octets), 8 * octets))
    };
    let without_path = || {
        let (host, _) = text.split_once('/').filter(|(host, _)| host.parse::<IpAddr>().is_err())?;
        let is_path = text.rsplit('/').next().is_none_or(|last| service(last).is_err()) && !host.starts_with('[');
        write("a rule may end in /tcp, /udp, /icmp or /dns, and has no path", Some(host).filter(|_| is_path)?)
    };
    after_user().or_else(with_colon).or_else(unbracketed).or_else(starred_net).or_else(without_path)
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Host::Any => f.write_str("*"),
            Host::Localhost => f.write_str("localhost"),
            Host::Name(name) if KEYWORDS.contains(&name.as_str()) => write!(f, "{name}."),
            Host::Name(name) => f.write_str(name),
            Host::Below(name) => write!(f, "*.{name}"),
            Host::Net(ip, length) if *length == width(*ip) => write!(f, "{ip}"),
            Host::Net(ip, length) => write!(f, "{ip}/{length}"),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.host {
            Host::Net(IpAddr::V6(_), _) if !self.ports.is_empty() => write!(f, "[{}]", self.host)?,
            _ => write!(f, "{}", self.host)?,
        }
        for (index, (first, last)) in self.ports.iter().enumerate() {
            write!(f, "{}{first}", if index == 0 { ':' } else { ',' })?;
            if first != last {
                write!(f, "-{last}")?;
            }
        }
        SERVICES.iter().filter(|known| known.1 == self.service).try_for_each(|(word, _)| write!(f, "/{word}"))
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Rule, String> {
        text.parse().map_err(|cause| format!("the rule {:?}: {cause}", &text[..text.floor_char_boundary(80)]))
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> String {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_has_a_host_ports_and_a_service() {
        let (host, ports) = (Host::Below("example.org".into()), vec![(80, 80), (8000, 8100)]);
        assert_eq!("*.example.org:80,8000-8100/tcp".parse(), Ok(Rule { host, ports, service: Service::Tcp }));
        assert_eq!("LocalHost.:5432".parse(), Ok(on_port(Host::Localhost, 5432)));
        assert_eq!("10.0.0.0/8:53".parse(), Ok(on_port(Host::Net([10, 0, 0, 0].into(), 8), 53)));
        assert_eq!("*:22".parse(), Ok(on_port(Host::Any, 22)));
    }

    #[test]
    fn every_spelling_has_one_form_that_reads_back() {
        for (text, shown) in [
            (" Example.ORG.:443/TCP\t", "example.org:443/tcp"),
            ("_sip._udp.example.org/dns", "_sip._udp.example.org/dns"),
            ("*.Bücher.example", "*.xn--bcher-kva.example"),
            ("example.org:*", "example.org"),
            ("example.org:443, 80,70-90,443", "example.org:70-90,443"),
            ("*/icmp", "*/icmp"),
            ("ALL.", "all."),
            ("192.0.2.1/32", "192.0.2.1"),
            ("0.0.0.0/0:53/udp", "0.0.0.0/0:53/udp"),
            ("2001:DB8:0::1/udp", "2001:db8::1/udp"),
            ("[2001:db8::1]", "2001:db8::1"),
            ("[2001:db8::1]:443", "[2001:db8::1]:443"),
            ("2001:db8::/32:443", "[2001:db8::/32]:443"),
            ("[2001:db8::]/32:443/tcp", "[2001:db8::/32]:443/tcp"),
            ("::/0", "::/0"),
            ("[::ffff:192.0.2.1]:80", "192.0.2.1:80"),
            ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
        ] {
            let rule: Rule = text.parse().unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!((rule.to_string().as_str(), shown.parse()), (shown, Ok(rule)));
        }
    }

    #[test]
    fn a_near_miss_is_shown_its_spelling() {
        for (text, fix) in [
            ("https://me:secret@Example.org/simple/?a=b", "write example.org:443"),
            ("http://[2001:db8::1]:8080/", "write [2001:db8::1]:8080"),
            ("udp://192.0.2.1:53", "write 192.0.2.1:53/udp"),
            ("example.org/simple", "no path; write example.org"),
            ("git@example.org:me/repo.git", "write example.org"),
            (".example.org", "write *.example.org for the names below it, and example.org for"),
            ("*example.org", "like *.example.org"),
            ("a.example,b.example", "2 rules"),
            ("example.org 443", "write example.org:443"),
            ("example.org:https", "write 443"),
            ("example.org:90-80", "write 80-90"),
            ("example.org:0", "from 1 to 65535"),
            ("example.org:65536", "from 1 to 65535"),
            ("example.org:", "from 1 to 65535"),
            ("example.org:7/icmp", "write example.org/icmp"),
            ("192.0.2.1/dns", "write 192.0.2.1:53"),
            ("192.0.2.1/sctp", "/tcp, /udp"),
            ("8080", "localhost:8080"),
            (":443", "*:443"),
            ("10.1.*.*", "write 10.1.0.0/16"),
            ("10.1.2.3/8", "write 10.0.0.0/8"),
            ("192.0.2.1/443", "0 to 32 bits"),
            ("192.0.2.256", "like 192.0.2.1"),
            ("192.0.2.1-9", "like 192.0.2.1"),
            ("2001:db8::1:50000", "write [2001:db8::1]:50000"),
            ("fe80::1%eth0", "leave out the %"),
            ("a..example", "a dot too many"),
            ("a\x1b.example", "'\\u{1b}'"),
            ("all", "write *"),
            ("", "the host is missing"),
        ] {
            let error = text.parse::<Rule>().expect_err(text);
            assert!(error.contains(fix) && !error.contains("secret"), "{text}: {error}");
        }
    }

    #[test]
    fn sizes_have_limits() {
        let label = "a".repeat(LONGEST_LABEL);
        let longest = format!("{label}.{label}.{label}.{}", &label[2..]);
        assert_eq!(longest.parse(), Ok(Host::Name(longest.clone())));
        for text in [format!("{longest}a"), format!("{label}a.example"), format!("a:{}1", "1,".repeat(600))] {
            assert!(text.parse::<Rule>().unwrap_err().contains("at most"));
        }
    }
}
