//! The ways of passing traffic from the far host, through a port of the host, back to the far host.

use crate::agent::Request;
use crate::agent::link::Transport;
use crate::agent::programs::last_line;
use crate::contender::{Contender, Field};
use crate::options::Options;
use crate::sections::recovery::worker_pid;
use crate::session::Session;
use crate::testbed::{Testbed, bench_path, host_address, server_address, wildcard};
use crate::{clock, modules};
use anyhow::{Context, Result, ensure};
use netweir_lab::{PATIENCE, Process};
use serde::Serialize;
use std::process::Command;

const PORT: u16 = 9000;
/// The same in every run, since socat keeps to its first peer.
const SENDER_PORT: u16 = 9001;
/// What weir asks for.
pub const BUFFER_BYTES: usize = 1 << 20;
/// What socat reads at once from a connection, as `relay.c` does.
const CHUNK_BYTES: usize = 256 << 10;
const SETUP_LIMIT: f64 = 5.0;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Relay {
    Weir,
    Socat,
    Plain,
    Kernel,
}

/// How a relay is put under `SCHED_FIFO`, with its priority.
#[derive(Clone, Copy, PartialEq)]
pub enum RealTime {
    /// weir does it when given `--realtime`, and root's `chrt` does it for the others.
    Asked(u8),
    /// Root's `chrt` does it for all, since the lab's user may not ask.
    Given(u8),
}

/// A relay at work. Each has a lab to itself, since the kernel's connection tracking would burden the others.
pub struct Stand {
    pub testbed: Testbed,
    transport: Transport,
    _process: Option<Process>,
}

/// Two agents on the far host, of which the first reaches the second through the relay.
pub struct Ends {
    pub sender: Session,
    pub sink: Session,
}

impl Relay {
    pub fn label(self) -> &'static str {
        match self {
            Self::Weir => "weir",
            Self::Socat => "socat",
            Self::Plain => "C relay",
            Self::Kernel => "kernel",
        }
    }

    pub fn start(
        self,
        field: &Field,
        options: &Options,
        transport: Transport,
        real_time: Option<RealTime>,
    ) -> Result<Stand> {
        let testbed = Testbed::new(field)?;
        let (process, pid) = match self {
            Self::Weir => (None, Some(add_service(&testbed, &field.weirs[0], options, transport, real_time)?)),
            Self::Socat => spawn(&testbed, &socat(transport)).map(|(process, pid)| (Some(process), Some(pid)))?,
            Self::Plain => {
                spawn(&testbed, &compile(&testbed, transport)?).map(|(process, pid)| (Some(process), Some(pid)))?
            }
            Self::Kernel => translate(&testbed, transport).map(|()| (None, None))?,
        };
        if let (Some(pid), Some(real_time @ (RealTime::Asked(priority) | RealTime::Given(priority)))) = (pid, real_time)
        {
            if self != Self::Weir || real_time == RealTime::Given(priority) {
                as_root(&testbed, &format!("chrt -f -p {priority} {pid}"))?;
            }
            as_root(&testbed, &format!("chrt -p {pid} | grep -q SCHED_FIFO")).context("it is not under real time")?;
        }
        Ok(Stand { testbed, transport, _process: process })
    }
}

impl Stand {
    /// New ones for each run, so that it inherits no queue. With a priority, they are under `SCHED_FIFO`.
    pub fn ends(&self, priority: Option<u8>) -> Result<Ends> {
        let agent = || {
            let mut command = self.testbed.lab.far("chrt");
            command.args([if priority.is_some() { "-f" } else { "-o" }, &priority.unwrap_or(0).to_string()]);
            in_own_session(command)
        };
        let (mut sender, mut sink) = (agent()?, agent()?);
        let (address, server, until) = (server_address(), host_address(PORT), clock::now() + SETUP_LIMIT);
        match self.transport {
            Transport::Udp => {
                sink.tell(Request::Bind { address })?;
                sender.tell(Request::Aim { address: wildcard(SENDER_PORT), server })?;
            }
            Transport::Tcp => {
                sink.tell(Request::Listen { address })?;
                sender.ask::<usize>(Request::Connect { server, count: 1, until })?;
                sink.tell(Request::Accept { count: 1, until })?;
            }
        }
        Ok(Ends { sender, sink })
    }
}

/// Has a command such as `env` run an agent.
///
/// Where the kernel groups tasks by session, it shares the processor between sessions first. weir's server
/// has its own, so all that competes with it gets one too.
pub fn in_own_session(mut command: Command) -> Result<Session> {
    command.args(["setsid", &bench_path(), "agent"]);
    Session::start(command)
}

pub fn as_root(testbed: &Testbed, lines: &str) -> Result<()> {
    let outcome = Process::run(testbed.lab.host_root("sh").args(["-ec", lines]))?;
    ensure!(outcome.status.success(), "{}", last_line(&outcome.stderr));
    Ok(())
}

fn protocol(transport: Transport) -> &'static str {
    match transport {
        Transport::Udp => "udp",
        Transport::Tcp => "tcp",
    }
}

/// Gives the worker's pid.
fn add_service(
    testbed: &Testbed,
    weir: &Contender,
    options: &Options,
    transport: Transport,
    real_time: Option<RealTime>,
) -> Result<i32> {
    let file = match transport {
        Transport::Udp => "relay.wasm",
        Transport::Tcp => "forward.wasm",
    };
    let (module, to, protocol) = (modules::install(testbed, options, file)?, server_address(), protocol(transport));
    let mut line = format!("weir service add relay {module}:to={to} --{protocol} {PORT}");
    if let Some(RealTime::Asked(priority)) = real_time {
        line += &format!(" --realtime={priority}");
    }
    testbed.script(weir, &line)?;
    worker_pid(&mut testbed.guest(&Contender::native())?, weir.weir_program().context("it is not weir")?)
}

/// One way only, which is its fastest. `UDP4-RECV` is slower, and `UDP4` ends when a receiver does.
fn socat(transport: Transport) -> String {
    let (to, buffers) = (server_address(), format!("rcvbuf={BUFFER_BYTES},sndbuf={BUFFER_BYTES}"));
    match transport {
        Transport::Udp => format!("socat -u UDP4-LISTEN:{PORT},{buffers} UDP4-SENDTO:{to},{buffers}"),
        Transport::Tcp => {
            format!("socat -u -b {CHUNK_BYTES} TCP4-LISTEN:{PORT},fork,{buffers} TCP4:{to},nodelay,{buffers}")
        }
    }
}

/// Gives the command line.
fn compile(testbed: &Testbed, transport: Transport) -> Result<String> {
    std::fs::write(testbed.lab.path("relay.c"), include_str!("relay.c"))?;
    Process::run(testbed.lab.host("cc").args(["-O2", "-o", "relay", "relay.c"]))?.succeeded()?;
    let to = server_address();
    Ok(format!("./relay {} {PORT} {} {} {BUFFER_BYTES}", protocol(transport), to.ip(), to.port()))
}

/// Runs a relay as the ordinary user, in a session of its own, and gives its pid once it has its port.
fn spawn(testbed: &Testbed, line: &str) -> Result<(Process, i32)> {
    let mut process = Process::spawn(testbed.lab.host("setsid").args(["sh", "-c", &format!("echo $$; exec {line}")]))?;
    let pid = process.read_line(PATIENCE)?.parse()?;
    let deadline = clock::now() + SETUP_LIMIT;
    while as_root(testbed, &format!("ss -Hlntu sport = :{PORT} | grep -q .")).is_err() {
        ensure!(clock::now() < deadline, "the relay does not listen: {}", last_line(&process.stderr()));
        clock::sleep(0.01);
    }
    Ok((process, pid))
}

fn translate(testbed: &Testbed, transport: Transport) -> Result<()> {
    let (protocol, to) = (protocol(transport), server_address());
    let script = format!(
        "cd /proc/sys/net/ipv4
         echo 1 >ip_forward
         echo 0 | tee conf/all/send_redirects >conf/eth0/send_redirects
         nft 'table ip relay {{
             chain arriving {{ type nat hook prerouting priority dstnat; {protocol} dport {PORT} dnat to {to}; }}
             chain leaving {{ type nat hook postrouting priority srcnat; masquerade; }}
         }}'"
    );
    as_root(testbed, &script).context("cannot set up NAT; it needs nftables")
}
