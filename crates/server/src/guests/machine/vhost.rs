//! The back end of the vhost-user protocol, for a network device with one pair of queues.
//!
//! The `vhost` crate refuses two things that front ends do: QEMU enables rings before it sets
//! features, and User-Mode Linux pads its memory table.

use super::memory::{Bounds, Memory};
use super::queue::{self, Queue, Rings};
use netweir_sys::{Fd, passing};
use std::os::fd::OwnedFd;

const CHECKSUMS: u64 = 1 << 0;
pub const GUEST_OFFLOADS: u64 = 1 << 1 | 1 << 7 | 1 << 8;
const HOST_SEGMENTATION: u64 = 1 << 11 | 1 << 12;
pub const MERGEABLE: u64 = 1 << 15;
const ANY_LAYOUT: u64 = 1 << 27;
const INDIRECT: u64 = 1 << 28;
const EVENT_INDEX: u64 = 1 << 29;
const PROTOCOL: u64 = 1 << 30;
pub const VERSION_1: u64 = 1 << 32;
const FEATURES: u64 = CHECKSUMS
    | GUEST_OFFLOADS
    | HOST_SEGMENTATION
    | MERGEABLE
    | ANY_LAYOUT
    | INDIRECT
    | EVENT_INDEX
    | PROTOCOL
    | VERSION_1;
const REPLY_ACK: u64 = 1 << 3;
/// We make no requests, but User-Mode Linux has no interrupt without the channel for them.
const BACKEND_REQUESTS: u64 = 1 << 5;

const GET_FEATURES: u32 = 1;
const SET_FEATURES: u32 = 2;
const SET_OWNER: u32 = 3;
const RESET_OWNER: u32 = 4;
const SET_MEM_TABLE: u32 = 5;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_ADDR: u32 = 9;
const SET_VRING_BASE: u32 = 10;
const GET_VRING_BASE: u32 = 11;
const SET_VRING_KICK: u32 = 12;
const SET_VRING_CALL: u32 = 13;
const SET_VRING_ERR: u32 = 14;
const GET_PROTOCOL_FEATURES: u32 = 15;
const SET_PROTOCOL_FEATURES: u32 = 16;
const SET_VRING_ENABLE: u32 = 18;
const SET_BACKEND_REQ_FD: u32 = 21;

/// In a message's flags.
const VERSION: u32 = 1;
const IS_REPLY: u32 = 4;
const NEEDS_REPLY: u32 = 8;
const LONGEST: u32 = 4096;
/// For the whole of a message.
const PATIENCE: u64 = 2 * netweir_tree::SECOND;
const UNSHARED: &str = "its memory is not shared with us; give QEMU `-object memory-backend-memfd,id=m,share=on,size=SIZE -machine memory-backend=m`";

#[derive(Default)]
pub struct Ring {
    rings: Rings,
    pub kick: Option<OwnedFd>,
    pub call: Option<OwnedFd>,
    enabled: bool,
}

#[derive(Default)]
pub struct Device {
    features: u64,
    memory: Memory,
    channel: Option<OwnedFd>,
    /// For receiving, then for sending.
    pub rings: [Ring; 2],
}

fn read_exactly(socket: Fd, mut buffer: &mut [u8], fds: &mut Vec<OwnedFd>, deadline: u64) -> Option<()> {
    while !buffer.is_empty() {
        let left = i32::try_from(deadline.checked_sub(netweir_sys::now())? / netweir_tree::MILLISECOND).ok()?;
        let (size @ 1.., more) =
            (socket.poll(libc::POLLIN, left) != 0).then(|| passing::receive(socket, buffer).ok())??
        else {
            return None;
        };
        fds.extend(more);
        fds.truncate(passing::MOST);
        buffer = &mut buffer[size..];
    }
    Some(())
}

impl Device {
    pub fn has(&self, features: u64) -> bool {
        self.features & features == features
    }

    /// For a pump only: it touches memory that the front end can take away.
    pub fn queue(&self, index: usize) -> Option<Queue<'_>> {
        Queue::new(&self.memory, self.rings.get(index)?.rings, self.has(EVENT_INDEX))
    }

    pub fn is_ready(&self) -> bool {
        let is_started = |ring: &Ring| ring.kick.is_some() && (ring.enabled || !self.has(PROTOCOL));
        self.rings.iter().all(|ring| is_started(ring) && ring.rings.find(&self.memory).is_some())
    }

    pub fn descriptors(&self) -> impl Iterator<Item = Fd> {
        self.rings.iter().flat_map(|ring| [&ring.kick, &ring.call]).flatten().map(Fd::of)
    }

    /// Carries out one message, while no pump runs. An error ends the connection; it says why, unless the front end has hung up.
    pub fn obey(&mut self, socket: Fd) -> Result<(), Option<String>> {
        let (mut header, mut fds) = ([[0; 4]; 3], Vec::new());
        let deadline = netweir_sys::now() + PATIENCE;
        read_exactly(socket, header.as_flattened_mut(), &mut fds, deadline).ok_or(None)?;
        let [request, flags, size] = header.map(u32::from_ne_bytes);
        if flags & 3 != VERSION || size > LONGEST {
            return Err(Some("it does not speak vhost-user; for -netdev stream, use --stream".into()));
        }
        let mut body = vec![0; size as usize];
        read_exactly(socket, &mut body, &mut fds, deadline).ok_or(None)?;
        let words: Vec<_> = body.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
        let answer =
            self.carry_out(request, &words, fds).map_err(|why| format!("vhost-user request {request}: {why}"))?;
        if let Some(answer) = answer.or((flags & NEEDS_REPLY != 0).then_some(0)) {
            let header = [request, VERSION | IS_REPLY, 8].map(u32::to_ne_bytes);
            socket
                .send(&[header.as_flattened(), &answer.to_ne_bytes()].concat(), libc::MSG_DONTWAIT)
                .map_err(|_| None)?;
        }
        Ok(())
    }

    fn carry_out(&mut self, request: u32, words: &[u64], mut fds: Vec<OwnedFd>) -> Result<Option<u64>, &'static str> {
        const NO_QUEUE: &str = "there is one pair of queues; leave out `queues` and `mq`";
        // Most messages start with two numbers, of which the first is a queue.
        let first = words.first().copied().unwrap_or(0);
        let (index, number) = (usize::try_from(first & 0xff).unwrap_or(0), first >> 32);

        match (request, words, self.rings.get_mut(index).ok_or(NO_QUEUE)) {
            (GET_FEATURES, ..) => return Ok(Some(FEATURES)),
            (GET_PROTOCOL_FEATURES, ..) => return Ok(Some(REPLY_ACK | BACKEND_REQUESTS)),
            (SET_FEATURES, [features], _) => self.features = *features,
            (SET_OWNER | SET_PROTOCOL_FEATURES | SET_VRING_ERR | SET_VRING_BASE, ..) => {}
            (SET_BACKEND_REQ_FD, ..) => self.channel = fds.pop(),
            (RESET_OWNER, ..) => *self = Device::default(),
            (SET_MEM_TABLE, [count, regions @ ..], _) => {
                let (regions, mut memory) = (regions.as_chunks::<4>().0, Memory::default());
                if fds.is_empty() || fds.len() as u64 != count & 0xffff_ffff || fds.len() > regions.len() {
                    return Err(UNSHARED);
                }
                for (&[physical, size, user, offset], file) in regions.iter().zip(fds) {
                    memory
                        .add(Bounds { physical, size, user, offset }, file.into())
                        .ok_or("a region of its memory cannot be mapped, or is larger than its file")?;
                }
                self.memory = memory;
            }
            (SET_VRING_NUM, [_], ring) => {
                let size = u16::try_from(number).ok().filter(|size| size.is_power_of_two() && *size <= queue::LARGEST);
                ring?.rings.size = size.ok_or("a queue's size must be a power of two, up to 1024")?;
            }
            (SET_VRING_ADDR, &[_, descriptors, used, available, ..], ring) => {
                let rings = &mut ring?.rings;
                *rings = Rings { descriptors, used, available, ..*rings };
                rings.find(&self.memory).ok_or(UNSHARED)?;
            }
            (GET_VRING_BASE, [_], ring) => {
                let ring = ring?;
                ring.kick = None;
                let position = self.memory.peek(ring.rings.used.wrapping_add(2)).map_or(0, u16::from_le_bytes);
                return Ok(Some(first & 0xffff_ffff | u64::from(position) << 32));
            }
            (SET_VRING_KICK, [_], ring) => {
                ring?.kick = Some(fds.pop().ok_or("we do not poll queues; give each an eventfd")?)
            }
            (SET_VRING_CALL, [_], ring) => ring?.call = fds.pop(),
            (SET_VRING_ENABLE, [_], ring) => ring?.enabled = number != 0,
            _ => return Err("it is malformed, or needs a feature that was not offered"),
        }
        Ok(None)
    }
}
