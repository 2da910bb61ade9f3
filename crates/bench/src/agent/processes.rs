//! The memory and exact CPU time of the lab's processes.

use crate::machine::number_after;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fs::{read_dir, read_link, read_to_string};
use std::path::Path;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Process {
    pub pid: u32,
    /// The name of the file that it runs.
    pub program: String,
    /// It runs the benchmark's own binary, so it is load and not a contender.
    pub is_load: bool,
    /// Unknown if the process may not be inspected.
    pub pss_bytes: Option<f64>,
    /// The scheduler's count for the living threads, which is far finer than ticks.
    pub cpu_seconds: f64,
    /// The inodes of its pipes; processes may share them.
    pub pipes: BTreeSet<String>,
}

pub fn list() -> Result<Vec<Process>> {
    let ourselves = std::env::current_exe()?;
    let pids = read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Ok(pids.filter(|pid| *pid != std::process::id()).filter_map(|pid| inspect(pid, &ourselves)).collect())
}

/// Far quicker than [`list`] where processes have thousands of descriptors.
pub fn contenders_cpu() -> Result<f64> {
    let ourselves = std::env::current_exe()?;
    let directories = read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(|path| !path.is_symlink());
    Ok(directories.filter(|directory| !is_load(directory, &ourselves)).map(|directory| cpu_seconds(&directory)).sum())
}

fn is_load(directory: &Path, ourselves: &Path) -> bool {
    read_link(directory.join("exe")).is_ok_and(|exe| exe == ourselves)
}

fn cpu_seconds(directory: &Path) -> f64 {
    let tasks = read_dir(directory.join("task")).into_iter().flatten().flatten();
    tasks.filter_map(|task| run_time(&read_to_string(task.path().join("schedstat")).ok()?)).sum()
}

/// Nothing if the process has ended.
fn inspect(pid: u32, ourselves: &Path) -> Option<Process> {
    let directory = Path::new("/proc").join(pid.to_string());
    // A zombie has no memory to report.
    number_after(&read_to_string(directory.join("status")).ok()?, "VmRSS:")?;
    let entries = |name| read_dir(directory.join(name)).into_iter().flatten().flatten().map(|entry| entry.path());
    let rollup = read_to_string(directory.join("smaps_rollup")).unwrap_or_default();
    Some(Process {
        pid,
        program: read_link(directory.join("exe"))
            .unwrap_or_default()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        is_load: is_load(&directory, ourselves),
        pss_bytes: number_after(&rollup, "Pss:").map(|kibibytes| kibibytes * 1024.0),
        cpu_seconds: cpu_seconds(&directory),
        pipes: entries("fd")
            .filter_map(|fd| Some(read_link(fd).ok()?.to_str()?.strip_prefix("pipe:")?.to_owned()))
            .collect(),
    })
}

fn run_time(schedstat: &str) -> Option<f64> {
    Some(schedstat.split_whitespace().next()?.parse::<f64>().ok()? / 1e9)
}

/// The CPU seconds that the processes in `after` used since `before`.
pub fn cpu_between(before: &[Process], after: &[Process]) -> f64 {
    let earlier = |pid| before.iter().find(|process| process.pid == pid).map_or(0.0, |process| process.cpu_seconds);
    // A thread that ends takes its time with it.
    after.iter().map(|process| (process.cpu_seconds - earlier(process.pid)).max(0.0)).fold(0.0, |sum, used| sum + used)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_time_is_the_first_field_in_nanoseconds() {
        assert_eq!(run_time("1500000000 102953 1\n"), Some(1.5));
    }

    #[test]
    fn new_processes_count_whole_and_ended_ones_not_at_all() {
        let process = |pid, cpu_seconds| Process {
            pid,
            is_load: false,
            program: String::new(),
            pss_bytes: None,
            cpu_seconds,
            pipes: [].into(),
        };
        assert_eq!(cpu_between(&[process(1, 2.0), process(2, 9.0)], &[process(1, 2.5), process(3, 1.0)]), 1.5);
    }
}
