//! The real kernel under a stream.

use super::Worker;
use super::meter::Meter;
use super::pipes::{Pipes, Vessel};
use crate::state::{Flow, Layer};
use netweir_flow::stream::{Kernel, Pause, PipeId, Side, Stop};
use netweir_sys::{Errno, Fd, Result, splice, tray};
use std::cell::Cell;

/// What a writable socket takes even when its unsent bytes are bounded for a rate.
const SAFE_UNDER_A_RATE: usize = 4096;

pub struct Splicer<'a> {
    flow: &'a Flow,
    /// What the host socket has received from a proxy itself.
    greeting: u64,
    pipes: &'a mut Pipes,
    meter: &'a mut Meter,
    paced: bool,
    by_reference: bool,
    /// The next read is for a short message that epoll has just reported. So it does not
    /// begin with an urgent byte, which only `splice` would stop at.
    pub short: bool,
}

impl Worker {
    pub(super) fn splicer(&mut self, id: u32) -> Splicer<'_> {
        let flow = &self.state.flows[id];
        let greeting = if flow.berth.tunnelled.get() { self.state.annexes[id as usize].greeting.get() } else { 0 };
        let paced = flow.paced.get().bounds_unsent() || self.guests[flow.guest_id()].terms.detour != 0;
        Splicer {
            flow,
            greeting,
            pipes: &mut self.pipes,
            meter: &mut self.meter,
            paced,
            by_reference: self.remedies.splice,
            short: false,
        }
    }
}

fn stop(errno: Errno) -> Stop {
    if matches!(errno, Errno::AGAIN | Errno::INTR) { Stop::WouldBlock } else { Stop::Reset }
}

/// Reads a pair of figures again until the first stands still around the second.
fn steady(
    socket: Fd,
    counter: impl Fn(&netweir_sys::TcpInfo) -> u64,
    queue: impl Fn(Fd) -> Result<usize>,
) -> (u64, u64) {
    let read = || socket.tcp_info().map_or(0, |info| counter(&info));
    loop {
        let (before, queued) = (read(), queue(socket).unwrap_or(0));
        if read() == before {
            return (before, queued as u64);
        }
    }
}

/// Plus one if a FIN has come.
pub fn bytes_read(socket: Fd) -> u64 {
    let (received, unread) = steady(socket, |info| info.bytes_received, Fd::unread);
    received.saturating_sub(unread)
}

impl Splicer<'_> {
    fn on<T>(&mut self, side: Side, call: impl FnOnce(Fd) -> T) -> T {
        let socket = self.flow.socket(side);
        self.meter.within(if side == Side::Guest { Layer::Guest } else { Layer::Uplink }, || call(socket))
    }

    /// What `splice` saves, for the benchmark: through our memory, and not safe from crashes.
    fn fill_by_copying(&mut self, from: Side, pipe: Fd, most: usize) -> Result<usize> {
        let mut buffer = [0; 65536];
        let size = self.on(from, |socket| socket.read(&mut buffer[..most.min(65536)]))?;
        self.meter.copied(2 * size);
        pipe.write(&buffer[..size])
    }
}

impl Kernel for Splicer<'_> {
    fn lease(&mut self, to: Side) -> std::result::Result<(PipeId, usize), Pause> {
        if std::mem::take(&mut self.short)
            && let Some(tray) = self.pipes.take_tray()
        {
            return Ok((tray, tray::SIZE));
        }
        let mut room = usize::MAX;
        if !self.pipes.has_roomy() {
            // Asking also makes the kernel tell us when there is room.
            if self.on(to, |socket| socket.poll(libc::POLLOUT, 0)) == 0 {
                return Err(Pause::Blocked);
            }
            room = if self.paced { SAFE_UNDER_A_RATE } else { self.on(to, Fd::send_room).unwrap_or(0).max(2048) / 2 };
        }
        Ok((self.pipes.take().ok_or(Pause::NoPipe)?, room))
    }

    fn release(&mut self, pipe: PipeId) {
        self.pipes.give_back(pipe);
    }

    fn fill(&mut self, from: Side, pipe: PipeId, most: usize) -> std::result::Result<usize, Stop> {
        let moved = match self.pipes.get(pipe) {
            Vessel::Tray(tray) => {
                self.on(from, |socket| tray.fill(socket, most)).inspect(|size| self.meter.copied(2 * size))
            }
            Vessel::Pipe { write, .. } if self.by_reference => self.on(from, |socket| splice(socket, write, most)),
            Vessel::Pipe { write, .. } => self.fill_by_copying(from, write, most),
        };
        moved.map_err(stop).inspect(|&size| self.meter.frames(size.min(1), 0))
    }

    fn drain(&mut self, pipe: PipeId, to: Side, most: usize) -> std::result::Result<usize, Stop> {
        let moved = match self.pipes.get(pipe) {
            Vessel::Tray(tray) => self.on(to, |socket| tray.drain(socket)),
            Vessel::Pipe { read, .. } => self.on(to, |socket| splice(read, socket, most)),
        };
        moved.map_err(stop)
    }

    fn discard(&mut self, pipe: PipeId) {
        // A tray is cleared when it is next taken.
        if let Vessel::Pipe { read, .. } = self.pipes.get(pipe) {
            while let Ok(1..) = splice(read, crate::fixed::NULL, 1 << 30) {}
        }
    }

    fn pipe_size(&mut self, pipe: PipeId) -> usize {
        match self.pipes.get(pipe) {
            Vessel::Tray(tray) => tray.unread(),
            Vessel::Pipe { read, .. } => read.unread().unwrap_or(0),
        }
    }

    fn shut_down(&mut self, to: Side) {
        // If the socket was reset, its event says so.
        let _ = self.on(to, |socket| socket.shutdown(libc::SHUT_WR));
    }

    fn peek_urgent(&mut self, from: Side) -> Option<u8> {
        let mut byte = [0];
        let there = self.on(from, |socket| {
            socket.at_mark() && socket.unread() != Ok(0) && socket.receive(&mut byte, libc::MSG_PEEK) == Ok(1)
        });
        there.then_some(byte[0])
    }

    fn read_byte(&mut self, from: Side, place: &Cell<u8>) {
        let _ = self.on(from, |socket| socket.read_into(place));
    }

    fn send_urgent(&mut self, to: Side, byte: u8) -> std::result::Result<(), Stop> {
        self.on(to, |socket| socket.send(&[byte], libc::MSG_OOB)).map(drop).map_err(stop)
    }

    fn write_position(&mut self, to: Side) -> u64 {
        let (acknowledged, waiting) = self.on(to, |socket| steady(socket, |info| info.bytes_acked, Fd::unacknowledged));
        acknowledged + waiting
    }

    fn read_position(&mut self, from: Side) -> u64 {
        self.on(from, bytes_read).saturating_sub(if from == Side::Host { self.greeting } else { 0 })
    }

    fn is_closed(&mut self, side: Side) -> bool {
        self.on(side, Fd::tcp_info).is_ok_and(|info| info.is_closed())
    }
}
