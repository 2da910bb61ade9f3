//! Packets, and what the host says of them. `Address` and `Info` have the interface's layouts.

use crate::{Time, host};
use std::hash::{Hash, Hasher};
use std::mem::ManuallyDrop;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;

/// Bytes that stay with the host: an IP packet, or a port service's payload. Dropping it drops the packet.
#[derive(Debug)]
#[repr(transparent)]
pub struct Packet(NonZeroU32);

impl Packet {
    /// A payload of zeroes, for a port service. It came from nowhere, so [`send`](Self::send) cannot take it.
    pub fn new(size: usize) -> Self {
        Self::made(host::create(size))
    }

    #[inline]
    pub fn size(&self) -> usize {
        host::size(self.number())
    }

    #[inline]
    pub fn describe(&self) -> Info {
        host::describe(self.number())
    }

    /// Fills `out` as far as the packet goes, and returns that part.
    #[inline]
    pub fn read<'a>(&self, offset: usize, out: &'a mut [u8]) -> &'a mut [u8] {
        let size = host::read(self.number(), offset, out);
        &mut out[..size]
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.size()];
        self.read(0, &mut bytes);
        bytes
    }

    /// The bytes must fit.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        host::write(self.number(), offset, bytes);
    }

    /// Cuts its end, or adds zeroes; 65535 bytes at most.
    #[inline]
    pub fn resize(&mut self, size: usize) {
        host::resize(self.number(), size);
    }

    /// Replaces all its bytes.
    pub fn set(&mut self, bytes: &[u8]) {
        self.resize(bytes.len());
        self.write(0, bytes);
    }

    /// Sets an IP packet's lengths and checksums now. The host does it anyway when a changed packet leaves.
    pub fn seal(&mut self) {
        host::seal(self.number());
    }

    /// One that goes back with this payload, after the headers that it needs.
    pub fn answer(&self, payload: &[u8]) -> Self {
        let mut answer = Self::made(host::answer(self.number(), payload.len()));
        answer.write(answer.size() - payload.len(), payload);
        answer
    }

    /// A packet service lets it go on its way. A port service sends it to where it came from.
    #[inline]
    pub fn send(self) {
        host::send(self.give_up());
    }

    /// A UDP service sends it from its port.
    #[inline]
    pub fn send_to(self, address: &Address) {
        host::send_to(self.give_up(), address);
    }

    /// Hands it to [`Work::work`](crate::Work::work), or from there to [`Work::resume`](crate::Work::resume).
    /// It comes back if 256 are waiting.
    pub fn defer(self) -> Result<(), Self> {
        if host::defer(self.number()) == 0 {
            return Err(self);
        }
        self.give_up();
        Ok(())
    }

    #[inline]
    fn made(number: u32) -> Self {
        Self(NonZeroU32::new(number).expect("the host makes a packet or ends the plug-in"))
    }

    #[inline]
    pub(crate) fn number(&self) -> u32 {
        self.0.get()
    }

    #[inline]
    pub(crate) fn give_up(self) -> u32 {
        ManuallyDrop::new(self).number()
    }
}

impl Clone for Packet {
    /// One that is the same, and goes the same way.
    #[inline]
    fn clone(&self) -> Self {
        Self::made(host::copy(self.number()))
    }
}

impl Drop for Packet {
    #[inline]
    fn drop(&mut self) {
        host::drop(self.number());
    }
}

/// Cast it to `usize` to index a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Direction {
    /// From the guest.
    Up,
    Down,
}

/// An IP address and a port. It converts to and from `SocketAddr`.
#[derive(Clone, Copy, Debug, Default, Eq)]
#[repr(C)]
pub struct Address {
    ip: [u8; 16],
    pub port: u16,
    zero: u16,
}

impl Address {
    /// Reads `192.0.2.2:9000` or `[2001:db8::2]:9000`.
    pub fn parse(text: &str) -> Option<Self> {
        host::parse_address(text)
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.ip).to_canonical()
    }
}

// The derived comparison would be a loop over bytes.
impl PartialEq for Address {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.port == other.port && u128::from_ne_bytes(self.ip) == u128::from_ne_bytes(other.ip)
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.ip, self.port).hash(state);
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port(), zero: 0 }
    }
}

impl From<Address> for SocketAddr {
    fn from(address: Address) -> Self {
        Self::new(address.ip(), address.port)
    }
}

/// What the host knows of a packet.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Info {
    pub source: Address,
    pub destination: Address,
    /// When it came.
    pub time: Time,
    /// Of its protocol, addresses and ports.
    pub hash: u32,
    pub size: u32,
    /// Where its TCP, UDP or ICMP header starts; zero for a port service.
    pub transport: u16,
    /// Where its payload starts; zero for a port service.
    pub payload: u16,
    pub protocol: u8,
    /// 4 or 6.
    pub version: u8,
    pub direction: Direction,
    /// Its TOS or traffic class; zero for a port service.
    pub tos: u8,
}

impl Info {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
}
