//! The `weir` command.

mod attach;
mod capture;
mod configuration;
mod divert;
mod doctor;
mod drop_in;
mod flows;
mod guest;
mod helper;
mod hook;
mod inetd;
mod links;
mod log;
mod ls;
mod metrics;
mod mount;
mod nice;
mod output;
mod plugins;
mod policy;
mod profiles;
mod properties;
mod reload;
mod run;
mod script;
mod serve;
mod servers;
mod service;
mod stats;
mod stop;
mod subtree;
mod top;
mod upgrade;
mod users;
mod vif;
mod viflet;
mod vm;

use clap::error::{ContextKind, ErrorKind};
use clap::{Args, Parser, Subcommand};
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::ExitCode;

/// Our own failure, as opposed to that of a command that we run.
const FAILURE: u8 = 125;

/// Gives any command, container or virtual machine a network that you can limit and inspect, without root.
#[derive(Parser)]
#[command(
    name = "weir",
    version,
    after_help = "Example:\n  weir run --rate 8mbit -- curl -O https://example.org/big.iso"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Options),
    Attach(attach::Options),
    Vm(vm::Options),
    Pasta(drop_in::pasta::Options),
    Passt(drop_in::passt::Options),
    Slirp4netns(drop_in::slirp4netns::Options),
    Links(links::Options),
    Vif(vif::Options),
    Nice(nice::Options),
    Ls(ls::Options),
    Flows(flows::Options),
    Capture(capture::Options),
    Divert(divert::Options),
    Viflet(viflet::Options),
    Service(service::Options),
    Mount(mount::Options),
    Script(script::Options),
    Inetd(inetd::Options),
    Hook(hook::Options),
    Top(top::Options),
    Stats(stats::Options),
    Log(log::Options),
    Profiles(profiles::Options),
    Serve(serve::Options),
    Reload(reload::Options),
    Stop(stop::Options),
    Upgrade(upgrade::Options),
    Doctor(doctor::Options),
    /// What Wireshark runs to list VIFs and to capture them
    #[command(hide = true)]
    Extcap(capture::extcap::Options),
    /// A server's first process, as `weir run` and `weir upgrade` start it
    #[command(hide = true)]
    Keeper {
        #[arg(long)]
        check: bool,
        #[arg(default_value = "")]
        socket: String,
    },
}

/// Building the parser of every subcommand would be a noticeable part of a guest's start.
fn parse() -> Result<Cli, clap::Error> {
    let words: Vec<_> = std::env::args_os().collect();
    let program = words.first().and_then(|word| Path::new(word).file_name());
    let named = |word: Option<&OsStr>| drop_in::NAMES.into_iter().find(|name| word == Some(name.as_ref()));
    let dropped_in = named(program)
        .map(|name| (name, name.into(), 1))
        .or_else(|| named(words.get(1).map(AsRef::as_ref)).map(|name| (name, format!("weir {name}"), 2)));
    let command = match (dropped_in, &words[..]) {
        (Some((name, usage, skipped)), _) => match name {
            "pasta" => Command::Pasta(parse_drop_in(name, usage, &words[skipped..])?),
            "passt" => Command::Passt(parse_drop_in(name, usage, &words[skipped..])?),
            _ => Command::Slirp4netns(parse_drop_in(name, usage, &words[skipped..])?),
        },
        (_, [_, first, socket]) if first == "keeper" && socket != "--check" => {
            Command::Keeper { check: false, socket: socket.to_string_lossy().into() }
        }
        (_, [_, first, rest @ ..]) if first == "run" => Command::Run(parse_alone("run", "weir run".into(), rest)?),
        _ => return Cli::try_parse(),
    };
    Ok(Cli { command })
}

fn parse_alone<T: Args>(name: &'static str, usage: String, words: &[OsString]) -> Result<T, clap::Error> {
    let parser = T::augment_args(clap::Command::new(name).bin_name(usage).no_binary_name(true));
    T::from_arg_matches(&parser.try_get_matches_from(words)?)
}

fn parse_drop_in<T: Args>(name: &'static str, usage: String, given: &[OsString]) -> Result<T, clap::Error> {
    let (parser, options) =
        (T::augment_args(clap::Command::new(name)), std::env::var_os("WEIR_OPTIONS").unwrap_or_default());
    let refusal = |why| clap::Error::raw(ErrorKind::ValueValidation, why);
    let words = drop_in::words::gather(&parser, options, given.into()).map_err(refusal)?;
    parse_alone(name, usage, &words).map_err(|error| {
        let counts = error.use_stderr() && words.len() > given.len();
        if counts { refusal(format!("{} (with the words of WEIR_OPTIONS)", one_line(error))) } else { error }
    })
}

/// A forked child must not unwind into its parent's code, and the keeper tells a fault by its signal.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

fn main() -> ExitCode {
    if cfg!(panic = "unwind") {
        abort_on_panic();
    }
    let cli = match parse() {
        Ok(cli) => cli,
        Err(error) if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { FAILURE } else { 0 });
        }
        Err(error) => {
            output::say(&one_line(error));
            return ExitCode::from(FAILURE);
        }
    };
    let failure =
        if matches!(cli.command, Command::Run(_) | Command::Attach(_) | Command::Vm(_)) { FAILURE } else { 1 };
    let done = |result: Result<(), String>| result.map(|()| 0);
    let result = match cli.command {
        Command::Run(options) => run::main(options),
        Command::Attach(options) => attach::main(&options),
        Command::Vm(options) => vm::main(&options),
        Command::Pasta(options) => drop_in::pasta::main(options),
        Command::Passt(options) => drop_in::passt::main(options),
        Command::Slirp4netns(options) => drop_in::slirp4netns::main(&options),
        Command::Links(options) => done(links::main(&options)),
        Command::Vif(options) => done(vif::main(&options)),
        Command::Nice(options) => done(nice::main(&options)),
        Command::Ls(options) => done(ls::main(&options)),
        Command::Flows(options) => done(flows::main(&options)),
        Command::Capture(options) => done(capture::main(&options)),
        Command::Extcap(options) => done(capture::extcap::main(&options)),
        Command::Divert(options) => done(divert::main(&options)),
        Command::Viflet(options) => done(viflet::main(&options)),
        Command::Service(options) => done(service::main(&options)),
        Command::Mount(options) => mount::main(&options),
        Command::Script(options) => script::main(&options),
        Command::Inetd(options) => inetd::main(&options),
        Command::Hook(options) => done(hook::main(&options)),
        Command::Top(options) => done(top::main(&options)),
        Command::Stats(options) => done(stats::main(&options)),
        Command::Log(options) => done(log::main(&options)),
        Command::Profiles(options) => done(profiles::main(&options)),
        Command::Serve(options) => serve::main(&options),
        Command::Reload(options) => done(reload::main(&options)),
        Command::Stop(_) => done(stop::main()),
        Command::Upgrade(options) => upgrade::main(&options),
        Command::Doctor(options) => doctor::main(&options),
        Command::Keeper { check: true, .. } => {
            done(netweir_server::keeper::check().and_then(|word| output::print(&format!("{word}\n"))))
        }
        Command::Keeper { socket, .. } => done(netweir_server::keeper::run(socket)),
    };
    ExitCode::from(result.unwrap_or_else(|message| {
        output::say(&message);
        failure
    }))
}

/// A mistake on the command line, with its fix, as one line like all our messages.
fn one_line(mut error: clap::Error) -> String {
    error.remove(ContextKind::Usage);
    // Its advice to write `--` before an unknown flag would run that flag as the command.
    error.remove(ContextKind::Suggested);
    let text = error.render().to_string();
    let paragraphs = text.split("\n\n").filter(|paragraph| !paragraph.starts_with("For more information"));
    let parts: Vec<_> =
        paragraphs.map(|paragraph| paragraph.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let message = parts.join("; ").trim_start_matches("error: ").replace("; tip: ", "; ");
    if error.get(ContextKind::InvalidArg).is_some_and(|word| output::is_a_block(&word.to_string())) {
        message + output::BLOCK_NEEDS_EQUALS
    } else if error.kind() == ErrorKind::ValueValidation {
        message
    } else {
        format!("{message}; see --help")
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    fn check(command: &clap::Command) {
        let example = command.get_after_help().is_some_and(|help| help.to_string().contains("Example"));
        assert!(command.is_hide_set() || (example && command.get_about().is_some()), "{}", command.get_name());
        command.get_subcommands().for_each(check);
    }

    #[test]
    fn every_command_has_help_with_an_example() {
        super::Cli::command().debug_assert();
        check(&super::Cli::command());
    }
}
