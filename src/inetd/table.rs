//! Reading inetd.conf.

use netweir_control::Rate;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// Each is a guest.
const MOST_SERVICES: usize = 64;
/// A guest may make 256 VIFs.
pub const MOST_AT_ONCE: u32 = 250;
const FORM: &str = "write SERVICE stream|dgram tcp|udp wait|nowait USER PROGRAM ARGV0 ARGS...";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub address: SocketAddr,
    /// On an IPv6 address, it takes IPv4 too.
    pub is_dual: bool,
    pub is_stream: bool,
    /// Its program gets the listening socket, and one runs at a time.
    pub waits: bool,
    pub at_once: u32,
    pub per_minute: Option<u32>,
    /// With its group, if that is not its own.
    pub user: Option<(u32, Option<u32>)>,
    pub program: String,
    pub arguments: Vec<String>,
    pub each: Rate,
    pub total: Rate,
    pub vif: Option<String>,
}

/// The host's names.
pub struct Names {
    pub port: fn(&str, &str) -> Option<u16>,
    pub user: fn(&str) -> Result<u32, String>,
    pub group: fn(&str) -> Option<u32>,
}

/// As everywhere, and also `32K`, `2M` and `1G` for bits.
pub fn rate(text: &str) -> Result<Rate, String> {
    let is_short = text.ends_with(['k', 'K', 'm', 'M', 'g', 'G']);
    format!("{text}{}", if is_short { "bit" } else { "" }).parse().map_err(|why| format!("@{text}: {why}"))
}

/// Each service with its line's number. So is an error.
pub fn parse(text: &str, names: &Names) -> Result<Vec<(usize, Service)>, (usize, String)> {
    let (mut services, mut usual) = (Vec::<(usize, Service)>::new(), None);
    for (line, number) in text.lines().zip(1..) {
        let wrong = |why: String| (number, why);
        let words = shlex::split(line.trim_start_matches('\u{feff}')).filter(|_| !line.contains('\0'));
        let service = match &words.ok_or_else(|| wrong("a quote is left open; close it, on the same line".into()))?[..]
        {
            [] => continue,
            [alone] if alone.ends_with(':') => {
                usual = address(alone.strip_suffix(':').unwrap_or(alone)).map_err(wrong)?;
                continue;
            }
            words => entry(words, usual, names).map_err(wrong)?,
        };
        let same =
            |(_, other): &&(usize, Service)| (other.address, other.is_stream) == (service.address, service.is_stream);
        if let Some((earlier, _)) = services.iter().find(same) {
            return Err(wrong(format!("line {earlier} has {} already; remove one", service.address)));
        }
        if services.len() == MOST_SERVICES {
            return Err(wrong(format!("a file may have {MOST_SERVICES} services; use another for the rest")));
        }
        services.push((number, service));
    }
    Ok(services)
}

fn address(text: &str) -> Result<Option<IpAddr>, String> {
    match text.trim_matches(['[', ']']) {
        "*" => Ok(None),
        host if host.eq_ignore_ascii_case("localhost") => Ok(Some(Ipv4Addr::LOCALHOST.into())),
        ip => {
            ip.parse().map(Some).map_err(|_| format!("{text} is no address; write one like 127.0.0.1 or [::1], or *"))
        }
    }
}

/// Whether it is TCP, whether IPv6, and whether IPv4 too.
fn protocol(word: &str) -> Option<(bool, bool, bool)> {
    let word = word.to_ascii_lowercase();
    let (name, version) = word.split_at_checked(3).filter(|(name, _)| ["tcp", "udp"].contains(name))?;
    ["", "4", "6", "46"].contains(&version).then_some((name == "tcp", version.ends_with('6'), version == "46"))
}

fn entry(mut words: &[String], usual: Option<IpAddr>, names: &Names) -> Result<Service, String> {
    let (mut each, mut total, mut vif) = (Rate(None), Rate(None), None);
    while let Some((word, rest)) = words.split_last().and_then(|(last, rest)| Some((last.strip_prefix('@')?, rest))) {
        match word.split_once('=') {
            _ if word.starts_with('/') => vif = Some(word.to_owned()),
            Some((key, value)) if key.eq_ignore_ascii_case("total") => total = rate(value)?,
            None if word.starts_with(|c: char| c.is_ascii_digit()) && word.parse::<IpAddr>().is_err() => {
                each = rate(word)?
            }
            Some((key, value)) if rate(value).is_ok() => {
                return Err(format!("@{key}= is unknown; write @total={value}"));
            }
            // It is the program's.
            _ => break,
        }
        words = rest;
    }
    let (name, kind, transport, waiting, user, command) = match words {
        [name, transport, command @ ..] if protocol(transport).is_some() => {
            (name, None, transport, None, None, command)
        }
        [name, kind, transport, waiting, user, command @ ..] => {
            (name, Some(kind), transport, Some(waiting), Some(user), command)
        }
        _ => return Err(format!("the line has too few fields; {FORM}")),
    };
    let (is_stream, mut is_v6, is_dual) = protocol(transport)
        .ok_or_else(|| format!("the protocol {transport} is not served; write tcp, udp, tcp6, udp6, tcp46 or udp46"))?;
    let fitting = if is_stream { "stream" } else { "dgram" };
    if let Some(kind) = kind.filter(|kind| !kind.eq_ignore_ascii_case(fitting)) {
        return Err(format!("{transport} needs the socket type {fitting}, not {kind}; {FORM}"));
    }
    let (ip, name) =
        name.rsplit_once(':').map_or(Ok((usual, &**name)), |(ip, name)| address(ip).map(|ip| (ip, name)))?;
    is_v6 |= ip.is_some_and(|ip| ip.is_ipv6()) && transport.len() == 3;
    let ip = ip.unwrap_or(if is_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() });
    if ip.is_ipv6() != is_v6 {
        return Err(format!("{ip} is no address for {transport}; change one of them"));
    }
    let listed = || (names.port)(&name.to_ascii_lowercase(), if is_stream { "tcp" } else { "udp" });
    let port = name.parse().ok().or_else(listed).filter(|&port| port != 0);
    let port =
        port.ok_or_else(|| format!("/etc/services has no {name} over {transport}; write a port from 1 to 65535"))?;
    let (waits, at_once, per_minute) =
        waiting.map_or(Ok((!is_stream, MOST_AT_ONCE, None)), |word| self::waiting(word))?;
    if !is_stream && !waits {
        return Err("a datagram service reads its socket itself, one program at a time; write wait".into());
    }
    let (program, arguments) = match command {
        [program, ..] if program.eq_ignore_ascii_case("internal") => {
            return Err("no service is built in; name a program, such as `/bin/cat cat` for echo".into());
        }
        [program, ..] if !program.starts_with('/') => {
            return Err(format!("{program} is not a program's whole path; {FORM}"));
        }
        [program] => (program.clone(), vec![program.clone()]),
        [program, arguments @ ..] => (program.clone(), arguments.into()),
        [] => return Err(format!("the line has no program; {FORM}")),
    };
    let (user, address) = (user.map(|word| account(word, names)).transpose()?, SocketAddr::new(ip, port));
    if waits {
        // One program has all of its traffic.
        total = Rate([total, std::mem::take(&mut each)].into_iter().filter_map(|rate| rate.0).min());
    }
    let name = if netweir_control::is_name(name) { name.to_ascii_lowercase() } else { port.to_string() };
    Ok(Service {
        name,
        address,
        is_dual,
        is_stream,
        waits,
        at_once,
        per_minute,
        user,
        program,
        arguments,
        each,
        total,
        vif,
    })
}

/// `.N` is the most in a minute, as in OpenBSD, and `/N` the most at once, as in FreeBSD.
fn waiting(word: &str) -> Result<(bool, u32, Option<u32>), String> {
    let wrong = || {
        format!(
            "{word} is not wait or nowait; nowait/N runs up to {MOST_AT_ONCE} at once, and nowait.N starts N a minute"
        )
    };
    let (kind, limit) = word.split_at(word.find(['.', '/']).unwrap_or(word.len()));
    let waits = ["nowait", "wait"].iter().position(|known| known.eq_ignore_ascii_case(kind)).ok_or_else(wrong)? == 1;
    match limit.split_at_checked(1).map(|(sign, number)| (sign, number.parse())) {
        None | Some((_, Ok(0))) => Ok((waits, MOST_AT_ONCE, None)),
        Some(("/", Ok(most @ ..=MOST_AT_ONCE))) => Ok((waits, most, None)),
        Some((".", Ok(most))) => Ok((waits, MOST_AT_ONCE, Some(most))),
        _ => Err(wrong()),
    }
}

/// `USER`, `USER:GROUP` or `USER.GROUP`.
fn account(word: &str, names: &Names) -> Result<(u32, Option<u32>), String> {
    (names.user)(word).map(|user| (user, None)).or_else(|why| {
        let (user, group) = word.split_once(':').or(word.rsplit_once('.')).ok_or(why)?;
        let found = (names.group)(group).or(group.parse().ok());
        Ok(((names.user)(user)?, Some(found.ok_or(format!("there is no group {group}; `getent group` lists them"))?)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: Names = Names {
        port: |name, _| (name == "ftp").then_some(21),
        user: |name| if name == "ann" { Ok(7) } else { Err("no user".into()) },
        group: |name| (name == "staff").then_some(50),
    };

    fn one(line: &str) -> Service {
        parse(line, &NAMES).unwrap().pop().unwrap().1
    }

    #[test]
    fn a_classic_line_takes_rates_and_a_vif() {
        let service = one(
            "# ftp\n\n[::1]:\n FTP Stream TCP nowait/9 ann.staff /bin/ftpd ftpd 'a b' @1.1.1.1 @32K @total=1MB/s @/a # so",
        );
        assert_eq!(
            (service.address.to_string(), service.user, service.at_once),
            ("[::1]:21".into(), Some((7, Some(50))), 9)
        );
        assert_eq!(service.arguments, ["ftpd", "a b", "@1.1.1.1"]);
        assert_eq!(
            (service.each.0, service.total.0, service.vif.as_deref()),
            (Some(32_000), Some(8_000_000), Some("/a"))
        );
    }

    #[test]
    fn a_short_line_has_the_usual_fields() {
        let (tcp, udp) = (one("ftp tcp /bin/ftpd ftpd -l @2m"), one("69 udp46 /bin/tftpd @32K"));
        assert_eq!((tcp.waits, tcp.user, tcp.each.0), (false, None, Some(2_000_000)));
        assert_eq!((udp.waits, udp.is_dual, udp.each.0, udp.total.0), (true, true, None, Some(32_000)));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("ftp stream", "too few"),
            ("@32K", "too few"),
            ("ftp tcp", "no program"),
            ("ftp dgram tcp nowait ann /a", "type stream"),
            ("ftp stream rpc/tcp nowait ann /a", "not served"),
            ("ftp stream tcp nowait/999 ann /a", "up to 250"),
            ("ftp dgram udp nowait ann /a", "write wait"),
            ("ftp stream tcp nowait bob /a", "no user"),
            ("ftp stream tcp nowait ann:x /a", "no group"),
            ("ftp stream tcp nowait ann internal", "built in"),
            ("gopher tcp /a", "/etc/services"),
            ("0 tcp /a", "1 to 65535"),
            ("1.2.3.4:ftp tcp6 /a", "no address for"),
            ("ftp tcp /a @32", "bits or bytes"),
            ("ftp tcp /a @totl=1M", "@total=1M"),
            ("ftp tcp /a 'b", "quote"),
            ("21 tcp /a\nftp tcp /b", "line 1"),
        ] {
            let (_, why) = parse(text, &NAMES).unwrap_err();
            assert!(why.contains(cause), "{text}: {why}");
        }
    }
}
