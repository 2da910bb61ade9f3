//! `weir stop`.

use crate::{output, servers};
use netweir_control::protocol::Request;
use netweir_control::{Client, Error};
use serde::de::IgnoredAny;

/// End the shared server; its guests lose their network
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir stop\n  WEIR_SOCKET=/run/netweir.sock weir stop")]
pub struct Options {}

pub fn main() -> Result<(), String> {
    let Some(server) = servers::shared_if_running()? else {
        output::say("the shared server is not running, so there is nothing to stop");
        return Ok(());
    };
    stop(&server.client)
}

pub fn stop(client: &Client) -> Result<(), String> {
    match client.ask::<IgnoredAny>(Request::Stop) {
        Ok(_) | Err(Error::Gone) => Ok(()),
        Err(error) => Err(format!("cannot stop the server: {error}")),
    }
}
