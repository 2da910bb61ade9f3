//! A control group that the lab takes for the top one, so that what it attaches there touches nothing outside.

use crate::{Lab, Process};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Dropping it kills its processes and removes it.
pub struct ControlGroup {
    parent: File,
    name: String,
}

impl ControlGroup {
    /// A shell's line that puts the shell in it. Only root may.
    pub const ENTER: &str = "echo $$ >/run/lab/cgroup/cgroup.procs";
}

impl Lab {
    /// Makes a child of the caller's group, and mounts it. It needs real root.
    pub fn control_group(&self) -> io::Result<ControlGroup> {
        let run = |script: &str| Process::run(self.host_root("sh").args(["-ec", script]))?.succeeded();
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let own = own.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
        let (parent, name) = (format!("/run/lab/all{own}"), format!("netweir-lab-{}", self.init.id()));
        run("mkdir /run/lab/all /run/lab/cgroup; mount -t cgroup2 none /run/lab/all")?;
        let group = ControlGroup { parent: File::open(self.path(&parent))?, name };
        let path = format!("{parent}/{}", group.name);
        run(&format!("mkdir '{path}'; mount --bind '{path}' /run/lab/cgroup; umount -l /run/lab/all")).map(|_| group)
    }
}

fn remove(group: &Path) -> io::Result<()> {
    for entry in fs::read_dir(group)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&entry.path())?;
    }
    fs::remove_dir(group)
}

impl Drop for ControlGroup {
    fn drop(&mut self) {
        let group = PathBuf::from(format!("/proc/self/fd/{}/{}", self.parent.as_raw_fd(), self.name));
        let _ = fs::write(group.join("cgroup.kill"), "1");
        for _ in 0..100 {
            if remove(&group).is_ok() || !group.exists() {
                return;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
