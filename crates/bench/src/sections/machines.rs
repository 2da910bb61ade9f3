//! The speed workloads in a machine without emulation: a namespace behind the lab's synthetic driver.

use super::Report;
use crate::contender::{Contender, Field};
use crate::options::Options;
use crate::race::{self, LOADS, Race, Target};
use anyhow::Result;
use serde_json::json;
use std::path::Path;
use std::process::Command;

const LEAST_SPEED: f64 = 1.2;
/// A name for each of a lab's machines.
pub const SOCKET: &str = "/tmp/machine-$$.sock";

/// Starts `server` in the background, with nothing of the agent's.
pub fn beside(server: &str, machine: &str) -> String {
    format!(r#"{server} </dev/null >/dev/null & exec {machine} "$@""#)
}

fn synthetic(dialect: &str) -> String {
    format!("synthetic {dialect} {SOCKET} online.sh eth0")
}

pub fn weir(weir: &Contender, dialect: &str, flags: &str) -> Contender {
    let server = format!("{} vm --one-off {flags} --{dialect} {SOCKET}", weir.weir_program().unwrap_or_default());
    weir.as_shell("vm", beside(&server, &synthetic(dialect)))
}

/// The passt beside each pasta, if it speaks this dialect.
pub fn passts(field: &Field, dialect: &str) -> Vec<Contender> {
    let flag = if dialect == "stream" { "" } else { "--vhost-user" };
    let passt = |pasta: &Contender| {
        let program = Path::new(pasta.pasta_program()?).with_file_name("passt");
        let help = Command::new(&program).arg("--help").output().ok()?;
        let server = format!("'{}' -qf1 --no-map-gw {flag} -s {SOCKET}", program.display());
        let speaks = String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains(flag);
        speaks.then(|| Contender::shell(pasta.label.replace("pasta", "passt"), beside(&server, &synthetic(dialect))))
    };
    field.peers.iter().filter_map(passt).collect()
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let mut report = Report { markdown: String::new(), json: json!({}) };
    for dialect in ["vhost-user", "stream"] {
        let mut peers = passts(field, dialect);
        let qemu = Contender::shell("QEMU user", format!(r#"exec {} "$@""#, synthetic("qemu-user")));
        peers.extend((!options.no_peers).then_some(qemu));
        let weirs: Vec<_> = field.weirs.iter().map(|build| weir(build, dialect, "")).collect();
        let (title, target) = (&format!("Machines on {dialect}"), |_| Some(Target::TimesBestPeer(LEAST_SPEED)));
        let part = race::run(&Race { title, peers: &peers, weirs: &weirs, workloads: &LOADS, target }, field, options)?;
        report.markdown += &part.markdown;
        report.json[dialect] = part.json;
    }
    Ok(report)
}
