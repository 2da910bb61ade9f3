//! Taking over from a worker that died at any instruction. The first worker does the same,
//! and finds nothing to do.
//!
//! Only the flow that was in hand can differ from its record. For the others it is enough
//! to replay the journal and go on where their records say.

use super::token::Token;
use super::{EPOLL, Worker};
use crate::fixed;
use crate::state::{Origin, Phase, SIGNAL_SIZE};
use netweir_flow::commit;
use netweir_flow::stream::Side;
use netweir_sys::{Fd, TcpInfo, epoll};
use netweir_wire::Device;

/// A flow that this many workers have died of, each this soon after the last, is reset.
const STRIKES: u8 = 3;
const STRIKE_MEMORY: u64 = 10 * netweir_tree::SECOND;
/// A socket that was just accepted has the lowest free number, so at most this far above the others.
const ORPHAN_RANGE: i32 = 256;

/// For an entry that exists, modifying it makes its event come again.
pub fn watch_again(fd: Fd, flags: u32, token: Token) {
    let _ = EPOLL.add(fd, flags, token.pack()).or_else(|_| EPOLL.modify(fd, flags, token.pack()));
}

impl Worker {
    pub(super) fn recover(&mut self) {
        let (state, journal) = (self.state, &self.state.journal);
        watch_again(fixed::ORDERS, epoll::IN, Token::Orders);
        watch_again(fixed::NOTICES, epoll::EDGE, Token::Launcher);
        watch_again(fixed::WORKER_BELL, epoll::IN | epoll::EDGE, Token::Bell);
        self.guests.ids().into_iter().for_each(|guest| self.watch_guest(guest));
        self.roster.worker_asleep.set(false);
        let in_hand =
            journal.flow.get().checked_sub(1).filter(|&id| state.flows.get(id).is_some_and(|flow| flow.is_live()));
        let orphan = self.close_strays();
        for (_, flow) in state.flows.rows() {
            for flag in flow.queued.iter().chain([&flow.timed]) {
                flag.set(false);
            }
        }

        self.load_policy();
        // First the repair, since all that follows takes other flows in hand.
        if let Some(id) = in_hand {
            self.repair_stream(id);
        }
        match (orphan, Token::unpack(journal.accepting.get())) {
            (Some((socket, guest)), Some(Token::Door(door))) => self.welcome(door, socket, guest),
            (Some((socket, client)), Some(Token::Port(port))) => self.receive_client(port, socket, client),
            _ => commit(&journal.accepting, 0),
        }
        self.resume_flows();
        self.replay_journal(self.roster.faulted.is_set() && in_hand.is_none());
        self.resume_ports();
        self.review_flows();
        self.sweep_internal();
        self.end_probes_soon();
        self.outlets.keys().copied().collect::<Vec<_>>().into_iter().for_each(|row| self.watch_outlet(row));
        if state.notes.used() != 0 {
            self.tell_notes_soon();
        }
        self.recovered = true;
    }

    /// Closes every descriptor that no record owns, but for a socket that was being accepted.
    fn close_strays(&mut self) -> Option<(Fd, std::net::SocketAddr)> {
        let state = self.state;
        let flows = state
            .flows
            .rows()
            .filter(|(_, flow)| flow.is_live())
            .flat_map(|(_, flow)| Side::BOTH.map(|side| flow.socket(side)));
        let ports = state.ports.rows().filter(|(_, port)| port.is_live()).map(|(_, port)| port.socket.get());
        let mut owned: Vec<_> = flows.chain(ports).chain(state.doors.iter().map(|door| door.socket.get())).collect();
        owned.extend(state.pipes.iter().flat_map(std::cell::Cell::get).chain([state.watcher.get(), fixed::NULL]));
        owned.extend(self.guests.ids().into_iter().flat_map(|guest| state.guest(guest).handles.get().open()));
        owned.extend(
            state.outlets.rows().filter(|(_, outlet)| outlet.is_live()).flat_map(|(_, outlet)| outlet.descriptors()),
        );
        owned.extend(
            state.service_sockets[..self.policies.services.used() as usize].iter().map(|port| port.socket.get()),
        );
        owned.sort_unstable();

        let mut orphan = None;
        if state.journal.accepting.get() != 0 {
            // Services' connections have no records either.
            let connections =
                i32::try_from(self.policies.services.used().min(32) * netweir_plugin::MOST_CONNECTIONS).unwrap_or(0);
            let place = |socket: Fd| Some((socket.namespace().ok()?, socket.local_address().ok()?.port()));
            let listener = match Token::unpack(state.journal.accepting.get()) {
                Some(Token::Door(door)) => state.doors.get(door as usize).and_then(|door| place(door.socket.get())),
                Some(Token::Port(port)) => state.ports.get(port).and_then(|port| place(port.socket.get())),
                _ => None,
            };
            let end = owned.last().map_or(0, |last| last.0).max(fixed::FIRST_FREE.0) + ORPHAN_RANGE + connections;
            let mut strays = (fixed::FIRST_FREE.0..end).map(Fd).filter(|fd| owned.binary_search(fd).is_err());
            orphan = strays.find_map(|fd| Some((fd, fd.peer_address().ok().filter(|_| place(fd) == listener)?)));
        }
        owned.extend(orphan.map(|(fd, _)| fd));
        fixed::close_all_but(fixed::FIRST_FREE, owned);
        orphan
    }

    fn repair_stream(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        if self.roster.faulted.is_set() {
            let lately = self.now < flow.last_strike.replace(self.now) + STRIKE_MEMORY;
            flow.strikes.set(if lately { flow.strikes.get().saturating_add(1) } else { 1 });
            if flow.strikes.get() >= STRIKES {
                let (guest, remote) = (flow.guest.get().address(), flow.remote.get().address());
                self.tell(flow.guest_id(), &format!("reset the connection from {guest} to {remote}: it crashed the worker {STRIKES} times; please report this"));
                return self.reset(id);
            }
        }
        // A flow is touched only while we have both its sockets.
        if flow.phase.get() == Phase::OPEN && flow.socket(Side::Guest).is_some() {
            flow.stream.recover(&mut self.splicer(id));
            for side in Side::BOTH {
                self.charge_stream(flow, side);
                flow.blocked[side.direction()].set(false);
                if !flow.on_shelf.get() {
                    self.watch(id, side);
                }
            }
            // It may be half way between the two kinds of trigger.
            flow.level.set(true);
            self.set_trigger(id, false);
        }
    }

    fn resume_flows(&mut self) {
        for (id, flow) in self.state.flows.rows().filter(|(_, flow)| flow.is_live()) {
            self.take_in_hand(id);
            // The lists may have changed while there was no worker.
            if ![Phase::HELD, Phase::REFUSED].contains(&flow.phase.get()) && !self.still_clear(id) {
                continue;
            }
            // A socket that has connected or failed, and is closed, would start again if told to connect.
            let failed = |side| {
                let answered = |info: &TcpInfo| info.bytes_acked > 0 || flow.stream.from(side).hung_up.get();
                flow.socket(side).tcp_info().is_ok_and(|info| info.is_closed() && answered(&info))
            };
            match flow.phase.get() {
                Phase::CONNECTING if failed(Side::Host) => self.host_answered(id, epoll::HANGUP),
                Phase::CONNECTING => self.start_connecting(id),
                Phase::TUNNELLING => self.tunnel(id),
                Phase::ADMITTING if flow.socket(Side::Guest).is_some() => self.open(id),
                Phase::ADMITTING => self.admit(id),
                Phase::DIALING if failed(Side::Guest) => self.guest_answered(id, epoll::HANGUP),
                Phase::DIALING => self.dial(id),
                Phase::REFUSED => self.repeat_refusal(id),
                Phase::HELD => {}
                _ => {
                    if flow.probing.get() {
                        self.look_again(id);
                    }
                    self.read_again(flow);
                    self.advance(id);
                }
            }
            self.roster.heartbeat.count();
        }
        if self.flows.live() > 0 {
            self.sweep_soon();
        }
    }

    /// If the last worker died of something other than a flow, it may have been a frame.
    fn replay_journal(&mut self, distrust_frames: bool) {
        let journal = &self.state.journal;
        // Old events do no harm: what they say of a connection stays true, or is found out.
        for event in &journal.events {
            if let Some(Token::Stream { .. }) = Token::unpack(event.get().token) {
                self.dispatch(event.get());
            }
        }
        for device in [Device::Link, Device::Loopback] {
            if distrust_frames {
                journal.signals[device as usize].iter().for_each(|slot| slot.set([0; SIGNAL_SIZE]));
            }
            self.handle_signals(device, usize::MAX);
        }
    }

    fn resume_ports(&mut self) {
        self.close_watched();
        for (id, port) in self.state.ports.rows() {
            self.watch_port(id);
            match port.origin.get() {
                Origin::PUBLISHED => self.match_published(port.guest_id.get(), port.guest.get().port()),
                origin if origin.is_mapping() => self.sweep_mappings_soon(),
                _ => {}
            }
        }
        // Which ports the loopback's filter overlooks was known only to the last worker.
        if self.roster.restarts.is_set() || self.roster.upgrades.is_set() {
            for guest in self.guests.ids() {
                self.guests[guest].refusals.start_afresh();
                self.refilter_loopback(guest);
            }
        }
    }
}
