//! What outlasts a worker of each plug-in: whether it has failed, its counters and its log.

use crate::policy::Text;
use netweir_control::protocol::LogEntry;
use netweir_plugin::MOST_COUNTERS;
use netweir_sys::Fd;
use netweir_tree::Span;
use std::cell::Cell;
use std::time::SystemTime;
use zerocopy::FromBytes;

const LINES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct Health(u32);

impl Health {
    pub const RUNNING: Health = Health(0);
    /// Its image is another binary's, and the controller is making a new one.
    pub const WAITING: Health = Health(1);
    pub const FAILED: Health = Health(2);
}

#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Totals {
    pub received: u64,
    pub sent: u64,
    pub dropped: u64,
    pub refused: u64,
    pub held: u64,
    pub nanoseconds: u64,
    pub memory: u64,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct PluginRecord {
    /// Zero in a free row.
    pub edition: Cell<u32>,
    pub health: Cell<Health>,
    /// The code that the worker runs. Its place in the pool is not free, whatever the policy says.
    pub image: Cell<Span>,
    pub failure: Cell<Text<256>>,
    totals: Cell<Totals>,
    names: [Cell<Text<32>>; MOST_COUNTERS],
    sums: [Cell<i64>; MOST_COUNTERS],
    written: Cell<u64>,
    times: [Cell<u64>; LINES],
    lines: [Cell<Text<160>>; LINES],
}

impl PluginRecord {
    pub fn begin(&self, edition: u32) {
        self.health.set(Health::RUNNING);
        self.image.take();
        self.totals.take();
        self.names.iter().for_each(|name| name.set(Text::default()));
        self.written.set(0);
        netweir_flow::commit(&self.edition, edition);
    }

    pub fn totals(&self) -> Totals {
        self.totals.get()
    }

    #[inline]
    pub fn tally(&self, change: impl FnOnce(&mut Totals)) {
        let mut totals = self.totals.get();
        change(&mut totals);
        self.totals.set(totals);
    }

    pub fn count(&self, name: &str, amount: i64) {
        let name = Text::cut(name);
        if let Some((known, sum)) =
            self.names.iter().zip(&self.sums).find(|(known, _)| known.get() == name || known.get().is_empty())
        {
            sum.set(if known.get() == name { sum.get().wrapping_add(amount) } else { amount });
            known.set(name);
        }
    }

    pub fn counters(&self) -> impl Iterator<Item = (String, i64)> {
        let all = self.names.iter().map(Cell::get).zip(&self.sums).take_while(|(name, _)| !name.is_empty());
        all.map(|(name, sum)| (name.as_str().into(), sum.get()))
    }

    fn place(number: u64) -> usize {
        usize::try_from(number % LINES as u64).unwrap_or(0)
    }

    pub fn write(&self, line: &str) {
        let place = Self::place(self.written.get());
        self.times[place].set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        self.lines[place].set(Text::cut(line));
        netweir_tree::add(&self.written, 1);
    }

    pub fn log(&self) -> Vec<LogEntry> {
        let entry =
            |place: usize| LogEntry { time: self.times[place].get(), message: self.lines[place].get().as_str().into() };
        (self.written.get().saturating_sub(LINES as u64)..self.written.get()).map(Self::place).map(entry).collect()
    }
}

/// A service's port.
#[derive(FromBytes)]
#[repr(C)]
pub struct ServiceSocket {
    /// The serial number of the service.
    pub service: Cell<u32>,
    pub socket: Cell<Fd>,
}
