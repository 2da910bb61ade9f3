//! The settings of a plug-in that are for the host: its limits, and what happens when it fails.

use crate::values;
use netweir_tree::{MICROSECOND, MILLISECOND, SECOND};

/// The module does not see these.
pub const KEYS: [&str; 8] =
    ["max-call", "max-work", "max-cpu", "max-memory", "max-packets", "max-hold", "on-failure", "dir"];

/// Times are nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub call: u64,
    pub work: u64,
    /// Per cent.
    pub cpu: u64,
    pub memory: u64,
    pub packets: u64,
    pub hold: u64,
    pub blocks: bool,
    /// Whether it sees what goes up, and what goes down.
    pub sees: [bool; 2],
}

const USUAL: Limits = Limits {
    call: 10 * MILLISECOND,
    work: SECOND,
    cpu: 50,
    memory: 16 << 20,
    packets: 4096,
    hold: 10 * SECOND,
    blocks: false,
    sees: [true; 2],
};
const HIGHEST: Limits = Limits {
    call: 100 * MILLISECOND,
    work: 60 * SECOND,
    cpu: 100,
    memory: 256 << 20,
    packets: 65535,
    hold: 60 * SECOND,
    ..USUAL
};
/// Both the usual and the highest, for all but the server's owner.
const OF_OTHERS: Limits = Limits { cpu: 10, ..USUAL };

pub fn size(text: &str) -> Result<u64, String> {
    let lower = text.to_ascii_lowercase();
    let units = [("kib", 1 << 10), ("mib", 1 << 20), ("kb", 1000), ("mb", 1_000_000)];
    let read = |(unit, bytes): (&str, u64)| lower.strip_suffix(unit)?.trim().parse::<u64>().ok()?.checked_mul(bytes);
    units.into_iter().find_map(read).ok_or("write a size like 512KiB or 16MiB".into())
}

pub fn show_size(bytes: u64) -> String {
    if bytes.is_multiple_of(1 << 20) { format!("{}MiB", bytes >> 20) } else { format!("{}KiB", bytes >> 10) }
}

pub fn show_time(nanoseconds: u64) -> String {
    values::show_time(nanoseconds / MICROSECOND)
}

impl Limits {
    pub fn parse(settings: &[(String, String)], of_owner: bool) -> Result<Limits, String> {
        let (mut limits, highest) = if of_owner { (USUAL, HIGHEST) } else { (OF_OTHERS, OF_OTHERS) };
        for (key, text) in settings {
            limits.set(&key.to_ascii_lowercase(), text, &highest).map_err(|cause| format!("{key}: {cause}"))?;
        }
        Ok(limits)
    }

    fn set(&mut self, key: &str, text: &str, highest: &Limits) -> Result<(), String> {
        let within = |value: u64, most: u64, show: fn(u64) -> String| match value {
            0 => Err("a limit cannot be lifted; give one above zero".to_owned()),
            _ if value <= most => Ok(value),
            _ if *highest == HIGHEST => Err(format!("it can be {} at most", show(most))),
            _ => Err(format!("only the server's owner may raise it above {}", show(most))),
        };
        let time = |most| within(values::time(text)? * MICROSECOND, most, show_time);
        let word = text.to_ascii_lowercase();
        match key {
            "max-call" => self.call = time(highest.call)?,
            "max-work" => self.work = time(highest.work)?,
            "max-hold" => self.hold = time(highest.hold)?,
            "max-cpu" => {
                let share = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
                self.cpu = within(share.ok_or("write a share like 20%")?, highest.cpu, |most| format!("{most}%"))?;
            }
            "max-memory" => self.memory = within(size(text)?, highest.memory, show_size)?,
            "max-packets" => {
                self.packets =
                    within(values::whole(text, 1..=HIGHEST.packets)?, highest.packets, |most| most.to_string())?
            }
            "on-failure" if ["queue", "block"].contains(&word.as_str()) => self.blocks = word == "block",
            "on-failure" => return Err("write queue or block".into()),
            "dir" if ["up", "down"].contains(&word.as_str()) => self.sees = [word == "up", word == "down"],
            "dir" => return Err("write up or down".into()),
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(key: &str, value: &str, of_owner: bool) -> Result<Limits, String> {
        Limits::parse(&[(key.into(), value.into())], of_owner)
    }

    #[test]
    fn only_the_owner_raises_a_limit_and_nobody_lifts_one() {
        assert_eq!(read("Max-Memory", "64 mib", true).map(|limits| limits.memory), Ok(64 << 20));
        assert_eq!(read("max-call", "1ms", false).map(|limits| (limits.call, limits.cpu)), Ok((MILLISECOND, 10)));
        assert_eq!(
            read("max-cpu", "11%", false).unwrap_err(),
            "max-cpu: only the server's owner may raise it above 10%"
        );
        assert_eq!(read("max-call", "1s", true).unwrap_err(), "max-call: it can be 100ms at most");
        assert!(read("max-hold", "none", true).is_err() && read("on-failure", "drop", true).is_err());
    }
}
