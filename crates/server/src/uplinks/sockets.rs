//! The sockets uplink: ordinary host sockets, made without privilege.

use crate::state::Protocol;
use netweir_control::{Settings, Uplink};
use netweir_flow::names::DNS_PORT;
use netweir_sys::datagram::UDP_GRO;
use netweir_sys::{Errno, Fd, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// Asked for; the host's `rmem_max` and `wmem_max` may give less.
const DATAGRAM_BUFFER: i32 = 1 << 20;

/// The options of every TCP socket that carries a stream. Accepted sockets inherit them.
pub fn prepare_stream(socket: Fd) -> Result<()> {
    // The sender has already decided when its bytes should leave.
    socket.enable(libc::SOL_TCP, libc::TCP_NODELAY)?;
    // Otherwise the kernel drops an urgent byte when a second one comes.
    socket.enable(libc::SOL_SOCKET, libc::SO_OOBINLINE)?;
    // If the whole server dies, a cut stream must not look complete.
    socket.reset_on_close(true)
}

pub fn unspecified(v6: bool) -> IpAddr {
    if v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

#[derive(Default)]
pub struct Sockets {
    pins: Uplink,
    link_index: u32,
    /// We may have privileges that the guest's user lacks.
    lowest_port: u32,
}

impl Sockets {
    pub fn new(settings: &Settings, lowest_port: u32) -> Sockets {
        Sockets { pins: settings.uplink.clone(), link_index: settings.link_index, lowest_port }
    }

    pub fn is_pinned(&self) -> bool {
        self.pins.is_pinned()
    }

    /// Where traffic for `remote` really goes, if `--dns` sends it elsewhere.
    pub fn redirect(&self, remote: SocketAddr) -> Option<SocketAddr> {
        let resolver = self.pins.dns.filter(|&resolver| remote.port() == DNS_PORT && resolver != remote.ip())?;
        Some((resolver, DNS_PORT).into())
    }

    /// An address as a host socket of the given family needs it.
    pub fn spell(&self, v6: bool, address: SocketAddr) -> SocketAddr {
        match address.ip() {
            IpAddr::V4(ip) if v6 => (ip.to_ipv6_mapped(), address.port()).into(),
            IpAddr::V4(_) => address,
            IpAddr::V6(ip) => {
                let on_link = ip.is_unicast_link_local() || (ip.is_multicast() && ip.segments()[0] & 0xf <= 2);
                SocketAddrV6::new(ip, address.port(), 0, if on_link { self.link_index } else { 0 }).into()
            }
        }
    }

    /// What "any address" means under `--source`. The other IP version gets only the loopback.
    pub fn narrow(&self, ip: IpAddr, dual: bool) -> IpAddr {
        match self.pins.source {
            Some(source) if ip.is_unspecified() && (dual || source.is_ipv6() == ip.is_ipv6()) => source,
            Some(_) if ip.is_unspecified() && ip.is_ipv6() => Ipv6Addr::LOCALHOST.into(),
            Some(_) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
            _ => ip,
        }
    }

    pub fn bind(&self, socket: Fd, v6: bool, address: SocketAddr) -> Result<()> {
        if (1..self.lowest_port).contains(&address.port().into()) {
            return Err(Errno::ACCESS);
        }
        socket.bind(self.spell(v6, address))
    }

    /// Prepares a blank socket, which `setup` finishes; on failure it is closed. Unless it is
    /// only for the host itself, it is tied to `--interface`.
    pub fn prepare(
        &self,
        socket: Fd,
        protocol: Protocol,
        v6: bool,
        local: bool,
        setup: impl FnOnce(Fd) -> Result<()>,
    ) -> Result<Fd> {
        let prepared = if protocol == Protocol::TCP { prepare_stream(socket) } else { prepare_datagrams(socket, v6) };
        let tied = prepared.and_then(|()| match &self.pins.interface {
            Some(name) if !local => socket.set(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.as_bytes()),
            _ => Ok(()),
        });
        tied.and_then(|()| setup(socket)).map(|()| socket).inspect_err(|_| socket.close())
    }

    /// Ties a socket that is to be handed over to `--source` and `--interface`, and sets nothing else.
    pub fn pin(&self, socket: Fd, v6: bool, target: IpAddr) -> Result<()> {
        if let Some(name) = &self.pins.interface {
            socket.set(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.as_bytes())?;
        }
        if self.pins.source.is_some() {
            socket.enable(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT)?;
            socket.bind(self.spell(v6, (self.narrow(unspecified(target.is_ipv6()), false), 0).into()))?;
        }
        Ok(())
    }

    /// A TCP socket that is ready to connect to `target`.
    pub fn outgoing(&self, blank: Fd, target: SocketAddr, local: bool) -> Result<Fd> {
        self.prepare(blank, Protocol::TCP, target.is_ipv6(), local, |socket| {
            if local || self.pins.source.is_none() {
                return Ok(());
            }
            socket.enable(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT)?;
            let source = self.narrow(unspecified(target.is_ipv6()), false);
            socket.bind(self.spell(target.is_ipv6(), (source, 0).into()))
        })
    }
}

/// The type and protocol of the host socket that carries a protocol.
pub fn kind_of(protocol: Protocol, v6: bool) -> (i32, i32) {
    match protocol {
        Protocol::TCP => (libc::SOCK_STREAM, 0),
        Protocol::UDP => (libc::SOCK_DGRAM, 0),
        _ => (libc::SOCK_DGRAM, if v6 { libc::IPPROTO_ICMPV6 } else { libc::IPPROTO_ICMP }),
    }
}

fn prepare_datagrams(socket: Fd, v6: bool) -> Result<()> {
    if v6 {
        for option in [libc::IPV6_RECVERR, libc::IPV6_RECVPKTINFO, libc::IPV6_RECVHOPLIMIT, libc::IPV6_RECVTCLASS] {
            socket.enable(libc::SOL_IPV6, option)?;
        }
    }
    // An IPv6 socket needs these for mapped addresses. Ping sockets refuse some.
    for option in [libc::IP_RECVERR, libc::IP_PKTINFO, libc::IP_RECVTTL, libc::IP_RECVTOS] {
        let _ = socket.enable(libc::SOL_IP, option);
    }
    let _ = socket.enable(libc::SOL_UDP, UDP_GRO);
    // The guest's kernel has already checked that its socket may broadcast.
    socket.enable(libc::SOL_SOCKET, libc::SO_BROADCAST)?;
    socket.set(libc::SOL_SOCKET, libc::SO_RCVBUF, &DATAGRAM_BUFFER)?;
    socket.set(libc::SOL_SOCKET, libc::SO_SNDBUF, &DATAGRAM_BUFFER)
}
