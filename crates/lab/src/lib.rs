//! A closed network of two hosts, for tests and benchmarks.
//!
//! ```text
//! host                        far
//! 192.0.2.1      <-- eth0 --> 192.0.2.2      and all of 198.51.100.0/24
//! 2001:db8:1::1               2001:db8:1::2  and all of 2001:db8:2::/64
//! ```
//!
//! Each is the other's default route, and neither has a way out. They share a
//! pid namespace and a file system with a private `/etc`, `/run` and `/tmp`.
//! `resolv.conf` names 192.0.2.2, where nothing listens until the caller starts
//! a server. Labs share nothing, and no process outlives its lab, even if the
//! program that made the lab is killed.

mod delay;
mod fleet;
mod group;
mod guests;
mod process;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use delay::DelayLine;
pub use fleet::ETCD;
pub use group::ControlGroup;
pub use process::{Finished, PATIENCE, Process};

/// The host's IPv4 address.
pub const HOST_V4: &str = "192.0.2.1";
/// The host's IPv6 address.
pub const HOST_V6: &str = "2001:db8:1::1";
/// The far host's IPv4 address on the link.
pub const FAR_V4: &str = "192.0.2.2";
/// The far host's IPv6 address on the link.
pub const FAR_V6: &str = "2001:db8:1::2";
/// Where every command starts. The ordinary user owns it.
pub const HOME: &str = "/tmp/home";
/// Where [`Lab::install`] puts files. It is first in `PATH`.
pub const BIN: &str = "/run/lab/bin";

const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin";

/// Two hosts and their link. Dropping it ends every process in it.
pub struct Lab {
    init: Process,
    real_root: bool,
    delay: Option<DelayLine>,
}

impl Lab {
    /// Makes a lab whose link is a plain veth.
    pub fn new() -> io::Result<Self> {
        Self::start("direct")
    }

    /// Makes a lab whose link takes half of `round_trip` in each direction.
    ///
    /// Two threads of the calling process carry the frames.
    pub fn with_round_trip(round_trip: Duration) -> io::Result<Self> {
        let mut lab = Self::start("delayed")?;
        lab.delay = Some(DelayLine::start(&lab, round_trip / 2)?);
        Ok(lab)
    }

    /// Gives each direction of a delayed link a rate, and a drop-tail queue of so many bytes.
    ///
    /// Called again, it changes them and keeps what is queued. Both count whole Ethernet frames.
    pub fn narrow(&self, bits_per_second: u64, queue_bytes: u64) -> io::Result<()> {
        if self.delay.is_none() {
            return Err(io::Error::other("cannot narrow a plain veth; make the lab with `with_round_trip`"));
        }
        // A millisecond's worth, and at least two frames. Offloaded frames that are larger are split.
        let burst = (bits_per_second / 8000).max(3100);
        let shape = format!("root tbf rate {bits_per_second}bit burst {burst} limit {queue_bytes}");
        let script = format!("tc qdisc replace dev to-host {shape}; tc qdisc replace dev to-far {shape}");
        let outcome = Process::run(self.root_in(Some("wire"), "sh").args(["-ec", &script]))?;
        let why = |error| io::Error::other(format!("cannot narrow the link; it needs the kernel's tbf: {error}"));
        outcome.succeeded().map(drop).map_err(why)
    }

    fn start(link: &str) -> io::Result<Self> {
        let real_root = rustix::process::geteuid().is_root();
        let mut unshare = Command::new("unshare");
        unshare.env_clear().env("PATH", SYSTEM_PATH);
        if !real_root {
            unshare.arg("--map-root-user");
        }
        unshare
            .args(["--mount", "--net", "--uts", "--ipc", "--pid"])
            .args(["--mount-proc", "--kill-child"])
            .args(["sh", "-c", include_str!("init.sh"), "lab-init"])
            .args([if real_root { "root" } else { "mapped" }, link])
            .current_dir("/");
        let mut init = Process::spawn(&mut unshare)?;
        let mut said = String::new();
        while let Ok(line) = init.read_line(PATIENCE) {
            if line == "ready" {
                return Ok(Self { init, real_root, delay: None });
            }
            said += &line;
            said.push('\n');
        }
        Err(io::Error::other(format!(
            "cannot make the lab; it needs util-linux, iproute2, and either root or user \
             namespaces: {said}{}",
            init.stderr()
        )))
    }

    /// A command on the host, as uid 1000 with no capabilities.
    pub fn host(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.enter(None, 1000, "user");
        if self.real_root {
            command.args(["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"]);
        } else {
            command.args(["nsenter", "--user=/run/lab/user", "--preserve-credentials"]);
        }
        command.arg("--").arg(program);
        command
    }

    /// A command on the host, as root.
    pub fn host_root(&self, program: impl AsRef<OsStr>) -> Command {
        self.root_in(None, program)
    }

    /// A command on the far host, as root.
    pub fn far(&self, program: impl AsRef<OsStr>) -> Command {
        self.root_in(Some("far"), program)
    }

    fn root_in(&self, network: Option<&str>, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.enter(network, 0, "root");
        command.arg(program);
        command
    }

    /// The start of every command. `nsenter` forks to enter the pid namespace, so
    /// the caller's child is a go-between that ends as the program does.
    fn enter(&self, network: Option<&str>, uid: u32, name: &str) -> Command {
        let namespaces = format!("/proc/{}/ns", self.init.id());
        let network = match network {
            Some(network) => self.path(format!("/run/netns/{network}")),
            None => format!("{namespaces}/net").into(),
        };
        let mut command = Command::new("nsenter");
        // Nothing of the caller's environment, least of all its proxies.
        command
            .env_clear()
            .env("PATH", format!("{BIN}:{SYSTEM_PATH}"))
            .env("HOME", HOME)
            .env("USER", name)
            .env("LANG", "C.UTF-8")
            .env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"));
        if !self.real_root {
            command.args(["--user", "--preserve-credentials"]);
        }
        command
            .arg(format!("--target={}", self.init.id()))
            .args(["--mount", "--uts", "--ipc"])
            .arg(format!("--pid={namespaces}/pid_for_children"))
            .arg(format!("--net={}", network.display()))
            .arg(format!("--wd={}", self.path(HOME).display()))
            .arg("--");
        command
    }

    /// The name by which the caller reaches the lab's file `inside`.
    ///
    /// An absolute symbolic link on the way leads out of the lab.
    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        let inside = Path::new(HOME).join(inside);
        format!("/proc/{}/root{}", self.init.id(), inside.display()).into()
    }

    /// Copies programs into [`BIN`], since the lab's user may be unable to reach
    /// the originals.
    pub fn install(&self, files: impl IntoIterator<Item: AsRef<OsStr>>) -> io::Result<()> {
        // In another process: a file that we held open for writing while some
        // thread forked could not be executed.
        let mut install = Command::new("install");
        install.args(["-m", "755", "-t"]).arg(self.path(BIN));
        Process::run(install.args(files))?.succeeded().map(drop)
    }

    /// Whether root and the ordinary user are different users to the kernel.
    ///
    /// Without privilege both are views of the caller, so each owns the other's
    /// files and setuid has no effect.
    pub fn has_real_root(&self) -> bool {
        self.real_root
    }

    /// As [`Lab::has_real_root`], but if not, calls [`skip`] with what root is needed for.
    #[must_use]
    pub fn require_real_root(&self, purpose: &str) -> bool {
        if !self.real_root {
            skip(&format!("root {purpose}"));
        }
        self.real_root
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        // The end of its input ends process 1, and the kernel kills the rest.
        let _ = self.init.finish(Duration::from_secs(10));
    }
}

/// Says on the real standard error that the current test is skipped, and what it needs.
pub fn skip(need: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    // `eprintln!` would be captured, and hidden when the test passes.
    let _ = io::stderr().write_all(format!("SKIPPED {test}: it needs {need}\n").as_bytes());
}
