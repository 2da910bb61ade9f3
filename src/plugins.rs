//! `weir viflet ls` and `weir service ls`.

use crate::{output, servers};
use netweir_control::plugins::Loaded;
use netweir_control::printable;
use netweir_control::protocol::Request;

#[derive(clap::Args)]
pub struct Listing {
    /// Only those of this VIF and below it [default: all]
    path: Option<String>,
    /// Print each one's latest lines too
    #[arg(long)]
    log: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn row(plugin: &Loaded) -> Vec<String> {
    let service = plugin.service.iter().flat_map(|service| {
        let realtime = service.realtime.map(|priority| format!(" realtime={priority}")).unwrap_or_default();
        let cpu = service.cpu.map(|cpu| format!(" cpu={cpu}")).unwrap_or_default();
        [service.name.clone(), format!("{}{realtime}{cpu}", service.binding)]
    });
    let settings: Vec<_> = plugin.settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let module = [plugin.module.as_str(), if settings.is_empty() { "" } else { ":" }, &settings.join(",")].concat();
    let counts =
        [plugin.received, plugin.sent, plugin.dropped, plugin.refused, plugin.held].map(|count| count.to_string());
    let counters: Vec<_> = plugin.counters.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let rest = [format!("{:.1} ms", plugin.cpu_us as f64 / 1e3), counters.join(" ")];
    service.chain([plugin.vif.clone(), module, plugin.state.clone()]).chain(counts).chain(rest).collect()
}

/// Lists the services, or else the viflets.
pub fn list(options: &Listing, services: bool) -> Result<(), String> {
    let (servers, path) = match &options.path {
        Some(vif) => servers::locate_all(vif).map(|(servers, path)| (servers, Some(path)))?,
        None => (servers::find(None)?, None),
    };
    let mut all = Vec::new();
    // One from before plug-ins has none.
    for server in servers.iter().filter(|server| server.status.revision >= Request::Plugins { path: None }.revision()) {
        all.extend(server.ask::<Vec<Loaded>>(Request::Plugins { path: path.clone() })?.unwrap_or_default());
    }
    all.retain(|plugin| plugin.service.is_some() == services);
    if options.json {
        return output::print(&output::json(
            &serde_json::json!({ if services { "services" } else { "viflets" }: all }),
        ));
    }
    let headings = [
        "NAME", "BOUND-TO", "VIF", "MODULE", "STATE", ">IN", ">OUT", ">DROPPED", ">REFUSED", ">HELD", ">CPU",
        "COUNTERS",
    ];
    let mut text = output::table(&headings[if services { 0 } else { 2 }..], all.iter().map(row));
    for plugin in &all {
        let name = plugin.service.as_ref().map_or(&plugin.vif, |service| &service.name);
        let lines = plugin.log.iter().filter(|_| options.log).map(|entry| &entry.message);
        let failure = plugin.failure.iter().filter(|_| !options.log || plugin.log.is_empty());
        text.extend(lines.chain(failure).map(|line| printable(&format!("{name}: {line}")) + "\n"));
    }
    output::print(&text)
}
