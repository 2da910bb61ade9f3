//! DHCP for a namespace that we have not configured.

use super::Duty;
use netweir_server::Running;
use netweir_server::guests::machine::lan::Offer;
use netweir_sys::Fd;
use std::os::fd::OwnedFd;

pub struct Clerk {
    pub socket: OwnedFd,
    pub offer: Offer,
}

impl Duty for Clerk {
    fn sources(&self) -> Vec<Fd> {
        vec![Fd::of(&self.socket)]
    }

    fn tend(&mut self, _: &Running) -> Option<i32> {
        let (socket, mut frame) = (Fd::of(&self.socket), [0; 2048]);
        let size = socket.receive(&mut frame, libc::MSG_DONTWAIT).ok()?;
        let _ = socket.send(&self.offer.answer(&frame[..size]).reply?, libc::MSG_DONTWAIT);
        None
    }
}
