//! A set of TCP connections that are loaded together, from one thread.

use crate::clock;
use crate::stats::Summary;
use crate::timeline::Timeline;
use crate::transfer::at_once;
use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::process::{Pid, Signal, kill_process};
use std::borrow::Borrow;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// Events taken from epoll at once.
pub const BATCH: usize = 256;
const CHUNK: usize = 128 * 1024;
/// A send buffer that is empty soon after the last write.
const SHORT_BUFFER: usize = 64 * 1024;
/// Handshakes in flight, so that a delayed link is not crossed once for each connection.
const CONNECTORS: usize = 16;
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);

/// A non-blocking listener with room for a burst.
pub fn listener(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    rustix::net::listen(&listener, 4096)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

#[derive(Default)]
pub struct Connections {
    listener: Option<TcpListener>,
    /// All non-blocking.
    streams: Vec<TcpStream>,
}

impl Connections {
    /// Stops at the first refusals, since a contender's limit is a result. Fails only if none opens.
    pub fn connect(&mut self, servers: &[SocketAddr], until: f64) -> Result<usize> {
        let tickets = AtomicUsize::new(0);
        let connector = || {
            let mut results = Vec::new();
            while results.last().is_none_or(io::Result::is_ok)
                && clock::now() < until
                && let Some(server) = servers.get(tickets.fetch_add(1, Ordering::Relaxed))
            {
                results.push(TcpStream::connect_timeout(server, CONNECT_PATIENCE));
            }
            results
        };
        let results: Vec<_> = std::thread::scope(|scope| {
            let threads = [(); CONNECTORS].map(|()| scope.spawn(connector));
            threads.into_iter().flat_map(|thread| thread.join().expect("connectors do not panic")).collect()
        });
        let mut failure = ErrorKind::TimedOut.into();
        for result in results {
            match result {
                Ok(stream) => self.keep(stream)?,
                Err(error) => failure = error,
            }
        }
        ensure!(!self.streams.is_empty(), "cannot connect to the server: {failure}");
        Ok(self.streams.len())
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<()> {
        self.listener = Some(listener(address)?);
        Ok(())
    }

    pub fn accept(&mut self, count: usize, until: f64) -> Result<()> {
        let listener = self.listener.take().context("not listening")?;
        while self.streams.len() < count {
            ensure!(clock::now() < until, "only {} of {count} connections arrived", self.streams.len());
            match unless_blocked(listener.accept())? {
                Some((stream, _)) => self.keep(stream)?,
                None => clock::sleep(0.005),
            }
        }
        Ok(())
    }

    fn keep(&mut self, stream: TcpStream) -> Result<()> {
        stream.set_nonblocking(true)?;
        self.streams.push(stream);
        Ok(())
    }

    pub fn send(&self, until: f64) -> Result<()> {
        let chunk = vec![0; CHUNK];
        when_ready(&self.streams, &poller(&self.streams, EventFlags::OUT)?, until, |mut stream| {
            unless_blocked(stream.write(&chunk))?;
            Ok(ControlFlow::Continue(()))
        })
    }

    /// As [`Self::send`], with a time to begin and a time to end for each connection, in the order of their opening.
    pub fn send_during(&self, spans: &[(f64, f64)]) -> Result<()> {
        let chunk = vec![0; CHUNK];
        let results = at_once(self.streams.chunks(1).zip(spans), |(one, &(from, until))| {
            set_socket_send_buffer_size(&one[0], SHORT_BUFFER)?;
            clock::sleep_until(from);
            when_ready(one, &poller(one, EventFlags::OUT)?, until, |mut stream| {
                unless_blocked(stream.write(&chunk))?;
                Ok(ControlFlow::Continue(()))
            })
        });
        results.into_iter().collect()
    }

    pub fn first(&self) -> Result<&TcpStream> {
        self.streams.first().context("there is no connection")
    }

    pub fn receive(&self, until: f64) -> Result<Timeline> {
        let mut buffer = vec![0; CHUNK];
        let mut timeline = Timeline::default();
        when_ready(&self.streams, &poller(&self.streams, EventFlags::IN)?, until, |stream| {
            let length = read(stream, &mut buffer)?;
            timeline.record(clock::now(), length as f64);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(timeline)
    }

    /// A few at a time, so that no queue on the way overflows.
    pub fn touch(&self, until: f64) -> Result<()> {
        self.streams.chunks(BATCH).try_for_each(|group| echo(group, &poller(group, EventFlags::IN)?, until))
    }

    pub fn ping_pong(&self, until: f64) -> Result<f64> {
        let first = self.streams.get(..1).context("there is no connection")?;
        let poller = poller(first, EventFlags::IN)?;
        let mut times = Vec::new();
        while let Some(start) = Some(clock::now()).filter(|now| *now < until) {
            echo(first, &poller, until + CONNECT_PATIENCE.as_secs_f64())?;
            times.push(clock::now() - start);
        }
        Ok(Summary::of(times).context("there was no time for a round trip")?.median)
    }

    /// The kill is sent from here so that no other process's latency is in the figure.
    pub fn sweep(&self, count: usize, kill: Option<i32>, until: f64) -> Result<f64> {
        let sample: Vec<_> = spread_over(self.streams.len(), count).map(|index| &self.streams[index]).collect();
        let poller = poller(&sample, EventFlags::IN)?;
        let start = clock::now();
        if let Some(pid) = kill {
            let pid = Pid::from_raw(pid.max(0)).context("no valid process to kill")?;
            kill_process(pid, Signal::KILL).context("cannot kill the worker")?;
        }
        echo(&sample, &poller, until)?;
        Ok(clock::now() - start)
    }
}

/// Up to `count` evenly spaced indexes below `length`, from the first to the last.
fn spread_over(length: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(length);
    (0..count).map(move |step| step * (length - 1) / (count - 1).max(1))
}

/// Sends a byte on each stream and waits for all to come back.
fn echo(streams: &[impl Borrow<TcpStream>], poller: &OwnedFd, until: f64) -> Result<()> {
    for mut stream in streams.iter().map(Borrow::borrow) {
        stream.write_all(b"x").context("a connection broke")?;
    }
    let mut waiting = streams.len();
    when_ready(streams, poller, until, |stream| {
        waiting -= read(stream, &mut [0])?;
        Ok(if waiting == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    ensure!(waiting == 0, "{waiting} of {} connections did not answer in time", streams.len());
    Ok(())
}

fn poller(streams: &[impl Borrow<TcpStream>], interest: EventFlags) -> Result<OwnedFd> {
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    for (index, stream) in (0..).zip(streams) {
        epoll::add(&poller, stream.borrow(), EventData::new_u64(index), interest)?;
    }
    Ok(poller)
}

fn when_ready(
    streams: &[impl Borrow<TcpStream>],
    poller: &OwnedFd,
    until: f64,
    mut act: impl FnMut(&TcpStream) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut events = Vec::with_capacity(BATCH);
    while let Some(timeout) = clock::timeout(until) {
        epoll::wait(poller, spare_capacity(&mut events), Some(&timeout))?;
        for event in events.drain(..) {
            let stream = streams[usize::try_from(event.data.u64())?].borrow();
            if act(stream).context("a connection broke")?.is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// No connection should end while it is measured.
fn read(mut stream: &TcpStream, buffer: &mut [u8]) -> Result<usize> {
    let length = unless_blocked(stream.read(buffer))?;
    ensure!(length != Some(0), "it was closed");
    Ok(length.unwrap_or(0))
}

pub fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::spread_over;

    #[test]
    fn a_sample_reaches_both_ends_and_repeats_nothing() {
        assert!(spread_over(10, 4).eq([0, 3, 6, 9]));
        assert!(spread_over(3, 100).eq([0, 1, 2]));
        assert!(spread_over(1, 100).eq([0]));
        assert_eq!(spread_over(0, 100).count(), 0);
        assert_eq!(spread_over(10_000, 100).last(), Some(9_999));
    }
}
