//! Opening and closing published ports.

use super::Controller;
use crate::guests::command::describe;
use crate::orders::{self, Order};
use crate::state::GuestId;
use crate::uplinks::unspecified;
use netweir_control::protocol::Forward;
use netweir_control::{Publish, Transport};
use netweir_sys::Errno;
use std::net::SocketAddr;

impl Controller {
    /// Each of the host's addresses and ports, with the guest's port.
    fn spread(&self, whose: GuestId, ports: Publish) -> Result<Vec<(SocketAddr, u16)>, String> {
        let (settings, count) = (&self.visitors[&whose].settings, ports.count);
        let fits = |first: u16| first != 0 && count != 0 && first.checked_add(count - 1).is_some();
        if !fits(ports.host) || !fits(ports.guest) || ports.protocol == Transport::Icmp {
            return Err("only TCP and UDP ports from 1 to 65535 can be published".into());
        }
        if settings.layout().is_some_and(|layout| layout.off.contains(&ports.protocol)) {
            let (port, protocol) = (ports.host, ports.protocol);
            return Err(format!(
                "cannot publish port {port}/{protocol} under --no-{protocol}; leave out one or the other"
            ));
        }
        let mut addresses =
            ports.address.or(settings.uplink.source).map_or([false, true].map(unspecified).into(), |ip| vec![ip]);
        addresses.retain(|ip| settings.layout().is_none_or(|layout| layout.network(ip.is_ipv6()).is_some()));
        if addresses.is_empty() {
            return Err(format!(
                "cannot publish port {}: the guest lacks that IP version; turn it on, or name another address",
                ports.host
            ));
        }
        let at = |offset| addresses.iter().map(move |&ip| ((ip, ports.host + offset).into(), ports.guest + offset));
        Ok((0..count).flat_map(at).collect())
    }

    pub(super) fn publish(&self, guest: GuestId, Forward { ports, to, lenient }: Forward) -> Result<(), String> {
        let protocol = ports.protocol;
        // For pasta and passt, -p is a capture.
        let flag = if self.visitors[&guest].settings.layout().is_some() { "--publish" } else { "-p" };
        for (host, port) in self.spread(guest, ports)? {
            let ip = to.filter(|to| to.is_ipv6() == host.is_ipv6()).unwrap_or(unspecified(host.is_ipv6()));
            let why = match orders::give(&Order::Publish { guest, protocol, host, to: (ip, port).into() }) {
                Ok(_) => continue,
                Err(Errno::AFNOSUPPORT) if ports.address.is_none() => continue,
                Err(Errno::ACCESS | Errno::ADDRINUSE) if lenient => continue,
                Err(Errno::ACCESS) => {
                    format!("it needs privilege; use {flag} {}:{port}", host.port().saturating_add(8000))
                }
                Err(Errno::ADDRINUSE) => {
                    format!("{}; stop its user (`ss -lntup`), or choose another port", Publish::BUSY)
                }
                Err(Errno::ADDRNOTAVAIL) => format!("this host has no address {}; `ip address` lists them", host.ip()),
                Err(Errno::MFILE | Errno::NOBUFS) => {
                    "the limit on open files is too low; publish fewer ports, or raise `ulimit -Hn`".into()
                }
                Err(errno) => describe(errno),
            };
            return Err(format!("cannot publish port {}/{protocol}: {why}", host.port()));
        }
        Ok(())
    }

    pub(super) fn unpublish(&self, guest: GuestId, ports: Publish) -> Result<(), String> {
        let close =
            |(host, port)| orders::give(&Order::Unpublish { guest, protocol: ports.protocol, host, port }).map(drop);
        self.spread(guest, ports)?.into_iter().try_for_each(close).map_err(describe)
    }
}
