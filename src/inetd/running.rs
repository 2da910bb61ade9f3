//! A service's guest: a `weir run` of its listener.

use super::listener;
use super::table::Service;
use crate::subtree::Subtree;
use netweir_control::protocol::{Request, Server};
use netweir_control::{Client, Error, Publish};
use netweir_server::guests::command::describe;
use netweir_sys::{Errno, process, signal};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// Of a service with a rate, beside all those without: it gets its rate, but cannot starve them.
const WEIGHT: &str = "9";

/// If this is dropped it stops listening, and its connections go on.
pub struct Running {
    pub service: Service,
    launcher: Child,
    pub listener: i32,
    /// A port from `-p` would stay the guest's until its last connection has ended.
    release: Option<(Client, Request)>,
}

/// Under an allow-list, only the ports that `-p` names are open.
fn has_an_allow_list(subtree: &Subtree, vif: &str) -> Result<bool, Error> {
    let mut places = Path::new(vif).ancestors().map(|path| subtree.describe(&path.to_string_lossy(), false));
    places.try_fold(false, |has, place| Ok(place?.vif.allow.is_some() || has))
}

pub fn check_port(service: &Service) -> Result<(), String> {
    listener::bind(service).map(drop).map_err(|errno| {
        let fix =
            if errno == Errno::ACCESS { "use a port from 1024 on, or sudo" } else { "choose another address or port" };
        format!("cannot listen at {}: {}; {fix}", service.address, describe(errno))
    })
}

impl Running {
    /// `common` is the VIF of the services that name none. Returns once it listens.
    pub fn start(service: Service, subtree: &Subtree, common: &str, is_limited: bool) -> Result<Running, String> {
        let address = service.address;
        check_port(&service)?;
        let (vif, words) = (service.vif.as_deref().unwrap_or(common), |error: Error| error.to_string());
        let port = if service.is_dual && address.ip().is_unspecified() {
            address.port().to_string()
        } else {
            address.to_string()
        };
        let port =
            has_an_allow_list(subtree, vif).map_err(words)?.then(|| port + if service.is_stream { "" } else { "/udp" });

        let weir = std::env::current_exe().map_err(describe)?;
        let mut command = Command::new(&weir);
        command.args(["run", "--name", &service.name, "--vif", vif]).args(port.iter().flat_map(|port| ["-p", port]));
        if service.total.0.is_some() {
            command.args(["--rate", &service.total.to_string()]);
        }
        if is_limited && service.vif.is_none() && service.each.0.or(service.total.0).is_some() {
            command.args(["--weight", WEIGHT]);
        }
        // Only exact pids hold a datagram that is sent and forgotten to its connection's rate.
        command.args(service.each.0.map(|_| "--pids"));
        command.arg("--").arg(weir).args(["inetd", "--service", &serde_json::to_string(&service).unwrap_or_default()]);
        process::end_with_us(&mut command);
        let launcher =
            command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().map_err(describe)?;

        let (mut running, mut line) = (Running { service, launcher, listener: 0, release: None }, String::new());
        let _ = running.launcher.stdout.take().map(|said| BufReader::new(said).read_line(&mut line));
        let pid: i32 = line.trim().parse().map_err(|_| format!("{} did not start", running.service.name))?;
        running.listener = pid;
        if let Some(ports) = port.map(|port| port.parse::<Publish>()).transpose()? {
            let guests = subtree.ask::<Server>(Request::Status).map_err(words)?.guests;
            let guest = guests.iter().find(|guest| guest.pid == pid).map(|guest| guest.id);
            running.release = Some((subtree.client().map_err(words)?, Request::Unpublish { ports, guest }));
        }
        Ok(running)
    }

    pub fn still_listens(&self) -> bool {
        crate::nice::processes::living(self.listener).is_some()
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.launcher.try_wait(), Ok(None))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.release.take().map(|(server, request)| server.ask::<()>(request));
        if !self.has_ended() {
            signal::send(self.launcher.id().cast_signed(), libc::SIGTERM);
            let _ = self.launcher.wait();
        }
    }
}
