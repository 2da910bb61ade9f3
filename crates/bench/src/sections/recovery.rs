//! How long connections pause when the worker is killed.

use super::Report;
use crate::agent::Request;
use crate::agent::services::Service;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::markdown::{NONE, Table, figure, spread};
use crate::options::Options;
use crate::session::Session;
use crate::stats::Summary;
use crate::testbed::Testbed;
use crate::verdict::Verdict;
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

const FEW: usize = 100;
/// Sweeping thousands takes longer than the target even natively, which would hide the pause.
const SAMPLE: usize = 100;
const MOST_MS_FOR_FEW: f64 = 20.0;
const MOST_MS_FOR_MANY: f64 = 200.0;
const CONNECT_LIMIT: f64 = 40.0;
const SWEEP_LIMIT: f64 = 10.0;
/// Long enough for the worker to be asleep and delayed acknowledgements to be out.
const REST: f64 = 0.3;

#[derive(Serialize)]
struct Trial {
    undisturbed_ms: f64,
    /// Nothing where there is no worker.
    after_kill_ms: Option<f64>,
    /// The same two, with a byte on every connection.
    all_undisturbed_ms: f64,
    all_after_kill_ms: Option<f64>,
}

#[derive(Serialize)]
struct Row<'a> {
    contender: &'a str,
    connections: usize,
    target_ms: Option<f64>,
    rounds: Vec<Result<Trial, String>>,
    verdict: Option<Verdict>,
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let native = Contender::native();
    let contenders: Vec<_> = [&native].into_iter().chain(&field.weirs).collect();
    let mut rows = Vec::new();
    for (connections, target_ms) in [(FEW, MOST_MS_FOR_FEW), (options.connections.into(), MOST_MS_FOR_MANY)] {
        let first = rows.len();
        rows.extend(contenders.iter().map(|contender| Row {
            contender: &contender.label,
            connections,
            target_ms: contender.weir_program().map(|_| target_ms),
            rounds: Vec::new(),
            verdict: None,
        }));
        for round in 1..=options.rounds {
            eprintln!("[{round}/{}] recovery with {connections} connections", options.rounds);
            for (row, contender) in rows[first..].iter_mut().zip(&contenders) {
                row.rounds.push(trial(field, contender, connections).map_err(|error| format!("{error:#}")));
            }
        }
    }
    let mut table = Table::new([
        "connections",
        "contender",
        "without a kill, ms",
        "after `kill -9`, ms",
        "added, ms",
        "target, ms",
        "verdict",
        "all, without a kill, ms",
        "all, after `kill -9`, ms",
    ]);
    for row in &mut rows {
        row.verdict = row.judge();
        table.row(row.cells());
    }
    let markdown = format!(
        "## Recovery\n\nThe time from killing the worker until {SAMPLE} of the open connections have each echoed a byte. They\n\
         are spread evenly from the first to the last. The last two columns send a byte on all of them. Medians\n\
         of {} rounds, with the lowest and highest in brackets.\n\n{table}",
        options.rounds,
    );
    Ok(Report { markdown, json: json!(rows) })
}

/// Each trial has a new server. Its two kills are too far apart for restarts to back off.
fn trial(field: &Field, contender: &Contender, count: usize) -> Result<Trial> {
    let mut testbed = Testbed::new(field)?;
    let server = testbed.serve(Service::Echo)?;
    let mut guest = testbed.guest(contender)?;
    let opened: usize = guest.ask(Request::Connect { server, count, until: clock::now() + CONNECT_LIMIT })?;
    ensure!(opened == count, "only {opened} of {count} connections opened");
    let mut sweep = |count, kill| {
        clock::sleep(REST);
        guest.ask::<f64>(Request::Sweep { count, kill, until: clock::now() + SWEEP_LIMIT }).map(|seconds| seconds * 1e3)
    };
    sweep(count, None).context("warming up")?;
    let undisturbed_ms = sweep(SAMPLE, None)?;
    let all_undisturbed_ms = sweep(count, None)?;
    let Some(weir) = contender.weir_program() else {
        return Ok(Trial { undisturbed_ms, after_kill_ms: None, all_undisturbed_ms, all_after_kill_ms: None });
    };

    let mut user = testbed.guest(&Contender::native())?;
    let mut after_kill = |count| {
        let worker = worker_pid(&mut user, weir)?;
        let milliseconds = sweep(count, Some(worker)).context("after the kill")?;
        clock::sleep(REST);
        ensure!(worker_pid(&mut user, weir)? != worker, "`weir ls` still shows the worker that was killed");
        Ok(Some(milliseconds))
    };
    Ok(Trial {
        undisturbed_ms,
        after_kill_ms: after_kill(SAMPLE)?,
        all_undisturbed_ms,
        all_after_kill_ms: after_kill(count)?,
    })
}

pub fn worker_pid(user: &mut Session, weir: &str) -> Result<i32> {
    let argv = [weir, "ls", "--json"].map(String::from).into();
    let listing: Option<String> = user.ask(Request::Run { argv, limit: SWEEP_LIMIT })?;
    let listing: Value =
        serde_json::from_str(&listing.context("`weir ls` hangs")?).context("`weir ls` printed no JSON")?;
    Ok(listing["servers"][0]["worker_pid"].as_i64().context("`weir ls` shows no worker")?.try_into()?)
}

impl Trial {
    fn added_ms(&self) -> Option<f64> {
        Some(self.after_kill_ms? - self.undisturbed_ms)
    }
}

impl Row<'_> {
    fn summary(&self, pick: fn(&Trial) -> Option<f64>) -> Option<Summary> {
        Summary::of(self.rounds.iter().flatten().filter_map(pick))
    }

    fn failure(&self) -> Option<&String> {
        self.rounds.iter().find_map(|round| round.as_ref().err())
    }

    fn judge(&self) -> Option<Verdict> {
        let target = self.target_ms?;
        if self.failure().is_some() {
            return Some(Verdict::Unfinished);
        }
        let within = |pick| Some(self.summary(pick)?.median <= target);
        // A sweep that is too slow even without a kill cannot show that the target is met.
        let too_coarse = !within(|trial| Some(trial.undisturbed_ms))? && within(Trial::added_ms)?;
        Some(if too_coarse { Verdict::Unresolved } else { Verdict::of_bound(within(|trial| trial.after_kill_ms)?) })
    }

    fn cells(&self) -> [String; 9] {
        [
            self.connections.to_string(),
            self.contender.into(),
            self.summary(|trial| Some(trial.undisturbed_ms)).map_or(NONE.into(), spread),
            self.summary(|trial| trial.after_kill_ms).map_or(NONE.into(), spread),
            self.summary(Trial::added_ms).map_or(NONE.into(), |added| figure(added.median)),
            self.target_ms.map_or(NONE.into(), |target| target.to_string()),
            match self.failure() {
                Some(error) => format!("fails: {error}"),
                None => self.verdict.map_or(NONE, Verdict::text).into(),
            },
            self.summary(|trial| Some(trial.all_undisturbed_ms)).map_or(NONE.into(), spread),
            self.summary(|trial| trial.all_after_kill_ms).map_or(NONE.into(), spread),
        ]
    }
}
