//! Round trips, probed at a steady pace.
//!
//! A probe does not wait for the one before. If it did, a bad second would count once, and a good
//! one a hundred times.

use super::link::Transport;
use crate::{clock, stats};
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::RangeBounds;
use std::os::fd::OwnedFd;
use std::time::Duration;

/// How long the last probe is waited for. A lost one counts as taking until then.
const GRACE: f64 = 2.0;
const SETUP: Duration = Duration::from_secs(5);

/// When each probe left, and its round trip.
#[derive(Debug, Deserialize, Serialize)]
pub struct Probes(Vec<(f64, f64)>);

impl Probes {
    /// A percentile of the round trips, in milliseconds, of those that left in a period.
    pub fn percentile_ms(&self, period: impl RangeBounds<f64>, percent: usize) -> Result<f64> {
        let times = self.0.iter().filter(|(left, _)| period.contains(left)).map(|(_, seconds)| seconds * 1e3);
        stats::percentile(times, percent).context("no probe left in time")
    }
}

/// Has one probe echoed, so that setting up the flow is in no figure.
fn open(server: SocketAddr, transport: Transport) -> Result<OwnedFd> {
    let socket: OwnedFd = if transport == Transport::Tcp {
        let stream = TcpStream::connect_timeout(&server, SETUP)?;
        stream.set_nodelay(true)?;
        stream.into()
    } else {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.connect(server)?;
        socket.into()
    };
    rustix::io::write(&socket, b"x")?;
    ensure!(is_readable(&socket, clock::now() + SETUP.as_secs_f64())?, "the first probe did not come back");
    rustix::io::read(&socket, &mut [0])?;
    Ok(socket)
}

fn is_readable(socket: &OwnedFd, deadline: f64) -> Result<bool> {
    Ok(poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&clock::timeout(deadline).unwrap_or_default()))? > 0)
}

pub fn run(server: SocketAddr, transport: Transport, gap: f64, until: f64) -> Result<Probes> {
    let socket = open(server, transport)?;
    let mut probes = Vec::<(f64, Option<f64>)>::new();
    let (mut due, mut answered, mut received) = (clock::now(), 0, Vec::new());
    while due < until || (answered < probes.len() && clock::now() < until + GRACE) {
        if is_readable(&socket, if due < until { due } else { until + GRACE })? {
            let mut buffer = [0; 4096];
            let (length, now) = (rustix::io::read(&socket, &mut buffer)?, clock::now());
            ensure!(length > 0, "the echo server closed the connection");
            received.extend(&buffer[..length]);
            let (numbers, rest) = received.as_chunks();
            for number in numbers {
                let (left, time) =
                    probes.get_mut(usize::from_ne_bytes(*number)).context("a probe came back changed")?;
                answered += usize::from(time.replace(now - *left).is_none());
            }
            received = rest.to_vec();
        } else if due < until {
            let number = probes.len().to_ne_bytes();
            probes.push((clock::now(), None));
            rustix::io::write(&socket, &number)?;
            due = (due + gap).max(clock::now());
        }
    }
    Ok(Probes(probes.into_iter().map(|(left, time)| (left, time.unwrap_or(until + GRACE - left))).collect()))
}
