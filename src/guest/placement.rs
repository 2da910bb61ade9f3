//! Where `--vif` puts a command.

use crate::{output, servers};
use netweir_control::protocol::{Changed, Request, Server};
use netweir_control::{Client, Policy};

/// A server, and a path in its tree.
pub enum Placement {
    /// The command becomes a guest of the shared server.
    Shared(Client, String),
    /// We are in a guest already, whose server this is. The command stays in that guest.
    Inside(Client, String),
}

pub fn find(vif: &str) -> Result<Placement, String> {
    let address = servers::address(vif)?;
    if address.guest.is_some() {
        let (found, path) = servers::locate(vif)?;
        let outside =
            format!("--vif {vif}: that server is private to its command; name a VIF of the shared one, like /a/b");
        return found.status.caller.map(|_| Placement::Inside(found.client, path)).ok_or(outside);
    }
    let client = servers::shared_on_demand()?;
    let status: Server = client.ask(Request::Status).map_err(|error| error.to_string())?;
    Ok(if status.caller.is_some() {
        Placement::Inside(client, address.path)
    } else {
        Placement::Shared(client, address.path)
    })
}

/// Moves this process, and so all that it starts. Returns its new VIF.
pub fn enter(server: &Client, name: &str, path: String, policy: Policy) -> Result<String, String> {
    let changed: Changed =
        server.ask(Request::Enter { name: name.into(), path, policy }).map_err(|error| error.to_string())?;
    changed.warnings.iter().for_each(|warning| output::say(warning));
    Ok(changed.path)
}
