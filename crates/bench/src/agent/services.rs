//! The servers that workloads talk to. Each run gets a new one, so that a stall cannot spoil the next.

use crate::clock;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// The size of the page that nginx serves at [`PAGE_PATH`].
pub const PAGE_BYTES: usize = 1024;
pub const PAGE_PATH: &str = "/page";
/// A larger one, at [`DOCUMENT_PATH`].
pub const DOCUMENT_BYTES: usize = 32 << 10;
pub const DOCUMENT_PATH: &str = "/document";
/// The size of the file that [`Service::Files`] and [`Service::Rsync`] serve at [`FILE_PATH`].
pub const FILE_BYTES: usize = 128 << 20;
pub const FILE_PATH: &str = "/file";

const START_LIMIT: f64 = 10.0;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Service {
    Iperf3,
    Sockperf,
    Nginx,
    Echo,
    /// nginx with sendfile.
    Files,
    /// nginx, which passes each request to this server over kept connections.
    Proxy(SocketAddr),
    Rsync,
}

/// A running server, killed when dropped.
pub struct Server(Child);

impl Server {
    pub fn start(service: Service, address: SocketAddr) -> Result<Self> {
        let mut command = command(service, address)?;
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let mut server = Self(child.with_context(|| format!("cannot start the {service:?} server"))?);
        let deadline = clock::now() + START_LIMIT;
        // A trial connection would count as iperf3's one client.
        let table = if address.is_ipv6() { "/proc/net/tcp6" } else { "/proc/net/tcp" };
        while !listens(&fs::read_to_string(table)?, address.port()) {
            if let Some(status) = server.0.try_wait()? {
                bail!("the {service:?} server ended with {status}");
            }
            ensure!(clock::now() < deadline, "the {service:?} server does not listen");
            clock::sleep(0.01);
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn command(service: Service, address: SocketAddr) -> Result<Command> {
    let (ip, port) = (address.ip().to_string(), address.port().to_string());
    let with = |program: &Path, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(arguments);
        command
    };
    Ok(match service {
        Service::Iperf3 => with("iperf3".as_ref(), &["-s", "-1", "-B", &ip, "-p", &port]),
        Service::Sockperf => with("sockperf".as_ref(), &["server", "--tcp", "-i", &ip, "-p", &port]),
        Service::Echo => with(&std::env::current_exe()?, &["echo", &address.to_string()]),
        Service::Nginx | Service::Files | Service::Proxy(_) => {
            let site = write_site(service, address)?;
            write_nginx_configuration(&site, service, address)?;
            with("nginx".as_ref(), &["-e", "stderr", "-c", "nginx.conf", "-p", &site.to_string_lossy()])
        }
        Service::Rsync => {
            let site = write_site(service, address)?;
            let file = site.join("rsyncd.conf");
            let terms = "use chroot = no\nreverse lookup = no\nlog file = /dev/null";
            fs::write(&file, format!("{terms}\n[site]\npath = {}\n", site.display()))?;
            let file = file.to_string_lossy();
            with("rsync".as_ref(), &["--daemon", "--no-detach", "--config", &file, "--address", &ip, "--port", &port])
        }
    })
}

/// Writes what a service serves into the lab's runtime directory, which goes with the lab.
fn write_site(service: Service, address: SocketAddr) -> Result<PathBuf> {
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").context("the lab set no XDG_RUNTIME_DIR")?;
    let site = Path::new(&runtime).join(format!("bench-site-{}", address.port()));
    fs::create_dir_all(&site)?;
    fs::write(site.join(PAGE_PATH.trim_start_matches('/')), [b'x'; PAGE_BYTES])?;
    fs::write(site.join(DOCUMENT_PATH.trim_start_matches('/')), [b'x'; DOCUMENT_BYTES])?;
    if matches!(service, Service::Files | Service::Rsync) {
        fs::write(site.join(FILE_PATH.trim_start_matches('/')), vec![b'x'; FILE_BYTES])?;
    }
    Ok(site)
}

fn write_nginx_configuration(site: &Path, service: Service, address: SocketAddr) -> Result<()> {
    let (upstream, serving) = match service {
        Service::Files => (String::new(), "root .; sendfile on;"),
        Service::Proxy(store) => (
            format!("upstream store {{ server {store}; keepalive 64; keepalive_requests 1000000000; }}"),
            "location / { proxy_pass http://store; proxy_http_version 1.1; proxy_set_header Connection ''; }",
        ),
        _ => (String::new(), "root .;"),
    };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;"));
    let configuration = format!(
        "user root; daemon off; master_process off; pid nginx.pid; error_log stderr crit;
         events {{ worker_connections 4096; }}
         http {{
             access_log off; keepalive_requests 1000000000; {}
             {upstream}
             server {{ listen {address} backlog=4096; {serving} }}
         }}",
        temporary.join(" ")
    );
    Ok(fs::write(site.join("nginx.conf"), configuration)?)
}

/// Whether `/proc/net/tcp` has a listener on a port.
fn listens(table: &str, port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    table.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().take(4).collect();
        matches!(fields[..], [_, local, _, "0A"] if local.ends_with(&suffix))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listening_socket_counts() {
        let table = "0: 020200C0:0050 00000000:0000 0A 0\n1: 020200C0:0051 010200C0:9000 06 0\n";
        assert!(listens(table, 80));
        assert!(!listens(table, 81));
    }
}
