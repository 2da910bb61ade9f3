//! What a viflet costs: for each packet, and in a guest's throughput.

use super::Report;
use crate::agent::Request;
use crate::agent::link::Direction;
use crate::contender::{Contender, Field};
use crate::duel::{self, Duel, RAMP, Rounds, TURN, Turn};
use crate::findings::Findings;
use crate::markdown::{NONE, figure, spread};
use crate::options::Options;
use crate::session::Session;
use crate::stats::Summary;
use crate::testbed::Testbed;
use crate::transfer::Transfer;
use crate::verdict::Verdict;
use crate::{agent, clock, modules};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

const PASS_THROUGH: &str = "queue.wasm";
/// Each with its settings.
const MODULES: [(&str, &str); 6] = [
    (PASS_THROUGH, ""),
    ("queue-c.wasm", ""),
    ("queue-java.wasm", ""),
    ("priority.wasm", ":port=22"),
    ("codel.wasm", ""),
    ("drr.wasm", ""),
];
const PACKETS: u32 = 1_000_000;
const TEST_LIMIT: f64 = 60.0;
const MOST_NANOSECONDS: f64 = 100.0;

const RATE: &str = "100gbit";
const QUEUE: &str = "--queue 1000p";
const LEAST_SPEED: f64 = 0.97;
/// After each turn, so that the next does not share the machine with what the last left in its buffers.
const REST: f64 = 0.03;

/// For one packet.
#[derive(Deserialize, Serialize)]
struct Cost {
    nanoseconds: f64,
    baseline_nanoseconds: f64,
    instructions: f64,
}

#[derive(Serialize)]
struct Throughput {
    plain: Summary,
    duel: Duel,
}

pub fn run(field: &Field, options: &Options) -> Report {
    let (costs, throughputs) = (costs(field, options), throughputs(field, options));
    Report {
        markdown: costs.markdown + &throughputs.markdown,
        json: json!({"costs": costs.json, "throughputs": throughputs.json}),
    }
}

fn costs(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["module", "ns a packet", "native queue, ns", "instructions", "target, ns"]);
    for (file, settings) in MODULES {
        findings.add(&[&format!("`{file}`")], test(field, options, file, settings), |costs| {
            let summary = |pick: fn(&Cost) -> f64| Summary::of(costs.iter().map(pick));
            let (time, most) = (summary(|cost| cost.nanoseconds), (file == PASS_THROUGH).then_some(MOST_NANOSECONDS));
            let summaries = [time, summary(|cost| cost.baseline_nanoseconds), summary(|cost| cost.instructions)];
            let cells = summaries.map(|summary| summary.map(spread)).into_iter().chain([most.map(figure)]);
            let verdict = time.zip(most).map(|(time, most)| Verdict::of_bound(time.median < most));
            (cells.map(|cell| cell.unwrap_or(NONE.into())).collect(), verdict)
        });
    }
    let method = format!(
        "Medians of {} runs of `weir viflet test` with {PACKETS} generated packets. The time is that of the host's whole path into\n\
         the module and out of it. Beside it is the same loop through a native queue, which is not subtracted.",
        options.rounds
    );
    findings.report("A viflet's cost for each packet", &method)
}

fn test(field: &Field, options: &Options, file: &str, settings: &str) -> Result<Vec<Cost>> {
    #[derive(Deserialize)]
    struct Tested {
        cost: Cost,
    }
    let testbed = Testbed::new(field)?;
    let (module, weir) = (modules::install(&testbed, options, file)?, field.weirs[0].weir_program());
    let line = format!("{} viflet test {module}{settings} --packets {PACKETS} --json", weir.context("it is not weir")?);
    let mut user = testbed.guest(&Contender::native())?;
    let round = |_| {
        let argv = line.split(' ').map(String::from).collect();
        let output = user.ask::<Option<String>>(Request::Run { argv, limit: TEST_LIMIT })?;
        let tested = serde_json::from_str::<Tested>(&output.context("`weir viflet test` hangs")?);
        Ok(tested.context("`weir viflet test` printed no cost")?.cost)
    };
    (0..options.rounds).map(round).collect()
}

fn throughputs(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["workload", "plain", "built-in queue", "viflet", "speed", "noise", "target"]);
    let udp = format!("UDP of {} bytes up, Gbit/s received", agent::DATAGRAM_PAYLOAD);
    for (name, direction) in
        [("TCP up, Gbit/s", Some(Direction::Up)), ("TCP down, Gbit/s", Some(Direction::Down)), (&udp, None)]
    {
        findings.add(&[name], compare(field, options, direction), |Throughput { plain, duel }| {
            let (cells, verdict) = duel.judge_speed(Some(LEAST_SPEED));
            ([vec![spread(*plain)], cells].concat(), verdict)
        });
    }
    let method = format!(
        "Guests with `--rate {RATE}` and either `{QUEUE}` or `--viflet {PASS_THROUGH}` take turns of {TURN} s, in {} rounds with new\n\
         guests. Speed is the median of each round's ratio of the viflet to the queue. Noise is how far two guests with the queue\n\
         differ. Plain `weir run`, which does not cut TCP into packets, is there for scale.",
        options.rounds
    );
    findings.report("A viflet's cost in throughput", &method)
}

/// Of TCP, or without a direction of UDP.
fn compare(field: &Field, options: &Options, direction: Option<Direction>) -> Result<Throughput> {
    let (weir, mut rounds, mut plain) = (&field.weirs[0], Rounds::default(), Vec::new());
    for _ in 0..options.rounds {
        let mut testbed = Testbed::new(field)?;
        let module = modules::install(&testbed, options, PASS_THROUGH)?;
        let queue = weir.limited_to(RATE).with(QUEUE);
        // Otherwise a viflet that failed would be measured as none at all.
        let viflet = weir.limited_to(RATE).with(&format!("--viflet {module}:on-failure=block"));
        let [a, b, c, scale] = [&queue, &queue, &viflet, weir].map(|side| stage(&mut testbed, side, direction));
        let mut sides = [a?, b?, c?];
        // Twice the usual number, since the bound is narrow.
        rounds.play(&mut sides, 2 * duel::turns(options), take)?;
        ensure!(take(&mut sides[2])? + take(&mut sides[2])? > 0.0, "the viflet carries nothing; it may have failed");
        let mut scale = scale?;
        let turns = (0..duel::turns(options)).map(|_| take(&mut scale)).collect::<Result<Vec<_>>>()?;
        plain.extend(Summary::of(turns).map(|summary| summary.median));
    }
    Ok(Throughput { plain: Summary::of(plain).context("nothing was carried")?, duel: rounds.duel(false)? })
}

fn take(turn: &mut Turn) -> Result<f64> {
    let gigabits = turn()?;
    clock::sleep(REST);
    Ok(gigabits)
}

fn stage(testbed: &mut Testbed, side: &Contender, direction: Option<Direction>) -> Result<Turn> {
    if let Some(direction) = direction {
        let mut transfer = Transfer::open(testbed, side, direction, 1)?;
        return Ok(Box::new(move || duel::throughput(&mut transfer)));
    }
    let ((mut far, address), mut guest) = (testbed.another_far()?, testbed.guest(side)?);
    far.tell(Request::Bind { address })?;
    guest.tell(Request::Greet { server: address })?;
    Ok(Box::new(move || flood(&mut guest, &mut far)))
}

fn flood(guest: &mut Session, far: &mut Session) -> Result<f64> {
    let start = clock::now();
    far.begin(Request::CountFlood { from: start + RAMP, until: start + TURN })?;
    guest.ask::<f64>(Request::Flood { gso: false, until: start + TURN })?;
    Ok(far.answer::<f64>()? * (agent::DATAGRAM_PAYLOAD * 8) as f64 / 1e9)
}
