//! What the command line does for every kind of guest: its flags, its server, and its accounts.

mod flags;
mod learn;
pub mod placement;
pub mod proxy;
mod report;

pub use flags::{GuestFlags, WayFlags};

use crate::output;
use netweir_control::Client;
use netweir_control::protocol::{STOPPED, Traffic};
use netweir_server::{Arrival, Running};
use netweir_sys::{Errno, Fd};

/// Under `--fail-on-refusal`.
const REFUSED: u8 = 123;

/// Gives the guest to the shared server, in a VIF, or else to one of its own.
pub fn serve(shared: Option<(Client, String)>, guest: Arrival) -> Result<Running, String> {
    match shared {
        Some((client, path)) => netweir_server::join(client, &path, guest),
        None => netweir_server::start(&flags::private_server(&guest.settings), guest),
    }
}

/// Prints what the server has to say. Returns its fate if it has ended.
pub fn print_notices(server: &Running) -> Option<&'static str> {
    let mut buffer = [0; 1024];
    loop {
        match Fd::of(&server.notices).receive(&mut buffer, libc::MSG_DONTWAIT) {
            Ok(size) if buffer[..size] == *STOPPED.as_bytes() => return Some(STOPPED),
            Ok(size @ 1..) => output::say(&String::from_utf8_lossy(&buffer[..size])),
            other => return (other != Err(Errno::AGAIN)).then_some("the server died"),
        }
    }
}

/// The files that are written at the guest's end. They are checked before its start.
pub struct Accounts<'a> {
    flags: &'a GuestFlags,
    report: Option<report::Destination>,
    learnt: Option<learn::Destination>,
}

impl Accounts<'_> {
    pub fn open(flags: &GuestFlags) -> Result<Accounts<'_>, String> {
        let report = flags.report.as_deref().map(report::Destination::check).transpose()?;
        Ok(Accounts { flags, report, learnt: flags.learn.as_deref().map(learn::Destination::check).transpose()? })
    }

    /// Returns the status to exit with.
    pub fn close(self, server: &Running, exit: i32) -> Result<u8, String> {
        let traffic = if self.flags.needs_traffic() { report::gather(server, exit)? } else { Traffic::default() };
        print_notices(server);
        // A command that could not be run has shown nothing, and must not cost an earlier list.
        let learnt = self.learnt.filter(|_| !(matches!(exit, 126 | 127) && traffic.needs.is_empty()));
        let written = learnt.map_or(Ok(()), |file| file.write(&server.joined.guest.name, &traffic));
        report::deliver(&traffic, exit, self.flags.summary, self.report).and(written)?;
        if self.flags.fail_on_refusal && exit == 0 && traffic.refusals.iter().any(|refusal| refusal.fails) {
            return Ok(REFUSED);
        }
        Ok(u8::try_from(exit).unwrap_or(crate::FAILURE))
    }
}
