//! `weir slirp4netns`.

use super::api::Api;
use crate::guest::{GuestFlags, WayFlags};
use crate::helper::{self, Clerk, Duty, Helper, Readable, Stage, Target, adopt};
use crate::vm::{Door, PRIVATE_V4, PRIVATE_V6, Vm};
use ipnet::IpNet;
use netweir_control::link::{Layout, Link, Network};
use netweir_control::printable;
use netweir_server::guests::attached::{Home, address_of};
use netweir_server::guests::machine::Dialect;
use std::path::PathBuf;

/// The guest is this host of its network.
const GUEST: u16 = 100;

fn cidr(text: &str) -> Result<IpNet, String> {
    let net = text
        .trim()
        .parse::<IpNet>()
        .ok()
        .filter(|net| net.addr().is_ipv4() && !net.addr().is_loopback() && (1..=25).contains(&net.prefix_len()));
    net.ok_or("write an IPv4 network with a prefix of at most 25, like 10.0.2.0/24".into())
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum NetnsType {
    Pid,
    Path,
    #[value(hide = true)]
    Tapfd,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum TargetType {
    Netns,
    Bess,
}

/// Connect a network namespace, with slirp4netns's command line
#[derive(clap::Args)]
#[command(args_override_self = true, infer_long_args = true, display_name = "slirp4netns", disable_version_flag = true)]
// Docker reads the first line, and callers know what 1.2.0 can do.
#[command(version = concat!("version 1.2.0+netweir.", env!("CARGO_PKG_VERSION")))]
#[command(after_help = "\
The guest is 10.0.2.100, the gateway 10.0.2.2 and the resolver 10.0.2.3.
The words of WEIR_OPTIONS count as the first arguments.

Examples:
  weir links install
  WEIR_OPTIONS='--rate 5mbit' podman run --network slirp4netns IMAGE
  weir slirp4netns --configure --disable-host-loopback 4242 tap0")]
pub struct Options {
    /// A process in the namespace, or its path
    #[arg(value_name = "PID|PATH")]
    target: PathBuf,
    /// The name of the guest's interface
    #[arg(default_value = "tap0", value_parser = super::interface_name)]
    tapname: String,
    /// Set the guest's address and route, rather than answer DHCP
    #[arg(short, long)]
    configure: bool,
    /// End when this descriptor is closed at its other end
    #[arg(short, long, value_name = "FD")]
    exit_fd: Option<i32>,
    /// Write a byte to this descriptor, and close it, when the network is ready
    #[arg(short, long, value_name = "FD")]
    ready_fd: Option<i32>,
    /// The guest's MTU
    #[arg(short, long, default_value_t = Link::USUAL_MTU)]
    mtu: u16,
    /// Give the guest fd00::100 too
    #[arg(short = '6', long)]
    enable_ipv6: bool,
    /// Take add_hostfwd, remove_hostfwd and list_hostfwd on this socket
    #[arg(short, long, value_name = "PATH")]
    api_socket: Option<PathBuf>,
    /// The guest's network
    #[arg(long, value_parser = cidr, default_value_t = PRIVATE_V4)]
    cidr: IpNet,
    /// The gateway's address does not stand for the host's loopback
    #[arg(long)]
    disable_host_loopback: bool,
    /// Nor does the resolver's for the host's resolver
    #[arg(long)]
    disable_dns: bool,
    /// What names the namespace
    #[arg(long, value_name = "TYPE", default_value = "pid")]
    netns_type: NetnsType,
    /// With bess, PATH is a socket for User-Mode Linux
    #[arg(long, value_name = "TYPE", default_value = "netns")]
    target_type: TargetType,
    /// The user namespace to enter [default: the one that owns the namespace]
    #[arg(long, value_name = "PATH")]
    userns_path: Option<PathBuf>,
    /// Keep the process that reads packets from the file system, as weir does anyway
    #[arg(long)]
    enable_sandbox: bool,
    /// Limit its system calls, as weir does anyway
    #[arg(long)]
    enable_seccomp: bool,
    /// The host's IPv4 address that traffic leaves from, or its interface
    #[arg(long, value_name = "ADDR|NAME")]
    outbound_addr: Option<String>,
    /// The same for IPv6
    #[arg(long, value_name = "ADDR|NAME", requires = "enable_ipv6")]
    outbound_addr6: Option<String>,
    /// The guest's hardware address
    #[arg(long, value_name = "MAC", value_parser = super::mac)]
    macaddress: Option<[u8; 6]>,
    /// Print version
    #[arg(short, long, action = clap::ArgAction::Version)]
    version: (),
    #[command(flatten)]
    guest: GuestFlags,
    #[command(flatten)]
    way: WayFlags,
}

impl Options {
    fn layout(&self) -> Result<Layout, String> {
        let v6 =
            self.enable_ipv6.then_some((Network::private(PRIVATE_V6, 0x100), &self.outbound_addr6, "--outbound-addr6"));
        let finish = |(mut network, outbound, flag): (Network, &Option<String>, &str)| {
            let unknown =
                |text| format!("{flag} {}: this host has no such address; `ip address` lists them", printable(text));
            let find = |text| address_of(text, network.address.is_ipv6()).ok_or_else(|| unknown(text));
            network.source = outbound.as_deref().map(find).transpose()?;
            network.host_loopback = Some(network.gateway).filter(|_| !self.disable_host_loopback);
            network.forwarders.retain(|_| !self.disable_dns);
            Ok(network)
        };
        let all = [(Network::private(self.cidr, GUEST), &self.outbound_addr, "--outbound-addr")].into_iter().chain(v6);
        Ok(Layout { networks: all.map(finish).collect::<Result<_, String>>()?, ..Layout::default() })
    }

    fn target(&self) -> Result<Target, String> {
        let (user, text) = (self.userns_path.as_deref(), self.target.to_string_lossy());
        if self.netns_type == NetnsType::Path {
            return Target::path(&self.target, user);
        }
        Target::process(
            text.parse().map_err(|_| format!("{text} is not a pid; for a path, add --netns-type=path"))?,
            user,
        )
    }
}

pub fn main(options: &Options) -> Result<u8, String> {
    let is_a_machine = options.target_type == TargetType::Bess;
    super::refuse(&[
        (
            options.netns_type == NetnsType::Tapfd,
            "--netns-type=tapfd",
            "we make the interface ourselves; name the namespace",
        ),
        (is_a_machine && options.macaddress.is_some(), "--macaddress with bess", "the machine chooses its own"),
        (
            is_a_machine && options.configure,
            "--configure with bess",
            "the machine sets its own address, or asks by DHCP",
        ),
    ])?;
    let (mut stage, mut duties) = (Stage::with_ready_fd(options.ready_fd)?, Vec::<Box<dyn Duty>>::new());

    if let Some(fd) = options.exit_fd {
        duties.push(Box::new(Readable(adopt("--exit-fd", fd)?)));
    }
    let layout = options.layout()?;
    let offer = helper::offer(&layout, options.mtu);
    if let Some(path) = &options.api_socket {
        duties.push(Box::new(Api::open(path, &layout)?));
    }
    let link = Link { mac: options.macaddress, ..Link::new(options.mtu, layout)? };
    let ports = options.way.forwards();
    if is_a_machine {
        let settings = options.guest.settings(&options.target.with_extension(""), options.way.uplink()?)?;
        let vm = Vm { dialect: Dialect::Packets, door: Door::Path(&options.target, true), link, offer };
        return vm.serve(&options.guest, settings, &ports, &mut stage, duties);
    }
    let target = options.target()?;
    let mut settings = options.guest.settings(&target.subject, options.way.uplink()?)?;
    (settings.pid, settings.link) = (target.pid, Some(link));
    let home = Home::Namespace {
        namespace: &target.namespace,
        interface: Some(&options.tapname),
        configured: options.configure,
    };
    let mut helper = Helper::start(&options.guest, settings, &home, &ports)?;
    duties.extend(target.watch);
    duties.extend(helper.sockets.pop().map(|socket| Box::new(Clerk { socket, offer }) as Box<dyn Duty>));
    helper.serve(&mut stage, duties)
}
