//! `weir run`: starts the command and its private server, and stands in for the command
//! until it ends.

mod hints;
mod options;
mod report;
mod stand_in;
mod witness;

pub use options::Options;

use crate::output;
use netweir_control::protocol::Request;
use netweir_server::guests::command::{Held, describe};
use netweir_sys::process::{self, Status};
use netweir_sys::signal::{self, Set};
use netweir_sys::{Errno, inherited};
use std::ffi::OsString;
use std::time::Instant;

pub fn main(options: Options) -> Result<u8, String> {
    let mut settings = options.settings()?;
    netweir_server::guests::check_uplink(&settings.uplink)?;
    let report = options.report.as_deref().map(report::Destination::check).transpose()?;

    // From here signals wait, to be passed on once there is a command.
    let callers_mask = Set::ALL.block_only();
    signal::ignore(libc::SIGCHLD, false);
    let vif = format!("{}:/", settings.name);
    let (held, descriptors) = Held::spawn(&mut settings, || become_command(&options.command, &vif, callers_mask))
        .map_err(|refusal| refusal.explain())?;
    let server = netweir_server::start(&settings, descriptors)?;
    for ports in &options.publish {
        if let Err(error) = server.client.ask::<()>(Request::Publish(*ports)) {
            drop(held);
            let _ = server.client.ask::<()>(Request::Settle);
            return Err(error.to_string());
        }
    }
    hints::before(&options.command[0]);

    let started = Instant::now();
    let status = stand_in::serve(held, &server)?;
    let took = started.elapsed();
    let _ = server.client.ask::<()>(Request::Settle);
    stand_in::print_notices(&server);
    let exit = match status {
        Status::Exited(code) => code,
        Status::Killed(number) => 128 + number,
        Status::Stopped(_) | Status::Continued => crate::FAILURE.into(),
    };
    hints::after(&options.command[0], exit, took, &settings, &server.client);
    if options.summary || report.is_some() {
        report::deliver(&server.client, exit, options.summary, report)?;
    }
    if let Status::Killed(number) = status {
        stand_in::die_of(number);
    }
    Ok(u8::try_from(exit).unwrap_or(crate::FAILURE))
}

/// In the guest. Returns only if the command cannot be run, with the status that `env` gives.
fn become_command(command: &[OsString], vif: &str, mask: Set) -> i32 {
    inherited::restore();
    mask.block_only();
    let errno = process::exec(command, ("WEIR_VIF", vif));
    let name = command[0].to_string_lossy();
    let fix = match errno {
        Errno::NOENT if command.len() == 1 && name.contains(' ') => {
            "; give its arguments as separate words, or use `sh -c`"
        }
        Errno::NOENT => "; check its name and PATH, and for a script its first line",
        Errno::ACCESS => "; check that it is an executable file (`chmod +x`)",
        _ => "",
    };
    output::say(&format!("cannot run {name}: {}{fix}", describe(errno)));
    if errno == Errno::NOENT { 127 } else { 126 }
}
