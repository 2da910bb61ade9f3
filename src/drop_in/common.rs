//! The flags that pasta and passt share.

use super::addressing::{Addressing, Choice, choice};
use super::spec::{self, Spec};
use crate::guest::GuestFlags;
use crate::helper::{self, Stage};
use crate::output;
use netweir_control::link::{Layout, Link};
use netweir_control::protocol::Forward;
use netweir_control::{Publish, Transport};
use netweir_server::guests::machine::lan::{self, Offer, Service};
use std::path::PathBuf;

fn domain(text: &str) -> Result<String, String> {
    lan::labels(text.trim())
        .map(|_| text.trim().into())
        .ok_or("write a name of letters, digits and hyphens, like vm.example.org".into())
}

// (clap would show a doc comment as help.)
#[derive(clap::Args)]
pub struct Common {
    /// Stay in the foreground
    #[arg(short, long)]
    pub foreground: bool,
    /// Print the guest's addresses at the start
    #[arg(short, long)]
    debug: bool,
    /// Print only refusals and errors, as weir does anyway
    #[arg(short, long)]
    quiet: bool,
    /// Print messages on standard error while in the foreground, as weir does anyway
    #[arg(short = 'e', long)]
    stderr: bool,
    /// Print them to this file instead
    #[arg(short, long, value_name = "PATH")]
    log_file: Option<PathBuf>,
    /// Empty that file when it has grown beyond this size
    #[arg(long, value_name = "BYTES", default_value_t = 1 << 20)]
    log_size: u64,
    /// Write the pid whose death ends the network to this file
    #[arg(short = 'P', long, value_name = "FILE")]
    pid: Option<PathBuf>,
    /// As --capture
    #[arg(short, long, value_name = "FILE", conflicts_with = "capture")]
    pcap: Option<PathBuf>,
    /// The guest's MTU; with 0 it is told none
    #[arg(short, long, default_value_t = Link::LARGE_MTU)]
    mtu: u16,
    /// The host's TCP ports that lead to the guest
    #[arg(short, long, value_name = "SPEC")]
    pub tcp_ports: Vec<Spec>,
    /// The same for UDP
    #[arg(short, long, value_name = "SPEC")]
    pub udp_ports: Vec<Spec>,
    /// A port as `weir run` takes it; may be repeated
    #[arg(long, value_name = "[ADDR:]HOST[:GUEST][/udp]")]
    publish: Vec<Publish>,
    #[arg(long, hide = true)]
    runas: Option<String>,
    #[arg(long, hide = true)]
    freebind: bool,

    /// A resolver that the guest is told of, or none [default: the host's]
    #[arg(short = 'D', long, value_name = "ADDR", value_parser = choice, help_heading = "DHCP")]
    dns: Vec<Choice>,
    /// Its search domains, with spaces between them, or none [default: the host's]
    #[arg(short = 'S', long, value_name = "LIST", help_heading = "DHCP")]
    search: Option<String>,
    /// Its host name
    #[arg(short = 'H', long, value_name = "NAME", value_parser = domain, help_heading = "DHCP")]
    hostname: Option<String>,
    /// Its full name
    #[arg(long, value_name = "NAME", value_parser = domain, help_heading = "DHCP")]
    fqdn: Option<String>,
    /// Answer no DHCP
    #[arg(long, help_heading = "DHCP")]
    no_dhcp: bool,
    /// Answer no DHCPv6
    #[arg(long, help_heading = "DHCP")]
    no_dhcpv6: bool,
    /// Send no router advertisements
    #[arg(long, help_heading = "DHCP")]
    no_ra: bool,
    /// Answer no neighbour discovery
    #[arg(long, help_heading = "DHCP")]
    no_ndp: bool,

    #[command(flatten)]
    pub addressing: Addressing,
    #[command(flatten)]
    pub guest: GuestFlags,
}

impl Common {
    pub fn stage(&mut self) -> Result<Stage, String> {
        super::refuse(&[
            (
                self.pcap.as_ref().and_then(|it| it.to_str()).is_some_and(|it| it.parse::<Publish>().is_ok()),
                "-p with a port",
                "here it names a capture file; use --publish or -t",
            ),
            (self.runas.is_some(), "--runas", "start it as that user"),
            (self.freebind, "--freebind", "publish ports on an address that the host has, or on all"),
        ])?;
        self.guest.capture.capture = self.pcap.take().or(self.guest.capture.capture.take());
        let mut stage = Stage::default();
        stage.pid_file = self.pid.clone();
        self.log_file.iter().try_for_each(|path| stage.log_to(path, self.log_size))?;
        Ok(stage)
    }

    pub fn forwards(&self) -> Vec<Forward> {
        let named = self.publish.iter().copied().map(Forward::from).collect();
        [spec::forwards(&self.tcp_ports, Transport::Tcp), spec::forwards(&self.udp_ports, Transport::Udp), named]
            .concat()
    }

    pub fn link(&self, layout: Layout) -> Result<Link, String> {
        for network in layout.networks.iter().filter(|_| self.debug && !self.quiet) {
            output::say(&format!("the guest has {}/{}, behind {}", network.address, network.prefix, network.gateway));
        }
        Link::new(if self.mtu == 0 { Link::USUAL_MTU } else { self.mtu }, layout)
    }

    /// A resolver that the guest could not reach is replaced by its gateway, as a forwarder.
    pub fn offer(&self, layout: &mut Layout) -> Result<Offer, String> {
        let mut resolvers = netweir_server::host_resolvers().0;
        let is_hidden =
            |ip: &std::net::IpAddr| ip.is_loopback() || layout.networks.iter().any(|network| network.address == *ip);
        if resolvers.extract_if(.., |ip| is_hidden(ip)).count() > 0 {
            layout
                .networks
                .iter_mut()
                .take(1)
                .filter(|it| it.forwarders.is_empty())
                .for_each(|it| it.forwarders.push(it.gateway));
        }
        let mut offer = helper::offer(layout, self.mtu);
        resolvers.retain(|ip| !offer.resolvers.contains(ip));
        offer.resolvers.extend(resolvers);
        if !self.dns.is_empty() {
            offer.resolvers = self.dns.iter().filter_map(|choice| choice.0).collect();
        }
        if let Some(list) = &self.search {
            let names = list.split_whitespace().filter(|name| *name != "none").map(domain);
            offer.search = names.collect::<Result<_, _>>().map_err(|cause| format!("--search: {cause}"))?;
        }
        let off = [
            (self.no_dhcp, Service::Dhcp),
            (self.no_dhcpv6, Service::Dhcp6),
            (self.no_ra, Service::Advertisements),
            (self.no_ndp, Service::NeighbourDiscovery),
        ];
        Ok(Offer {
            mtu: offer.mtu.filter(|&mtu| mtu != 0),
            hostname: self.hostname.clone(),
            fqdn: self.fqdn.clone(),
            off: off.into_iter().filter_map(|(off, service)| off.then_some(service)).collect(),
            ..offer
        })
    }
}
