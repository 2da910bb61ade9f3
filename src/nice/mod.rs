//! `weir nice`.

mod assembler;
mod cgroups;
pub mod foreign;
mod policer;
pub mod processes;

use crate::servers;
use netweir_control::Rate;
use netweir_control::protocol::Request;

/// Limit a running guest or one of its processes; as root, any process with its children
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir nice 1mbit $(pgrep -n rsync)\n  weir nice none 4242")]
pub struct Options {
    /// The most that may pass each way, or none
    rate: Rate,
    /// A process that runs under weir; for root, any
    #[arg(value_parser = pid)]
    pid: i32,
}

fn pid(text: &str) -> Result<i32, &'static str> {
    text.trim().parse().ok().filter(|&pid| pid > 0).ok_or("write a pid, like 4242 or $(pgrep -o NAME)")
}

pub fn main(&Options { rate, pid }: &Options) -> Result<(), String> {
    let mut failure = None;
    for server in servers::find(None)? {
        match servers::change(&server.client, Request::Nice { pid, rate }) {
            Ok(()) => return Ok(()),
            Err(message) if message.starts_with("no guest has") => {}
            Err(message) => failure = failure.or(Some(message)),
        }
    }
    failure.map_or_else(|| foreign::limit(pid, rate), Err)
}
