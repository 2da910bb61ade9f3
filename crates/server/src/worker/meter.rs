//! Where the work goes. Counting is always on; timing reads the clock, so only on request.

use crate::state::{Counters, Layer};
use netweir_tree::add;

pub struct Meter {
    pub counters: &'static Counters,
    calls: u64,
    /// While timing: the layer at hand, since when, and when to stop.
    timing: Option<(Layer, u64, u64)>,
}

impl Meter {
    pub fn new(counters: &'static Counters) -> Meter {
        Meter { counters, calls: netweir_sys::calls(), timing: None }
    }

    pub fn time_for(&mut self, nanoseconds: u64) {
        let now = netweir_sys::now();
        self.timing = Some((Layer::Flow, now, now + nanoseconds));
    }

    #[inline]
    pub fn enter(&mut self, layer: Layer) {
        if let Some((current, since, until)) = self.timing {
            let now = netweir_sys::now().min(until);
            add(&self.counters.layers[current as usize], now - since);
            self.timing = (now < until).then_some((layer, now, until));
        }
    }

    /// Runs a system call as part of a layer.
    #[inline]
    pub fn within<T>(&mut self, layer: Layer, work: impl FnOnce() -> T) -> T {
        self.enter(layer);
        let result = work();
        self.enter(Layer::Flow);
        result
    }

    pub fn frames(&self, count: usize, copied: usize) {
        add(&self.counters.frames, count as u64);
        self.copied(copied);
    }

    pub fn copied(&self, bytes: usize) {
        add(&self.counters.copied_bytes, bytes as u64);
    }

    pub fn publish_calls(&mut self) {
        let calls = netweir_sys::calls();
        add(&self.counters.system_calls, calls - std::mem::replace(&mut self.calls, calls));
    }
}
