//! Connections that the guest opens. It sees no answer until the host has the true one.
//!
//! On the link, its SYN is held, and let through to a door once the host has connected.
//! On its loopback, the guest's own listeners go first: we hold only its kernel's refusal,
//! and if the host has a listener there, answer with a SYN of our own.

use super::Worker;
use super::timers::Timer;
use super::watch::Tag;
use crate::state::{Flow, GuestId, HostKey, Layer, Phase, Protocol};
use netweir_flow::stream::Side;
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Fd, Result, epoll};
use netweir_tree::{Block, Direction, MILLISECOND};
use netweir_wire::icmp::{self, Unreachable};
use netweir_wire::{Device, Ip, Segment, TCP, build};

/// The guest's kernel ignores an ICMP error that comes while its `connect` is still
/// running, so the error is repeated for this long.
const REPEAT_FOR: u64 = 30 * MILLISECOND;

/// The ICMP error that gives the guest this error, if there is one.
pub fn unreachable(errno: Errno) -> Option<Unreachable> {
    match errno {
        Errno::NETUNREACH | Errno::NETDOWN | Errno::NODEV | Errno::ADDRNOTAVAIL | Errno::INVAL | Errno::AFNOSUPPORT => {
            Some(Unreachable::Network)
        }
        Errno::HOSTUNREACH | Errno::HOSTDOWN => Some(Unreachable::Host),
        Errno::ACCESS | Errno::PERM => Some(Unreachable::Prohibited),
        _ => None,
    }
}

impl Worker {
    pub(super) fn link_syn(&mut self, whose: GuestId, syn: &Segment, tos: u8) {
        let ends: (Endpoint, Endpoint) = (syn.source.into(), syn.destination.into());
        // A guest with raw sockets can write any address into a frame.
        if self.is_forged(syn.source.ip(), syn.destination.ip()) {
            self.tree[Direction::Up].count_drops(self.guests[whose].terms.vif, 1);
        } else if self.outside(whose, Protocol::TCP, ends.1, false).is_some() {
            self.connect(whose, ends, syn.sequence, Device::Link, syn.header, tos);
        } else {
            self.send_refusal(self.tag(whose), Device::Link, ends.0, ends.1, syn.sequence);
        }
    }

    pub(super) fn loopback_refused(&mut self, whose: GuestId, reset: &Segment) {
        let (guest, remote) = (reset.destination.into(), reset.source.into());
        let sequence = reset.acknowledgement.wrapping_sub(1);
        if let Some(id) = self.conversations.find_internal((whose, Protocol::TCP, guest, remote))
            && self.state.conversations[id].is_closed()
        {
            self.end_conversation(id);
        }
        // If the guest has begun to listen since, the host's port is our own.
        if self.outside(whose, Protocol::TCP, remote, true).is_some_and(|real| !self.leads_back(whose, remote, real)) {
            self.connect(whose, (guest, remote), sequence, Device::Loopback, &[], 0);
        } else {
            self.send_refusal(self.tag(whose), Device::Loopback, guest, remote, sequence);
        }
    }

    /// Whether a packet on the link has addresses that no honest kernel would send there.
    pub(super) fn is_forged(&self, source: std::net::IpAddr, destination: std::net::IpAddr) -> bool {
        let odd = |ip: std::net::IpAddr| ip.is_loopback() || ip.is_unspecified() || ip.to_canonical() != ip;
        odd(source) || odd(destination)
    }

    fn connect(
        &mut self,
        whose: GuestId,
        (guest, remote): (Endpoint, Endpoint),
        sequence: u32,
        device: Device,
        header: &[u8],
        tos: u8,
    ) {
        if let Some(id) = self.flows.find(whose, guest, remote) {
            let flow = self.take_in_hand(id);
            match (flow.phase.get(), flow.sequence.get() == sequence && !flow.inbound.get()) {
                (Phase::ADMITTING, true) => {
                    flow.hold(header);
                    return self.admit(id);
                }
                // A diversion may have lost the last one.
                (Phase::HELD, true) if self.packet_chain(flow.vif()).is_some_and(|chain| !chain.gates.is_empty()) => {
                    flow.last_syn.set(self.now);
                    return self.proceed(id);
                }
                (_, true) => return flow.last_syn.set(self.now),
                // The older connection may still have bytes to deliver.
                (Phase::OPEN, false) => self.unindex_flow(id),
                (_, false) => self.reset(id),
            }
        }
        self.make_room();
        let key = HostKey::new(Protocol::TCP, guest, remote, false);
        let allowed = !self.state.guest(whose).gone.get() && self.within_quota(whose, key);
        let Some(id) =
            allowed.then(|| self.new_flow(whose, guest, remote, device == Device::Loopback, false)).flatten()
        else {
            return self.send_refusal(self.tag(whose), device, guest, remote, sequence);
        };
        let flow = &self.state.flows[id];
        flow.sequence.set(sequence);
        flow.hold(header);
        flow.tos.set(tos);
        self.begin(id);
        self.proceed(id);
    }

    pub(super) fn connect_host(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let place = &flow.sockets[Side::Host as usize];
        // A predecessor may have got this far.
        if !place.get().is_some() {
            match self.host_socket(flow) {
                Ok(socket) => commit(place, socket),
                Err(errno) => return self.refuse(id, errno),
            }
        }
        commit(&flow.phase, Phase::CONNECTING);
        self.start_connecting(id);
    }

    /// Where the host socket goes, and whether that is the host itself.
    fn target(&self, flow: &Flow) -> (std::net::SocketAddr, bool) {
        if let Some(proxy) = self.guests[flow.guest_id()].settings.proxy.as_ref().filter(|_| flow.berth.tunnelled.get())
        {
            return (proxy.address, proxy.address.ip().is_loopback());
        }
        let (whose, seen) = (flow.guest_id(), flow.remote.get());
        let remote = self.meaning(whose, Protocol::TCP, seen);
        let local = flow.local.get() || (self.layout(whose).is_some() && self.state.guest(whose).is_local(remote.ip()));
        let resolver = self.guests[whose].uplink.redirect(remote.address());
        resolver.map_or((remote.address(), local), |resolver| (resolver, resolver.ip().is_loopback()))
    }

    fn host_socket(&mut self, flow: &Flow) -> Result<Fd> {
        let (whose, (target, local)) = (flow.guest_id(), self.target(flow));
        self.meter.enter(Layer::Uplink);
        // A socket that the guest bound leaves from the address and port that it chose.
        let socket =
            match (target == flow.remote.get().address()).then(|| self.take_twin(whose, flow.guest.get())).flatten() {
                Some(twin) => twin,
                None => {
                    let blank = self.host_blank(whose, Protocol::TCP, target.is_ipv6())?;
                    self.guests[whose].uplink.outgoing(blank, target, local)?
                }
            };
        let pacing = self.pacing(flow.vif());
        pacing.prepare_host(socket);
        flow.paced.set(pacing.on_host_only());
        if flow.tos.get() != 0 {
            let (level, name) =
                if target.is_ipv4() { (libc::SOL_IP, libc::IP_TOS) } else { (libc::SOL_IPV6, libc::IPV6_TCLASS) };
            let _ = socket.set(level, name, &i32::from(flow.tos.get()));
        }
        self.meter.enter(Layer::Flow);
        Ok(socket)
    }

    pub(super) fn start_connecting(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let (socket, (target, _)) = (flow.socket(Side::Host), self.target(flow));
        let uplink = &self.guests[flow.guest_id()].uplink;
        let started = self.meter.within(Layer::Uplink, || match socket.connect(uplink.spell(false, target)) {
            // A twin may be an IPv6 socket that takes both versions.
            Err(Errno::AFNOSUPPORT | Errno::INVAL)
                if target.is_ipv4() && socket.local_address().is_ok_and(|own| own.is_ipv6()) =>
            {
                socket.connect(uplink.spell(true, target))
            }
            other => other,
        });
        match started {
            Ok(()) if self.watch(id, Side::Host) => {}
            Ok(()) => self.refuse(id, Errno::NOBUFS),
            Err(errno) => self.host_failed(id, errno),
        }
    }

    fn host_failed(&mut self, id: u32, errno: Errno) {
        let flow = &self.state.flows[id];
        if flow.berth.tunnelled.get() {
            self.proxy_unreachable(flow, errno);
        }
        self.refuse(id, errno);
    }

    pub(super) fn host_answered(&mut self, id: u32, flags: u32) {
        let flow = &self.state.flows[id];
        let socket = flow.socket(Side::Host);
        // A peer that accepts and resets at once has still accepted.
        if flags & (epoll::ERROR | epoll::HANGUP) != 0 && socket.tcp_info().is_ok_and(|info| info.bytes_acked == 0) {
            self.host_failed(id, socket.take_error().unwrap_or(Errno::CONNREFUSED));
        } else if flow.berth.tunnelled.get() {
            commit(&flow.phase, Phase::TUNNELLING);
            self.tunnel(id);
        } else {
            self.host_connected(id);
        }
    }

    /// The peer has accepted, so the guest may hear of it.
    pub(super) fn host_connected(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        if flow.local.get() {
            commit(&flow.phase, Phase::DIALING);
            self.dial(id);
        } else {
            flow.since.set(self.now);
            commit(&flow.phase, Phase::ADMITTING);
            self.admit(id);
            self.sweep_soon();
        }
    }

    /// Gives the guest's `connect` this error, or the nearest that a packet can carry.
    pub(super) fn refuse(&mut self, id: u32, errno: Errno) {
        let flow = &self.state.flows[id];
        if errno == Errno::TIMEDOUT {
            // The guest's own timer is about to say the same.
            return self.reset(id);
        }
        flow.errno.set(errno.raw_os_error());
        // The refusal takes its time on the way back. On the loopback, the SYN took none.
        let [up, down] = self.paths(flow.vif()).map(|path| if path.block == Block::REFUSE { 0 } else { path.delay });
        flow.since.set(self.now + down + if flow.local.get() { up } else { 0 });
        commit(&flow.phase, Phase::REFUSED);
        self.repeat_refusal(id);
    }

    pub(super) fn repeat_refusal(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let (tag, (_, guest, remote)) = (Tag::of(&flow.berth), flow.key());
        if self.now < flow.since.get() {
            return self
                .timers
                .set(flow.since.get(), Timer::Flow { flow: id, generation: flow.berth.generation.get() });
        }
        let Some(why) = unreachable(Errno::from_raw_os_error(flow.errno.get())).filter(|_| !flow.local.get()) else {
            self.send_refusal(tag, flow.device(), guest, remote, flow.sequence.get());
            return self.reset(id);
        };
        let syn = Ip::new(guest.ip(), remote.ip(), TCP);
        let (ip, message) = icmp::Error::unreachable(why, remote.ip()).about(remote.ip(), &syn, &flow.held());
        self.send_to_guest(tag, Device::Link, &ip, message);
        if self.now < flow.since.get() + REPEAT_FOR { self.look_again(id) } else { self.reset(id) }
    }

    pub(super) fn send_refusal(&mut self, tag: Tag, device: Device, guest: Endpoint, remote: Endpoint, sequence: u32) {
        let ip = Ip::new(remote.ip(), guest.ip(), TCP);
        self.send_to_guest(tag, device, &ip, build::refusal(remote.address(), guest.address(), sequence));
    }
}
