//! `weir extcap`: VIFs as interfaces of Wireshark and tshark, which run it through packaging/extcap/weir.

use super::Plan;
use crate::{output, servers};
use netweir_control::printable;
use netweir_control::protocol::{Request, Vif};
use std::path::PathBuf;

/// Of an interface's name. What `weir capture` takes follows.
const PREFIX: &str = "weir:";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    extcap_interfaces: bool,
    #[arg(long, num_args = 0..=1)]
    extcap_version: Option<Option<String>>,
    #[arg(long)]
    extcap_dlts: bool,
    #[arg(long)]
    extcap_config: bool,
    #[arg(long, default_value = "")]
    extcap_interface: String,
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    extcap_capture_filter: String,
    #[arg(long, requires = "fifo")]
    capture: bool,
    #[arg(long)]
    fifo: Option<PathBuf>,
}

pub fn main(options: &Options) -> Result<(), String> {
    let filter = super::filter(&options.extcap_capture_filter);
    if options.extcap_interfaces {
        output::print(&interfaces()?)
    } else if options.extcap_dlts {
        output::print("dlt {number=1}{name=EN10MB}{display=Ethernet}\n")
    } else if let Some(fifo) = options.fifo.as_ref().filter(|_| options.capture) {
        let vif = options.extcap_interface.strip_prefix(PREFIX).unwrap_or(&options.extcap_interface);
        // Wireshark takes any message for an error.
        super::capture(vif, filter?, fifo, Plan { is_quiet: true, ..Plan::default() })
    } else {
        // There is nothing to configure, and silence means that a filter is good.
        filter.map_or_else(|error| output::print(&(printable(&error) + "\n")), |_| Ok(()))
    }
}

/// Every VIF. Those of guests that share a name go by pid.
fn interfaces() -> Result<String, String> {
    let mut text = format!("extcap {{version={}}}{{display=Netweir}}\n", env!("CARGO_PKG_VERSION"));
    let servers = servers::find(None)?;
    for server in &servers {
        let namesakes = servers.iter().filter(|other| other.status.name == server.status.name).count();
        let pid =
            server.status.guests.first().map(|guest| guest.pid).filter(|_| namesakes > 1 && !server.status.shared);
        for Vif { path, .. } in server.ask::<Vec<Vif>>(Request::Vifs { path: None })?.unwrap_or_default() {
            let vif = pid.zip(path.split_once(':')).map_or(path.clone(), |(pid, (_, rest))| format!("{pid}:{rest}"));
            if !vif.contains(['{', '}']) {
                text += &printable(&format!("interface {{value={PREFIX}{vif}}}{{display=Netweir {path}}}"));
                text += "\n";
            }
        }
    }
    Ok(text)
}
