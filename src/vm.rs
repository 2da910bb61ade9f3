//! `weir vm`.

use crate::guest::{GuestFlags, WayFlags};
use crate::helper::{self, Duty, Helper, Listener, Stage};
use ipnet::IpNet;
use netweir_control::Settings;
use netweir_control::link::{Layout, Link, Network};
use netweir_control::protocol::Forward;
use netweir_server::guests::attached::Home;
use netweir_server::guests::machine::lan::Offer;
use netweir_server::guests::machine::{Dialect, Machine, Source};
use rustix::net::SocketType;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// As QEMU's own user network and slirp4netns have them.
pub const PRIVATE_V4: IpNet = IpNet::new_assert(std::net::IpAddr::V4(Ipv4Addr::new(10, 0, 2, 0)), 24);
pub const PRIVATE_V6: IpNet = IpNet::new_assert(std::net::IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 0)), 64);

/// Give a virtual machine a network, on a socket that QEMU or User-Mode Linux connects to
#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(group = clap::ArgGroup::new("socket").required(true))]
#[command(after_help = "\
The machine gets 10.0.2.15 by DHCP. 10.0.2.2 is the host's loopback, and 10.0.2.3 its resolver.

Examples:
  weir vm --rate 50mbit -p 2222:22 --stream vm.sock
  qemu-system-x86_64 ... -netdev stream,id=n,addr.type=unix,addr.path=vm.sock -device virtio-net-pci,netdev=n

  weir vm --vhost-user vm.sock
  qemu-system-x86_64 ... -m 1G -object memory-backend-memfd,id=m,share=on,size=1G -machine memory-backend=m \\
      -chardev socket,id=c,path=vm.sock -netdev vhost-user,id=n,chardev=c -device virtio-net-pci,netdev=n")]
pub struct Options {
    /// Listen here for QEMU's -netdev stream
    #[arg(long, group = "socket", value_name = "SOCKET")]
    stream: Option<PathBuf>,
    /// Listen here for vhost-user, which is faster and needs the machine's memory shared
    #[arg(long, group = "socket", value_name = "SOCKET")]
    vhost_user: Option<PathBuf>,
    /// Listen here for User-Mode Linux's BESS transport
    #[arg(long, group = "socket", value_name = "SOCKET")]
    bess: Option<PathBuf>,
    /// The MTU that the machine is told [default: 65520 with --stream, else 1500]
    #[arg(long)]
    mtu: Option<u16>,
    /// End when the machine disconnects, rather than wait for the next
    #[arg(long)]
    one_off: bool,
    /// Write a byte to this descriptor, and close it, when the network is ready
    #[arg(long, value_name = "FD")]
    ready_fd: Option<i32>,
    #[command(flatten)]
    guest: GuestFlags,
    #[command(flatten)]
    way: WayFlags,
}

pub fn main(options: &Options) -> Result<u8, String> {
    let mut stage = Stage::with_ready_fd(options.ready_fd)?;
    let sockets = [
        (Dialect::Stream, &options.stream),
        (Dialect::VhostUser, &options.vhost_user),
        (Dialect::Packets, &options.bess),
    ];
    let (dialect, path) =
        sockets.into_iter().find_map(|(dialect, path)| Some((dialect, path.as_deref()?))).ok_or("name a socket")?;
    let with_host = |network: Network| Network { host_loopback: Some(network.gateway), ..network };
    let networks = [Network::private(PRIVATE_V4, 15), Network::private(PRIVATE_V6, 0x15)].map(with_host).into();
    let mtu = options.mtu.unwrap_or(if dialect == Dialect::Stream { Link::LARGE_MTU } else { Link::USUAL_MTU });
    let layout = Layout { networks, ..Layout::default() };
    let vm = Vm {
        dialect,
        offer: helper::offer(&layout, mtu),
        link: Link::new(mtu, layout)?,
        door: Door::Path(path, options.one_off),
    };
    let ports = options.way.forwards();
    let settings = options.guest.settings(&path.with_extension(""), options.way.uplink()?)?;
    vm.serve(&options.guest, settings, &ports, &mut stage, Vec::new())
}

/// How a machine reaches us.
pub enum Door<'a> {
    /// With whether only one may come.
    Path(&'a Path, bool),
    Connected(OwnedFd),
}

/// A machine, by whichever command line.
pub struct Vm<'a> {
    pub dialect: Dialect,
    pub door: Door<'a>,
    pub link: Link,
    pub offer: Offer,
}

impl Vm<'_> {
    pub fn serve(
        self,
        flags: &GuestFlags,
        mut settings: Settings,
        ports: &[Forward],
        stage: &mut Stage,
        mut duties: Vec<Box<dyn Duty>>,
    ) -> Result<u8, String> {
        let kind = if self.dialect == Dialect::Packets { SocketType::SEQPACKET } else { SocketType::STREAM };
        settings.link = Some(Link { machine: true, plain: self.dialect != Dialect::VhostUser, ..self.link });
        let mut helper = Helper::start(flags, settings, &Home::Machine, ports)?;
        // Last, so that a script which waits for the socket finds all else ready.
        let (_file, source) = match self.door {
            Door::Path(path, once) => {
                Listener::open(path, kind).map(|(file, socket)| (Some(file), Source::Listener { socket, once }))?
            }
            Door::Connected(socket) => (None, Source::Connected(socket)),
        };
        duties.push(Box::new(Machine::new(self.dialect, source, self.offer, std::mem::take(&mut helper.sockets))?));
        helper.serve(stage, duties)
    }
}
