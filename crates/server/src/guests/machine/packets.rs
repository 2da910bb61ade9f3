//! The pump for a socket that keeps boundaries: each message is a frame, without offloads.

use super::Stop;
use super::port::{LARGEST_FRAME, Port, TURN};
use netweir_sys::{Errno, Fd};
use rustix::event::PollFlags;
use std::convert::Infallible;
use vm_memory::VolatileSlice;

pub fn pump(port: &mut Port, socket: Fd) -> Result<Infallible, Stop> {
    let mut buffer = vec![0; LARGEST_FRAME + 1];
    loop {
        for _ in 0..TURN {
            match socket.receive(&mut buffer, libc::MSG_DONTWAIT) {
                Ok(size @ 1..) => port.send(&[VolatileSlice::from(&mut buffer[..size])], 0),
                Err(Errno::AGAIN) => break,
                _ => {
                    port.flush();
                    return Err(Stop::HungUp);
                }
            }
        }
        port.flush();
        for _ in 0..TURN {
            let frame = port
                .pending
                .pop_front()
                .or_else(|| port.receive_plain(&mut buffer).map(|size| buffer[..size].to_vec()));
            let Some(frame) = frame else { break };
            if !frame.is_empty() && socket.send(&frame, libc::MSG_DONTWAIT) == Err(Errno::AGAIN) {
                port.pending.push_front(frame);
                break;
            }
        }
        let is_clear = port.pending.is_empty();
        port.wait(
            [(socket, PollFlags::IN), (socket, if is_clear { PollFlags::empty() } else { PollFlags::OUT })],
            is_clear,
            true,
        );
    }
}
