//! The kernel's requests, each turned into the server's.
//!
//! The server sees only us, with the rights of whoever mounted. A guest shares that user's files, so it is
//! told by its network, as the server would tell it, and may open and change nothing here.

/// Gives the reply its value, or the failure's errno.
macro_rules! answer {
    ($reply:ident, $outcome:expr, |$value:pat_param| $then:expr) => {
        match $outcome {
            Ok($value) => $then,
            Err(failure) => $reply.error(failure.errno),
        }
    };
}

mod calls;
mod writing;

use super::askers::network_of;
use super::draft::{self, Draft};
use super::failure::{Outcome, fail};
use super::files::{self, Files, lock};
use super::links::Links;
use super::nodes::{self, Node, Numbers};
use super::port::{Capture, Injector};
use crate::subtree::Subtree;
use fuser::*;
use netweir_control::protocol::{Changed, Place};
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

/// Other clients change the tree, so the kernel may keep nothing about it.
const FRESH: Duration = Duration::ZERO;
/// But every VIF has the same files.
const LASTING: Duration = Duration::from_secs(3600);
const MOST_OPEN: usize = 4096;
/// For a listing's entries, which the kernel has not looked up.
const UNKNOWN: INodeNo = INodeNo(0xffff_ffff);

/// An open file or directory.
#[derive(Default)]
struct Open {
    entries: Vec<(String, FileType)>,
    /// As it was when it was last read from the start.
    contents: Option<Vec<u8>>,
    draft: Option<Draft>,
    /// The thread that opened it, and how.
    opener: u32,
    flags: i32,
    injector: Injector,
}

/// A capture has a lock of its own, since its reader waits.
type Handle = (Arc<Mutex<Open>>, Option<Arc<Mutex<Capture>>>);

pub struct Fuse {
    files: Arc<Files>,
    mount_point: PathBuf,
    network: Option<u64>,
    began: SystemTime,
    numbers: Mutex<Numbers>,
    links: Mutex<Links>,
    open: Mutex<HashMap<FileHandle, Handle>>,
    last_handle: AtomicU64,
    /// The reads that wait for packets. One that is interrupted is taken out.
    waiting: Arc<Mutex<HashSet<RequestId>>>,
}

impl Fuse {
    pub fn new(subtree: Subtree, mount_point: &Path) -> Fuse {
        Fuse {
            numbers: Mutex::new(Numbers::new(Node::Vif(subtree.top.clone()))),
            files: Files::new(subtree).into(),
            mount_point: mount_point.into(),
            network: network_of("self"),
            began: SystemTime::now(),
            links: Mutex::default(),
            open: Mutex::default(),
            last_handle: AtomicU64::new(0),
            waiting: Arc::default(),
        }
    }

    fn subtree(&self) -> &Subtree {
        &self.files.subtree
    }

    fn node(&self, number: INodeNo) -> Outcome<Node> {
        lock(&self.numbers).node(number.0).map_or(fail(Errno::ESTALE, ""), Ok)
    }

    /// As `node`, for one who is about to use it.
    fn admit(&self, request: &Request, number: INodeNo) -> Outcome<Node> {
        if network_of(request.pid()).is_none_or(|network| Some(network) != self.network) {
            return fail(Errno::EACCES, "");
        }
        self.node(number)
    }

    fn child(&self, parent: &Node, name: &OsStr) -> Option<Node> {
        parent.child(name.to_str()?, &self.subtree().top)
    }

    fn handle(&self, handle: FileHandle) -> Outcome<Handle> {
        lock(&self.open).get(&handle).cloned().map_or(fail(Errno::EBADF, ""), Ok)
    }

    fn keep(&self, open: Open, capture: Option<Capture>) -> Outcome<FileHandle> {
        let (mut all, handle) = (lock(&self.open), FileHandle(self.last_handle.fetch_add(1, Relaxed)));
        if all.len() >= MOST_OPEN {
            return fail(Errno::ENFILE, "");
        }
        all.insert(handle, (Arc::new(open.into()), capture.map(|capture| Arc::new(capture.into()))));
        Ok(handle)
    }

    /// Whether whoever mounted may read, write and search it.
    fn rights(node: &Node, place: &Place) -> [bool; 3] {
        match node {
            Node::File(_, name) => {
                let [reads, writes] = files::rights(name, place);
                [reads, writes, false]
            }
            _ => [true, place.may_use || !matches!(node, Node::Vif(_)), true],
        }
    }

    /// The owner's bits are those of the VIF's owner, and the group is that of whoever mounted.
    fn attributes(&self, node: &Node) -> Outcome<FileAttr> {
        let place = self.subtree().describe(node.path(), false)?;
        let (kind, [owner, others], size) = match node {
            Node::Vif(_) | Node::Links(_) => (FileType::Directory, [7, 5], 0),
            Node::File(_, name) => (FileType::RegularFile, files::mode(name), 0),
            Node::Link(_, it) => (FileType::Symlink, [7, 7], lock(&self.links).target(self.subtree(), *it)?.len()),
        };
        let own = Self::rights(node, &place).into_iter().fold(0, |bits, may| bits << 1 | u16::from(may));
        let (user, time) = (rustix::process::geteuid().as_raw(), self.began);
        let is_own = place.user == user || !matches!(node, Node::Vif(_) | Node::File(..));
        Ok(FileAttr {
            ino: UNKNOWN,
            size: size as u64,
            blocks: 0,
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind,
            perm: if is_own { own << 6 | others << 3 | others } else { owner << 6 | own << 3 | others },
            // One tells `find` that the subdirectories are not counted.
            nlink: 1,
            uid: if is_own { user } else { place.user },
            gid: rustix::process::getegid().as_raw(),
            rdev: 0,
            blksize: 65536,
            flags: 0,
        })
    }

    fn enter(&self, node: Outcome<Node>, reply: ReplyEntry) {
        answer!(reply, node.and_then(|node| Ok((self.attributes(&node)?, node))), |(attributes, node)| {
            let (ino, lasts) = (INodeNo(lock(&self.numbers).give(&node)), matches!(node, Node::File(..)));
            reply.entry_with_ttls(
                &FRESH,
                if lasts { &LASTING } else { &FRESH },
                &FileAttr { ino, ..attributes },
                Generation(0),
            )
        });
    }

    fn open_file(&self, request: &Request, number: INodeNo, flags: i32) -> Outcome<(FileHandle, FopenFlags)> {
        let Node::File(path, name) = self.admit(request, number)? else { return fail(Errno::EISDIR, "") };
        let [reads, writes] = [libc::O_WRONLY, libc::O_RDONLY].map(|other| flags & libc::O_ACCMODE != other);
        let [may_read, may_write] = files::rights(name, &self.subtree().describe(&path, false)?);
        if (reads && !may_read) || (writes && !may_write) {
            return fail(Errno::EACCES, "");
        }
        let is_port = name == "port";
        let capture = (is_port && reads).then(|| Capture::open(self.subtree(), &path)).transpose();
        let capture = capture.inspect_err(|failure| self.files.remark(&path, name, &failure.message))?;
        let open = Open { draft: writes.then(|| Draft::new(name)), opener: request.pid(), flags, ..Open::default() };
        let mut options = FopenFlags::FOPEN_DIRECT_IO;
        options.set(FopenFlags::FOPEN_NONSEEKABLE | FopenFlags::FOPEN_STREAM, is_port);
        options.set(FopenFlags::FOPEN_NOFLUSH, !writes || !draft::is_a_document(name));
        Ok((self.keep(open, capture)?, options))
    }

    /// In a thread of its own, so that any number of readers can wait.
    fn await_packets(&self, id: RequestId, capture: Arc<Mutex<Capture>>, most: usize, reply: ReplyData) {
        lock(&self.waiting).insert(id);
        let waiting = Arc::clone(&self.waiting);
        // If there is no thread, the reply is dropped, which is EIO.
        let _ = std::thread::Builder::new().spawn(move || {
            while lock(&waiting).contains(&id) {
                let mut capture = lock(&capture);
                if let Some(bytes) = capture.take(most) {
                    lock(&waiting).remove(&id);
                    return reply.data(&bytes);
                }
                capture.wait();
            }
            reply.error(Errno::EINTR);
        });
    }

    fn read_text(&self, number: INodeNo, open: &Mutex<Open>, offset: u64, most: usize) -> Outcome<Vec<u8>> {
        let (Node::File(path, name), mut open) = (self.node(number)?, lock(open)) else {
            return fail(Errno::EISDIR, "");
        };
        if offset == 0 || open.contents.is_none() {
            open.contents = Some(self.files.read(&path, name)?);
        }
        Ok(open.contents.iter().flatten().skip(offset.try_into().unwrap_or(usize::MAX)).take(most).copied().collect())
    }

    fn list(&self, node: &Node) -> Outcome<Vec<(String, FileType)>> {
        let mut entries = vec![(".".into(), FileType::Directory), ("..".into(), FileType::Directory)];
        if let Node::Links(_) = node {
            entries.extend(lock(&self.links).list(self.subtree()).iter().map(|it| (it.to_string(), FileType::Symlink)));
            return Ok(entries);
        }
        let (children, is_top) =
            (self.subtree().describe(node.path(), true)?.children, node.path() == self.subtree().top);
        entries.extend(files::names().map(|name| (name.into(), FileType::RegularFile)));
        entries.extend(is_top.then(|| (nodes::LINKS.into(), FileType::Directory)));
        entries.extend(children.iter().map(|name| (nodes::entry_of(name, is_top), FileType::Directory)));
        Ok(entries)
    }

    /// Makes or removes what has this name. The outcome goes in its directory's log.
    fn change(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        verb: &str,
        act: impl FnOnce(Option<&Node>) -> Outcome<Changed>,
    ) -> Outcome<Node> {
        let parent = self.admit(request, parent)?;
        let node = self.child(&parent, name);
        self.files.logged(
            parent.path(),
            &format!("{verb} {}", name.display()),
            act(node.as_ref()).map(|it| it.warnings),
        )?;
        node.inspect(|node| lock(&self.numbers).retire(node)).map_or(fail(Errno::ENOENT, ""), Ok)
    }
}
