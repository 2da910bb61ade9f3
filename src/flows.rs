//! `weir flows`.

use crate::{output, servers};
use netweir_control::protocol::{Flow, Request};

/// List open connections and datagram conversations
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir flows curl:/")]
pub struct Options {
    /// Only this VIF, as NAME:/ or just NAME [default: all]
    vif: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    let name = options.vif.as_deref().map(|vif| match vif.split_once(':').unwrap_or((vif, "/")) {
        (name, "/" | "") if !name.starts_with('/') => Ok(name),
        _ => Err(format!("there is no VIF {vif}; a guest's VIF is NAME:/, and `weir ls` lists the names")),
    });
    let mut flows: Vec<Flow> = Vec::new();
    for server in servers::find(name.transpose()?)? {
        flows.extend(server.ask::<Vec<Flow>>(Request::Flows { path: None })?.unwrap_or_default());
    }
    if options.json {
        return output::print(&output::json(&serde_json::json!({ "flows": flows })));
    }
    let row = |flow: Flow| {
        let (up, down) = (output::size(flow.up_bytes), output::size(flow.down_bytes));
        vec![
            flow.vif,
            flow.protocol.to_string(),
            flow.local.to_string(),
            flow.remote.to_string(),
            flow.state,
            flow.path,
            up,
            down,
        ]
    };
    output::print(&output::table(
        &["VIF", "PROTOCOL", "LOCAL", "REMOTE", "STATE", "PATH", ">UP", ">DOWN"],
        flows.into_iter().map(row),
    ))
}
