//! A map that forgets what has not been stored for longest, so that it stays small.

use std::collections::HashMap;
use std::hash::Hash;

/// It keeps at least this many of the latest entries, and at most twice as many.
const GENERATION: usize = 32768;

pub struct Recent<K, V>([HashMap<K, V>; 2]);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Recent(Default::default())
    }
}

impl<K: Hash + Eq, V: Copy> Recent<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        if self.0[0].len() >= GENERATION {
            self.0[1] = std::mem::take(&mut self.0[0]);
        }
        self.0[0].insert(key, value);
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.0.iter().find_map(|generation| generation.get(key)).copied()
    }

    pub fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        self.0.iter_mut().for_each(|generation| generation.retain(|_, value| keep(value)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_entries_stay_and_the_oldest_go() {
        let mut recent = Recent::default();
        (0..3 * GENERATION).for_each(|key| recent.insert(key, key));
        assert_eq!([0, 2 * GENERATION - 1].map(|key| recent.get(&key)), [None, Some(2 * GENERATION - 1)]);
    }
}
