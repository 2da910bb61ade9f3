//! The pump for QEMU's stream socket: each frame comes behind its length, in four bytes, and has no offloads.

use super::Stop;
use super::port::{LARGEST_FRAME, Port, TURN};
use netweir_sys::spool::Spool;
use netweir_sys::{Errno, Fd};
use rustix::event::PollFlags;
use std::convert::Infallible;
use vm_memory::VolatileSlice;

const PREFIX: usize = 4;
/// QEMU's own limit.
const LONGEST: usize = 4096 + 65536;
/// So much is gathered for one write.
const BATCH: usize = 128 << 10;

pub fn pump(port: &mut Port, socket: Fd, up: &mut Spool, down: &mut Spool) -> Result<Infallible, Stop> {
    let mut readable = true;
    loop {
        take_frames(port, up)?;
        if readable {
            match up.read_from(socket) {
                Ok(1..) => take_frames(port, up)?,
                Err(Errno::AGAIN) => {}
                _ => return Err(Stop::HungUp),
            }
        }
        let has_more = give_frames(port, down);
        if !down.filled().is_empty() && down.write_to(socket).is_err_and(|errno| errno != Errno::AGAIN) {
            // What it wrote before it hung up is still to be read.
            down.consume(Spool::SIZE);
        }
        let is_clear = down.filled().is_empty();
        let sources = [(socket, PollFlags::IN), (socket, if is_clear { PollFlags::empty() } else { PollFlags::OUT })];
        [readable, _] = port.wait(sources, is_clear, !(is_clear && has_more));
    }
}

fn take_frames(port: &mut Port, up: &mut Spool) -> Result<(), Stop> {
    while let Some((prefix, rest)) = up.filled().split_first_chunk_mut::<PREFIX>() {
        let size = Some(u32::from_be_bytes(*prefix) as usize).filter(|&size| size <= LONGEST).ok_or(Stop::BadLength)?;
        let Some(frame) = rest.get_mut(..size) else { break };
        port.send(&[VolatileSlice::from(frame)], 0);
        up.consume(PREFIX + size);
    }
    port.flush();
    Ok(())
}

/// True if more may be waiting.
fn give_frames(port: &mut Port, down: &mut Spool) -> bool {
    for _ in 0..16 * TURN {
        let is_full = down.filled().len() >= BATCH;
        let Some(room) = down.room().get_mut(..PREFIX + LARGEST_FRAME).filter(|_| !is_full) else { return true };
        let size = match port.pending.pop_front() {
            Some(frame) => {
                room[PREFIX..][..frame.len()].copy_from_slice(&frame);
                frame.len()
            }
            None => match port.receive_plain(&mut room[PREFIX..]) {
                Some(size) => size,
                None => return !port.pending.is_empty(),
            },
        };
        if size > 0 {
            room[..PREFIX].copy_from_slice(&u32::try_from(size).unwrap_or(0).to_be_bytes());
            down.produce(PREFIX + size);
        }
    }
    true
}
