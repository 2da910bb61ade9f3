//! A drop-in's arguments, before they are parsed.

use netweir_control::printable;
use std::ffi::OsString;

/// These ask about the program, and must be answered whatever `WEIR_OPTIONS` holds.
const QUESTIONS: [&str; 5] = ["--help", "-h", "--version", "-V", "-v"];

/// Whether the word after this flag is its value.
fn takes_next(parser: &clap::Command, word: &str) -> bool {
    let takes = |flag: &clap::Arg| flag.get_action().takes_values() && !flag.is_require_equals_set();
    let find = |is_it: &dyn Fn(&clap::Arg) -> bool| parser.get_arguments().find(|flag| is_it(flag));
    if let Some(name) = word.strip_prefix("--") {
        let has = |flag: &clap::Arg, fits: &dyn Fn(&str) -> bool| {
            flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()).any(fits)
        };
        return find(&|flag| has(flag, &|long| long == name))
            .or(find(&|flag| has(flag, &|long| long.starts_with(name))))
            .is_some_and(takes);
    }
    let valued =
        word.char_indices().find(|&(_, letter)| find(&|flag| flag.get_short() == Some(letter)).is_some_and(takes));
    valued.is_some_and(|(at, letter)| at + letter.len_utf8() == word.len())
}

/// Where the flags end. That is past the last word if a value is missing.
fn end_of_flags(parser: &clap::Command, words: &mut [OsString]) -> usize {
    let is_a_file = |next: &OsString| {
        next == "none" || next.to_string_lossy().split(',').all(|path| std::path::Path::new(path).exists())
    };
    let mut index = 0;
    while let Some(word) = words
        .get(index)
        .map(|word| word.to_string_lossy().into_owned())
        .filter(|word| word.starts_with('-') && word != "--")
    {
        // pasta's --trace has no value, and ours has a file.
        if word == "--trace" && parser.get_name() != "slirp4netns" && !words.get(index + 1).is_some_and(is_a_file) {
            words[index] = "--debug".into();
        } else {
            index += usize::from(takes_next(parser, &word));
        }
        index += 1;
    }
    index
}

/// The arguments, behind the words of `WEIR_OPTIONS`, so that a caller's own win.
pub fn gather(parser: &clap::Command, options: OsString, mut given: Vec<OsString>) -> Result<Vec<OsString>, String> {
    if matches!(&given[..], [word] if QUESTIONS.iter().any(|question| word == question)) {
        return Ok(given);
    }
    let words = options.to_str().and_then(|text| shlex::split(&text.trim_start_matches('\u{feff}').replace('\r', " ")));
    let words = words.ok_or("WEIR_OPTIONS has a quote that is not closed, or is not UTF-8; write it as for a shell")?;
    let mut words: Vec<_> = words.into_iter().map(OsString::from).collect();
    let (end, shown) =
        (end_of_flags(parser, &mut words), |word: &OsString| printable(&word.to_string_lossy()).to_string());
    if let Some(stray) = words.get(end) {
        return Err(format!(
            "WEIR_OPTIONS has {}, which belongs to no flag; repeat the flag for each value",
            shown(stray)
        ));
    }
    if let Some(last) = words.last().filter(|_| end > words.len()) {
        return Err(format!("WEIR_OPTIONS ends with {}, which needs a value; add one", shown(last)));
    }
    end_of_flags(parser, &mut given);
    Ok([words, given].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Args;

    fn gathered(options: &str, given: &str) -> String {
        let parser = crate::drop_in::pasta::Options::augment_args(clap::Command::new("pasta"));
        let words = gather(&parser, options.into(), given.split(' ').map(OsString::from).collect());
        words.map_or_else(|why| why, |words| words.join(" ".as_ref()).to_string_lossy().into())
    }

    #[test]
    fn only_pastas_own_trace_is_taken_for_debug() {
        assert_eq!(gathered("--trace", "-qt 80 --trace echo --trace b"), "--debug -qt 80 --debug echo --trace b");
        assert_eq!(
            gathered("--trace none --background", "--name --trace 7"),
            "--trace none --background --name --trace 7"
        );
    }

    #[test]
    fn the_environment_holds_only_whole_flags() {
        assert_eq!(gathered("\u{feff}--rat 5mbit -t80\r\n--allow=a", "7"), "--rat 5mbit -t80 --allow=a 7");
        assert!(gathered("--allow a.test b.test", "7").contains("has b.test, which belongs to no flag"));
        assert!(gathered("-q --rate", "7").contains("ends with --rate"));
        assert_eq!(gathered("--rate", "--help"), "--help");
    }
}
