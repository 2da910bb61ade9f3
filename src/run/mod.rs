//! `weir run`: starts the command and gives it to a server, and stands in for the command
//! until it ends.

mod hints;
mod options;
mod stand_in;
mod witness;

pub use options::Options;

use crate::guest::placement::{self, Placement};
use crate::guest::{self, Accounts, print_notices, proxy};
use crate::output;
use netweir_control::protocol::Request;
use netweir_control::{Client, FlowPath, Policy};
use netweir_server::Arrival;
use netweir_server::guests::command::{Held, describe};
use netweir_sys::process::{self, Status};
use netweir_sys::signal::{self, Set};
use netweir_sys::{Errno, inherited};

use std::ffi::OsString;
use std::mem::take;
use std::time::Instant;

pub fn main(Options { guest: options, way, command }: Options) -> Result<u8, String> {
    let (mut settings, mut policy) = (options.settings(command[0].as_ref(), way.uplink()?)?, options.policy.policy()?);
    settings.sockets = policy.path.take() == Some(FlowPath::Sockets);
    netweir_server::guests::check_uplink(&settings.uplink)?;
    let accounts = Accounts::open(&options)?;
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
            let has_a_way = settings.uplink.is_pinned() || settings.uplink.dns.is_some() || !way.publish.is_empty();
            if !options.needs_a_guest() && !has_a_way && policy.is_empty() {
                inherited::restore();
                return Ok(u8::try_from(become_command(&command, &vif)).unwrap_or(crate::FAILURE));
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
        become_command(&command, vif)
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
    let server = guest::serve(shared, Arrival { settings: settings.clone(), policy, descriptors })?;
    let guest = Some(server.joined.guest.id);
    for &ports in &way.publish {
        if let Err(error) = server.client.ask::<()>(Request::Publish { ports, guest }) {
            drop(held);
            let _ = server.client.ask::<()>(Request::Settle { guest });
            return Err(error.to_string());
        }
    }
    let capture = capture.map(|capture| capture.start(&server)).transpose()?;
    server.joined.warnings.iter().for_each(|warning| output::say(warning));
    hints::before(&command[0]);

    let started = Instant::now();
    let status = stand_in::serve(held, &server)?;
    let took = started.elapsed();
    let _ = server.client.ask::<()>(Request::Settle { guest });
    if let Some(Err(message)) = capture.map(|capture| capture.finish()) {
        output::say(&message);
    }
    print_notices(&server);
    let exit = match status {
        Status::Exited(code) => code,
        Status::Killed(number) => 128 + number,
        Status::Stopped(_) | Status::Continued => crate::FAILURE.into(),
    };
    hints::after(&command[0], exit, took, limited, &server);
    if has_list && !has_proxy {
        hints::refused_proxy(&server);
    }
    hints::unimpaired(&settings, exit, &server);
    let exit = accounts.close(&server, exit)?;
    if let Status::Killed(number) = status {
        stand_in::die_of(number);
    }
    Ok(exit)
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
