//! An interface's offloads.

use crate::fd::check;
use crate::{Errno, Fd, Result};
use zerocopy::IntoBytes;

const GET_STRINGS: u32 = 0x1b;
const SET_FEATURES: u32 = 0x3b;
const FEATURE_NAMES: u32 = 4;
const NAME_SIZE: usize = 32;
/// The kernel ignores the size that we state; it has 64 features.
const MOST_FEATURES: usize = 1024;

/// Turns off the features with these names (as `ethtool -k` has them) on an
/// interface in the network namespace of `socket`.
pub fn turn_off(socket: Fd, interface: &str, features: &[&str]) -> Result<()> {
    let mut names = vec![0u32; 3 + MOST_FEATURES * NAME_SIZE / 4];
    names[..2].copy_from_slice(&[GET_STRINGS, FEATURE_NAMES]);
    request(socket, interface, &mut names)?;
    let count = names[2] as usize;
    let blocks = count.div_ceil(32);
    // Each block of 32 features is a word of those to change and a word of new values.
    let mut change = vec![0u32; 2 + 2 * blocks];
    change[..2].copy_from_slice(&[SET_FEATURES, blocks as u32]);
    for (index, name) in names[3..].as_bytes().chunks(NAME_SIZE).take(count).enumerate() {
        let name = name.split(|&byte| byte == 0).next();
        if features.iter().any(|feature| name == Some(feature.as_bytes())) {
            change[2 + 2 * (index / 32)] |= 1 << (index % 32);
        }
    }
    request(socket, interface, &mut change)
}

fn request(socket: Fd, interface: &str, data: &mut [u32]) -> Result<()> {
    #[repr(C)]
    struct Request([u8; 16], *mut u32, [u8; 16]);
    let mut name = [0; 16];
    name[..15].get_mut(..interface.len()).ok_or(Errno::NODEV)?.copy_from_slice(interface.as_bytes());
    let mut request = Request(name, data.as_mut_ptr(), [0; 16]);
    // SAFETY: `Request` covers `struct ifreq`, and both callers size `data` for their command.
    check(unsafe { libc::ioctl(socket.0, libc::SIOCETHTOOL as _, &raw mut request) }).map(drop)
}
