//! The time of a change through a file.

use super::Report;
use super::breadth::tree;
use super::control::{Figures, compare};
use crate::agent::Request;
use crate::agent::link::Direction;
use crate::contender::Field;
use crate::transfer::Transfer;
use anyhow::Result;

const WRITES: u32 = 2000;
const MOST_US: f64 = 1000.0;

pub fn run(field: &Field) -> Report {
    let findings = compare(MOST_US, |vifs| measure(field, vifs));
    let method = format!(
        "{WRITES} times, `rate` of a VIF that has a guest and an open flow is opened by its whole path, given a new rate and\n\
         closed. The median's target is under {MOST_US} µs."
    );
    findings.report("Changes through files", &method)
}

fn measure(field: &Field, vifs: usize) -> Result<Figures> {
    let ((mut testbed, mut user), vif, weir) = (tree(field, vifs)?, vifs - 1, &field.weirs[0]);
    let _flow = Transfer::open(&mut testbed, &weir.with(&format!("--vif /v{vif}")), Direction::Down, 1)?;
    testbed.script(weir, "mkdir net; weir mount net")?;
    let texts = (0..WRITES).map(|write| format!("{}kbit\n", 10_000 + write)).collect();
    let times: Vec<f64> =
        user.ask(Request::WriteFile { path: format!("{}/net/v{vif}/rate", netweir_lab::HOME), texts })?;
    testbed.script(weir, &format!("weir vif ls /v{vif} --json | grep -q '\"rate\": {}000'", 10_000 + WRITES - 1))?;
    Figures::of(&times)
}
