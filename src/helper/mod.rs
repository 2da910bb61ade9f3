//! The process that attaches a namespace or a machine to a server. The guest has its network for as long
//! as this process lives, however it ends.

mod clerk;
mod machine;
mod socket;
mod stage;
mod target;

pub use clerk::Clerk;
pub use machine::offer;
pub use socket::Listener;
pub use stage::{Stage, adopt};
pub use target::{Readable, Target};

use crate::capture::Prepared;
use crate::guest::placement::{self, Placement};
use crate::guest::{self, Accounts, GuestFlags, print_notices};
use crate::output;
use netweir_control::protocol::{Forward, Request};
use netweir_control::{FlowPath, Publish, Settings};
use netweir_server::guests::attached::{self, Connected, Home};
use netweir_server::guests::command::describe;
use netweir_server::{Arrival, Running};
use netweir_sys::Fd;
use netweir_sys::signal::{self, Set};
use rustix::event::{PollFd, PollFlags};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// A container that is restarted may find its ports still being closed.
const PORT_PATIENCE: Duration = Duration::from_millis(500);

/// Something that the helper attends to.
pub trait Duty {
    fn sources(&self) -> Vec<Fd>;

    fn due(&self) -> Option<u64> {
        None
    }

    /// Called after any event, and does not wait. Returns the status to end with, if the guest's time is over.
    fn tend(&mut self, server: &Running) -> Option<i32>;
}

pub struct Helper<'a> {
    server: Running,
    accounts: Accounts<'a>,
    capture: Option<Prepared>,
    signals: Fd,
    /// As [`Connected`] has them.
    pub sockets: Vec<OwnedFd>,
}

fn check(flags: &GuestFlags, settings: &Settings) -> Result<(), String> {
    let unavailable = [
        (flags.pids, "--pids: a process's calls can be watched only from its start; use `weir run`"),
        (
            flags.capture.capture_keys,
            "--capture-keys: we cannot set this guest's environment; set SSLKEYLOGFILE in it yourself",
        ),
        (
            !settings.loopback.is_empty() && !settings.uses_loopback(),
            "--loopback: we do not see this guest's loopback; use `weir attach`",
        ),
    ];
    unavailable.into_iter().find(|(asked, _)| *asked).map_or(Ok(()), |(_, why)| Err(why.into()))
}

impl<'a> Helper<'a> {
    pub fn start(
        flags: &'a GuestFlags,
        mut settings: Settings,
        home: &Home,
        ports: &[Forward],
    ) -> Result<Helper<'a>, String> {
        check(flags, &settings)?;
        let mut policy = flags.policy.policy()?;
        if policy.path.take() == Some(FlowPath::Sockets) {
            return Err("--path sockets: only a command that weir starts can be handed sockets; use `weir run`".into());
        }
        netweir_server::guests::check_uplink(&settings.uplink)?;
        let (accounts, capture) = (Accounts::open(flags)?, flags.capture.prepare()?);
        let shared = match flags.vif.as_deref().map(placement::find).transpose()? {
            Some(Placement::Shared(client, path)) => Some((client, path)),
            Some(Placement::Inside(..)) => {
                return Err("a guest cannot bring another to its server; leave out --vif".into());
            }
            None => None,
        };
        // From here they wait, so that none leaves something behind. One that is ignored stays so, as under nohup.
        let mut endings = vec![libc::SIGTERM, libc::SIGINT, libc::SIGHUP];
        endings.retain(|&number| !signal::is_ignored(number));
        Set::of(&endings).block_only();
        let signals =
            Set::of(&endings).descriptor().map_err(|errno| format!("cannot wait for signals: {}", describe(errno)))?;
        signal::ignore(libc::SIGCHLD, false);

        settings.pids = false;
        if settings.pid == 0 {
            settings.pid = std::process::id().cast_signed();
        }
        let Connected { descriptors, sockets } = attached::connect(&mut settings, home)?;
        let server =
            guest::serve(shared, Arrival { settings, policy, descriptors }).inspect_err(|_| attached::abandon(home))?;
        server.joined.warnings.iter().for_each(|warning| output::say(warning));
        let started = Instant::now();
        for &forward in ports {
            while let Err(message) = publish(&server, forward) {
                if !message.contains(Publish::BUSY) || started.elapsed() > PORT_PATIENCE {
                    leave(&server);
                    return Err(message);
                }
                std::thread::sleep(PORT_PATIENCE / 25);
            }
        }
        Ok(Helper { server, accounts, capture, signals, sockets })
    }

    /// Tells the caller that all is ready, and returns when the guest's time is over.
    pub fn serve(self, stage: &mut Stage, mut duties: Vec<Box<dyn Duty>>) -> Result<u8, String> {
        let Helper { server, accounts, capture, signals, .. } = self;
        stage.quieten();
        let capture = capture.map(|capture| capture.start(&server)).transpose()?;
        stage.announce()?;
        let exit = loop {
            if let Some(fate) = print_notices(&server) {
                return Err(format!("{fate}, so the guest has no network; start it again"));
            }
            stage.trim_log();
            let ended = signal::next(signals).map(|_| 0);
            if let Some(exit) = ended.or_else(|| duties.iter_mut().find_map(|duty| duty.tend(&server))) {
                break exit;
            }
            let sources: Vec<_> =
                duties.iter().flat_map(|duty| duty.sources()).chain([signals, Fd::of(&server.notices)]).collect();
            let mut sources: Vec<_> = sources.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            let wait = duties.iter().filter_map(|duty| duty.due()).min().map(netweir_sys::time_until);
            let _ = rustix::event::poll(&mut sources, wait.as_ref());
        };
        drop(duties);
        leave(&server);
        if let Some(Err(message)) = capture.map(|capture| capture.finish()) {
            output::say(&message);
        }
        accounts.close(&server, exit)
    }
}

pub fn publish(server: &Running, forward: Forward) -> Result<(), String> {
    server
        .client
        .ask(Request::Forward { forward, guest: Some(server.joined.guest.id) })
        .map_err(|error| error.to_string())
}

/// Returns once the guest's ports are free. The server remembers it until we exit.
fn leave(server: &Running) {
    let _ = Fd::of(&server.notices).shutdown(libc::SHUT_WR);
    let _ = server.client.ask::<()>(Request::Settle { guest: Some(server.joined.guest.id) });
}
