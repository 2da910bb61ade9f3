//! The calls of the kernel's interface, with their many arguments.

use super::super::failure::fail;
use super::super::files::lock;
use super::super::nodes::Node;
use super::{FRESH, Fuse, Open, UNKNOWN};
use fuser::*;
use netweir_control::protocol::{Changed, Request as Call, VifChange};
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

impl Filesystem for Fuse {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let _ = config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC | InitFlags::FUSE_PARALLEL_DIROPS);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        lock(&self.waiting).remove(&id);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let node = self.node(parent).map(|parent| self.child(&parent, name));
        self.enter(node.and_then(|node| node.map_or(fail(Errno::ENOENT, ""), Ok)), reply);
    }

    fn forget(&self, _: &Request, number: INodeNo, times: u64) {
        lock(&self.numbers).forget(number.0, times);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.node(ino).and_then(|node| self.attributes(&node)), |it| reply
            .attr(&FRESH, &FileAttr { ino, ..it }));
    }

    /// `chown` gives a VIF away. Sizes and times are ignored, as in `/proc`.
    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        user: Option<u32>,
        _: Option<u32>,
        _: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let outcome = self.admit(request, ino).and_then(|node| match (&node, mode, user) {
            (_, None, None) => self.attributes(&node),
            (Node::Vif(path), None, Some(user)) => self
                .files
                .set(path, "owner", user.to_string().as_bytes(), request.pid())
                .and_then(|()| self.attributes(&node)),
            _ => fail(Errno::EPERM, ""),
        });
        answer!(reply, outcome, |it| reply.attr(&FRESH, &FileAttr { ino, ..it }));
    }

    fn access(&self, request: &Request, number: INodeNo, wanted: AccessFlags, reply: ReplyEmpty) {
        let outcome = self.admit(request, number).and_then(|node| {
            let rights = Self::rights(&node, &self.subtree().describe(node.path(), false)?);
            let bits = [AccessFlags::R_OK, AccessFlags::W_OK, AccessFlags::X_OK];
            let lacks = bits.into_iter().zip(rights).any(|(bit, may)| wanted.contains(bit) && !may);
            if lacks { fail(Errno::EACCES, "") } else { Ok(()) }
        });
        answer!(reply, outcome, |()| reply.ok());
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        let made = self.change(request, (parent, name), "mkdir", |node| match node {
            Some(Node::Vif(path)) => {
                let changed =
                    self.subtree().ask(Call::AddVif(VifChange { path: path.clone(), ..VifChange::default() }))?;
                self.files.forget(path);
                Ok(changed)
            }
            _ => fail(
                Errno::EINVAL,
                "a VIF cannot be there, or have that name; use up to 64 letters, digits or any of ._+-@",
            ),
        });
        self.enter(made, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = self.change(request, (parent, name), "rmdir", |node| match node {
            Some(Node::Vif(path)) => Ok(self.subtree().ask(Call::RemoveVif { path: path.clone() })?),
            _ => fail(Errno::EPERM, "only a VIF can be removed"),
        });
        answer!(reply, removed, |_| reply.ok());
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        let made = self.change(request, (parent, name), "ln", |node| match node {
            Some(&Node::Link(_, it)) => lock(&self.links).make(self.subtree(), &self.mount_point, it, target),
            _ => fail(Errno::EINVAL, "a link is proc/PID or proc/PID:FD, like `ln -s ../bulk proc/4242`"),
        });
        self.enter(made, reply);
    }

    fn readlink(&self, request: &Request, number: INodeNo, reply: ReplyData) {
        let target = self.admit(request, number).and_then(|node| match node {
            Node::Link(_, it) => lock(&self.links).target(self.subtree(), it),
            _ => fail(Errno::EINVAL, ""),
        });
        answer!(reply, target, |target| reply.data(target.as_bytes()));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = self.change(request, (parent, name), "rm", |node| match node {
            Some(&Node::Link(_, it)) => lock(&self.links).remove(self.subtree(), it).map(|()| Changed::default()),
            _ => fail(Errno::EPERM, "a VIF's files go with it; write none to one, or use rmdir"),
        });
        answer!(reply, removed, |_| reply.ok());
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let refuse = |_: Option<&Node>| fail(Errno::ENOENT, "a VIF has no such file; `ls` lists them");
        reply.error(
            self.change(request, (parent, name), "create", refuse).map_or_else(|it| it.errno, |_| Errno::ENOENT),
        );
    }

    fn rename(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: INodeNo,
        _: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        reply.error(Errno::EPERM);
    }

    fn open(&self, request: &Request, number: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        answer!(reply, self.open_file(request, number, flags.0), |(handle, options)| reply.opened(handle, options));
    }

    fn read(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        offset: u64,
        most: u32,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let most = most as usize;
        answer!(reply, self.handle(handle), |(open, capture)| match capture {
            None => answer!(reply, self.read_text(number, &open, offset, most), |bytes| reply.data(&bytes)),
            Some(capture) => match capture.try_lock().ok().and_then(|mut capture| capture.take(most)) {
                Some(bytes) => reply.data(&bytes),
                None if flags.0 & libc::O_NONBLOCK != 0 => reply.error(Errno::EAGAIN),
                None => self.await_packets(request.request_id(), Arc::clone(&capture), most, reply),
            },
        });
    }

    fn write(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        _: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        self.write_file(request, number, handle, bytes, reply);
    }

    fn flush(&self, request: &Request, number: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        answer!(reply, self.close_file(number, handle, Some(request.pid())), |()| reply.ok());
    }

    fn fsync(&self, _: &Request, number: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(reply, self.close_file(number, handle, None), |()| reply.ok());
    }

    fn release(
        &self,
        _: &Request,
        number: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.release_file(number, handle);
        reply.ok();
    }

    fn opendir(&self, request: &Request, number: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let entries = self.admit(request, number).and_then(|node| self.list(&node));
        let handle = entries.and_then(|entries| self.keep(Open { entries, ..Open::default() }, None));
        answer!(reply, handle, |handle| reply.opened(handle, FopenFlags::empty()));
    }

    fn readdir(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        answer!(reply, self.handle(handle), |(open, _)| {
            let open = lock(&open);
            let mut rest = open.entries.iter().zip(1..).skip(offset.try_into().unwrap_or(usize::MAX));
            rest.any(|((name, kind), next)| reply.add(UNKNOWN, next, *kind, name));
            reply.ok()
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        lock(&self.open).remove(&handle);
        reply.ok();
    }
}
