//! Finding the servers that a control command is about.

use crate::{configuration, output};
use netweir_control::protocol::{Changed, Request, Server};
use netweir_control::{Address, Client, Error, registry};
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};

pub struct Found {
    pub client: Client,
    pub status: Server,
}

impl Found {
    fn at(socket: &Path) -> Result<Found, Error> {
        let client = Client::open(socket)?;
        Ok(Found { status: client.ask(Request::Status)?, client })
    }

    /// `None` if the server has ended since it was found.
    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<Option<T>, String> {
        match self.client.ask(request) {
            Err(Error::Gone) => Ok(None),
            other => other.map(Some).map_err(|error| format!("{}: {error}", self.status.name)),
        }
    }

    fn is_called(&self, name: &str) -> bool {
        self.status.name == name
            || self.status.guests.iter().any(|guest| guest.name == name || guest.pid.to_string() == name)
    }
}

/// The servers whose guest has this name or pid, or else all of them.
pub fn find(name: Option<&str>) -> Result<Vec<Found>, String> {
    let mut all = if registry::selected().is_some() { vec![shared()?] } else { registered() };
    let Some(name) = name else { return Ok(all) };
    all.retain(|found| found.is_called(name));
    if all.is_empty() { Err(no_guest(name)) } else { Ok(all) }
}

pub fn no_guest(name: &str) -> String {
    format!("no running guest is called {name}; `weir ls` lists them")
}

/// The user's own servers.
fn registered() -> Vec<Found> {
    let mut all = Vec::new();
    for socket in registry::sockets() {
        match Found::at(&socket) {
            Ok(found) => all.push(found),
            // A new shared server may be taking this name at this moment.
            Err(Error::Gone) if registry::shared_socket().is_ok_and(|shared| shared == socket) => {}
            Err(Error::Gone) => drop(std::fs::remove_file(socket)),
            // From inside a guest, the other servers are none of our business.
            Err(Error::Refused(_)) => {}
            Err(error) => output::say(&format!("{}: {error}", socket.display())),
        }
    }
    all
}

/// The caller's VIF, if it is in a guest.
pub fn own_vif() -> Option<String> {
    std::env::var("WEIR_VIF").ok().filter(|vif| !vif.is_empty())
}

/// A bare word names a guest, except in a guest, where it is a relative path.
pub fn guest_name(vif: &str) -> Option<&str> {
    (!vif.is_empty() && !vif.contains(['/', ':']) && own_vif().is_none()).then_some(vif)
}

pub fn address(vif: &str) -> Result<Address, String> {
    Address::parse(vif, own_vif().as_deref())
}

/// The one server that has this VIF, and its path there. It starts none.
pub fn locate(vif: &str) -> Result<(Found, String), String> {
    let (mut servers, path) = locate_all(vif)?;
    if servers.len() > 1 {
        let pids = servers.iter().flat_map(|found| &found.status.guests).map(|guest| guest.pid.to_string());
        let pids: Vec<_> = pids.collect();
        return Err(format!(
            "{vif} is ambiguous: the guests with pids {} have that name; write PID:{path}",
            pids.join(", ")
        ));
    }
    servers.pop().map(|found| (found, path)).ok_or_else(|| no_guest(vif))
}

/// As [`locate`], but it starts the user's shared server if the VIF is there.
pub fn locate_or_start(vif: &str) -> Result<(Client, String), String> {
    match address(vif)? {
        Address { guest: None, path } => Ok((shared_on_demand()?, path)),
        Address { guest: Some(_), .. } => locate(vif).map(|(server, path)| (server.client, path)),
    }
}

/// As [`locate`], for listings, which cover all guests of one name.
pub fn locate_all(vif: &str) -> Result<(Vec<Found>, String), String> {
    let Address { guest, path } = address(vif)?;
    Ok((guest.map_or_else(|| shared().map(|found| vec![found]), |name| private(&name))?, path))
}

fn private(name: &str) -> Result<Vec<Found>, String> {
    // A private guest inherits a WEIR_SOCKET that was meant for a shared server.
    let selected = registry::selected().and_then(|socket| Found::at(&socket).ok());
    let all = match selected {
        Some(found) if !found.status.shared => vec![found],
        selected => selected.into_iter().chain(registered()).collect(),
    };
    let (shared, mut private): (Vec<_>, Vec<_>) =
        all.into_iter().filter(|found| found.is_called(name)).partition(|found| found.status.shared);
    if let Some(own) = private.iter().position(|found| found.status.caller.is_some()) {
        return Ok(vec![private.swap_remove(own)]);
    }
    // A server that is only draining does not make its successor's name ambiguous.
    if private.iter().any(|found| !found.status.guests.is_empty()) {
        private.retain(|found| !found.status.guests.is_empty());
    }
    match (private.is_empty(), shared.is_empty()) {
        (false, _) => Ok(private),
        (true, false) => Err(format!("{name} has no private server; write its VIF like /a/b, as `weir ls` shows it")),
        (true, true) => Err(no_guest(name)),
    }
}

fn shared_socket() -> Result<PathBuf, String> {
    registry::selected().map_or_else(registry::shared_socket, Ok)
}

/// The server that `WEIR_SOCKET` selects, or else the user's shared server if it runs.
pub fn shared_if_running() -> Result<Option<Found>, String> {
    let socket = shared_socket()?;
    match Found::at(&socket) {
        Ok(found) => Ok(Some(found)),
        Err(error @ Error::Refused(_)) => Err(error.to_string()),
        Err(error) if registry::selected().is_some() => Err(format!(
            "WEIR_SOCKET={}: {error}; start one there with `weir serve`, or unset it to use your own",
            socket.display()
        )),
        Err(Error::Gone) => Ok(None),
        Err(error) => Err(format!("{}: {error}", socket.display())),
    }
}

pub fn shared() -> Result<Found, String> {
    shared_if_running()?.ok_or("the shared server is not running; `weir vif add` or `weir serve` starts it".into())
}

/// As [`shared`], but it starts the user's own with the default configuration.
pub fn shared_on_demand() -> Result<Client, String> {
    match shared_if_running()? {
        Some(found) if registry::selected().is_some() || found.status.caller.is_some() => return Ok(found.client),
        // Whoever started it may still be configuring it, and `reach_shared` waits for that.
        Some(_) => {}
        None => check_outside()?,
    }
    let prepare = |client: &Client| match configuration::read_default()? {
        Some(config) => configuration::apply(&config, client),
        None => Ok(()),
    };
    netweir_server::reach_shared(None, prepare).map(|reached| reached.client)
}

/// A shared server that a guest started would put all later guests behind that one.
pub fn check_outside() -> Result<(), String> {
    if own_vif().is_some() || registered().iter().any(|found| found.status.caller.is_some()) {
        return Err("a guest cannot start the shared server; use a VIF below $WEIR_VIF, or start it outside".into());
    }
    // It would be in podman's user namespace, from which it could serve no other guest.
    if std::env::var_os("_CONTAINERS_USERNS_CONFIGURED").is_some() && rustix::process::geteuid().is_root() {
        return Err(
            "the shared server is not running, and podman cannot start it; run `weir vif add` or `weir serve` first"
                .into(),
        );
    }
    Ok(())
}

/// Asks for a change, and prints the server's warnings.
pub fn change(client: &Client, request: Request) -> Result<(), String> {
    let changed: Changed = client.ask(request).map_err(|error| error.to_string())?;
    changed.warnings.iter().for_each(|warning| output::say(warning));
    Ok(())
}
