//! The imports. The host checks every number, so those that take no pointer are safe as they are.
#![allow(unsafe_code)]

use crate::{Address, Info};
use std::mem::MaybeUninit;

// SAFETY: these are the interface's signatures, and none touches the module's memory or calls back into it.
#[link(wasm_import_module = "weir")]
unsafe extern "C" {
    pub safe fn now() -> u64;
    pub safe fn set_timer(id: u32, time: u64);
    pub safe fn count(id: u32, amount: i64);
    pub safe fn matches(packet: u32, id: u32) -> u32;
    pub safe fn size(packet: u32) -> usize;
    pub safe fn resize(packet: u32, size: usize);
    pub safe fn seal(packet: u32);
    pub safe fn copy(packet: u32) -> u32;
    pub safe fn answer(packet: u32, size: usize) -> u32;
    pub safe fn drop(packet: u32);
    pub safe fn send(packet: u32);
    pub safe fn create(size: usize) -> u32;
    pub safe fn send_on(packet: u32, connection: u32);
    pub safe fn finish(connection: u32);
    pub safe fn abort(connection: u32);
    pub safe fn defer(packet: u32) -> u32;
}

// SAFETY: each only reads the 20 bytes of its address.
#[link(wasm_import_module = "weir")]
unsafe extern "C" {
    pub safe fn send_to(packet: u32, address: &Address);
    pub safe fn connect(address: &Address) -> u32;
}

mod raw {
    use crate::{Address, Info};

    #[link(wasm_import_module = "weir")]
    unsafe extern "C" {
        pub fn setting(key: *const u8, key_size: usize, nth: usize, out: *mut u8, room: usize) -> isize;
        pub fn log(text: *const u8, size: usize);
        pub fn fail(text: *const u8, size: usize) -> !;
        pub fn counter(name: *const u8, size: usize) -> u32;
        pub fn checksum(bytes: *const u8, size: usize) -> u32;
        pub fn classifier(text: *const u8, size: usize) -> u32;
        pub fn parse_address(text: *const u8, size: usize, out: *mut Address) -> u32;
        pub fn describe(packet: u32, out: *mut Info);
        pub fn read(packet: u32, offset: usize, out: *mut u8, size: usize) -> usize;
        pub fn write(packet: u32, offset: usize, bytes: *const u8, size: usize);
    }
}

const _: () = assert!(size_of::<Address>() == 20 && size_of::<Info>() == 64);

/// The whole size of the value, of which `out` gets what fits.
pub fn setting(key: &str, nth: usize, out: &mut [u8]) -> Option<usize> {
    // SAFETY: the host reads within `key` and writes within `out`.
    unsafe { raw::setting(key.as_ptr(), key.len(), nth, out.as_mut_ptr(), out.len()) }.try_into().ok()
}

pub fn log(text: &str) {
    // SAFETY: the host reads within `text`.
    unsafe { raw::log(text.as_ptr(), text.len()) }
}

pub fn fail(text: &str) -> ! {
    // SAFETY: the host reads within `text`, and then traps.
    unsafe { raw::fail(text.as_ptr(), text.len()) }
}

pub fn counter(name: &str) -> u32 {
    // SAFETY: the host reads within `name`.
    unsafe { raw::counter(name.as_ptr(), name.len()) }
}

pub fn checksum(bytes: &[u8]) -> u32 {
    // SAFETY: the host reads within `bytes`.
    unsafe { raw::checksum(bytes.as_ptr(), bytes.len()) }
}

pub fn classifier(text: &str) -> u32 {
    // SAFETY: the host reads within `text`.
    unsafe { raw::classifier(text.as_ptr(), text.len()) }
}

pub fn parse_address(text: &str) -> Option<Address> {
    let mut address = Address::default();
    // SAFETY: the host reads within `text` and writes 20 bytes, any of which make an `Address`.
    (unsafe { raw::parse_address(text.as_ptr(), text.len(), &raw mut address) } != 0).then_some(address)
}

#[inline]
pub fn describe(packet: u32) -> Info {
    let mut info = MaybeUninit::uninit();
    // SAFETY: the host writes all 64 bytes or traps. The direction is 0 or 1, and the other fields are integers.
    unsafe {
        raw::describe(packet, info.as_mut_ptr());
        info.assume_init()
    }
}

#[inline]
pub fn read(packet: u32, offset: usize, out: &mut [u8]) -> usize {
    // SAFETY: the host writes within `out`.
    unsafe { raw::read(packet, offset, out.as_mut_ptr(), out.len()) }
}

#[inline]
pub fn write(packet: u32, offset: usize, bytes: &[u8]) {
    // SAFETY: the host reads within `bytes`.
    unsafe { raw::write(packet, offset, bytes.as_ptr(), bytes.len()) }
}
