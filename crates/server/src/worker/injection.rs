//! A client's packet, which takes its flow's whole way: the lists, every gate and every stage.

use super::Worker;
use super::detour::device_of;
use super::gates::Leg;
use super::internal::ends;
use super::watch::Tag;
use crate::state::{GuestId, Handle, Protocol};
use netweir_flow::runs::Datagram;
use netweir_sys::{Errno, Result};
use netweir_tree::Direction;
use netweir_wire::{Frame, Udp, build};
use std::os::fd::OwnedFd;

/// More than any frame has.
const ROOM: usize = 1 << 17;

impl Worker {
    pub(super) fn take_injected(&mut self, guest: GuestId, up: bool, file: &OwnedFd) -> Result<()> {
        let mut frame = vec![0; ROOM];
        let size = rustix::io::pread(file, &mut frame[..], 0)?;
        let sent = self.send_injected(guest, if up { Direction::Up } else { Direction::Down }, &frame[..size]);
        netweir_flow::commit(&self.state.journal.flow, 0);
        sent.ok_or(Errno::INVAL)
    }

    fn send_injected(&mut self, guest: GuestId, direction: Direction, frame: &[u8]) -> Option<()> {
        let packet = Frame::bare(frame)?;
        let (protocol, from, to) = ends(&packet)?;
        let (own, remote) = if direction == Direction::Up { (from, to) } else { (to, from) };
        if protocol == Protocol::TCP {
            let flow = &self.state.flows[self.flows.find(guest, own, remote)?];
            let exit = match direction {
                _ if flow.local.get() => Handle::LoopbackDatagrams,
                Direction::Up => Handle::GuestTap,
                Direction::Down => Handle::RelayTap,
            };
            // Its checksums are made anew.
            let frame = build::frames(device_of(exit), &packet.ip, packet.payload.to_vec(), 0).pop()?;
            self.carry_segment(Leg { tag: Tag::of(&flow.berth), direction, after: None }, exit, &frame);
            return Some(());
        }
        let data = match protocol {
            Protocol::UDP => Udp::parse(&packet.ip, packet.payload).filter(Udp::is_whole)?.data,
            _ => packet.payload,
        };
        let conversation = self.conversation_towards((guest, protocol, own, remote))?;
        self.screen(direction, &[Datagram { conversation, ttl: packet.ip.ttl, tos: packet.ip.tos, data }], None);
        Some(())
    }
}
