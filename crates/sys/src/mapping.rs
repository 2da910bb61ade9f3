//! Plain data in a `memfd`, shared between a server's processes.

use crate::{Errno, Fd, Result};
use rustix::fs::{MemfdFlags, SealFlags};
use std::os::fd::OwnedFd;
use zerocopy::FromBytes;

/// A zeroed `T` in a new file that can never shrink. Pages cost memory only once touched.
pub fn create<T>(name: &str) -> Result<OwnedFd> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, size_of::<T>() as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// Adds zeroes to a file that was made for an earlier, smaller `T`.
pub fn grow<T>(file: Fd) -> Result<()> {
    rustix::fs::ftruncate(file, size_of::<T>() as u64)
}

/// Maps a file from [`create`] for the life of the process.
///
/// `T` must consist of cells or atomics. Each field has one writing process; a
/// reader in another may see a record half updated, but never an invalid value.
pub fn map<T: FromBytes>(file: Fd) -> Result<&'static T> {
    let sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    if !sealed || (rustix::fs::fstat(file)?.st_size as u64) < size_of::<T>() as u64 {
        return Err(Errno::INVAL);
    }
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping, at an address that the kernel picks.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), size_of::<T>(), access, libc::MAP_SHARED, file.0, 0) };
    if start == libc::MAP_FAILED {
        return Err(Errno::NOMEM);
    }
    // SAFETY: page-aligned, large enough, never unmapped or truncated, and any bytes are a valid `T`.
    Ok(unsafe { &*start.cast::<T>() })
}
