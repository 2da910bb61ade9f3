//! Carrying packets between the worker's rings and a program's pipes, without blocking on either.

use super::pcap;
use crate::capture::tap::{self, Tap};
use netweir_ring::Ring;
use netweir_sys::{Errno, Fd};
use rustix::event::PollFlags;
use std::os::fd::OwnedFd;

/// In one read or write. It has room for the longest frame.
pub const BATCH: usize = 256 << 10;

pub enum End {
    /// There is a signal to read.
    Signal,
    /// The server has ended the diversion.
    Lifted,
    /// The program has closed one of its pipes.
    Closed,
    /// What it wrote.
    Garbled(String),
}

pub struct Relay {
    pub tap: Tap,
    way_back: Ring,
    input: OwnedFd,
    output: OwnedFd,
    record: Vec<u8>,
    /// What the program has yet to be given.
    unsent: Vec<u8>,
    reader: pcap::Reader,
    /// The first `filled` bytes are what it has written and we have not passed on.
    received: Vec<u8>,
    filled: usize,
    /// The way back has no room.
    is_held_up: bool,
}

impl Relay {
    /// The program's input and output must not block.
    pub fn new(tap: Tap, way_back: Ring, [input, output]: [OwnedFd; 2]) -> Relay {
        Relay {
            tap,
            way_back,
            input,
            output,
            record: Vec::new(),
            unsent: pcap::file_header(),
            reader: pcap::Reader::default(),
            received: vec![0; BATCH],
            filled: 0,
            is_held_up: false,
        }
    }

    pub fn run(&mut self, signals: Fd) -> End {
        loop {
            if let Err(end) = self.feed().and_then(|()| self.wait(signals)).and_then(|()| self.pass_on()) {
                return end;
            }
        }
    }

    /// Closes the program's input, and returns its output.
    pub fn close(self) -> OwnedFd {
        self.output
    }

    fn feed(&mut self) -> Result<(), End> {
        while self.unsent.len() < BATCH && self.tap.ring.pop(&mut self.record) {
            pcap::push_packet(&mut self.unsent, &mut self.record);
        }
        match if self.unsent.is_empty() { Ok(0) } else { Fd::of(&self.input).write(&self.unsent) } {
            Ok(size) => drop(self.unsent.drain(..size)),
            Err(Errno::AGAIN) => {}
            // Its last words may say why it has gone.
            Err(_) => return self.receive().and_then(|()| self.pass_on()).and(Err(End::Closed)),
        }
        Ok(())
    }

    fn wait(&mut self, signals: Fd) -> Result<(), End> {
        let has_more = self.unsent.is_empty() && (self.tap.ring.used() > 0 || !self.tap.ring.fall_asleep());
        // The worker does not tell us when it has made room.
        let sleep = if self.is_held_up { 1 } else { tap::LONGEST_SLEEP };
        let [signalled, woken, _, has_written] = tap::wait(
            [
                (Some(signals), PollFlags::IN),
                (Some(Fd::of(&self.tap.socket)), PollFlags::IN),
                ((!self.unsent.is_empty()).then(|| Fd::of(&self.input)), PollFlags::OUT),
                ((!self.is_held_up).then(|| Fd::of(&self.output)), PollFlags::IN),
            ],
            if has_more { 0 } else { sleep },
        );
        if woken && !self.tap.is_open() {
            return Err(End::Lifted);
        }
        if has_written {
            self.receive()?;
        }
        if signalled { self.pass_on().and(Err(End::Signal)) } else { Ok(()) }
    }

    fn receive(&mut self) -> Result<(), End> {
        match Fd::of(&self.output).read(&mut self.received[self.filled..]) {
            Ok(size @ 1..) => self.filled += size,
            Err(Errno::AGAIN) => {}
            _ => return Err(End::Closed),
        }
        Ok(())
    }

    fn pass_on(&mut self) -> Result<(), End> {
        self.is_held_up = false;
        let done = self.reader.read(&self.received[..self.filled], |frame| {
            self.is_held_up = !self.way_back.push(&[frame]);
            !self.is_held_up
        });
        if self.way_back.must_wake() {
            self.tap.wake_worker();
        }
        let done = done.map_err(End::Garbled)?;
        self.received.copy_within(done..self.filled, 0);
        self.filled -= done;
        Ok(())
    }
}
