//! More vocabulary: the two ends of a path through a VIF, and what they measure.

use std::time::{Duration, Instant};

use crate::scene::{Peer, Scene};

/// Where the other end is.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Far,
    /// The host's own loopback.
    Localhost,
}

pub const PLACES: [Place; 2] = [Place::Far, Place::Localhost];

impl Place {
    pub fn address(self) -> &'static str {
        match self {
            Place::Far => "$REMOTE",
            Place::Localhost => "$LOOPBACK",
        }
    }
}

impl Scene {
    #[track_caller]
    pub fn peer_at(&self, place: Place) -> Peer {
        println!("--- at {place:?}");
        match place {
            Place::Far => self.far_peer(),
            Place::Localhost => self.host_peer(),
        }
    }

    /// The packets that a VIF has dropped, `up` or `down`.
    #[track_caller]
    pub fn drops(&self, vif: &str, direction: &str) -> usize {
        serde_json::from_value(self.vif(vif)[direction]["drops"].take()).unwrap()
    }
}

impl Peer {
    /// Opens a new connection to `server`, which listens at `address`.
    #[track_caller]
    pub fn connects_to(&mut self, server: &mut Peer, address: &str) {
        server.does(&format!("listen {address} 0"));
        self.does(&format!("connect {address} {}", server.ask("port")));
        assert!(!server.ask("accept").starts_with(['E', 'n']));
    }

    /// Gives both a new UDP socket that is aimed at the other's. One datagram passes, to `server`.
    #[track_caller]
    pub fn greets(&mut self, server: &mut Peer, address: &str) {
        server.does(&format!("udp {address} 0"));
        self.does("udp $ANY 0");
        self.does(&format!("aim {address} {}", server.ask("port")));
        self.does("send hello");
        assert!(server.ask("recvfrom").starts_with("hello from "));
        server.does("aim_back");
    }

    /// So many round trips to `server`, in milliseconds, the shortest first.
    #[track_caller]
    pub fn round_trips(&mut self, server: &mut Peer, count: u32) -> Vec<f64> {
        server.begins(&format!("echo_messages {count}"));
        let answer = self.ask(&format!("round_trips {count}"));
        let mut times: Vec<f64> = serde_json::from_str(&answer).unwrap_or_else(|_| panic!("no round trip: {answer}"));
        server.ends_with("ok");
        times.sort_by(f64::total_cmp);
        times
    }

    #[track_caller]
    pub fn is_no_nearer_than(&mut self, server: &mut Peer, round_trip_ms: f64) {
        let times = self.round_trips(server, 3);
        assert!(times[0] >= round_trip_ms, "{times:?} ms, where {round_trip_ms} is the least");
    }

    /// The numbered datagrams that have arrived, in order.
    #[track_caller]
    pub fn numbers(&mut self) -> Vec<usize> {
        serde_json::from_str(&self.ask("numbers")).unwrap()
    }

    #[track_caller]
    pub fn hears_nothing(&mut self) {
        self.answers("hears_within 0.3", "nothing");
    }
}

#[track_caller]
pub fn takes_at_least(milliseconds: u64, work: impl FnOnce()) {
    let start = Instant::now();
    work();
    assert!(start.elapsed() >= Duration::from_millis(milliseconds), "{:?} is under {milliseconds} ms", start.elapsed());
}

/// The times in the output of `ping`, in milliseconds.
pub fn ping_times(output: &str) -> Vec<f64> {
    output.split("time=").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
}
