//! What one TCP connection carries over an impaired VIF. There is no target.

use super::Report;
use crate::agent::link::Direction;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::findings::Findings;
use crate::markdown::figure;
use crate::testbed::Testbed;
use crate::transfer::Transfer;
use anyhow::Result;
use std::time::Duration;

const RAMP: f64 = 2.0;
const SECONDS: f64 = 2.5;

pub fn run(field: &Field) -> Report {
    let mut findings = Findings::new(&["path", "up, Mbit/s", "down, Mbit/s"]);
    let mut add = |name: &str, testbed: &dyn Fn() -> Result<Testbed>, contender: &Contender| {
        let rates = Direction::BOTH.map(|direction| measure(testbed()?, contender, direction));
        findings.add(&[name], rates.into_iter().collect(), |rates: &Vec<f64>| {
            (rates.iter().copied().map(figure).collect(), None)
        });
    };
    for flags in ["--delay 50ms", "--loss 1%", "--delay 50ms --loss 1%"] {
        add(&format!("`{flags}`"), &|| Testbed::new(field), &field.weirs[0].with(flags));
    }
    let delayed = || Testbed::with_round_trip(field, Duration::from_millis(100));
    add("native, over a link of 50 ms each way", &delayed, &Contender::native());
    let method = format!(
        "The goodput of one TCP connection for {SECONDS} s, after {RAMP} s that are left out. There is no target."
    );
    findings.report("Goodput under impairment", &method)
}

fn measure(mut testbed: Testbed, contender: &Contender, direction: Direction) -> Result<f64> {
    let mut transfer = Transfer::open(&mut testbed, contender, direction, 1)?;
    let from = clock::now() + RAMP;
    Ok(transfer.run(from + SECONDS)?.mean_rate(from, from + SECONDS) / 1e6)
}
