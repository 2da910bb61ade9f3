//! `--path sockets` against native networking.

use super::Report;
use crate::agent::Request;
use crate::agent::link::Direction;
use crate::agent::services::{FILE_BYTES, FILE_PATH, Service};
use crate::contender::{Contender, Field};
use crate::duel::{self, TCP_WORKLOADS, TURN, Turn};
use crate::findings::Findings;
use crate::options::Options;
use crate::testbed::{Testbed, host_address, wildcard};
use crate::transfer::Transfer;
use crate::workload::Workload;
use crate::{clock, machine};
use anyhow::{Context, Result};

const LEAST_SPEED: f64 = 0.97;
const LEAST_FRESH_SPEED: f64 = 0.7;
const MOST_ROUND_TRIP: f64 = 1.03;
/// Long enough for the kernel's ticks.
const CPU_TURN: f64 = 0.3;
const RSYNC_LIMIT: f64 = 30.0;

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["workload", "path", "native", "weir", "speed", "noise", "target"]);
    let (frames, sockets) = (field.weirs[0].clone(), field.weirs[0].with("--path sockets"));
    let sides = |weir: &Contender| [Contender::native(), Contender::native(), weir.clone()];

    for (name, direction) in TCP_WORKLOADS {
        let least = if direction.is_some() { LEAST_SPEED } else { 1.0 / MOST_ROUND_TRIP };
        let duel = Testbed::new(field)
            .and_then(|mut testbed| duel::of_tcp(&mut testbed, &sides(&sockets), direction, 0.0, options));
        findings.add(&[name, "sockets"], duel, |duel| duel.judge_speed(Some(least)));
    }
    let turns = duel::turns(options);
    for (workload, kept, least) in
        [(Workload::HttpKept, true, LEAST_SPEED), (Workload::HttpFresh, false, LEAST_FRESH_SPEED)]
    {
        let duel = duel::of_turns(field, options, &sides(&sockets), turns, |testbed, side, _| {
            let (mut far, server) = testbed.another_far()?;
            far.tell(Request::Serve { service: Service::Nginx, address: server })?;
            Ok(duel::of_pages(testbed.guest(side)?, server, kept, vec![far]))
        });
        findings.add(&[workload.title(), "sockets"], duel.and_then(|rounds| rounds.duel(false)), |duel| {
            duel.judge_speed(Some(least))
        });
    }
    let duel = duel::of_turns(field, options, &sides(&sockets), turns, sendfile).and_then(|rounds| rounds.duel(false));
    findings.add(&["a file from nginx, Gbit/s", "sockets"], duel, |duel| duel.judge_speed(Some(LEAST_SPEED)));

    for (path, weir) in [("sockets", &sockets), ("frames", &frames)] {
        let duel = duel::of_turns(field, options, &sides(weir), 1, rsync).and_then(|rounds| rounds.duel(false));
        findings.add(&["a file from rsync, Gbit/s", path], duel, |duel| duel.judge_speed(None));
        for direction in Direction::BOTH {
            let rounds =
                duel::of_turns(field, options, &sides(weir), 1, |testbed, side, _| cpu(testbed, side, direction));
            let name = format!("CPU for TCP {}, ms a GB", direction.name());
            findings.add(&[&name, path], rounds.and_then(|rounds| rounds.duel(true)), |duel| duel.judge_speed(None));
        }
    }
    let method = format!(
        "A guest and two native programs take turns of {TURN} s, in {} rounds with new ones. Speed is the median of each round's\n\
         ratio to native, and above 1 is better, also for times. Noise is how far the two native programs differ.\n\
         nginx and rsync's daemon run in the guest, and serve {} MiB to the far host; nginx uses sendfile.\n\
         CPU is the whole machine's, with both ends of the connection, over {CPU_TURN} s.",
        options.rounds,
        FILE_BYTES >> 20
    );
    findings.report("Sockets", &method)
}

fn sendfile(testbed: &mut Testbed, side: &Contender, port: u16) -> Result<Turn> {
    let (mut guest, (mut far, _)) = (testbed.guest(side)?, testbed.another_far()?);
    guest.tell(Request::Serve { service: Service::Files, address: wildcard(port) })?;
    Ok(Box::new(move || {
        let _serving = &guest;
        Ok(duel::fetch(&mut far, host_address(port), FILE_PATH, 1, true)?.bytes * 8.0 / 1e9)
    }))
}

fn rsync(testbed: &mut Testbed, side: &Contender, port: u16) -> Result<Turn> {
    let (mut guest, (mut far, _)) = (testbed.guest(side)?, testbed.another_far()?);
    guest.tell(Request::Serve { service: Service::Rsync, address: wildcard(port) })?;
    let command = format!("rsync --whole-file rsync://{}/site{FILE_PATH} copy{port}", host_address(port));
    Ok(Box::new(move || {
        let (_serving, start) = (&guest, clock::now());
        let argv = command.split(' ').map(String::from).collect();
        far.ask::<Option<String>>(Request::Run { argv, limit: RSYNC_LIMIT })?.context("rsync stalled")?;
        Ok(FILE_BYTES as f64 * 8.0 / 1e9 / (clock::now() - start))
    }))
}

fn cpu(testbed: &mut Testbed, side: &Contender, direction: Direction) -> Result<Turn> {
    let mut transfer = Transfer::open(testbed, side, direction, 1)?;
    Ok(Box::new(move || {
        let before = machine::busy_seconds()?;
        let gigabytes = transfer.run(clock::now() + CPU_TURN)?.bytes() / 1e9;
        Ok((machine::busy_seconds()? - before) * 1e3 / gigabytes)
    }))
}
