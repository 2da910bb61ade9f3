//! A namespace, by the pid or the path that names it. Our descriptors keep it alive, so it is the name that we watch.

use super::Duty;
use netweir_server::Running;
use netweir_server::guests::attached::Namespace;
use netweir_server::guests::command::describe;
use netweir_sys::{Errno, Fd, now};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// For what inotify misses: an unmounting, or everything if the user's instances are used up.
const LOOK_INTERVAL: u64 = 1_000_000_000;

pub struct Target {
    pub namespace: Namespace,
    /// Zero for a path.
    pub pid: i32,
    /// What the guest is named after.
    pub subject: PathBuf,
    /// Ends the guest's time.
    pub watch: Option<Box<dyn Duty>>,
}

impl Target {
    pub fn process(pid: i32, user: Option<&Path>) -> Result<Target, String> {
        let ended = Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let ended = ended.map_err(|errno| {
            format!("cannot attach to process {pid}: {}; `lsns -t net` lists namespaces", describe(errno))
        })?;
        let namespace = Namespace::open(format!("/proc/{pid}/ns/net").as_ref(), user)?;
        let subject = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().into();
        Ok(Target { namespace, pid, subject, watch: Some(Box::new(Readable(ended))) })
    }

    /// A bare name is one of `ip netns`'s, unless a file here has it.
    pub fn path(path: &Path, user: Option<&Path>) -> Result<Target, String> {
        if let Some(pid) =
            path.to_str().and_then(|text| text.strip_prefix("/proc/")?.strip_suffix("/ns/net")?.parse().ok())
        {
            return Target::process(pid, user);
        }
        let is_a_name = path.parent() == Some(Path::new("")) && !path.exists();
        let path =
            if is_a_name { Path::new("/run/netns").join(path) } else { std::path::absolute(path).map_err(describe)? };
        let namespace = Namespace::open(&path, user)?;
        let watcher = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok().filter(|watcher| {
            inotify::add_watch(watcher, path.parent().unwrap_or(&path), WatchFlags::DELETE | WatchFlags::MOVED_FROM)
                .is_ok()
        });
        let identity = namespace.network.metadata().map(|data| (data.dev(), data.ino())).map_err(describe)?;
        Ok(Target {
            namespace,
            pid: 0,
            subject: path.clone(),
            watch: Some(Box::new(Named { path, identity, watcher })),
        })
    }
}

/// Ends the guest's time once it can be read, or is closed at its other end.
pub struct Readable(pub OwnedFd);

impl Duty for Readable {
    fn sources(&self) -> Vec<Fd> {
        vec![Fd::of(&self.0)]
    }

    fn tend(&mut self, _: &Running) -> Option<i32> {
        (Fd::of(&self.0).poll(libc::POLLIN, 0) != 0).then_some(0)
    }
}

struct Named {
    path: PathBuf,
    identity: (u64, u64),
    watcher: Option<OwnedFd>,
}

impl Duty for Named {
    fn sources(&self) -> Vec<Fd> {
        self.watcher.iter().map(Fd::of).collect()
    }

    fn due(&self) -> Option<u64> {
        Some(now() + if self.watcher.is_some() { LOOK_INTERVAL } else { LOOK_INTERVAL / 5 })
    }

    fn tend(&mut self, _: &Running) -> Option<i32> {
        let _ = self.watcher.as_ref().map(|watcher| Fd::of(watcher).read(&mut [0; 4096]));
        let is_there = self.path.metadata().is_ok_and(|data| (data.dev(), data.ino()) == self.identity);
        (!is_there).then_some(0)
    }
}
