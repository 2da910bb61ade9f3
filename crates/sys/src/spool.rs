//! A buffer between a stream socket and a process that may be killed at any instruction. Its successor, a
//! sibling, goes on at the very byte: the kernel writes how much each call has moved straight into the mapping.

use crate::datagram::blank_header;
use crate::fd::check;
use crate::{Errno, Fd, Result};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

#[repr(C)]
struct Mark {
    /// Its `msg_len` is yet to be added: to `end` if `reading`, and else to `start`.
    call: libc::mmsghdr,
    start: usize,
    end: usize,
    reading: usize,
}

/// The mark that is not current can be written at leisure.
#[repr(C)]
struct Contents {
    current: AtomicUsize,
    marks: [Mark; 2],
    bytes: [u8; Spool::SIZE],
}

/// Only one process at a time may use it.
pub struct Spool(*mut Contents);

impl Spool {
    pub const SIZE: usize = 512 << 10;

    pub fn new() -> Result<Spool> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), size_of::<Contents>(), access, kind, -1, 0) };
        if start == libc::MAP_FAILED { Err(Errno::NOMEM) } else { Ok(Spool(start.cast())) }
    }

    fn contents(&mut self) -> &mut Contents {
        // SAFETY: mapped while `self` lives, valid as zeroes, and no other process uses it meanwhile.
        unsafe { &mut *self.0 }
    }

    fn mark(&mut self) -> &mut Mark {
        let contents = self.contents();
        &mut contents.marks[contents.current.load(SeqCst) % 2]
    }

    fn range(&mut self) -> Range<usize> {
        let Mark { call, start, end, reading } = *self.mark();
        let moved = call.msg_len as usize;
        if reading == 0 { start + moved..end } else { start..end + moved }
    }

    fn commit(&mut self, Range { start, end }: Range<usize>, reading: bool) {
        let contents = self.contents();
        let next = (contents.current.load(SeqCst) + 1) % 2;
        contents.marks[next] = Mark { call: blank_header(), start, end, reading: reading.into() };
        contents.current.store(next, SeqCst);
    }

    pub fn filled(&mut self) -> &mut [u8] {
        let range = self.range();
        &mut self.contents().bytes[range]
    }

    /// What follows the filled bytes. Those move to the front first, if they need not overwrite themselves.
    pub fn room(&mut self) -> &mut [u8] {
        let range = self.range();
        if range.start > 0 && range.len() <= range.start && (range.is_empty() || range.end > Spool::SIZE / 2) {
            self.contents().bytes.copy_within(range.clone(), 0);
            self.commit(0..range.len(), false);
        }
        let end = self.range().end;
        &mut self.contents().bytes[end..]
    }

    /// Counts so many bytes of the room as filled.
    pub fn produce(&mut self, size: usize) {
        let Range { start, end } = self.range();
        self.commit(start..(end + size).min(Spool::SIZE), false);
    }

    pub fn consume(&mut self, size: usize) {
        let Range { start, end } = self.range();
        self.commit((start + size).min(end)..end, false);
    }

    fn call(&mut self, socket: Fd, part: Range<usize>, reading: bool) -> Result<usize> {
        let range = self.range();
        self.commit(range, reading);
        let base = self.0.cast::<u8>().wrapping_add(std::mem::offset_of!(Contents, bytes) + part.start);
        let mut part = libc::iovec { iov_base: base.cast(), iov_len: part.len() };
        let call = &mut self.mark().call;
        (call.msg_hdr.msg_iov, call.msg_hdr.msg_iovlen) = (&raw mut part, 1);
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as _;
        // SAFETY: one header, whose one part lies within our bytes.
        check(unsafe {
            if reading {
                libc::recvmmsg(socket.0, call, 1, flags, std::ptr::null_mut())
            } else {
                libc::sendmmsg(socket.0, call, 1, flags)
            }
        })?;
        Ok(call.msg_len as usize)
    }

    /// Zero is the stream's end, or a full spool.
    pub fn read_from(&mut self, socket: Fd) -> Result<usize> {
        let room = self.room().len();
        self.call(socket, Spool::SIZE - room..Spool::SIZE, true)
    }

    pub fn write_to(&mut self, socket: Fd) -> Result<usize> {
        let range = self.range();
        self.call(socket, range, false)
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and references into it have ended.
        unsafe { libc::munmap(self.0.cast(), size_of::<Contents>()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::net::UnixStream;

    #[test]
    fn a_stream_passes_two_spools_whole_in_uneven_steps() {
        let (one, other) = UnixStream::pair().unwrap();
        let (mut sending, mut receiving) = (Spool::new().unwrap(), Spool::new().unwrap());
        let stream: Vec<u8> = (0..=250).cycle().take(5 * Spool::SIZE).collect();
        let (mut left, mut arrived) = (&stream[..], Vec::new());
        while arrived.len() < stream.len() {
            let room = sending.room();
            let size = room.len().min(left.len()).min(70_001);
            room[..size].copy_from_slice(left.split_off(..size).unwrap());
            sending.produce(size);
            let _ = sending.write_to(Fd::of(&one));
            let _ = receiving.read_from(Fd::of(&other));
            let taken = receiving.filled().len().min(60_003);
            arrived.extend_from_slice(&receiving.filled()[..taken]);
            receiving.consume(taken);
        }
        assert!(arrived == stream);
    }
}
