//! `weir viflet test`.

use super::findings::Findings;
use super::traffic::Plan;
use super::{replay, trace};
use crate::output;
use netweir_control::{Plugin, Rate};
use netweir_plugin::{Code, Kind, Machine, Terms};
use std::path::{Path, PathBuf};

/// Replay a capture, or generated traffic, through a viflet under simulated time
#[derive(clap::Args)]
#[command(after_help = "\
It needs no server and sends nothing. It exits with 1 if the viflet fails.

Examples:
  weir viflet test priority.wasm:port=22 trace.pcap --rate 1mbit
  weir viflet test codel.wasm --rate 20mbit --offered 22mbit --packets 20000")]
pub struct Options {
    /// A WebAssembly module, with its settings and limits
    #[arg(value_name = "FILE[:KEY=VALUE,...]")]
    module: String,
    /// A pcap or pcapng file, or - for standard input [default: generated traffic]
    #[arg(value_name = "TRACE.pcap")]
    trace: Option<PathBuf>,
    /// The rate at which packets are taken out each way, as a VIF's would be [default: none]
    #[arg(long, value_name = "R")]
    rate: Option<Rate>,
    /// List every packet, in the order in which they left
    #[arg(long)]
    each: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How many UDP packets to generate
    #[arg(
        long,
        value_name = "N",
        default_value = "10000",
        conflicts_with = "trace",
        help_heading = "Generated traffic"
    )]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=trace::MOST_PACKETS as u64))]
    packets: u64,
    /// Their size, with the IP header
    #[arg(
        long,
        value_name = "BYTES",
        default_value = "1500",
        conflicts_with = "trace",
        help_heading = "Generated traffic"
    )]
    #[arg(value_parser = clap::value_parser!(u16).range(28..))]
    size: u16,
    /// A destination port, whose flow takes turns with the others; may be repeated
    #[arg(long, value_name = "N", default_values = ["22", "80", "443", "5001"], conflicts_with = "trace")]
    #[arg(help_heading = "Generated traffic")]
    port: Vec<u16>,
    /// The rate at which they come [default: a quarter above --rate, or else in bursts at 10gbit]
    #[arg(long, value_name = "R", conflicts_with = "trace", help_heading = "Generated traffic")]
    offered: Option<Rate>,
}

pub fn main(options: &Options) -> Result<(), String> {
    let plugin = Plugin::parse(&options.module, Path::new(""))?;
    let (name, rate) = (plugin.shown_name(), options.rate.and_then(|rate| rate.0));
    plugin.check()?;
    let terms = Terms::new(Kind::Viflet, &plugin.settings, true)?;
    let sees = terms.limits.sees;
    let code = netweir_plugin::compile(&plugin.module).and_then(|image| Code::copy_of(&image));
    let machine =
        code.and_then(|code| Machine::new(&code, terms, replay::START)).map_err(|why| format!("{name} {why}"))?;
    machine.warnings().iter().for_each(|warning| output::say(&format!("{name} {warning}")));
    let mut findings = Findings::new(options.each);
    match &options.trace {
        Some(path) => {
            let (arrivals, skipped) = trace::read(path)?;
            findings.skipped = skipped;
            replay::run(machine, (rate, sees), arrivals.into_iter(), &mut findings);
        }
        None => {
            let offered = options.offered.and_then(|offered| offered.0).or(rate.map(|rate| rate + rate / 4));
            let plan = Plan { packets: options.packets, size: options.size.into(), ports: &options.port, offered };
            replay::run(machine, (rate, sees), plan.arrivals(sees), &mut findings);
        }
    }
    output::print(&if options.json { output::json(&findings.json()) } else { findings.text() })?;
    findings.failure.map_or(Ok(()), |why| Err(format!("{name} {why}")))
}
