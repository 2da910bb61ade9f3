//! Carrying a socket's options over to another. Those that differ from a new socket's were set by the program.

use libc::*;
use netweir_sys::{Fd, Result};

const SO_BINDTOIFINDEX: i32 = 62;
const SO_BUF_LOCK: i32 = 72;
const IP_LOCAL_PORT_RANGE: i32 = 51;
const TCP_TX_DELAY: i32 = 37;

/// Each with its level and its size. The type of service comes before the priority, which it also sets.
const CARRIED: &[(i32, i32, usize)] = &[
    (SOL_IP, IP_TOS, 4),
    (SOL_IP, IP_TTL, 4),
    (SOL_IP, IP_MINTTL, 4),
    (SOL_IP, IP_MTU_DISCOVER, 4),
    (SOL_IP, IP_RECVERR, 4),
    (SOL_IP, IP_FREEBIND, 4),
    (SOL_IP, IP_BIND_ADDRESS_NO_PORT, 4),
    (SOL_IP, IP_LOCAL_PORT_RANGE, 4),
    (SOL_SOCKET, SO_PRIORITY, 4),
    (SOL_SOCKET, SO_KEEPALIVE, 4),
    (SOL_SOCKET, SO_LINGER, 8),
    (SOL_SOCKET, SO_OOBINLINE, 4),
    (SOL_SOCKET, SO_REUSEADDR, 4),
    (SOL_SOCKET, SO_REUSEPORT, 4),
    (SOL_SOCKET, SO_BROADCAST, 4),
    (SOL_SOCKET, SO_DONTROUTE, 4),
    (SOL_SOCKET, SO_RCVLOWAT, 4),
    (SOL_SOCKET, SO_RCVTIMEO, 16),
    (SOL_SOCKET, SO_SNDTIMEO, 16),
    (SOL_SOCKET, SO_PEEK_OFF, 4),
    (SOL_SOCKET, SO_TIMESTAMP, 4),
    (SOL_SOCKET, SO_TIMESTAMPNS, 4),
    (SOL_SOCKET, SO_TIMESTAMPING, 8),
    (SOL_SOCKET, SO_BUSY_POLL, 4),
    (SOL_SOCKET, SO_MAX_PACING_RATE, 8),
    (SOL_SOCKET, SO_ZEROCOPY, 4),
    (SOL_TCP, TCP_NODELAY, 4),
    (SOL_TCP, TCP_CORK, 4),
    (SOL_TCP, TCP_MAXSEG, 4),
    (SOL_TCP, TCP_KEEPIDLE, 4),
    (SOL_TCP, TCP_KEEPINTVL, 4),
    (SOL_TCP, TCP_KEEPCNT, 4),
    (SOL_TCP, TCP_SYNCNT, 4),
    (SOL_TCP, TCP_LINGER2, 4),
    (SOL_TCP, TCP_DEFER_ACCEPT, 4),
    (SOL_TCP, TCP_WINDOW_CLAMP, 4),
    (SOL_TCP, TCP_QUICKACK, 4),
    (SOL_TCP, TCP_CONGESTION, 16),
    (SOL_TCP, TCP_USER_TIMEOUT, 4),
    (SOL_TCP, TCP_NOTSENT_LOWAT, 4),
    (SOL_TCP, TCP_THIN_LINEAR_TIMEOUTS, 4),
    (SOL_TCP, TCP_INQ, 4),
    (SOL_TCP, TCP_TX_DELAY, 4),
    (SOL_IPV6, IPV6_V6ONLY, 4),
    (SOL_IPV6, IPV6_TCLASS, 4),
    (SOL_IPV6, IPV6_UNICAST_HOPS, 4),
    (SOL_IPV6, IPV6_MTU_DISCOVER, 4),
    (SOL_IPV6, IPV6_RECVERR, 4),
    (SOL_IPV6, IPV6_ADDR_PREFERENCES, 4),
    (SOL_IPV6, IPV6_AUTOFLOWLABEL, 4),
];

/// These mean something only in the guest's own network, or would let a socket connect later.
const HINDERING: [(i32, i32); 4] = [
    (SOL_SOCKET, SO_BINDTOIFINDEX),
    (SOL_IP, IP_UNICAST_IF),
    (SOL_IP, IP_TRANSPARENT),
    (SOL_TCP, TCP_FASTOPEN_CONNECT),
];

/// In the order of [`CARRIED`]. Zeroes for one that the kernel lacks.
pub struct Values(Vec<[u8; 16]>);

impl Values {
    pub fn of(socket: Fd, v6: bool) -> Values {
        let known = CARRIED.iter().take_while(|option| v6 || option.0 != SOL_IPV6);
        Values(known.map(|&(level, name, _)| socket.get(level, name).unwrap_or_default()).collect())
    }
}

/// Why no other socket can take this one's place.
pub fn hindrance(socket: Fd) -> Option<&'static str> {
    let is_set = |&(level, name): &(i32, i32)| socket.get::<i32>(level, name).is_ok_and(|value| value != 0);
    match socket.get::<u32>(SOL_SOCKET, SO_MARK).unwrap_or(0) {
        super::FRAMES_MARK => Some("the program chose it"),
        0 if !HINDERING.iter().any(is_set) && !socket.has_filter() && !socket.has_owner() => None,
        _ => Some("a socket option"),
    }
}

/// Sets all that can be set, and returns the first failure.
pub fn carry(from: Fd, baseline: &Values, to: Fd) -> Result<()> {
    let (values, mut outcome) = (Values::of(from, baseline.0.len() == CARRIED.len()), Ok(()));
    for ((&(level, name, size), value), _) in
        CARRIED.iter().zip(&values.0).zip(&baseline.0).filter(|((_, value), usual)| value != usual)
    {
        outcome = outcome.and(to.set(level, name, &value[..size]));
    }
    let locks: i32 = from.get(SOL_SOCKET, SO_BUF_LOCK)?;
    for (_, name) in [(1, SO_SNDBUF), (2, SO_RCVBUF)].into_iter().filter(|(lock, _)| locks & lock != 0) {
        // The kernel doubles what it is given.
        outcome = outcome.and(to.set(SOL_SOCKET, name, &(from.get::<i32>(SOL_SOCKET, name)? / 2)));
    }
    outcome
}

pub fn interface(socket: Fd) -> u32 {
    socket.get(SOL_SOCKET, SO_BINDTOIFINDEX).unwrap_or(0)
}
