//! `weir vif add` and `weir vif set`.

use crate::policy::{Direction, PolicyFlags};
use crate::{servers, users};
use netweir_control::Matching;
use netweir_control::protocol::{Request, VifChange};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Options {
    /// /a/b on the shared server, which starts if need be, or NAME:/a/b on a guest's private one
    path: String,
    /// Apply the policy to this direction only
    #[arg(long, value_name = "up|down", hide_possible_values = true)]
    dir: Option<Direction>,
    /// Take those of the parent's flows that match, like 'tcp port 443' or 'host *.example.org', or any tcpdump expression; or none
    #[arg(long = "match", value_name = "EXPR", value_parser = Matching::parse)]
    matching: Option<Matching>,
    /// The user who may change it, by name or number
    #[arg(long, value_name = "USER", value_parser = users::id)]
    owner: Option<u32>,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub fn add(options: &Options) -> Result<(), String> {
    send(options.change()?, Request::AddVif)
}

pub fn set(options: &Options) -> Result<(), String> {
    let change = options.change()?;
    if change.policy.is_empty() && change.matching.is_none() && change.owner.is_none() {
        return Err(format!("nothing to change in {}; give a flag such as --rate 5mbit, or see --help", change.path));
    }
    send(change, Request::SetVif)
}

impl Options {
    fn change(&self) -> Result<VifChange, String> {
        let policy = self.dir.map_or_else(|| self.policy.policy(), |direction| self.policy.one_way(direction))?;
        Ok(VifChange {
            path: self.path.clone(),
            policy,
            matching: self.matching.as_ref().map(|matching| matching.text.clone()),
            match_program: self.matching.as_ref().and_then(|matching| matching.program.clone()),
            owner: self.owner,
        })
    }
}

fn send(change: VifChange, request: fn(VifChange) -> Request) -> Result<(), String> {
    let (client, path) = servers::locate_or_start(&change.path)?;
    servers::change(&client, request(VifChange { path, ..change }))
}
