//! `recvmmsg`.

use super::{CONTROL_HEADER, Control, UDP_GRO, WORD, blank_header};
use crate::address::{self, RawAddress};
use crate::fd::check;
use crate::{Fd, Result};
use std::net::{IpAddr, SocketAddr};

/// The largest frame with its headers, plus an odd number of cache lines so
/// that the starts of the slots do not compete for one cache set.
const SLOT: usize = 65536 + 25 * 64;

/// Buffers for one batch. Only the pages that data reaches cost memory.
#[derive(Default)]
pub struct Inbox {
    data: Vec<u8>,
    slots: Vec<Slot>,
    headers: Vec<libc::mmsghdr>,
}

#[derive(Clone, Copy)]
struct Slot {
    part: libc::iovec,
    peer: RawAddress,
    control: Control,
}

/// One message, which stands for several datagrams if `segment` is set.
#[derive(Clone, Copy, Default)]
pub struct Received<'a> {
    pub data: &'a [u8],
    pub peer: Option<SocketAddr>,
    /// Our address that it was sent to.
    pub local: Option<IpAddr>,
    pub ttl: Option<u8>,
    pub tos: u8,
    pub segment: Option<u16>,
    pub error: Option<NetworkError>,
}

/// An ICMP error from a socket's error queue.
#[derive(Clone, Copy)]
pub struct NetworkError {
    pub kind: u8,
    pub code: u8,
    pub info: u32,
    pub sender: IpAddr,
}

impl Inbox {
    /// Reads up to `most` messages and returns how many came.
    pub fn receive(&mut self, socket: Fd, most: usize, flags: i32) -> Result<usize> {
        if self.slots.len() < most || self.data.len() < most * SLOT {
            let part = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: SLOT };
            self.data = vec![0; most * SLOT];
            self.slots = vec![Slot { part, peer: RawAddress::default(), control: Control([0; 256]) }; most];
            self.headers = vec![blank_header(); most];
        }
        for ((header, slot), data) in self.headers.iter_mut().zip(&mut self.slots).zip(self.data.chunks_exact_mut(SLOT))
        {
            slot.part.iov_base = data.as_mut_ptr().cast();
            let header = &mut header.msg_hdr;
            header.msg_iov = &raw mut slot.part;
            header.msg_iovlen = 1;
            header.msg_name = (&raw mut slot.peer).cast();
            header.msg_namelen = RawAddress::SIZE;
            header.msg_control = (&raw mut slot.control).cast();
            header.msg_controllen = size_of::<Control>() as _;
        }
        let (headers, flags) = (self.headers.as_mut_ptr(), flags | libc::MSG_DONTWAIT);
        // SAFETY: there are at least `most` headers, each just pointed at buffers of the stated sizes.
        check(unsafe { libc::recvmmsg(socket.0, headers, most as u32, flags as _, std::ptr::null_mut()) })
    }

    pub fn data(&self, index: usize) -> &[u8] {
        &self.data[self.range(index)]
    }

    /// Where a message lies in the arena.
    pub fn range(&self, index: usize) -> std::ops::Range<usize> {
        index * SLOT..index * SLOT + SLOT.min(self.headers[index].msg_len as usize)
    }

    /// The buffers of all messages, to be lent and put back.
    pub fn arena(&mut self) -> &mut Vec<u8> {
        &mut self.data
    }

    pub fn message(&self, index: usize) -> Received<'_> {
        let slot = &self.slots[index];
        let mut message = Received { data: self.data(index), peer: slot.peer.get(), ..Received::default() };
        let mut rest = &slot.control.0[..self.headers[index].msg_hdr.msg_controllen as _];
        while let Some(size) = rest.first_chunk().map(|bytes| usize::from_ne_bytes(*bytes)) {
            let Some(value) = rest.get(CONTROL_HEADER..size) else { break };
            if let (Some(level), Some(name)) = (int(rest, WORD), int(rest, WORD + 4)) {
                message.note(level, name, value);
            }
            rest = rest.get(size.next_multiple_of(WORD)..).unwrap_or_default();
        }
        message
    }
}

fn int(bytes: &[u8], at: usize) -> Option<i32> {
    Some(i32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl Received<'_> {
    fn note(&mut self, level: i32, name: i32, value: &[u8]) -> Option<()> {
        use libc::{SOL_IP, SOL_IPV6, SOL_UDP};
        match (level, name) {
            // `ipi_spec_dst`: for a broadcast, the address to answer from.
            (SOL_IP, libc::IP_PKTINFO) => self.local = Some(IpAddr::from(*value.get(4..)?.first_chunk::<4>()?)),
            (SOL_IPV6, libc::IPV6_PKTINFO) if self.local.is_none() => {
                self.local = Some(IpAddr::from(*value.first_chunk::<16>()?).to_canonical());
            }
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => self.ttl = Some(int(value, 0)? as u8),
            (SOL_IP, libc::IP_TOS) => self.tos = *value.first()?,
            (SOL_IPV6, libc::IPV6_TCLASS) => self.tos = int(value, 0)? as u8,
            (SOL_UDP, UDP_GRO) => self.segment = Some(int(value, 0)? as u16),
            (SOL_IP, libc::IP_RECVERR) | (SOL_IPV6, libc::IPV6_RECVERR) => {
                // `struct sock_extended_err`, then the sender, which a local error lacks.
                let [_, _, _, _, origin, kind, code] = *value.first_chunk()?;
                if origin == libc::SO_EE_ORIGIN_ICMP || origin == libc::SO_EE_ORIGIN_ICMP6 {
                    let sender = address::parse(value.get(16..)?)?.ip().to_canonical();
                    self.error = Some(NetworkError { kind, code, info: int(value, 8)? as u32, sender });
                }
            }
            _ => {}
        }
        Some(())
    }
}
