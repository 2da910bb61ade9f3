//! Telling the name that a program asked for from those that its resolver tries besides,
//! by adding search domains before or after it tries the name itself.

use netweir_tree::SECOND;
use std::collections::VecDeque;

/// Enough for many threads that each go through a long search list.
const MOST_RECENT: usize = 128;
const MEMORY: u64 = 10 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Meant,
    /// It ends in a search domain, and the next lookups may show it to be a retry.
    Doubtful,
    Retry,
}

#[derive(Default)]
pub struct Searches {
    recent: VecDeque<(u64, String, Intent)>,
}

/// What a name is without each search domain that it ends in.
pub fn stems<'a>(name: &'a str, domains: &'a [String]) -> impl Iterator<Item = &'a str> {
    domains.iter().filter_map(|domain| name.strip_suffix(domain.as_str())?.strip_suffix('.'))
}

impl Searches {
    /// Whether the name has lately been tried with a search domain, and so is the one that was meant.
    pub fn has_expanded(&self, name: &str, domains: &[String]) -> bool {
        self.recent.iter().any(|(_, other, _)| stems(other, domains).any(|stem| stem == name))
    }

    /// Notes a lookup. Also returns the doubtful names that have now proved to be retries.
    ///
    /// Of the tries for a name with a dot, the name itself is the one that was meant. For a name
    /// without, it is the first that is `allowed`, or else the very first.
    pub fn note(&mut self, now: u64, name: &str, allowed: bool, domains: &[String]) -> (Intent, Vec<String>) {
        while self.recent.len() >= MOST_RECENT || self.recent.front().is_some_and(|(time, ..)| now > time + MEMORY) {
            self.recent.pop_front();
        }
        let (mut intent, mut retries) = (Intent::Meant, Vec::new());
        let (mut retry, mut before) = (false, None);
        for (_, other, others) in &mut self.recent {
            if other == name {
                before = Some(*others);
                continue;
            }
            let is_its_stem = stems(other, domains).any(|stem| stem == name);
            let is_sibling = stems(other, domains).any(|stem| stems(name, domains).any(|own| own == stem));
            let outranks = (is_its_stem && name.contains('.')) || (allowed && (is_its_stem || is_sibling));
            if outranks && *others == Intent::Doubtful {
                *others = Intent::Retry;
                retries.push(other.clone());
            } else if !outranks && *others != Intent::Retry {
                retry |= is_its_stem || is_sibling || stems(name, domains).any(|stem| stem == other);
            }
        }
        if retry && before.is_none_or(|before| before == Intent::Retry) {
            intent = Intent::Retry;
        } else if !allowed && stems(name, domains).next().is_some() {
            intent = Intent::Doubtful;
        }
        self.recent.push_back((now, name.into(), intent));
        (intent, retries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The refused names that count in the end. Each is asked for twice, as for A and AAAA. `+` marks those allowed.
    fn counted(names: &str) -> Vec<String> {
        let (mut searches, mut counted) = (Searches::default(), Vec::new());
        for name in names.split(' ').flat_map(|name| [name; 2]) {
            let (allowed, name) = (name.starts_with('+'), name.trim_start_matches('+'));
            let (intent, retries) = searches.note(0, name, allowed, &["corp.test".into(), "lan".into()]);
            counted.retain(|name| !retries.contains(name));
            counted.extend((!allowed && intent != Intent::Retry).then(|| name.to_owned()));
        }
        counted.dedup();
        counted
    }

    #[test]
    fn one_name_counts_in_whichever_order_the_resolver_tries() {
        assert_eq!(counted("a.org a.org.corp.test a.org.lan"), ["a.org"]);
        assert_eq!(counted("a.org.corp.test a.org.lan a.org"), ["a.org"]);
        assert_eq!(counted("db.corp.test db.lan db"), ["db.corp.test"]);
        assert_eq!(counted("db.corp.test db.corp.test.corp.test db.corp.test.lan"), ["db.corp.test"]);
        assert_eq!(counted("a.org a.org.lan b.org b.org.lan a.org a.org.lan"), ["a.org", "b.org", "a.org"]);
    }

    #[test]
    fn nothing_counts_if_one_try_is_allowed() {
        for names in ["a.org.corp.test a.org.lan +a.org", "+a.org a.org.corp.test", "db.corp.test +db.lan db"] {
            assert_eq!(counted(names), [""; 0], "{names}");
        }
    }
}
