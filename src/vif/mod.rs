//! `weir vif`.

mod change;
mod list;
mod rules;

use crate::servers;
use netweir_control::protocol::Request;

/// Build and change the tree of virtual interfaces, also while traffic flows
#[derive(clap::Args)]
#[command(after_help = "\
A VIF is /a/b on the shared server, and NAME:/a/b on the private server of the guest with that name or pid.
In a guest, a relative path starts at its own VIF.

Example:
  weir vif set / --rate 20mbit
  weir vif add /calls --priority 1
  weir run --vif /calls -- mumble")]
pub struct Options {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a VIF below one that exists
    #[command(after_help = "\
Examples:
  weir vif add /bulk --rate 5mbit
  weir vif add /bulk/debian --weight 3 --match 'host *.debian.org'")]
    Add(change::Options),
    /// Change a VIF; what is not named stays as it is
    #[command(after_help = "\
Examples:
  weir vif set /bulk --rate none
  weir vif set curl:/ --dir down --delay 50ms --loss 1%")]
    Set(change::Options),
    /// Remove a VIF that has no children and no guests
    #[command(after_help = "Example:\n  weir vif rm /bulk/debian")]
    Rm {
        /// /a/b on the shared server, or NAME:/a/b on a guest's private one
        path: String,
    },
    Ls(list::Options),
    Rules(rules::Options),
    /// Put a guest, a process with its future children, or one socket in a VIF
    #[command(after_help = "Examples:\n  weir vif move 4242 /bulk\n  weir vif move 4242:3 /calls")]
    Move {
        /// A guest's pid, another of its processes, or a process's descriptor
        #[arg(value_name = "PID[:FD]", value_parser = target)]
        target: (i32, Option<i32>),
        /// A VIF on the server that the guest has
        path: String,
    },
}

pub fn target(text: &str) -> Result<(i32, Option<i32>), String> {
    let number = |text: &str, least| {
        let number = text.trim().parse().ok().filter(|&number| number >= least);
        number.ok_or("write a pid like 4242, or a pid and a descriptor like 4242:3")
    };
    match text.split_once(':') {
        Some((pid, fd)) => Ok((number(pid, 1)?, Some(number(fd, 0)?))),
        None => Ok((number(text, 1)?, None)),
    }
}

pub fn main(options: &Options) -> Result<(), String> {
    match &options.action {
        Action::Add(options) => change::add(options),
        Action::Set(options) => change::set(options),
        Action::Ls(options) => list::main(options),
        Action::Rules(options) => rules::main(options),
        Action::Rm { path } => {
            let (server, path) = servers::locate(path)?;
            servers::change(&server.client, Request::RemoveVif { path })
        }
        Action::Move { target: (pid, fd), path } => {
            let (server, path) = servers::locate(path)?;
            servers::change(&server.client, Request::Move { pid: Some(*pid), fd: *fd, path })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::target;

    #[test]
    fn a_target_is_a_process_or_its_descriptor() {
        assert_eq!((target("42"), target("42:0")), (Ok((42, None)), Ok((42, Some(0)))));
        for text in ["", "0", "-1", "42:", ":3", "42:-1", "1:2:3", "curl", "99999999999"] {
            assert!(target(text).is_err(), "{text}");
        }
    }
}
