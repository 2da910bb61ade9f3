//! The headers of a known UDP conversation, made once and patched for each frame.

use crate::build::{self, checksum, length};
use crate::{Device, ETHERNET_HEADER, Ip, OFFLOAD_HEADER, UDP_HEADER};

const IP_START: usize = OFFLOAD_HEADER + ETHERNET_HEADER;
const NEEDS_CHECKSUM: u8 = 1;
const SEGMENT_UDP: u8 = 5;

#[derive(Clone, Copy)]
pub struct Template {
    bytes: [u8; IP_START + 40 + UDP_HEADER],
    udp_start: usize,
    /// The folded sum of the pseudo-header without its length.
    pseudo_sum: u16,
}

impl Template {
    pub fn new(device: Device, ip: &Ip, source: u16, destination: u16) -> Template {
        let mut headers = build::headers(device, ip, 0, None);
        let udp_start = headers.len();
        headers.extend(build::udp(source, destination, &[]));
        let mut bytes = [0; IP_START + 40 + UDP_HEADER];
        bytes[..headers.len()].copy_from_slice(&headers);
        // The guest's kernel trusts a checksum that is left to the device, and never computes it.
        bytes[0] = NEEDS_CHECKSUM;
        bytes[2..4].copy_from_slice(&native(headers.len() - OFFLOAD_HEADER));
        bytes[6..8].copy_from_slice(&native(udp_start - OFFLOAD_HEADER));
        bytes[8..10].copy_from_slice(&native(6));
        let pseudo_sum = !u16::from_be_bytes(checksum(&[&build::pseudo_header(ip, 0)]));
        Template { bytes, udp_start, pseudo_sum }
    }

    pub fn addressed_to(mut self, mac: Option<[u8; 6]>) -> Template {
        mac.into_iter().for_each(|mac| build::readdress(&mut self.bytes, mac));
        self
    }

    /// The link's filter passes over the worker's own frames.
    pub fn sent_by_guest(mut self) -> Template {
        self.bytes[OFFLOAD_HEADER..][..12].copy_from_slice([crate::LINK_ADDRESS; 2].as_flattened());
        self
    }

    /// The headers for `size` bytes: one datagram, or several of `segment` bytes each.
    pub fn fill(mut self, size: usize, segment: Option<u16>, ttl: u8, tos: u8) -> Template {
        let size = UDP_HEADER + size;
        if let Some(segment) = segment {
            self.bytes[1] = SEGMENT_UDP;
            self.bytes[4..6].copy_from_slice(&segment.to_ne_bytes());
        }
        let (ip, udp) = self.bytes[IP_START..].split_at_mut(self.udp_start - IP_START);
        if ip.len() == 20 {
            (ip[1], ip[8], ip[10], ip[11]) = (tos, ttl, 0, 0);
            ip[2..4].copy_from_slice(&length(20 + size));
            let sum = checksum(&[ip]);
            ip[10..12].copy_from_slice(&sum);
        } else {
            (ip[0], ip[1], ip[7]) = (0x60 | tos >> 4, tos << 4, ttl);
            ip[4..6].copy_from_slice(&length(size));
        }
        udp[4..6].copy_from_slice(&length(size));
        let (sum, carry) = self.pseudo_sum.overflowing_add(u16::from_be_bytes(length(size)));
        udp[6..8].copy_from_slice(&(sum + u16::from(carry)).to_be_bytes());
        self
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.udp_start + UDP_HEADER]
    }
}

fn native(size: usize) -> [u8; 2] {
    u16::from_be_bytes(length(size)).to_ne_bytes()
}
