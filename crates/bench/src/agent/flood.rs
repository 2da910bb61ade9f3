//! UDP as fast as it can be sent and counted, so that the contender between the two is the limit.

use super::datagrams::PAYLOAD;
use crate::clock;
use anyhow::{Context, Result};
use netweir_sys::datagram::{Envelope, Inbox, Outbox, UDP_GRO};
use netweir_sys::{Errno, Fd};
use std::net::UdpSocket;

const SOL_UDP: i32 = 17;
/// Datagrams in a call, or with GSO in a message, which holds less than 64 KiB.
const BURST: u32 = 44;
/// Messages read in a call.
const BATCH: usize = 64;
/// The receiver naps when it has nothing. If it waited on its socket, the contender would pay for waking it.
const NAP: f64 = 200e-6;

/// Gives the datagrams a second that the socket took.
pub fn send(socket: &UdpSocket, gso: bool, until: f64) -> Result<f64> {
    let burst = vec![0; BURST as usize * PAYLOAD];
    let (size, each) = if gso { (burst.len(), BURST) } else { (PAYLOAD, 1) };
    let envelope = Envelope { segment: gso.then_some(PAYLOAD.try_into()?), ..Envelope::default() };
    let (start, mut sent) = (clock::now(), 0.0);
    while clock::now() < until {
        sent += f64::from(BURST - each * offer(socket, &envelope, burst.chunks(size))?);
    }
    Ok(sent / (clock::now() - start))
}

/// Sends in one call, and gives the number of messages for which there was no room.
pub fn offer<'a>(socket: &UdpSocket, envelope: &Envelope, messages: impl Iterator<Item = &'a [u8]>) -> Result<u32> {
    let (mut outbox, mut left, mut outcome) = (Outbox::default(), 0, Ok(()));
    messages.for_each(|message| outbox.push(envelope, [message]));
    outbox.send(Fd::of(socket), |_, errno| match errno {
        Errno::AGAIN | Errno::NOBUFS => left += 1,
        _ => outcome = Err(errno),
    });
    outcome.map(|()| left).context("cannot send datagrams")
}

/// Gives the datagrams a second that arrived since `from`.
pub fn count(socket: &UdpSocket, from: f64, until: f64) -> Result<f64> {
    let (mut reader, mut bytes) = (Reader::new(socket)?, 0);
    while let Some(now) = Some(clock::now()).filter(|now| *now < until) {
        match reader.read()?.map(<[u8]>::len).sum() {
            0 => clock::sleep(NAP),
            _ if now < from => {}
            length => bytes += length,
        }
    }
    Ok((bytes / PAYLOAD) as f64 / (until - from))
}

/// Reads with GRO and `recvmmsg`.
pub struct Reader<'a> {
    socket: &'a UdpSocket,
    inbox: Inbox,
}

impl<'a> Reader<'a> {
    pub fn new(socket: &'a UdpSocket) -> Result<Self> {
        Fd::of(socket).enable(SOL_UDP, UDP_GRO).context("cannot turn GRO on")?;
        Ok(Self { socket, inbox: Inbox::default() })
    }

    /// The messages that are waiting, each of one datagram or more.
    pub fn read(&mut self) -> Result<impl Iterator<Item = &[u8]>> {
        let count = match self.inbox.receive(Fd::of(self.socket), BATCH, 0) {
            Err(Errno::AGAIN) => 0,
            other => other.context("cannot receive datagrams")?,
        };
        Ok((0..count).map(|index| self.inbox.data(index)))
    }
}
