//! Memory that is shared with a process which we do not trust, and which may write it at any time.
//! So no reference to its bytes is ever made: they are copied in and out.

use crate::{Errno, Fd, Result};
use rustix::fs::{MemfdFlags, SealFlags};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

/// The words come first, and the bytes start here.
const WORDS_SIZE: usize = 4096;

pub struct Shared {
    start: *mut u8,
    size: usize,
}

// SAFETY: the mapping belongs to the process, and nothing in it to a thread.
unsafe impl Send for Shared {}

impl Shared {
    /// A zeroed file with room for so many bytes.
    pub fn create(name: &str, bytes: usize) -> Result<OwnedFd> {
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, (WORDS_SIZE + bytes) as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps a file from [`Shared::create`]. Any other could make an access fault.
    pub fn map(file: Fd) -> Result<Shared> {
        let sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK | SealFlags::GROW);
        let plain = rustix::fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord;
        let size = rustix::fs::fstat(file)?.st_size as usize;
        if !sealed || !plain || size <= WORDS_SIZE {
            return Err(Errno::INVAL);
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), size, access, libc::MAP_SHARED, file.0, 0) };
        if start == libc::MAP_FAILED { Err(Errno::NOMEM) } else { Ok(Shared { start: start.cast(), size }) }
    }

    pub fn words(&self) -> &[AtomicU64; WORDS_SIZE / 8] {
        // SAFETY: aligned, mapped as long as `self` lives, and atomics may change under us.
        unsafe { &*self.start.cast() }
    }

    pub fn size(&self) -> usize {
        self.size - WORDS_SIZE
    }

    /// # Panics
    /// If the range is outside the mapping.
    fn place(&self, offset: usize, size: usize) -> *mut u8 {
        assert!(offset <= self.size() && size <= self.size() - offset);
        self.start.wrapping_add(WORDS_SIZE + offset)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `place` checks the range, and no slice lies within the mapping.
        unsafe { self.place(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Appends to `out`.
    pub fn read(&self, offset: usize, size: usize, out: &mut Vec<u8>) {
        let place = self.place(offset, size);
        out.reserve(size);
        // SAFETY: `place` checks the range, `out` has the room, and any bytes initialise it.
        unsafe {
            place.copy_to_nonoverlapping(out.as_mut_ptr().add(out.len()), size);
            out.set_len(out.len() + size);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and references to its words have ended.
        unsafe { libc::munmap(self.start.cast(), self.size) };
    }
}
