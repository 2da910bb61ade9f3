//! pasta's and passt's lists of ports: `[ADDR/][~]FIRST[-LAST][:FIRST[-LAST]],...`, `none`, `auto` or `all`.

use netweir_control::link::Shift;
use netweir_control::protocol::Forward;
use netweir_control::{Publish, Transport};
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

const FORM: &str = "write none, auto, all, or ports like 22, 8080:80, 8000-8010,~8005 or 127.0.0.1/53";
/// Ports from here on are for outgoing connections.
const EPHEMERAL: u16 = 32768;
const MOST_SHIFTS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spec {
    pub automatic: bool,
    address: Option<IpAddr>,
    shifts: Vec<Shift>,
    /// It means every port that can be had.
    lenient: bool,
}

fn range(text: &str) -> Result<(u16, u16), String> {
    let port = |text: &str| text.parse().ok().filter(|&port: &u16| port != 0 && !text.starts_with('+'));
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ends = port(first).zip(port(last)).filter(|(first, last)| first <= last);
    ends.ok_or_else(|| format!("{text:?} is not a port from 1 to 65535, or a rising range of them; {FORM}"))
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Spec, String> {
        let (mut spec, text) = (Spec::default(), text.trim().to_ascii_lowercase());
        if ["none", "auto"].contains(&text.as_str()) {
            return Ok(Spec { automatic: text == "auto", ..spec });
        }
        let (address, list) =
            text.rsplit_once('/').map_or((None, text.as_str()), |(address, list)| (Some(address), list));
        if let Some(address) = address {
            if address.contains('%') {
                return Err("%INTERFACE is not supported: name one of its addresses instead".into());
            }
            let ip = address.trim_matches(['[', ']']).parse::<IpAddr>();
            spec.address = Some(ip.map_err(|_| format!("{address:?} is not an IP address; {FORM}"))?.to_canonical());
        }
        let (excluded, named): (Vec<_>, Vec<_>) =
            list.split(',').map(str::trim).filter(|item| *item != "all").partition(|item| item.starts_with('~'));
        for item in named {
            let (from, to) = item.split_once(':').unwrap_or((item, item));
            let (from, to) = (range(from)?, range(to)?);
            if from.1 - from.0 != to.1 - to.0 {
                return Err(format!("the two ranges of {item} differ in length; make them equally long"));
            }
            spec.shifts.push(Shift(from.0, from.1, to.0));
        }
        spec.lenient = spec.shifts.is_empty();
        spec.shifts.extend(spec.lenient.then_some(Shift(1, EPHEMERAL - 1, 1)));
        for item in excluded {
            let (low, high) = range(&item[1..])?;
            let around = |Shift(first, last, to): Shift| {
                let after = high.checked_add(1).map(|next| next.max(first)).filter(|&next| next <= last);
                [
                    (first < low).then(|| Shift(first, last.min(low - 1), to)),
                    after.map(|next| Shift(next, last, to + (next - first))),
                ]
            };
            spec.shifts = spec.shifts.into_iter().flat_map(around).flatten().collect();
        }
        Ok(spec)
    }
}

/// The host's ports that lead to the guest.
pub fn forwards(specs: &[Spec], protocol: Transport) -> Vec<Forward> {
    let each = |spec: &Spec| {
        // Both versions of every port would use up a server's table.
        let address = spec.address.or(spec.lenient.then_some(Ipv4Addr::UNSPECIFIED.into()));
        let ports =
            |&Shift(host, last, guest): &Shift| Publish { address, host, guest, count: last - host + 1, protocol };
        spec.shifts
            .iter()
            .map(|shift| Forward { ports: ports(shift), to: None, lenient: spec.lenient })
            .collect::<Vec<_>>()
    };
    specs.iter().flat_map(each).collect()
}

/// The ports of the guest's loopback that lead to the host's. Without a word about them, all do.
pub fn shifts(specs: &[Spec], flag: &str) -> Result<Vec<Shift>, String> {
    let named = specs.iter().flat_map(|spec| spec.shifts.iter().copied());
    let all: Vec<_> = named.chain(is_automatic(specs).then_some(Shift::ALL)).collect();
    if specs.iter().any(|spec| spec.address.is_some_and(|ip| !ip.is_loopback())) {
        return Err(format!(
            "{flag} with an address is not supported: its ports are on the loopback; leave the address out"
        ));
    }
    Some(all)
        .filter(|all| all.len() <= MOST_SHIFTS)
        .ok_or(format!("{flag} takes {MOST_SHIFTS} ports or ranges at most; use wider ranges, or auto"))
}

/// For pasta, where that is the default.
pub fn is_automatic(specs: &[Spec]) -> bool {
    specs.is_empty() || specs.iter().any(|spec| spec.automatic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn podmans_and_libvirts_lists_are_read() {
        for (text, address, shifts) in [
            ("none", None, &[][..]),
            ("8080-8080:80-80", None, &[Shift(8080, 8080, 80)]),
            ("[::1]/22,23:24", Some("::1"), &[Shift(22, 22, 22), Shift(23, 23, 24)]),
            ("127.0.0.1/5-25:105-125,~10-20,~25", Some("127.0.0.1"), &[Shift(5, 9, 105), Shift(21, 24, 121)]),
            ("~2,~65535", None, &[Shift(1, 1, 1), Shift(3, 32767, 3)]),
            ("0.0.0.0/ALL", Some("0.0.0.0"), &[Shift(1, 32767, 1)]),
        ] {
            let spec: Spec = text.parse().unwrap();
            assert_eq!((spec.address, &spec.shifts[..]), (address.map(|ip| ip.parse().unwrap()), shifts), "{text}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("", "not a port"),
            ("9-8", "rising"),
            ("1-2:3", "length"),
            ("%eth0/22", "%INTERFACE"),
            ("x/22", "IP address"),
            ("~", "not a port"),
        ] {
            assert!(text.parse::<Spec>().unwrap_err().contains(cause), "{text}");
        }
    }
}
