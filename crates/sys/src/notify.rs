//! Seccomp user notification: a guest's system call waits until we answer.

use crate::fd::check;
use crate::{Errno, Fd, Result, address};
use std::cell::Cell;
use std::net::SocketAddr;
use zerocopy::FromBytes;

const RECEIVE: u32 = 0xc050_2100;
const SEND: u32 = 0xc018_2101;
const ID_VALID: u32 = 0x4008_2102;
const ADD_DESCRIPTOR: u32 = 0x4018_2103;
const SET_FLAGS: u32 = 0x4008_2104;

/// The kernel's `struct seccomp_notif`.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Call {
    pub id: u64,
    pub thread: u32,
    _flags: u32,
    pub number: i32,
    pub architecture: u32,
    _instruction: u64,
    pub arguments: [u64; 6],
}

pub enum Answer {
    /// The kernel carries out the call.
    Continue,
    /// We carried it out, with this result.
    Done(Result<()>),
}

/// Filters this process and its descendants with classic BPF, and returns the
/// listener. `EBUSY` means that an ancestor has one already.
pub fn install(code: &[u8]) -> Result<Fd> {
    let program = crate::packet::program(code);
    let install = |flags: libc::c_ulong| {
        // SAFETY: the kernel copies `len` instructions out of `code`, which has that many.
        Fd::opened(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        })
    };
    // Without SPEC_ALLOW, kernels before 5.16 slow the guest with mitigations.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // From 5.19, signals need not interrupt a call that we have begun.
    let listener = match install(flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(Errno::INVAL) => install(flags),
        other => other,
    }?;
    // SAFETY: takes its flag by value. From 6.6 it makes the switch to us direct.
    unsafe { libc::ioctl(listener.0, SET_FLAGS as _, 1usize) };
    Ok(listener)
}

/// Takes the next call straight into a mapping, so that a successor can answer it.
pub fn receive(listener: Fd, place: &Cell<Call>) -> Result<()> {
    place.set(Call::default());
    // SAFETY: the request writes one `Call`, into a cell.
    check(unsafe { libc::ioctl(listener.0, RECEIVE as _, place.as_ptr()) }).map(drop)
}

impl Call {
    /// Whether the caller still waits, and so `thread` still names it.
    pub fn is_waiting(&self, listener: Fd) -> bool {
        // SAFETY: the request reads one `u64`.
        check(unsafe { libc::ioctl(listener.0, ID_VALID as _, &raw const self.id) }).is_ok()
    }

    /// Copies between our memory and the caller's.
    fn transfer(&self, pointer: u64, bytes: &mut [u8], writing: bool) -> Result<()> {
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: pointer as *mut _, iov_len: bytes.len() };
        let call = if writing { libc::process_vm_writev } else { libc::process_vm_readv };
        // SAFETY: the kernel touches at most `bytes`; `remote` is only an address in the other process.
        let size = check(unsafe { call(self.thread as i32, &raw const local, 1, &raw const remote, 1, 0) })?;
        if size == bytes.len() { Ok(()) } else { Err(Errno::FAULT) }
    }

    pub fn read(&self, pointer: u64, bytes: &mut [u8]) -> Result<()> {
        self.transfer(pointer, bytes, false)
    }

    pub fn write(&self, pointer: u64, bytes: &[u8]) -> Result<()> {
        self.transfer(pointer, &mut bytes.to_vec(), true)
    }

    /// The `sockaddr` that the second and third arguments describe, with the errors that the kernel would give.
    pub fn raw_address(&self) -> Result<Vec<u8>> {
        let size = Some(self.arguments[2] as u32 as usize).filter(|&size| size <= 128).ok_or(Errno::INVAL)?;
        let mut bytes = vec![0; size];
        self.read(self.arguments[1], &mut bytes).map(|()| bytes)
    }

    /// The same, if it is a valid IP address.
    pub fn address(&self) -> Result<Option<SocketAddr>> {
        match self.raw_address() {
            Err(Errno::INVAL | Errno::FAULT) => Ok(None),
            other => other.map(|bytes| address::parse(&bytes)),
        }
    }

    /// Puts a copy of `ours` in the place of one of the caller's descriptors. It goes on waiting.
    pub fn replace(&self, listener: Fd, theirs: i32, ours: Fd, close_on_exec: bool) -> Result<()> {
        self.add(listener, libc::SECCOMP_ADDFD_FLAG_SETFD as u32, theirs, ours, close_on_exec).map(drop)
    }

    /// Ends the call, with a new copy of `ours` as its result.
    /// Returns its number there.
    pub fn answer_with(&self, listener: Fd, ours: Fd, close_on_exec: bool) -> Result<i32> {
        self.add(listener, libc::SECCOMP_ADDFD_FLAG_SEND as u32, 0, ours, close_on_exec)
    }

    fn add(&self, listener: Fd, flags: u32, theirs: i32, ours: Fd, close_on_exec: bool) -> Result<i32> {
        let newfd_flags = if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
        let request =
            libc::seccomp_notif_addfd { id: self.id, flags, srcfd: ours.0 as u32, newfd: theirs as u32, newfd_flags };
        // SAFETY: the request reads one `seccomp_notif_addfd`.
        check(unsafe { libc::ioctl(listener.0, ADD_DESCRIPTOR as _, &raw const request) }).map(|fd| fd as i32)
    }

    pub fn answer(&self, listener: Fd, answer: Answer) {
        let (error, flags) = match answer {
            Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Done(result) => (result.err().map_or(0, |errno| -errno.raw_os_error()), 0),
        };
        let mut response = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
        // SAFETY: the request reads one response. It fails only if the caller has died.
        unsafe { libc::ioctl(listener.0, SEND as _, &raw mut response) };
    }
}
