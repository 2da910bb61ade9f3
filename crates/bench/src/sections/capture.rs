//! Whether a capture to a tmpfs keeps up with 5 Gbit/s.

use super::Report;
use crate::agent::link::Direction;
use crate::clock;
use crate::contender::Field;
use crate::findings::Findings;
use crate::markdown::spread;
use crate::options::Options;
use crate::stats::Summary;
use crate::testbed::Testbed;
use crate::transfer::Transfer;
use crate::verdict::Verdict;
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use std::os::unix::fs::FileExt;

const LEAST_GBIT: f64 = 5.0;
/// It counts headers too.
const RATE: &str = "5.4gbit";
/// The file takes 0.7 GB of memory for each second.
const SECONDS: f64 = 2.0;
const WARM_MEGABYTES: u64 = 2048;
const RAMP: f64 = 0.2;

#[derive(Serialize)]
struct Figures {
    gbit: Summary,
    /// The file's size over the bytes that were received.
    captured: Summary,
    drops: u64,
}

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["workload", "goodput, Gbit/s", "file over payload", "drops"]);
    for (name, direction) in [("TCP up", Direction::Up), ("TCP down", Direction::Down)] {
        findings.add(&[name], measure(field, options, direction), |&Figures { gbit, captured, drops }| {
            let held = gbit.median >= LEAST_GBIT && captured.min >= 1.0 && drops == 0;
            (vec![spread(gbit), spread(captured), drops.to_string()], Some(Verdict::of_bound(held)))
        });
    }
    let method = format!(
        "One connection under `--rate {RATE} --capture`, to a tmpfs, for {SECONDS} s in each of {} rounds. The target is a goodput of\n\
         {LEAST_GBIT} Gbit/s, with no drop in any round. The memory that the file will take has been used just before.",
        options.rounds
    );
    findings.report("Capture", &method)
}

fn measure(field: &Field, options: &Options, direction: Direction) -> Result<Figures> {
    let (mut rates, mut shares, mut drops) = (Vec::new(), Vec::new(), 0);
    for _ in 0..options.rounds {
        let mut testbed = Testbed::new(field)?;
        let weir = field.weirs[0].limited_to(RATE).with("--capture out");
        let mut transfer = Transfer::open(&mut testbed, &weir, direction, 1)?;
        warm(&testbed.lab.path("warm"))?;
        let start = clock::now();
        let timeline = transfer.run(start + SECONDS)?;
        drop(transfer);
        let (size, dropped) = size_and_drops(&std::fs::File::open(testbed.lab.path("out"))?)?;
        rates.push(timeline.mean_rate(start + RAMP, start + SECONDS) / 1e9);
        shares.push(size as f64 / timeline.bytes());
        drops += dropped;
    }
    let summary = |values| Summary::of(values).context("nothing was carried");
    Ok(Figures { gbit: summary(rates)?, captured: summary(shares)?, drops })
}

/// A virtual machine's host takes free memory back, and gives it again more slowly than we fill it.
fn warm(path: &std::path::Path) -> Result<()> {
    let (file, block) = (std::fs::File::create(path)?, vec![1; 1 << 20]);
    (0..WARM_MEGABYTES).try_for_each(|number| file.write_all_at(&block, number << 20))?;
    Ok(std::fs::remove_file(path)?)
}

/// From the Interface Statistics Block that ends a capture.
fn size_and_drops(file: &std::fs::File) -> Result<(u64, u64)> {
    let (size, mut words) = (file.metadata()?.len(), [[0; 8]; 5]);
    file.read_exact_at(words.as_flattened_mut(), size.saturating_sub(40))?;
    ensure!(words[0] == *[5u32, 40].map(u32::to_ne_bytes).as_flattened(), "the capture was not finished");
    Ok((size, u64::from_ne_bytes(words[3])))
}
