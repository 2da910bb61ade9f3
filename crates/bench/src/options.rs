//! The command line.

use crate::workload::Workload;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use std::net::SocketAddr;
use std::path::PathBuf;

const PLOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/shares.svg");
const PLOTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs");
const PLUGINS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/plugins");

const EXAMPLES: &str = "\
Examples:
  scripts/bench --json all.json
  scripts/bench speed --pasta ~/passt/pasta
  scripts/bench speed --only udp,http-kept --no-peers --weir old=old/weir --weir new=new/weir
  scripts/bench speed --no-peers --variant nopoll=WEIR_DISABLE=poll
  scripts/bench rate --rates 8mbit";

/// Measures weir beside native networking and its peers, in a closed lab, and prints Markdown.
#[derive(Parser)]
#[command(after_help = EXAMPLES, args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub role: Option<Role>,
    #[command(flatten)]
    pub options: Options,
}

/// What the benchmark runs itself as, inside the lab.
#[derive(Subcommand)]
pub enum Role {
    #[command(hide = true)]
    Agent,
    #[command(hide = true)]
    Echo { address: SocketAddr },
    #[command(hide = true)]
    Slirp {
        mtu: String,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Section {
    /// Throughput, latency, CPU and start-up against the peers
    Speed,
    /// What each optimisation gains
    Remedies,
    /// How closely --rate is kept
    Rate,
    /// Memory and CPU when idle
    Memory,
    /// The pause after the worker is killed
    Recovery,
    /// Shares against weights and minimums
    Shares,
    /// The tree of examples/shares over time, with a plot
    Example,
    /// The round trip of a priority flow on a saturated root
    Priority,
    /// The round trip of an outside flow beside --background
    Background,
    /// How closely --delay is kept
    Delay,
    /// What a deep tree costs
    Depth,
    /// What many VIFs cost
    Breadth,
    /// The time of a control call
    Control,
    /// A rate's accuracy beside trickle and HTB
    Limiters,
    /// Goodput under delay and loss
    Impaired,
    /// What 100,000 rules cost
    Rules,
    /// Compiled filters beside libpcap's interpreter, and their load time
    Filters,
    /// Goodput under a filter, and beside packets that it drops
    Goodput,
    /// A capture at 5 Gbit/s
    Capture,
    /// What a diversion through cat costs
    Divert,
    /// --path sockets against native
    Sockets,
    /// Guest to guest against loopback
    Neighbours,
    /// The speed workloads inside rootless podman
    Podman,
    /// The speed workloads in a synthetic machine, against passt and QEMU's user network
    Machines,
    /// User-Mode Linux by message size and past saturation, beside its TAP transport
    Uml,
    /// The memory of 200 guests
    Crowd,
    /// What a viflet costs for each packet, and in throughput
    Viflets,
    /// A priority viflet loaded into a busy VIF and removed, with a plot
    Injection,
    /// The relay services against socat, a plain C relay and the kernel
    Relays,
    /// The same relays beside busy threads, with and without real time, with plots
    Contention,
    /// The time of a change through `weir mount`
    Files,
    /// The rate of a process that root limits with `weir nice`
    Foreign,
    /// Three hosts that shift a rate between them through etcd
    Fleet,
    /// etcd's load under 1000 simulated hosts
    Multitude,
}

#[derive(Args)]
pub struct Options {
    /// What to measure [default: everything]
    #[arg(value_name = "SECTION")]
    pub sections: Vec<Section>,
    /// Only these workloads, in speed, remedies, podman and machines
    #[arg(long, value_name = "WORKLOAD", value_delimiter = ',')]
    pub only: Vec<Workload>,
    /// Rounds, in the sections that have them
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u16).range(1..=100))]
    pub rounds: u16,
    /// The length of one run, in the sections that have rounds
    #[arg(long, value_name = "S", default_value_t = 2, value_parser = value_parser!(u32).range(1..=60))]
    pub seconds: u32,
    /// A binary to measure; later ones are compared with the first [default: weir beside this program]
    #[arg(long, value_name = "[LABEL=]PATH")]
    pub weir: Vec<String>,
    /// Also measure the first binary with this environment variable
    #[arg(long, value_name = "LABEL=VARIABLE=VALUE", value_parser = parse_variant)]
    pub variant: Vec<Variant>,
    /// Another pasta to measure, beside the one in PATH, with its passt beside it; the lab's user must be able to run it
    #[arg(long, value_name = "PATH")]
    pub pasta: Vec<PathBuf>,
    /// The podman to run; pasta needs version 4.4 or later. A runc beside it is used
    #[arg(long, value_name = "PATH")]
    pub podman: Option<PathBuf>,
    /// Leave out pasta and slirp4netns
    #[arg(long)]
    pub no_peers: bool,
    /// Only these rates, in rate
    #[arg(long, value_name = "RATE", value_delimiter = ',', value_parser = crate::sections::rate::names())]
    pub rates: Vec<String>,
    /// The large number of connections, in memory, recovery and breadth
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u16).range(1..=25_000))]
    pub connections: u16,
    /// Where example writes its plot [default: docs/shares.svg]
    #[arg(long, value_name = "FILE", default_value = PLOT, hide_default_value = true)]
    pub plot: PathBuf,
    /// Where injection and contention write their plots [default: docs]
    #[arg(long, value_name = "DIRECTORY", default_value = PLOTS, hide_default_value = true)]
    pub plots: PathBuf,
    /// Where the example plug-ins are [default: target/plugins]
    #[arg(long, value_name = "DIRECTORY", default_value = PLUGINS, hide_default_value = true)]
    pub plugins: PathBuf,
    /// Also write every figure to this file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

impl Options {
    pub fn wants(&self, workload: Workload) -> bool {
        self.only.is_empty() || self.only.contains(&workload)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Variant {
    pub label: String,
    pub variable: String,
    pub value: String,
}

fn parse_variant(text: &str) -> Result<Variant, &'static str> {
    match text.splitn(3, '=').collect::<Vec<_>>()[..] {
        [label, variable, value] if !label.is_empty() && !variable.is_empty() => {
            Ok(Variant { label: label.into(), variable: variable.into(), value: value.into() })
        }
        _ => Err("write it as in nopoll=WEIR_DISABLE=poll"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variant_has_three_parts_and_its_value_may_hold_anything() {
        assert_eq!(parse_variant("a=B=c=d").unwrap().value, "c=d");
        assert!(parse_variant("WEIR_DISABLE=poll").is_err());
    }
}
