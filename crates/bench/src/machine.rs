//! What the whole machine is, and what it has spent, from `/proc`.

use anyhow::{Context, Result};
use serde::Serialize;
use std::fs::read_to_string;

/// The hardware and kernel, for the head of a report.
pub fn describe() -> String {
    let cpuinfo = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'))
        .map_or("an unknown CPU", |(_, model)| model.trim());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{cores} cores of {model}, Linux {}", rustix::system::uname().release().to_string_lossy())
}

/// Seconds that all cores have been busy since boot.
pub fn busy_seconds() -> Result<f64> {
    let ticks = busy_ticks(&read_to_string("/proc/stat")?).context("cannot parse /proc/stat")?;
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}

/// Leaves out idle, I/O wait and steal. Guest time is already part of user time.
fn busy_ticks(stat: &str) -> Option<f64> {
    let fields = stat.lines().next()?.strip_prefix("cpu ")?.split_whitespace();
    let fields: Vec<f64> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let [user, nice, system, _idle, _iowait, irq, softirq, ..] = fields[..] else {
        return None;
    };
    Some(user + nice + system + irq + softirq)
}

/// The kernel's memory, in bytes, for all namespaces together.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct KernelMemory {
    /// Includes the structures of sockets, pipes and epoll entries.
    pub slab: f64,
    /// Pages charged to TCP for buffers.
    pub tcp_buffers: f64,
}

impl KernelMemory {
    pub fn read() -> Result<Self> {
        let slab = number_after(&read_to_string("/proc/meminfo")?, "Slab:");
        let pages = number_after(&read_to_string("/proc/net/sockstat")?, "mem");
        Ok(Self {
            slab: slab.context("no Slab in /proc/meminfo")? * 1024.0,
            tcp_buffers: pages.context("no TCP memory in /proc/net/sockstat")? * rustix::param::page_size() as f64,
        })
    }
}

/// The number that follows the first occurrence of the word `key`.
pub fn number_after(text: &str, key: &str) -> Option<f64> {
    text.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_and_stolen_time_are_not_work() {
        assert_eq!(busy_ticks("cpu  1 2 4 1000 500 8 16 900 0 0\ncpu0 1 1"), Some(31.0));
        assert_eq!(busy_ticks("cpu  1 2"), None);
    }

    #[test]
    fn keys_match_whole_words() {
        assert_eq!(number_after("Pss_Anon: 1 kB\nPss: 12 kB", "Pss:"), Some(12.0));
        assert_eq!(number_after("TCP: inuse 1 alloc 1 mem 7\nUDP: inuse 0 mem 3", "mem"), Some(7.0));
    }
}
