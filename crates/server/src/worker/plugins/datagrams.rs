//! A UDP service's datagrams. One that is forwarded at once leaves from where the kernel put it.

use super::{Origin, Site};
use crate::guests::command::describe;
use crate::state::Layer;
use crate::worker::Worker;
use netweir_flow::Endpoint;
use netweir_flow::runs::{self, Datagram};
use netweir_plugin::{Bytes, Packet};
use netweir_sys::datagram::{Envelope, Inbox, Outbox};
use netweir_sys::{Errno, Fd};
use netweir_tree::{Direction, Framing, Load, PACKET};
use netweir_wire::{DEFAULT_TTL, MTU};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

/// Messages read at once. Each may stand for 64 datagrams.
const BATCH: u64 = 32;
/// A queue holds what the rate carries in a tenth of a second, within these bounds.
const SHORTEST: u64 = 64 << 10;
const LONGEST: u64 = 16 << 20;
const SOCKET_BUFFER: u64 = 1 << 20;
/// What a datagram costs beyond its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 128;

struct Outgoing {
    bytes: Bytes,
    to: Endpoint,
    from: Option<IpAddr>,
}

#[derive(Default)]
pub struct Datagrams {
    queue: VecDeque<Outgoing>,
    bytes: usize,
    /// The route takes no offloads.
    unsegmented: bool,
    /// The log has been told of a failure.
    told: bool,
}

impl Datagrams {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Copies those that lie in the arena, which are the latest.
    pub fn keep(&mut self, arena: &[u8]) {
        self.queue.iter_mut().for_each(|datagram| _ = datagram.bytes.keep(arena));
    }
}

fn depth(rate: Option<u64>) -> u64 {
    rate.map_or(LONGEST, |rate| (rate / 80).clamp(SHORTEST, LONGEST))
}

/// The socket's buffer is the queue of what comes down.
pub fn size_buffers(socket: Fd, rate: Option<u64>) {
    for (name, size) in [(libc::SO_RCVBUF, depth(rate).min(SOCKET_BUFFER)), (libc::SO_SNDBUF, SOCKET_BUFFER)] {
        let _ = socket.set(libc::SOL_SOCKET, name, &i32::try_from(size).unwrap_or(i32::MAX));
    }
}

#[derive(Default)]
struct Sum {
    load: Load,
    payload: u64,
}

impl Sum {
    fn add(&mut self, peer: Endpoint, size: usize) {
        let one = Framing::new(peer.is_v6()).datagram(size as u64);
        self.load = Load { bytes: self.load.bytes + one.bytes, packets: self.load.packets + one.packets };
        self.payload += size as u64;
    }
}

impl Worker {
    pub(super) fn receive_datagrams(&mut self, site: &mut Site, inbox: &mut Inbox, budget: u64) {
        let (Some(port), Some(running)) = (&mut site.port, &mut site.running) else { return };
        let most = usize::try_from((budget / PACKET).clamp(1, BATCH)).unwrap_or(1);
        let count = self.meter.within(Layer::Uplink, || inbox.receive(port.socket, most, 0)).unwrap_or(0);
        port.readable = count == most;
        let (discards, mut sum, mut taken, mut lost) =
            (self.discards(site.vif, port, Direction::Down), Sum::default(), 0, 0);
        for (message, mut start) in (0..count).map(|index| (inbox.message(index), inbox.range(index).start)) {
            let Some(peer) = message.peer.map(Endpoint::from) else { continue };
            let local = Endpoint::new(message.local.unwrap_or(port.address.ip()), port.address.port());
            let welcome = !discards && self.lists_let(site.vif, port, peer, true);
            for data in runs::segments(message.data, message.segment) {
                let range = start..start + data.len();
                start = range.end;
                if !(welcome && self.filters_let(site.vif, Direction::Down, (local, peer), Some(data))) {
                    lost += 1;
                    continue;
                }
                sum.add(peer, data.len());
                taken += 1;
                let origin = Origin::Peer { peer, local, connection: (0, 0) };
                running.machine.offer(Packet::new(Bytes::Lent(range), origin, Direction::Down, self.now), 0);
            }
        }
        self.charge_service(site.vif, Direction::Down, sum.load, sum.payload);
        self.count_lost(site, Direction::Down, lost);
        site.record().inspect(|record| record.tally(|totals| totals.received += taken));
    }

    /// Without `to`, it goes back.
    pub(super) fn queue_datagram(
        &mut self,
        site: &mut Site,
        packet: Packet<Origin>,
        to: Option<Endpoint>,
        arena: &[u8],
    ) {
        let Some(port) = &mut site.port else { return };
        let came = if let Origin::Peer { peer, local, .. } = packet.origin { Some((peer, local)) } else { None };
        let Some(to) = to.or(came.map(|(peer, _)| peer)) else { return };
        let asked = came.filter(|(peer, _)| *peer == to).map(|(_, local)| local);
        let ends = (asked.unwrap_or(port.address.into()), to);
        let allowed = self.lists_let(site.vif, port, to, asked.is_some())
            && self.filters_let(site.vif, Direction::Up, ends, Some(packet.bytes.view(arena)));
        if !allowed {
            return self.refuse_service(site, to);
        }
        if port.datagrams.bytes as u64 >= depth(self.path(site.vif, Direction::Up).rate) {
            return self.count_lost(site, Direction::Up, 1);
        }
        let from = asked.map(Endpoint::ip).filter(|ip| !ip.is_multicast() && !ip.is_unspecified());
        port.datagrams.bytes += packet.bytes.size() + OVERHEAD;
        port.datagrams.queue.push_back(Outgoing { bytes: packet.bytes, to, from });
    }

    pub(super) fn send_datagrams(&mut self, site: &mut Site, arena: &[u8], budget: u64) {
        let Some(port) = &mut site.port else { return };
        let (discards, all, mut sum) =
            (self.discards(site.vif, port, Direction::Up), &mut port.datagrams, Sum::default());
        let mut batch = Vec::with_capacity(all.queue.len().min(4096));
        while let Some(datagram) = all.queue.pop_front_if(|_| sum.load.bytes < budget) {
            all.bytes -= datagram.bytes.size() + OVERHEAD;
            sum.add(datagram.to, datagram.bytes.size());
            batch.push(datagram);
        }
        if discards {
            return self.count_lost(site, Direction::Up, batch.len() as u64);
        }
        self.charge_service(site.vif, Direction::Up, sum.load, sum.payload);
        // Each destination's keep their order, and cross the kernel together.
        if batch.iter().any(|datagram| datagram.to != batch[0].to) {
            batch.sort_by_key(|datagram| datagram.to);
        }
        let (socket, v6) = (port.socket, port.address.is_ipv6());
        let mut failed = self
            .meter
            .within(Layer::Uplink, || send(socket, v6, &batch.iter().collect::<Vec<_>>(), arena, !all.unsegmented));
        let offloaded: Vec<_> = failed.extract_if(.., |(run, errno)| run.len() > 1 && *errno != Errno::AGAIN).collect();
        for (run, _) in offloaded {
            let again = send(socket, v6, &run, arena, false);
            all.unsegmented |= again.is_empty();
            failed.extend(again);
        }
        let lost = failed.iter().map(|(run, _)| run.len() as u64).sum();
        if let Some((run, errno)) = failed.iter().find(|(_, errno)| *errno != Errno::AGAIN)
            && let Some(loaded) = site.loaded.as_ref().filter(|_| !std::mem::replace(&mut all.told, true))
        {
            let line = format!("cannot send from {} to {}: {}", port.address, run[0].to.address(), describe(*errno));
            self.log_for(site.vif, loaded, &line);
        }
        self.count_lost(site, Direction::Up, lost);
        site.record().inspect(|record| record.tally(|totals| totals.sent += batch.len() as u64 - lost));
    }
}

/// Returns the runs that failed.
fn send<'a>(
    socket: Fd,
    v6: bool,
    batch: &[&'a Outgoing],
    arena: &[u8],
    offloaded: bool,
) -> Vec<(Vec<&'a Outgoing>, Errno)> {
    let (mut outbox, mut places, mut start) = (Outbox::default(), Vec::new(), 0);
    for group in batch.chunk_by(|one, other| (one.to, one.from) == (other.to, other.from)) {
        let (to, from) = (group[0].to, group[0].from);
        let largest = if offloaded { MTU - if to.is_v6() { 48 } else { 28 } } else { 0 };
        let to = match to.ip() {
            IpAddr::V4(ip) if v6 => SocketAddr::new(ip.to_ipv6_mapped().into(), to.port()),
            _ => to.address(),
        };
        let datagram =
            |it: &&'a Outgoing| Datagram { conversation: 0, ttl: DEFAULT_TTL, tos: 0, data: it.bytes.view(arena) };
        for run in runs::runs(&group.iter().map(datagram).collect::<Vec<_>>(), |_| largest) {
            let envelope = Envelope { to: Some(to), from, segment: runs::segment_size(run), ..Envelope::default() };
            outbox.push(&envelope, run.iter().map(|datagram| datagram.data));
            places.push(start..start + run.len());
            start += run.len();
        }
    }
    let mut failed = Vec::new();
    outbox.send(socket, |index, errno| failed.push((batch[places[index].clone()].to_vec(), errno)));
    failed
}
