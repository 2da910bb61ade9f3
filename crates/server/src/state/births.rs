//! The latest flows to begin, kept once a client has asked for events. A flow may end before anyone looks.

use super::Protocol;
use netweir_flow::Endpoint;
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use zerocopy::FromBytes;

const KEPT: usize = 4096;

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Birth {
    /// Its row among the streams or the conversations, and that row's generation.
    pub row: u32,
    pub generation: u32,
    /// The guest's serial number.
    pub guest: u32,
    /// As in its berth.
    pub name: u32,
    pub local: Endpoint,
    pub remote: Endpoint,
    pub protocol: Protocol,
    pub is_stream: u8,
    pub inbound: u8,
}

impl Birth {
    pub fn new(row: u32, is_stream: bool, protocol: Protocol, [local, remote]: [Endpoint; 2], inbound: bool) -> Birth {
        let (is_stream, inbound) = (is_stream.into(), inbound.into());
        Birth { row, generation: 0, guest: 0, name: 0, local, remote, protocol, is_stream, inbound }
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Births {
    count: AtomicU64,
    latest: [Cell<Birth>; KEPT],
}

impl Births {
    fn place(&self, number: u64) -> &Cell<Birth> {
        &self.latest[usize::try_from(number % KEPT as u64).unwrap_or(0)]
    }

    pub fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub fn push(&self, birth: Birth) {
        let number = self.count();
        self.place(number).set(birth);
        self.count.store(number + 1, SeqCst);
    }

    /// The number of the oldest that is sure to be whole.
    pub fn oldest(&self) -> u64 {
        (self.count() + 1).saturating_sub(KEPT as u64)
    }

    /// `None` if a later one has taken its place.
    pub fn get(&self, number: u64) -> Option<Birth> {
        let birth = self.place(number).get();
        fence(SeqCst);
        (number >= self.oldest()).then_some(birth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::FromZeros;

    #[test]
    fn one_that_may_be_overwritten_is_not_given() {
        let births = Births::new_zeroed();
        (0..5000).for_each(|row| births.push(Birth { row, ..Birth::new_zeroed() }));
        assert_eq!([904, 905, 4999].map(|number| births.get(number).map(|it| it.row)), [None, Some(905), Some(4999)]);
    }
}
