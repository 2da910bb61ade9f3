//! `weir doctor`: tries what `weir run` does, and looks at what may limit it.

use crate::output;
use netweir_control::{ServerSettings, Settings};
use netweir_server::guests::command::{Held, describe};
use netweir_sys::process::{self, Status};
use netweir_sys::{Fd, signal};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

/// Check that this host can run guests, and say how to fix it if not
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir doctor")]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Guests run, with a limit.
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    verdict: Verdict,
    detail: String,
}

impl Check {
    fn new(name: &'static str, otherwise: Verdict, result: Result<String, String>) -> Check {
        let verdict = if result.is_ok() { Verdict::Ok } else { otherwise };
        Check { name, verdict, detail: result.unwrap_or_else(|problem| problem) }
    }
}

pub fn main(options: &Options) -> Result<u8, String> {
    let mut settings = Settings { name: "doctor".into(), ..Settings::default() };
    let mut checks = vec![Check::new("guests", Verdict::Failed, try_a_guest(&mut settings))];
    if checks[0].verdict == Verdict::Ok {
        let nested =
            "another supervisor, such as an outer `weir run`, has the seccomp listener; ports open up to 0.1 s late";
        let listeners = if settings.supervised {
            Ok("a guest's ports open on the host at once".into())
        } else {
            Err(nested.into())
        };
        checks.push(Check::new("listeners", Verdict::Warning, listeners));
    }
    checks.extend(
        [("ping", ping()), ("descriptors", descriptors()), ("buffers", buffers()), ("landlock", landlock())]
            .map(|(name, result)| Check::new(name, Verdict::Warning, result)),
    );
    let failed = checks.iter().any(|check| check.verdict == Verdict::Failed);
    let profile = checks[0].detail.contains("AppArmor restricts").then(apparmor_profile);
    if options.json {
        output::print(&output::json(
            &serde_json::json!({ "ok": !failed, "checks": checks, "apparmor_profile": profile }),
        ))?;
    } else {
        let row = |check: Check| {
            vec![check.name.into(), ["ok", "warning", "FAILED"][check.verdict as usize].into(), check.detail]
        };
        output::print(&output::table(&["CHECK", "RESULT", "DETAIL"], checks.into_iter().map(row)))?;
        if let Some(profile) = profile {
            output::print(&format!(
                "\nSave this as /etc/apparmor.d/weir, then run `apparmor_parser -r /etc/apparmor.d/weir`:\n\n{profile}"
            ))?;
        }
    }
    Ok(failed.into())
}

/// Starts a real guest and server, and has the guest connect to our loopback.
fn try_a_guest(settings: &mut Settings) -> Result<String, String> {
    signal::ignore(libc::SIGCHLD, false);
    // A host whose loopback is down can still run guests.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok();
    let connect = |address: SocketAddr| TcpStream::connect_timeout(&address, Duration::from_secs(5));
    let address =
        listener.as_ref().and_then(|listener| listener.local_addr().ok()).filter(|&address| connect(address).is_ok());
    let visit = |_: &str| {
        address
            .and_then(|address| connect(address).err())
            .map_or(0, |error| error.raw_os_error().unwrap_or(libc::ETIMEDOUT))
    };
    let (held, descriptors) = Held::spawn(settings, visit).map_err(|refusal| refusal.explain())?;
    let server = ServerSettings { name: settings.name.clone(), ..ServerSettings::default() };
    let guest = netweir_server::Arrival { settings: settings.clone(), policy: Default::default(), descriptors };
    let server = netweir_server::start(&server, guest)?;
    match process::wait(held.release(&server.joined.guest.vif), 0) {
        Some((_, Status::Exited(0))) if address.is_some() => {
            Ok("a guest started, and reached the host's loopback".into())
        }
        Some((_, Status::Exited(0))) => {
            Ok("a guest started; the host's loopback is down, so it tried no connection".into())
        }
        Some((_, Status::Exited(errno))) => Err(format!(
            "a guest cannot reach the host's loopback: {}; please report this",
            describe(std::io::Error::from_raw_os_error(errno))
        )),
        _ => Err("the guest was killed; see the kernel's log (`dmesg`)".into()),
    }
}

fn ping() -> Result<String, String> {
    let socket = [libc::SOCK_DGRAM, libc::SOCK_RAW]
        .into_iter()
        .find_map(|kind| Fd::socket(false, kind, libc::IPPROTO_ICMP).ok());
    let fix = "guests cannot ping; as root, run `sysctl -w net.ipv4.ping_group_range=\"0 2147483647\"`";
    socket.map(Fd::close).map(|()| "guests can ping".into()).ok_or(fix.into())
}

fn descriptors() -> Result<String, String> {
    match getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) {
        limit @ ..16384 => {
            Err(format!("the hard limit of {limit} open files bounds a guest's connections; raise `ulimit -Hn`"))
        }
        limit => Ok(format!("the hard limit is {limit} open files")),
    }
}

fn buffers() -> Result<String, String> {
    let socket = Fd::socket(false, libc::SOCK_DGRAM, 0).map_err(describe)?;
    let size = socket
        .set(libc::SOL_SOCKET, libc::SO_RCVBUF, &i32::MAX)
        .and_then(|()| socket.get::<i32>(libc::SOL_SOCKET, libc::SO_RCVBUF));
    socket.close();
    match size.map_err(describe)? / 2 {
        size @ ..1_000_000 => Err(format!(
            "socket buffers stop at {size} bytes, so long bursts of UDP may lose datagrams; as root, run `sysctl -w net.core.rmem_max=4194304`"
        )),
        size => Ok(format!("socket buffers reach {size} bytes")),
    }
}

fn landlock() -> Result<String, String> {
    if netweir_server::has_landlock() {
        return Ok("the worker is confined by seccomp and Landlock".into());
    }
    Err("the worker is confined by seccomp alone; add `landlock` to the kernel's `lsm=` parameter".into())
}

fn apparmor_profile() -> String {
    let binary = std::env::current_exe().unwrap_or_else(|_| "/usr/bin/weir".into());
    let path = netweir_control::printable(&binary.to_string_lossy());
    let escaped: String =
        path.chars().flat_map(|c| "\"*?[]{}^".contains(c).then_some('\\').into_iter().chain([c])).collect();
    format!(
        "abi <abi/4.0>,\ninclude <tunables/global>\n\nprofile weir \"{escaped}\" flags=(unconfined) {{\n  userns,\n}}\n"
    )
}
