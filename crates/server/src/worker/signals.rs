//! The TCP segments that the filters keep from the kernel until we have judged them.

use super::Worker;
use crate::state::{GuestId, Handle, Layer, SIGNAL_SIZE};
use netweir_flow::commit;
use netweir_sys::packet;
use netweir_wire::{Device, Frame, Segment};

impl Worker {
    pub(super) fn read_signals(&mut self, guest: GuestId, device: Device) {
        let socket = self.state.guest(guest).fd(Handle::signals(device));
        commit(&self.state.journal.signalling[device as usize], guest);
        let slots = &self.state.journal.signals[device as usize];
        let count = self.meter.within(Layer::Guest, || packet::receive_into(socket, slots)).unwrap_or(0);
        self.meter.frames(count, 0);
        self.handle_signals(device, count);
    }

    /// Handles the first `count` frames in the journal. Handling one twice does no harm.
    pub(super) fn handle_signals(&mut self, device: Device, count: usize) {
        let guest = self.state.journal.signalling[device as usize].get();
        for slot in self.state.journal.signals[device as usize].iter().take(count) {
            let frame = slot.get();
            if let Some(packet) = Frame::bare(&frame)
                && let Some(segment) = Segment::parse(&packet.ip, packet.payload)
            {
                match device {
                    Device::Link if segment.syn => self.link_syn(guest, &segment, packet.ip.tos),
                    Device::Link => self.guest_probed(guest, &segment),
                    Device::Loopback => self.loopback_refused(guest, &segment),
                }
            }
            commit(slot, [0; SIGNAL_SIZE]);
        }
    }

    /// Lets a held segment of the guest's through to the relay.
    pub(super) fn replay(
        &mut self,
        whose: GuestId,
        guest: std::net::IpAddr,
        remote: std::net::IpAddr,
        header: Vec<u8>,
    ) {
        self.inject(
            whose,
            Handle::LinkReplay,
            Device::Link,
            &netweir_wire::Ip::new(guest, remote, netweir_wire::TCP),
            header,
        );
    }
}
