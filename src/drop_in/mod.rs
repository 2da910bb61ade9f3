//! The command lines of pasta, passt and slirp4netns, which podman, rootlesskit, libvirt and QEMU use.

mod addressing;
mod api;
mod common;
pub mod passt;
pub mod pasta;
pub mod slirp4netns;
mod spawned;
mod spec;
pub mod words;

pub const NAMES: [&str; 3] = ["pasta", "passt", "slirp4netns"];

/// The first of these flags that was given is refused.
fn refuse(flags: &[(bool, &str, &str)]) -> Result<(), String> {
    flags
        .iter()
        .find(|(given, ..)| *given)
        .map_or(Ok(()), |(_, name, why)| Err(format!("{name} is not supported: {why}")))
}

fn mac(text: &str) -> Result<[u8; 6], String> {
    let byte = |pair: &str| u8::from_str_radix(pair, 16).ok().filter(|_| pair.len() == 2 && !pair.starts_with('+'));
    let bytes = text
        .trim()
        .split([':', '-'])
        .map(byte)
        .collect::<Option<Vec<_>>>()
        .and_then(|bytes| <[u8; 6]>::try_from(bytes).ok());
    bytes
        .filter(|mac| mac[0] & 1 == 0 && *mac != [0; 6])
        .ok_or("write a unicast hardware address, like 52:54:00:12:34:56".into())
}

fn interface_name(text: &str) -> Result<String, String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:%".contains(&byte))
        && ![".", "..", "lo"].contains(&text);
    (plain && (1..16).contains(&text.len()))
        .then(|| text.into())
        .ok_or("an interface's name has 1 to 15 characters, with no space or any of /:%".into())
}
