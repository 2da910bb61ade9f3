//! The workloads of the speed and remedies sections, and one run of one.

use crate::agent::Request;
use crate::agent::processes::cpu_between;
use crate::agent::services::{PAGE_PATH, Service};
use crate::contender::Contender;
use crate::session::Session;
use crate::stats::Summary;
use crate::testbed::Testbed;
use crate::tools::{self, Reading};
use crate::{clock, machine};
use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use std::net::SocketAddr;

/// How long a load program may overrun before it counts as stalled. sockperf alone rests for 2 s.
const GRACE: f64 = 4.0;
const TRICKLE_PER_SECOND: u32 = 100;
/// Time for the kernel to free namespaces, which it does in the background.
const SETTLE: f64 = 0.15;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    TcpUp,
    TcpDown,
    Udp,
    UdpDown,
    RoundTrip,
    HttpKept,
    HttpFresh,
    Trickle,
    Start,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    /// In the unit that [`Workload::title`] gives.
    pub value: f64,
    /// In the unit that [`Workload::cpu_title`] gives.
    pub cpu: f64,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Finished(Sample),
    Stalled,
    Failed(String),
}

impl Workload {
    pub fn title(self) -> &'static str {
        match self {
            Self::TcpUp => "TCP up, Gbit/s",
            Self::TcpDown => "TCP down, Gbit/s",
            Self::Udp => "UDP of 1400 bytes up, Gbit/s received",
            Self::UdpDown => "UDP of 1400 bytes down, Gbit/s received",
            Self::RoundTrip => "TCP round trip, µs",
            Self::HttpKept => "HTTP, 32 kept connections, kreq/s",
            Self::HttpFresh => "HTTP, a connection a request, kreq/s",
            Self::Trickle => "CPU at 100 requests a second, % of a core",
            Self::Start => "start and run `true`, ms",
        }
    }

    /// The title without its unit.
    pub fn name(self) -> &'static str {
        self.title().rsplit_once(", ").map_or(self.title(), |(name, _)| name)
    }

    pub fn cpu_title(self) -> &'static str {
        match self {
            Self::TcpUp => "TCP up, ms a GB",
            Self::TcpDown => "TCP down, ms a GB",
            Self::Udp => "UDP up, ms a GB received",
            Self::UdpDown => "UDP down, ms a GB received",
            Self::RoundTrip => "TCP round trip, µs each",
            Self::HttpKept => "HTTP, kept connections, µs a request",
            Self::HttpFresh => "HTTP, a connection a request, µs each",
            Self::Trickle => "100 requests a second, µs a request",
            Self::Start => "start and run `true`, ms each",
        }
    }

    pub fn lower_is_better(self) -> bool {
        matches!(self, Self::RoundTrip | Self::Trickle | Self::Start)
    }

    /// How many of the unit in [`Self::cpu_title`] make a second.
    fn cpu_scale(self) -> f64 {
        match self {
            Self::TcpUp | Self::TcpDown | Self::Udp | Self::UdpDown | Self::Start => 1e3,
            Self::RoundTrip | Self::HttpKept | Self::HttpFresh | Self::Trickle => 1e6,
        }
    }

    pub fn run(self, testbed: &mut Testbed, contender: &Contender, seconds: u32) -> Outcome {
        // The previous lab's clean-up is not this contender's cost.
        clock::sleep(SETTLE);
        let mut load = |tool: Tool, flags| {
            let mut guest = testbed.guest(contender)?;
            tool.read(flags, testbed, &mut guest, seconds)
        };
        let spent = match self {
            Self::TcpUp => load(Tool::Iperf3, &[]),
            Self::TcpDown => load(Tool::Iperf3, &["-R"]),
            Self::Udp => load(Tool::Iperf3, &["-u", "-b0", "-l1400"]),
            Self::UdpDown => load(Tool::Iperf3, &["-u", "-b0", "-l1400", "-R"]),
            Self::RoundTrip => load(Tool::Sockperf, &[]),
            Self::HttpKept => load(Tool::Wrk, &[]),
            Self::HttpFresh => load(Tool::Wrk, &["-H", "Connection: close"]),
            Self::Trickle => trickle(testbed, contender, seconds).map(Some),
            Self::Start => starts(testbed, contender, seconds).map(Some),
        };
        match spent {
            Ok(Some(Spent { reading, cpu_seconds })) => {
                Outcome::Finished(Sample { value: reading.value, cpu: cpu_seconds * self.cpu_scale() / reading.work })
            }
            Ok(None) => Outcome::Stalled,
            Err(error) => Outcome::Failed(format!("{error:#}")),
        }
    }
}

pub struct Spent {
    pub reading: Reading,
    cpu_seconds: f64,
}

/// A load program for the guest.
#[derive(Clone, Copy)]
pub enum Tool {
    Iperf3,
    Sockperf,
    Wrk,
}

impl Tool {
    fn service(self) -> Service {
        match self {
            Self::Iperf3 => Service::Iperf3,
            Self::Sockperf => Service::Sockperf,
            Self::Wrk => Service::Nginx,
        }
    }

    fn command(self, server: SocketAddr, seconds: u32) -> String {
        let (ip, port) = (server.ip(), server.port());
        match self {
            Self::Iperf3 => format!("iperf3 -c {ip} -p {port} -t {seconds} -i 0.1 --json"),
            Self::Sockperf => {
                format!("sockperf ping-pong --tcp -i {ip} -p {port} -t {seconds} --full-rtt")
            }
            Self::Wrk => format!("wrk -t 1 -c 32 -d {seconds} http://{server}{PAGE_PATH}"),
        }
    }

    fn parse(self, output: &str) -> Result<Option<Reading>> {
        match self {
            Self::Iperf3 => tools::iperf3(output),
            Self::Sockperf => tools::sockperf(output).map(Some),
            Self::Wrk => tools::wrk(output).map(Some),
        }
    }

    /// Nothing if it stalled.
    pub fn read(
        self,
        flags: &[&str],
        testbed: &mut Testbed,
        guest: &mut Session,
        seconds: u32,
    ) -> Result<Option<Spent>> {
        let command = self.command(testbed.serve(self.service())?, seconds);
        let argv = command.split(' ').chain(flags.iter().copied()).map(String::from).collect();
        let before = machine::busy_seconds()?;
        let output: Option<String> = guest.ask(Request::Run { argv, limit: f64::from(seconds) + GRACE })?;
        let cpu_seconds = machine::busy_seconds()? - before;
        let reading = output.map_or(Ok(None), |output| self.parse(&output))?;
        Ok(reading.map(|reading| Spent { reading, cpu_seconds }))
    }
}

/// Thousands of HTTP connections a second, for one second.
pub fn connection_rate(guest: &mut Session, server: SocketAddr) -> Result<f64> {
    let command = Tool::Wrk.command(server, 1);
    let argv = command.split(' ').chain(["-H", "Connection: close"]).map(String::from).collect();
    let output: Option<String> = guest.ask(Request::Run { argv, limit: 1.0 + GRACE })?;
    Ok(tools::wrk(&output.context("wrk stalled")?)?.value)
}

/// Ticks are too coarse for so light a load, so this counts the run time of the lab's processes:
/// client, contender and server.
fn trickle(testbed: &mut Testbed, contender: &Contender, seconds: u32) -> Result<Spent> {
    let server = testbed.serve(Service::Nginx)?;
    let mut guest = testbed.guest(contender)?;
    let count = TRICKLE_PER_SECOND * seconds;
    clock::sleep(SETTLE);
    let (before, start) = (testbed.processes()?, clock::now());
    guest.tell(Request::Trickle { server, per_second: TRICKLE_PER_SECOND, count })?;
    let elapsed = clock::now() - start;
    let cpu_seconds = cpu_between(&before, &testbed.processes()?);
    Ok(Spent { reading: Reading { value: 100.0 * cpu_seconds / elapsed, work: count.into() }, cpu_seconds })
}

/// Timed from inside the lab, so that entering it is not in the figure.
fn starts(testbed: &mut Testbed, contender: &Contender, seconds: u32) -> Result<Spent> {
    let mut user = testbed.guest(&Contender::native())?;
    let (argv, env) = (contender.wrap(&["true"]), contender.env.clone());
    let before = machine::busy_seconds()?;
    let times: Vec<f64> = user.ask(Request::TimeStarts { argv, env, seconds: f64::from(seconds) / 2.0 })?;
    clock::sleep(SETTLE);
    let cpu_seconds = machine::busy_seconds()? - before;
    let work = times.len() as f64;
    let value = Summary::of(times).context("nothing was started")?.median * 1e3;
    Ok(Spent { reading: Reading { value, work }, cpu_seconds })
}
