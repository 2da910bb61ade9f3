//! `weir flows`.

use crate::{output, servers};
use netweir_control::Match;
use netweir_control::protocol::{Flow, Request};

/// List open connections and datagram conversations, or reset them
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(after_help = "Examples:\n  weir flows /bulk\n  weir flows curl:/")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only this VIF and those below it, or the guest with this name or pid [default: all]
    vif: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Reset the flows of a VIF and of those below it
    #[command(after_help = "Example:\n  weir flows kill /tests --match 'tcp port 5432'")]
    Kill {
        /// /a/b on the shared server, or NAME:/a/b on a guest's private one
        vif: String,
        /// Only the flows that match
        #[arg(long = "match", value_name = "EXPR", value_parser = expression)]
        matching: Option<String>,
    },
}

fn expression(text: &str) -> Result<String, String> {
    text.parse::<Match>().map(|_| text.into())
}

pub fn main(options: &Options) -> Result<(), String> {
    if let Some(Action::Kill { vif, matching }) = &options.action {
        let (server, path) = servers::locate(vif)?;
        let request = Request::Kill { path, matching: matching.clone() };
        let count: u64 = server.client.ask(request).map_err(|error| error.to_string())?;
        return output::print(&format!("killed {count} flow{}\n", if count == 1 { "" } else { "s" }));
    }
    let flows = gather(options.vif.as_deref())?;
    if options.json {
        return output::print(&output::json(&serde_json::json!({ "flows": flows })));
    }
    let row = |flow: Flow| {
        vec![
            flow.guest,
            flow.pid.map_or("-".into(), |pid| pid.to_string()),
            flow.vif,
            flow.protocol.to_string(),
            flow.local.to_string(),
            flow.remote.to_string(),
            flow.state,
            flow.why.map_or(flow.path.clone(), |why| format!("{} ({why})", flow.path)),
            output::size(flow.up_bytes),
            output::size(flow.down_bytes),
        ]
    };
    output::print(&output::table(
        &["GUEST", ">PID", "VIF", "PROTOCOL", "LOCAL", "REMOTE", "STATE", "PATH", ">UP", ">DOWN"],
        flows.into_iter().map(row),
    ))
}

fn gather(vif: Option<&str>) -> Result<Vec<Flow>, String> {
    let name = vif.and_then(servers::guest_name);
    let (servers, path) = match vif {
        Some(vif) if name.is_none() => servers::locate_all(vif).map(|(servers, path)| (servers, Some(path)))?,
        _ => (servers::find(name)?, None),
    };
    let mut all = Vec::new();
    for server in servers {
        let mut flows: Vec<Flow> = server.ask(Request::Flows { path: path.clone() })?.unwrap_or_default();
        if let Some(name) = name.filter(|&name| name != server.status.name) {
            let by_pid = server.status.guests.iter().find(|guest| guest.pid.to_string() == name);
            flows.retain(|flow| flow.guest == by_pid.map_or(name, |guest| &guest.name));
        }
        all.extend(flows);
    }
    Ok(all)
}
