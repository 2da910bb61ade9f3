//! Asking a proxy for a connection: HTTP's CONNECT, or SOCKS5.
//!
//! The handshake is a pure function of all that the proxy has sent, so a new worker can resume it.

use std::net::{IpAddr, SocketAddr};

/// The most that a proxy may send before the peer's bytes.
pub const LONGEST_ANSWER: usize = 16 << 10;

const SOCKS: u8 = 5;
const ANONYMOUS: u8 = 0;
const PASSWORD: u8 = 2;
const PASSWORD_VERSION: u8 = 1;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Http,
    Socks5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target<'a> {
    Name(&'a str, u16),
    Address(SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Waiting,
    /// What follows the first `consumed` bytes is the peer's.
    Open {
        consumed: usize,
    },
    Refused(Why),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
    /// They are wrong, or missing.
    Credentials,
    Forbidden,
    Unreachable,
    ConnectionRefused,
    NotAProxy,
}

/// `received` is all that the proxy has sent. `sent` is set to all that must have been sent by now,
/// from the first byte; it only grows as `received` does.
pub fn step(
    kind: Kind,
    target: Target,
    credentials: Option<(&str, &str)>,
    received: &[u8],
    sent: &mut Vec<u8>,
) -> Outcome {
    sent.clear();
    // A guest chose the name, which must not add to the request.
    let is_plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if matches!(target, Target::Name(name, _) if !(1..=255).contains(&name.len()) || !is_plain(name)) {
        return Outcome::Refused(Why::Unreachable);
    }
    let consumed = match kind {
        Kind::Http => http(target, credentials, &received[..received.len().min(LONGEST_ANSWER)], sent),
        Kind::Socks5 => socks(target, credentials, received, sent),
    };
    consumed.map_or_else(|outcome| outcome, |consumed| Outcome::Open { consumed })
}

fn refused<T>(why: Why) -> Result<T, Outcome> {
    Err(Outcome::Refused(why))
}

fn http(
    target: Target,
    credentials: Option<(&str, &str)>,
    received: &[u8],
    sent: &mut Vec<u8>,
) -> Result<usize, Outcome> {
    let authority = match target {
        Target::Name(name, port) => format!("{name}:{port}"),
        Target::Address(address) => SocketAddr::new(address.ip().to_canonical(), address.port()).to_string(),
    };
    sent.extend(format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n").bytes());
    if let Some((user, password)) = credentials {
        let encoded = data_encoding::BASE64.encode(format!("{user}:{password}").as_bytes());
        sent.extend(format!("Proxy-Authorization: Basic {encoded}\r\n").bytes());
    }
    sent.extend(b"\r\n");

    let (mut consumed, mut status) = (0, None);
    for line in received.split_inclusive(|&byte| byte == b'\n') {
        consumed += line.len();
        match (status, line) {
            (None, _) => status = status_of(line)?,
            (Some(200..), b"\r\n" | b"\n") => return Ok(consumed),
            (Some(_), b"\r\n" | b"\n") => status = None,
            (Some(_), _) => {}
        }
    }
    if consumed < LONGEST_ANSWER { Err(Outcome::Waiting) } else { refused(Why::NotAProxy) }
}

/// That of an interim answer or of a success, once enough of the line has come.
fn status_of(line: &[u8]) -> Result<Option<u16>, Outcome> {
    const FORM: &[u8] = b"HTTP/1.0 000";
    let fits = |(byte, form): (&u8, &u8)| if *form == b'0' { byte.is_ascii_digit() } else { byte == form };
    if !line.iter().zip(FORM).all(fits) {
        return refused(Why::NotAProxy);
    }
    let Some(digits) = line.get(FORM.len() - 3..FORM.len()) else { return Ok(None) };
    match digits.iter().fold(0, |status, digit| status * 10 + u16::from(digit - b'0')) {
        status @ 100..300 => Ok(Some(status)),
        401 | 407 => refused(Why::Credentials),
        400 | 405 | 501 => refused(Why::NotAProxy),
        404 | 408 | 500.. => refused(Why::Unreachable),
        _ => refused(Why::Forbidden),
    }
}

fn socks(
    target: Target,
    credentials: Option<(&str, &str)>,
    received: &[u8],
    sent: &mut Vec<u8>,
) -> Result<usize, Outcome> {
    let mut rest = received;
    let mut take = |size: usize| rest.split_off(..size).ok_or(Outcome::Waiting);
    sent.extend(if credentials.is_some() { &[SOCKS, 2, ANONYMOUS, PASSWORD][..] } else { &[SOCKS, 1, ANONYMOUS] });
    if take(1)? != [SOCKS] {
        return refused(Why::NotAProxy);
    }
    match (take(1)?, credentials) {
        ([ANONYMOUS], _) => {}
        ([PASSWORD], Some((user, password))) => {
            let fields = counted(user).zip(counted(password)).ok_or(Outcome::Refused(Why::Credentials))?;
            sent.extend([vec![PASSWORD_VERSION], fields.0, fields.1].concat());
            if !matches!(take(2)?, [_, 0]) {
                return refused(Why::Credentials);
            }
        }
        _ => return refused(Why::Credentials),
    }

    let (kind, host, port) = match target {
        Target::Name(name, port) => (NAME, counted(name).unwrap_or_default(), port),
        Target::Address(address) => match address.ip().to_canonical() {
            IpAddr::V4(ip) => (IPV4, ip.octets().into(), address.port()),
            IpAddr::V6(ip) => (IPV6, ip.octets().into(), address.port()),
        },
    };
    sent.extend([&[SOCKS, CONNECT, 0, kind][..], &host, &port.to_be_bytes()].concat());
    match take(2)? {
        [SOCKS, 0] => {}
        [SOCKS, 2 | 7] => return refused(Why::Forbidden),
        [SOCKS, 5] => return refused(Why::ConnectionRefused),
        [SOCKS, _] => return refused(Why::Unreachable),
        _ => return refused(Why::NotAProxy),
    }
    let address = match take(2)? {
        [_, IPV4] => 4,
        [_, IPV6] => 16,
        [_, NAME] => take(1)?[0].into(),
        _ => return refused(Why::NotAProxy),
    };
    take(address + size_of_val(&port))?;
    Ok(received.len() - rest.len())
}

/// With its size before it.
fn counted(text: &str) -> Option<Vec<u8>> {
    Some([&[u8::try_from(text.len()).ok()?], text.as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAR: Target = Target::Name("far.test", 443);
    const ME: Option<(&str, &str)> = Some(("me", "pw"));

    /// The outcome and what was sent, having checked that each shorter answer leads to the same.
    fn shake(kind: Kind, target: Target, credentials: Option<(&str, &str)>, answer: &[u8]) -> (Outcome, Vec<u8>) {
        let mut before = (Outcome::Waiting, Vec::new());
        for end in 0..=answer.len() {
            let mut sent = vec![9];
            let outcome = step(kind, target, credentials, &answer[..end], &mut sent);
            assert!(sent.starts_with(&before.1) && [Outcome::Waiting, outcome].contains(&before.0));
            before = (outcome, sent);
        }
        before
    }

    #[test]
    fn connect_leaves_the_peers_greeting() {
        let head = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\nVia: x\r\n\r\n";
        let (outcome, sent) = shake(Kind::Http, FAR, ME, format!("{head}220 hello\r\n\r\n").as_bytes());
        assert_eq!(outcome, Outcome::Open { consumed: head.len() });
        let request =
            "CONNECT far.test:443 HTTP/1.1\r\nHost: far.test:443\r\nProxy-Authorization: Basic bWU6cHc=\r\n\r\n";
        assert_eq!(sent, request.as_bytes());
        let (_, sent) = shake(Kind::Http, Target::Address("[2001:db8::1]:80".parse().unwrap()), None, b"");
        assert_eq!(sent, b"CONNECT [2001:db8::1]:80 HTTP/1.1\r\nHost: [2001:db8::1]:80\r\n\r\n");
    }

    #[test]
    fn socks_goes_step_by_step() {
        let (outcome, sent) = shake(Kind::Socks5, FAR, ME, b"\x05\x02\x01\0\x05\0\0\x03\x01a\0\0hello");
        assert_eq!(outcome, Outcome::Open { consumed: 12 });
        assert_eq!(sent, b"\x05\x02\0\x02\x01\x02me\x02pw\x05\x01\0\x03\x08far.test\x01\xbb");
        assert_eq!(shake(Kind::Socks5, FAR, ME, b"\x05"), (Outcome::Waiting, b"\x05\x02\0\x02".into()));
        let mapped = Target::Address("[::ffff:192.0.2.2]:80".parse().unwrap());
        let (outcome, sent) = shake(Kind::Socks5, mapped, None, b"\x05\0\x05\0\0\x01\0\0\0\0\0\0");
        assert_eq!(outcome, Outcome::Open { consumed: 12 });
        assert_eq!(sent, b"\x05\x01\0\x05\x01\0\x01\xc0\0\x02\x02\0\x50");
    }

    #[test]
    fn a_refusal_says_why() {
        for (kind, answer, why) in [
            (Kind::Http, &b"HTTP/1.1 407 Who?\r\n"[..], Why::Credentials),
            (Kind::Http, b"HTTP/1.1 403 No\r\n", Why::Forbidden),
            (Kind::Http, b"HTTP/1.1 503 Down\r\n", Why::Unreachable),
            (Kind::Http, b"HTTP/1.1 405 What?\r\n", Why::NotAProxy),
            (Kind::Http, b"SSH-2.0", Why::NotAProxy),
            (Kind::Socks5, b"\x05\xff", Why::Credentials),
            (Kind::Socks5, b"\x05\x02\x01\x01", Why::Credentials),
            (Kind::Socks5, b"\x05\0\x05\x02", Why::Forbidden),
            (Kind::Socks5, b"\x05\0\x05\x04", Why::Unreachable),
            (Kind::Socks5, b"\x05\0\x05\x05", Why::ConnectionRefused),
            (Kind::Socks5, b"HTTP", Why::NotAProxy),
        ] {
            assert_eq!(shake(kind, FAR, ME, answer).0, Outcome::Refused(why), "{}", answer.escape_ascii());
        }
        let endless = [&b"HTTP/1.1 200 OK\r\n"[..], &[b'x'; LONGEST_ANSWER], b"\r\n\r\n"].concat();
        assert_eq!(step(Kind::Http, FAR, None, &endless, &mut Vec::new()), Outcome::Refused(Why::NotAProxy));
    }

    #[test]
    fn a_name_cannot_add_to_the_request() {
        let sly = Target::Name("a:1 HTTP/1.1\r\nX: .far.test", 80);
        assert_eq!(shake(Kind::Http, sly, None, b""), (Outcome::Refused(Why::Unreachable), Vec::new()));
    }

    #[test]
    fn damaged_answers_do_no_harm() {
        let samples = [
            (Kind::Http, &b"HTTP/1.1 200 OK\r\nA: b\r\n\r\n"[..]),
            (Kind::Socks5, b"\x05\x02\x01\0\x05\0\0\x03\x01a\0\0"),
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for (kind, sample) in samples.repeat(1000) {
            let mut answer = sample.to_vec();
            answer[random.usize(..sample.len())] = random.u8(..) >> random.u8(..8);
            let (outcome, _) = shake(kind, FAR, ME, &answer);
            assert!(!matches!(outcome, Outcome::Open { consumed } if consumed > answer.len()));
        }
    }
}
