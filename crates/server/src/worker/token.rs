//! What an epoll event is about. Tokens stay in the kernel across upgrades, so their
//! encoding is part of the state format.

use crate::state::GuestId;
use netweir_flow::stream::Side;
use netweir_wire::Device;
use netweir_wire::detour::Tap;

/// Generations wrap here, to fit beside a row's index.
pub const GENERATIONS: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Stream {
        flow: u32,
        generation: u32,
        side: Side,
    },
    Door(u32),
    Port(u32),
    Signals(GuestId, Device),
    Datagrams(GuestId, Device),
    Tap(GuestId, Tap),
    Notices(GuestId),
    Outlet(u32),
    /// A connection of a service, or for zero its port.
    Service {
        row: u32,
        connection: u32,
    },
    Bell,
    Orders,
    Watcher,
    Launcher,
}

impl Token {
    /// Never zero.
    pub fn pack(self) -> u64 {
        let (kind, generation, index) = match self {
            Token::Stream { flow, generation, side } => (1 + side as u64, generation, flow),
            Token::Door(door) => (3, 0, door),
            Token::Port(port) => (4, 0, port),
            Token::Signals(guest, device) => (5, device as u32, guest.0),
            Token::Datagrams(guest, device) => (6, device as u32, guest.0),
            Token::Orders => (7, 0, 0),
            Token::Watcher => (8, 0, 0),
            Token::Launcher => (9, 0, 0),
            Token::Tap(guest, tap) => (10, tap as u32, guest.0),
            Token::Notices(guest) => (11, 0, guest.0),
            Token::Bell => (12, 0, 0),
            Token::Outlet(row) => (13, 0, row),
            Token::Service { row, connection } => (14, connection, row),
        };
        kind << 56 | u64::from(generation) << 32 | u64::from(index)
    }

    pub fn unpack(token: u64) -> Option<Token> {
        let index = u32::try_from(token & 0xffff_ffff).ok()?;
        let generation = u32::try_from(token >> 32).ok()? % GENERATIONS;
        let device = if generation == 0 { Device::Link } else { Device::Loopback };
        Some(match token >> 56 {
            1 => Token::Stream { flow: index, generation, side: Side::Guest },
            2 => Token::Stream { flow: index, generation, side: Side::Host },
            3 => Token::Door(index),
            4 => Token::Port(index),
            5 => Token::Signals(GuestId(index), device),
            6 => Token::Datagrams(GuestId(index), device),
            7 => Token::Orders,
            8 => Token::Watcher,
            9 => Token::Launcher,
            10 => Token::Tap(GuestId(index), *Tap::ALL.get(generation as usize)?),
            11 => Token::Notices(GuestId(index)),
            12 => Token::Bell,
            13 => Token::Outlet(index),
            14 => Token::Service { row: index, connection: generation },
            _ => return None,
        })
    }
}
