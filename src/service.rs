//! `weir service`.

use crate::plugins::{self, Listing};
use crate::servers;
use netweir_control::plugins::{Binding, HostPort, Service};
use netweir_control::protocol::Request;
use netweir_control::{Filter, Plugin};
use std::path::Path;

/// Run small WebAssembly services inside a server
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir service add relay relay.wasm:to=192.0.2.2:9000 --udp 9000
  weir service ls")]
pub struct Options {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Bind a module to a port of the host, or to some of a VIF's packets
    #[command(after_help = "\
Examples:
  weir service add door forward.wasm:to=192.0.2.2:80 --tcp 127.0.0.1:8080
  weir service add echo echo.wasm --packets 'udp dst port 7' --vif /lab")]
    Add(Addition),
    /// Remove a service, and reset its connections
    #[command(after_help = "Example:\n  weir service rm relay")]
    Rm {
        name: String,
        /// Its VIF, if it is on a private server or several have one of this name
        #[arg(long, value_name = "PATH")]
        vif: Option<String>,
    },
    /// List the services, with their counters
    #[command(after_help = "Example:\n  weir service ls --log")]
    Ls(Listing),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("binding").required(true))]
struct Addition {
    name: String,
    /// A WebAssembly module, with its settings and limits
    #[arg(value_name = "FILE[:KEY=VALUE,...]")]
    module: String,
    /// Give it the datagrams that come to this port of the host
    #[arg(long, value_name = "[ADDR:]PORT", group = "binding")]
    udp: Option<HostPort>,
    /// Give it the connections that come to this port of the host
    #[arg(long, value_name = "[ADDR:]PORT", group = "binding")]
    tcp: Option<HostPort>,
    /// Give it those of the VIF's packets that a tcpdump expression picks
    #[arg(long, value_name = "EXPR", group = "binding")]
    packets: Option<String>,
    /// The VIF whose limits and rules it obeys
    #[arg(long, value_name = "PATH", default_value = "/")]
    vif: String,
    /// Run the server's worker under SCHED_FIFO, with this priority (10)
    #[arg(long, value_name = "PRIORITY", num_args = 0..=1, require_equals = true, default_missing_value = "10")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=99))]
    realtime: Option<u8>,
    /// Pin the server's worker to this processor
    #[arg(long, value_name = "N")]
    cpu: Option<u16>,
    /// If there is a service of this name, give it this module and keep its port open
    #[arg(long)]
    replace: bool,
}

fn add(options: &Addition) -> Result<(), String> {
    let plugin = Plugin::parse(&options.module, Path::new(""))?;
    if plugin.module.is_empty() {
        return Err("a service needs a module; `weir service rm` removes one".into());
    }
    let binding = match (options.udp, options.tcp, options.packets.as_deref().map(Filter::parse)) {
        (Some(port), ..) => Binding::Udp(port),
        (_, Some(port), _) => Binding::Tcp(port),
        (.., Some(Ok(filter))) if !filter.program.is_empty() => Binding::Packets(filter),
        (.., Some(Err(cause))) => return Err(format!("--packets: {cause}")),
        _ => return Err("--packets: write an expression, like 'udp port 7', or 'ip or ip6' for all".into()),
    };
    let service = Service { name: options.name.clone(), binding, realtime: options.realtime, cpu: options.cpu };
    let (client, path) = servers::locate_or_start(&options.vif)?;
    servers::change(&client, Request::AddService { path, service, plugin, replace: options.replace })
}

pub fn main(options: &Options) -> Result<(), String> {
    match &options.action {
        Action::Add(addition) => add(addition),
        Action::Ls(listing) => plugins::list(listing, true),
        Action::Rm { name, vif } => {
            let (server, path) = servers::locate(vif.as_deref().unwrap_or("/"))?;
            servers::change(
                &server.client,
                Request::RemoveService { path: vif.as_ref().map(|_| path), name: name.clone() },
            )
        }
    }
}
