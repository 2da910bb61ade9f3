//! The loop that takes records from the ring and writes them as pcapng.

use super::Plan;
use super::keys::KeyLog;
use super::pcapng::{self, Section};
use super::sink::Sink;
use super::tap::{self, Tap};
use crate::output;
use netweir_ring::packet::Packet;
use netweir_sys::Fd;
use netweir_wire::checksum;
use rustix::event::PollFlags;
use std::time::{Duration, Instant, SystemTime};

/// In one write. It stays in the processor's cache.
const BATCH: usize = 256 << 10;
/// A program logs a secret just after the packet that it was made from, and tshark needs it before.
const HEAD_START_OF_SECRETS: Duration = Duration::from_millis(200);
/// For the packets that are on their way when we are told to stop.
const LINGER: Duration = Duration::from_millis(50);
/// In milliseconds.
const NAP: u16 = 10;

pub struct Recorder<'a> {
    tap: Tap,
    sink: Sink<'a>,
    /// Readable when we are to stop.
    orders: Fd,
    keys: Option<KeyLog>,
    section: Section,
    batch: Vec<u8>,
    record: Vec<u8>,
    /// How many more packets are wanted.
    wanted: u64,
    is_quiet: bool,
    stop: Option<Instant>,
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl<'a> Recorder<'a> {
    pub fn new(tap: Tap, sink: Sink<'a>, orders: Fd, plan: Plan) -> Recorder<'a> {
        let mut batch = Vec::with_capacity(2 * BATCH);
        let section = Section::begin(&mut batch, &tap.path);
        let Plan { keys, count, is_quiet } = plan;
        let wanted = count.unwrap_or(u64::MAX);
        Recorder { tap, sink, orders, keys, section, batch, record: Vec::new(), wanted, is_quiet, stop: None }
    }

    pub fn run(mut self) {
        self.sink.flush(&mut self.batch);
        while self.wanted > 0 && !self.sink.is_closed && self.stop.is_none_or(|time| Instant::now() < time) {
            self.take(BATCH);
            let sleep = if self.stop.is_some() { NAP } else { tap::LONGEST_SLEEP };
            self.wait(if self.wanted > 0 && self.tap.ring.used() == 0 && self.tap.ring.fall_asleep() {
                sleep
            } else {
                0
            });
        }
        let _ = self.tap.socket.shutdown(std::net::Shutdown::Both);
        self.take(self.tap.ring.used());

        let (missed, time) = (self.tap.ring.dropped(), u64::try_from(since_1970().as_nanos()).unwrap_or(0));
        self.sink
            .close(&mut self.batch, |batch, dropped| pcapng::statistics(batch, time, missed.saturating_add(dropped)));
        let (written, dropped) = (self.sink.written, missed.saturating_add(self.sink.dropped));
        let captured = format!("captured {written} packet{}", if written == 1 { "" } else { "s" });
        if dropped > 0 {
            output::say(&format!(
                "{captured}, and dropped {dropped} from the capture; write it to a faster place with room, or capture less"
            ));
        } else if !self.is_quiet {
            output::say(&captured);
        }
    }

    /// Writes about so many bytes of what is in the ring.
    fn take(&mut self, mut budget: usize) {
        let mut record = std::mem::take(&mut self.record);
        while budget > 0 && self.wanted > 0 && self.tap.ring.pop(&mut record) {
            budget = budget.saturating_sub(record.len().max(1));
            let Some(packet) = Packet::parse(&mut record) else { continue };
            if self.keys.is_some() {
                self.hold_back(Duration::from_nanos(packet.note.time));
            }
            checksum::finish(packet.frame);
            self.section.packet(&mut self.batch, &packet);
            self.wanted -= 1;
            if self.batch.len() >= BATCH {
                self.flush();
            }
        }
        self.record = record;
        self.flush();
    }

    /// Waits until a packet of this time is old enough, with those after it still in the ring.
    fn hold_back(&mut self, time: Duration) {
        while self.stop.is_none()
            && !self.sink.is_closed
            && since_1970().checked_sub(time).is_some_and(|age| age < HEAD_START_OF_SECRETS)
            && self.tap.ring.used() < self.tap.ring.size() / 2
        {
            self.flush();
            self.wait(NAP);
        }
    }

    fn flush(&mut self) {
        // Secrets wait in their file while the disk is full.
        if let Some(keys) = self.keys.as_mut().filter(|_| self.batch.len() < 4 * BATCH) {
            let (lines, mut block) = (keys.news(), Vec::new());
            if !lines.is_empty() {
                pcapng::secrets(&mut block, &lines);
                let before_the_packets = pcapng::blocks(&self.batch).take_while(|block| !pcapng::is_a_packet(block));
                let place: usize = before_the_packets.map(<[u8]>::len).sum();
                self.batch.splice(place..place, block);
            }
        }
        self.sink.flush(&mut self.batch);
    }

    /// Sleeps until there is news, and notes what it is.
    fn wait(&mut self, milliseconds: u16) {
        let [woken, told_to_stop, reader_left] = tap::wait(
            [
                (Some(Fd::of(&self.tap.socket)), PollFlags::IN),
                (self.stop.is_none().then_some(self.orders), PollFlags::IN),
                (self.sink.pipe(), PollFlags::empty()),
            ],
            milliseconds,
        );
        if reader_left {
            self.sink.note_that_the_reader_left();
        }
        if woken && !self.tap.is_open() {
            self.stop = Some(Instant::now());
        } else if told_to_stop {
            self.stop = Some(Instant::now() + LINGER);
        }
    }
}
