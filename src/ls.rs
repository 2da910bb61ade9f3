//! `weir ls`.

use crate::{output, servers};
use netweir_control::protocol::{Guest, Server};

/// List the running servers and their guests
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir ls --json")]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let servers: Vec<_> = servers::find(None)?.into_iter().map(|found| found.status).collect();
    if options.json {
        return output::print(&output::json(&serde_json::json!({ "servers": servers })));
    }
    let headings =
        ["NAME", ">PID", "VIF", ">UP-RATE", ">DOWN-RATE", ">UP", ">DOWN", ">KEEPER", ">WORKER", ">RESTARTS", "VERSION"];
    let rows = servers.iter().flat_map(|server| {
        let guests = server.guests.iter().map(Some).chain(server.guests.is_empty().then_some(None));
        guests.map(move |guest| row(server, guest))
    });
    output::print(&output::table(&headings, rows))
}

/// Rates and bytes are those of the guest's VIF, or without a guest the root's.
fn row(server: &Server, guest: Option<&Guest>) -> Vec<String> {
    let vif = server.vifs.iter().find(|vif| guest.is_none_or(|guest| guest.vif == vif.path));
    let vif = vif.cloned().unwrap_or_default();
    let nobody = if server.shared { "-" } else { "draining" };
    vec![
        guest.map_or(&server.name, |guest| &guest.name).clone(),
        guest.map_or(nobody.into(), |guest| guest.pid.to_string()),
        guest.map_or(vif.path, |guest| guest.vif.clone()),
        vif.up.rate.to_string(),
        vif.down.rate.to_string(),
        output::size(vif.up.bytes),
        output::size(vif.down.bytes),
        server.keeper_pid.to_string(),
        server.worker_pid.to_string(),
        server.restarts.to_string(),
        server.version.clone(),
    ]
}
