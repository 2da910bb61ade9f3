//! Traffic for a viflet's test, where there is no trace.

use super::replay::Arrival;
use netweir_plugin::Buffer;
use netweir_tree::{Direction, time_of};
use netweir_wire::{ETHERNET_HEADER, Ip, UDP, build};

const FASTEST: u64 = 10_000_000_000;
/// With no rate, so many come at once, as the worker reads them.
const BURST: u64 = 32;

pub struct Plan<'a> {
    pub packets: u64,
    pub size: usize,
    pub ports: &'a [u16],
    /// Bits per second.
    pub offered: Option<u64>,
}

impl Plan<'_> {
    /// They go up, unless the viflet sees only what goes down.
    pub fn arrivals(self, sees: [bool; 2]) -> impl Iterator<Item = Arrival> {
        let direction = Direction::BOTH[usize::from(!sees[Direction::Up])];
        let ip = Ip::new([192, 0, 2, 1].into(), [198, 51, 100, 1].into(), UDP);
        let frame = |&port: &u16| build::whole(&ip, build::udp(40000, port, &vec![0; self.size - 28]));
        let frames: Vec<_> = self.ports.iter().map(frame).collect();
        (0..self.packets).zip((0..frames.len()).cycle()).map(move |(number, flow)| {
            let (before, rate) = self.offered.map_or((number - number % BURST, FASTEST), |rate| (number, rate));
            let buffer = Buffer::copy_of(&frames[flow][ETHERNET_HEADER..], 0);
            Arrival { time: time_of(before * self.size as u64, rate), direction, buffer }
        })
    }
}
