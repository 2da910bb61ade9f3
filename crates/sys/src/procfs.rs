//! Reading `/proc`, whose entries may vanish at any time.

use std::fs;

/// The pids or descriptors that a directory lists.
pub fn numbers_in(directory: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// One of a process's files. A name in it may be any bytes.
pub fn read(pid: i32, file: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// A field of `/proc/PID/status`.
pub fn status(pid: i32, field: &str) -> Option<String> {
    Some(read(pid, "status")?.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t"))?.into())
}

/// One that is a number.
pub fn status_of(pid: i32, field: &str) -> Option<i32> {
    status(pid, field)?.trim().parse().ok()
}
