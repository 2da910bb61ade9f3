//! `weir ls`.

use crate::nice::foreign::{self, Limited};
use crate::{output, servers};
use netweir_control::protocol::{Guest, Server};

/// List the running servers and their guests; for root, also the other processes that `weir nice` limits
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir ls --json")]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let servers: Vec<_> = servers::find(None)?.into_iter().map(|found| found.status).collect();
    let limited = foreign::list();
    if options.json {
        let mut listing = serde_json::json!({ "servers": servers });
        if !limited.is_empty() {
            listing["limited"] = serde_json::json!(limited);
        }
        return output::print(&output::json(&listing));
    }
    let headings =
        ["NAME", ">PID", "VIF", ">UP-RATE", ">DOWN-RATE", ">UP", ">DOWN", ">KEEPER", ">WORKER", ">RESTARTS", "VERSION"];
    let rows = servers.iter().flat_map(|server| {
        let guests = server.guests.iter().map(Some).chain(server.guests.is_empty().then_some(None));
        guests.map(move |guest| row(server, guest))
    });
    output::print(&output::table(&headings, rows.chain(limited.iter().map(row_of_limited))))
}

fn row_of_limited(process: &Limited) -> Vec<String> {
    let (rate, [up, down]) = (process.rate.to_string(), [process.up_bytes, process.down_bytes].map(output::size));
    let cells = [process.name.clone(), process.pid.to_string(), "(kernel)".into(), rate.clone(), rate, up, down];
    cells.into_iter().chain(["-"; 4].map(String::from)).collect()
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
