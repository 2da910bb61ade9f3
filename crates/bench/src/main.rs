//! Netweir's benchmark. Run it with `scripts/bench`.
//!
//! This process stays outside the lab. For each run it makes a [`testbed`], starts copies of itself in
//! it as [`agent`]s, one of them as the guest of a [`contender`], and tells them what to do. The
//! [`sections`] turn the answers into tables on the standard output; progress goes to standard error.

mod agent;
mod clock;
mod contender;
mod duel;
mod etcd;
mod findings;
mod machine;
mod markdown;
mod modules;
mod options;
mod plot;
mod race;
mod relay;
mod rounds;
mod sections;
mod session;
mod slirp;
mod stats;
mod testbed;
mod timeline;
mod tools;
mod transfer;
mod verdict;
mod workload;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use contender::Field;
use options::{Cli, Options, Role, Section};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use std::io::{Write, stdout};
use std::process::ExitCode;

fn main() -> ExitCode {
    let Cli { role, options } = Cli::parse();
    let result = match role {
        None => benchmark(&options).map(|()| ExitCode::SUCCESS),
        Some(Role::Agent) => agent::serve().map(|()| ExitCode::SUCCESS),
        Some(Role::Echo { address }) => agent::echo::serve(address).map(|()| ExitCode::SUCCESS),
        Some(Role::Slirp { mtu, command }) => slirp::run(&mtu, &command),
    };
    result.unwrap_or_else(|error| {
        eprintln!("bench: {error:#}");
        ExitCode::FAILURE
    })
}

fn benchmark(options: &Options) -> Result<()> {
    // Inherited by every agent and contender.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let field = Field::gather(options)?;
    let machine = machine::describe();
    let mut json = json!({"machine": machine, "rounds": options.rounds, "seconds": options.seconds});
    save(options, &json)?;
    writeln!(stdout(), "Measured on {machine}.\n")?;

    let chosen = if options.sections.is_empty() { Section::value_variants() } else { &options.sections };
    for section in chosen {
        let (name, report) = match section {
            Section::Speed => ("speed", sections::speed::run(&field, options)?),
            Section::Remedies => ("remedies", sections::remedies::run(&field, options)?),
            Section::Rate => ("rate", sections::rate::run(&field, options)?),
            Section::Memory => ("memory", sections::memory::run(&field, options)?),
            Section::Recovery => ("recovery", sections::recovery::run(&field, options)?),
            Section::Shares => ("shares", sections::shares::run(&field)),
            Section::Example => ("example", sections::example::run(&field, options)?),
            Section::Priority => ("priority", sections::priority::run(&field)),
            Section::Background => ("background", sections::background::run(&field)),
            Section::Delay => ("delay", sections::delay::run(&field)),
            Section::Depth => ("depth", sections::depth::run(&field, options)),
            Section::Breadth => ("breadth", sections::breadth::run(&field, options)),
            Section::Control => ("control", sections::control::run(&field)),
            Section::Limiters => ("limiters", sections::limiters::run(&field)),
            Section::Impaired => ("impaired", sections::impaired::run(&field)),
            Section::Rules => ("rules", sections::rules::run(&field, options)),
            Section::Filters => ("filters", sections::filters::run(&field, options)),
            Section::Goodput => ("goodput", sections::goodput::run(&field, options)),
            Section::Capture => ("capture", sections::capture::run(&field, options)),
            Section::Divert => ("divert", sections::divert::run(&field, options)),
            Section::Sockets => ("sockets", sections::sockets::run(&field, options)),
            Section::Neighbours => ("neighbours", sections::neighbours::run(&field, options)),
            Section::Podman => ("podman", sections::podman::run(&field, options)?),
            Section::Machines => ("machines", sections::machines::run(&field, options)?),
            Section::Uml => ("uml", sections::uml::run(&field, options)?),
            Section::Crowd => ("crowd", sections::crowd::run(&field)),
            Section::Viflets => ("viflets", sections::viflets::run(&field, options)),
            Section::Injection => ("injection", sections::injection::run(&field, options)?),
            Section::Relays => ("relays", sections::relays::run(&field, options)),
            Section::Files => ("files", sections::files::run(&field)),
            Section::Foreign => ("foreign", sections::foreign::run(&field)),
            Section::Fleet => ("fleet", sections::fleet::run(&field)),
            Section::Multitude => ("multitude", sections::multitude::run(&field)),
            Section::Contention => ("contention", sections::contention::run(&field, options)?),
        };
        json[name] = report.json;
        save(options, &json)?;
        stdout().write_all(report.markdown.as_bytes())?;
    }
    Ok(())
}

/// Called after each section, so that an interrupted run keeps what it has.
fn save(options: &Options, json: &Value) -> Result<()> {
    let Some(path) = &options.json else {
        return Ok(());
    };
    std::fs::write(path, format!("{json:#}\n")).with_context(|| format!("cannot write {}", path.display()))
}
