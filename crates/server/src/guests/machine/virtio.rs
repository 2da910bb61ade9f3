//! The pump for a virtio network device. The kernel copies each frame straight from the machine's memory, or into it.

use super::Stop;
use super::port::{self, LARGEST_FRAME, Port, TURN};
use super::queue::Queue;
use super::vhost::{Device, GUEST_OFFLOADS, MERGEABLE, VERSION_1};
use netweir_sys::Fd;
use netweir_wire::offload::Offload;
use netweir_wire::{ETHERNET_HEADER, OFFLOAD_HEADER};
use rustix::event::PollFlags;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::os::fd::OwnedFd;
use vm_memory::VolatileSlice;

/// With one more chain, still few enough for one system call.
const MOST_PARTS: usize = 700;

/// A receive buffer that we have taken and translated, ahead of its frame.
struct Buffer {
    head: u16,
    parts: usize,
    size: usize,
}

struct Receiver<'m> {
    queue: Queue<'m>,
    buffers: VecDeque<Buffer>,
    /// Those of all the buffers, and their size.
    parts: Vec<VolatileSlice<'m>>,
    room: usize,
    /// The size of the header before each frame.
    header: usize,
    /// A frame may take several buffers.
    merges: bool,
    offloads: bool,
    scratch: Vec<u8>,
}

pub fn pump(port: &mut Port, device: &Device) -> Result<Infallible, Stop> {
    let fd = |fd: &Option<OwnedFd>| fd.as_ref().map_or(Fd(-1), Fd::of);
    let [kicks, calls] =
        [device.rings.each_ref().map(|ring| fd(&ring.kick)), device.rings.each_ref().map(|ring| fd(&ring.call))];
    let header = OFFLOAD_HEADER + if device.has(MERGEABLE) || device.has(VERSION_1) { 2 } else { 0 };
    let (mut sender, mut parts) = (device.queue(1).ok_or(Stop::BadRing)?, Vec::new());
    let mut receiver = Receiver {
        queue: device.queue(0).ok_or(Stop::BadRing)?,
        buffers: VecDeque::new(),
        parts: Vec::new(),
        room: 0,
        header,
        merges: device.has(MERGEABLE),
        offloads: device.has(GUEST_OFFLOADS),
        scratch: vec![0; LARGEST_FRAME],
    };
    // The last pump may have died before it could.
    calls.into_iter().for_each(crate::fixed::ring);
    loop {
        sender.listen(false);
        for _ in 0..TURN {
            parts.clear();
            let Some(head) = sender.take(false, &mut parts)? else { break };
            port.send(&parts, header);
            sender.give(head, 0);
            sender.show();
        }
        port.flush();
        sender.signal(calls[1]);
        let is_starved = receiver.fill(port, calls[0])?;
        let has_more =
            receiver.queue.listen(is_starved) | sender.listen(true) | !(is_starved || port.pending.is_empty());
        let kicked = port.wait(kicks.map(|kick| (kick, PollFlags::IN)), !is_starved, !has_more);
        for (kick, _) in kicks.into_iter().zip(kicked).filter(|(_, kicked)| *kicked) {
            if !matches!(kick.read(&mut [0; 8]), Ok(1..) | Err(netweir_sys::Errno::AGAIN)) {
                return Err(Stop::HungUp);
            }
        }
    }
}

impl Receiver<'_> {
    /// Gives the machine a turn's frames. True if it has no buffer for the next one.
    fn fill(&mut self, port: &mut Port, call: Fd) -> Result<bool, Stop> {
        let mut is_starved = false;
        for _ in 0..TURN {
            let wanted = self.header + port.pending.front().map_or(LARGEST_FRAME, Vec::len);
            let is_all = self.reserve(port, wanted)?;
            if let Some(frame) = port.pending.front() {
                is_starved = self.room < wanted && !is_all;
                if is_starved {
                    break;
                }
                // One that can never fit is lost, as on a link with a smaller MTU.
                if self.room >= wanted {
                    port::copy_to(&self.parts, self.header, frame);
                    self.deliver(Offload::default(), &[], frame.len());
                }
                port.pending.pop_front();
            } else if self.offloads && self.room >= self.header + ETHERNET_HEADER + u16::MAX as usize {
                let body = self.header + ETHERNET_HEADER;
                let Some((offload, ethernet, size)) = port.receive(port::after(&self.parts, body)) else { break };
                if let Some(offload) = offload.within_tcp() {
                    self.deliver(offload, &ethernet, ETHERNET_HEADER + size);
                } else {
                    let mut frame = [&ethernet[..], &port::gather(&self.parts, body, body + size)].concat();
                    port.pending.extend(offload.carry_out(&mut frame).unwrap_or(vec![frame]));
                }
            } else {
                // Cutting frames up costs more than waiting for a large ring to be filled again.
                is_starved = !is_all && (self.buffers.is_empty() || (self.offloads && self.queue.is_large()));
                let Some(size) = (!is_starved).then(|| port.receive_plain(&mut self.scratch)).flatten() else { break };
                port.pending.extend((size > 0).then(|| self.scratch[..size].to_vec()));
            }
        }
        self.queue.signal(call);
        Ok(is_starved)
    }

    /// Takes buffers until they have so much room. True unless it stopped for want of more.
    fn reserve(&mut self, port: &Port, wanted: usize) -> Result<bool, Stop> {
        while self.room < wanted && (self.merges || self.buffers.is_empty()) && self.parts.len() < MOST_PARTS {
            let before = self.parts.len();
            let Some(head) = self.queue.take(true, &mut self.parts)? else { return Ok(self.queue.is_exhausted()) };
            let size = self.parts[before..].iter().map(VolatileSlice::len).sum();
            if size < self.header {
                port.malformed();
                return Err(Stop::BadRing);
            }
            self.buffers.push_back(Buffer { head, parts: self.parts.len() - before, size });
            self.room += size;
        }
        Ok(true)
    }

    /// Hands over a frame of `size` bytes that is in the first buffers, but for the header and its own `start`.
    fn deliver(&mut self, offload: Offload, start: &[u8], size: usize) {
        let (mut left, mut count, mut parts) = (self.header + size, 0u16, 0);
        while left > 0
            && let Some(buffer) = self.buffers.pop_front()
        {
            self.queue.give(buffer.head, left.min(buffer.size));
            (left, count, parts) = (left.saturating_sub(buffer.size), count + 1, parts + buffer.parts);
            self.room -= buffer.size;
        }
        let mut head = [0; OFFLOAD_HEADER + 2 + ETHERNET_HEADER];
        head[..OFFLOAD_HEADER].copy_from_slice(&offload.0);
        head[OFFLOAD_HEADER..][..2].copy_from_slice(&count.to_le_bytes());
        head[self.header..][..start.len()].copy_from_slice(start);
        port::copy_to(&self.parts, 0, &head[..self.header + start.len()]);
        self.parts.drain(..parts);
        self.queue.show();
    }
}
