//! Users' names, from the C library, which knows all of the host's sources.

use std::ffi::{CStr, CString};

pub fn name(user: u32) -> Option<String> {
    // SAFETY: one thread, so the library's static record stays as it is until it has been copied.
    unsafe { libc::getpwuid(user).as_ref().map(|entry| CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned()) }
}

pub fn id(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    // SAFETY: as above; `name` is a C string.
    unsafe { libc::getpwnam(name.as_ptr()).as_ref().map(|entry| entry.pw_uid) }
}
