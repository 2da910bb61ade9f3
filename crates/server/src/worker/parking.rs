//! Clients of a guest that can be handed sockets.
//!
//! Each is dialled through as usual, so that the guest's own listener wakes its program. Nothing
//! moves until that has accepted, and the controller has given it the host socket instead.

use super::{EPOLL, Worker};
use crate::orders::Tally;
use crate::state::{Flow, GuestId, HostKey, Protocol, Reading};
use crate::uplinks::Pacing;
use netweir_flow::stream::Side;
use netweir_flow::{Endpoint, commit};
use netweir_sys::{Errno, Result};
use netweir_tree::{Direction, Framing, MILLISECOND, add};
use std::net::SocketAddr;

/// A listener that defers its clients until they send would otherwise never wake.
const PARKING_TIME: u64 = 100 * MILLISECOND;

impl Worker {
    /// For a client that is about to be dialled through.
    pub(super) fn park(&mut self, flow: &Flow) {
        let same_ends =
            || flow.socket(Side::Host).local_address().is_ok_and(|own| Endpoint::from(own) == flow.guest.get());
        if self.guests[flow.guest_id()].settings.sockets
            && !self.guests[flow.guest_id()].deferring.contains(&flow.guest.get().port())
            && self.paths(flow.vif()).iter().all(|path| path.is_free() && path.background.is_none())
            && !self.is_impaired(flow)
            && flow.paced.get() == Pacing::default()
            && same_ends()
        {
            flow.since.set(self.now);
            commit(&flow.berth.reading, Reading::PARKED);
        }
    }

    /// If so, it is looked at again.
    pub(super) fn stays_parked(&mut self, id: u32) -> bool {
        let flow = &self.state.flows[id];
        let stays = self.now < flow.since.get() + PARKING_TIME;
        if stays {
            self.look_again(id)
        } else {
            commit(&flow.berth.reading, Reading::NONE)
        }
        stays
    }

    /// The flow whose host socket may be given away. One that may not goes on over frames.
    pub(super) fn offer(&mut self, guest: GuestId, [own, client]: [SocketAddr; 2], wanted: bool) -> Result<u32> {
        let id = self.flows.find(guest, own.into(), client.into()).ok_or(Errno::NOENT)?;
        let flow = self.take_in_hand(id);
        if flow.berth.reading.get() != Reading::PARKED {
            return Err(Errno::NOENT);
        }
        // An IPv6 listener's program expects IPv6 addresses, and the client its own port.
        let alike = flow.socket(Side::Host).peer_address() == Ok(client) && flow.paced.get() == Pacing::default();
        if wanted && alike {
            return Ok(id);
        }
        commit(&flow.berth.reading, Reading::NONE);
        self.look_again(id);
        Err(Errno::NOENT)
    }

    /// Once the controller has a copy of its host socket.
    pub(super) fn give_up(&mut self, id: u32) {
        EPOLL.remove(self.state.flows[id].socket(Side::Host));
        self.reset(id);
    }

    pub(super) fn count_handed(&mut self, tallies: &[Tally]) {
        for &(account, [connections, up, down]) in tallies {
            let ((guest, serial), peer) = (account.guest, Endpoint::from(account.peer));
            add(&self.state.counters.connections, connections);
            for (direction, payload) in Direction::BOTH.into_iter().zip([up, down]) {
                let load = Framing::new(peer.is_v6()).stream(payload);
                for vif in self.tree[direction].ancestry(netweir_tree::VifId(account.vif)) {
                    let counters = &self.state.vifs[vif.index()].lanes[direction].counters;
                    add(&counters.bytes, load.bytes);
                    add(&counters.packets, load.packets);
                }
            }
            if self.serial_of(guest) == serial {
                add(&self.state.guest(guest).flows, connections);
                let key = HostKey { endpoint: peer, protocol: Protocol::TCP, inbound: account.inbound.into() };
                self.ledger
                    .row(guest, key)
                    .inspect(|row| row.bytes.iter().zip([up, down]).for_each(|(sum, bytes)| add(sum, bytes)));
            }
        }
    }
}
