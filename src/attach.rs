//! `weir attach`.

use crate::guest::{GuestFlags, WayFlags};
use crate::helper::{Helper, Stage, Target};
use netweir_control::link::Link;
use netweir_server::guests::attached::Home;
use std::path::PathBuf;

/// Give an existing network namespace the network that `weir run` gives a command
#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(group = clap::ArgGroup::new("target").required(true))]
#[command(after_help = "\
It stays in the foreground, and ends when that process or path has gone. The namespace must have no network yet.

Examples:
  weir attach --rate 5mbit --pid 4242
  sudo weir attach --allow example.org --netns /run/netns/build")]
pub struct Options {
    /// The namespace of this process
    #[arg(long, group = "target", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// The namespace at this path, or of this name in /run/netns
    #[arg(long, group = "target", value_name = "PATH")]
    netns: Option<PathBuf>,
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
    let target = match &options.netns {
        Some(path) => Target::path(path, None)?,
        None => Target::process(options.pid.unwrap_or(0), None)?,
    };
    let mut settings = options.guest.settings(&target.subject, options.way.uplink()?)?;
    (settings.pid, settings.link) = (target.pid, Some(Link { mtu: Link::USUAL_MTU, ..Link::default() }));
    let home = Home::Namespace { namespace: &target.namespace, interface: None, configured: true };
    let ports = options.way.forwards();
    Helper::start(&options.guest, settings, &home, &ports)?.serve(&mut stage, target.watch.into_iter().collect())
}
