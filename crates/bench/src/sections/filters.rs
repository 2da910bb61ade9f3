//! Compiled filters beside libpcap's interpreter, and the time that it takes to load one.

use super::Report;
use crate::agent::Request;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::findings::Findings;
use crate::markdown::{figure, spread};
use crate::options::Options;
use crate::stats::Summary;
use crate::testbed::Testbed;
use crate::verdict::Verdict;
use anyhow::{Context, Error, Result, ensure};
use netweir_control::protocol::{Request as Call, VifChange};
use netweir_control::{Filter, Policy, Way};
use netweir_sandbox::{Instruction, Program};
use netweir_sys::Fd;
use netweir_sys::pcap::Library;
use netweir_sys::pool::Pool;
use netweir_wire::{Device, Ip, OFFLOAD_HEADER, TCP, UDP, build};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use std::ffi::CString;
use std::hint::black_box;
use std::net::IpAddr;

const LEAST_SPEED: f64 = 3.0;
const PASSES: u32 = 10_000;
const TURNS: u16 = 3;
const LOADS: u32 = 20;

#[derive(Serialize)]
struct Figures {
    instructions: usize,
    /// Nanoseconds a packet.
    libpcap_ns: f64,
    compiled_ns: f64,
    speed: Summary,
    /// Against libpcap with its optimiser on.
    speed_over_optimised: Summary,
    load_ms: f64,
}

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&[
        "filter",
        "instructions",
        "libpcap, ns",
        "compiled, ns",
        "times as fast",
        "against its optimiser",
        "load, ms",
    ]);
    let hosts: Vec<_> = (1..=20).map(|host| format!("host 198.51.100.{host}")).collect();
    for (name, expression) in [
        ("`tcp port 443`", "tcp port 443"),
        ("`udp port 53 or tcp port 80 or tcp port 443`", "udp port 53 or tcp port 80 or tcp port 443"),
        ("HTTP requests, by their first bytes", "tcp dst port 80 and tcp[(tcp[12] & 0xf0) >> 2:4] = 0x47455420"),
        ("20 hosts", &hosts.join(" or ")),
    ] {
        findings.add(&[name], measure(field, options, expression), |figures| {
            let Figures { instructions, libpcap_ns, compiled_ns, speed, speed_over_optimised, load_ms } = *figures;
            let times =
                [figure(libpcap_ns), figure(compiled_ns), spread(speed), spread(speed_over_optimised), figure(load_ms)];
            (
                [instructions.to_string()].into_iter().chain(times).collect(),
                Some(Verdict::of_bound(speed.median >= LEAST_SPEED)),
            )
        });
    }
    let method = format!(
        "The time for one packet, of a mix of TCP and UDP over IPv4 and IPv6, as the worker calls a filter and as `bpf_filter` runs\n\
         the same program. The target is {LEAST_SPEED} times as fast. The next column lets libpcap optimise its program, as tcpdump does.\n\
         Loading is a `set_vif` call with the program, until it is in force in one direction."
    );
    findings.report("Filters", &method)
}

fn frames() -> Result<Vec<Vec<u8>>> {
    let mut frames = Vec::new();
    for [guest, peer] in
        [["192.0.2.1", "198.51.100.15"], ["192.0.2.1", "203.0.113.1"], ["2001:db8:1::1", "2001:db8:2::7"]]
    {
        let (guest, peer): (IpAddr, IpAddr) = (guest.parse()?, peer.parse()?);
        for (protocol, port) in [(TCP, 443), (TCP, 80), (TCP, 22), (UDP, 53)] {
            for (ip, from, to) in
                [(Ip::new(guest, peer, protocol), 40_000, port), (Ip::new(peer, guest, protocol), port, 40_000)]
            {
                let header = if protocol == TCP { build::reset(from, to, 1) } else { build::udp(from, to, b"") };
                let built = build::frames(Device::Link, &ip, [&header[..], b"GET / HTTP/1.1\r\n"].concat(), 0);
                frames.extend(built.into_iter().map(|frame| frame[OFFLOAD_HEADER..].to_vec()));
            }
        }
    }
    Ok(frames)
}

/// The nanoseconds for one packet, and how many passed.
fn time(frames: &[Vec<u8>], mut filter: impl FnMut(&[u8]) -> u32) -> (f64, usize) {
    let start = clock::now();
    let passed = (0..PASSES).map(|_| black_box(frames).iter().filter(|frame| filter(frame) != 0).count()).sum();
    ((clock::now() - start) * 1e9 / f64::from(PASSES) / frames.len() as f64, passed)
}

fn measure(field: &Field, options: &Options, expression: &str) -> Result<Figures> {
    let instructions = netweir_sandbox::source::parse(expression).map_err(Error::msg)?;
    let library = Library::load().context("libpcap is not installed")?;
    let optimised = library.compile(&CString::new(expression)?, true).map_err(Error::msg)?;
    let [plain, optimised] =
        [&instructions, &optimised].map(|program| library.interpreter(program).context("libpcap refuses it"));
    let (plain, optimised) = (plain?, optimised?);
    let image = Program::new(&instructions).and_then(|program| program.image()).map_err(Error::msg)?;
    let file = memfd_create("pool", MemfdFlags::CLOEXEC)?;
    rustix::io::write(&file, &image)?;
    let (pool, frames, mut scratch) = (Pool::map(Fd::of(&file))?, frames()?, [0; 16]);

    let mut turns = Vec::new();
    for _ in 0..options.rounds * TURNS {
        let ours = time(&frames, |frame| netweir_sandbox::run(&pool, 0, image.len(), frame, &mut scratch));
        let all = [ours, time(&frames, &plain), time(&frames, &optimised)];
        ensure!(all.iter().all(|&(_, passed)| passed == ours.1 && passed > 0), "the verdicts differ");
        turns.push(all.map(|(nanoseconds, _)| nanoseconds));
    }
    let summary = |pick: fn(&[f64; 3]) -> f64| Summary::of(turns.iter().map(pick)).context("nothing was timed");
    Ok(Figures {
        instructions: instructions.len(),
        libpcap_ns: summary(|turn| turn[1])?.median,
        compiled_ns: summary(|turn| turn[0])?.median,
        speed: summary(|turn| turn[1] / turn[0])?,
        speed_over_optimised: summary(|turn| turn[2] / turn[0])?,
        load_ms: load(field, &instructions)? * 1e3,
    })
}

/// In seconds. Each call's program differs, by an instruction that is never reached.
fn load(field: &Field, instructions: &[Instruction]) -> Result<f64> {
    let testbed = Testbed::new(field)?;
    testbed.script(&field.weirs[0], "weir vif add /a")?;
    let call = |number| {
        let filter = Filter { text: "filter".into(), program: [instructions, &[(6, 0, 0, number)]].concat() };
        let policy = Policy { up: Way { filter: Some(filter), ..Way::default() }, ..Policy::default() };
        Call::SetVif(VifChange { path: "/a".into(), policy, ..VifChange::default() })
    };
    let mut user = testbed.guest(&Contender::native())?;
    let times: Vec<f64> = user.ask(Request::Control { calls: (0..LOADS).map(call).collect() })?;
    Ok(Summary::of(times).context("no call was made")?.median)
}
