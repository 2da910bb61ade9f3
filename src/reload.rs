//! `weir reload`.

use crate::{configuration, servers};
use std::path::PathBuf;

/// Apply the shared server's configuration file again, without dropping a flow
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir reload\n  weir reload --check --config draft.toml")]
pub struct Options {
    /// Use this file from now on [default: the last one, or ~/.config/netweir/config.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only check the file's keys and values; this needs no server
    #[arg(long)]
    check: bool,
}

pub fn main(options: &Options) -> Result<(), String> {
    if options.check {
        let file = match &options.config {
            Some(file) => Some(file.clone()),
            None => servers::shared_if_running()?.and_then(|server| server.status.config),
        };
        return configuration::read(file.as_deref()).map(drop);
    }
    let server = servers::shared()?;
    let config = configuration::read(options.config.as_deref().or(server.status.config.as_deref()))?;
    configuration::apply(&config, &server.client)
}
