//! `weir capture`, and what `weir run --capture` and `weir divert` share with it.

mod destination;
pub mod extcap;
mod flags;
mod keys;
pub mod pcapng;
mod recorder;
mod sink;
pub mod tap;
mod writer;

pub use flags::{CaptureFlags, Prepared};

use crate::output;
use crate::servers::{self, Found};
use destination::Destination;
use keys::KeyLog;
use netweir_control::Filter;
use netweir_control::protocol::Request;
use netweir_server::guests::command::describe;
use netweir_sys::Fd;
use netweir_sys::signal::{self, Set};
use rustix::event::PollFlags;
use std::path::{Path, PathBuf};
use writer::Writer;

/// Write the packets of a running guest, or of a VIF and those below it, as pcapng
#[derive(clap::Args)]
#[command(after_help = "\
It ends on Ctrl-C, or with the guest or the VIF.

Examples:
  weir capture /bulk -w bulk.pcapng
  weir capture curl -w - tcp port 443 | tcpdump -nr -")]
pub struct Options {
    /// /a/b on the shared server, NAME:/a/b on a guest's private one, or a guest's name or pid
    vif: String,
    /// The file or pipe to write; - is standard output
    #[arg(short, long, value_name = "FILE|-")]
    write: PathBuf,
    /// End after so many packets
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Only what this tcpdump expression, or a program from `tcpdump -ddd`, matches
    #[arg(value_name = "EXPR")]
    expression: Vec<String>,
}

/// How a capture is to be written.
#[derive(Default)]
pub struct Plan {
    keys: Option<KeyLog>,
    count: Option<u64>,
    /// It speaks only of drops and failures.
    is_quiet: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let filter = filter(&options.expression.join(" "))?;
    capture(&options.vif, filter, &options.write, Plan { count: options.count, ..Plan::default() })
}

/// As in tcpdump, no expression takes every packet.
fn filter(text: &str) -> Result<Option<Filter>, String> {
    let filter = (!text.trim().is_empty()).then(|| Filter::parse(text)).transpose()?;
    Ok(filter.filter(|filter| !filter.program.is_empty()))
}

fn capture(vif: &str, filter: Option<Filter>, file: &Path, plan: Plan) -> Result<(), String> {
    let (server, request) = match servers::guest_name(vif) {
        Some(name) => {
            let (server, guest) = only_guest(name)?;
            (server, Request::Capture { path: String::new(), guest: Some(guest), filter })
        }
        None => servers::locate(vif).map(|(server, path)| (server, Request::Capture { path, guest: None, filter }))?,
    };
    let (destination, is_quiet) = (Destination::open(file)?, plan.is_quiet);
    let endings = Set::of(&[libc::SIGINT, libc::SIGTERM]);
    endings.block_only();
    signal::ignore(libc::SIGCHLD, false);
    let signals = endings.descriptor().map_err(|errno| format!("cannot await signals: {}", describe(errno)))?;
    let writer = Writer::start(&server.client, request, destination, plan)?;
    if !is_quiet {
        output::say(&format!("capturing {}", writer.path));
    }
    let news = [signals, Fd::of(&writer.channel)].map(|fd| (Some(fd), PollFlags::IN));
    while tap::wait(news, u16::MAX) == [false; 2] {}
    writer.finish()
}

/// Its server and its id.
fn only_guest(name: &str) -> Result<(Found, u32), String> {
    let mut servers = servers::find(Some(name))?;
    let all = servers
        .iter()
        .enumerate()
        .flat_map(|(index, found)| found.status.guests.iter().map(move |guest| (index, guest)));
    let called: Vec<_> = all.filter(|(_, guest)| guest.name == name || guest.pid.to_string() == name).collect();
    match called[..] {
        [] => Err(servers::no_guest(name)),
        [(index, guest)] => {
            let id = guest.id;
            Ok((servers.swap_remove(index), id))
        }
        _ => {
            let pids: Vec<_> = called.iter().map(|(_, guest)| guest.pid.to_string()).collect();
            Err(format!("{name} is ambiguous: the guests with pids {} have that name; write the pid", pids.join(", ")))
        }
    }
}
