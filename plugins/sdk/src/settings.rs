//! The `KEY=VALUE` words after the module's name. A bad value ends the plug-in with a message that says what to give,
//! so read them in `start`, where that refuses the module.

use crate::{Address, Classifier, fail, host};
use std::ops::RangeInclusive;
use std::time::Duration;

/// What a setting can be read as.
pub trait Value: Sized {
    /// Follows "give" in the message about a bad value.
    const EXPECTED: &str;

    fn parse(text: &str) -> Option<Self>;
}

/// A key that may be given once.
pub fn one<T: Value>(key: &str) -> Option<T> {
    only(key).map(|text| parse(key, &text))
}

/// A key that must be given once.
pub fn required<T: Value>(key: &str) -> T {
    one(key).unwrap_or_else(|| fail(&format!("{key} is missing; give {key}= with {}", T::EXPECTED)))
}

/// A key that may be repeated.
pub fn all<T: Value>(key: &str) -> Vec<T> {
    (0..).map_while(|index| nth(key, index)).map(|text| parse(key, &text)).collect()
}

/// A key that may be given once, as a number in a range.
pub fn number(key: &str, range: RangeInclusive<usize>) -> Option<usize> {
    let text = only(key)?;
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.or_else(|| refuse(key, &text, &format!("a whole number from {} to {}", range.start(), range.end())))
}

fn nth(key: &str, index: usize) -> Option<String> {
    let mut bytes = vec![0; host::setting(key, index, &mut [])?];
    host::setting(key, index, &mut bytes);
    String::from_utf8(bytes).ok()
}

fn only(key: &str) -> Option<String> {
    if host::setting(key, 1, &mut []).is_some() {
        fail(&format!("{key} is given twice; give it once"));
    }
    nth(key, 0)
}

fn parse<T: Value>(key: &str, text: &str) -> T {
    T::parse(text).unwrap_or_else(|| refuse(key, text, T::EXPECTED))
}

fn refuse(key: &str, text: &str, expected: &str) -> ! {
    fail(&format!("cannot use {key}={text}; give {expected}"))
}

impl Value for String {
    const EXPECTED: &str = "some text";

    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

/// A port.
impl Value for std::num::NonZeroU16 {
    const EXPECTED: &str = "a whole number from 1 to 65535";

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl Value for Duration {
    const EXPECTED: &str = "a whole number above zero with us, ms or s, like 5ms";

    fn parse(text: &str) -> Option<Self> {
        let units = [("us", 1_000), ("ms", 1_000_000), ("s", 1_000_000_000)];
        let (number, unit) = units.into_iter().find_map(|(name, unit)| Some((text.strip_suffix(name)?, unit)))?;
        let number: u64 = number.parse().ok().filter(|number| *number > 0)?;
        number.checked_mul(unit).map(Self::from_nanos)
    }
}

impl Value for Address {
    const EXPECTED: &str = "an address and a port, like 192.0.2.2:9000 or [2001:db8::2]:9000";

    fn parse(text: &str) -> Option<Self> {
        Self::parse(text)
    }
}

impl Value for Classifier {
    const EXPECTED: &str = "a match, like tcp dst port 443";

    fn parse(text: &str) -> Option<Self> {
        Some(Self::new(text))
    }
}
