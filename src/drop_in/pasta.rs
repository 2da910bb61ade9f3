//! `weir pasta`.

use super::common::Common;
use super::spawned::Spawned;
use super::spec::{self, Spec};
use crate::helper::{Clerk, Duty, Helper, Stage, Target};
use netweir_control::link::{Link, Loopback};
use netweir_control::{Transport, Uplink};
use netweir_server::guests::attached::Home;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Connect a network namespace, with pasta's command line
#[derive(clap::Args)]
#[command(args_override_self = true, infer_long_args = true, display_name = "pasta")]
#[command(version = concat!("(Netweir) ", env!("CARGO_PKG_VERSION")))]
#[command(after_help = "\
SPEC is none, auto (the default), or ports like 22, 8080:80, 8000-8010,~8005 or 127.0.0.1/53.
The words of WEIR_OPTIONS count as the first arguments.

Examples:
  weir links install
  podman run --network pasta:--rate,5mbit,--allow,example.org IMAGE
  weir pasta --config-net -t 8080:80 --netns /run/user/1000/netns/web")]
pub struct Options {
    /// The namespace at this path, or of this name in /run/netns
    #[arg(long, value_name = "PATH|NAME", conflicts_with = "target")]
    netns: Option<PathBuf>,
    /// The user namespace to enter [default: the one that owns it]
    #[arg(long, value_name = "PATH")]
    userns: Option<PathBuf>,
    /// Enter no user namespace
    #[arg(long, conflicts_with = "userns")]
    netns_only: bool,
    /// Do not end when the namespace's path has gone
    #[arg(long)]
    no_netns_quit: bool,
    /// Set the guest's address and route, rather than answer DHCP
    #[arg(long)]
    config_net: bool,
    /// The name of its interface [default: that of the host's]
    #[arg(short = 'I', long, value_name = "NAME", value_parser = super::interface_name)]
    ns_ifname: Option<String>,
    /// Its hardware address
    #[arg(long, value_name = "MAC", value_parser = super::mac)]
    ns_mac_addr: Option<[u8; 6]>,
    /// The TCP ports on the guest's loopback that lead to the host's
    #[arg(short = 'T', long, value_name = "SPEC")]
    tcp_ns: Vec<Spec>,
    /// The same for UDP
    #[arg(short = 'U', long, value_name = "SPEC")]
    udp_ns: Vec<Spec>,
    /// Clients on the host's loopback reach the guest's, rather than its address
    #[arg(long)]
    host_lo_to_ns_lo: bool,
    /// Keep off the guest's loopback: the host's clients come from the gateway
    #[arg(long, conflicts_with = "host_lo_to_ns_lo")]
    no_splice: bool,
    /// Copy only the default route, as weir does anyway
    #[arg(long)]
    no_copy_routes: bool,
    /// Copy only one address of each IP version, as weir does anyway
    #[arg(long)]
    no_copy_addrs: bool,
    /// Tell the guest of resolvers
    #[arg(long, help_heading = "DHCP")]
    dhcp_dns: bool,
    /// Tell it of search domains
    #[arg(long, help_heading = "DHCP")]
    dhcp_search: bool,
    #[arg(short = 'M', long, hide = true)]
    mac_addr: Option<String>,
    #[arg(short = 'F', long, hide = true)]
    fd: Option<String>,
    /// A process in the namespace, or a command to run in a new one [default: your shell]
    #[arg(value_name = "PID|COMMAND", trailing_var_arg = true)]
    target: Vec<OsString>,
    #[command(flatten)]
    common: Common,
}

pub fn main(mut options: Options) -> Result<u8, String> {
    super::refuse(&[
        (
            options.mac_addr.is_some(),
            "--mac-addr",
            "both ends of the link have one hardware address; set it with --ns-mac-addr",
        ),
        (options.fd.is_some(), "--fd", "we make the namespace's interface ourselves; for a machine, use passt"),
    ])?;
    let mut stage = options.common.stage()?;
    let user = if options.netns_only { Some(Path::new("/proc/self/ns/user")) } else { options.userns.as_deref() };
    let pid = if let [word] = &options.target[..] { word.to_str().and_then(|word| word.parse().ok()) } else { None };
    let mut target = match (&options.netns, pid) {
        (Some(path), _) => Target::path(path, user)?,
        (None, Some(pid)) => Target::process(pid, user)?,
        (None, None) => return options.serve(Spawned::start(&options.target)?, &mut stage),
    };
    if options.no_netns_quit && target.pid == 0 {
        target.watch = None;
    }
    if options.common.foreground {
        options.serve(target, &mut stage)
    } else {
        stage.in_background(|stage| options.serve(target, stage))
    }
}

impl Options {
    fn serve(&self, target: Target, stage: &mut Stage) -> Result<u8, String> {
        let common = &self.common;
        let (mut layout, copied) = common.addressing.layout()?;
        let (tcp, udp) = (spec::shifts(&self.tcp_ns, "-T")?, spec::shifts(&self.udp_ns, "-U")?);
        let needs_loopback = self.tcp_ns.iter().chain(&self.udp_ns).any(|spec| *spec != Spec::default());
        if self.no_splice && needs_loopback {
            return Err("--no-splice keeps off the loopback, which -T and -U need; leave out one or the other".into());
        }
        layout.loopback = (!self.no_splice).then_some(Loopback { tcp, udp, direct: self.host_lo_to_ns_lo });
        for (specs, protocol) in [(&common.tcp_ports, Transport::Tcp), (&common.udp_ports, Transport::Udp)] {
            layout.automatic.extend((spec::is_automatic(specs) && !layout.off.contains(&protocol)).then_some(protocol));
        }
        let mut offer = if self.dhcp_dns { common.offer(&mut layout) } else { common.offer(&mut layout.clone()) }?;
        offer.resolvers.retain(|_| self.dhcp_dns);
        offer.search.retain(|_| self.dhcp_search);
        let mut settings = common.guest.settings(&target.subject, Uplink::default())?;
        (settings.pid, settings.link) = (target.pid, Some(Link { mac: self.ns_mac_addr, ..common.link(layout)? }));
        let interface = self.ns_ifname.as_deref().or(copied.as_deref()).or(Some("tap0"));
        let home = Home::Namespace { namespace: &target.namespace, interface, configured: self.config_net };
        let mut helper = Helper::start(&common.guest, settings, &home, &common.forwards())?;
        let clerk = helper.sockets.pop().map(|socket| Box::new(Clerk { socket, offer }) as Box<dyn Duty>);
        helper.serve(stage, target.watch.into_iter().chain(clerk).collect())
    }
}
