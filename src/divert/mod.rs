//! `weir divert`: a VIF's packets pass through a program.

pub mod pcap;
mod relay;

use crate::capture::tap::{self, Tap};
use crate::{output, servers};
use netweir_control::protocol::Request;
use netweir_control::{Client, Filter};
use netweir_server::guests::command::describe;
use netweir_sys::Fd;
use netweir_sys::signal::{self, Set};
use relay::{End, Relay};
use rustix::event::PollFlags;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// Each way. What a slow program has not taken waits here, and the rest is dropped.
const RING_SIZE: usize = 8 << 20;
/// How long a program has to end once its input has.
const PATIENCE: Duration = Duration::from_secs(2);
const ENDINGS: [i32; 2] = [libc::SIGINT, libc::SIGTERM];

/// Send a VIF's packets through a program, which reads pcap and writes back what may go on
#[derive(clap::Args)]
#[command(after_help = "\
Ctrl-C lifts the diversion. If the program or weir dies, the packets are dropped until --lift.

Examples:
  weir divert /tests --match 'udp port 53' -- ./mangle.py
  weir divert curl -- tee seen.pcap
  weir divert /tests --lift")]
pub struct Options {
    /// /a/b on the shared server, NAME:/a/b on a guest's private one, or that guest's name or pid
    vif: String,
    /// Only what this tcpdump expression, or a program from `tcpdump -ddd`, matches
    #[arg(long = "match", value_name = "EXPR")]
    matching: Option<String>,
    /// End the VIF's diversion, so that its packets pass again
    #[arg(long, conflicts_with_all = ["matching", "command"])]
    lift: bool,
    /// The program and its arguments
    #[arg(value_name = "CMD", required_unless_present = "lift", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(options: &Options) -> Result<(), String> {
    let filter = options.matching.as_deref().map(Filter::parse).transpose()?;
    if filter.as_ref().is_some_and(|filter| filter.program.is_empty()) {
        return Err("--match none would divert nothing; leave it out to divert everything, or use --lift".into());
    }
    let vif = servers::guest_name(&options.vif).map_or(options.vif.clone(), |name| format!("{name}:/"));
    let (server, path) = servers::locate(&vif)?;
    let Some((name, arguments)) = options.command.split_first() else { return lift(&server.client, path) };

    // The program comes first, so that a wrong name cuts nothing off, and it inherits no blocked signal.
    signal::ignore(libc::SIGCHLD, false);
    let (mut program, pipes) = Program::start(name, arguments)?;
    let awaited = Set::of(&[&ENDINGS[..], &[libc::SIGCHLD]].concat());
    awaited.block_only();
    let signals = awaited.descriptor().map_err(|errno| format!("cannot await signals: {}", describe(errno)))?;
    let (way_back, file) = tap::ring(RING_SIZE)?;
    let tap = Tap::open(&server.client, Request::Divert { path: path.clone(), filter }, RING_SIZE, Some(file))?;
    output::say(&format!("diverting {}", tap.path));

    let mut relay = Relay::new(tap, way_back, pipes);
    let (end, mut is_told_to_end) = loop {
        let end = relay.run(signals);
        let is_told_to_end = is_told_to_end();
        Set::of(&[libc::SIGCHLD]).take(false);
        if is_told_to_end || !matches!(end, End::Signal) || program.has_ended() {
            break (end, is_told_to_end);
        }
    };
    let is_ours = relay.tap.is_open();
    if is_told_to_end {
        let lifted = if is_ours { lift(&server.client, path) } else { Ok(()) };
        program.finish(relay.close());
        return lifted;
    }
    let status = program.finish(relay.close());
    // Ctrl-C reaches the program too, and may end it first.
    is_told_to_end = self::is_told_to_end();
    let cause = match (end, status) {
        _ if !is_ours => {
            output::say(&format!("the diversion of {vif} has ended"));
            return Ok(());
        }
        _ if is_told_to_end => return lift(&server.client, path),
        (End::Garbled(what), _) => format!("wrote {what}"),
        (_, Some(status)) => format!("ended ({status})"),
        (_, None) => "closed its input or output".into(),
    };
    Err(format!("{} {cause}; the diverted packets are dropped until `weir divert {vif} --lift`", name.display()))
}

fn is_told_to_end() -> bool {
    Set::of(&ENDINGS).take(false).is_some()
}

fn lift(client: &Client, path: String) -> Result<(), String> {
    servers::change(client, Request::Undivert { path })
}

/// If this is dropped, it is killed.
struct Program(Child);

impl Program {
    /// Also returns its input and its output, which do not block.
    fn start(name: &OsString, arguments: &[OsString]) -> Result<(Program, [OwnedFd; 2]), String> {
        let failed = |cause| {
            format!("cannot run {}: {cause}; check its name and PATH, and that it is executable", name.display())
        };
        let child = Command::new(name).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut program = Program(child.map_err(|error| failed(describe(error)))?);
        let (input, output) =
            program.0.stdin.take().zip(program.0.stdout.take()).ok_or_else(|| failed("no pipes".into()))?;
        let pipes: [OwnedFd; 2] = [input.into(), output.into()];
        for pipe in &pipes {
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, relay::BATCH);
            rustix::io::ioctl_fionbio(pipe, true).map_err(|errno| failed(describe(errno)))?;
        }
        Ok((program, pipes))
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    /// Discards what it still writes, so that it can end by itself. `None` if it had to be killed.
    fn finish(mut self, output: OwnedFd) -> Option<ExitStatus> {
        let (deadline, mut output) = (Instant::now() + PATIENCE, Some(Fd::of(&output)));
        while !self.has_ended() && Instant::now() < deadline {
            if tap::wait([(output, PollFlags::IN)], 5) == [true] {
                output = output.filter(|pipe| pipe.read(&mut [0; 1 << 16]) != Ok(0));
            }
        }
        self.0.try_wait().ok().flatten()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
