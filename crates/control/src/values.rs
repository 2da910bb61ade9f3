//! The values of policy words, as users write them. Rates have a module of their own.

use crate::policy::{LONGEST_QUEUE, LONGEST_TIME_US};
use crate::{Block, Queue};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

pub fn is_none(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("none")
}

/// A number that is not negative, and its unit in lower case. `none` is zero.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text = if is_none(text) { "0" } else { text.trim() };
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim_start().to_lowercase()))
}

/// Microseconds.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
pub fn time(text: &str) -> Result<u64, String> {
    const FORM: &str = "write a time like 250us, 50ms or 2s, or none";
    let (number, unit) = quantity(text).ok_or(FORM)?;
    let micros = match unit.as_str() {
        "us" | "µs" | "μs" | "usec" => number,
        "ms" | "msec" => number * 1e3,
        "s" | "sec" => number * 1e6,
        "" if number == 0.0 => 0.0,
        "" => return Err(format!("a time needs its unit; write {number}ms or {number}s")),
        _ => return Err(format!("unknown unit; {FORM}")),
    };
    if micros != 0.0 && !(1.0..=LONGEST_TIME_US as f64).contains(&micros) {
        return Err(format!("a time must be between 1us and {}, or none", show_time(LONGEST_TIME_US)));
    }
    Ok(micros.round() as u64)
}

pub fn show_time(micros: u64) -> String {
    match micros {
        0 => "none".into(),
        1..1000 => format!("{micros}us"),
        1000..1_000_000 => format!("{}ms", micros as f64 / 1e3),
        _ => format!("{}s", micros as f64 / 1e6),
    }
}

pub fn percentage(text: &str) -> Result<f64, String> {
    match quantity(text) {
        Some((number, unit)) if (unit == "%" && number <= 100.0) || (unit.is_empty() && number == 0.0) => Ok(number),
        Some((number, unit)) if unit.is_empty() && number <= 100.0 => {
            Err(format!("a percentage needs its sign; write {number}% for {number} packets in a hundred"))
        }
        _ => Err("write a percentage from 0% to 100%, like 0.5%".into()),
    }
}

pub fn whole<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("write a whole number from {} to {}", range.start(), range.end()))
}

pub fn queue(text: &str) -> Result<Queue, String> {
    match quantity(text) {
        Some((0.0, unit)) if unit.is_empty() => Ok(Queue::None),
        Some((number, unit)) if unit.is_empty() => {
            Err(format!("a time or packets? write {number}ms for a time or {number}p for packets"))
        }
        Some((number, unit)) if ["p", "packet", "packets"].contains(&unit.as_str()) => {
            let packets = whole(&number.to_string(), 1..=LONGEST_QUEUE);
            packets.map(Queue::Packets).map_err(|_| format!("a queue holds from 1p to {LONGEST_QUEUE}p, or is none"))
        }
        _ => match time(text) {
            Ok(0) => Ok(Queue::None),
            Ok(micros) => Ok(Queue::Us(micros)),
            Err(_) => {
                Err("write a queue's depth as a time up to 60s, like 200ms, as packets, like 100p, or none".into())
            }
        },
    }
}

pub fn show_queue(queue: Queue) -> String {
    match queue {
        Queue::None => "none".into(),
        Queue::Us(micros) => show_time(micros),
        Queue::Packets(packets) => format!("{packets}p"),
    }
}

const BLOCKS: [(&str, Block); 4] =
    [("none", Block::None), ("hold", Block::Hold), ("drop", Block::Drop), ("refuse", Block::Refuse)];

pub fn block(text: &str) -> Result<Block, String> {
    let known = BLOCKS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    known.map(|known| known.1).ok_or("write hold, drop, refuse or none".into())
}

pub fn show_block(block: Block) -> &'static str {
    BLOCKS.iter().find(|known| known.1 == block).map_or("none", |known| known.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times() {
        for (text, micros) in
            [("250us", 250), ("250µs", 250), (" 50 MS ", 50_000), ("1.1ms", 1100), ("60s", 60_000_000), ("0", 0)]
        {
            assert_eq!(time(text), Ok(micros), "{text}");
            assert_eq!(time(&show_time(micros)), Ok(micros));
        }
        assert!(time("50").unwrap_err().contains("50ms or 50s"));
        for text in ["", "-1ms", "61s", "0.1us", "1m", "1e3ms", "infs", "1.2.3s", &format!("{}s", "9".repeat(400))] {
            assert!(time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn percentages() {
        for (text, number) in [("0.5%", 0.5), ("100 %", 100.0), ("0", 0.0), ("none", 0.0)] {
            assert_eq!(percentage(text), Ok(number));
        }
        assert!(percentage("0.1").unwrap_err().contains("0.1%"));
        for text in ["", "%", "101%", "-1%", "NaN%", "1%%"] {
            assert!(percentage(text).is_err(), "{text}");
        }
    }

    #[test]
    fn queues() {
        for (text, depth) in [("200ms", Queue::Us(200_000)), ("100p", Queue::Packets(100)), ("none", Queue::None)] {
            assert_eq!((queue(text), show_queue(depth)), (Ok(depth), text.into()));
        }
        assert!(queue("100").unwrap_err().contains("100ms for a time or 100p"));
        for text in ["0p", "1.5p", "100001p", "64kB", "61s"] {
            assert!(queue(text).is_err(), "{text}");
        }
    }
}
