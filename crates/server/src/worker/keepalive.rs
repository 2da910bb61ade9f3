//! Keep-alive, end to end.
//!
//! The relay would answer the guest's probes itself, and hide a dead peer. So each probe
//! is held while the host socket probes the real peer, and let through only if that one
//! answers. The guest's own timers then decide when the connection is dead.

use super::Worker;
use crate::state::{GuestId, Phase};
use netweir_flow::stream::Side;
use netweir_tree::{MILLISECOND, SECOND};
use netweir_wire::Segment;

/// A peer that was heard from this recently is not asked again.
const FRESH_MS: u64 = 500;
/// The host socket's own probe leaves within a second; then its answer gets this long.
const PATIENCE: u64 = 5 * SECOND;

impl Worker {
    pub(super) fn guest_probed(&mut self, whose: GuestId, probe: &Segment) {
        let id = self.flows.find(whose, probe.source.into(), probe.destination.into());
        let id = id.filter(|&id| self.take_in_hand(id).phase.get() == Phase::OPEN && self.unshelve(id));
        let idle = |&id: &u32| {
            let flow = &self.state.flows[id];
            let guest = flow.socket(Side::Guest);
            // With data waiting either way, it is about the window, and must not be delayed.
            !flow.stream.is_broken() && guest.unacknowledged() == Ok(0) && guest.unread() == Ok(0)
        };
        let Some(id) = id.filter(idle) else {
            return self.replay(whose, probe.source.ip(), probe.destination.ip(), probe.header.to_vec());
        };
        let flow = &self.state.flows[id];
        flow.hold(probe.header);
        flow.since.set(self.now);
        flow.probing.set(true);
        let host = flow.socket(Side::Host);
        let _ = host.enable(libc::SOL_SOCKET, libc::SO_KEEPALIVE);
        // Setting this sends a probe at once if the peer has been silent that long.
        let _ = host.set(libc::SOL_TCP, libc::TCP_KEEPIDLE, &1i32);
        self.look_again(id);
    }

    pub(super) fn check_probe(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        if !flow.probing.get() {
            return;
        }
        let (host, waited) = (flow.socket(Side::Host), self.now.saturating_sub(flow.since.get()));
        let answered = host.tcp_info().is_ok_and(|info| u64::from(info.last_ack_ms) <= waited / MILLISECOND + FRESH_MS);
        if answered {
            self.replay(flow.guest_id(), flow.guest.get().ip(), flow.remote.get().ip(), flow.held());
        }
        if answered || waited > PATIENCE {
            let _ = host.set(libc::SOL_SOCKET, libc::SO_KEEPALIVE, &0i32);
            flow.probing.set(false);
        } else {
            self.look_again(id);
        }
    }
}
