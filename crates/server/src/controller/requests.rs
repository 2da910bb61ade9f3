//! What each control request does, and who may ask it.

use super::clients::Rights;
use super::{Controller, upgrade, views};
use crate::guests::command::describe;
use crate::orders::{self, Order};
use crate::uplinks::unspecified;
use netweir_control::Publish;
use netweir_control::protocol::{Envelope, LONGEST_REQUEST, Request, Response, VERSION};
use netweir_sys::Errno;
use serde::{Deserialize, Serialize};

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
    pub(super) fn answer(&mut self, request: &[u8], rights: Rights) -> Vec<u8> {
        let result = parse(request).and_then(|request| self.carry_out(request, rights));
        result.unwrap_or_else(|message| line(&Response::<()>::Error(message)))
    }

    fn carry_out(&mut self, request: Request, rights: Rights) -> Result<Vec<u8>, String> {
        let looking = matches!(
            request,
            Request::Status | Request::Flows { .. } | Request::Stats | Request::Traffic | Request::Log
        );
        if rights < if looking { Rights::Guest } else { Rights::Owner } {
            return Err(
                "permission denied: only the server's owner may ask this, from the network that it was started in"
                    .into(),
            );
        }
        let (shared, settings) = (self.shared, &self.settings);
        Ok(match request {
            Request::Status => ok(views::server(shared, settings)),
            Request::Flows { .. } => ok(views::flows(shared.state, settings)),
            Request::Stats => ok(views::stats(shared.state, settings)),
            Request::Traffic => ok(views::traffic(shared.state)),
            Request::Log => ok(shared.roster.log.entries()),
            Request::Time { milliseconds } if milliseconds > LONGEST_TIMING_MS => {
                return Err(format!("layers can be timed for {LONGEST_TIMING_MS} ms at most"));
            }
            Request::Time { milliseconds } => {
                ok(orders::give(&Order::Time { milliseconds }).map(drop).map_err(describe)?)
            }
            Request::Vifs { .. } => ok(views::server(shared, settings).vifs),
            Request::AddVif(_)
            | Request::SetVif(_)
            | Request::RemoveVif { .. }
            | Request::Move { .. }
            | Request::Nice { .. }
            | Request::Configure { .. }
            | Request::Kill { .. }
            | Request::Stop => return Err("this server's tree cannot be changed".into()),
            Request::Publish(ports) => ok(self.publish(ports)?),
            Request::Settle => {
                self.settle();
                ok(())
            }
            Request::Upgrade { binary } => {
                upgrade::prepare(&binary)?;
                self.upgrading = true;
                ok(())
            }
        })
    }

    fn publish(&self, ports: Publish) -> Result<(), String> {
        let Publish { protocol, count, .. } = ports;
        let fits = |first: u16| first != 0 && count != 0 && first.checked_add(count - 1).is_some();
        if !fits(ports.host) || !fits(ports.guest) || protocol == netweir_control::Transport::Icmp {
            return Err("only TCP and UDP ports from 1 to 65535 can be published".into());
        }
        let address = ports.address.or(self.settings.uplink.source);
        let addresses = address.map_or(vec![unspecified(false), unspecified(true)], |address| vec![address]);
        for (host, guest) in (0..count).map(|offset| (ports.host + offset, ports.guest + offset)) {
            for &ip in &addresses {
                let why = match orders::give(&Order::Publish { protocol, host: (ip, host).into(), guest }) {
                    Ok(_) => continue,
                    Err(Errno::AFNOSUPPORT) if address.is_none() => continue,
                    Err(Errno::ACCESS) => format!("it needs privilege; use -p {}:{guest}", host.saturating_add(8000)),
                    Err(Errno::ADDRINUSE) => {
                        "it is already in use on the host; stop its user (`ss -lntup`), or choose another port".into()
                    }
                    Err(Errno::ADDRNOTAVAIL) => format!("this host has no address {ip}; `ip address` lists them"),
                    Err(Errno::MFILE | Errno::NOBUFS) => {
                        "the limit on open files is too low; publish fewer ports, or raise `ulimit -Hn`".into()
                    }
                    Err(errno) => describe(errno),
                };
                return Err(format!("cannot publish port {host}/{protocol}: {why}"));
            }
        }
        Ok(())
    }
}
