//! Whose a client's packet is, and which way it goes. Guests share the host's addresses, so its flow tells.

use super::rights::Caller;
use super::{Controller, sorting};
use crate::guests::command::describe;
use crate::orders::{self, Order};
use crate::state::{GuestId, Protocol};
use crate::worker::ends;
use netweir_flow::Endpoint;
use netweir_sys::{Errno, Fd};
use netweir_tree::VifId;
use netweir_wire::{Frame, MTU};
use rustix::fs::{MemfdFlags, memfd_create};

impl Controller {
    pub(super) fn inject(&mut self, caller: Caller, top: VifId, frame: &[u8]) -> Result<(), String> {
        self.may_use(caller, top)?;
        let packet = Frame::bare(frame).filter(|packet| packet.fragment.is_none());
        let (packet, (protocol, from, to)) = packet
            .and_then(|packet| Some((packet, ends(&packet)?)))
            .ok_or("the packet is not a whole Ethernet frame of TCP, UDP or ping; only those are carried")?;
        if protocol == Protocol::TCP && packet.payload.len() + packet.ip.header_size() > MTU {
            return Err(format!("a TCP packet may have {MTU} bytes; split it"));
        }
        let (guest, up) = self.sender_or_receiver(caller, top, protocol, [from, to]).ok_or_else(|| {
            format!(
                "no flow in {} is between {} and {}; only a datagram can begin one, from or to the only guest there",
                self.spell(top),
                from.address(),
                to.address()
            )
        })?;
        let failed = |errno| match errno {
            Errno::INVAL => "the packet is malformed, or cannot be routed".into(),
            _ => format!("cannot inject the packet: {}", describe(errno)),
        };
        if let Some(visitor) = self.visitors.get_mut(&guest).filter(|_| protocol == Protocol::TCP) {
            visitor.open_taps().map_err(failed)?;
        }
        // It may be longer than an order.
        let file = memfd_create("weir-frame", MemfdFlags::CLOEXEC).map_err(failed)?;
        rustix::io::write(&file, frame).map_err(failed)?;
        orders::give_with(&Order::Inject { guest, up }, &[Fd::of(&file)]).map(drop).map_err(failed)
    }

    /// The guest, and whether it is the sender.
    fn sender_or_receiver(
        &self,
        caller: Caller,
        top: VifId,
        protocol: Protocol,
        [from, to]: [Endpoint; 2],
    ) -> Option<(GuestId, bool)> {
        let is_ours = |guest, vif| self.may_watch(caller, guest) && self.catalog.is_within(vif, top);
        let mut alike = sorting::flows(self.state)
            .filter(|seen| seen.protocol == protocol.transport() && !seen.internal)
            .filter(|seen| [[from, to], [to, from]].contains(&[seen.local, seen.remote]))
            .peekable();
        if alike.peek().is_some() || protocol == Protocol::TCP {
            let seen = alike.find(|seen| is_ours(seen.berth.guest.get(), seen.berth.vif.get()))?;
            return Some((seen.berth.guest.get(), seen.local == from));
        }
        let mut guests = self.running().filter(|visitor| is_ours(visitor.id, visitor.terms.vif));
        let guest = guests.next().filter(|_| guests.next().is_none())?.id;
        let is_own = |end: Endpoint| self.state.guest(guest).is_local(end.ip());
        (is_own(from) || is_own(to)).then(|| (guest, is_own(from)))
    }
}
