//! The flags that every kind of guest takes.

use crate::capture::CaptureFlags;
use crate::policy::PolicyFlags;
use netweir_control::protocol::Forward;
use netweir_control::{Ports, Publish, ServerSettings, Settings, Uplink, is_name_character};

use std::net::IpAddr;
use std::path::{Path, PathBuf};

const LONGEST_NAME: usize = 64;

// (clap would show a doc comment as help.)
#[derive(clap::Args)]
pub struct GuestFlags {
    #[command(flatten)]
    pub policy: PolicyFlags,

    /// At exit, write the allow-list that the guest needed, for --allow-from; it refuses nothing by itself
    #[arg(long, value_name = "FILE", help_heading = "Firewall")]
    pub learn: Option<PathBuf>,
    /// Exit with 123 if all else went well but an allow-list refused something
    #[arg(long, help_heading = "Firewall")]
    pub fail_on_refusal: bool,
    // It is read later, since clap would repeat a wrong value with its password.
    /// All TCP leaves through this http:// or socks5:// proxy, after the rules, or fails; env takes https_proxy's
    #[arg(long, value_name = "URL|env", help_heading = "Firewall")]
    proxy: Option<String>,

    #[command(flatten)]
    pub capture: CaptureFlags,

    /// Join the shared server in this VIF; a policy then makes a child of it for this guest
    #[arg(long, value_name = "PATH", help_heading = "Guest")]
    pub vif: Option<String>,
    /// The name in listings [default: from the command, the namespace or the socket]
    #[arg(long, value_parser = name, help_heading = "Guest")]
    name: Option<String>,
    /// Traffic between the guest's own processes on these ports passes its VIF too
    #[arg(long, value_name = "PORTS|all", help_heading = "Guest")]
    loopback: Option<Ports>,
    /// Know every flow's process exactly, at some cost for each connect and datagram
    #[arg(long, help_heading = "Guest")]
    pub pids: bool,
    /// At exit, print hosts, bytes and refusals on standard error
    #[arg(long, help_heading = "Guest")]
    pub summary: bool,
    /// At exit, write the same as JSON
    #[arg(long, value_name = "FILE", help_heading = "Guest")]
    pub report: Option<PathBuf>,
}

// pasta and slirp4netns have their own spellings of these.
#[derive(clap::Args)]
pub struct WayFlags {
    /// Publish a port or a range under another number or on one address; may be repeated
    #[arg(short, long, value_name = "[ADDR:]HOST[:GUEST][/udp]", help_heading = "Guest")]
    pub publish: Vec<Publish>,
    /// The host's address that traffic leaves from and listeners bind to
    #[arg(long, value_name = "ADDR", value_parser = address, help_heading = "Guest")]
    source: Option<IpAddr>,
    /// All traffic leaves by this interface, or fails
    #[arg(long, value_name = "IFACE", help_heading = "Guest")]
    interface: Option<String>,
    /// The resolver that all DNS goes to
    #[arg(long, value_name = "ADDR", value_parser = address, help_heading = "Guest")]
    dns: Option<IpAddr>,
}

fn name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > LONGEST_NAME || text.starts_with('-') || !text.chars().all(is_name_character) {
        return Err(format!(
            "a name has 1 to {LONGEST_NAME} letters, digits or any of ._+-@, and does not start with -"
        ));
    }
    Ok(text.into())
}

fn address(text: &str) -> Result<IpAddr, String> {
    let bare = text.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text.trim());
    let ip =
        bare.parse::<IpAddr>().ok().map(|ip| ip.to_canonical()).filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
    ip.ok_or("write one host's IP address, like 192.0.2.1 or 2001:db8::1, with no port or prefix".into())
}

impl WayFlags {
    pub fn forwards(&self) -> Vec<Forward> {
        self.publish.iter().copied().map(Forward::from).collect()
    }

    pub fn uplink(&self) -> Result<Uplink, String> {
        if let (Some(source), Some(dns)) = (self.source, self.dns)
            && source.is_ipv6() != dns.is_ipv6()
            && !dns.is_loopback()
        {
            return Err(format!("--dns {dns} cannot be reached from --source {source}; give both in one IP version"));
        }
        Ok(Uplink { source: self.source, interface: self.interface.clone(), dns: self.dns })
    }
}

impl GuestFlags {
    /// The name is made from `subject` unless one is given.
    pub fn settings(&self, subject: &Path, uplink: Uplink) -> Result<Settings, String> {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let remedy = |word: &str| {
            serde_json::from_value(word.trim().into()).map_err(|_| {
                format!("WEIR_DISABLE has {word:?}; it takes quiet, batch, cache, splice, template and poll")
            })
        };
        Ok(Settings {
            name: self.name.clone().unwrap_or_else(|| default_name(subject)),
            proxy: self.proxy.as_deref().map(|text| super::proxy::settle(text, &uplink)).transpose()?,
            uplink,
            learn: self.learn.is_some(),
            loopback: self.loopback.clone().unwrap_or_default(),
            pids: self.pids || self.capture.is_wanted(),
            disabled: variable("WEIR_DISABLE")
                .split(',')
                .filter(|word| !word.is_empty())
                .map(remedy)
                .collect::<Result<_, _>>()?,
            ..Settings::default()
        })
    }

    /// Whether it asks for more than a place in the tree.
    pub fn needs_a_guest(&self) -> bool {
        self.loopback.is_some() || self.pids || self.capture.is_wanted() || self.proxy.is_some() || self.needs_traffic()
    }

    /// Whether something depends on what the guest did on the network.
    pub fn needs_traffic(&self) -> bool {
        self.summary || self.report.is_some() || self.learn.is_some() || self.fail_on_refusal
    }
}

pub fn private_server(guest: &Settings) -> ServerSettings {
    let fatal_port = std::env::var("WEIR_TEST_FATAL_PORT").ok().and_then(|port| port.parse().ok());
    ServerSettings { name: guest.name.clone(), shared: false, disabled: guest.disabled.clone(), fatal_port }
}

fn default_name(subject: &Path) -> String {
    let file = subject.file_name().unwrap_or_default().to_string_lossy();
    let text: String =
        file.trim_start_matches('-').chars().map(|c| if is_name_character(c) { c } else { '_' }).collect();
    name(&text[..text.floor_char_boundary(LONGEST_NAME)]).unwrap_or("command".into())
}
