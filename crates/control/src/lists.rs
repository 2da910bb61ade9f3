//! Allow-lists and deny-lists, from flags, configuration keys and files.

use crate::rules::{Host, MOST_RULES, Service};
use crate::{Allow, Rule, text, values};
use std::path::Path;
use std::str::FromStr;

/// They hold for both directions.
pub const WORDS: [&str; 3] = ["allow", "deny", "allow-from"];
const MEGABYTES: u64 = 32;

/// One value of `allow` or `deny`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    All,
    None,
    Rule(Rule),
}

impl FromStr for Entry {
    type Err = String;

    fn from_str(text: &str) -> Result<Entry, String> {
        match text.trim() {
            word if word.eq_ignore_ascii_case("all") => Ok(Entry::All),
            word if values::is_none(word) => Ok(Entry::None),
            rule => rule.parse().map(Entry::Rule),
        }
    }
}

pub fn allow(entries: Vec<Entry>) -> Result<Allow, String> {
    match entries.iter().filter(|&entry| *entry == Entry::All).count() {
        0 => rules(entries).map(Allow::Only),
        all if all == entries.len() => Ok(Allow::All),
        _ => Err("`all` lifts the allow-list, so it stands alone; write * for any host beside other rules".into()),
    }
}

/// Sorted, and each once.
pub fn rules(entries: Vec<Entry>) -> Result<Vec<Rule>, String> {
    let rule = |entry| match entry {
        Entry::All => Some(Rule { host: Host::Any, ports: Vec::new(), service: Service::All }),
        Entry::None => None,
        Entry::Rule(rule) => Some(rule),
    };
    let mut rules: Vec<_> = entries.into_iter().filter_map(rule).collect();
    rules.sort_unstable();
    rules.dedup();
    if rules.len() > MOST_RULES {
        return Err(format!("the list has {} rules, and may have {MOST_RULES}; use *.name or networks", rules.len()));
    }
    Ok(rules)
}

/// The entries of a file. There is at least one, so that an empty file is still a list.
pub fn read(file: &Path) -> Result<Vec<Entry>, String> {
    let text = text::read(file, MEGABYTES)
        .map_err(|error| format!("cannot read the allow-list {}: {error}", file.display()))?;
    parse(&text).map_err(|(line, cause)| format!("{}:{line}: {cause}", file.display()))
}

/// One rule a line; `#` starts a comment. An error has its line's number.
pub fn parse(text: &str) -> Result<Vec<Entry>, (usize, String)> {
    let mut entries = vec![Entry::None];
    for (line, number) in text.lines().zip(1..) {
        // Files that were joined have marks in the middle.
        let line = line.split('#').next().unwrap_or_default().trim_start_matches('\u{feff}').trim();
        if line.is_empty() || values::is_none(line) {
            continue;
        }
        if entries.len() > MOST_RULES {
            return Err((number, format!("a list may have {MOST_RULES} rules; use *.name or networks")));
        }
        entries.push(Entry::Rule(line.parse().map_err(|cause| (number, cause))?));
    }
    Ok(entries)
}

/// As [`parse`] reads them.
pub fn show(rules: &[Rule]) -> String {
    rules.iter().map(|rule| format!("{rule}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::LONGEST_REQUEST;

    fn list(text: &str) -> Result<Allow, String> {
        allow(text.split_whitespace().map(|entry| entry.parse().unwrap()).collect())
    }

    #[test]
    fn all_and_none_stand_for_whole_lists() {
        assert_eq!((list("ALL"), list("none")), (Ok(Allow::All), Ok(Allow::Only(Vec::new()))));
        assert_eq!(list("b none a B."), list("a b"));
        assert!(list("a all").unwrap_err().contains("stands alone"));
        assert_eq!(show(&rules(vec![Entry::All]).unwrap()), "*\n");
    }

    #[test]
    fn a_file_has_comments_and_cannot_lift_the_list() {
        assert_eq!(allow(parse("# hosts\n\n  A.test:443 # why\n\u{feff}b.test").unwrap()), list("a.test:443 b.test"));
        assert_eq!(allow(parse("").unwrap()), list("none"));
        assert!(matches!(parse("a\n\nall"), Err((3, cause)) if cause.contains("write *")));
    }

    #[test]
    fn the_longest_list_fits_a_request() {
        let mut text: String =
            (0..MOST_RULES).map(|n| format!("host-{n}.packages.mirror.example.org:443/tcp\n")).collect();
        let json = serde_json::to_string(&allow(parse(&text).unwrap()).unwrap()).unwrap();
        assert!(json.len() < LONGEST_REQUEST);
        assert!(matches!(serde_json::from_str(&json), Ok(Allow::Only(rules)) if rules.len() == MOST_RULES));
        text += "one.more";
        assert_eq!(parse(&text).unwrap_err().0, MOST_RULES + 1);
    }
}
