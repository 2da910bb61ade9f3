//! Finding the commands of a shell's line that end in `@RATE`. All else stays as it was typed.

use netweir_control::Rate;
use std::ops::Range;

/// They come before a command's name.
const KEYWORDS: [&str; 10] = ["!", "{", "time", "if", "then", "elif", "else", "while", "until", "do"];

/// They begin no simple command.
const COMPOUND: [&str; 7] = ["for", "select", "case", "function", "coproc", "[[", "repeat"];
/// What follows these is not read as commands are.
const BEYOND_US: [&str; 5] = ["<<", "=(", "()", "((", ">|"];

type Word = Range<usize>;

/// The words of each simple command, also of those in parentheses. `None` if the line is not whole, or not plain.
fn commands(line: &str) -> Option<Vec<Vec<Word>>> {
    let (mut all, mut outer, mut words, mut start) = (Vec::new(), Vec::new(), Vec::new(), None);
    let (bytes, mut at) = (line.as_bytes(), 0);
    while at <= bytes.len() {
        let byte = bytes.get(at).copied().unwrap_or(b'\n');
        let redirects = byte == b'&' && (bytes.get(at + 1) == Some(&b'>') || line[..at].ends_with(['>', '<']));
        let ends_command = b"\n;|&)".contains(&byte) && !redirects;
        match byte {
            b'{' if line[..at].ends_with('$') && !is_flat(&bytes[at..]) => return None,
            _ if BEYOND_US.iter().any(|sign| bytes[at..].starts_with(sign.as_bytes())) => return None,
            b'#' if start.is_none() => at += line[at..].find('\n').unwrap_or(line.len() - at) - 1,
            b'(' => outer.push((std::mem::take(&mut words), start.take().unwrap_or(at))),
            _ if ends_command || b" \t".contains(&byte) => words.extend(start.take().map(|start| start..at)),
            _ => {
                start.get_or_insert(at);
                at = last_of_token(bytes, at)?;
            }
        }
        if ends_command {
            all.push(std::mem::take(&mut words));
        }
        if let Some((before, began)) = outer.pop_if(|_| byte == b')') {
            (words, start) = (before, Some(began));
        }
        at += 1;
    }
    outer.is_empty().then_some(all)
}

/// Passes over what is quoted or escaped.
fn last_of_token(bytes: &[u8], mut at: usize) -> Option<usize> {
    let first = bytes[at];
    let escapes = first != b'\'' || bytes[..at].ends_with(b"$");
    match first {
        b'\\' => (at + 1 < bytes.len()).then_some(at + 1),
        b'\'' | b'"' | b'`' => loop {
            at += 1;
            match *bytes.get(at)? {
                b'\\' if escapes => at += 1,
                byte if byte == first => return Some(at),
                // Quotes may nest there.
                b'(' | b'{' if first == b'"' && bytes[at - 1] == b'$' && !is_flat(&bytes[at..]) => return None,
                _ => {}
            }
        },
        _ => Some(at),
    }
}

/// Whether a `$(` or `${` is closed before any quote.
fn is_flat(rest: &[u8]) -> bool {
    rest[1..].iter().find(|byte| b"(){}\"'`\\ ".contains(byte)).is_some_and(|byte| b")}".contains(byte))
}

fn is_an_assignment(word: &str) -> bool {
    word.split_once('=')
        .is_some_and(|(name, _)| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
}

fn is_a_redirection(word: &str) -> bool {
    word.trim_start_matches(|c: char| c.is_ascii_digit() || c == '&').starts_with(['<', '>'])
}

pub fn rewrite(line: &str) -> String {
    let (text, mut edits) = (|word: &Word| &line[word.clone()], Vec::new());
    for words in commands(line).unwrap_or_default() {
        let words = words.iter().skip_while(|word| KEYWORDS.contains(&text(word)) || is_an_assignment(text(word)));
        let words: Vec<_> = words.collect();
        if words.first().is_some_and(|word| COMPOUND.contains(&text(word)) || text(word).starts_with('-')) {
            continue;
        }
        let is_last = |index: usize| words.get(index + 1).is_none_or(|next| is_a_redirection(text(next)));
        let rate =
            |index: usize| text(words[index]).strip_prefix('@').filter(|it| matches!(it.parse(), Ok(Rate(Some(_)))));
        if let Some((index, rate)) =
            (1..words.len()).rev().filter(|&index| is_last(index)).find_map(|index| Some((index, rate(index)?)))
        {
            edits.push((words[0].start..words[0].start, format!("weir run --rate {rate} -- ")));
            edits.push((words[index - 1].end..words[index].end, String::new()));
        }
    }
    edits.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
    let mut line = line.to_owned();
    edits.into_iter().for_each(|(range, text)| line.replace_range(range, &text));
    line
}

#[cfg(test)]
mod tests {
    use super::rewrite;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_rate_holds_for_the_command_that_it_ends() {
        for (line, expected) in [
            ("curl $url \"${a}\" ${b} @512Kbps", "W 512Kbps -- curl $url \"${a}\" ${b}"),
            ("cd a && A=1 curl 'x y' @1MB/s 2>&1 | tar x", "cd a && A=1 W 1MB/s -- curl 'x y' 2>&1 | tar x"),
            (
                "for é in a; do get $(id @2mbit) @1mbit; done & # so",
                "for é in a; do W 1mbit -- get $(W 2mbit -- id); done & # so",
            ),
        ] {
            assert_eq!(rewrite(line), expected.replace('W', "weir run --rate"));
        }
    }

    #[test]
    fn other_lines_stay_as_they_are() {
        for line in [
            "dig a @8.8.8.8",
            "a @32K",
            "a '@1mbit'",
            "a \\@1mbit",
            "a \"b @1mbit",
            "a # @1mbit",
            "a @1mbit b",
            "a \"$(b \"c @1mbit ; \")\"",
            "a ${b:-c @1mbit ;}",
            "a=(x @1mbit)",
            "for r in a @1mbit; do b; done",
            "f() { a @1mbit; }",
            "time -p a @1mbit",
            "a >| f @1mbit",
            "@1mbit",
            "cat <<E\na @1mbit\nE",
        ] {
            assert_eq!(rewrite(line), line);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn only_rates_are_taken_out(parts in prop::collection::vec(prop::sample::select(&[" ", " ", "é", " @1mbit", "(", ")", "'", "\\", "&", ">", "#", "\n", ";"][..]), 0..12)) {
            let letters = |line: &str| line.replace("weir run --rate 1mbit -- ", "").replace("@1mbit", "").replace(' ', "");
            prop_assert_eq!(letters(&rewrite(&parts.concat())), letters(&parts.concat()));
        }
    }
}
