//! When what is written to an open file takes effect.
//!
//! The kernel tells of each copy of a descriptor that is closed. In `{ cat a; cat b; } >deny` only the last is
//! the end, so a document is set when the process that opened it closes it, or else when all have.

use super::super::askers;
use super::super::draft::is_a_list;
use super::super::failure::{Outcome, fail};
use super::super::files::lock;
use super::super::nodes::Node;
use super::{Fuse, Open};
use fuser::{Errno, FileHandle, INodeNo, ReplyWrite, Request};
use std::sync::Arc;

impl Fuse {
    pub(super) fn write_file(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        bytes: &[u8],
        reply: ReplyWrite,
    ) {
        answer!(reply, self.accept(request, number, handle, bytes), |(node, is_due)| {
            let (size, writer) = (bytes.len().try_into().unwrap_or(u32::MAX), request.pid());
            let (Node::File(path, name), true) = (node, is_due) else { return reply.written(size) };
            let (files, bytes) = (Arc::clone(&self.files), bytes.to_vec());
            let set = move || answer!(reply, files.set(&path, name, &bytes, writer), |()| reply.written(size));
            match name {
                // The way to its file may lead through the mount, which must be free to answer.
                "trace" => drop(std::thread::Builder::new().spawn(set)),
                _ => set(),
            }
        });
    }

    /// Also gives whether the bytes are a value to be set now.
    fn accept(&self, request: &Request, number: INodeNo, handle: FileHandle, bytes: &[u8]) -> Outcome<(Node, bool)> {
        let (node, (open, _)) = (self.admit(request, number)?, self.handle(handle)?);
        let (Node::File(path, name), Open { draft: Some(draft), injector, .. }) = (&node, &mut *lock(&open)) else {
            return fail(Errno::EBADF, "");
        };
        let is_due = match *name {
            "port" => injector.write(self.subtree(), path, bytes).map(|()| false),
            _ => draft.write(bytes).map(|due| due.is_some()),
        };
        let is_due = is_due.inspect_err(|failure| self.files.remark(path, name, &failure.message))?;
        Ok((node.clone(), is_due))
    }

    /// `closer` is the thread that closes one copy, or `None` for the end.
    pub(super) fn close_file(&self, number: INodeNo, handle: FileHandle, closer: Option<u32>) -> Outcome<()> {
        let (Node::File(path, name), (open, _)) = (self.node(number)?, self.handle(handle)?) else { return Ok(()) };
        let Open { draft: Some(draft), opener, flags, .. } = &mut *lock(&open) else { return Ok(()) };
        match closer {
            Some(closer) if !askers::are_of_one_process(closer, *opener) => return Ok(()),
            Some(closer) if askers::is_being_killed(closer) && draft.discard() => {
                self.files.remark(&path, name, "its writer was killed, so nothing has changed");
            }
            _ => {}
        }
        let appends = *flags & libc::O_APPEND != 0 && is_a_list(name);
        match draft.flush()? {
            Some(bytes) if appends => self.files.append(&path, name, bytes).inspect(|()| _ = draft.discard()),
            Some(bytes) => self.files.set(&path, name, bytes, *opener),
            None => Ok(()),
        }
    }

    /// For the last copy. A command that failed leaves its file empty, which may narrow a policy but never widen one.
    pub(super) fn release_file(&self, number: INodeNo, handle: FileHandle) {
        let _ = self.close_file(number, handle, None);
        let closed = lock(&self.open).remove(&handle);
        let (Some((open, capture)), Ok(Node::File(path, name))) = (closed, self.node(number)) else { return };
        let open = lock(&open);
        if open.flags & libc::O_TRUNC != 0 && open.draft.as_ref().is_some_and(|draft| draft.is_untouched()) {
            match name {
                "allow" => drop(self.files.set(&path, name, b"", open.opener)),
                _ => self.files.remark(&path, name, "nothing was written, so nothing has changed; none clears it"),
            }
        }
        if let Some(missed @ 1..) = capture.map(|capture| lock(&capture).missed()) {
            let message = format!("its reader missed {missed} packets; read faster, or use `weir capture`");
            self.files.remark(&path, name, &message);
        }
    }
}
