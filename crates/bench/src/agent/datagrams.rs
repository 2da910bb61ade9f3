//! A paced stream of UDP datagrams, in either direction between a client and a server.

use super::connections::unless_blocked;
use crate::clock;
use crate::timeline::Timeline;
use anyhow::{Context, Result};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

pub const PAYLOAD: usize = 1400;
/// The most that a late sender makes up for at once, in seconds.
pub const CATCH_UP: f64 = 0.02;
/// How often a blocked call looks at the clock.
const TICK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Endpoint(Option<UdpSocket>);

impl Endpoint {
    pub fn bind(&mut self, address: SocketAddr) -> Result<()> {
        let socket = UdpSocket::bind(address)?;
        // Losses should be the contender's, not those of a receiver that was kept waiting for a core.
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 4 << 20)?;
        socket.set_read_timeout(Some(TICK))?;
        socket.set_write_timeout(Some(TICK))?;
        self.0 = Some(socket);
        Ok(())
    }

    pub fn socket(&self) -> Result<&UdpSocket> {
        self.0.as_ref().context("no datagram socket is bound")
    }

    pub fn aim(&mut self, address: SocketAddr, server: SocketAddr) -> Result<()> {
        self.bind(address)?;
        Ok(self.socket()?.connect(server)?)
    }

    pub fn greet(&mut self, server: SocketAddr) -> Result<()> {
        self.aim((Ipv4Addr::UNSPECIFIED, 0).into(), server)?;
        self.socket()?.send(b"x")?;
        Ok(())
    }

    pub fn await_greeting(&self, until: f64) -> Result<()> {
        let socket = self.socket()?;
        loop {
            clock::left(until).context("no datagram arrived")?;
            if let Some((_, client)) = unless_blocked(socket.recv_from(&mut [0]))? {
                return Ok(socket.connect(client)?);
            }
        }
    }

    /// Offers payload at the given rate.
    pub fn send(&self, bits_per_second: f64, until: f64) -> Result<()> {
        let socket = self.socket()?;
        let interval = PAYLOAD as f64 * 8.0 / bits_per_second;
        let mut due = clock::now();
        while due < until {
            clock::sleep_until(due);
            unless_blocked(socket.send(&[0; PAYLOAD]))?;
            due = (due + interval).max(clock::now() - CATCH_UP);
        }
        Ok(())
    }

    pub fn receive(&self, until: f64) -> Result<Timeline> {
        let socket = self.socket()?;
        let mut timeline = Timeline::default();
        while clock::now() < until {
            if let Some(length) = unless_blocked(socket.recv(&mut [0; PAYLOAD]))? {
                timeline.record(clock::now(), length as f64);
            }
        }
        Ok(timeline)
    }
}
