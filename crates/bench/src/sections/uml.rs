//! User-Mode Linux on `weir vm`, beside its TAP transport, which needs root and has the host's kernel route for it.

use super::Report;
use super::machines::{SOCKET, beside};
use crate::agent::Request;
use crate::agent::offer::{Served, TIMEOUT};
use crate::agent::services::Service;
use crate::clock;
use crate::contender::{Contender, Field};
use crate::markdown::{NONE, Table, figure, spread};
use crate::options::Options;
use crate::session::Session;
use crate::stats::{self, Summary};
use crate::testbed::{Testbed, host_address, wildcard};
use crate::workload::Tool;
use anyhow::Result;
use serde_json::json;
use std::net::SocketAddr;

const PORT: u16 = 8080;
const TAP: &str = "ip tuntap add uml mode tap user 1000; ip address add 203.0.113.1/24 dev uml; ip link set uml up
    echo 1 >/proc/sys/net/ipv4/ip_forward";
const ON_TAP: [u8; 4] = [203, 0, 113, 2];
/// Each with the sizes of its messages, and what turns its reading into the unit.
const SERIES: [(&str, Tool, &str, [u32; 3], f64); 4] = [
    ("TCP round trip, µs", Tool::Sockperf, "-m", [64, 1400, 16384], 1.0),
    ("UDP up, Mbit/s received", Tool::Iperf3, "-u -b0 -l", [64, 512, 1400], 1e3),
    ("TCP up, Mbit/s", Tool::Iperf3, "-l", [64, 1400, 65536], 1e3),
    ("TCP down, Mbit/s", Tool::Iperf3, "-R -l", [64, 1400, 65536], 1e3),
];
const OFFERS: [u32; 6] = [250, 500, 1000, 2000, 4000, 8000];
const OFFER_SECONDS: u32 = 3;

/// A figure for each row; none if that run stalled or failed.
type Column = Vec<Option<f64>>;

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let mut contenders =
        vec![(Contender::shell("TAP", r#"exec uml.sh tap uml "$@""#).after(TAP), (ON_TAP, PORT).into())];
    for (weir, dialect) in field.weirs.iter().flat_map(|weir| [(weir, "vhost-user"), (weir, "bess")]) {
        let server = format!("{} vm --one-off -p {PORT} --{dialect} {SOCKET}", weir.weir_program().unwrap_or_default());
        contenders
            .push((weir.as_shell(dialect, beside(&server, &format!("uml.sh {dialect} {SOCKET}"))), host_address(PORT)));
    }
    let mut rounds: Vec<Vec<Column>> = vec![Vec::new(); contenders.len()];
    for round in 0..usize::from(options.rounds) {
        for index in (0..contenders.len()).map(|turn| (round + turn) % contenders.len()) {
            let (contender, address) = &contenders[index];
            let mut testbed = Testbed::new(field)?;
            let mut machine = testbed.guest(contender)?;
            let column =
                [by_size(&mut testbed, &mut machine, options.seconds), at_rates(&mut testbed, &mut machine, *address)?]
                    .concat();
            eprintln!(
                "[{}/{}] {}: {:?}",
                round + 1,
                options.rounds,
                contender.label,
                column.iter().map(|it| it.map_or(NONE.into(), figure)).collect::<Vec<_>>()
            );
            rounds[index].push(column);
        }
    }

    let sized =
        SERIES.iter().flat_map(|(title, _, _, sizes, _)| sizes.map(|size| [(*title).into(), format!("{size} bytes")]));
    let offered = |title: &'static str| OFFERS.map(|rate| [title.to_string(), format!("{rate} requests/s")]);
    let cases: Vec<_> = sized.chain(offered("HTTP, replies/s")).chain(offered("HTTP, median reply, ms")).collect();
    let labels: Vec<_> = contenders.iter().map(|(contender, _)| contender.label.clone()).collect();
    let ratio = format!("{} over TAP", labels[1]);
    let mut table = Table::new(["workload".into(), "at".into()].into_iter().chain(labels.clone()).chain([ratio]));
    for (row, case) in cases.iter().enumerate() {
        let values: Vec<Column> =
            rounds.iter().map(|columns| columns.iter().map(|column| column[row]).collect()).collect();
        let ratio =
            Summary::of(stats::ratios(&values[1], &values[0])).map_or(NONE.into(), |ratio| figure(ratio.median));
        table.row(case.iter().cloned().chain(values.iter().map(|values| cell(values))).chain([ratio]));
    }
    let markdown = format!(
        "## User-Mode Linux\n\nMedians of {} rounds, each with a new machine. For HTTP, nginx in the machine serves 32 KiB on a new connection for each\n\
         request. The far host asks at a fixed rate for {OFFER_SECONDS} s, and gives up on a request after {TIMEOUT} s.\n\n{table}",
        options.rounds
    );
    Ok(Report { markdown, json: json!({"contenders": labels, "cases": cases, "rounds": rounds}) })
}

fn cell(values: &[Option<f64>]) -> String {
    let missing = values.iter().filter(|value| value.is_none()).count();
    let trouble = (missing > 0).then(|| format!("none in {missing} of {}", values.len()));
    Summary::of(values.iter().flatten().copied()).map(spread).into_iter().chain(trouble).collect::<Vec<_>>().join(", ")
}

fn by_size(testbed: &mut Testbed, machine: &mut Session, seconds: u32) -> Column {
    let mut column = Vec::new();
    for (title, tool, flags, sizes, scale) in SERIES {
        for size in sizes {
            let flags = format!("{flags} {size}");
            let reading = tool.read(&flags.split(' ').collect::<Vec<_>>(), testbed, machine, seconds);
            let reading = reading.inspect_err(|error| eprintln!("{title}, {size}: {error:#}")).ok().flatten();
            column.push(reading.map(|spent| spent.reading.value * scale));
        }
    }
    column
}

fn at_rates(testbed: &mut Testbed, machine: &mut Session, server: SocketAddr) -> Result<Column> {
    machine.tell(Request::Serve { service: Service::Nginx, address: wildcard(PORT) })?;
    let mut offer = |per_second| {
        // What the last clients gave up on is still being cleared away.
        clock::sleep(TIMEOUT);
        testbed.far.ask(Request::Offer { server, per_second, seconds: OFFER_SECONDS })
    };
    let served: Vec<Served> = OFFERS.into_iter().map(&mut offer).collect::<Result<_>>()?;
    let times = served.iter().map(|served| served.median_seconds.map(|seconds| seconds * 1e3));
    Ok(served.iter().map(|served| Some(served.per_second)).chain(times).collect())
}
