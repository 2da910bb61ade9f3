//! Rates, as users write them.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

const LOWEST: u64 = 1000;
const HIGHEST: u64 = 1_000_000_000_000;

/// A ceiling in bits per second, or none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Rate(pub Option<u64>);

/// Splits a leading `k`, `Mi`... off a unit.
fn multiplier(unit: &str) -> (u64, &str) {
    let power = unit.chars().next().and_then(|first| "kmgt".find(first.to_ascii_lowercase()));
    let Some(power) = power.and_then(|power| u32::try_from(power + 1).ok()) else { return (1, unit) };
    match unit[1..].strip_prefix(['i', 'I']) {
        Some(rest) => (1024u64.pow(power), rest),
        None => (1000u64.pow(power), &unit[1..]),
    }
}

/// The bits in one of a unit that has lost its multiplier.
fn bits_in(unit: &str, multiplier: &str) -> Option<u64> {
    match unit.to_ascii_lowercase().as_str() {
        "bit" | "bits" | "bit/s" | "bits/s" => Some(1),
        "byte" | "bytes" | "byte/s" | "bytes/s" => Some(8),
        "bps" | "b/s" if unit.starts_with('b') => Some(1),
        "b/s" => Some(8),
        // In `5MBPS`, the capital B may be just a capital.
        "bps" if unit == "Bps" => Some(8),
        "b" if unit == "B" && !multiplier.is_empty() => Some(8),
        _ => None,
    }
}

/// A decimal number times `unit`, rounded down; `None` if it is no number.
fn scaled(number: &str, unit: u64) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let fraction = &fraction[..fraction.len().min(12)];
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.saturating_mul(unit.into()) / 10u128.pow(u32::try_from(fraction.len()).ok()?))
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Rate, String> {
        const EXAMPLES: &str = "write it like 5mbit, 1.5gbit, 500kB/s or 2MiB/s, or none";
        let text = text.trim();
        if text.eq_ignore_ascii_case("none") {
            return Ok(Rate(None));
        }
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        if number.matches('.').count() > 1 || scaled(number, u64::MAX).is_none_or(|value| value == 0) {
            return Err(format!("a rate starts with a positive number; {EXAMPLES}"));
        }
        let unit = unit.trim_start();
        let (factor, rest) = multiplier(unit);
        let prefix = &unit[..unit.len() - rest.len()];
        let Some(bits) = bits_in(rest, prefix) else {
            return Err(if ["", "b", "bps", "/s"].contains(&rest.to_ascii_lowercase().as_str()) {
                let lower = prefix.to_ascii_lowercase();
                let prefix = prefix.replace('m', "M").replace('g', "G").replace('t', "T");
                format!("bits or bytes? write {number}{lower}bit for bits or {number}{prefix}B/s for bytes per second")
            } else {
                format!("unknown unit; {EXAMPLES}")
            });
        };
        match scaled(number, factor * bits).and_then(|rate| u64::try_from(rate).ok()) {
            Some(rate @ LOWEST..=HIGHEST) => Ok(Rate(Some(rate))),
            _ => Err("a rate must be between 1kbit and 1tbit; use none for no limit".into()),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Some(rate) = self.0 else { return out.write_str("none") };
        let units = [(1e9, "gbit"), (1e6, "mbit")];
        let (size, unit) = units.into_iter().find(|unit| rate as f64 >= unit.0).unwrap_or((1e3, "kbit"));
        write!(out, "{}{unit}", rate as f64 / size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_as_people_write_them() {
        for (text, bits) in [
            ("5mbit", 5_000_000),
            ("5Mbps", 5_000_000),
            (" 5 Mbit/s ", 5_000_000),
            ("5MBIT", 5_000_000),
            ("5Mb/s", 5_000_000),
            ("512Kbps", 512_000),
            ("1.5gbit", 1_500_000_000),
            (".5mbit", 500_000),
            ("500kB/s", 4_000_000),
            ("1MBps", 8_000_000),
            ("2MiB/s", 16_777_216),
            ("9600bit", 9600),
        ] {
            assert_eq!(text.parse(), Ok(Rate(Some(bits))), "{text}");
            assert_eq!(Rate(Some(bits)).to_string().parse(), Ok(Rate(Some(bits))));
        }
        assert_eq!("None".parse(), Ok(Rate(None)));
    }

    #[test]
    fn an_ambiguous_rate_shows_both_readings() {
        for (text, bits, bytes) in
            [("5", "5bit", "5B/s"), ("5M", "5mbit", "5MB/s"), ("5MBPS", "5mbit", "5MB/s"), ("5mb", "5mbit", "5MB/s")]
        {
            let error = text.parse::<Rate>().unwrap_err();
            assert!(error.contains(bits) && error.contains(bytes), "{error}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        let huge = format!("{}tbit", "9".repeat(38));
        for text in
            ["", "-5mbit", "0mbit", "999bit", "2tbit", "1e9bit", "1.2.3mbit", "1,5mbit", "5é", "mbit", ".", &huge]
        {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }
}
