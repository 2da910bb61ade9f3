//! Finding the servers that a control command is about.

use crate::output;
use netweir_control::protocol::{Request, Server};
use netweir_control::{Client, Error, registry};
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
}

/// The servers whose guest has this name or pid, or else all of them.
pub fn find(name: Option<&str>) -> Result<Vec<Found>, String> {
    let mut all = Vec::new();
    if let Some(socket) = std::env::var_os("WEIR_SOCKET").filter(|socket| !socket.is_empty()).map(PathBuf::from) {
        let failed = |error| {
            format!(
                "WEIR_SOCKET={}: {error}; `weir ls --json` shows each server's socket when it is unset",
                socket.display()
            )
        };
        all.push(Found::at(&socket).map_err(failed)?);
    } else {
        for socket in registry::sockets() {
            match Found::at(&socket) {
                Ok(found) => all.push(found),
                Err(Error::Gone) => drop(std::fs::remove_file(socket)),
                // From inside a guest, the other servers are none of our business.
                Err(Error::Refused(_)) => {}
                Err(error) => output::say(&format!("{}: {error}", socket.display())),
            }
        }
    }
    let Some(name) = name else { return Ok(all) };
    all.retain(|found| {
        found.status.name == name || found.status.guests.iter().any(|guest| guest.pid.to_string() == name)
    });
    if all.is_empty() { Err(format!("no running guest is called {name}; `weir ls` lists them")) } else { Ok(all) }
}
