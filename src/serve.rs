//! `weir serve`: starts a shared server, and stands in for it before a terminal or a service manager.

use crate::{configuration, output, servers, stop};
use netweir_control::protocol::{Request, STOPPED, Server};
use netweir_control::{Client, registry};
use netweir_sys::signal::{self, Set};
use netweir_sys::{Fd, passing};
use rustix::event::{PollFd, PollFlags, poll};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::path::PathBuf;

/// Run the shared server in the foreground
#[derive(clap::Args)]
#[command(after_help = "\
SIGTERM and SIGINT stop the server, and SIGHUP reloads its configuration.

Examples:
  weir serve --config office.toml --metrics 127.0.0.1:9464
  sudo weir serve --socket /run/netweir.sock")]
pub struct Options {
    /// The VIFs to start with [default: ~/.config/netweir/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Listen here, for all users [default: WEIR_SOCKET, or a socket for you alone]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Serve Prometheus metrics at this address and port; a port alone is on 127.0.0.1
    #[arg(long, value_name = "ADDR", value_parser = endpoint)]
    metrics: Option<SocketAddr>,
}

fn endpoint(text: &str) -> Result<SocketAddr, String> {
    let address = match text.trim().trim_start_matches(':').parse::<u16>() {
        Ok(port) if !text.contains("::") => Some((Ipv4Addr::LOCALHOST, port).into()),
        _ => text.trim().to_socket_addrs().ok().and_then(|mut addresses| addresses.next()),
    };
    let address = address.filter(|address| address.port() != 0);
    address.ok_or("write an address and a port, like 127.0.0.1:9464 or [::]:9464".into())
}

pub fn main(options: &Options) -> Result<u8, String> {
    let config = match &options.config {
        Some(file) => Some(configuration::read(Some(file))?),
        None => configuration::read_default()?,
    };
    let public = options.socket.clone().or_else(registry::selected).map(std::path::absolute).transpose();
    let public = public.map_err(|error| format!("cannot use that socket: {error}; give its whole path"))?;
    let own = registry::shared_socket();
    let socket = public.clone().map_or(own.clone(), Ok)?;
    // Naming the user's own socket does not open it to everyone.
    let public = public.filter(|public| own.as_ref() != Ok(public));
    if public.is_none() {
        servers::check_outside()?;
    }
    let listen = |address| {
        TcpListener::bind(address)
            .map_err(|error| format!("cannot serve metrics at {address}: {error}; choose another address or port"))
    };
    let metrics = options.metrics.map(listen).transpose()?;

    // From here signals wait, so that none leaves a server behind. The metrics' thread inherits that.
    let awaited = Set::of(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
    awaited.block_only();
    signal::ignore(libc::SIGCHLD, false);
    let signals = awaited.descriptor().map_err(|errno| format!("cannot wait for signals: {errno}"))?;
    let prepare = |client: &Client| config.iter().try_for_each(|config| configuration::apply(config, client));
    let server = netweir_server::reach_shared(public.as_deref(), prepare)?;
    let notices = server.notices.ok_or_else(|| {
        format!("a server is already running at {}; use `weir reload`, or `weir stop` it first", socket.display())
    })?;
    if let Some(listener) = metrics {
        let client = Client::open(&socket).map_err(|error| format!("cannot serve metrics: {error}"))?;
        crate::metrics::spawn(listener, client);
    }
    if let Err(error) = tell_service_manager("READY=1") {
        output::say(&format!("cannot tell the service manager that the server is ready: {error}; check NOTIFY_SOCKET"));
    }
    output::say(&format!("serving at {}", socket.display()));
    attend(&server.client, &notices, signals)
}

/// Passes notices to the user and signals to the server, until the server has ended.
fn attend(client: &Client, notices: &OwnedFd, signals: Fd) -> Result<u8, String> {
    let lost = |errno| format!("cannot listen to the server: {errno}; `weir stop` ends it");
    let mut stopped = false;
    loop {
        let mut ready = [PollFd::new(notices, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ready, None)).map_err(lost)?;
        if !ready[0].revents().is_empty() {
            let mut message = [0; 4096];
            match passing::receive(Fd::of(notices), &mut message).map_err(lost)?.0 {
                0 if stopped => return Ok(0),
                0 => return Err("the server has died; start it again".into()),
                length => {
                    let message = String::from_utf8_lossy(&message[..length]);
                    output::say(message.trim_end());
                    stopped = message.trim_end() == STOPPED;
                }
            }
        }
        match signal::next(signals).map(|delivery| delivery.number) {
            Some(libc::SIGHUP) => output::say(&match reload(client) {
                Ok(()) => "the configuration was reloaded".into(),
                Err(message) => message,
            }),
            Some(_) => stop::stop(client)?,
            None => {}
        }
    }
}

fn reload(client: &Client) -> Result<(), String> {
    let status: Server = client.ask(Request::Status).map_err(|error| format!("cannot reload: {error}"))?;
    configuration::apply(&configuration::read(status.config.as_deref())?, client)
}

/// The protocol of sd_notify(3).
fn tell_service_manager(state: &str) -> io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return Ok(()) };
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => net::SocketAddr::from_abstract_name(name)?,
        None => net::SocketAddr::from_pathname(&name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address).map(drop)
}

#[cfg(test)]
mod tests {
    use super::endpoint;

    #[test]
    fn a_port_alone_stays_on_this_host() {
        for (text, address) in [("9464", "127.0.0.1:9464"), (":9464", "127.0.0.1:9464"), ("[::]:1", "[::]:1")] {
            assert_eq!(endpoint(text), Ok(address.parse().unwrap()));
        }
        for text in ["", "0", "65536", "127.0.0.1", "127.0.0.1:0"] {
            assert!(endpoint(text).is_err(), "{text}");
        }
    }
}
