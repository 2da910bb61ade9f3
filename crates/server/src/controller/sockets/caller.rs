//! The thread that makes a call: its descriptors, its epoll instances and its signals.

use crate::controller::census::status_of;
use crate::controller::supervisor::int;
use netweir_sys::notify::Call;
use netweir_sys::{Errno, Fd, Result, now, process};
use netweir_tree::MILLISECOND;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::rc::Rc;

const MOST_REMEMBERED: usize = 512;
/// We hear of a new epoll instance before it exists. For this long, a search may miss it, and is not kept.
const SETTLING: u64 = 50 * MILLISECOND;
/// So many entries are searched for a socket's.
const MOST_ENTRIES: usize = 65536;

#[derive(Clone)]
pub struct Thread {
    pub id: i32,
    pub pid: i32,
    handle: Rc<OwnedFd>,
}

/// A socket's place in an epoll instance.
pub struct Entry {
    pub epoll: OwnedFd,
    pub events: u32,
    pub data: u64,
}

#[derive(Default)]
pub struct Callers {
    /// Each with the numbers of its process's epoll instances, if they are known.
    threads: HashMap<i32, (Thread, Option<Vec<i32>>)>,
    /// By pid: until when a search is not kept.
    unsettled: HashMap<i32, u64>,
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split_once(name)?.1.split_whitespace().next()
}

fn mask(status: &str, name: &str) -> u64 {
    field(status, name).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0)
}

/// Without its name, which it chooses itself.
fn status_text(thread: i32) -> String {
    let status = std::fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status).split_once('\n').map_or(String::new(), |(_, rest)| rest.into())
}

/// What has become of a thread while it waits for us.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signalled {
    No,
    /// Its process has a signal, which may be for another thread.
    Perhaps,
    Yes,
}

impl Thread {
    fn open(id: i32) -> Result<Thread> {
        const THREAD: u32 = libc::O_EXCL as u32;
        let open = |pid: i32, flags| {
            pidfd_open(Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH)?, PidfdFlags::from_bits_retain(flags))
        };
        if let Ok(handle) = open(id, 0) {
            return Ok(Thread { id, pid: id, handle: Rc::new(handle) });
        }
        let pid = status_of(id, "Tgid").ok_or(Errno::SRCH)?;
        // Before Linux 6.9, only a whole process has a handle.
        Ok(Thread { id, pid, handle: Rc::new(open(id, THREAD).or_else(|_| open(pid, 0))?) })
    }

    pub fn borrow(&self, fd: i32) -> Result<OwnedFd> {
        pidfd_getfd(&*self.handle, fd, PidfdGetfdFlags::empty())
    }

    /// It is readable once the thread has ended.
    pub fn handle(&self) -> Fd {
        Fd::of(&*self.handle)
    }

    pub fn has_room_for_a_descriptor(&self) -> bool {
        let open =
            rustix::fs::stat(format!("/proc/{}/fd", self.id)).map_or(0, |directory| directory.st_size.unsigned_abs());
        process::descriptor_limit(self.pid).is_ok_and(|limit| open < limit)
    }

    pub fn may_bind_low_ports(&self) -> bool {
        mask(&status_text(self.id), "CapEff:") & rustix::thread::CapabilitySet::NET_BIND_SERVICE.bits() != 0
    }

    /// Only a fatal signal ends a call that we have taken up, so we look for the others.
    pub fn signalled(&self) -> Signalled {
        let status = status_text(self.id);
        let [own, shared] = ["SigPnd:", "ShdPnd:"].map(|name| mask(&status, name) & !mask(&status, "SigBlk:") != 0);
        // A stop of the whole process is no signal of this thread's, but waits for it all the same.
        let stopping = self.id != self.pid && field(&status_text(self.pid), "State:") == Some("T");
        match shared {
            _ if stopping => Signalled::Yes,
            // The kernel gives a process's signals to its first thread, if that takes them.
            _ if own || (shared && self.id == self.pid) => Signalled::Yes,
            true => Signalled::Perhaps,
            false => Signalled::No,
        }
    }

    pub fn closes_on_exec(&self, fd: i32) -> Option<bool> {
        let mut text = [0; 128];
        let size = std::fs::File::open(format!("/proc/{}/fdinfo/{fd}", self.id))
            .and_then(|mut file| file.read(&mut text))
            .ok()?;
        let flags = i32::from_str_radix(field(str::from_utf8(&text[..size]).ok()?, "flags:")?, 8).ok()?;
        Some(flags & libc::O_CLOEXEC != 0)
    }

    fn epolls(&self) -> Option<Vec<i32>> {
        let is_epoll = |entry: &std::fs::DirEntry| {
            std::fs::read_link(entry.path()).is_ok_and(|link| link.as_os_str() == "anon_inode:[eventpoll]")
        };
        let entries = std::fs::read_dir(format!("/proc/{}/fd", self.id)).ok()?.flatten();
        Some(entries.filter(is_epoll).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    /// The outer `None` is for a search that failed.
    fn entry(&self, epoll: i32, fd: i32, inode: u64) -> Option<Option<Entry>> {
        let file = std::fs::File::open(format!("/proc/{}/fdinfo/{epoll}", self.id)).ok()?;
        for (count, line) in BufReader::new(file).lines().enumerate() {
            let line = line.ok().filter(|_| count < MOST_ENTRIES)?;
            if field(&line, "tfd:").and_then(|number| number.parse().ok()) == Some(fd) && mask(&line, "ino:") == inode {
                let (events, data) = (mask(&line, "events:").try_into().ok()?, mask(&line, "data:"));
                return Some(Some(Entry { epoll: self.borrow(epoll).ok()?, events, data }));
            }
        }
        Some(None)
    }
}

impl Callers {
    pub fn thread(&mut self, id: i32) -> Result<Thread> {
        if let Some((thread, _)) = self.threads.get(&id) {
            return Ok(thread.clone());
        }
        if self.threads.len() >= MOST_REMEMBERED {
            self.threads.clear();
        }
        Thread::open(id).inspect(|thread| drop(self.threads.insert(id, (thread.clone(), None))))
    }

    /// The caller, and a copy of the descriptor that its call names.
    pub fn borrow(&mut self, call: &Call, calls: Fd) -> Result<(Thread, OwnedFd)> {
        let (id, fd) = (call.thread.cast_signed(), int(call.arguments[0]));
        let attempt =
            |callers: &mut Callers| callers.thread(id).and_then(|thread| Ok((thread.clone(), thread.borrow(fd)?)));
        // An earlier thread may have had the same id.
        let found = attempt(self).or_else(|_| {
            self.threads.remove(&id);
            attempt(self)
        });
        found.and_then(|found| if call.is_waiting(calls) { Ok(found) } else { Err(Errno::SRCH) })
    }

    pub fn expect_an_epoll(&mut self, call: &Call) {
        let (id, time) = (call.thread.cast_signed(), now());
        self.threads.remove(&id);
        let Ok(Thread { pid, .. }) = self.thread(id) else { return };
        self.threads.values_mut().filter(|(thread, _)| thread.pid == pid).for_each(|(_, epolls)| *epolls = None);
        self.unsettled.retain(|_, until| *until > time);
        self.unsettled.insert(pid, time + SETTLING);
    }

    /// Every entry that a thread's epoll instances have for a socket. `None` if we cannot tell.
    pub fn entries(&mut self, thread: &Thread, fd: i32, inode: u64) -> Option<Vec<Entry>> {
        let watched = |epoll: &i32| process::is_watched_by(thread.id, *epoll, fd);
        let known = self.threads.get_mut(&thread.id).and_then(|(_, epolls)| epolls.take());
        // One that has been closed may live on under another number.
        let answers =
            known.and_then(|epolls| Some((epolls.iter().map(watched).collect::<Result<Vec<_>>>().ok()?, epolls)));
        let (answers, epolls) = match answers {
            Some(both) => both,
            None => thread
                .epolls()
                .map(|epolls| (epolls.iter().map(|epoll| watched(epoll) != Ok(false)).collect(), epolls))?,
        };
        let candidates = epolls.iter().zip(answers).filter(|(_, watched)| *watched);
        let entries: Option<Vec<_>> = candidates.map(|(&epoll, _)| thread.entry(epoll, fd, inode)).collect();
        if let Some((_, kept)) = self.threads.get_mut(&thread.id)
            && self.unsettled.get(&thread.pid).is_none_or(|&until| until < now())
        {
            *kept = Some(epolls);
        }
        entries.map(|entries| entries.into_iter().flatten().collect())
    }
}
