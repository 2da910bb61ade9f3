//! Users, groups and services, from the C library, which knows all of the host's sources.

use crate::Result;
use crate::fd::check;
use std::ffi::{CStr, CString, c_char};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The library answers in static records.
fn lock() -> MutexGuard<'static, ()> {
    static LIBRARY: Mutex<()> = Mutex::new(());
    LIBRARY.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub user: u32,
    pub group: u32,
    pub home: String,
}

pub fn account(user: u32) -> Option<Account> {
    let _lock = lock();
    // SAFETY: under the lock, the record and its C strings stay as they are until they have been copied.
    unsafe {
        let text = |text: *const c_char| CStr::from_ptr(text).to_string_lossy().into_owned();
        let entry = libc::getpwuid(user).as_ref()?;
        Some(Account { name: text(entry.pw_name), user, group: entry.pw_gid, home: text(entry.pw_dir) })
    }
}

pub fn name(user: u32) -> Option<String> {
    account(user).map(|account| account.name)
}

pub fn id(name: &str) -> Option<u32> {
    let (name, _lock) = (CString::new(name).ok()?, lock());
    // SAFETY: as above; `name` is a C string.
    unsafe { libc::getpwnam(name.as_ptr()).as_ref().map(|entry| entry.pw_uid) }
}

pub fn group(name: &str) -> Option<u32> {
    let (name, _lock) = (CString::new(name).ok()?, lock());
    // SAFETY: as above.
    unsafe { libc::getgrnam(name.as_ptr()).as_ref().map(|entry| entry.gr_gid) }
}

/// The port of a service, such as `ftp` over `tcp`.
pub fn port(service: &str, protocol: &str) -> Option<u16> {
    let (service, protocol, _lock) = (CString::new(service).ok()?, CString::new(protocol).ok()?, lock());
    // SAFETY: as above.
    let port = unsafe { libc::getservbyname(service.as_ptr(), protocol.as_ptr()).as_ref()?.s_port };
    Some(u16::from_be(port as u16))
}

/// Gives up root for this account, with its groups.
pub fn become_user(account: &Account) -> Result<()> {
    let name = CString::new(account.name.as_str()).map_err(|_| crate::Errno::INVAL)?;
    // SAFETY: `name` is a C string, and the other calls take no memory.
    unsafe {
        check(libc::initgroups(name.as_ptr(), account.group))?;
        check(libc::setgid(account.group))?;
        check(libc::setuid(account.user)).map(drop)
    }
}
