//! `weir log`.

use crate::{output, servers};
use netweir_control::protocol::{LogEntry, Request};
use std::time::SystemTime;

/// Show what happened to a running server: restarts, upgrades and refusals
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir log curl")]
pub struct Options {
    /// A guest's name or pid [default: all]
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let mut entries = Vec::new();
    for server in servers::find(options.name.as_deref())? {
        let logged: Vec<LogEntry> = server.ask(Request::Log)?.unwrap_or_default();
        entries.extend(logged.into_iter().map(|entry| (server.status.name.clone(), entry)));
    }
    if options.json {
        let entry = |(name, entry): &(String, LogEntry)| serde_json::json!({ "name": name, "time": entry.time, "message": entry.message });
        return output::print(&output::json(
            &serde_json::json!({ "log": entries.iter().map(entry).collect::<Vec<_>>() }),
        ));
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let rows = entries
        .into_iter()
        .map(|(name, entry)| vec![name, format!("{} s ago", now.saturating_sub(entry.time)), entry.message]);
    output::print(&output::table(&["NAME", ">WHEN", "MESSAGE"], rows))
}
