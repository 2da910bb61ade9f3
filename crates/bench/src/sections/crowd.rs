//! What many containers or machines cost at once.

use super::{Report, machines, memory};
use crate::agent::Request;
use crate::agent::services::Service;
use crate::clock;
use crate::contender::{Contender, Field, PASTA_FLAGS};
use crate::findings::Findings;
use crate::machine::KernelMemory;
use crate::markdown::figure;
use crate::testbed::Testbed;
use crate::verdict::Verdict;
use anyhow::{Result, ensure};
use serde::Serialize;

const GUESTS: usize = 200;
const LIMIT: f64 = 10.0;
const IDLE_SECONDS: f64 = 5.0;
/// What is counted, by the start of its file's name. Drivers and shells are not.
const HELPERS: [&str; 4] = ["weir", "pasta", "passt", "slirp4netns"];

#[derive(Serialize)]
struct Cost {
    processes: usize,
    pss_bytes: f64,
    slab_bytes: f64,
    idle_cores: f64,
}

pub fn run(field: &Field) -> Report {
    let weir = &field.weirs[0];
    let namespace = |flags| {
        let program = weir.weir_program().unwrap_or_default();
        weir.as_shell("pasta", format!(r#"exec {program} pasta {PASTA_FLAGS} {flags} -- "$@""#))
    };
    let mut cases = Vec::new();
    for (server, flags) in [("one", "--vif /"), ("one each", "")] {
        cases.push(("namespaces", namespace(flags), server));
        cases.push(("machines", machines::weir(weir, "vhost-user", flags), server));
    }
    cases.extend(field.peers.iter().map(|peer| ("namespaces", peer.clone(), "one each")));
    cases.extend(machines::passts(field, "vhost-user").into_iter().map(|passt| ("machines", passt, "one each")));

    let header = [
        "guests",
        "contender",
        "servers",
        "processes",
        "PSS, MB",
        "MB each",
        "kernel slab, MB each",
        "idle CPU, % of a core",
    ];
    let mut findings = Findings::new(&header);
    for (kind, contender, servers) in cases {
        findings.add(&[kind, &contender.label, servers], cost(field, &contender, servers == "one"), |cost| {
            let each = |bytes| bytes / 1e6 / GUESTS as f64;
            let figures = [cost.pss_bytes / 1e6, each(cost.pss_bytes), each(cost.slab_bytes), cost.idle_cores * 100.0];
            ([cost.processes.to_string()].into_iter().chain(figures.map(figure)).collect(), Some(Verdict::Met))
        });
    }
    let method = format!(
        "{GUESTS} guests run at once, and the verdict is whether each then had a byte echoed on its own connection to the far host. Machines are\n\
         synthetic, on vhost-user. PSS and CPU are those of the helpers and servers. The slab is the whole machine's, with the guests' own namespaces."
    );
    findings.report(&format!("{GUESTS} guests"), &method)
}

fn cost(field: &Field, contender: &Contender, shared: bool) -> Result<Cost> {
    memory::await_steady_slab()?;
    let mut testbed = Testbed::new(field)?;
    let server = testbed.serve(Service::Echo)?;
    let slab_before = KernelMemory::read()?.slab;
    if shared {
        testbed.script(&field.weirs[0], "weir vif set / --rate none")?;
    }
    let mut guests = vec![testbed.guest(contender)?];
    while guests.len() < GUESTS {
        guests.push(testbed.another_guest(contender)?);
    }
    for guest in &mut guests {
        ensure!(
            guest.ask::<usize>(Request::Connect { server, count: 1, until: clock::now() + LIMIT })? == 1,
            "no connection"
        );
    }
    for guest in &mut guests {
        guest.tell(Request::Touch { until: clock::now() + LIMIT })?;
    }
    let mut helpers = || {
        let mut all = testbed.processes()?;
        all.retain(|process| HELPERS.iter().any(|name| process.program.starts_with(name)));
        anyhow::Ok((all, clock::now()))
    };
    let (before, start) = helpers()?;
    clock::sleep(IDLE_SECONDS);
    let (after, end) = helpers()?;
    Ok(Cost {
        processes: after.len(),
        pss_bytes: memory::pss(&after)?,
        slab_bytes: KernelMemory::read()?.slab - slab_before,
        idle_cores: crate::agent::processes::cpu_between(&before, &after) / (end - start),
    })
}
