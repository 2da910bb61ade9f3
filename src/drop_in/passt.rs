//! `weir passt`.

use super::common::Common;
use crate::helper::{Stage, adopt};
use crate::output;
use crate::vm::{Door, Vm};
use netweir_control::Uplink;
use netweir_server::guests::machine::Dialect;
use netweir_sys::Fd;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// Connect a virtual machine, with passt's command line
#[derive(clap::Args)]
#[command(args_override_self = true, infer_long_args = true, display_name = "passt")]
#[command(version = concat!("(Netweir) ", env!("CARGO_PKG_VERSION")))]
#[command(after_help = "\
SPEC is none (the default), all, or ports like 22, 8080:80, 8000-8010,~8005 or 127.0.0.1/53.
The words of WEIR_OPTIONS count as the first arguments.

Example:
  weir passt --one-off --socket vm.sock -t 2222:22 --rate 50mbit")]
pub struct Options {
    /// Listen here [default: the first free one from /tmp/passt_1.socket on]
    #[arg(short, long, alias = "socket-path", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Use this connected socket instead, and end when it is closed
    #[arg(short = 'F', long, conflicts_with = "socket")]
    fd: Option<i32>,
    /// Speak vhost-user, rather than QEMU's stream protocol
    #[arg(long)]
    vhost_user: bool,
    /// Print what kind of vhost-user back end this is, as JSON
    #[arg(long)]
    print_capabilities: bool,
    /// End when the machine disconnects, rather than wait for the next
    #[arg(short = '1', long)]
    one_off: bool,
    /// The gateway's hardware address
    #[arg(short = 'M', long, value_name = "MAC", value_parser = super::mac)]
    mac_addr: Option<[u8; 6]>,
    /// Tell the guest of no resolvers
    #[arg(long, help_heading = "DHCP")]
    no_dhcp_dns: bool,
    /// Tell it of no search domains
    #[arg(long, help_heading = "DHCP")]
    no_dhcp_search: bool,
    #[arg(long, hide = true)]
    repair_path: Option<String>,
    #[command(flatten)]
    common: Common,
}

pub fn main(mut options: Options) -> Result<u8, String> {
    if options.print_capabilities {
        return output::print("{\"type\": \"net\"}\n").map(|()| 0);
    }
    let connected = options.fd.map(|fd| adopt("--fd", fd)).transpose()?;
    let is_automatic = options.common.tcp_ports.iter().chain(&options.common.udp_ports).any(|spec| spec.automatic);
    super::refuse(&[
        (
            options.repair_path.as_ref().is_some_and(|path| path != "none"),
            "--repair-path",
            "a machine's connections cannot be migrated; leave it out",
        ),
        (is_automatic, "auto", "we cannot see a machine's listeners; name its ports"),
        (
            connected
                .as_ref()
                .is_some_and(|fd| Fd::of(fd).get(libc::SOL_SOCKET, libc::SO_TYPE) != Ok(libc::SOCK_STREAM)),
            "--fd with anything but a stream socket",
            "pass one end of a socket pair",
        ),
    ])?;
    let mut stage = options.common.stage()?;
    if options.common.foreground {
        options.serve(connected, &mut stage)
    } else {
        stage.in_background(|stage| options.serve(connected, stage))
    }
}

impl Options {
    fn serve(&self, connected: Option<OwnedFd>, stage: &mut Stage) -> Result<u8, String> {
        let common = &self.common;
        let (mut layout, _) = common.addressing.layout()?;
        let mut offer = common.offer(&mut layout)?;
        offer.resolvers.retain(|_| !self.no_dhcp_dns);
        offer.search.retain(|_| !self.no_dhcp_search);
        offer.router_mac = self.mac_addr.unwrap_or(offer.router_mac);
        let usual =
            || (1..100).map(|number| PathBuf::from(format!("/tmp/passt_{number}.socket"))).find(|path| !path.exists());
        let path = self.socket.clone().or_else(usual).ok_or("/tmp has no free name for a socket; give --socket")?;
        if self.socket.is_none() && connected.is_none() {
            output::say(&format!("listening on {}", path.display()));
        }
        let subject = if connected.is_some() { Path::new("machine").into() } else { path.with_extension("") };
        let dialect = if self.vhost_user { Dialect::VhostUser } else { Dialect::Stream };
        let door = connected.map_or(Door::Path(&path, self.one_off), Door::Connected);
        let settings = common.guest.settings(&subject, Uplink::default())?;
        Vm { dialect, door, link: common.link(layout)?, offer }.serve(
            &common.guest,
            settings,
            &common.forwards(),
            stage,
            Vec::new(),
        )
    }
}
