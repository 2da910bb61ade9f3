//! What a filter, and a stream of packets that it drops, leave of a connection's goodput. There is no target.

use super::Report;
use crate::agent::link::Direction;
use crate::agent::{DATAGRAM_PAYLOAD, Request};
use crate::clock;
use crate::contender::Field;
use crate::duel::{Duel, Rounds};
use crate::findings::Findings;
use crate::options::Options;
use crate::testbed::{Testbed, server_address};
use crate::transfer::Transfer;
use anyhow::Result;

const FILTER: &str = "tcp";
const TURN: f64 = 0.15;
const TURNS: u32 = 2;
const RAMP: f64 = 0.03;

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings =
        Findings::new(&["workload", "datagrams a second", "no filter, alone", "filtered", "cost", "noise"]);
    for (name, direction) in [("TCP up, Gbit/s", Direction::Up), ("TCP down, Gbit/s", Direction::Down)] {
        for offered in [0, 10_000, 100_000] {
            let duel = measure(field, options, direction, offered);
            findings.add(&[name, &offered.to_string()], duel, |duel| (duel.cells(), None));
        }
    }
    let method = format!(
        "One connection passes a VIF with `--filter {FILTER}`, while another guest of that VIF offers datagrams of {DATAGRAM_PAYLOAD} bytes,\n\
         which the filter drops. It takes turns of {TURN} s with a connection that has neither, in {} rounds. The cost includes the\n\
         processor time of the datagrams' sender. There is no target.",
        options.rounds
    );
    findings.report("Goodput beside filtered packets", &method)
}

fn measure(field: &Field, options: &Options, direction: Direction, offered: u32) -> Result<Duel> {
    let (mut testbed, weir) = (Testbed::new(field)?, &field.weirs[0]);
    testbed.script(weir, &format!("weir vif add /a; weir vif add /b; weir vif add /filtered --filter {FILTER}"))?;
    let mut sender = testbed.guest(&weir.with("--vif /filtered"))?;
    sender.tell(Request::Greet { server: server_address() })?;
    let mut rounds = Rounds::default();
    for _ in 0..options.rounds {
        let [a, b, c] = [("/a", 0), ("/b", 0), ("/filtered", offered)].map(|(path, offered)| {
            Transfer::open(&mut testbed, &weir.with(&format!("--vif {path}")), direction, 1).map(|open| (open, offered))
        });
        rounds.play(&mut [a?, b?, c?], TURNS, |(transfer, offered)| {
            let (start, bits_per_second) = (clock::now(), f64::from(*offered) * DATAGRAM_PAYLOAD as f64 * 8.0);
            let until = if *offered == 0 { start } else { start + TURN };
            sender.begin(Request::SendDatagrams { bits_per_second, until })?;
            let timeline = transfer.run(start + TURN)?;
            sender.answer::<()>()?;
            Ok(timeline.mean_rate(start + RAMP, start + TURN) / 1e9)
        })?;
    }
    rounds.duel(false)
}
