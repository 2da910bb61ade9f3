//! The sockets uplink: ordinary host sockets, made without privilege.

use crate::state::Protocol;
use netweir_control::link::{Layout, localhost};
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
    layout: Layout,
    /// The host's first.
    pub resolver: Option<IpAddr>,
    link_index: u32,
    /// We may have privileges that the guest's user lacks.
    lowest_port: u32,
}

impl Sockets {
    pub fn new(settings: &Settings, lowest_port: u32) -> Sockets {
        let layout = settings.layout().cloned().unwrap_or_default();
        Sockets { pins: settings.uplink.clone(), layout, resolver: None, link_index: settings.link_index, lowest_port }
    }

    pub fn is_pinned(&self) -> bool {
        self.pins.is_pinned() || self.has_own_way_out()
    }

    pub fn has_own_way_out(&self) -> bool {
        self.layout.networks.iter().any(|it| it.source.is_some() || it.interface.is_some())
    }

    /// Where lookups for `remote` really go, if `--dns` or a forwarder sends them elsewhere.
    pub fn redirect(&self, remote: SocketAddr) -> Option<SocketAddr> {
        let forwarded =
            || self.layout.forwarding(remote).map(|it| it.resolver.or(self.resolver).unwrap_or(localhost(false)));
        let resolver = self
            .pins
            .dns
            .or_else(forwarded)
            .filter(|&resolver| remote.port() == DNS_PORT && resolver != remote.ip())?;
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
            Some(_) if ip.is_unspecified() => localhost(ip.is_ipv6()),
            _ => ip,
        }
    }

    /// The address that the guest's traffic leaves from.
    pub fn source(&self, v6: bool) -> IpAddr {
        self.layout.network(v6).and_then(|it| it.source).unwrap_or_else(|| self.narrow(unspecified(v6), false))
    }

    /// Ties a socket that the guest sends by to its layout's interface.
    pub fn lead_out(&self, socket: Fd, v6: bool) -> Result<()> {
        tie(socket, self.layout.network(v6).and_then(|it| it.interface.as_deref()))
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
        let tied = prepared.and_then(|()| tie(socket, self.pins.interface.as_deref().filter(|_| !local)));
        tied.and_then(|()| setup(socket)).map(|()| socket).inspect_err(|_| socket.close())
    }

    /// Ties a socket that is to be handed over to `--source` and `--interface`, and sets nothing else.
    pub fn pin(&self, socket: Fd, v6: bool, target: IpAddr) -> Result<()> {
        tie(socket, self.pins.interface.as_deref()).and_then(|()| self.leave_from_source(socket, v6, target))
    }

    fn leave_from_source(&self, socket: Fd, v6: bool, target: IpAddr) -> Result<()> {
        let source = self.source(target.is_ipv6());
        if source.is_unspecified() {
            return Ok(());
        }
        socket.enable(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT)?;
        socket.bind(self.spell(v6, (source, 0).into()))
    }

    /// A TCP socket that is ready to connect to `target`.
    pub fn outgoing(&self, blank: Fd, target: SocketAddr, local: bool) -> Result<Fd> {
        let v6 = target.is_ipv6();
        self.prepare(blank, Protocol::TCP, v6, local, |socket| {
            if local {
                Ok(())
            } else {
                self.lead_out(socket, v6).and_then(|()| self.leave_from_source(socket, v6, target.ip()))
            }
        })
    }
}

fn tie(socket: Fd, interface: Option<&str>) -> Result<()> {
    interface.map_or(Ok(()), |name| socket.set(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.as_bytes()))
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
