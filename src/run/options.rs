//! The flags of `weir run`.

use crate::guest::{GuestFlags, WayFlags};
use std::ffi::OsString;

/// Run a command with its network behind a server of its own, or in a VIF of the shared one
#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(after_help = "\
Rates: 5mbit, 5Mbps and 1.5gbit are bits; 500kB/s and 2MiB/s are bytes.
Exit status: the command's; 125 if weir failed, 126 if the command cannot be run, 127 if it was not found;
123 under --fail-on-refusal.

Examples:
  weir run --rate 8mbit -- curl -O https://example.org/big.iso
  weir run --allow pypi.org --allow files.pythonhosted.org -- pip install numpy
  weir run --capture out.pcapng --capture-keys -- curl https://example.org
  weir run --profile 3g --loopback all -- make test
  weir run --vif /bulk --weight 2 -- rsync -a photos backup:
  weir run -p 8080:80 --summary -- python3 -m http.server 80")]
pub struct Options {
    #[command(flatten)]
    pub guest: GuestFlags,
    #[command(flatten)]
    pub way: WayFlags,

    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}
