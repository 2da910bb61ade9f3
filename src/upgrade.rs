//! `weir upgrade`.

use crate::output;
use crate::servers::{self, Found};
use netweir_control::protocol::{Request, Server};
use std::path::Path;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(10);

/// Move running servers to this binary, without losing a connection
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo install --path . && weir upgrade")]
pub struct Options {
    /// A guest's name or pid [default: all]
    name: Option<String>,
}

pub fn main(options: &Options) -> Result<u8, String> {
    let binary = std::env::current_exe().map_err(|error| format!("cannot find this binary: {error}; mount /proc"))?;
    let servers = servers::find(options.name.as_deref())?;
    if servers.is_empty() {
        output::say("no server is running, so there is nothing to upgrade");
    }
    let mut status = 0;
    for server in &servers {
        match upgrade(server, &binary) {
            Ok(outcome) => output::print(&format!("{}: {outcome}\n", netweir_control::printable(&server.status.name)))?,
            Err(message) => {
                output::say(&message);
                status = 1;
            }
        }
    }
    Ok(status)
}

fn upgrade(server: &Found, binary: &Path) -> Result<String, String> {
    let before = &server.status;
    server.ask::<()>(Request::Upgrade { binary: binary.into() })?;
    let started = Instant::now();
    loop {
        match server.ask::<Server>(Request::Status)? {
            None => return Ok("ended meanwhile".into()),
            Some(after) if after.upgrades > before.upgrades => {
                return Ok(format!("upgraded from {} to {}", before.version, after.version));
            }
            Some(after) if after.controller_pid != before.controller_pid || started.elapsed() > PATIENCE => {
                return Err(format!(
                    "{0}: the new binary did not start, and the old one keeps serving; `weir log {0}` may say why",
                    before.name
                ));
            }
            Some(_) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}
