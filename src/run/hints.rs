//! One line, with cause and fix, for programs that cannot work as they would natively.

use crate::output::say;
use netweir_control::Settings;
use netweir_control::protocol::{Refusal, Request, Traffic};
use netweir_control::proxies::{self, ProxyUrl};
use netweir_server::Running;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const BROWSERS: [&str; 10] = [
    "firefox",
    "chrom",
    "google-chrome",
    "brave",
    "vivaldi",
    "opera",
    "microsoft-edge",
    "librewolf",
    "epiphany",
    "xdg-open",
];
/// A browser that ends sooner has shown no window of its own.
const AT_ONCE: Duration = Duration::from_secs(5);

fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

pub fn before(program: &OsStr) {
    let Some(path) = locate(program) else { return };
    let name = program.to_string_lossy();
    let user = rustix::process::geteuid();
    let links_to_snap = path.read_link().is_ok_and(|target| target.file_name() == Some("snap".as_ref()));
    if path.starts_with("/snap/bin") || links_to_snap {
        say(&format!(
            "{name} is a snap, whose launcher needs privileges that a guest cannot have; install it as a package, a Flatpak or a tarball"
        ));
    } else if !user.is_root()
        && path.metadata().is_ok_and(|data| data.mode() & libc::S_ISUID != 0 && data.uid() != user.as_raw())
    {
        say(&format!(
            "{name} is setuid, and cannot gain privileges in a guest; if it needs them, put sudo first: `sudo weir run -- ...`"
        ));
    }
}

pub fn after(program: &OsStr, exit: i32, took: Duration, has_policy: bool, server: &Running) {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    if (1..126).contains(&exit) {
        abstract_sockets().inspect(|hint| say(hint));
    }

    if exit == 0
        && has_policy
        && took < AT_ONCE
        && BROWSERS.iter().any(|browser| name.starts_with(browser))
        && carried_nothing(server)
    {
        say(&format!(
            "{name} ended at once with no traffic: it may have handed over to a copy that is already running outside weir; close that one first, or use a new profile"
        ));
    }
}

/// The line for that refusal suggests a rule that would open everything.
pub fn refused_proxy(server: &Running) {
    let known = proxies::from_environment().filter_map(|(name, url)| Some((name, url.parse::<ProxyUrl>().ok()?.port)));
    let known: Vec<_> = known.collect();
    let ask =
        || server.client.ask::<Traffic>(Request::Traffic { guest: Some(server.joined.guest.id) }).unwrap_or_default();
    let refusals = if known.is_empty() { Vec::new() } else { ask().refusals };
    let is_it = |refusal: &Refusal, port: u16| refusal.fails && (refusal.port == port || refusal.lookup);
    if let Some((name, _)) = known.iter().find(|(_, port)| refusals.iter().any(|refusal| is_it(refusal, *port))) {
        say(&format!("{name} is set: if the command wanted that proxy, do not allow it, but add `--proxy env`"));
    }
}

fn carried_nothing(server: &Running) -> bool {
    server
        .client
        .ask::<Traffic>(Request::Traffic { guest: Some(server.joined.guest.id) })
        .is_ok_and(|traffic| traffic.flows == 0)
}

/// A test that passes on a bad network which it never used proves nothing.
pub fn unimpaired(settings: &Settings, exit: i32, server: &Running) {
    if server.joined.impaired && ![126, 127].contains(&exit) && carried_nothing(server) {
        let fix = match settings.loopback.0[..] {
            [] => "for traffic between its own processes, add --loopback all",
            [(0, _)] => "Unix sockets do not pass through weir",
            _ => "check the ports of --loopback, or use --loopback all",
        };
        say(&format!("the command carried no traffic, so nothing was impaired; {fix}"));
    }
}

/// Abstract Unix sockets belong to a network namespace, so the host's are out of a guest's reach.
fn abstract_sockets() -> Option<String> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let display = variable("DISPLAY");
    if let Some(number) =
        display.strip_prefix("unix").unwrap_or(&display).strip_prefix(':').and_then(|rest| rest.split('.').next())
    {
        let socket = format!("/tmp/.X11-unix/X{number}");
        let listed = || {
            std::fs::read("/proc/net/unix")
                .is_ok_and(|table| String::from_utf8_lossy(&table).contains(&format!("@{socket}\n")))
        };
        if !Path::new(&socket).exists() && listed() {
            return Some(format!(
                "if the command needs X11: display {display} has only an abstract socket, which a guest cannot reach; have the X server listen on {socket}"
            ));
        }
    }
    let bus = variable("DBUS_SESSION_BUS_ADDRESS");
    (bus.starts_with("unix:abstract=") && !bus.contains(';')).then(|| {
        "if the command needs D-Bus: the session bus has only an abstract socket, which a guest cannot reach; put `dbus-run-session` before the command".into()
    })
}
