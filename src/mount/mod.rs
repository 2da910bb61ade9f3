//! `weir mount`: the tree as a file system.

mod askers;
mod draft;
mod failure;
mod files;
mod fuse;
mod links;
mod nodes;
mod port;

use crate::output;
use crate::subtree::Subtree;
use fuser::{Config, MountOption, Session};
use netweir_server::guests::command::describe;
use netweir_sys::signal::Set;
use netweir_sys::{Fd, inherited};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const KIND: &str = "netweir";
/// So many slow requests, such as compiling a viflet, hold up no other.
const THREADS: usize = 4;

/// Show the tree as a file system: a directory is a VIF, and each policy is a file
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir mount ~/net
  mkdir ~/net/bulk
  echo 2mbit > ~/net/bulk/rate
  tcpdump -nr ~/net/bulk/port
  weir mount --unmount ~/net")]
pub struct Options {
    /// An empty directory of your own
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Show only this VIF and those below it; NAME:/ is a guest's private server [default: /]
    #[arg(long, value_name = "PATH")]
    vif: Option<String>,
    /// Stay until it is unmounted or interrupted, and print why each refused write was
    #[arg(short, long)]
    foreground: bool,
    /// Unmount it; the VIFs stay as they are
    #[arg(short, long, conflicts_with_all = ["vif", "foreground"])]
    unmount: bool,
    /// Close the output once it is mounted
    #[arg(long, hide = true)]
    detached: bool,
}

pub fn main(options: &Options) -> Result<u8, String> {
    let failed = |why: String| format!("cannot mount {}: {why}", options.directory.display());
    if options.unmount {
        let unmounted = unmount(&options.directory);
        return unmounted.map(|()| 0).map_err(|why| format!("cannot unmount {}: {why}", options.directory.display()));
    }
    let directory = check(&options.directory).map_err(failed)?;
    let subtree = Subtree::find(options.vif.as_deref())?;
    if options.foreground || options.detached {
        serve(subtree, &directory, options.detached).map(|()| 0).map_err(failed)
    } else {
        detach().map_err(|error| failed(format!("cannot start its process: {}", describe(error))))
    }
}

/// Its whole path, even if its file system no longer answers.
fn resolve(directory: &Path) -> io::Result<PathBuf> {
    directory.canonicalize().or_else(|error| {
        let whole = std::path::absolute(directory)?;
        let (parent, name) = whole.parent().zip(whole.file_name()).ok_or(error)?;
        Ok(parent.canonicalize()?.join(name))
    })
}

fn is_ours(directory: &Path) -> bool {
    let table = std::fs::read("/proc/self/mounts").unwrap_or_default();
    let entry = format!("{KIND} {} fuse", directory.to_string_lossy().replace('\\', "\\134").replace(' ', "\\040"));
    String::from_utf8_lossy(&table).lines().any(|line| line.starts_with(&entry))
}

fn check(directory: &Path) -> Result<PathBuf, String> {
    let unusable = |error| format!("{}; give an empty directory of your own, which `mkdir` makes", describe(error));
    let directory = resolve(directory).map_err(unusable)?;
    if is_ours(&directory) {
        match rustix::fs::statfs(&directory) {
            // Its process was killed.
            Err(netweir_sys::Errno::NOTCONN) => unmount(&directory)?,
            _ => return Err("it is mounted already; `weir mount --unmount` ends that".into()),
        }
    }
    match directory.read_dir().map_err(unusable)?.next() {
        Some(_) => Err("it has files, which the mount would hide; give an empty directory".into()),
        None => Ok(directory),
    }
}

fn unmount(directory: &Path) -> Result<(), String> {
    let directory = resolve(directory).map_err(describe)?;
    if !is_ours(&directory) {
        return Err(format!("weir has mounted nothing there; `findmnt -S {KIND}` lists its mounts"));
    }
    let run = |program: &str, flags: &[&str]| Command::new(program).args(flags).arg(&directory).output();
    let outcome = match rustix::process::geteuid().is_root() {
        true => run("umount", &["-l"]),
        false => run("fusermount3", &["-uz"]).or_else(|_| run("fusermount", &["-uz"])),
    };
    let outcome = outcome.map_err(|error| format!("{}; install fuse3", describe(error)))?;
    outcome.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&outcome.stderr).trim().into())
}

/// Runs this command again, and returns once that has mounted or failed.
fn detach() -> io::Result<u8> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["mount", "--detached"]).args(std::env::args_os().skip(2));
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let complaint = child.stderr.take().map_or(Ok(0), |mut said| io::copy(&mut said, &mut io::stderr()))?;
    Ok(u8::from(complaint > 0))
}

fn serve(subtree: Subtree, directory: &Path, is_detached: bool) -> Result<(), String> {
    let endings = Set::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]);
    endings.block_only();
    netweir_sys::signal::ignore(libc::SIGCHLD, false);
    let mut config = Config::default();
    config.mount_options = vec![MountOption::FSName(KIND.into()), MountOption::NoExec];
    config.n_threads = Some(THREADS);
    if is_detached {
        inherited::descriptors().into_iter().for_each(Fd::close);
        let _ = rustix::process::setsid();
    }
    let top = subtree.top.clone();
    let mut session = Session::new(fuse::Fuse::new(subtree, directory), directory, &config).map_err(explain)?;
    let _ = std::env::set_current_dir("/");
    if is_detached {
        output::let_go_of(&[0, 1, 2]);
    }
    output::say(&format!("mounted {top} at {}", directory.display()));
    let mut unmounter = session.unmount_callable();
    std::thread::spawn(move || {
        while endings.take(true).is_none() {}
        // Files that are still open would keep the session going.
        std::process::exit(unmounter.unmount().is_err().into());
    });
    session.run().map_err(describe)
}

fn explain(error: io::Error) -> String {
    let device = std::fs::File::options().read(true).write(true).open("/dev/fuse");
    match (device.map_err(|error| error.kind()), error.kind()) {
        (Err(ErrorKind::NotFound), _) => {
            "there is no /dev/fuse; run `modprobe fuse`, or give it to this container".into()
        }
        (Err(_), _) => "/dev/fuse is closed to you; have root run `chmod 666 /dev/fuse`".into(),
        (_, ErrorKind::NotFound) => "fusermount3 is missing; install fuse3".into(),
        _ if crate::servers::own_vif().is_some() => "a guest cannot mount; run this outside `weir run`".into(),
        _ => format!("{}; check that the directory is yours", error.to_string().trim()),
    }
}
