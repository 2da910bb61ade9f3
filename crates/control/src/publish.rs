//! Published ports, as Docker spells them: `[ADDR:]HOST[:GUEST][/udp]`.

use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
    Icmp,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(["tcp", "udp", "icmp"][*self as usize])
    }
}

/// `count` consecutive ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    /// Every address of the host, of both versions, if none.
    pub address: Option<IpAddr>,
    pub host: u16,
    pub guest: u16,
    pub count: u16,
    pub protocol: Transport,
}

impl Publish {
    /// How a server says that a port is taken.
    pub const BUSY: &str = "it is already in use on the host";
}

const FORM: &str = "write [ADDR:]HOST[:GUEST][/udp], like 8080:80, 127.0.0.1:5353:53/udp or [::1]:8000-8010";

/// The first port of `N` or `N-M`, and how many there are.
fn range(text: &str) -> Result<(u16, u16), String> {
    let port = |text: &str| {
        let number = text.parse().ok().filter(|&port: &u16| port != 0 && !text.starts_with('+'));
        number.ok_or_else(|| format!("{text:?} is not a port from 1 to 65535; {FORM}"))
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (port(first)?, port(last)?);
    let span = last.checked_sub(first).ok_or_else(|| format!("the range runs backwards; write {last}-{first}"))?;
    Ok((first, span + 1))
}

impl FromStr for Publish {
    type Err = String;

    fn from_str(text: &str) -> Result<Publish, String> {
        let (text, protocol) = text.trim().split_once('/').unwrap_or((text.trim(), "tcp"));
        let protocol = match protocol.to_ascii_lowercase().as_str() {
            "tcp" => Transport::Tcp,
            "udp" => Transport::Udp,
            _ => return Err("only /tcp and /udp can be published".into()),
        };
        let split = match text.strip_prefix('[') {
            Some(rest) => Some(rest.split_once("]:").ok_or(FORM)?),
            None => text.split_once(':').filter(|(first, _)| first.contains(|c: char| c == '.' || c.is_alphabetic())),
        };
        let (address, ports) = match split {
            Some((address, ports)) => {
                let parsed =
                    address.parse::<IpAddr>().map_err(|_| format!("{address:?} is not an IP address; {FORM}"))?;
                (Some(parsed.to_canonical()), ports)
            }
            None => (None, text),
        };
        let (host, guest) = ports.split_once(':').unwrap_or((ports, ports));
        let ((host, count), (guest, guests)) = (range(host)?, range(guest)?);
        if count != guests {
            return Err(format!("{count} host ports cannot map to {guests} guest ports; make the ranges equally long"));
        }
        Ok(Publish { address, host, guest, count, protocol })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_spellings_are_read() {
        for (text, address, host, guest, count, protocol) in [
            ("80", None, 80, 80, 1, Transport::Tcp),
            ("8080:80/TCP", None, 8080, 80, 1, Transport::Tcp),
            ("127.0.0.1:53/udp", Some("127.0.0.1"), 53, 53, 1, Transport::Udp),
            ("[::1]:8000-8002:9000-9002", Some("::1"), 8000, 9000, 3, Transport::Tcp),
            ("1-65535", None, 1, 1, 65535, Transport::Tcp),
        ] {
            let address = address.map(|address| address.parse().unwrap());
            assert_eq!(text.parse(), Ok(Publish { address, host, guest, count, protocol }));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("0", "not a port"),
            ("65536", "not a port"),
            ("80:", "not a port"),
            ("::1:80", "not a port"),
            ("90-80", "backwards"),
            ("80-82:90-91", "equally long"),
            ("localhost:80", "not an IP address"),
            ("80/sctp", "only /tcp and /udp"),
        ] {
            assert!(text.parse::<Publish>().unwrap_err().contains(cause), "{text}");
        }
    }
}
