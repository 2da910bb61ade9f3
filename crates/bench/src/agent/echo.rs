//! A one-threaded echo server for many connections that each say little, and for datagrams.

use super::connections::{BATCH, listener};
use anyhow::Result;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};

const LISTENER: u64 = u64::MAX;
const DATAGRAMS: u64 = u64::MAX - 1;

/// Serves until killed.
pub fn serve(address: SocketAddr) -> Result<()> {
    let datagrams = UdpSocket::bind(address)?;
    datagrams.set_nonblocking(true)?;
    let listener = listener(address)?;
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&poller, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    epoll::add(&poller, &datagrams, EventData::new_u64(DATAGRAMS), EventFlags::IN)?;
    let mut streams: Vec<Option<TcpStream>> = Vec::new();
    let mut events = Vec::with_capacity(BATCH);
    loop {
        epoll::wait(&poller, spare_capacity(&mut events), None)?;
        for event in events.drain(..) {
            if event.data.u64() == LISTENER {
                while let Ok((stream, _)) = listener.accept() {
                    stream.set_nodelay(true)?;
                    epoll::add(&poller, &stream, EventData::new_u64(streams.len() as u64), EventFlags::IN)?;
                    streams.push(Some(stream));
                }
            } else if event.data.u64() == DATAGRAMS {
                let mut buffer = [0; 256];
                let _ = datagrams
                    .recv_from(&mut buffer)
                    .and_then(|(length, from)| datagrams.send_to(&buffer[..length], from));
            } else {
                streams[usize::try_from(event.data.u64())?].take_if(|stream| !echo(stream));
            }
        }
    }
}

/// Returns whether the connection is still open.
fn echo(stream: &mut TcpStream) -> bool {
    let mut buffer = [0; 256];
    matches!(stream.read(&mut buffer), Ok(length @ 1..) if stream.write_all(&buffer[..length]).is_ok())
}
