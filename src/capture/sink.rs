//! Writing blocks so that a file always ends in a whole one, and a pipe cannot hold us for ever.

use super::destination::Destination;
use super::{pcapng, tap};
use netweir_server::guests::command::describe;
use netweir_sys::Fd;
use rustix::event::PollFlags;
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Once we are told to stop, a pipe's reader has this long for what is left, and as long again for the last blocks.
const PATIENCE: Duration = Duration::from_secs(1);
/// A full disk is tried again after this.
const RETRY: Duration = Duration::from_secs(1);

pub struct Sink<'a> {
    destination: &'a Destination,
    /// Readable when we are to stop.
    orders: Fd,
    /// The size of a file's whole blocks, for whoever has to mend it if we are killed.
    whole: &'a AtomicU64,
    /// Where the last packet in a file starts.
    last_packet: Option<u64>,
    /// The latest failure to write a file.
    failed: Option<Instant>,
    /// When we noticed the order to stop.
    told: Option<Instant>,
    /// It wanted no more, so it misses nothing.
    reader_left: bool,
    /// Nothing more can be written.
    pub is_closed: bool,
    pub written: u64,
    pub dropped: u64,
}

impl<'a> Sink<'a> {
    pub fn new(destination: &'a Destination, orders: Fd, whole: &'a AtomicU64) -> Sink<'a> {
        Sink {
            destination,
            orders,
            whole,
            last_packet: None,
            failed: None,
            told: None,
            reader_left: false,
            is_closed: false,
            written: 0,
            dropped: 0,
        }
    }

    /// It fails when its reader goes.
    pub fn pipe(&self) -> Option<Fd> {
        (!self.destination.is_regular).then(|| Fd::of(&self.destination.file))
    }

    pub fn note_that_the_reader_left(&mut self) {
        (self.is_closed, self.reader_left) = (true, true);
    }

    /// Writes the batch, or as many whole blocks as fit. Packets that do not are dropped. Other
    /// blocks stay in the batch, since later packets depend on them.
    pub fn flush(&mut self, batch: &mut Vec<u8>) {
        self.deliver(batch, false);
    }

    /// Writes the last block, for which a full disk gives up a packet. `fill` is told of our drops.
    pub fn close(&mut self, batch: &mut Vec<u8>, fill: impl Fn(&mut Vec<u8>, u64)) {
        fill(batch, self.dropped);
        self.deliver(batch, true);
        if let Some(start) = self.last_packet.filter(|_| !batch.is_empty() && self.destination.is_regular) {
            self.cut(start);
            (self.written, self.dropped) = (self.written - 1, self.dropped + 1);
            batch.clear();
            fill(batch, self.dropped);
            self.deliver(batch, true);
        }
    }

    /// Counts what becomes of each block.
    fn deliver(&mut self, batch: &mut Vec<u8>, is_last: bool) {
        let sent = self.write(batch, is_last);
        let (start, mut whole, mut end, mut kept) = (self.whole.load(Relaxed), 0, 0, Vec::<u8>::new());
        for block in pcapng::blocks(batch) {
            end += block.len();
            match (end <= sent, pcapng::is_a_packet(block)) {
                (true, true) => {
                    (self.last_packet, self.written, whole) = (Some(start + whole as u64), self.written + 1, end)
                }
                (true, false) => whole = end,
                (false, true) => self.dropped += u64::from(!self.reader_left),
                (false, false) => kept.extend(block),
            }
        }
        self.whole.store(start + whole as u64, Relaxed);
        if whole < sent && self.destination.is_regular {
            self.cut(start + whole as u64);
        }
        batch.clear();
        batch.extend(kept);
    }

    fn cut(&mut self, size: u64) {
        let mut file = &self.destination.file;
        self.whole.store(size, Relaxed);
        self.is_closed |= file.set_len(size).and_then(|()| file.seek(SeekFrom::Start(size))).is_err();
    }

    /// Whether to begin no further block: the disk was full just now, or the reader has had its time.
    fn is_resting(&self) -> bool {
        self.failed.is_some_and(|time| time.elapsed() < RETRY)
            || self.told.is_some_and(|time| time.elapsed() > PATIENCE)
    }

    /// Returns how much was written.
    fn write(&mut self, blocks: &[u8], is_last: bool) -> usize {
        let mut sent = 0;
        loop {
            let next_start =
                || pcapng::blocks(blocks).fold(0, |end, block| if end < sent { end + block.len() } else { end });
            let end = if self.is_resting() && !is_last { next_start() } else { blocks.len() };
            if sent == end || self.is_closed {
                return sent;
            }
            match (&self.destination.file).write(&blocks[sent..end]) {
                Ok(size @ 1..) => sent += size,
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.await_room(),
                Err(error) if error.kind() == ErrorKind::BrokenPipe => self.note_that_the_reader_left(),
                other => {
                    self.fail(other.err().unwrap_or(ErrorKind::WriteZero.into()));
                    return sent;
                }
            }
        }
    }

    fn await_room(&mut self) {
        let orders = self.told.is_none().then_some(self.orders);
        if let [_, true] = tap::wait([(self.pipe(), PollFlags::OUT), (orders, PollFlags::IN)], tap::LONGEST_SLEEP) {
            self.told = Some(Instant::now());
        }
        self.is_closed |= self.told.is_some_and(|time| time.elapsed() > 2 * PATIENCE);
    }

    fn fail(&mut self, error: io::Error) {
        self.is_closed |= !self.destination.is_regular;
        if self.failed.replace(Instant::now()).is_none() {
            let outcome = if self.is_closed { "it ends here" } else { "it misses packets until there is room" };
            let (name, cause) = (&self.destination.name, describe(error));
            crate::output::say(&format!("cannot write the capture to {name}: {cause}; {outcome}"));
        }
    }
}
