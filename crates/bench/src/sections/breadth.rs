//! What many VIFs cost for each packet.

use super::Report;
use crate::agent::link::Direction;
use crate::agent::services::Service;
use crate::agent::{DATAGRAM_PAYLOAD, Request};
use crate::clock;
use crate::contender::{Contender, Field};
use crate::duel::{Duel, Rounds};
use crate::findings::Findings;
use crate::options::Options;
use crate::session::Session;
use crate::testbed::{Testbed, server_address};
use crate::timeline::Timeline;
use crate::transfer::Transfer;
use anyhow::{Context, Result, anyhow, ensure};
use netweir_control::protocol::{Request as Call, VifChange};
use netweir_control::{Policy, Way};
use std::net::Ipv6Addr;

pub const FEW: usize = 10;
pub const MANY: usize = 10_000;
/// What counts as the same.
const MOST_COST: f64 = 1.05;
const TURN: f64 = 0.2;
const DATAGRAM_BITS: f64 = 200e6;
const LIMIT: f64 = 40.0;
/// One guest of a shared server may have only part of its descriptors.
const GUESTS_CONNECTIONS: usize = 2500;

/// A change of a VIF's rate, both ways.
pub fn rate_of(vif: usize, bits: u64) -> VifChange {
    let way = Way { rate: Some(bits), ..Way::default() };
    VifChange {
        path: format!("/v{vif}"),
        policy: Policy { up: way.clone(), down: way, ..Policy::default() },
        ..VifChange::default()
    }
}

/// The address of the far host that a VIF matches.
fn address_of(vif: usize) -> Ipv6Addr {
    Ipv6Addr::from_bits(Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1).to_bits() + vif as u128)
}

/// A server with so many VIFs below its root, and an agent outside it. All rates are too high to bind.
pub fn tree(field: &Field, vifs: usize) -> Result<(Testbed, Session)> {
    let testbed = Testbed::new(field)?;
    testbed.script(&field.weirs[0], "weir vif set / --rate 500gbit")?;
    let mut user = testbed.guest(&Contender::native())?;
    let add = |vif| {
        Call::AddVif(VifChange { matching: Some(format!("host {}", address_of(vif))), ..rate_of(vif, 500_000_000_000) })
    };
    let calls = (0..vifs).map(add).collect();
    user.ask::<Vec<f64>>(Request::Control { calls })?;
    Ok((testbed, user))
}

/// One server with all its loads.
struct Side {
    transfer: Transfer,
    datagrams: (Session, Session),
    crowd: Vec<Session>,
    connections: usize,
    testbed: Testbed,
}

/// Does some work, and gives the units of it that a second of CPU time is divided by.
type Work = fn(&mut Side) -> Result<f64>;

const WORKLOADS: [(&str, Work); 3] = [
    ("TCP down in one VIF, ms a GB", Side::download),
    ("UDP up in one VIF, µs a packet", Side::send_datagrams),
    ("a byte echoed in every VIF, µs each", Side::echo),
];

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["workload", &format!("{FEW} VIFs"), &format!("{MANY} VIFs"), "cost", "noise"]);
    let open = |vifs| Side::open(field, vifs, options.connections.into());
    let mut sides = open(FEW).and_then(|few| Ok([few, open(FEW)?, open(MANY)?]));
    for (name, work) in WORKLOADS {
        let duel = sides.as_mut().map_err(|error| anyhow!("{error:#}")).and_then(|sides| measure(sides, work, options));
        findings.add(&[name], duel, |duel| duel.judge(MOST_COST));
    }
    let method = format!(
        "The CPU time of a server's processes, with {FEW} and with {MANY} VIFs below its root, each with a rate that is never\n\
         reached. Each server has {} connections, spread evenly over its VIFs by `--match`. The servers take turns, in {} rounds.\n\
         The cost is the median of each round's ratio; its target is under {MOST_COST}. Noise is how far two servers of {FEW} differ.",
        options.connections, options.rounds,
    );
    findings.report("Many VIFs", &method)
}

fn measure(sides: &mut [Side; 3], work: Work, options: &Options) -> Result<Duel> {
    let mut rounds = Rounds::default();
    for _ in 0..options.rounds {
        rounds.play(sides, options.seconds, |side| {
            let before: f64 = side.testbed.observer.ask(Request::ContendersCpu)?;
            let units = work(side)?;
            Ok((side.testbed.observer.ask::<f64>(Request::ContendersCpu)? - before) / units)
        })?;
    }
    rounds.duel(true)
}

impl Side {
    fn open(field: &Field, vifs: usize, connections: usize) -> Result<Side> {
        let (mut testbed, _) = tree(field, vifs)?;
        let weir = field.weirs[0].with(&format!("--vif /v{}", vifs - 1));
        let (port, until) = (server_address().port(), clock::now() + LIMIT);
        testbed.far.tell(Request::Serve { service: Service::Echo, address: (Ipv6Addr::UNSPECIFIED, port).into() })?;
        let servers: Vec<_> = (0..connections).map(|number| (address_of(number % vifs), port).into()).collect();
        let mut crowd = Vec::new();
        for servers in servers.chunks(GUESTS_CONNECTIONS) {
            let mut guest = testbed.guest(&field.weirs[0].with("--vif /"))?;
            let opened: usize = guest.ask(Request::ConnectEach { servers: servers.to_vec(), until })?;
            ensure!(opened == servers.len(), "only {opened} of a guest's {} connections opened", servers.len());
            crowd.push(guest);
        }
        let last = format!("weir flows /v{} | grep -q tcp", connections.min(vifs) - 1);
        testbed.script(&weir, &last).context("the connections are not in their VIFs")?;

        let transfer = Transfer::open(&mut testbed, &weir, Direction::Down, 1)?;
        let ((mut far, address), mut guest) = (testbed.another_far()?, testbed.guest(&weir)?);
        far.tell(Request::Bind { address })?;
        guest.tell(Request::Greet { server: address })?;
        far.tell(Request::AwaitGreeting { until: clock::now() + LIMIT })?;
        Ok(Side { transfer, datagrams: (guest, far), crowd, connections, testbed })
    }

    fn download(&mut self) -> Result<f64> {
        Ok(self.transfer.run(clock::now() + TURN)?.bytes() / 1e9 / 1e3)
    }

    fn send_datagrams(&mut self) -> Result<f64> {
        let ((guest, far), until) = (&mut self.datagrams, clock::now() + TURN);
        far.begin(Request::ReceiveDatagrams { until })?;
        guest.tell(Request::SendDatagrams { bits_per_second: DATAGRAM_BITS, until })?;
        Ok(far.answer::<Timeline>()?.bytes() / DATAGRAM_PAYLOAD as f64 / 1e6)
    }

    fn echo(&mut self) -> Result<f64> {
        self.crowd.iter_mut().try_for_each(|guest| guest.tell(Request::Touch { until: clock::now() + LIMIT }))?;
        Ok(self.connections as f64 / 1e6)
    }
}
