//! Guests that talk to each other, against programs that use loopback.

use super::Report;
use crate::agent::Request;
use crate::agent::link::Direction;
use crate::agent::services::Service;
use crate::contender::{Contender, Field};
use crate::duel::{self, TURN, Turn};
use crate::findings::Findings;
use crate::options::Options;
use crate::session::Session;
use crate::testbed::{Testbed, host_address, wildcard};
use crate::transfer::Transfer;
use anyhow::Result;
use std::net::{Ipv4Addr, SocketAddr};

const LEAST_SPEED: f64 = 0.95;
const WEB_IN_ONE: &str = "web server and store in one guest, kreq/s";
const WEB_IN_TWO: &str = "web server and store in two guests, kreq/s";

type Stage = fn(&mut Testbed, &Contender, u16) -> Result<Turn>;

pub fn run(field: &Field, options: &Options) -> Report {
    let mut findings = Findings::new(&["workload", "path", "loopback", "weir", "speed", "noise", "target"]);
    let cases: [(&str, &str, Stage, Option<f64>); 5] = [
        ("TCP, Gbit/s", "sockets", stream, Some(LEAST_SPEED)),
        ("TCP, Gbit/s", "frames", stream, None),
        (WEB_IN_ONE, "sockets", web_in_one, None),
        (WEB_IN_TWO, "sockets", web_in_two, None),
        (WEB_IN_TWO, "frames", web_in_two, None),
    ];
    for (name, path, stage, least) in cases {
        let sides = [Contender::native(), Contender::native(), field.weirs[0].with(&format!("--vif / --path {path}"))];
        let rounds = duel::of_turns(field, options, &sides, duel::turns(options), stage);
        findings.add(&[name, path], rounds.and_then(|rounds| rounds.duel(false)), |duel| duel.judge_speed(least));
    }
    let method = format!(
        "Guests of the shared server and two sets of native programs take turns of {TURN} s, in {} rounds with new ones. Speed is\n\
         the median of each round's ratio to native, and noise is how far the native sets differ. The web server is nginx, with\n\
         32 kept clients on the far host. For each request it asks its store, a second nginx that stands for a database, over\n\
         kept connections.",
        options.rounds
    );
    findings.report("Guest to guest", &method)
}

/// A client, a server, and the address at which the one reaches this port of the other.
fn pair(testbed: &Testbed, side: &Contender, port: u16) -> Result<(Session, Session, SocketAddr)> {
    let (server, mut client) = (testbed.guest(&side.with("--name store"))?, testbed.guest(side)?);
    let name = if side.weir_program().is_some() { "store.weir" } else { "localhost" };
    let ip: Ipv4Addr = client.ask(Request::Resolve { name: name.into() })?;
    Ok((client, server, (ip, port).into()))
}

fn stream(testbed: &mut Testbed, side: &Contender, port: u16) -> Result<Turn> {
    let (client, server, address) = pair(testbed, side, port)?;
    let mut transfer = Transfer::join(client, server, [wildcard(port), address], Direction::Up, 1)?;
    Ok(Box::new(move || duel::throughput(&mut transfer)))
}

fn web_in_one(testbed: &mut Testbed, side: &Contender, port: u16) -> Result<Turn> {
    let (mut web, store) = (testbed.guest(side)?, SocketAddr::from((Ipv4Addr::LOCALHOST, port + 1)));
    web.tell(Request::Serve { service: Service::Nginx, address: store })?;
    web.tell(Request::AlsoServe { service: Service::Proxy(store), address: wildcard(port) })?;
    Ok(duel::of_pages(testbed.another_far()?.0, host_address(port), true, vec![web]))
}

fn web_in_two(testbed: &mut Testbed, side: &Contender, port: u16) -> Result<Turn> {
    let (mut web, mut store, address) = pair(testbed, side, port + 1)?;
    store.tell(Request::Serve { service: Service::Nginx, address: wildcard(port + 1) })?;
    web.tell(Request::Serve { service: Service::Proxy(address), address: wildcard(port) })?;
    Ok(duel::of_pages(testbed.another_far()?.0, host_address(port), true, vec![web, store]))
}
