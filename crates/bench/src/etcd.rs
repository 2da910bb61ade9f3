//! An etcd in a testbed, and the example scripts that use it.

use crate::contender::installed;
use crate::testbed::Testbed;
use anyhow::{Context, Result};
use netweir_lab::{ETCD, Process};
use std::collections::HashMap;

pub const EVEN: &str = include_str!("../../../examples/scripts/even.js");
pub const DEMAND: &str = include_str!("../../../examples/scripts/demand.js");

pub fn start(testbed: &Testbed) -> Result<()> {
    testbed.lab.install([installed("etcd").context("etcd is missing; `scripts/test` unpacks Debian's")?])?;
    Ok(testbed.lab.etcd("http", "").map(drop)?)
}

/// Those of its metrics that have no labels.
pub fn metrics(testbed: &Testbed) -> Result<HashMap<String, f64>> {
    let fetch = format!("import urllib.request as u; print(u.urlopen('http://{ETCD}/metrics').read().decode())");
    let text = Process::run(testbed.lab.far("python3").args(["-c", &fetch]))?.succeeded()?.stdout;
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    Ok(pairs.filter_map(|(name, value)| Some((name.into(), value.parse().ok()?))).collect())
}
