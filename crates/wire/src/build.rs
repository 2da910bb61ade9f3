//! Frames built whole, with full checksums. For all but bulk datagrams, which use a template.

use crate::{
    Device, ETHERNET_HEADER, Fragment, Ip, LINK_ADDRESS, OFFLOAD_HEADER, TCP, UDP, UDP_HEADER, WORKER_ADDRESS, icmp,
};
use etherparse::checksum::Sum16BitWords;
use std::net::{IpAddr, SocketAddr};

/// A length as a header holds it. Payloads come from sockets, so they fit.
pub fn length(size: usize) -> [u8; 2] {
    u16::try_from(size).unwrap_or(u16::MAX).to_be_bytes()
}

fn push_address(out: &mut Vec<u8>, address: IpAddr) {
    match address {
        IpAddr::V4(v4) => out.extend(v4.octets()),
        IpAddr::V6(v6) => out.extend(v6.octets()),
    }
}

/// The Internet checksum, ready to be stored.
pub fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let sum = parts.iter().fold(Sum16BitWords::new(), |sum, part| sum.add_slice(part));
    sum.ones_complement().to_ne_bytes()
}

pub(crate) fn pseudo_header(ip: &Ip, size: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(36);
    push_address(&mut out, ip.source);
    push_address(&mut out, ip.destination);
    out.extend([0, ip.protocol]);
    out.extend(length(size));
    out
}

/// Fills in the checksum of a TCP, UDP or ICMP message.
pub fn seal(ip: &Ip, message: &mut [u8]) {
    let at = match ip.protocol {
        TCP => 16,
        UDP => 6,
        _ => 2,
    };
    let pseudo = if ip.protocol == icmp::V4 { Vec::new() } else { pseudo_header(ip, message.len()) };
    if message.len() >= at + 2 {
        message[at..at + 2].fill(0);
        let sum = checksum(&[&pseudo, message]);
        // To UDP, zero means "no checksum".
        message[at..at + 2].copy_from_slice(&if sum == [0; 2] && ip.protocol == UDP { [0xff; 2] } else { sum });
    }
}

/// Appends the IP header for a payload of `size` bytes.
pub fn push_ip_header(out: &mut Vec<u8>, ip: &Ip, size: usize, fragment: Option<Fragment>) {
    let start = out.len();
    let Fragment { id, offset, more } = fragment.unwrap_or(Fragment { id: 0, offset: 0, more: false });
    if ip.source.is_ipv4() {
        out.extend([0x45, ip.tos]);
        out.extend(length(20 + size));
        out.extend(&id.to_be_bytes()[2..]);
        out.extend(length((offset / 8) | (usize::from(more) << 13)));
        out.extend([ip.ttl, ip.protocol, 0, 0]);
    } else {
        out.extend([0x60 | ip.tos >> 4, ip.tos << 4, 0, 0]);
        out.extend(length(if fragment.is_some() { size + 8 } else { size }));
        out.extend([if fragment.is_some() { 44 } else { ip.protocol }, ip.ttl]);
    }
    push_address(out, ip.source);
    push_address(out, ip.destination);
    if ip.source.is_ipv4() {
        let sum = checksum(&[&out[start..]]);
        out[start + 10..start + 12].copy_from_slice(&sum);
    } else if fragment.is_some() {
        out.extend([ip.protocol, 0]);
        out.extend(length(offset | usize::from(more)));
        out.extend(id.to_be_bytes());
    }
}

/// A frame up to the end of its IP header, with no offloads.
pub(crate) fn headers(device: Device, ip: &Ip, size: usize, fragment: Option<Fragment>) -> Vec<u8> {
    let mut out = Vec::with_capacity(OFFLOAD_HEADER + ETHERNET_HEADER + 48 + size);
    out.extend([0; OFFLOAD_HEADER]);
    out.extend(if device == Device::Link { LINK_ADDRESS } else { [0; 6] });
    out.extend(WORKER_ADDRESS);
    out.extend(if ip.source.is_ipv4() { [8, 0] } else { [0x86, 0xdd] });
    push_ip_header(&mut out, ip, size, fragment);
    out
}

/// The frames that carry one TCP, UDP or ICMP message: one, or fragments numbered `id`.
pub fn frames(device: Device, ip: &Ip, message: Vec<u8>, id: u32) -> Vec<Vec<u8>> {
    frames_within(device.mtu(), device, ip, message, id)
}

/// As [`frames`], for a link with this MTU.
pub fn frames_within(mtu: usize, device: Device, ip: &Ip, mut message: Vec<u8>, id: u32) -> Vec<Vec<u8>> {
    seal(ip, &mut message);
    let frame = |part: &[u8], fragment| {
        let mut frame = headers(device, ip, part.len(), fragment);
        frame.extend(part);
        frame
    };
    let room = mtu.max(68) - ip.header_size();
    if message.len() <= room {
        return vec![frame(&message, None)];
    }
    let step = (if ip.source.is_ipv4() { room } else { room - 8 }) & !7;
    let pieces = message.chunks(step).zip((0..).step_by(step));
    pieces
        .map(|(part, offset)| frame(part, Some(Fragment { id, offset, more: offset + step < message.len() })))
        .collect()
}

/// Sends a frame, which has its offload header, to another hardware address.
pub fn readdress(frame: &mut [u8], mac: [u8; 6]) {
    frame[OFFLOAD_HEADER..][..6].copy_from_slice(&mac);
}

pub fn udp(source: u16, destination: u16, data: &[u8]) -> Vec<u8> {
    [&source.to_be_bytes(), &destination.to_be_bytes(), &length(UDP_HEADER + data.len()), &[0; 2], data].concat()
}

/// The segment with which `remote` refuses the SYN numbered `sequence`.
pub fn refusal(remote: SocketAddr, guest: SocketAddr, sequence: u32) -> Vec<u8> {
    let mut header = etherparse::TcpHeader::new(remote.port(), guest.port(), 0, 0);
    header.acknowledgment_number = sequence.wrapping_add(1);
    (header.rst, header.ack) = (true, true);
    header.to_bytes().to_vec()
}

/// The segment that resets a connection whose receiver expects `sequence`.
pub fn reset(source: u16, destination: u16, sequence: u32) -> Vec<u8> {
    let mut header = etherparse::TcpHeader::new(source, destination, sequence, 0);
    header.rst = true;
    header.to_bytes().to_vec()
}

/// A SYN without options.
pub fn syn(source: u16, destination: u16, sequence: u32) -> Vec<u8> {
    let mut header = etherparse::TcpHeader::new(source, destination, sequence, u16::MAX);
    header.syn = true;
    header.to_bytes().to_vec()
}

/// One message in one frame, however large, with no offload header: as filters and captures see it.
pub fn whole(ip: &Ip, mut message: Vec<u8>) -> Vec<u8> {
    seal(ip, &mut message);
    let mut frame = headers(Device::Link, ip, message.len(), None);
    frame.drain(..OFFLOAD_HEADER);
    frame.extend(message);
    frame
}
