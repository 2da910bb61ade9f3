//! Joins a machine's consecutive datagrams for one peer into one offloaded frame, which crosses the link for the cost of one.

use netweir_wire::template::Template;
use netweir_wire::{Device, Ip, Packet, UDP, UDP_HEADER};

const MOST_CARS: usize = 64;
const MOST_BYTES: usize = 65535 - 48;
/// Larger datagrams gain little.
const LARGEST_PACKET: usize = 1500;

/// A datagram that may join a train.
#[derive(Clone, Copy)]
pub struct Car {
    ip: Ip,
    ports: [u16; 2],
    /// Of its data, which ends the packet.
    pub size: usize,
}

impl Car {
    /// `head` is the start of an IP packet of `size` bytes. Anything unusual travels alone.
    pub fn of(head: &[u8], size: usize) -> Option<Car> {
        let (start, stated) = match *head {
            [0x45, _, high, low, _, _, _, _, _, UDP, ..] => (20, usize::from(u16::from_be_bytes([high, low]))),
            [0x60..=0x6f, _, _, _, high, low, UDP, ..] => (40, 40 + usize::from(u16::from_be_bytes([high, low]))),
            _ => return None,
        };
        let word = |at: usize| Some(u16::from_be_bytes(*head.get(start + at..)?.first_chunk()?));
        let packet = Packet::parse(head).filter(|packet| packet.fragment.is_none())?;
        let is_plain = stated == size && start + usize::from(word(4)?) == size && size <= LARGEST_PACKET;
        let size = size.checked_sub(start + UDP_HEADER).filter(|&size| is_plain && size > 0)?;
        Some(Car { ip: packet.ip, ports: [word(0)?, word(2)?], size })
    }
}

#[derive(Default)]
pub struct Train {
    first: Option<Car>,
    data: Vec<u8>,
}

impl Train {
    /// Whether this one may be added. Only the last may be shorter than the first.
    pub fn takes(&self, car: &Car) -> bool {
        self.first.is_none_or(|first| {
            let (full, most) = (self.data.len().is_multiple_of(first.size), MOST_BYTES.min(MOST_CARS * first.size));
            (first.ip, first.ports) == (car.ip, car.ports)
                && car.size <= first.size
                && full
                && self.data.len() + car.size <= most
        })
    }

    /// Returns the place for its data.
    pub fn add(&mut self, car: Car) -> &mut [u8] {
        if self.first.is_none() {
            self.data.clear();
            self.first = Some(car);
        }
        let start = self.data.len();
        self.data.resize(start + car.size, 0);
        &mut self.data[start..]
    }

    /// Whether it is for IPv6, and its frame's headers and data. The train is then empty.
    pub fn depart(&mut self) -> Option<(bool, Template, &mut [u8])> {
        let Car { ip, ports: [source, destination], size } = self.first.take()?;
        let segment = u16::try_from(size).ok().filter(|_| self.data.len() > size);
        let headers = Template::new(Device::Link, &ip, source, destination).sent_by_guest().fill(
            self.data.len(),
            segment,
            ip.ttl,
            ip.tos,
        );
        Some((ip.source.is_ipv6(), headers, &mut self.data))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use netweir_wire::{ETHERNET_HEADER, build};

    fn packet(port: u16, size: usize) -> Vec<u8> {
        let ip = Ip::new([10, 0, 2, 15].into(), [192, 0, 2, 2].into(), UDP);
        build::whole(&ip, build::udp(1, port, &vec![0; size])).split_off(ETHERNET_HEADER)
    }

    fn car(port: u16, size: usize) -> Car {
        Car::of(&packet(port, size), 28 + size).unwrap()
    }

    #[test]
    fn only_whole_plain_datagrams_are_cars() {
        let mut fragment = packet(2, 8);
        fragment[6] = 0x20;
        for (packet, size) in [(packet(2, 0), 28), (packet(2, 1473), 1501), (packet(2, 8), 46), (fragment, 36)] {
            assert!(Car::of(&packet, size).is_none(), "{size}");
        }
    }

    #[test]
    fn a_train_keeps_its_datagrams_apart() {
        let mut train = Train::default();
        train.add(car(2, 100));
        assert_eq!(
            [car(2, 100), car(2, 99), car(2, 101), car(3, 100)].map(|car| train.takes(&car)),
            [true, true, false, false]
        );
        train.add(car(2, 99));
        assert!(!train.takes(&car(2, 1)));
        let (_, headers, data) = train.depart().unwrap();
        assert_eq!((&headers.bytes()[4..6], data.len()), (&100u16.to_ne_bytes()[..], 199));
        (0..MOST_CARS).for_each(|_| train.add(car(2, 10)).fill(1));
        assert!(!train.takes(&car(2, 10)));
    }
}
