//! The time of a control call.

use super::Report;
use super::breadth::{FEW, MANY, rate_of, tree};
use crate::agent::Request;
use crate::agent::link::Direction;
use crate::contender::Field;
use crate::findings::Findings;
use crate::markdown::figure;
use crate::stats::percentile;
use crate::transfer::Transfer;
use crate::verdict::Verdict;
use anyhow::{Context, Result};
use netweir_control::protocol::Request as Call;
use serde::Serialize;

const CALLS: u64 = 5000;
const MOST_US: f64 = 100.0;

#[derive(Serialize)]
pub struct Figures {
    pub median_us: f64,
    pub p99_us: f64,
}

impl Figures {
    pub fn of(seconds: &[f64]) -> Result<Figures> {
        let at = |percent| percentile(seconds.iter().map(|seconds| seconds * 1e6), percent).context("no call was made");
        Ok(Figures { median_us: at(50)?, p99_us: at(99)? })
    }
}

/// With few VIFs, and with many.
pub fn compare(most_us: f64, measure: impl Fn(usize) -> Result<Figures>) -> Findings {
    let mut findings = Findings::new(&["VIFs", "median, µs", "99th percentile, µs"]);
    for vifs in [FEW, MANY] {
        findings.add(&[&vifs.to_string()], measure(vifs), |&Figures { median_us, p99_us }| {
            (vec![figure(median_us), figure(p99_us)], Some(Verdict::of_bound(median_us < most_us)))
        });
    }
    findings
}

pub fn run(field: &Field) -> Report {
    let findings = compare(MOST_US, |vifs| measure(field, vifs));
    let method = format!(
        "{CALLS} `set_vif` calls on one connection, each giving a new rate to a VIF that has a guest and an open flow. The\n\
         time is from writing a call until its answer is read. The median's target is under {MOST_US} µs."
    );
    findings.report("Control calls", &method)
}

fn measure(field: &Field, vifs: usize) -> Result<Figures> {
    let ((mut testbed, mut user), vif) = (tree(field, vifs)?, vifs - 1);
    let _flow = Transfer::open(&mut testbed, &field.weirs[0].with(&format!("--vif /v{vif}")), Direction::Down, 1)?;
    let calls = (0..CALLS).map(|call| Call::SetVif(rate_of(vif, 10_000_000 + call * 1000))).collect();
    Figures::of(&user.ask::<Vec<f64>>(Request::Control { calls })?)
}
