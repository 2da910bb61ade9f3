//! Mahimahi's trace files: a line for each chance to deliver a packet, with its time in milliseconds.

use crate::policy::LONGEST_TRACE;
use crate::{Trace, text};
use std::path::Path;

const MEGABYTES: u64 = 64;
const LONGEST_NAME: usize = 64;

impl Trace {
    pub fn read(file: &Path) -> Result<Trace, String> {
        let text = text::read(file, MEGABYTES)
            .map_err(|error| format!("cannot read the trace {}: {error}", file.display()))?;
        let gaps = gaps(&text).map_err(|(line, cause)| format!("{}:{line}: {cause}", file.display()))?;
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        Ok(Trace { name: name[..name.floor_char_boundary(LONGEST_NAME)].into(), gaps })
    }
}

fn gaps(text: &str) -> Result<Vec<u32>, (usize, String)> {
    let (mut gaps, mut previous, mut last_line) = (Vec::new(), 0, 1);
    for (number, line) in (1..).zip(text.lines()) {
        let word = line.split('#').next().unwrap_or_default().trim();
        if word.is_empty() {
            continue;
        }
        let Ok(time) = word.parse::<u32>() else {
            let shown = &word[..word.floor_char_boundary(24)];
            let fix = "each line holds the whole milliseconds since the trace began, like 12";
            return Err((number, format!("{shown:?} is not a timestamp; {fix}")));
        };
        if time < previous {
            return Err((number, format!("{time} comes after {previous}; sort the timestamps")));
        }
        if gaps.len() == LONGEST_TRACE {
            return Err((number, format!("a trace has at most {LONGEST_TRACE} timestamps; shorten it, as it repeats")));
        }
        gaps.push(time - previous);
        (previous, last_line) = (time, number);
    }
    if previous == 0 {
        return Err((last_line, "the trace lasts no time; it must end with a timestamp above 0".into()));
    }
    Ok(gaps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_become_gaps() {
        assert_eq!(gaps("# a bus ride\n2\n\n 2 \n7 # a tunnel\n"), Ok(vec![2, 0, 5]));
        assert_eq!(gaps("0\n1"), Ok(vec![0, 1]));
    }

    #[test]
    fn mistakes_have_a_line() {
        for (text, line, cause) in [
            ("1\n\n1.5\n", 3, "not a timestamp"),
            ("-1", 1, "not a timestamp"),
            ("1700000000000", 1, "since the trace began"),
            ("5\n4\n", 2, "4 comes after 5"),
            ("0\n0\n\n", 2, "lasts no time"),
            ("", 1, "lasts no time"),
            (&"1\n".repeat(LONGEST_TRACE + 1), LONGEST_TRACE + 1, "at most"),
        ] {
            let error = gaps(text).unwrap_err();
            assert!(error.0 == line && error.1.contains(cause), "{error:?}");
        }
    }
}
