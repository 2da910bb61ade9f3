//! Which host socket a guest's datagram leaves by. One port of the guest's is one port of
//! the host's, whoever the peer, and anyone may answer it, as natively.

use super::guests::Served;
use super::ports::NewPort;
use super::timers::Timer;
use super::{Notice, Worker};
use crate::socket_table;
use crate::state::{GuestId, HostKey, Origin, Port, Protocol};
use crate::uplinks::{kind_of, unspecified};
use netweir_flow::Endpoint;
use netweir_sys::{Errno, Fd, Result};
use netweir_tree::SECOND;
use rustc_hash::{FxHashMap, FxHashSet};

/// A UDP mapping lasts as long as the guest's socket. We look for that this long after its last use.
const GRACE: u64 = 2 * SECOND;
/// For a socket that we may not see: one in a machine, or behind a container's bridge.
const UNSEEN_LIFETIME: u64 = 180 * SECOND;
const UNSEEN_LOOKUP_LIFETIME: u64 = 30 * SECOND;
/// Ping sockets are not listed anywhere, so their mappings time out.
const PING_LIFETIME: u64 = 30 * SECOND;

impl Worker {
    /// The port for datagrams from `guest` to `remote`, made if need be.
    pub(super) fn port_for(
        &mut self,
        whose: GuestId,
        protocol: Protocol,
        guest: Endpoint,
        remote: Endpoint,
        local: bool,
    ) -> Result<u32> {
        let uplink = &self.guests[whose].uplink;
        let resolver = uplink.redirect(remote.address()).filter(|_| protocol == Protocol::UDP);
        // Nobody else is to answer what a guest without our loopback sends to the host's.
        let kept_in = remote.ip().is_loopback() && self.layout(whose).is_some_and(|layout| layout.loopback.is_none());
        // The ports that lead in are not tied to a layout's way out.
        let may_share = local || !uplink.has_own_way_out();
        let origin = match resolver {
            Some(_) => Origin::DNS_MAPPING,
            None if kept_in || (local && uplink.is_pinned()) => Origin::LOCAL_MAPPING,
            None => Origin::MAPPING,
        };
        let fits = |port: &Port| {
            let host = port.host.get();
            port.covers(guest.ip())
                && match port.origin.get() {
                    Origin::DNS_MAPPING => origin == Origin::DNS_MAPPING && host == remote,
                    Origin::TWIN | Origin::PUBLISHED if !may_share => false,
                    Origin::TWIN => {
                        origin == Origin::MAPPING || (origin == Origin::LOCAL_MAPPING && host.ip().is_loopback())
                    }
                    Origin::PUBLISHED => origin == Origin::MAPPING && (local || !host.ip().is_loopback()),
                    other => other == origin,
                }
        };
        match self.ports.numbered(whose, protocol, guest.port()).iter().find(|&&id| fits(&self.state.ports[id])) {
            Some(&id) => Ok(id),
            None => self.add_mapping(whose, protocol, origin, guest, remote, resolver.map_or(remote, Endpoint::from)),
        }
    }

    fn add_mapping(
        &mut self,
        whose: GuestId,
        protocol: Protocol,
        origin: Origin,
        guest: Endpoint,
        remote: Endpoint,
        target: Endpoint,
    ) -> Result<u32> {
        self.make_room();
        if !self.has_room(whose, false) {
            self.sweep_mappings(Some(whose));
        }
        if !self.within_quota(whose, HostKey::new(protocol, guest, remote, false)) {
            return Err(Errno::PERM);
        }
        let v6 = target.is_v6();
        let local = origin == Origin::LOCAL_MAPPING || (origin == Origin::DNS_MAPPING && target.ip().is_loopback());
        let blank = self.host_blank(whose, protocol, v6);
        let Served { uplink, terms, settings, .. } = &self.guests[whose];
        let ip = match origin {
            Origin::LOCAL_MAPPING if settings.layout().is_none() => guest.ip(),
            _ if local => target.ip(),
            _ => uplink.source(v6),
        };
        let setup = |socket: Fd| {
            if v6 && protocol == Protocol::UDP {
                socket.enable(libc::SOL_IPV6, libc::IPV6_V6ONLY)?;
            }
            if !local {
                uplink.lead_out(socket, v6)?;
            }
            // The guest's own port number, if the host has it free.
            let bind = |port| uplink.bind(socket, v6, (ip, port).into());
            if origin == Origin::MAPPING && bind(guest.port()).is_ok() { Ok(()) } else { bind(0) }
        };
        let (socket, raw) = match blank.and_then(|blank| uplink.prepare(blank, protocol, v6, local, setup)) {
            Err(Errno::ACCESS) if protocol == Protocol::PING => {
                let bind = |socket: Fd| {
                    if !local {
                        uplink.lead_out(socket, v6)?;
                    }
                    uplink.bind(socket, v6, (ip, 0).into())
                };
                // Root's own guests may use a raw socket instead.
                let raw = if terms.foreign == 0 {
                    Fd::socket(v6, libc::SOCK_RAW, kind_of(protocol, v6).1)
                } else {
                    Err(Errno::ACCESS)
                };
                let raw = raw.and_then(|raw| uplink.prepare(raw, protocol, v6, false, bind));
                let advice = "cannot ping: this host gives your group no ping sockets; as root, run `sysctl -w net.ipv4.ping_group_range=\"0 2147483647\"`";
                (raw.inspect_err(|_| self.tell_once(whose, Notice::Ping, advice))?, true)
            }
            other => (other?, false),
        };
        self.sweep_mappings_soon();
        let host = if origin == Origin::DNS_MAPPING { remote } else { Endpoint::new(ip, 0) };
        // With a layout, the address that a new peer asks for does not tell the guest's.
        let laid_out = self.layout(whose).is_some();
        let guest = if laid_out { guest } else { Endpoint::new(unspecified(guest.is_v6()), guest.port()) };
        // The controller looks whether the host has another resolver.
        self.news |= laid_out && origin == Origin::DNS_MAPPING;
        self.add_port(NewPort { whose, origin, protocol, socket, guest, host, v6, raw, owner: None })
    }

    pub(super) fn sweep_mappings_soon(&mut self) {
        self.timers.set(self.now + GRACE, Timer::SweepMappings);
    }

    /// Closes the mappings whose sockets their guests have closed; for a `pressed` guest, the latest too.
    pub(super) fn sweep_mappings(&mut self, pressed: Option<GuestId>) {
        let mut tables: FxHashMap<GuestId, FxHashSet<u16>> = FxHashMap::default();
        for (id, port) in self.state.ports.rows().filter(|(_, port)| port.origin.get().is_mapping()) {
            let (whose, ping) = (port.guest_id.get(), port.protocol.get() == Protocol::PING);
            let read = || {
                socket_table::udp(self.state.guest(whose).handles.get())
                    .iter()
                    .map(|entry| entry.local.port())
                    .collect()
            };
            let open = tables.entry(whose).or_insert_with(read);
            if !ping && open.contains(&port.guest.get().port()) {
                continue;
            }
            let wait = match (pressed == Some(whose), self.guests[whose].settings.link.is_some()) {
                (true, false) => 1,
                (true, true) => GRACE,
                _ if ping => PING_LIFETIME,
                (_, true) if port.origin.get() == Origin::DNS_MAPPING => UNSEEN_LOOKUP_LIFETIME,
                (_, true) => UNSEEN_LIFETIME,
                (_, false) => GRACE / 2,
            };
            // One used in this turn may have datagrams in the batch at hand.
            if self.now < port.last_used.get() + wait || self.has_backlog(id) {
                self.sweep_mappings_soon();
            } else {
                self.close_port(id);
            }
        }
    }
}
