//! `weir viflet`.

mod findings;
mod new;
mod replay;
mod test;
mod trace;
mod traffic;

use crate::plugins::{self, Listing};

/// Write, test and list WebAssembly queues; --viflet loads one
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir viflet new mine --lang c && make -C mine
  weir viflet test mine/viflet.wasm --rate 20mbit
  weir vif set /bulk --rate 20mbit --viflet mine/viflet.wasm")]
pub struct Options {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    New(new::Options),
    Test(test::Options),
    /// List the viflets that are loaded, with their counters
    #[command(after_help = "Example:\n  weir viflet ls /bulk --log")]
    Ls(Listing),
}

pub fn main(options: &Options) -> Result<(), String> {
    match &options.action {
        Action::New(options) => new::main(options),
        Action::Test(options) => test::main(options),
        Action::Ls(listing) => plugins::list(listing, false),
    }
}
