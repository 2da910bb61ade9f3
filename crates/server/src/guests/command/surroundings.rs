//! The few files that a command must see differently, in a mount namespace of its own.
//!
//! `resolv.conf` is not among them, except under `--dns`: the host's loopback is within
//! reach, so the file works as it is, whenever it changes.

use super::resolver;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use std::fs;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Where our copies are made. It always exists, and none of the originals is below it.
const WORKBENCH: &str = "/proc/sys";
/// OpenSSH's own limit on nested includes.
const DEEPEST_INCLUDE: u32 = 16;
const MOST_COPIES: usize = 256;

pub fn arrange(dns: Option<IpAddr>) -> io::Result<()> {
    netweir_sys::process::unshare(libc::CLONE_NEWNS)?;
    let text = |path| fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let mut copies: Vec<(PathBuf, Vec<u8>)> = Vec::new();

    // These sockets would carry lookups past us, to resolvers in the host's network.
    for directory in ["/run/nscd", "/var/run/nscd"] {
        if Path::new(directory).read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            cover(directory)?;
        }
    }
    let resolved = Path::new("/run/systemd/resolve/io.systemd.Resolve");
    if resolved.exists() {
        copies.push((resolved.into(), Vec::new()));
    }
    if let Some(rewritten) = text("/etc/nsswitch.conf").and_then(|text| resolver::without_resolved(&text)) {
        copies.push(("/etc/nsswitch.conf".into(), rewritten.into()));
    }
    if let (Some(resolver), Some(text)) = (dns, dns.and_then(|_| text("/etc/resolv.conf"))) {
        copies.push(("/etc/resolv.conf".into(), resolver::with_only(&text, resolver).into()));
    }
    ssh_includes(&text("/etc/ssh/ssh_config").unwrap_or_default(), DEEPEST_INCLUDE, &mut copies);
    if copies.is_empty() {
        return Ok(());
    }

    cover(WORKBENCH)?;
    for (number, (original, contents)) in copies.iter().enumerate() {
        let copy = format!("{WORKBENCH}/{number}");
        fs::write(&copy, contents)?;
        fs::set_permissions(&copy, PermissionsExt::from_mode(0o444))?;
        mount_bind(&copy, original)?;
    }
    Ok(unmount(WORKBENCH, UnmountFlags::DETACH)?)
}

fn cover(directory: &str) -> io::Result<()> {
    Ok(mount("weir", directory, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?)
}

/// OpenSSH refuses included files that belong neither to root nor to the user, and in
/// our namespace root's files belong to nobody. Copies of them are the user's own.
fn ssh_includes(config: &str, depth: u32, copies: &mut Vec<(PathBuf, Vec<u8>)>) {
    let user = rustix::process::geteuid().as_raw();
    for pattern in config.lines().filter(|_| depth > 0).flat_map(included) {
        let pattern = Path::new("/etc/ssh").join(pattern);
        for path in glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten() {
            let Some(data) = fs::metadata(&path).ok().filter(fs::Metadata::is_file) else { continue };
            // A file that others can write is refused natively too.
            let wanted = ![0, user].contains(&data.uid()) && data.mode() & 0o022 == 0;
            if wanted
                && copies.len() < MOST_COPIES
                && !copies.iter().any(|(known, _)| *known == path)
                && let Ok(contents) = fs::read(&path)
            {
                let text = String::from_utf8_lossy(&contents).into_owned();
                copies.push((path, contents));
                ssh_includes(&text, depth - 1, copies);
            }
        }
    }
}

/// The patterns on an `Include` line.
fn included(line: &str) -> Vec<&str> {
    let separator = |c: char| c.is_whitespace() || c == '=';
    let Some((keyword, rest)) = line.trim().split_once(separator) else { return Vec::new() };
    // Every second piece is inside quotes.
    let pieces = rest.trim_start_matches(separator).split('"').enumerate();
    let words = pieces.flat_map(|(index, piece)| piece.split(move |c: char| index % 2 == 0 && c.is_whitespace()));
    let words = words.filter(|word| !word.is_empty()).take_while(|word| !word.starts_with('#'));
    if keyword.eq_ignore_ascii_case("include") { words.collect() } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn include_lines_are_read_as_openssh_reads_them() {
        assert_eq!(super::included("  INCLUDE = a/*.conf \"b c\" # d\r"), ["a/*.conf", "b c"]);
        assert!(super::included("# Include a").is_empty());
    }
}
