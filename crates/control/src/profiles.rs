//! Named links. The figures are round and typical, not measurements of any one network.

use crate::{Policy, Queue, Trace, Way};

#[derive(Clone, Copy)]
pub struct Profile {
    pub name: &'static str,
    pub about: &'static str,
    /// Up and down.
    kilobits: [u64; 2],
    delay_ms: u64,
    jitter_ms: u64,
    loss: f64,
    queue_ms: u64,
}

#[rustfmt::skip]
pub const PROFILES: [Profile; 5] = [
    Profile { name: "3g", about: "a slow mobile network",
              kilobits: [768, 1600], delay_ms: 150, jitter_ms: 10, loss: 0.0, queue_ms: 600 },
    Profile { name: "4g", about: "an ordinary mobile network",
              kilobits: [5000, 12_000], delay_ms: 35, jitter_ms: 5, loss: 0.0, queue_ms: 200 },
    Profile { name: "dsl", about: "a telephone line",
              kilobits: [1000, 8000], delay_ms: 15, jitter_ms: 0, loss: 0.0, queue_ms: 200 },
    Profile { name: "satellite", about: "a geostationary satellite",
              kilobits: [3000, 15_000], delay_ms: 300, jitter_ms: 10, loss: 0.1, queue_ms: 600 },
    Profile { name: "none", about: "undoes any profile",
              kilobits: [0, 0], delay_ms: 0, jitter_ms: 0, loss: 0.0, queue_ms: 0 },
];

impl Profile {
    /// It sets all that describes a link, so that nothing is left of the one before.
    pub fn policy(&self) -> Policy {
        let [up, down] = self.kilobits.map(|kilobits| Way {
            rate: Some(kilobits * 1000),
            delay_us: Some(self.delay_ms * 1000),
            jitter_us: Some(self.jitter_ms * 1000),
            loss: Some(self.loss),
            reorder: Some(0.0),
            queue: Some(if self.queue_ms == 0 { Queue::None } else { Queue::Us(self.queue_ms * 1000) }),
            trace: Some(Trace::default()),
            ..Way::default()
        });
        Policy { up, down, ..Policy::default() }
    }
}
