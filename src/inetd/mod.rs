//! `weir inetd`: servers that are started on demand, each service as a guest of the shared server.

mod listener;
mod running;
mod table;

use crate::capture::tap;
use crate::policy::PolicyFlags;
use crate::subtree::{Subtree, join};
use crate::{output, users};
use netweir_control::protocol::{Changed, Request, Server, VifChange};
use netweir_control::{Error, Fault, Policy, Rate, text, words};
use netweir_server::guests::command::describe;
use netweir_sys::Errno;
use netweir_sys::signal::{self, Set};
use running::Running;
use rustix::event::PollFlags;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use table::{Names, Service};

const NAME: &str = "inetd";
const MOST_INETDS: u32 = 100;

/// Start servers on demand, as inetd does, with a rate for each connection, each service and all together
#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(after_help = "\
FILE is an inetd.conf. A line may end in @RATE for each connection, @total=RATE for all of the
service's, and @/VIF for a VIF of its own. In these, @32K is 32 kbit/s. SIGHUP reads FILE again.

Example:
  echo '7007 stream tcp nowait ann /bin/cat cat @32K' > inetd.conf
  weir inetd inetd.conf @512K")]
pub struct Options {
    #[arg(value_name = "FILE", required_unless_present = "service")]
    file: Option<PathBuf>,
    /// The rate of all services together, as --rate gives it
    #[arg(value_name = "@RATE", value_parser = overall, conflicts_with = "rate")]
    overall: Option<Rate>,
    /// Make the services' VIF below this one [default: /]
    #[arg(long, value_name = "PATH")]
    vif: Option<String>,
    /// Only check the file
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    policy: PolicyFlags,
    /// Serve one service, inside its guest
    #[arg(long, hide = true)]
    service: Option<String>,
}

fn overall(text: &str) -> Result<Rate, String> {
    table::rate(text.strip_prefix('@').ok_or("write the rate like @512K, or use --rate")?)
}

/// Each with its place in the file.
fn read(file: &Path) -> Result<Vec<(String, Service)>, String> {
    let text = text::read(file, 1).map_err(|error| format!("cannot read {}: {}", file.display(), describe(error)))?;
    let names = Names { port: netweir_sys::users::port, user: users::id, group: netweir_sys::users::group };
    let place = |line| format!("{}:{line}", file.display());
    let services = table::parse(&text, &names).map_err(|(line, why)| format!("{}: {why}", place(line)))?;
    if services.is_empty() {
        return Err(format!("{} has no service; add a line like `7007 tcp /bin/cat cat @32K`", file.display()));
    }
    let checked = |(line, service)| {
        check(&service).map(|()| (place(line), service)).map_err(|why| format!("{}: {why}", place(line)))
    };
    services.into_iter().map(checked).collect()
}

fn check(service: &Service) -> Result<(), String> {
    let (own, group) = (rustix::process::geteuid(), rustix::process::getegid().as_raw());
    if !own.is_root() && service.user.is_some_and(|it| it.0 != own.as_raw() || it.1.is_some_and(|it| it != group)) {
        return Err("only root can start a program as another user or group; name your own, or use sudo".into());
    }
    let runnable = rustix::fs::access(&service.program, rustix::fs::Access::EXEC_OK);
    let runnable = runnable.and(if Path::new(&service.program).is_dir() { Err(Errno::ISDIR) } else { Ok(()) });
    runnable.map_err(|errno| {
        format!("cannot run {}: {}; give an executable's whole path", service.program, describe(errno))
    })
}

struct Inetd {
    subtree: Subtree,
    path: String,
    /// We made it.
    is_ours: bool,
    is_limited: bool,
    running: Vec<Running>,
    _claim: UnixDatagram,
}

pub fn main(options: &Options) -> Result<u8, String> {
    let Some(file) = &options.file else {
        return listener::serve(
            &serde_json::from_str(options.service.as_deref().unwrap_or_default()).map_err(|error| error.to_string())?,
        );
    };
    let overall = options.overall.map(|rate| words::parse("rate", &rate.to_string(), Path::new(""))).transpose()?;
    let (services, policy) = (read(file)?, words::combine(overall.into_iter().chain([options.policy.policy()?])));
    if options.check {
        return Ok(0);
    }
    if crate::servers::own_vif().is_some() {
        return Err("each service becomes a guest, so inetd cannot run in one; start it outside, with --vif".into());
    }
    let subtree = Subtree::find(options.vif.as_deref())?;
    let awaited = Set::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGCHLD]);
    awaited.block_only();
    signal::ignore(libc::SIGCHLD, false);
    let signals = awaited.descriptor().map_err(|errno| format!("cannot await signals: {}", describe(errno)))?;
    let mut inetd = Inetd::open(subtree, policy)?;
    inetd.apply(services).into_iter().next().map_or(Ok(()), Err)?;
    inetd.announce();
    loop {
        tap::wait([(Some(signals), PollFlags::IN)], 1000);
        let signal = awaited.take(false);
        if matches!(signal, Some(libc::SIGINT | libc::SIGTERM)) {
            return Ok(0);
        }
        inetd.mourn()?;
        if signal == Some(libc::SIGHUP) {
            match read(file).and_then(|services| inetd.check(&services).map(|()| services)) {
                Ok(services) => {
                    inetd.apply(services).iter().for_each(|failure| output::say(failure));
                    inetd.announce();
                }
                Err(why) => output::say(&format!("{why}; nothing has changed")),
            }
        }
    }
}

/// Succeeds for one inetd at a time, and lasts until that ends in any way.
fn claim(server: &Server, path: &str) -> std::io::Result<UnixDatagram> {
    let name = BuildHasherDefault::<DefaultHasher>::new().hash_one((&server.socket, path));
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("netweir-inetd-{name:x}"))?)
}

impl Inetd {
    /// Makes its VIF under the first name that no other inetd has, or takes over the one that is there.
    fn open(subtree: Subtree, mut policy: Policy) -> Result<Inetd, String> {
        let is_limited = policy.up.rate > Some(0) && policy.down.rate > Some(0);
        let server: Server = subtree.ask(Request::Status).map_err(|error| error.to_string())?;
        let name = |number| join(&subtree.top, &if number == 1 { NAME.into() } else { format!("{NAME}-{number}") });
        let claimed = (1..=MOST_INETDS).map(name).find_map(|path| Some((claim(&server, &path).ok()?, path)));
        let (_claim, path) = claimed.ok_or(format!("{MOST_INETDS} inetds run there already; use another --vif"))?;
        // An earlier run may have left its rate.
        policy = words::combine([words::parse("rate", "none", Path::new(""))?, policy]);
        let change = VifChange { path: path.clone(), policy, ..VifChange::default() };
        let (changed, is_ours) = subtree.make_or_change(change).map_err(|error| error.to_string())?;
        changed.warnings.iter().for_each(|warning| output::say(warning));
        Ok(Inetd { subtree, path, is_ours, is_limited, running: Vec::new(), _claim })
    }

    /// What can be told before any service is stopped.
    fn check(&self, services: &[(String, Service)]) -> Result<(), String> {
        let port = |service: &Service| (service.address.port(), service.is_stream);
        services.iter().try_for_each(|(place, service)| {
            let is_held = self.running.iter().any(|running| port(&running.service) == port(service));
            let vif = service.vif.iter().try_for_each(|vif| self.subtree.describe(vif, false).map(drop));
            let port = if is_held { Ok(()) } else { running::check_port(service) };
            vif.map_err(|error| error.to_string()).and(port).map_err(|why| format!("{place}: {why}"))
        })
    }

    /// Leaves alone the services that have not changed. Returns why some could not start.
    fn apply(&mut self, services: Vec<(String, Service)>) -> Vec<String> {
        self.running.retain(|running| services.iter().any(|(_, service)| *service == running.service));
        let mut failures = Vec::new();
        for (place, service) in services {
            if self.running.iter().all(|running| running.service != service) {
                match self.start(service) {
                    Ok(running) => self.running.push(running),
                    Err(why) => failures.push(format!("{place}: {why}")),
                }
            }
        }
        failures
    }

    fn start(&self, service: Service) -> Result<Running, String> {
        Running::start(service, &self.subtree, &self.path, self.is_limited)
    }

    fn announce(&self) {
        let names: Vec<_> = self.running.iter().map(|running| running.service.name.as_str()).collect();
        output::say(&format!(
            "serving {} in {}",
            if names.is_empty() { "nothing".into() } else { names.join(", ") },
            self.path
        ));
    }

    /// Starts again the services whose listeners have been killed. Fails if the server has ended.
    fn mourn(&mut self) -> Result<(), String> {
        let guests = match self.subtree.ask::<Server>(Request::Status) {
            Ok(server) => server.guests,
            Err(Error::Gone) => Vec::new(),
            Err(_) => return Ok(()),
        };
        let is_a_guest = |running: &Running| guests.iter().any(|guest| guest.pid == running.listener);
        if self.running.iter().any(|running| !is_a_guest(running) && running.still_listens()) {
            return Err("the shared server has ended, and with it the services' network; start inetd again".into());
        }
        let ended: Vec<_> = self.running.extract_if(.., Running::has_ended).map(|it| it.service.clone()).collect();
        for service in ended {
            output::say(&format!("the listener of {} has died; it is started again", service.name));
            std::thread::sleep(std::time::Duration::from_millis(500));
            let running = self.start(service.clone()).map_err(|why| format!("{}: {why}", service.name))?;
            self.running.push(running);
        }
        Ok(())
    }
}

/// Its VIF stays while connections are still using it, so that they keep their limits.
impl Drop for Inetd {
    fn drop(&mut self) {
        self.running.clear();
        let removed = self.is_ours.then(|| self.subtree.ask::<Changed>(Request::RemoveVif { path: self.path.clone() }));
        if matches!(removed, Some(Err(Error::Refused(why))) if Fault::of(&why) != Fault::NoVif) {
            output::say(&format!("open connections go on in {0}; `weir vif rm {0}` removes it after them", self.path));
        }
    }
}
