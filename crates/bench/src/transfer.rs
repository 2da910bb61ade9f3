//! A guest with connections of its own to the far host, so that several can be loaded at once.

use crate::agent::Request;
use crate::agent::link::Direction;
use crate::clock;
use crate::contender::Contender;
use crate::session::Session;
use crate::testbed::Testbed;
use crate::timeline::Timeline;
use anyhow::{Result, ensure};
use std::net::SocketAddr;

const SETUP_LIMIT: f64 = 20.0;
/// The payload in the IP bytes of a full TCP packet, over IPv4 with timestamps.
pub const TCP_PAYLOAD: f64 = 1448.0 / 1500.0;

pub struct Transfer {
    /// First, so that dropping resets an upload, which would otherwise drain for long.
    far: Session,
    guest: Session,
    direction: Direction,
}

impl Transfer {
    pub fn open(testbed: &mut Testbed, contender: &Contender, direction: Direction, count: usize) -> Result<Self> {
        let ((far, address), guest) = (testbed.another_far()?, testbed.guest(contender)?);
        Self::join(guest, far, [address; 2], direction, count)
    }

    /// Between any two agents. `far` listens at the first address, and `guest` reaches it at the second.
    pub fn join(
        mut guest: Session,
        mut far: Session,
        [address, server]: [SocketAddr; 2],
        direction: Direction,
        count: usize,
    ) -> Result<Self> {
        let until = clock::now() + SETUP_LIMIT;
        far.tell(Request::Listen { address })?;
        let opened: usize = guest.ask(Request::Connect { server, count, until })?;
        ensure!(opened == count, "only {opened} of {count} connections opened");
        far.tell(Request::Accept { count, until })?;
        Ok(Self { far, guest, direction })
    }

    fn sender_and_receiver(&mut self) -> (&mut Session, &mut Session) {
        match self.direction {
            Direction::Up => (&mut self.guest, &mut self.far),
            Direction::Down => (&mut self.far, &mut self.guest),
        }
    }

    /// Starts to send as fast as possible.
    pub fn begin(&mut self, until: f64) -> Result<()> {
        let (sender, receiver) = self.sender_and_receiver();
        receiver.begin(Request::Receive { until })?;
        sender.begin(Request::Send { until })
    }

    /// Waits for what was begun, and gives what was received.
    pub fn end(&mut self) -> Result<Timeline> {
        let (sender, receiver) = self.sender_and_receiver();
        sender.answer::<()>()?;
        receiver.answer()
    }

    pub fn run(&mut self, until: f64) -> Result<Timeline> {
        self.begin(until)?;
        self.end()
    }
}

/// Does light cases side by side.
pub fn at_once<C: Send, T: Send>(cases: impl IntoIterator<Item = C>, work: impl Fn(C) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = cases.into_iter().map(|case| scope.spawn(|| work(case))).collect();
        threads.into_iter().map(|thread| thread.join().expect("cases do not panic")).collect()
    })
}
