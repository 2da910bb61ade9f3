//! The command keeps its user's ids inside its user namespace.

use rustix::process::{getegid, geteuid};
use std::fs;
use std::io;

/// Each range of ids that exists in the namespace of the calling process, as (first, count).
fn ranges(map: &str) -> Vec<(u64, u64)> {
    let text = fs::read_to_string(format!("/proc/self/{map}")).unwrap_or_default();
    let range = |line: &str| {
        let mut fields = line.split_whitespace().map(str::parse);
        Some((fields.next()?.ok()?, fields.nth(1)?.ok()?))
    };
    text.lines().filter_map(range).collect()
}

/// Maps the ids of a child in a new user namespace to themselves: all of them for root,
/// so that files and `su` work as outside, and otherwise just the user's.
pub fn map(child: i32) -> io::Result<()> {
    let write = |file: &str, text: &str| fs::write(format!("/proc/{child}/{file}"), text);
    for (map, own) in [("uid_map", geteuid().as_raw()), ("gid_map", getegid().as_raw())] {
        let all = || ranges(map).iter().map(|(first, count)| format!("{first} {first} {count}\n")).collect::<String>();
        if !(geteuid().is_root() && write(map, &all()).is_ok()) {
            write("setgroups", "deny")?;
            write(map, &format!("{own} {own} 1"))?;
        }
    }
    Ok(())
}

/// The range of groups around this process's own, as `ping_group_range` takes it.
pub fn groups() -> String {
    let own = u64::from(getegid().as_raw());
    let around = ranges("gid_map").into_iter().find(|(first, count)| (*first..first + count).contains(&own));
    let (first, count) = around.unwrap_or((own, 1));
    format!("{first} {}", (first + count - 1).min(i32::MAX as u64))
}
