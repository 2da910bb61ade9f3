//! A file of data and machine code that the controller writes and the worker only reads and runs.
//!
//! Whoever maps it trusts its writer: the file never shrinks, no place changes while it is in
//! use, and what is called as a filter is a filter's code.

use crate::{Errno, Fd, Result};

/// Elsewhere, code that another process has written could be stale in this one's instruction cache.
pub const RUNS_CODE: bool = cfg!(target_arch = "x86_64");

/// It reads only the packet, and writes only the scratch words.
type Filter = unsafe extern "C" fn(packet: *const u8, size: usize, scratch: *mut [u32; 16]) -> u32;

pub struct Pool {
    start: *const u8,
    size: usize,
    executable: bool,
}

impl Pool {
    /// Maps the whole file: to run it if the system permits, or else only to read it.
    pub fn map(file: Fd) -> Result<Pool> {
        Pool::map_as(file, RUNS_CODE).or_else(|_| Pool::map_to_read(file))
    }

    pub fn map_to_read(file: Fd) -> Result<Pool> {
        Pool::map_as(file, false)
    }

    fn map_as(file: Fd, executable: bool) -> Result<Pool> {
        let size = rustix::fs::fstat(file)?.st_size as usize;
        let access = libc::PROT_READ | if executable { libc::PROT_EXEC } else { 0 };
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), size, access, libc::MAP_SHARED, file.0, 0) };
        if start == libc::MAP_FAILED { Err(Errno::NOMEM) } else { Ok(Pool { start: start.cast(), size, executable }) }
    }

    pub fn is_executable(&self) -> bool {
        self.executable
    }

    /// Empty if the range is outside the file.
    #[inline]
    pub fn bytes(&self, offset: usize, size: usize) -> &[u8] {
        if offset > self.size || size > self.size - offset {
            return &[];
        }
        // SAFETY: within the mapping, which lasts as long as `self`; the writer leaves alone what is in use.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), size) }
    }

    /// Runs the filter whose code starts here. `None` if this pool cannot run any.
    #[inline]
    pub fn call(&self, offset: usize, packet: &[u8], scratch: &mut [u32; 16]) -> Option<u32> {
        // SAFETY: the place is mapped executable, and the writer has put a `Filter` there.
        (self.executable && offset < self.size).then(|| unsafe {
            std::mem::transmute::<*const u8, Filter>(self.start.add(offset))(packet.as_ptr(), packet.len(), scratch)
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and references into it have ended.
        unsafe { libc::munmap(self.start.cast_mut().cast(), self.size) };
    }
}
