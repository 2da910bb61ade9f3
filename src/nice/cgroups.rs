//! The control groups that tell a limited process's sockets from others'.
//!
//! Each is a child of the group that the process was in, with no controller of its own, so that the process
//! keeps its limits and stays with its service. Its name has the limit's pid, which is all that we store.

use super::processes;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

const PREFIX: &str = "weir-nice-";
/// Processes may fork while their group is emptied.
const MOST_PASSES: usize = 100;

/// The unified hierarchy, as far as we see it.
pub struct Hierarchy {
    pub top: File,
    mount_point: PathBuf,
    /// The group that is mounted there.
    root: PathBuf,
}

/// The root and the mount point of each mount of the hierarchy.
fn mounts(table: &str) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    table.lines().filter(|line| line.contains(" - cgroup2 ")).filter_map(|line| {
        let mut paths = line.split(' ').skip(3).map(|path| PathBuf::from(path.replace("\\040", " ")));
        paths.next().zip(paths.next())
    })
}

impl Hierarchy {
    pub fn find() -> Option<Hierarchy> {
        let table = fs::read("/proc/self/mountinfo").ok()?;
        let table = String::from_utf8_lossy(&table);
        // A later mount may hide one.
        let visible = mounts(&table).filter(|(_, at)| at.join("cgroup.procs").exists());
        let (root, mount_point) = visible.min_by_key(|(root, _)| root.components().count())?;
        Some(Hierarchy { top: File::open(&mount_point).ok()?, mount_point, root })
    }

    /// `None` if it is outside what we see.
    pub fn group_of(&self, pid: i32) -> Option<PathBuf> {
        let group = PathBuf::from(processes::group(pid).filter(|group| !group.starts_with("/.."))?);
        Some(self.mount_point.join(group.strip_prefix(&self.root).ok()?))
    }

    pub fn groups_of(&self, limit: i32) -> impl Iterator<Item = PathBuf> + use<> {
        self.ours().into_iter().filter(move |(of, _)| *of == limit).map(|(_, group)| group)
    }

    /// Those of all limits, each with its limit's pid.
    pub fn ours(&self) -> Vec<(i32, PathBuf)> {
        let (mut found, mut next) = (Vec::new(), vec![self.mount_point.clone()]);
        while let Some(group) = next.pop() {
            match limit_of(Path::new(group.file_name().unwrap_or_default())) {
                Some(pid) => found.push((pid, group)),
                None => next.extend(subgroups(&group)),
            }
        }
        found
    }
}

fn subgroups(group: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

/// The pid of the limit that a group is under.
pub fn limit_of(group: &Path) -> Option<i32> {
    group.iter().find_map(|name| name.to_str()?.strip_prefix(PREFIX)?.parse().ok())
}

pub fn below(group: &Path, limit: i32) -> PathBuf {
    group.join(format!("{PREFIX}{limit}"))
}

pub fn enter(group: &Path, pid: i32) -> io::Result<()> {
    fs::write(group.join("cgroup.procs"), pid.to_string())
}

pub fn members(group: &Path) -> Vec<i32> {
    let listed = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 0).collect()
}

/// It is ready with `POLLPRI` once the answer may have changed.
pub fn events_if_populated(group: &Path) -> Option<File> {
    let events = File::open(group.join("cgroup.events")).ok()?;
    io::read_to_string(&events).ok()?.contains("populated 1").then_some(events)
}

/// Puts its processes back, and removes it.
pub fn dissolve(group: &Path) -> io::Result<()> {
    let mut passes = 0;
    loop {
        for pid in members(group) {
            // It may have ended. Any other failure shows below.
            let _ = enter(group.parent().unwrap_or(group), pid);
        }
        subgroups(group).for_each(|empty| drop(fs::remove_dir(empty)));
        match fs::remove_dir(group) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && passes < MOST_PASSES => passes += 1,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            outcome => return outcome,
        }
        netweir_sys::process::pause(1_000_000);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unified_hierarchy_is_found_beside_the_old_ones() {
        let table = "30 25 0:26 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                     31 25 0:27 /box /my\\040groups rw shared:9 - cgroup2 cgroup2 rw\n";
        assert_eq!(mounts(table).collect::<Vec<_>>(), [("/box".into(), "/my groups".into())]);
        assert_eq!(limit_of(&below(Path::new("/a.service"), 42).join("own")), Some(42));
        assert_eq!(limit_of(Path::new("/weir-nice-x")), None);
    }
}
