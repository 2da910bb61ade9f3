//! Finding room in the pool, and giving it back.

use super::Controller;
use crate::fixed;
use crate::guests::command::describe;
use crate::orders::{self, Order};
use netweir_tree::Span;
use rustix::fs::FallocateFlags;
use std::collections::BTreeSet;
use std::ops::Range;

/// Machine code starts on a cache line.
const ALIGNMENT: u32 = 64;

/// The places that nothing uses, in order.
pub struct Gaps(Vec<Range<u32>>);

impl Gaps {
    fn between(used: impl Iterator<Item = Span>, size: u32) -> Gaps {
        let (mut gaps, mut start) = (Vec::new(), 0);
        for span in used.filter(|span| span.length != 0).collect::<BTreeSet<_>>() {
            gaps.push(start..span.start);
            start = start.max((span.start + span.length).next_multiple_of(ALIGNMENT));
        }
        gaps.push(start..size);
        gaps.retain(|gap| !gap.is_empty());
        Gaps(gaps)
    }

    fn take(&mut self, length: usize) -> Option<Span> {
        let gap = self.0.iter_mut().find(|gap| gap.len() >= length)?;
        let span = Span { start: gap.start, length: length.try_into().ok()? };
        gap.start = (span.start + span.length).next_multiple_of(ALIGNMENT);
        Some(span)
    }

    pub fn fill(&mut self, bytes: &[u8]) -> Result<Span, String> {
        let span =
            self.take(bytes.len()).ok_or("the server has no room for more rules, filters and plug-ins; remove some")?;
        let mut written = 0;
        while written < bytes.len() {
            written += rustix::io::pwrite(fixed::POOL, &bytes[written..], u64::from(span.start) + written as u64)
                .map_err(|errno| format!("cannot store the rules: {}; free some memory", describe(errno)))?;
        }
        Ok(if bytes.is_empty() { Span::default() } else { span })
    }
}

impl Controller {
    pub(super) fn gaps(&self) -> Gaps {
        let guards = self.catalog.guarded.values().flat_map(|guards| guards.spans());
        let outlets = self.outlets().map(|outlet| outlet.subject.get().image());
        let services = self.policies.services().flat_map(|(_, terms)| terms.spans());
        let running = self
            .state
            .plugins
            .rows()
            .filter(|(_, record)| record.edition.get() != 0)
            .map(|(_, record)| record.image.get());
        let used = guards
            .chain(outlets)
            .chain(services)
            .chain(running)
            .chain(self.catalog.retired.iter().chain(&self.catalog.drafted).copied());
        let size = rustix::fs::fstat(fixed::POOL).ok().and_then(|file| file.st_size.try_into().ok());
        Gaps::between(used.chain([self.policies.resolution.get()]), size.unwrap_or(0))
    }

    pub(super) fn tidy_pool(&mut self) {
        if !self.catalog.retired.is_empty() {
            self.sweep_pool();
        }
    }

    /// Gives the memory of unused places back, once the worker is surely done with them.
    pub(super) fn sweep_pool(&mut self) {
        if orders::give(&Order::Sync).is_ok() {
            self.catalog.retired.clear();
        }
        for gap in self.gaps().0.into_iter().filter(|gap| gap.len() >= 4096) {
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(fixed::POOL, mode, gap.start.into(), gap.len() as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_taken_from_the_first_gap_that_fits_and_is_aligned() {
        let used = [(64, 10), (0, 0), (320, 64), (64, 10)].map(|(start, length)| Span { start, length });
        let mut gaps = Gaps::between(used.into_iter(), 1024);
        let starts = [65, 64, 1, 193, 1000].map(|length| gaps.take(length).map(|span| span.start));
        assert_eq!(starts, [Some(128), Some(0), Some(256), Some(384), None]);
    }
}
