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

fn make_private(directory: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(directory) {
        // The umask may have taken the owner's rights too.
        Ok(()) => fs::set_permissions(directory, PermissionsExt::from_mode(0o700))?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    check_private(directory)
}

/// Does `work` in the first of the user's directories where it succeeds.
fn in_a_directory<T>(work: impl Fn(&Path) -> io::Result<T>) -> Result<T, String> {
    let mut failure = String::new();
    for directory in candidates() {
        match make_private(&directory).and_then(|()| work(&directory)) {
            Ok(result) => return Ok(result),
            Err(error) => failure = format!("cannot make a control socket in {}: {error}", directory.display()),
        }
    }
    Err(format!("{failure}; set XDG_RUNTIME_DIR to a directory of your own"))
}

/// A new name each time.
fn fresh_name() -> String {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    format!("{time:x}-{}", std::process::id())
}

/// Listens at `path`, in place of whatever is there.
pub fn listen_at(path: &Path, mode: u32) -> io::Result<UnixListener> {
    let handle = File::open(path.parent().unwrap_or(path))?;
    let draft = format!("/proc/self/fd/{}/{}", handle.as_raw_fd(), fresh_name());
    let listener = UnixListener::bind(&draft)?;
    // Named only once it listens: a socket that refuses is taken for stale.
    let named = fs::set_permissions(&draft, PermissionsExt::from_mode(mode)).and_then(|()| fs::rename(&draft, path));
    named.map(|()| listener).inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Makes a private server's control socket.
pub fn listen() -> Result<(UnixListener, PathBuf), String> {
    in_a_directory(|directory| {
        let path = directory.join(fresh_name()).with_extension("sock");
        Ok((listen_at(&path, 0o600)?, path))
    })
}

/// The server that `WEIR_SOCKET` selects.
pub fn selected() -> Option<PathBuf> {
    std::env::var_os("WEIR_SOCKET").filter(|socket| !socket.is_empty()).map(PathBuf::from)
}

/// Where the user's own shared server listens, if it runs.
pub fn shared_socket() -> Result<PathBuf, String> {
    in_a_directory(|directory| Ok(directory.join("shared.sock")))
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
