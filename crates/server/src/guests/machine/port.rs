//! The link's side of a pump, whatever its machine speaks.

use crate::fixed;
use netweir_flow::Endpoint;
use netweir_flow::lan::train::{Car, Train};
use netweir_flow::lan::{Fate, HEAD, Mac, Offer};
use netweir_flow::tempo::{Tempo, Wait};
use netweir_sys::scatter::Scatter;
use netweir_sys::{Errno, Fd, now};
use netweir_tree::{Direction, SECOND};
use netweir_wire::offload::Offload;
use netweir_wire::{ETHERNET_HEADER, LINK_ADDRESS, OFFLOAD_HEADER, TCP};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use vm_memory::VolatileSlice;
use zerocopy::FromBytes;

/// The largest IPv6 packet, in a frame.
pub const LARGEST_FRAME: usize = ETHERNET_HEADER + 40 + 65535;
/// Frames in one direction before the other has its turn.
pub const TURN: usize = 64;
/// Longer than the worker's, since an answer has to come through the worker or the machine.
const POLL: u64 = 150_000;
const ADVERTISING_INTERVAL: u64 = 600 * SECOND;
/// A machine that asks and never listens gets no more answers than this.
const MOST_ANSWERS: usize = 256;
const LONGEST_QUESTION: usize = 2048;

/// What pumps leave to their parent and their successors.
#[derive(FromBytes)]
#[repr(C)]
pub struct Slate {
    /// The machine's hardware address, or zero.
    mac: AtomicU64,
    pub forged: AtomicU64,
    pub malformed: AtomicU64,
    pub booted: AtomicU64,
    /// The parent has been woken, and has not yet looked.
    pub rung: AtomicU64,
    address: Cell<Endpoint>,
    /// The last forged source.
    pub forgery: Cell<Endpoint>,
}

impl Slate {
    pub fn address(&self) -> Option<Ipv6Addr> {
        if let IpAddr::V6(ip) = self.address.get().ip() { Some(ip).filter(|ip| !ip.is_unspecified()) } else { None }
    }

    pub fn forget_machine(&self) {
        self.mac.store(0, Relaxed);
        self.address.take();
    }
}

pub struct Port<'a> {
    /// For IPv4 and IPv6.
    sockets: [Fd; 2],
    /// Which of them may have frames.
    ready: [bool; 2],
    /// Which is read first, so that neither starves the other.
    first: usize,
    offer: &'a Offer,
    slate: &'a Slate,
    bell: Fd,
    scatter: Scatter,
    tempo: Tempo,
    /// `None` on a kernel that takes no such frames.
    train: Option<Train>,
    /// Finished frames that wait for the machine to have room. They go before all others.
    pub pending: VecDeque<Vec<u8>>,
    next_advertisement: u64,
    next_roll_call: u64,
}

impl<'a> Port<'a> {
    pub fn new(sockets: [Fd; 2], offer: &'a Offer, slate: &'a Slate, bell: Fd) -> Port<'a> {
        let processors = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        let tempo = Tempo::new(processors > 1, true).polling_for(POLL);
        let (scatter, pending) = Default::default();
        Port {
            sockets,
            ready: [true; 2],
            first: 0,
            offer,
            slate,
            bell,
            scatter,
            tempo,
            pending,
            train: crate::guests::segments_datagrams(true).then(Train::default),
            next_advertisement: 0,
            next_roll_call: 0,
        }
    }

    fn count(&self, counter: &AtomicU64) {
        counter.fetch_add(1, Relaxed);
        self.ring();
    }

    fn ring(&self) {
        if self.slate.rung.swap(1, SeqCst) == 0 {
            fixed::ring(self.bell);
        }
    }

    pub fn malformed(&self) {
        self.count(&self.slate.malformed);
    }

    /// Takes a frame from the machine, which starts `skip` bytes into `parts`. Its headers are copied before
    /// they are judged, since the machine could change them.
    pub fn send(&mut self, parts: &[VolatileSlice], skip: usize) {
        let mut buffer = [0; OFFLOAD_HEADER + 12 + HEAD];
        let read = copy_from(after(parts, 0), &mut buffer[OFFLOAD_HEADER..OFFLOAD_HEADER + skip + HEAD]);
        let size = parts.iter().map(VolatileSlice::len).sum::<usize>();
        if read < skip + ETHERNET_HEADER || size > skip + LARGEST_FRAME {
            return self.malformed();
        }
        let asked = buffer[OFFLOAD_HEADER..OFFLOAD_HEADER + skip].first_chunk().map(|header| Offload(*header));
        let (header, head) = buffer[skip..OFFLOAD_HEADER + read].split_at_mut(OFFLOAD_HEADER);
        let fate = self.offer.judge(head, asked.and_then(Offload::segment));
        if matches!(fate, Fate::Routed(_) | Fate::Local) && head[6] & 1 == 0 {
            self.slate.mac.store(head[6..12].iter().fold(0, |mac, &byte| mac << 8 | u64::from(byte)), Relaxed);
        }
        match fate {
            Fate::Routed(offload) => {
                header.copy_from_slice(&offload.0);
                head[..12].copy_from_slice([LINK_ADDRESS; 2].as_flattened());
                observe(&mut self.tempo, Direction::Up, &head[ETHERNET_HEADER..], size);
                let car = Car::of(&head[ETHERNET_HEADER..], size - skip - ETHERNET_HEADER);
                if !car.zip(self.train.as_ref()).is_some_and(|(car, train)| train.takes(&car)) {
                    self.flush();
                }
                if let Some((car, train)) = car.zip(self.train.as_mut()) {
                    copy_from(after(parts, size - car.size), train.add(car));
                    return;
                }
                let socket = self.sockets[usize::from(head[12] != 8)];
                let sent = self.scatter.send(socket, &buffer[skip..OFFLOAD_HEADER + read], after(parts, read));
                // The link's filter drops what it has shown the worker.
                if matches!(sent, Err(Errno::INVAL | Errno::MSGSIZE | Errno::FAULT)) {
                    self.malformed();
                }
            }
            Fate::Local => self.answer(&gather(parts, skip, size.min(LONGEST_QUESTION))),
            Fate::Forged(source) => {
                self.slate.forgery.set(Endpoint::new(source, 0));
                self.count(&self.slate.forged);
            }
            Fate::Malformed => self.malformed(),
            Fate::Ignored => {}
        }
    }

    /// Sends the datagrams that [`Port::send`] has kept back.
    pub fn flush(&mut self) {
        if let Some((v6, headers, data)) = self.train.as_mut().and_then(Train::depart) {
            let _ = self.scatter.send(self.sockets[usize::from(v6)], headers.bytes(), [data.into()].into_iter());
        }
    }

    fn answer(&mut self, frame: &[u8]) {
        let outcome = self.offer.answer(frame);
        self.pending.extend(outcome.reply.filter(|_| self.pending.len() < MOST_ANSWERS));
        if let Some(ip) = outcome.address.filter(|&ip| Some(ip) != self.slate.address()) {
            self.slate.address.set(Endpoint::new(ip.into(), 0));
            self.ring();
        }
        if outcome.booted {
            self.count(&self.slate.booted);
        }
    }

    /// Reads the link's next frame: all but its Ethernet header goes into `parts`. Returns that header,
    /// addressed to the machine, and the size of the rest.
    pub fn receive<'m>(
        &mut self,
        parts: impl Iterator<Item = VolatileSlice<'m>> + Clone,
    ) -> Option<(Offload, [u8; ETHERNET_HEADER], usize)> {
        let mut head = [0; OFFLOAD_HEADER + ETHERNET_HEADER];
        let size = loop {
            let which = [self.first, 1 - self.first].into_iter().find(|&which| self.ready[which])?;
            self.first = 1 - which;
            match self.scatter.receive(self.sockets[which], &mut head, parts.clone()) {
                Ok(size) => break size.checked_sub(head.len())?,
                Err(_) => self.ready[which] = false,
            }
        };
        let mut start = [0; 44];
        let _ = parts.clone().next().map(|first| first.copy_to(&mut start));
        observe(&mut self.tempo, Direction::Down, &start, size);
        let (offload, mut ethernet) = (Offload(*head.first_chunk()?), *head.last_chunk::<ETHERNET_HEADER>()?);
        ethernet[..12].copy_from_slice([self.machine()?, self.offer.router_mac].as_flattened());
        Some((offload, ethernet, size))
    }

    /// Its hardware address. If that is unknown, it is asked.
    fn machine(&mut self) -> Option<Mac> {
        let [_, _, mac @ ..] = self.slate.mac.load(Relaxed).to_be_bytes();
        if mac == [0; 6] && now() >= self.next_roll_call {
            self.next_roll_call = now() + SECOND / 2;
            self.pending.extend(self.offer.roll_call());
        }
        Some(mac).filter(|&mac| mac != [0; 6])
    }

    /// Reads the link's next frame into `buffer`, without offloads, and returns its size. If it stood for
    /// several, they are pending instead, and the size is zero.
    pub fn receive_plain(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let body = VolatileSlice::from(buffer.get_mut(ETHERNET_HEADER..)?);
        let (offload, ethernet, size) = self.receive([body].into_iter())?;
        let frame = buffer.get_mut(..ETHERNET_HEADER + size)?;
        frame[..ETHERNET_HEADER].copy_from_slice(&ethernet);
        Some(offload.carry_out(frame).map_or(frame.len(), |pieces| {
            self.pending.extend(pieces);
            0
        }))
    }

    /// Waits for the machine's two sources, and for the link if `listening`. Unless `idle`, it only looks.
    /// Returns which of the machine's are ready.
    pub fn wait(&mut self, sources: [(Fd, PollFlags); 2], listening: bool, idle: bool) -> [bool; 2] {
        let start = now();
        if start >= self.next_advertisement {
            self.next_advertisement = start + ADVERTISING_INTERVAL;
            self.pending.extend(self.offer.advertisement());
            return [false; 2];
        }
        let link = self.sockets.map(|socket| (socket, PollFlags::IN));
        let all = [sources[0], sources[1], link[0], link[1]];
        let mut all = all.each_ref().map(|(fd, flags)| PollFd::new(fd, *flags));
        let mut poll =
            |time: Timespec| rustix::event::poll(&mut all[..if listening { 4 } else { 2 }], Some(&time)) != Ok(0);
        if !idle {
            poll(Timespec::default());
        } else {
            let mut woken = false;
            match self.tempo.advise(start) {
                Wait::Poll(time) => {
                    while !woken && now() < start + time {
                        netweir_sys::process::give_way();
                        woken = poll(Timespec::default());
                    }
                }
                Wait::Gather(pause) => {
                    woken = poll(Timespec::default());
                    if !woken {
                        netweir_sys::process::pause(pause);
                    }
                }
                Wait::Sleep => {}
            }
            if !woken {
                poll(netweir_sys::time_until(self.next_advertisement));
            }
            self.tempo.waited(now() - start);
        }
        let [one, other, v4, v6] = all.map(|source| !source.revents().is_empty());
        self.ready = if listening { [v4, v6] } else { [true; 2] };
        [one, other]
    }
}

/// Tells the tempo of a packet. Only speed depends on it, so IP's options are not looked for.
fn observe(tempo: &mut Tempo, direction: Direction, packet: &[u8], size: usize) {
    let (protocol, ports) = if packet.first().is_some_and(|first| first >> 4 == 6) { (6, 40) } else { (9, 20) };
    match (packet.get(protocol), packet.get(ports..ports + 4)) {
        (Some(&TCP), Some(&[_, one, _, other])) => tempo.saw_stream(u32::from(one ^ other) / 2, size as u64),
        _ => tempo.saw_datagrams(direction, 1),
    }
}

/// What is left of `parts` without their first bytes.
pub fn after<'a, 'm>(
    parts: &'a [VolatileSlice<'m>],
    mut skip: usize,
) -> impl Iterator<Item = VolatileSlice<'m>> + Clone + use<'a, 'm> {
    parts.iter().filter_map(move |part| {
        let rest = part.offset(skip).ok().filter(|rest| !rest.is_empty());
        skip = skip.saturating_sub(part.len());
        rest
    })
}

/// Returns how much of `buffer` was filled.
fn copy_from<'m>(parts: impl Iterator<Item = VolatileSlice<'m>>, buffer: &mut [u8]) -> usize {
    let mut filled = 0;
    for part in parts {
        filled += part.copy_to(&mut buffer[filled..]);
        if filled == buffer.len() {
            break;
        }
    }
    filled
}

/// A copy of the bytes from `start` to `end`.
pub fn gather(parts: &[VolatileSlice], start: usize, end: usize) -> Vec<u8> {
    let mut bytes = vec![0; end];
    copy_from(after(parts, 0), &mut bytes);
    bytes.split_off(start.min(end))
}

pub fn copy_to(parts: &[VolatileSlice], skip: usize, mut bytes: &[u8]) {
    for part in after(parts, skip) {
        part.copy_from(bytes);
        bytes = bytes.get(part.len()..).unwrap_or_default();
        if bytes.is_empty() {
            break;
        }
    }
}
