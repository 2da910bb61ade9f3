//! Doors: the relay's listeners, one for each port that the guest has lately connected to.
//! Only a SYN that we replay can reach one.

use super::token::Token;
use super::{EPOLL, Worker};
use crate::state::{Layer, Phase, State};
use crate::uplinks::unspecified;
use netweir_flow::commit;
use netweir_flow::stream::Side;
use netweir_sys::{Errno, Fd, Result, epoll};
use rustc_hash::FxHashMap;
use std::net::SocketAddr;

const BACKLOG: i32 = 4096;

pub struct Doors {
    index: FxHashMap<(bool, u16), u32>,
}

impl Doors {
    pub fn new(state: &State) -> Doors {
        let open = state.doors.iter().zip(0..).filter(|(door, _)| door.socket.get().is_some());
        Doors { index: open.map(|(door, id)| ((door.v6.get(), door.port.get()), id)).collect() }
    }
}

impl Worker {
    /// Lets a flow's held SYN through.
    pub(super) fn admit(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let (guest, remote) = flow.key();
        match self.door(remote.is_v6(), remote.port()) {
            Ok(door) => {
                self.replay(guest.ip(), remote.ip(), flow.held());
                // As a rule the handshake is over by the time that the send returns.
                self.accept_at_door(door);
            }
            Err(_) => self.refuse(id, Errno::CONNREFUSED),
        }
    }

    fn door(&mut self, v6: bool, port: u16) -> Result<u32> {
        let id = self.doors.index.get(&(v6, port)).copied().map_or_else(|| self.open_door(v6, port), Ok)?;
        self.state.doors[id as usize].last_used.set(self.now);
        Ok(id)
    }

    /// In place of the one that has been unused longest.
    fn open_door(&mut self, v6: bool, port: u16) -> Result<u32> {
        let most = if self.supply.quota() < 2048 { 32 } else { self.state.doors.len() };
        let (door, id) = self
            .state
            .doors
            .iter()
            .zip(0..)
            .take(most)
            .min_by_key(|(door, _)| door.last_used.get())
            .ok_or(Errno::NOBUFS)?;
        let old = door.socket.get();
        if old.is_some() {
            commit(&door.socket, Fd::NONE);
            self.doors.index.remove(&(door.v6.get(), door.port.get()));
            old.close();
        }
        let socket = self.supply.blank(false, v6)?;
        self.pacing.prepare_guest(socket);
        (socket.bind((unspecified(v6), port).into()))
            .and_then(|()| socket.listen(BACKLOG))
            .and_then(|()| EPOLL.add(socket, epoll::IN, Token::Door(id).pack()))
            .inspect_err(|_| socket.close())?;
        door.port.set(port);
        door.v6.set(v6);
        commit(&door.socket, socket);
        self.doors.index.insert((v6, port), id);
        Ok(id)
    }

    pub(super) fn accept_at_door(&mut self, door: u32) {
        let Some(listener) = self.state.doors.get(door as usize).map(|door| door.socket.get()) else { return };
        if let Some((socket, guest)) = self.accept(listener, Token::Door(door), Layer::Guest) {
            self.welcome(socket, guest);
        }
    }

    /// Accepts a socket, and leaves word that it is not yet in a record.
    pub(super) fn accept(&mut self, listener: Fd, token: Token, layer: Layer) -> Option<(Fd, SocketAddr)> {
        self.make_room();
        commit(&self.state.journal.accepting, token.pack());
        if let Ok((socket, peer)) = self.meter.within(layer, || listener.accept()) {
            match peer {
                Some(peer) => return Some((socket, peer)),
                None => socket.close(),
            }
        }
        commit(&self.state.journal.accepting, 0);
        None
    }

    /// Joins a socket from a door to the flow whose SYN it answers.
    pub(super) fn welcome(&mut self, socket: Fd, guest: SocketAddr) {
        let id = socket.local_address().ok().and_then(|remote| self.flows.find(guest.into(), remote.into()));
        let id = id.filter(|&id| self.state.flows[id].phase.get() == Phase::ADMITTING);
        if let Some(id) = id {
            commit(&self.take_in_hand(id).sockets[Side::Guest as usize], socket);
        } else {
            socket.close();
        }
        commit(&self.state.journal.accepting, 0);
        if let Some(id) = id {
            self.open(id);
        }
    }

    /// Both sockets are connected.
    pub(super) fn open(&mut self, id: u32) {
        commit(&self.state.flows[id].phase, Phase::OPEN);
        if self.watch(id, Side::Guest) { self.advance(id) } else { self.reset(id) }
    }
}
