//! A paced stream of records that bear the time at which they were sent, and the spread of their delay.
//!
//! A record is a datagram, or as many bytes of a connection. Both ends read the same clock.

use super::connections::unless_blocked;
use super::datagrams::{CATCH_UP, PAYLOAD};
use super::flood::{self, Reader};
use crate::{clock, stats};
use anyhow::{Context, Result, ensure};
use netweir_sys::datagram::Envelope;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::fd::AsFd;

/// The seconds from one burst to the next.
pub const GAP: f64 = 200e-6;
const RECORDS_A_READ: usize = 128;

pub enum Carrier<'a> {
    Datagrams(&'a UdpSocket),
    /// Non-blocking.
    Connection(&'a TcpStream),
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Arrivals {
    pub bits_per_second: f64,
    /// The standard deviation of the one-way delay, in seconds, unless nothing arrived.
    pub jitter: Option<f64>,
    pub median_delay: Option<f64>,
    pub p99_delay: Option<f64>,
}

/// Sends `burst` records every [`GAP`].
pub fn send(carrier: &Carrier, burst: usize, until: f64) -> Result<()> {
    if let Carrier::Connection(stream) = carrier {
        stream.set_nodelay(true)?;
    }
    let (mut records, mut due) = (vec![0; burst * PAYLOAD], clock::now());
    while due < until && clock::now() < until {
        clock::sleep_until(due);
        let stamp = clock::now().to_ne_bytes();
        records.chunks_mut(PAYLOAD).for_each(|record| record[..stamp.len()].copy_from_slice(&stamp));
        match carrier {
            Carrier::Datagrams(socket) => drop(flood::offer(socket, &Envelope::default(), records.chunks(PAYLOAD))?),
            Carrier::Connection(stream) => write(stream, &records, until)?,
        }
        due = (due + GAP).max(clock::now() - CATCH_UP);
    }
    Ok(())
}

fn write(mut stream: &TcpStream, mut bytes: &[u8], until: f64) -> Result<()> {
    while !bytes.is_empty() {
        match unless_blocked(stream.write(bytes)).context("the connection broke")? {
            Some(length) => bytes = &bytes[length..],
            None if wait(stream, PollFlags::OUT, until)? => {}
            None => break,
        }
    }
    Ok(())
}

/// Sums up the records that arrive after `from`.
pub fn receive(carrier: &Carrier, from: f64, until: f64) -> Result<Arrivals> {
    let mut delays = Vec::new();
    let mut note = |records: &[u8]| {
        let now = clock::now();
        if (from..until).contains(&now) {
            delays.extend(stamps(records).map(|stamp| now - stamp));
        }
    };
    match *carrier {
        Carrier::Datagrams(socket) => {
            let mut reader = Reader::new(socket)?;
            while wait(socket, PollFlags::IN, until)? {
                reader.read()?.for_each(&mut note);
            }
        }
        Carrier::Connection(mut stream) => {
            let (mut buffer, mut held) = (vec![0; RECORDS_A_READ * PAYLOAD], 0);
            while wait(stream, PollFlags::IN, until)? {
                let length = unless_blocked(stream.read(&mut buffer[held..])).context("the connection broke")?;
                ensure!(length != Some(0), "the connection was closed");
                let end = held + length.unwrap_or(0);
                note(&buffer[..end]);
                held = end % PAYLOAD;
                buffer.copy_within(end - held..end, 0);
            }
        }
    }
    Ok(Arrivals {
        bits_per_second: (delays.len() * PAYLOAD * 8) as f64 / (until - from),
        jitter: stats::deviation(&delays),
        median_delay: stats::percentile(delays.iter().copied(), 50),
        p99_delay: stats::percentile(delays, 99),
    })
}

/// Those of the whole records.
fn stamps(records: &[u8]) -> impl Iterator<Item = f64> {
    records.as_chunks::<PAYLOAD>().0.iter().filter_map(|record| record.first_chunk().copied().map(f64::from_ne_bytes))
}

/// Whether the socket became ready in time.
fn wait(socket: &impl AsFd, event: PollFlags, until: f64) -> Result<bool> {
    clock::timeout(until).map_or(Ok(false), |timeout| Ok(poll(&mut [PollFd::new(socket, event)], Some(&timeout))? > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_counts_only_once_it_is_whole() {
        let mut bytes = vec![0; 3 * PAYLOAD - 1];
        bytes[PAYLOAD..][..8].copy_from_slice(&2.5f64.to_ne_bytes());
        assert!(stamps(&bytes).eq([0.0, 2.5]));
    }
}
