//! The directory in which a user's servers have their control sockets.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

fn candidates() -> impl Iterator<Item = PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let from = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    // After `su`, the variable still names the first user's directory.
    let runtime = from("XDG_RUNTIME_DIR").filter(|path| fs::metadata(path).is_ok_and(|data| data.uid() == user));
    runtime.map(|path| path.join("netweir")).into_iter().chain([format!("/tmp/netweir-{user}").into()])
}

fn check_private(directory: &Path) -> io::Result<()> {
    let data = fs::symlink_metadata(directory)?;
    if data.is_dir() && data.uid() == rustix::process::geteuid().as_raw() && data.mode() & 0o077 == 0 {
        return Ok(());
    }
    Err(io::Error::other("it is not a directory that only you can use"))
}

fn listen_in(directory: &Path) -> io::Result<(UnixListener, PathBuf)> {
    match DirBuilder::new().mode(0o700).create(directory) {
        // The umask may have taken the owner's rights too.
        Ok(()) => fs::set_permissions(directory, PermissionsExt::from_mode(0o700))?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    check_private(directory)?;
    // A new name each time, so that nothing stale can be in the way.
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    let name = format!("{time:x}-{}", std::process::id());
    let handle = File::open(directory)?;
    let listener = UnixListener::bind(format!("/proc/self/fd/{}/{name}", handle.as_raw_fd()))?;
    fs::set_permissions(directory.join(&name), PermissionsExt::from_mode(0o600))?;
    // Named only once it listens: a socket that refuses is taken for stale.
    let path = directory.join(&name).with_extension("sock");
    fs::rename(directory.join(name), &path)?;
    Ok((listener, path))
}

/// Makes a new server's control socket.
pub fn listen() -> Result<(UnixListener, PathBuf), String> {
    let mut failure = String::new();
    for directory in candidates() {
        match listen_in(&directory) {
            Ok(listening) => return Ok(listening),
            Err(error) => failure = format!("cannot make a control socket in {}: {error}", directory.display()),
        }
    }
    Err(format!("{failure}; set XDG_RUNTIME_DIR to a directory of your own"))
}

/// The control sockets of the user's servers, oldest first. Some may be stale.
pub fn sockets() -> Vec<PathBuf> {
    let directories = candidates().filter(|directory| check_private(directory).is_ok());
    let entries = directories.flat_map(fs::read_dir).flatten().flatten();
    let mut sockets: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| path.extension() == Some("sock".as_ref())).collect();
    sockets.sort();
    sockets
}
