//! What has been written to an open file.
//!
//! A shell ignores the result of `close`, so a mistake must fail the `write`. Most files take one value, which each
//! write sets. A list, a filter or a module may come in many writes: each is checked as far as can be, and the whole
//! takes effect at `close`, unless one of them failed.

use super::failure::{Failure, Outcome, fail};
use super::files::{check_removal, parse_settings};
use crate::properties;
use fuser::Errno;
use netweir_control::plugins::LARGEST_MODULE;
use netweir_control::protocol::{LONGEST_REQUEST, VifChange};
use netweir_control::text;
use std::path::Path;

const LONGEST_TEXT: usize = 128 << 10;

pub struct Draft {
    name: &'static str,
    bytes: Vec<u8>,
    /// How many of them are whole lines that have been checked.
    checked: usize,
    is_written: bool,
    /// The VIF does not have it yet.
    is_due: bool,
    failure: Option<Failure>,
}

pub fn is_a_list(name: &str) -> bool {
    ["allow", "deny", "conf"].contains(&name)
}

pub fn is_a_document(name: &str) -> bool {
    is_a_list(name) || ["filter", "viflet"].contains(&name)
}

impl Draft {
    pub fn new(name: &'static str) -> Draft {
        Draft { name, checked: 0, bytes: Vec::new(), is_written: false, is_due: false, failure: None }
    }

    /// Returns what is to be set now.
    pub fn write<'a>(&mut self, bytes: &'a [u8]) -> Outcome<Option<&'a [u8]>> {
        let was_written = std::mem::replace(&mut self.is_written, true);
        if !is_a_document(self.name) {
            // Some programs write the end of the line apart.
            return Ok(Some(bytes).filter(|_| !was_written || !bytes.trim_ascii().is_empty()));
        }
        if self.failure.is_none() {
            self.bytes.extend(bytes);
            self.failure = self.check().err();
        }
        self.is_due = self.failure.is_none();
        self.failure.clone().map_or(Ok(None), Err)
    }

    fn check(&mut self) -> Outcome<()> {
        let most = match self.name {
            "viflet" => LARGEST_MODULE,
            "allow" | "deny" => LONGEST_REQUEST,
            _ => LONGEST_TEXT,
        };
        if self.bytes.len() > most {
            return fail(Errno::EFBIG, format!("it may have {} KiB; write less", most >> 10));
        }
        let read = |text: &str| properties::write(&mut VifChange::default(), self.name, text, Path::new(""));
        let end = self.bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let is_wide = matches!(self.bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        match self.name {
            "viflet" if self.bytes.iter().zip(b"\0asm").all(|(byte, magic)| byte == magic) => Ok(()),
            "viflet" => check_removal(&self.bytes),
            _ if is_wide || end <= self.checked => Ok(()),
            "filter" => {
                let text = text::decode(&self.bytes);
                Ok(read(&text).or_else(|why| may_go_on(&text).then_some(()).ok_or(why))?)
            }
            _ => {
                let lines = text::decode(&self.bytes[std::mem::replace(&mut self.checked, end)..end]);
                Ok((if self.name == "conf" { parse_settings(&lines).map(drop) } else { read(&lines) })?)
            }
        }
    }

    /// What is to be set now that the file is closed.
    pub fn flush(&mut self) -> Outcome<Option<&[u8]>> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(std::mem::take(&mut self.is_due).then_some(&self.bytes)),
        }
    }

    /// Forgets what has been written, and gives whether any of it had yet to be set.
    pub fn discard(&mut self) -> bool {
        (self.bytes, self.checked) = (Vec::new(), 0);
        std::mem::take(&mut self.is_due)
    }

    pub fn is_untouched(&self) -> bool {
        !self.is_written
    }
}

/// Whether a filter that cannot be read yet may be, with more lines: comments, a program that is short of
/// the instructions that it announces, or an expression that ends in the middle.
fn may_go_on(text: &str) -> bool {
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default());
    let words: Vec<_> = lines.flat_map(|line| line.split([' ', '\t', ','])).filter(|word| !word.is_empty()).collect();
    let count = |bracket| words.iter().map(|word| word.matches(bracket).count()).sum::<usize>();
    match (words.first().map(|first| first.parse::<usize>()), words.last()) {
        (Some(Ok(announced)), _) => (words.len() - 1) / 4 < announced,
        (_, Some(last)) => count('(') > count(')') || ["and", "or", "not", "&&", "||"].contains(last),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(name: &'static str, pieces: &[&str]) -> Result<Option<String>, Errno> {
        let mut draft = Draft::new(name);
        for piece in pieces {
            assert_eq!(draft.write(piece.as_bytes()).map_err(|failure| failure.errno)?, None);
        }
        Ok(draft.flush().unwrap().map(|bytes| String::from_utf8_lossy(bytes).into()))
    }

    #[test]
    fn a_document_may_be_split_anywhere() {
        assert_eq!(written("allow", &["a.org:", "80\r\n# b\n", "c.org"]), Ok(Some("a.org:80\r\n# b\nc.org".into())));
        assert!(written("filter", &["# all\n", "2\n", "6 0 0 1\n", "6 0 0 0\n"]).is_ok());
        assert!(written("viflet", &["\0a", "sm"]).is_ok());
        assert_eq!(written("deny", &[]), Ok(None));
    }

    #[test]
    fn a_mistake_fails_its_write_and_all_that_follows() {
        assert_eq!(written("filter", &["1\n", "999 0 0 1\n"]), Err(Errno::EINVAL));
        assert_eq!(written("conf", &["max-cpu=fast\n"]), Err(Errno::EINVAL));
        assert_eq!(written("viflet", &["text\n"]), Err(Errno::ENOEXEC));
        assert_eq!(written("conf", &[&"x".repeat(LONGEST_TEXT + 1)]), Err(Errno::EFBIG));
        let mut draft = Draft::new("allow");
        assert_eq!(
            ["a.org\n", "b.org:x\n", "c.org\n"].map(|line| draft.write(line.as_bytes()).is_ok()),
            [true, false, false]
        );
        assert!(draft.flush().is_err() && !draft.is_untouched());
    }
}
