//! A set of ports, as users write it.

use serde::{Deserialize, Serialize};
use std::str::FromStr;

/// Ranges, each as its first and last port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Ports(pub Vec<(u16, u16)>);

impl Ports {
    pub const MOST_RANGES: usize = 32;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, port: u16) -> bool {
        self.0.iter().any(|&(first, last)| (first..=last).contains(&port))
    }
}

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Ports, String> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Ports(vec![(0, u16::MAX)]));
        }
        let range = |word: &str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            Some((first.trim().parse().ok()?, last.trim().parse().ok()?))
                .filter(|(first, last)| (1..=*last).contains(first))
        };
        match text.split(',').map(range).collect::<Option<Vec<_>>>() {
            Some(ranges) if ranges.len() <= Ports::MOST_RANGES => Ok(Ports(ranges)),
            Some(_) => Err(format!("at most {} ports or ranges fit; use wider ranges, or all", Ports::MOST_RANGES)),
            None => Err("write ports from 1 to 65535 like 5432 or 80,8000-8010, or all".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges_are_read() {
        assert_eq!("80, 8000-8010".parse(), Ok(Ports(vec![(80, 80), (8000, 8010)])));
        assert!("ALL".parse::<Ports>().unwrap().contains(65535));
        for text in ["", "0", "9-8", "65536", "80,", "http", &["1"; 33].join(",")] {
            assert!(text.parse::<Ports>().is_err(), "{text}");
        }
    }
}
