//! What each control request does, and who may ask it.

use super::clients::Peer;
use super::rights::Caller;
use super::visitors::Visitor;
use super::{Controller, upgrade, views};
use crate::fixed;
use crate::guests::command::describe;
use crate::orders::{self, Order};
use crate::state::{GuestId, Handle};

use netweir_control::protocol::{Envelope, LONGEST_REQUEST, Request, Response, STOPPED, VERSION};

use netweir_tree::VifId;
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;

const LONGEST_TIMING_MS: u32 = 60_000;

fn line(response: &Response<impl Serialize>) -> Vec<u8> {
    let mut line = serde_json::to_vec(response).unwrap_or_default();
    line.push(b'\n');
    line
}

fn ok(value: impl Serialize) -> Vec<u8> {
    line(&Response::Ok(value))
}

fn parse(line: &[u8]) -> Result<Request, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    if line.len() > LONGEST_REQUEST {
        return Err(format!("a request may be {LONGEST_REQUEST} bytes long at most"));
    }
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let unreadable =
        |error| format!(r#"cannot read the request: {error}; send a line like {{"version":1,"request":"status"}}"#);
    match serde_json::from_slice(line).map_err(unreadable)? {
        Versioned { version: VERSION } => Ok(serde_json::from_slice::<Envelope>(line).map_err(unreadable)?.request),
        Versioned { version } => {
            Err(format!("this server speaks protocol version {VERSION}, not {version}; run `weir upgrade`"))
        }
    }
}

impl Controller {
    /// `None` while a module that it brings is on trial.
    pub(super) fn answer(&mut self, request: &[u8], peer: Peer, fds: &mut Vec<OwnedFd>) -> Option<Vec<u8>> {
        let asked = self.identify(peer).and_then(|caller| Ok((caller, parse(request)?)));
        let prepared =
            asked.and_then(|(caller, request)| Ok(self.is_prepared(caller, &request)?.then_some((caller, request))));
        let (prepared, fds) = (prepared.transpose()?, std::mem::take(fds));
        let result = prepared.and_then(|(caller, request)| {
            let settles = matches!(caller, Caller::Owner(_)) && !request.plugins().is_empty();
            let result = self.carry_out(request, caller, fds);
            if settles {
                self.compiler.forget(true);
            }
            result
        });
        Some(result.unwrap_or_else(|message| line(&Response::<()>::Error(message))))
    }

    fn carry_out(&mut self, request: Request, caller: Caller, fds: Vec<OwnedFd>) -> Result<Vec<u8>, String> {
        use Request::{Configure, Stop, Time, Upgrade};
        if matches!(request, Configure { .. } | Stop | Time { .. } | Upgrade { .. })
            || (self.settings.shared && matches!(request, Request::Log))
        {
            caller.must_own_the_server()?;
        }
        if matches!(
            request,
            Request::Status
                | Request::Vifs { .. }
                | Request::Describe { .. }
                | Request::Flows { .. }
                | Request::Traffic { .. }
                | Request::Stats
        ) {
            self.count_handed();
        }
        let below =
            |controller: &Controller, path: Option<String>| controller.find_vif(caller, path.as_deref().unwrap_or("/"));
        Ok(match request {
            Request::Status => ok(self.describe_server(caller)),
            Request::Vifs { path } => {
                self.tidy();
                ok(self.describe_tree(caller, below(self, path)?))
            }
            Request::Describe { path, children } => {
                ok(self.describe_place(caller, self.find_vif(caller, &path)?, children)?)
            }
            Request::Members { path } => ok(self.members(caller, self.find_vif(caller, &path)?)),
            Request::Locate { pid, fd } => ok(self.locate(caller, pid, fd)?),
            Request::Viflet { path } => ok(self.viflet_of(caller, self.find_vif(caller, &path)?)?),
            Request::Inject { path, frame } => ok(self.inject(caller, self.find_vif(caller, &path)?, &frame)?),
            Request::Events { from } => {
                self.sort_new_flows();
                ok(self.events(caller, from))
            }
            Request::Flows { path } => ok(self.describe_flows(caller, below(self, path)?)),
            Request::Rules { path } => ok(self.describe_rules(caller, self.find_vif(caller, &path)?)?),
            Request::Capture { guest: guest @ Some(_), filter, .. } => {
                ok(self.capture(caller, (VifId::ROOT, Some(self.find_guest(caller, guest)?)), filter, &fds)?)
            }
            Request::Capture { path, filter, .. } => {
                ok(self.capture(caller, (self.find_vif(caller, &path)?, None), filter, &fds)?)
            }
            Request::Divert { path, filter } => ok(self.divert(caller, self.find_vif(caller, &path)?, filter, &fds)?),
            Request::Undivert { path } => ok(self.undivert(caller, self.find_vif(caller, &path)?)?),
            Request::AddService { path, service, plugin, replace } => {
                ok(self.add_service(caller, self.find_vif(caller, &path)?, &service, &plugin, replace)?)
            }
            Request::RemoveService { path, name } => {
                let vif = path.map(|path| self.find_vif(caller, &path)).transpose()?;
                ok(self.remove_service(caller, vif, &name)?)
            }
            Request::Plugins { path } => ok(self.describe_plugins(caller, below(self, path)?)),
            Request::Stats => ok(views::stats(self.state, &self.settings)),
            Request::Traffic { guest } => ok(views::traffic(self.state, self.find_guest(caller, guest)?)),
            Request::Log => ok(self.shared.roster.log.entries()),
            Request::AddVif(change) => ok(self.add_vif(caller, &change)?),
            Request::SetVif(change) => ok(self.set_vif(caller, self.find_vif(caller, &change.path)?, &change)?),
            Request::RemoveVif { path } => ok(self.remove_vif(caller, &path)?),
            Request::Move { pid, fd, path } => ok(self.move_to(caller, pid, fd, self.find_vif(caller, &path)?)?),
            Request::Nice { pid, rate } => ok(self.nice(caller, pid, rate)?),
            Request::Enter { name, path, policy } => {
                ok(self.enter(caller, &name, self.find_vif(caller, &path)?, policy)?)
            }
            Request::Kill { path, matching } => {
                ok(self.kill(caller, self.find_vif(caller, &path)?, matching.as_deref())?)
            }
            Request::Join { settings, path, policy } => {
                ok(self.join(caller, settings, self.find_vif(caller, &path)?, policy, fds)?)
            }
            Request::Publish { ports, guest } => ok(self.publish(self.find_own_guest(caller, guest)?, ports.into())?),
            Request::Forward { forward, guest } => ok(self.publish(self.find_own_guest(caller, guest)?, forward)?),
            Request::Unpublish { ports, guest } => ok(self.unpublish(self.find_own_guest(caller, guest)?, ports)?),
            Request::Machine { news, guest } => {
                let guest = Some(self.find_own_guest(caller, guest)?)
                    .filter(|guest| self.visitors[guest].settings.is_a_machine());
                ok(orders::give(&Order::Machine(guest.ok_or("that guest is not a machine")?, news))
                    .map(drop)
                    .map_err(describe)?)
            }
            Request::Settle { guest } => {
                self.settle(self.find_own_guest(caller, guest)?);
                ok(())
            }
            Configure { .. } | Stop if !self.settings.shared => {
                return Err(format!(
                    "{}'s server is private: it has no configuration, and ends with its command",
                    self.settings.name
                ));
            }
            Configure { file, vifs } => ok(self.configure(caller, &file, &vifs)?),
            Stop => {
                self.stop();
                ok(())
            }
            Time { milliseconds } if milliseconds > LONGEST_TIMING_MS => {
                return Err(format!("layers can be timed for {LONGEST_TIMING_MS} ms at most"));
            }
            Time { milliseconds } => ok(orders::give(&Order::Time { milliseconds }).map(drop).map_err(describe)?),
            Upgrade { binary } => {
                upgrade::prepare(&binary)?;
                self.upgrading = true;
                ok(())
            }
        })
    }

    /// By its id, or else the only one that the caller may watch.
    fn find_guest(&self, caller: Caller, id: Option<u32>) -> Result<GuestId, String> {
        let wanted =
            |visitor: &&Visitor| id.is_none_or(|id| id == visitor.terms.serial) && self.may_watch(caller, visitor.id);
        match self.visitors.values().filter(wanted).collect::<Vec<_>>()[..] {
            [visitor] => Ok(visitor.id),
            [] => Err("there is no such guest of yours; `status` lists their ids".into()),
            _ => Err("the server has several guests; give the id of one, which `status` lists".into()),
        }
    }

    fn find_own_guest(&self, caller: Caller, id: Option<u32>) -> Result<GuestId, String> {
        if let Caller::Guest(..) = caller {
            caller.must_own_the_server()?;
        }
        self.find_guest(caller, id)
    }

    /// The worker is told once the answer has been sent.
    fn stop(&self) {
        let _ = std::fs::remove_file(self.shared.socket);
        self.policies.stopping.set(true);
        for notices in self.visitors.values().map(|visitor| visitor.handles[Handle::Notices]).chain([fixed::NOTICES]) {
            self.shared.roster.tell(notices, STOPPED);
        }
    }
}
