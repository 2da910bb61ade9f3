//! Things that wait for a time. Those of equal time keep their order.

use std::collections::BTreeMap;

pub struct Line<T> {
    items: BTreeMap<(u64, u64), T>,
    count: u64,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Line { items: BTreeMap::new(), count: 0 }
    }
}

impl<T> Line<T> {
    pub fn push(&mut self, time: u64, item: T) {
        self.count += 1;
        self.items.insert((time, self.count), item);
    }

    pub fn due(&self) -> Option<u64> {
        self.items.first_key_value().map(|((time, _), _)| *time)
    }

    /// The next that is due, with its time.
    pub fn pop(&mut self, now: u64) -> Option<(u64, T)> {
        let entry = self.items.first_entry().filter(|entry| entry.key().0 <= now)?;
        Some((entry.key().0, entry.remove()))
    }

    /// Has the chosen ones wait until `latest` at most.
    pub fn hurry(&mut self, latest: u64, chosen: impl Fn(&T) -> bool) {
        let late: Vec<_> = self.items.extract_if((latest, u64::MAX).., |_, item| chosen(item)).collect();
        late.into_iter().for_each(|(_, item)| self.push(latest, item));
    }

    pub fn remove(&mut self, chosen: impl Fn(&T) -> bool) -> Vec<T> {
        self.items.extract_if(.., |_, item| chosen(item)).map(|(_, item)| item).collect()
    }
}
