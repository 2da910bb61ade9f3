//! How to wait for work, judged by the last few milliseconds of traffic.
//!
//! Waking a sleeping process costs more than relaying a message. For a few flows that
//! trade short messages, polling saves that cost and its delay. For many flows, or a flood
//! of datagrams, a short pause lets one wake-up serve a batch, while the programs at both
//! ends have other work. Everything else just sleeps.

use netweir_tree::{Direction, MILLISECOND};

const WINDOW: u64 = 4 * MILLISECOND;
const POLL: u64 = 50_000;
/// The kernel's timer slack adds up to 50 µs.
const PAUSE: u64 = 30_000;

/// Polling starts after this many short waits, and a long one undoes four.
const CONFIDENT: u32 = 8;
const FEW_FLOWS: u32 = 4;
const MANY_FLOWS: u32 = 16;
/// Messages in a window from which a pause can be expected to collect several.
const BUSY: u32 = 64;
const FLOOD: u32 = 160;
/// A stream that moves this much at once is bulk.
pub const BULK: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Sleep,
    /// Poll for this many nanoseconds first.
    Poll(u64),
    /// If nothing is ready, pause for this many nanoseconds first, deaf to events.
    Gather(u64),
}

#[derive(Clone, Copy, Default)]
struct Window {
    /// One bit for each flow, by its number.
    flows: u64,
    messages: u32,
    bulk: u32,
    datagrams: [u32; 2],
}

pub struct Tempo {
    poll: u64,
    may_poll: bool,
    may_gather: bool,
    window_ends: u64,
    current: Window,
    last: Window,
    confidence: u32,
}

impl Tempo {
    pub fn new(may_poll: bool, may_gather: bool) -> Tempo {
        Tempo {
            may_poll,
            poll: POLL,
            may_gather,
            window_ends: 0,
            current: Window::default(),
            last: Window::default(),
            confidence: 0,
        }
    }

    /// With another limit on polling, in nanoseconds.
    pub fn polling_for(self, poll: u64) -> Tempo {
        Tempo { poll, ..self }
    }

    pub fn saw_stream(&mut self, flow: u32, bytes: u64) {
        match bytes {
            0 => {}
            BULK.. => self.current.bulk += 1,
            _ => {
                self.current.flows |= 1 << (flow % 64);
                self.current.messages += 1;
            }
        }
    }

    pub fn saw_datagrams(&mut self, direction: Direction, count: usize) {
        let seen = &mut self.current.datagrams[direction];
        *seen = seen.saturating_add(u32::try_from(count).unwrap_or(0));
    }

    /// Learns how long it took for work to come.
    pub fn waited(&mut self, nanoseconds: u64) {
        self.confidence = if nanoseconds < self.poll {
            (self.confidence + 1).min(2 * CONFIDENT)
        } else {
            self.confidence.saturating_sub(4)
        };
    }

    pub fn advise(&mut self, now: u64) -> Wait {
        if now >= self.window_ends {
            let ended = std::mem::take(&mut self.current);
            self.last = if now < self.window_ends + WINDOW { ended } else { Window::default() };
            self.window_ends = now + WINDOW;
        }
        let Window { flows, messages, bulk, datagrams: [up, down] } = self.last;
        // A flood goes one way. Datagrams that go both ways are waiting for each other.
        let flood = up.max(down) >= FLOOD && up.max(down) / 4 >= up.min(down);
        match flows.count_ones() {
            _ if bulk > 0 => Wait::Sleep,
            count if flood || (count >= MANY_FLOWS && messages >= BUSY) => {
                if self.may_gather {
                    Wait::Gather(PAUSE)
                } else {
                    Wait::Sleep
                }
            }
            ..=FEW_FLOWS if self.may_poll && self.confidence >= CONFIDENT => Wait::Poll(self.poll),
            _ => Wait::Sleep,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice after 20 ms in which `event` happens every `gap` nanoseconds.
    fn after(gap: u64, event: impl Fn(&mut Tempo, u32)) -> (Tempo, Wait) {
        let mut tempo = Tempo::new(true, true);
        let mut advice = Wait::Sleep;
        for step in 0..u32::try_from(20 * MILLISECOND / gap).unwrap() {
            event(&mut tempo, step);
            advice = tempo.advise(u64::from(step) * gap);
            tempo.waited(gap);
        }
        (tempo, advice)
    }

    fn alternating(step: u32) -> Direction {
        Direction::BOTH[step as usize % 2]
    }

    #[test]
    fn a_quick_exchange_polls() {
        assert_eq!(after(15_000, |tempo, _| tempo.saw_stream(0, 100)).1, Wait::Poll(POLL));
        assert_eq!(after(15_000, |tempo, step| tempo.saw_datagrams(alternating(step), 1)).1, Wait::Poll(POLL));
    }

    #[test]
    fn a_crowd_and_a_flood_gather_until_they_end() {
        assert_eq!(after(15_000, |tempo, step| tempo.saw_stream(step % 32, 100)).1, Wait::Gather(PAUSE));
        let (mut tempo, advice) = after(5000, |tempo, _| tempo.saw_datagrams(Direction::Up, 1));
        assert_eq!(advice, Wait::Gather(PAUSE));
        tempo.waited(u64::MAX);
        assert_ne!(tempo.advise(40 * MILLISECOND), Wait::Gather(PAUSE));
    }

    #[test]
    fn bulk_and_a_trickle_sleep() {
        assert_eq!(after(15_000, |tempo, _| tempo.saw_stream(0, BULK)).1, Wait::Sleep);
        assert_eq!(after(200_000, |tempo, step| tempo.saw_stream(step % 32, 100)).1, Wait::Sleep);
    }
}
