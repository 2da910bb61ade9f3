//! `weir script`: policy in JavaScript. `prelude.js` has the objects that a script sees, and `weir.d.ts` their types.

mod engine;
mod etcd;
mod host;
mod tuples;

use crate::capture::tap;
use crate::output;
use engine::{Caps, Engine};
use host::Host;
use netweir_control::{limits, text, values};
use netweir_server::guests::command::describe;
use netweir_sys::signal::{self, Set};
use rustix::event::PollFlags;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;
use tuples::Tuples;

const MEGABYTES: u64 = 4;
const LEAST_MEMORY: u64 = 1 << 20;

/// Run a policy that is written in JavaScript, on one host or as one of a fleet
#[derive(clap::Args)]
#[command(after_help = "\
It runs until it is interrupted, or has no timer and no listener left. What it has set stays.

Examples:
  weir script night.js /bulk 2mbit
  weir script --etcd etcd1:2379,etcd2:2379 even.js /backup 100mbit
  weir script --types > weir.d.ts")]
pub struct Options {
    /// The VIF that is `weir.root`; NAME:/ is a guest's private server [default: /]
    #[arg(long, value_name = "PATH")]
    vif: Option<String>,
    /// The processor time that the script's start, and each callback, may take
    #[arg(long, value_name = "T", default_value = "1s", value_parser = time)]
    max_time: Duration,
    /// The memory that the script may have
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = memory)]
    max_memory: u64,
    /// Share tuples through etcd. ETCDCTL_CACERT, _CERT, _KEY and _USER work as for etcdctl
    #[arg(long, value_name = "URL[,URL...]", value_parser = etcd::endpoints, help_heading = "Fleet")]
    etcd: Option<etcd::Endpoints>,
    /// This script's name in tuples [default: the host's name and a random number]
    #[arg(long, value_name = "NAME", value_parser = tuples::name, help_heading = "Fleet")]
    member: Option<String>,
    /// How long after its death the others still count this script
    #[arg(long, value_name = "T", default_value = "10s", value_parser = lease, requires = "etcd", help_heading = "Fleet")]
    lease: Duration,
    /// Print the TypeScript declarations
    #[arg(long, exclusive = true)]
    types: bool,
    /// The script, and the words that it finds in `weir.args`
    #[arg(value_name = "FILE.js", required_unless_present = "types", trailing_var_arg = true)]
    script: Vec<String>,
}

fn time(text: &str) -> Result<Duration, String> {
    let time = Some(values::time(text)?).filter(|&micros| micros >= 1000);
    time.map(Duration::from_micros).ok_or("write a time from 1ms to 60s".into())
}

fn lease(text: &str) -> Result<Duration, String> {
    let time = Some(time(text)?).filter(|time| time.as_secs() >= 2 && time.subsec_nanos() == 0);
    time.ok_or("write whole seconds, from 2s to 60s".into())
}

fn memory(text: &str) -> Result<u64, String> {
    Some(limits::size(text)?).filter(|&size| size >= LEAST_MEMORY).ok_or("a script needs 1MiB at least".into())
}

pub fn main(options: &Options) -> Result<u8, String> {
    let Some((file, arguments)) = options.script.split_first() else {
        return output::print(include_str!("weir.d.ts")).map(|()| 0);
    };
    let path = PathBuf::from(file);
    let source =
        text::read(&path, MEGABYTES).map_err(|error| format!("cannot read the script {file}: {}", describe(error)))?;
    // Before there are threads, which inherit it.
    let endings = Set::of(&[libc::SIGINT, libc::SIGTERM]);
    endings.block_only();
    let signals = endings.descriptor().map_err(|errno| format!("cannot await signals: {}", describe(errno)))?;
    let tuples = Tuples::open(options.member.clone(), options.etcd.clone().map(|etcd| (etcd, options.lease)))?;
    let host = Rc::new(Host::new(options.vif.clone(), path.parent().unwrap_or(&path).into(), arguments.into(), tuples));

    let engine = Engine::new(Rc::clone(&host), file, Caps { time: options.max_time, memory: options.max_memory })?;
    let mut outcome = engine.start(&source);
    while outcome.is_ok() && host.status().is_none() && signal::next(signals).is_none() {
        outcome = host.news().and_then(|news| engine.step(&news)).map(|due| match due {
            Some(wait) => {
                let sources = [signals, host.tuples.bell()].map(|fd| (Some(fd), PollFlags::IN));
                tap::wait(sources, wait.min(host.patience()));
            }
            None => host.end(0),
        });
    }
    host.tuples.leave();
    host.status().map_or(outcome.map(|()| 0), Ok)
}
