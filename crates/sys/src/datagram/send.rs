//! `sendmmsg`.

use super::{CONTROL_HEADER, Control, UDP_SEGMENT, WORD, blank_header};
use crate::address::RawAddress;
use crate::fd::check;
use crate::{Errno, Fd};
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};

/// Where and how one message is sent. The default suits a bound packet socket.
#[derive(Clone, Copy, Default)]
pub struct Envelope {
    pub to: Option<SocketAddr>,
    pub from: Option<IpAddr>,
    pub ttl: Option<u8>,
    pub tos: u8,
    /// Has the kernel cut the message into datagrams of this size.
    pub segment: Option<u16>,
}

/// Messages for one socket, each gathered from borrowed parts.
#[derive(Default)]
pub struct Outbox<'a> {
    parts: Vec<IoSlice<'a>>,
    messages: Vec<Message>,
}

struct Message {
    parts: std::ops::Range<usize>,
    to: Option<RawAddress>,
    control: Control,
    control_size: usize,
}

impl Message {
    fn attach(&mut self, level: i32, name: i32, value: &[u8]) {
        let size = CONTROL_HEADER + value.len();
        let entry = &mut self.control.0[self.control_size..][..size];
        entry[..WORD].copy_from_slice(&size.to_ne_bytes());
        entry[WORD..WORD + 4].copy_from_slice(&level.to_ne_bytes());
        entry[WORD + 4..WORD + 8].copy_from_slice(&name.to_ne_bytes());
        entry[CONTROL_HEADER..].copy_from_slice(value);
        self.control_size += size.next_multiple_of(WORD);
    }
}

impl<'a> Outbox<'a> {
    pub fn push(&mut self, envelope: &Envelope, parts: impl IntoIterator<Item = &'a [u8]>) {
        let first = self.parts.len();
        self.parts.extend(parts.into_iter().map(IoSlice::new));
        let mut message = Message {
            parts: first..self.parts.len(),
            to: envelope.to.map(RawAddress::new),
            control: Control([0; 256]),
            control_size: 0,
        };
        let (level, ttl, tos) = match envelope.to.map(|to| to.ip().to_canonical()) {
            Some(IpAddr::V6(_)) => (libc::SOL_IPV6, libc::IPV6_HOPLIMIT, libc::IPV6_TCLASS),
            _ => (libc::SOL_IP, libc::IP_TTL, libc::IP_TOS),
        };
        if let Some(value) = envelope.ttl {
            message.attach(level, ttl, &i32::from(value).to_ne_bytes());
        }
        if envelope.tos != 0 {
            message.attach(level, tos, &i32::from(envelope.tos).to_ne_bytes());
        }
        if let Some(size) = envelope.segment {
            message.attach(libc::SOL_UDP, UDP_SEGMENT, &size.to_ne_bytes());
        }
        let mut info = [0; 20];
        match envelope.from {
            Some(IpAddr::V4(ip)) => {
                info[4..8].copy_from_slice(&ip.octets());
                message.attach(libc::SOL_IP, libc::IP_PKTINFO, &info[..12]);
            }
            Some(IpAddr::V6(ip)) => {
                info[..16].copy_from_slice(&ip.octets());
                message.attach(libc::SOL_IPV6, libc::IPV6_PKTINFO, &info);
            }
            None => {}
        }
        self.messages.push(message);
    }

    /// Sends everything, in order. `failed` learns of each message that did not go.
    pub fn send(mut self, socket: Fd, mut failed: impl FnMut(usize, Errno)) {
        let parts = self.parts.as_mut_ptr();
        let mut headers: Vec<_> = (self.messages.iter_mut())
            .map(|message| {
                let mut entry = blank_header();
                let header = &mut entry.msg_hdr;
                header.msg_iov = parts.wrapping_add(message.parts.start).cast();
                header.msg_iovlen = message.parts.len() as _;
                if let Some(to) = &mut message.to {
                    header.msg_name = std::ptr::from_mut(to).cast();
                    header.msg_namelen = RawAddress::SIZE;
                }
                header.msg_control = (&raw mut message.control).cast();
                header.msg_controllen = message.control_size as _;
                entry
            })
            .collect();
        let mut done = 0;
        while done < headers.len() {
            let rest = &mut headers[done..];
            // SAFETY: the headers point into `self`, which is not touched meanwhile;
            // `IoSlice` has the layout of `iovec`.
            match check(unsafe {
                libc::sendmmsg(socket.0, rest.as_mut_ptr(), rest.len() as u32, libc::MSG_DONTWAIT as _)
            }) {
                Ok(sent) => done += sent.max(1),
                Err(errno) => {
                    failed(done, errno);
                    done += 1;
                }
            }
        }
    }
}
