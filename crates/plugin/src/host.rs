//! What a plug-in's calls act on, and the calls that any kind can make.
//!
//! An error is the plug-in's fault, and ends it. Each call is charged about what it costs in nanoseconds.

use crate::headers::{self, ADDRESS};
use crate::holding::Holding;
use crate::machine::Terms;
use crate::packet::{Buffer, Bytes, Origin, Packet};
use crate::service::Desk;
use netweir_control::{Facts, Match, Transport, limits, printable};
use netweir_tree::{Direction, MICROSECOND, MILLISECOND};
use netweir_wire::{Ends, TCP, UDP, build};
use std::hash::BuildHasher;
use wasmtime::{Memory, ResourceLimiter, Result, Trap, bail, ensure, format_err};

pub const MOST_COUNTERS: usize = 16;
pub const TIMERS: usize = 16;
const MOST_CLASSIFIERS: usize = 64;
const MOST_TABLE_ENTRIES: usize = 1 << 16;
const LONGEST_NAME: usize = 32;
const LONGEST_LINE: usize = 160;
const LARGEST_PACKET: usize = 65535;
const SOONEST_TIMER: u64 = 100 * MICROSECOND;
const LINE_EVERY: u64 = 100 * MILLISECOND;
const LINES_AT_ONCE: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Viflet,
    /// The three kinds of service.
    Packets,
    Udp,
    Tcp,
}

impl Kind {
    pub fn has_headers(self) -> bool {
        matches!(self, Kind::Viflet | Kind::Packets)
    }

    pub(crate) fn noun(self) -> &'static str {
        ["a viflet", "a packet service", "a UDP service", "a TCP service"][self as usize]
    }
}

/// What a plug-in has done that its host has not yet taken note of.
#[derive(Default)]
pub struct Report<O> {
    pub lines: Vec<String>,
    /// Each with what has been added to it.
    pub counters: Vec<(String, i64)>,
    /// Of the packets that came.
    pub dropped: Vec<(O, Direction)>,
}

pub struct Host<O> {
    pub terms: Terms,
    pub memory: Option<Memory>,
    pub now: u64,
    pub starting: bool,
    /// What calls to us may still cost, in the call at hand.
    pub allowance: u64,
    /// Packets that the worker must carry only because of the plug-in, since the last charge.
    pub caused: u64,
    pub holding: Holding<O>,
    pub arena: Vec<u8>,
    pub timers: [u64; TIMERS],
    pub report: Report<O>,
    pub desk: Desk<O>,
    /// By setting.
    pub asked: Vec<bool>,
    /// The start of a line that is written through WASI.
    pub unfinished: Vec<u8>,
    classifiers: Vec<(Match, usize)>,
    /// When the lines so far will have been paid for.
    logged_until: u64,
}

/// A range of the plug-in's memory.
#[inline]
pub fn range(memory: &mut [u8], start: u32, size: usize) -> Result<&mut [u8]> {
    let range = memory.get_mut(start as usize..).and_then(|rest| rest.get_mut(..size));
    range.ok_or_else(|| format_err!("passed {size} bytes at {start}, which are outside its memory"))
}

fn text(memory: &mut [u8], start: u32, size: u32, longest: usize) -> Result<String> {
    let bytes = range(memory, start, size as usize)?;
    Ok(String::from_utf8_lossy(&bytes[..bytes.len().min(longest)]).into_owned())
}

fn number(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
}

pub fn address(memory: &mut [u8], start: u32) -> Result<std::net::SocketAddr> {
    Ok(headers::read_address(range(memory, start, ADDRESS)?.try_into()?))
}

impl<O: Origin> Host<O> {
    pub fn new(terms: Terms, now: u64) -> Host<O> {
        Host {
            holding: Holding::new(terms.limits.packets),
            asked: vec![false; terms.settings.len()],
            terms,
            memory: None,
            now,
            starting: true,
            allowance: 0,
            caused: 0,
            arena: Vec::new(),
            timers: [0; TIMERS],
            report: Report::default(),
            desk: Desk::default(),
            unfinished: Vec::new(),
            classifiers: Vec::new(),
            logged_until: 0,
        }
    }

    #[inline]
    pub fn spend(&mut self, cost: usize) -> Result<()> {
        self.allowance = self.allowance.checked_sub(cost as u64).ok_or(Trap::OutOfFuel)?;
        Ok(())
    }

    pub fn set_timer(&mut self, id: u32, time: u64) -> Result<()> {
        let timer =
            self.timers.get_mut(id as usize).ok_or_else(|| format_err!("set timer {id}; they go from 0 to 15"))?;
        *timer = if time == 0 { 0 } else { time.max(self.now + SOONEST_TIMER) };
        Ok(())
    }

    pub fn setting(&mut self, memory: &mut [u8], key: u32, size: u32, nth: u32, out: u32, room: u32) -> Result<u32> {
        self.spend(500 + 10 * self.asked.len())?;
        let key = text(memory, key, size, 256)?;
        let all = self.terms.settings.iter().zip(&mut self.asked);
        let Some(((_, value), asked)) = all.filter(|((name, _), _)| name.eq_ignore_ascii_case(&key)).nth(nth as usize)
        else {
            return Ok(u32::MAX);
        };
        *asked = true;
        let part = &value.as_bytes()[..value.len().min(room as usize)];
        range(memory, out, part.len())?.copy_from_slice(part);
        Ok(number(value.len()))
    }

    pub fn log(&mut self, memory: &mut [u8], start: u32, size: u32) -> Result<()> {
        self.spend(500)?;
        self.say(&text(memory, start, size, LONGEST_LINE)?);
        Ok(())
    }

    pub fn say(&mut self, line: &str) {
        if self.logged_until < self.now + LINES_AT_ONCE * LINE_EVERY {
            self.logged_until = self.logged_until.max(self.now) + LINE_EVERY;
            let line = printable(line.trim_end());
            self.report.lines.push(line[..line.floor_char_boundary(LONGEST_LINE)].into());
        }
    }

    pub fn fail(&mut self, memory: &mut [u8], start: u32, size: u32) -> Result<()> {
        let words = if self.starting { "refused to start" } else { "gave up" };
        bail!("{words}: {}", printable(&text(memory, start, size, 2 * LONGEST_LINE)?))
    }

    pub fn counter(&mut self, memory: &mut [u8], start: u32, size: u32) -> Result<u32> {
        self.spend(200)?;
        let (name, counters) = (text(memory, start, size, LONGEST_NAME + 1)?, &mut self.report.counters);
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        ensure!(
            plain && (1..=LONGEST_NAME).contains(&name.len()),
            "named a counter {name:?}; a name has up to {LONGEST_NAME} letters, digits or _"
        );
        let id = counters.iter().position(|known| known.0 == name).unwrap_or(counters.len());
        ensure!(id < MOST_COUNTERS, "made more than {MOST_COUNTERS} counters");
        counters.extend((id == counters.len()).then_some((name, 0)));
        Ok(number(id))
    }

    pub fn count(&mut self, id: u32, amount: i64) -> Result<()> {
        let Some((_, sum)) = self.report.counters.get_mut(id as usize) else { bail!("has no counter {id}") };
        *sum = sum.wrapping_add(amount);
        Ok(())
    }

    pub fn checksum(&mut self, memory: &mut [u8], start: u32, size: u32) -> Result<u32> {
        self.spend(size as usize / 4)?;
        Ok(u16::from_be_bytes(build::checksum(&[range(memory, start, size as usize)?])).into())
    }

    pub fn classifier(&mut self, memory: &mut [u8], start: u32, size: u32) -> Result<u32> {
        ensure!(self.starting, "made a classifier after its start");
        ensure!(self.classifiers.len() < MOST_CLASSIFIERS, "made more than {MOST_CLASSIFIERS} classifiers");
        let words = text(memory, start, size, 1024)?;
        let test: Match = words.parse().map_err(|_| {
            format_err!(
                "cannot classify by {words:?}; write it like 'tcp dst port 443' or 'udp and not net 10.0.0.0/8'"
            )
        })?;
        ensure!(
            !test.needs_name() && !test.needs_interface(),
            "cannot classify by {words:?}: a packet has no name or interface; use an address"
        );
        self.classifiers.push((test, words.len()));
        Ok(number(self.classifiers.len() - 1))
    }

    /// See [`headers::survey`].
    fn survey(&mut self, packet: u32) -> Result<Option<(Ends, [usize; 2], u8)>> {
        self.spend(30)?;
        let packet = self.holding.get(packet)?;
        if self.terms.kind.has_headers() {
            return Ok(headers::survey(packet.bytes.view(&[])));
        }
        let turned = |ends: Ends| Ends { source: ends.destination, destination: ends.source, ..ends };
        let ends = packet.origin.ends().map(|ends| if packet.direction == Direction::Up { turned(ends) } else { ends });
        Ok(ends.map(|ends| (ends, [0; 2], 0)))
    }

    pub fn matches(&mut self, packet: u32, id: u32) -> Result<u32> {
        let ends = self.survey(packet)?.map(|survey| survey.0);
        let Some((test, cost)) = self.classifiers.get(id as usize) else { bail!("has no classifier {id}") };
        let accepted = ends.is_some_and(|Ends { protocol, source: local, destination: remote, .. }| {
            let protocol = match protocol {
                TCP => Transport::Tcp,
                UDP => Transport::Udp,
                _ => Transport::Icmp,
            };
            test.accepts(&Facts { protocol, local, remote, inbound: false, name: None, interface: None })
        });
        self.spend(*cost).map(|()| accepted.into())
    }

    pub fn parse_address(&mut self, memory: &mut [u8], start: u32, size: u32, out: u32) -> Result<u32> {
        self.spend(200)?;
        let Ok(address) = text(memory, start, size, 128)?.trim().parse() else { return Ok(0) };
        headers::write_address(address, range(memory, out, ADDRESS)?);
        Ok(1)
    }

    pub fn size(&mut self, packet: u32) -> Result<u32> {
        Ok(number(self.holding.get(packet)?.bytes.size()))
    }

    pub fn describe(&mut self, memory: &mut [u8], packet: u32, out: u32) -> Result<()> {
        let (survey, out, packet) = (self.survey(packet)?, range(memory, out, 64)?, self.holding.get(packet)?);
        out.fill(0);
        out[40..48].copy_from_slice(&packet.arrived.to_le_bytes());
        out[52..56].copy_from_slice(&number(packet.bytes.size()).to_le_bytes());
        out[62] = packet.direction as u8;
        if let Some((ends, [message, payload], tos)) = survey {
            headers::write_address(ends.source, out);
            headers::write_address(ends.destination, &mut out[ADDRESS..]);
            let hash = rustc_hash::FxBuildHasher.hash_one((&out[..2 * ADDRESS], ends.protocol));
            out[48..52].copy_from_slice(&(hash ^ hash >> 32).to_le_bytes()[..4]);
            out[56..60].copy_from_slice(&(number(message) | number(payload) << 16).to_le_bytes());
            (out[60], out[61], out[63]) = (ends.protocol, if ends.source.is_ipv4() { 4 } else { 6 }, tos);
        }
        Ok(())
    }

    pub fn read(&mut self, memory: &mut [u8], packet: u32, offset: u32, out: u32, size: u32) -> Result<u32> {
        let rest = self.holding.get(packet)?.bytes.view(&self.arena).get(offset as usize..).unwrap_or_default();
        let size = rest.len().min(size as usize);
        range(memory, out, size)?.copy_from_slice(&rest[..size]);
        self.spend(size / 16).map(|()| number(size))
    }

    /// For a change.
    fn open(&mut self, packet: u32) -> Result<&mut Buffer> {
        let packet = self.holding.get(packet)?;
        if self.terms.kind.has_headers() {
            packet.stake_claim();
        }
        Ok(packet.bytes.keep(&self.arena))
    }

    pub fn write(&mut self, memory: &mut [u8], packet: u32, offset: u32, start: u32, size: u32) -> Result<()> {
        self.spend(size as usize / 16)?;
        let (bytes, packet) = (range(memory, start, size as usize)?, self.open(packet)?.shown());
        let room = packet.len();
        let place = packet.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..bytes.len()));
        place
            .ok_or_else(|| format_err!("wrote {size} bytes at {offset} of a packet of {room}"))?
            .copy_from_slice(bytes);
        Ok(())
    }

    /// Pays for the bytes of a packet of this size.
    pub fn afford(&mut self, size: usize) -> Result<usize> {
        ensure!(size <= LARGEST_PACKET, "asked for a packet of {size} bytes; the largest has {LARGEST_PACKET}");
        self.spend(30 + size / 8).map(|()| size)
    }

    pub fn resize(&mut self, packet: u32, size: u32) -> Result<()> {
        let (size, buffer) = (self.afford(size as usize)?, self.open(packet)?);
        let before = buffer.shown().len();
        buffer.all.resize(buffer.hidden + size, 0);
        // Only its size counts towards the limit, so it must not keep much more.
        if buffer.all.capacity() > 2 * size + 4096 {
            *buffer = Buffer::copy_of(&buffer.all, buffer.hidden);
        }
        self.holding.resized(before, size)
    }

    pub fn seal(&mut self, packet: u32) -> Result<()> {
        self.must_be("seal", &[Kind::Viflet, Kind::Packets])?;
        let bytes = self.open(packet)?.shown();
        headers::seal(bytes);
        let cost = 100 + bytes.len() / 4;
        self.spend(cost)
    }

    pub fn must_be(&self, function: &str, kinds: &[Kind]) -> Result<()> {
        ensure!(kinds.contains(&self.terms.kind), "called {function}, which is not for {}", self.terms.kind.noun());
        Ok(())
    }

    pub fn make(&mut self, bytes: Bytes, origin: O, direction: Direction) -> Result<u32> {
        self.holding.check()?;
        let mut packet = Packet { made: true, ..Packet::new(bytes, origin, direction, self.now) };
        if self.terms.kind.has_headers() {
            packet.stake_claim();
            self.caused += 1;
        }
        Ok(self.holding.put(packet))
    }

    pub fn copy(&mut self, packet: u32) -> Result<u32> {
        let model = self.holding.get(packet)?;
        let (bytes, cost) = match &model.bytes {
            Bytes::Lent(range) => (Bytes::Lent(range.clone()), range.len() / 16),
            Bytes::Own(buffer) => (Bytes::Own(Buffer::copy_of(&buffer.all, buffer.hidden)), buffer.all.len() / 8),
        };
        // What has been forged must not become a claim by being copied.
        let (origin, direction, claim) = (model.origin, model.direction, model.claim.clone());
        let copy = self.spend(30 + cost).and_then(|()| self.make(bytes, origin, direction))?;
        if claim.is_some() {
            self.holding.get(copy)?.claim = claim;
        }
        Ok(copy)
    }

    pub fn answer(&mut self, packet: u32, size: u32) -> Result<u32> {
        let (size, asking) = (self.afford(size as usize)?, self.holding.get(packet)?);
        let mut buffer = Buffer::with_room(size + 60, 0);
        if self.terms.kind.has_headers() {
            let bytes = asking.bytes.view(&[]);
            let genuine = asking.claim.as_ref().is_none_or(|claim| **claim == headers::ends(bytes));
            ensure!(genuine, "answered a packet after changing its addresses; answer it first");
            ensure!(headers::answer(bytes, size, &mut buffer.all).is_some(), "answered a packet that cannot be read");
        } else {
            buffer.all.resize(size, 0);
        }
        let (origin, direction) = (asking.origin, Direction::BOTH[usize::from(asking.direction == Direction::Up)]);
        self.afford(buffer.all.len())?;
        self.make(Bytes::Own(buffer), origin, direction)
    }

    pub fn drop(&mut self, packet: u32) -> Result<()> {
        let packet = self.holding.take(packet)?;
        self.report.dropped.extend((!packet.made).then_some((packet.origin, packet.direction)));
        Ok(())
    }
}

impl<O: Origin> ResourceLimiter for Host<O> {
    fn memory_growing(&mut self, _: usize, wanted: usize, _: Option<usize>) -> Result<bool> {
        let (wanted, most) = (wanted as u64, self.terms.limits.memory);
        ensure!(
            wanted <= most,
            "asked for {} of memory, past max-memory={}",
            limits::show_size(wanted),
            limits::show_size(most)
        );
        Ok(true)
    }

    fn table_growing(&mut self, _: usize, wanted: usize, _: Option<usize>) -> Result<bool> {
        ensure!(wanted <= MOST_TABLE_ENTRIES, "asked for a table of more than {MOST_TABLE_ENTRIES} entries");
        Ok(true)
    }

    fn tables(&self) -> usize {
        4
    }
}
