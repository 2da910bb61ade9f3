//! `weir inetd`: servers that are started on demand, each service as a guest of the shared server.

mod listener;
mod running;
mod table;

use crate::policy::PolicyFlags;
use crate::subtree::{Subtree, join};
use crate::{output, users};
use netweir_control::protocol::{Changed, Request, VifChange};
use netweir_control::{Error, Fault, Policy, Rate, text, words};
use netweir_server::guests::command::describe;
use netweir_sys::Errno;
use netweir_sys::signal::{self, Set};
use running::Running;
use std::path::{Path, PathBuf};
use table::{Names, Service};

const NAME: &str = "inetd";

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
    is_limited: bool,
    running: Vec<Running>,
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
    let mut inetd = Inetd::open(subtree, policy)?;
    inetd.apply(services).into_iter().next().map_or(Ok(()), Err)?;
    inetd.announce();
    loop {
        match awaited.take(true) {
            Some(libc::SIGHUP) => match read(file) {
                Ok(services) => {
                    inetd.apply(services).iter().for_each(|failure| output::say(failure));
                    inetd.announce();
                }
                Err(why) => output::say(&format!("{why}; nothing has changed")),
            },
            Some(libc::SIGCHLD) => inetd.mourn()?,
            Some(_) => return Ok(0),
            None => {}
        }
    }
}

impl Inetd {
    /// Makes its VIF, under the first name that is free.
    fn open(subtree: Subtree, policy: Policy) -> Result<Inetd, String> {
        let is_limited = policy.up.rate > Some(0) && policy.down.rate > Some(0);
        for number in 1.. {
            let path = join(&subtree.top, &if number == 1 { NAME.into() } else { format!("{NAME}-{number}") });
            let change = VifChange { path: path.clone(), policy: policy.clone(), ..VifChange::default() };
            match subtree.ask::<Changed>(Request::AddVif(change)) {
                Ok(changed) => {
                    changed.warnings.iter().for_each(|warning| output::say(warning));
                    return Ok(Inetd { subtree, path, is_limited, running: Vec::new() });
                }
                Err(Error::Refused(why)) if Fault::of(&why) == Fault::Exists => {}
                Err(error) => return Err(error.to_string()),
            }
        }
        Err("there is no name left for a VIF".into())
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

    /// Starts again the services whose listeners have been killed.
    fn mourn(&mut self) -> Result<(), String> {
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
        if let Err(Error::Refused(_)) = self.subtree.ask::<Changed>(Request::RemoveVif { path: self.path.clone() }) {
            output::say(&format!("open connections go on in {0}; `weir vif rm {0}` removes it after them", self.path));
        }
    }
}
