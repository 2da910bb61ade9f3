//! The values of `filter` and `match`, made into programs by the client.

use crate::{Filter, Match, values};
use netweir_sandbox::{Instruction, source};

/// What a server keeps of the text.
const LONGEST_TEXT: usize = 255;

impl Filter {
    /// A tcpdump expression, a program as `tcpdump -ddd` prints it, or `none`.
    pub fn parse(text: &str) -> Result<Filter, String> {
        if values::is_none(text) {
            return Ok(Filter::default());
        }
        Ok(Filter { program: source::parse(text)?, text: for_listings(text) })
    }
}

/// Which flows a VIF takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Matching {
    /// Empty for none.
    pub text: String,
    /// Only if the text is not a [`Match`], which knows names and needs no libpcap.
    pub program: Option<Vec<Instruction>>,
}

impl Matching {
    pub fn parse(text: &str) -> Result<Matching, String> {
        match text.parse::<Match>() {
            _ if values::is_none(text) => Ok(Matching::default()),
            Ok(_) => Ok(Matching { text: text.trim().into(), program: None }),
            Err(cause) if text.trim().is_empty() => Err(cause),
            Err(cause) => match source::parse(text) {
                Ok(program) => Ok(Matching { text: for_listings(text), program: Some(program) }),
                Err(other) => Err(format!("{cause}. As a packet filter: {other}")),
            },
        }
    }
}

/// On one line, without comments, and cut if need be.
fn for_listings(text: &str) -> String {
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    let words: Vec<_> = lines.flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace()).collect();
    let text = words.join(" ");
    if text.len() <= LONGEST_TEXT {
        text
    } else {
        format!("{}...", &text[..text.floor_char_boundary(LONGEST_TEXT - 3)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_listed_on_one_short_line() {
        assert_eq!(
            Filter::parse("1 # all\r\n6 0 0 1\n"),
            Ok(Filter { text: "1 6 0 0 1".into(), program: vec![(6, 0, 0, 1)] })
        );
        let long = Filter::parse(&format!("100{}", ",6 0 0 1".repeat(100))).unwrap();
        assert_eq!((long.text.len(), long.program.len()), (LONGEST_TEXT, 100));
        assert_eq!(Filter::parse(" None"), Ok(Filter::default()));
    }

    #[test]
    fn a_match_is_a_program_only_if_it_must_be() {
        assert_eq!(Matching::parse(" tcp port 80"), Ok(Matching { text: "tcp port 80".into(), program: None }));
        assert_eq!(Matching::parse("1,6 0 0 1").unwrap().program, Some(vec![(6, 0, 0, 1)]));
        let error = Matching::parse("2,6 0 0 1").unwrap_err();
        assert!(error.contains("As a packet filter: the filter announces 2"), "{error}");
    }
}
