//! `--summary` and `--report`.

use crate::output;
use netweir_control::Rule;
use netweir_control::protocol::{Host, Refusal, Request, Traffic};
use netweir_server::Running;
use netweir_server::guests::command::describe;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const FORMAT_VERSION: u32 = 1;
/// How long we wait for the command's last bytes to leave, so that they are counted.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_SUMMARY: usize = 50;

/// Where the report goes. It is opened before the command starts, and emptied only when
/// there is a report to put in it.
pub struct Destination {
    path: PathBuf,
    file: File,
    created: bool,
}

fn failed(path: &Path, error: std::io::Error) -> String {
    format!("cannot write the report {}: {}; name a file that you can write", path.display(), describe(error))
}

pub fn is_a_descriptor(path: &Path) -> bool {
    path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd") || path.to_string_lossy().starts_with("/dev/std")
}

/// Opened again, it would have an offset of its own, and might belong to another user.
pub fn standard_stream(path: &Path) -> Option<std::io::Result<File>> {
    let copy = match path.to_str()? {
        "/dev/stdout" | "/dev/fd/1" => std::io::stdout().as_fd().try_clone_to_owned(),
        "/dev/stderr" | "/dev/fd/2" => std::io::stderr().as_fd().try_clone_to_owned(),
        _ => return None,
    };
    Some(copy.map(File::from))
}

impl Destination {
    pub fn check(path: &Path) -> Result<Destination, String> {
        if path == Path::new("-") {
            return Err("--report -: standard output is the command's; name a file, or /dev/stderr".into());
        }
        let created = !path.exists();
        let file = standard_stream(path)
            .unwrap_or_else(|| File::options().append(true).create(true).open(path))
            .map_err(|error| failed(path, error))?;
        Ok(Destination { path: path.into(), file, created })
    }

    fn write(mut self, text: &str) -> Result<(), String> {
        self.created = false;
        // A stream, such as /dev/stderr, keeps what the command wrote to it.
        if !is_a_descriptor(&self.path) {
            let _ = self.file.set_len(0);
        }
        let written = match self.file.metadata() {
            // The command has removed or replaced the file.
            Ok(data) if data.is_file() && std::os::unix::fs::MetadataExt::nlink(&data) == 0 => {
                std::fs::write(&self.path, text)
            }
            _ => self.file.write_all(text.as_bytes()),
        };
        written.map_err(|error| failed(&self.path, error))
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if self.created {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// All that the command did, once its last bytes have left.
pub fn gather(server: &Running, exit: i32) -> Result<Traffic, String> {
    let started = Instant::now();
    loop {
        let traffic: Traffic = server
            .client
            .ask(Request::Traffic { guest: Some(server.joined.guest.id) })
            .map_err(|error| format!("cannot report on the command, which exited with {exit}: {error}"))?;
        if !traffic.draining || started.elapsed() > PATIENCE {
            return Ok(traffic);
        }
        std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}

pub fn deliver(traffic: &Traffic, exit: i32, summary: bool, report: Option<Destination>) -> Result<(), String> {
    if summary {
        let _ = std::io::stderr().write_all(summarise(traffic).as_bytes());
    }
    let Traffic { hosts, refusals, draining, .. } = traffic;
    let json = serde_json::json!({ "version": FORMAT_VERSION, "exit": exit, "hosts": hosts, "refusals": refusals, "draining": draining });
    report.map_or(Ok(()), |report| report.write(&output::json(&json)))
}

fn summarise(traffic: &Traffic) -> String {
    let total = |pick: fn(&Host) -> u64| output::size(traffic.hosts.iter().map(pick).sum());
    let more = if traffic.draining { ", and more is still leaving" } else { "" };
    let mut text =
        format!("weir: sent {} and received {}{more}\n", total(|host| host.up_bytes), total(|host| host.down_bytes));
    if !traffic.hosts.is_empty() {
        let row = |host: &Host| {
            let port = format!("{}{}", if host.inbound { "in " } else { "" }, host.port);
            let address = host.address.map(|address| address.to_string()).filter(|address| *address != host.host);
            let name = address.map_or(host.host.clone(), |address| format!("{} ({address})", host.host));
            vec![name, port, host.protocol.to_string(), output::size(host.up_bytes), output::size(host.down_bytes)]
        };
        text += &output::table(
            &["HOST", ">PORT", "PROTOCOL", ">UP", ">DOWN"],
            traffic.hosts.iter().take(LONGEST_SUMMARY).map(row),
        );
    }
    if traffic.hosts.len() > LONGEST_SUMMARY {
        text += &format!("and {} more, which --report lists\n", traffic.hosts.len() - LONGEST_SUMMARY);
    }
    if !traffic.refusals.is_empty() {
        let row = |refusal: &Refusal| {
            vec![
                refusal.host.clone(),
                if refusal.lookup { "-".into() } else { refusal.port.to_string() },
                if refusal.lookup { "lookup".into() } else { refusal.protocol.to_string() },
                refusal.reason.clone(),
                refusal.count.to_string(),
                refusal.rule.as_ref().filter(|_| refusal.fails).map(Rule::to_string).unwrap_or_default(),
            ]
        };
        text += &output::table(
            &["REFUSED", ">PORT", "PROTOCOL", "REASON", ">COUNT", "ALLOW"],
            traffic.refusals.iter().take(LONGEST_SUMMARY).map(row),
        );
    }
    if traffic.refusals.len() > LONGEST_SUMMARY {
        text += &format!("and {} more, which --report lists\n", traffic.refusals.len() - LONGEST_SUMMARY);
    }
    text
}
