//! `weir run`: starts the command and gives it to a server, and stands in for the command
//! until it ends.

mod hints;
mod learn;
mod options;
mod placement;
mod proxy;
mod report;
mod stand_in;
mod witness;

pub use options::Options;

use crate::output;
use netweir_control::protocol::{Request, Traffic};
use netweir_control::{Client, FlowPath, Policy};
use netweir_server::Arrival;
use netweir_server::guests::command::{Held, describe};
use netweir_sys::process::{self, Status};
use netweir_sys::signal::{self, Set};
use netweir_sys::{Errno, inherited};
use placement::Placement;
use std::ffi::OsString;
use std::mem::take;
use std::time::Instant;

/// Under `--fail-on-refusal`.
const REFUSED: u8 = 123;

pub fn main(options: Options) -> Result<u8, String> {
    let (mut settings, mut policy) = (options.settings()?, options.policy.policy()?);
    settings.sockets = policy.path.take() == Some(FlowPath::Sockets);
    netweir_server::guests::check_uplink(&settings.uplink)?;
    let report = options.report.as_deref().map(report::Destination::check).transpose()?;
    let learnt = options.learn.as_deref().map(learn::Destination::check).transpose()?;
    let capture = options.capture.prepare()?;
    let shared = match options.vif.as_deref().map(placement::find).transpose()? {
        Some(Placement::Shared(client, path)) => Some((client, path)),
        Some(Placement::Inside(..)) if !settings.loopback.is_empty() => {
            return Err(
                "inside a guest, --vif cannot take --loopback; give that to the outer `weir run`, or leave out --vif"
                    .into(),
            );
        }
        Some(Placement::Inside(client, path)) => {
            // Lists stay with a guest of our own: only that closes the outer guest's loopback, and tells us of refusals.
            let ways = Policy { up: take(&mut policy.up), down: take(&mut policy.down), ..Policy::default() };
            let vif = placement::enter(&client, &settings.name, path, ways)?;
            if !options.needs_a_guest() && policy.is_empty() {
                inherited::restore();
                return Ok(u8::try_from(become_command(&options.command, &vif)).unwrap_or(crate::FAILURE));
            }
            None
        }
        None => None,
    };

    let wants_sockets = settings.sockets;
    let hindrance = wants_sockets.then(|| hindrance(shared.as_ref().map(|(client, _)| client))).flatten();
    (settings.sockets, settings.neighbourly) = (wants_sockets && hindrance.is_none(), shared.is_some());

    // From here signals wait, to be passed on once there is a command.
    let callers_mask = Set::ALL.block_only();
    signal::ignore(libc::SIGCHLD, false);
    let has_proxy = settings.proxy.is_some();
    let run = |vif: &str| {
        if has_proxy {
            proxy::hide_variables();
        }
        if let Some(capture) = &capture {
            capture.set_variables();
        }
        inherited::restore();
        callers_mask.block_only();
        become_command(&options.command, vif)
    };
    let (held, descriptors) = Held::spawn(&mut settings, run).map_err(|refusal| refusal.explain())?;
    if wants_sockets && !settings.sockets {
        let why =
            hindrance.unwrap_or("another supervisor, such as an outer `weir run`, has the command's calls already");
        output::say(&format!("--path sockets: {why}; using frames"));
    }
    let limited =
        !policy.is_empty() || options.vif.is_some() || settings.uplink.is_pinned() || has_proxy || settings.learn;
    let has_list = policy.allow.is_some() || options.vif.is_some();
    let guest = Arrival { settings: settings.clone(), policy, descriptors };
    let server = match shared {
        Some((client, path)) => netweir_server::join(client, &path, guest)?,
        None => netweir_server::start(&options::private_server(&settings), guest)?,
    };
    let guest = Some(server.joined.guest.id);
    for &ports in &options.publish {
        if let Err(error) = server.client.ask::<()>(Request::Publish { ports, guest }) {
            drop(held);
            let _ = server.client.ask::<()>(Request::Settle { guest });
            return Err(error.to_string());
        }
    }
    let capture = capture.map(|capture| capture.start(&server)).transpose()?;
    server.joined.warnings.iter().for_each(|warning| output::say(warning));
    hints::before(&options.command[0]);

    let started = Instant::now();
    let status = stand_in::serve(held, &server)?;
    let took = started.elapsed();
    let _ = server.client.ask::<()>(Request::Settle { guest });
    if let Some(Err(message)) = capture.map(|capture| capture.finish()) {
        output::say(&message);
    }
    stand_in::print_notices(&server);
    let exit = match status {
        Status::Exited(code) => code,
        Status::Killed(number) => 128 + number,
        Status::Stopped(_) | Status::Continued => crate::FAILURE.into(),
    };
    hints::after(&options.command[0], exit, took, limited, &server);
    if has_list && !has_proxy {
        hints::refused_proxy(&server);
    }
    hints::unimpaired(&settings, exit, &server);
    let traffic = if options.needs_traffic() { report::gather(&server, exit)? } else { Traffic::default() };
    stand_in::print_notices(&server);
    // A command that could not be run has shown nothing, and must not cost an earlier list.
    let learnt = learnt.filter(|_| !(matches!(exit, 126 | 127) && traffic.needs.is_empty()));
    let written = learnt.map_or(Ok(()), |file| file.write(&settings.name, &traffic));
    report::deliver(&traffic, exit, options.summary, report).and(written)?;
    if let Status::Killed(number) = status {
        stand_in::die_of(number);
    }
    if options.fail_on_refusal && exit == 0 && traffic.refusals.iter().any(|refusal| refusal.fails) {
        return Ok(REFUSED);
    }
    Ok(u8::try_from(exit).unwrap_or(crate::FAILURE))
}

/// What keeps a guest from being handed sockets, as far as can be told before it is made.
fn hindrance(server: Option<&Client>) -> Option<&'static str> {
    let anothers = server.is_some_and(|server| !server.is_own());
    anothers.then_some("the server is another user's").or_else(netweir_server::guests::command::calls::lack)
}

/// In the guest. Returns only if the command cannot be run, with the status that `env` gives.
fn become_command(command: &[OsString], vif: &str) -> i32 {
    let errno = process::exec(command, ("WEIR_VIF", vif));
    let name = command[0].to_string_lossy();
    let fix = match errno {
        Errno::NOENT if command.len() == 1 && name.contains(' ') => {
            "; give its arguments as separate words, or use `sh -c`"
        }
        Errno::NOENT if output::is_a_block(&name) => output::BLOCK_NEEDS_EQUALS,
        Errno::NOENT => "; check its name and PATH, and for a script its first line",
        Errno::ACCESS => "; check that it is an executable file (`chmod +x`)",
        _ => "",
    };
    output::say(&format!("cannot run {name}: {}{fix}", describe(errno)));
    if errno == Errno::NOENT { 127 } else { 126 }
}
