//! Doors: the relay's listeners, one for each port that the guest has lately connected to.
//! Only a SYN that we replay can reach one.

use super::token::Token;
use super::{EPOLL, Worker};
use crate::state::{Door, GuestId, Layer, Phase, State};
use crate::uplinks::{set_first_window, unspecified};
use netweir_flow::commit;
use netweir_flow::stream::Side;
use netweir_sys::{Errno, Fd, Result, epoll};
use netweir_wire::{Ip, TCP, cut};
use rustc_hash::FxHashMap;
use std::net::SocketAddr;

const BACKLOG: i32 = 4096;

/// The guest, whether it is IPv6, and the port.
type Key = (GuestId, bool, u16);

fn key_of(door: &Door) -> Key {
    (door.guest_id.get(), door.v6.get(), door.port.get())
}

pub struct Doors {
    index: FxHashMap<Key, u32>,
}

impl Doors {
    pub fn new(state: &State) -> Doors {
        let open = state.doors.iter().zip(0..).filter(|(door, _)| door.socket.get().is_some());
        Doors { index: open.map(|(door, id)| (key_of(door), id)).collect() }
    }
}

impl Worker {
    /// Lets a flow's held SYN through.
    pub(super) fn admit(&mut self, id: u32) {
        let flow = &self.state.flows[id];
        let (whose, guest, remote) = flow.key();
        let key = (whose, remote.is_v6(), remote.port());
        let Ok(at) = self.doors.index.get(&key).copied().map_or_else(|| self.open_door(key), Ok) else {
            return self.refuse(id, Errno::CONNREFUSED);
        };
        let (door, buffer) = (&self.state.doors[at as usize], self.pacing(flow.vif()).guest_buffer);
        door.last_used.set(self.now);
        if door.buffer.replace(buffer) != buffer {
            set_first_window(door.socket.get(), buffer);
        }
        let mut syn = flow.held();
        if self.is_impaired(flow) {
            cut::ask_for_small_segments(&Ip::new(guest.ip(), remote.ip(), TCP), &mut syn);
        }
        self.replay(whose, guest.ip(), remote.ip(), syn);
        // As a rule the handshake is over by the time that the send returns.
        self.accept_at_door(at);
    }

    /// In place of the one that has been unused longest. A guest that has half of them
    /// gives up one of its own.
    fn open_door(&mut self, key @ (guest, v6, port): Key) -> Result<u32> {
        let most = if self.quota() < 2048 { 32 } else { self.state.doors.len() };
        let doors = self.state.doors.iter().zip(0..).take(most);
        let own = |door: &Door| door.socket.get().is_some() && door.guest_id.get() == guest;
        let crowding = self.settings.shared && doors.clone().filter(|(door, _)| own(door)).count() >= most / 2;
        let oldest = doors.filter(|(door, _)| !crowding || own(door)).min_by_key(|(door, _)| door.last_used.get());
        let (door, id) = oldest.ok_or(Errno::NOBUFS)?;
        self.close_door(door);
        let socket = self.guest_blank(guest, false, v6)?;
        (socket.bind((unspecified(v6), port).into()))
            .and_then(|()| socket.listen(BACKLOG))
            .and_then(|()| EPOLL.add(socket, epoll::IN, Token::Door(id).pack()))
            .inspect_err(|_| socket.close())?;
        door.guest_id.set(guest);
        door.port.set(port);
        door.v6.set(v6);
        door.buffer.set(0);
        commit(&door.socket, socket);
        self.doors.index.insert(key, id);
        Ok(id)
    }

    fn close_door(&mut self, door: &Door) {
        let socket = door.socket.get();
        if socket.is_some() {
            commit(&door.socket, Fd::NONE);
            door.last_used.set(0);
            self.doors.index.remove(&key_of(door));
            socket.close();
        }
    }

    pub(super) fn close_doors(&mut self, guest: GuestId) {
        self.state.doors.iter().filter(|door| door.guest_id.get() == guest).for_each(|door| self.close_door(door));
    }

    pub(super) fn accept_at_door(&mut self, door: u32) {
        let Some(listener) = self.state.doors.get(door as usize).map(|door| door.socket.get()) else { return };
        if let Some((socket, guest)) = self.accept(listener, Token::Door(door), Layer::Guest) {
            self.welcome(door, socket, guest);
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
    pub(super) fn welcome(&mut self, door: u32, socket: Fd, guest: SocketAddr) {
        let whose = self.state.doors[door as usize].guest_id.get();
        let id = socket.local_address().ok().and_then(|remote| self.flows.find(whose, guest.into(), remote.into()));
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

    pub(super) fn open(&mut self, id: u32) {
        self.mark_open(id);
        if self.watch(id, Side::Guest) { self.advance(id) } else { self.reset(id) }
    }
}
