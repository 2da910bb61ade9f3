//! `weir ls`.

use crate::{output, servers};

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
    let rows =
        servers.iter().flat_map(|server| server.vifs.iter().map(move |vif| (server, vif))).map(|(server, vif)| {
            vec![
                server.name.clone(),
                server.guests.first().map_or("draining".into(), |guest| guest.pid.to_string()),
                vif.up.rate.to_string(),
                vif.down.rate.to_string(),
                output::size(vif.up.bytes),
                output::size(vif.down.bytes),
                server.keeper_pid.to_string(),
                server.worker_pid.to_string(),
                server.restarts.to_string(),
                server.version.clone(),
            ]
        });
    let headings =
        ["NAME", ">PID", ">UP-RATE", ">DOWN-RATE", ">UP", ">DOWN", ">KEEPER", ">WORKER", ">RESTARTS", "VERSION"];
    output::print(&output::table(&headings, rows))
}
