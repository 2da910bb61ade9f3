//! The words of a policy. Flags and configuration keys are both read here.
//!
//! Each word gives a [`Policy`] with only its own part set, and [`combine`] lays those over each other.

use crate::policy::{HIGHEST_PRIORITY, HIGHEST_WEIGHT};
use crate::profiles::PROFILES;
use crate::{Filter, Policy, Queue, Rate, Trace, Way, values};
use std::path::Path;

/// A word overrides those before it.
pub const WORDS: [&str; 17] = [
    "profile",
    "rate",
    "up",
    "down",
    "min",
    "weight",
    "priority",
    "background",
    "block",
    "delay",
    "jitter",
    "loss",
    "reorder",
    "seed",
    "queue",
    "trace",
    "filter",
];

/// What `background` and `block` mean without a value.
pub const USUAL_BACKGROUND: &str = "15ms";
pub const USUAL_BLOCK: &str = "hold";

/// Reads one value for both directions, or `UP,DOWN`. A trace's path is relative to `directory`.
pub fn parse(word: &str, text: &str, directory: &Path) -> Result<Policy, String> {
    let one = |text| one_way(word, text, directory);
    match word {
        "profile" => return profile(text),
        "up" => return Ok(Policy { up: one(text)?, down: Way::default(), ..Policy::default() }),
        "down" => return Ok(Policy { up: Way::default(), down: one(text)?, ..Policy::default() }),
        // Its commas are its own.
        "filter" => return one(text).map(both_ways),
        _ => {}
    }
    let is_one_file = word == "trace" && directory.join(text).exists();
    let Some((up, down)) = text.split_once(',').filter(|_| !is_one_file) else {
        return one(text).map(both_ways);
    };
    let has_unit = !["weight", "priority", "seed", "trace"].contains(&word);
    if has_unit && up.ends_with(|c: char| c.is_ascii_digit()) && down.starts_with(|c: char| c.is_ascii_digit()) {
        return Err(format!("a comma separates UP,DOWN; write {up}.{down} for a fraction, or give each its unit"));
    }
    Ok(Policy { up: one(up.trim())?, down: one(down.trim())?, ..Policy::default() })
}

fn both_ways(way: Way) -> Policy {
    Policy { up: way.clone(), down: way, ..Policy::default() }
}

fn profile(name: &str) -> Result<Policy, String> {
    let known = PROFILES.iter().find(|profile| profile.name.eq_ignore_ascii_case(name.trim()));
    let names = || PROFILES.map(|profile| profile.name).join(", ");
    known.map(|profile| profile.policy()).ok_or_else(|| format!("there is no such profile; choose from {}", names()))
}

fn one_way(word: &str, text: &str, directory: &Path) -> Result<Way, String> {
    let rate = || text.parse::<Rate>().map(|rate| rate.0.unwrap_or(0));
    let mut way = Way::default();
    match word {
        "rate" | "up" | "down" => way.rate = Some(rate()?),
        "min" => way.min = Some(if text.trim() == "0" { 0 } else { rate()? }),
        "weight" => way.weight = Some(values::whole(text, 1..=HIGHEST_WEIGHT)?),
        "priority" => way.priority = Some(values::whole(text, -HIGHEST_PRIORITY..=HIGHEST_PRIORITY)?),
        "background" => way.background_us = Some(values::time(text)?),
        "block" => way.block = Some(values::block(text)?),
        "delay" => way.delay_us = Some(values::time(text)?),
        "jitter" => way.jitter_us = Some(values::time(text)?),
        "loss" => way.loss = Some(values::percentage(text)?),
        "reorder" => way.reorder = Some(values::percentage(text)?),
        "seed" => way.seed = Some(values::whole(text, 0..=u64::MAX)?),
        "queue" => way.queue = Some(values::queue(text)?),
        "trace" if values::is_none(text) => way.trace = Some(Trace::default()),
        "trace" if text.is_empty() => return Err("name a trace file, or none".into()),
        "trace" => way.trace = Some(Trace::read(&directory.join(text))?),
        "filter" => way.filter = Some(Filter::parse(text)?),
        _ => return Err(format!("{word} is not a word of policy")),
    }
    Ok(way)
}

/// One policy from its parts, of which a later one overrides an earlier one.
pub fn combine(parts: impl IntoIterator<Item = Policy>) -> Policy {
    parts.into_iter().fold(Policy::default(), |under, over| Policy {
        up: overlay(under.up, over.up),
        down: overlay(under.down, over.down),
        allow: over.allow.or(under.allow),
        deny: over.deny.or(under.deny),
        path: over.path.or(under.path),
        viflet: over.viflet.or(under.viflet),
    })
}

fn overlay(mut under: Way, over: Way) -> Way {
    // A profile's queue cannot outlast its rate. Only a profile sets a trace and a queue at once.
    if over.rate == Some(0) && under.rate.is_some() && under.trace == Some(Trace::default()) {
        under.queue = under.queue.and(Some(Queue::None));
    }
    Way {
        rate: over.rate.or(under.rate),
        min: over.min.or(under.min),
        weight: over.weight.or(under.weight),
        priority: over.priority.or(under.priority),
        background_us: over.background_us.or(under.background_us),
        block: over.block.or(under.block),
        delay_us: over.delay_us.or(under.delay_us),
        jitter_us: over.jitter_us.or(under.jitter_us),
        loss: over.loss.or(under.loss),
        reorder: over.reorder.or(under.reorder),
        seed: over.seed.or(under.seed),
        queue: over.queue.or(under.queue),
        trace: over.trace.or(under.trace),
        filter: over.filter.or(under.filter),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(word: &str, text: &str) -> Result<Policy, String> {
        parse(word, text, Path::new(""))
    }

    #[test]
    fn a_value_is_for_both_directions_or_a_pair() {
        let delays = |text| read("delay", text).map(|policy| (policy.up.delay_us, policy.down.delay_us));
        assert_eq!(delays("5ms"), Ok((Some(5000), Some(5000))));
        assert_eq!(delays("5ms, 0"), Ok((Some(5000), Some(0))));
        assert!(delays("5ms,").is_err() && delays("1ms,2ms,3ms").is_err());
        assert_eq!(read("priority", "-1,2").unwrap().up.priority, Some(-1));
        assert!(read("up", "1mbit,2mbit").is_err());
    }

    #[test]
    fn a_decimal_comma_is_not_taken_for_a_pair() {
        assert!(read("loss", "0,5%").unwrap_err().contains("0.5%"));
        assert_eq!(read("loss", "0%,5%").unwrap().down.loss, Some(5.0));
    }

    #[test]
    fn a_profiles_queue_goes_with_its_rate() {
        let policy = combine([read("profile", "3G").unwrap(), read("up", "none").unwrap()]);
        assert_eq!((policy.up.queue, policy.down.queue), (Some(Queue::None), Some(Queue::Us(600_000))));
    }

    #[test]
    fn traces_are_found_beside_the_file() {
        let directory = std::env::temp_dir().join(format!("netweir-traces-{}", std::process::id()));
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::write(directory.join("a"), "1\r\n3\r\n").unwrap();
        std::fs::write(directory.join("b,c"), "x").unwrap();
        let (pair, broken) = (parse("trace", "a,none", &directory), parse("trace", "b,c", &directory));
        std::fs::remove_dir_all(&directory).unwrap();
        let pair = pair.unwrap();
        assert_eq!(pair.up.trace, Some(Trace { name: "a".into(), gaps: vec![1, 2] }));
        assert_eq!(pair.down.trace, Some(Trace::default()));
        assert!(broken.unwrap_err().contains("/b,c:1: "));
    }
}
