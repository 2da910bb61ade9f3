//! A viflet under simulated time, with the same outflow and the same limits as in a server.

use super::findings::Findings;
use netweir_plugin::{Buffer, Bytes, Failure, Machine, Outflow, Packet};
use netweir_tree::{Direction, SECOND};
use std::collections::VecDeque;
use std::time::Instant;

/// Zero would cancel a timer.
pub const START: u64 = SECOND;
/// Packets that come at one time are given in one turn, up to this many.
const AT_ONCE: usize = 64;
/// So that a viflet which never stops does not keep the test from ending.
const MOST_TURNS: u64 = 10_000_000;
const MOST_MADE: u64 = 1_000_000;

pub struct Arrival {
    /// Since the first.
    pub time: u64,
    pub direction: Direction,
    pub buffer: Buffer,
}

/// `sees` has the directions whose packets the viflet gets.
pub fn run(
    mut machine: Machine<u64>,
    (rate, sees): (Option<u64>, [bool; 2]),
    arrivals: impl Iterator<Item = Arrival>,
    findings: &mut Findings,
) {
    let mut outflow = Outflow::default();
    Direction::BOTH.into_iter().for_each(|direction| outflow.set_rate(START, direction, rate.unwrap_or(0)));
    findings.failure =
        play(&mut machine, &mut outflow, arrivals.filter(|arrival| sees[arrival.direction]), findings).err();
    findings.take_note(0, machine.report());
    findings.memory = machine.memory();
}

fn play(
    machine: &mut Machine<u64>,
    outflow: &mut Outflow<u64>,
    arrivals: impl Iterator<Item = Arrival>,
    findings: &mut Findings,
) -> Result<(), Failure> {
    let (mut arrivals, mut now, mut coming, mut leaving, mut plain) =
        (arrivals.peekable(), START, Vec::new(), Vec::new(), VecDeque::new());
    for turns in 0.. {
        let (next, due) = (arrivals.peek().map(|arrival| START + arrival.time), outflow.due(Some(machine)));
        // Its timers alone do not keep it going.
        let due = due.filter(|&due| next.is_some() || findings.held() > 0 || due <= now);
        let Some(time) = next.into_iter().chain(due).min() else { break };
        if turns > MOST_TURNS + 4 * findings.came || findings.made > MOST_MADE + 16 * findings.came {
            return Err("kept making packets or setting timers, so the test was ended".into());
        }
        now = now.max(time);
        while let Some(Arrival { time, direction, buffer }) =
            arrivals.next_if(|it| START + it.time <= now && coming.len() < AT_ONCE)
        {
            let number = findings.arrive(direction, &buffer.all);
            coming.push(Packet::new(Bytes::Own(buffer), number, direction, START + time));
        }
        let began = Instant::now();
        plain.extend(coming.drain(..));
        coming.extend(std::iter::from_fn(|| std::hint::black_box(&mut plain).pop_front()));
        let between = Instant::now();
        coming.drain(..).for_each(|packet| machine.offer(packet, 0));
        let outcome = outflow.turn(now, Some(machine), &mut leaving);
        findings.add_cost(between.elapsed(), between - began, machine.instructions());
        findings.take_note(now - START, machine.report());
        leaving.drain(..).for_each(|packet| findings.leave(now - START, now - packet.arrived.min(now), packet));
        // An instruction counts as a nanosecond, so that a test comes out the same on any machine.
        outcome.and_then(|()| machine.charge(now, machine.instructions()))?;
    }
    Ok(())
}
