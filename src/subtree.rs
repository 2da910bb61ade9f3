//! A VIF and all below it, for clients that stay: it is found again after its server has been restarted.

use crate::servers;
use netweir_control::protocol::{Changed, Place, Request, Server, VifChange};
use netweir_control::{Client, Error, Fault};
use serde::de::DeserializeOwned;
use std::path::PathBuf;

/// From this one on, servers describe single VIFs and keep events.
const REVISION: u32 = 4;

pub struct Subtree {
    socket: PathBuf,
    /// As [`plain`] gives it.
    pub top: String,
}

/// A path without the name of its private server.
pub fn plain(path: &str) -> &str {
    path.find('/').map_or(path, |start| &path[start..])
}

pub fn join(path: &str, name: &str) -> String {
    format!("{}/{name}", path.trim_end_matches('/'))
}

impl Subtree {
    /// Without a VIF it is the caller's own, or else the shared server's root. That server starts if need be.
    pub fn find(vif: Option<&str>) -> Result<Subtree, String> {
        let (client, top) =
            servers::locate_or_start(&vif.map(String::from).or_else(servers::own_vif).unwrap_or("/".into()))?;
        let status: Server = client.ask(Request::Status).map_err(|error| error.to_string())?;
        if status.revision < REVISION {
            return Err("the server is too old for this; run `weir upgrade`".into());
        }
        let subtree = Subtree { socket: status.socket, top };
        subtree.describe(&subtree.top, false).map_err(|error| error.to_string())?;
        Ok(subtree)
    }

    pub fn client(&self) -> Result<Client, Error> {
        Client::open(&self.socket)
    }

    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        self.client()?.ask(request)
    }

    /// Also gives whether it was made.
    pub fn make_or_change(&self, change: VifChange) -> Result<(Changed, bool), Error> {
        match self.ask(Request::AddVif(change.clone())) {
            Err(Error::Refused(why)) if Fault::of(&why) == Fault::Exists => {
                Ok((self.ask(Request::SetVif(change))?, false))
            }
            made => Ok((made?, true)),
        }
    }

    pub fn describe(&self, path: &str, children: bool) -> Result<Place, Error> {
        self.ask(Request::Describe { path: path.into(), children })
    }
}
