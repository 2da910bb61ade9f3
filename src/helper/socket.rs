//! A Unix socket that a helper listens on.

use netweir_server::guests::command::describe;
use netweir_sys::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The socket's file, which goes when this is dropped.
pub struct Listener {
    path: PathBuf,
    inode: u64,
}

impl Listener {
    /// Takes the place of a socket that nobody listens on, and of nothing else.
    pub fn open(path: &Path, kind: SocketType) -> Result<(Listener, OwnedFd), String> {
        let is_socket = || path.symlink_metadata().is_ok_and(|data| data.file_type().is_socket());
        let failed = |errno| {
            let fix = match errno {
                Errno::NAMETOOLONG => "a socket's path has at most 107 bytes",
                Errno::ADDRINUSE if !is_socket() => "that file is not a socket, so name another",
                Errno::ADDRINUSE => "end its user or remove it, or name another",
                _ => "name a socket in a directory that you can write",
            };
            format!("cannot listen on {}: {}; {fix}", path.display(), describe(errno))
        };
        let socket = |kind| {
            rustix::net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
        };
        let address = SocketAddrUnix::new(path).map_err(failed)?;
        // A socket of another type is told whether one is there, and is not taken for a client.
        let is_stale = || {
            socket(SocketType::DGRAM).and_then(|probe| rustix::net::connect(probe, &address)) == Err(Errno::CONNREFUSED)
        };
        if is_socket() && is_stale() {
            let _ = std::fs::remove_file(path);
        }
        let socket = socket(kind).map_err(failed)?;
        rustix::net::bind(&socket, &address).and_then(|()| rustix::net::listen(&socket, 16)).map_err(failed)?;
        Ok((Listener { path: path.into(), inode: path.metadata().map_or(0, |data| data.ino()) }, socket))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.path.symlink_metadata().is_ok_and(|data| data.ino() == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
