//! A filter as a user writes it: a tcpdump expression, or a program as `tcpdump -ddd` prints it.

use crate::{Instruction, Program};
use netweir_sys::pcap::Library;
use std::ffi::CString;

const LONGEST_EXPRESSION: usize = 32 << 10;
/// libpcap takes minutes over a few thousand, whose program would be too long anyway.
const MOST_TERMS: usize = 256;
const PROGRAM_FORM: &str = "write the count, then four numbers for each instruction, as `tcpdump -ddd` does";

/// A checked program for Ethernet frames. `#` starts a comment, and case does not matter.
/// libpcap looks up the host names in an expression, now and never again.
pub fn parse(text: &str) -> Result<Vec<Instruction>, String> {
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    let lines = lines.map(|line| line.split('#').next().unwrap_or_default().trim().to_ascii_lowercase());
    let text = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let instructions = if text.is_empty() {
        return Err("the filter is empty; write a tcpdump expression, like 'tcp port 443'".into());
    } else if text.starts_with('{') || text.starts_with("(000)") {
        return Err("that is what `tcpdump -d` or `-dd` prints; give what `tcpdump -ddd` prints".into());
    } else if is_a_program(&text) {
        program(&text)?
    } else {
        expression(&text.replace('\n', " "))?
    };
    Program::new(&instructions).map(|_| instructions)
}

fn separates(c: char) -> bool {
    c == ',' || c.is_whitespace()
}

/// No expression is a lone number, or starts with two.
fn is_a_program(text: &str) -> bool {
    let words = text.split(separates).filter(|word| !word.is_empty());
    words.take(2).all(|word| word.bytes().all(|byte| byte.is_ascii_digit()))
}

fn program(text: &str) -> Result<Vec<Instruction>, String> {
    let words: Vec<_> = text.split(separates).filter(|word| !word.is_empty()).collect();
    let Some((count, words)) = words.split_first() else { return Err(format!("the filter is empty; {PROGRAM_FORM}")) };
    let (rows, rest) = words.as_chunks();
    if count.parse() != Ok(rows.len()) || !rest.is_empty() {
        return Err(format!(
            "the filter announces {count:.20} instructions, and {} numbers follow; {PROGRAM_FORM}",
            words.len()
        ));
    }
    let read = |[code, yes, no, k]: &[&str; 4]| {
        Some((code.parse().ok()?, yes.parse().ok()?, no.parse().ok()?, k.parse().ok()?))
    };
    let fault =
        |index| format!("instruction {index} of the filter is not four decimal numbers of 16, 8, 8 and 32 bits");
    rows.iter().enumerate().map(|(index, row)| read(row).ok_or_else(|| fault(index))).collect()
}

fn expression(text: &str) -> Result<Vec<Instruction>, String> {
    let joints = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| ["and", "or"].contains(word)).count();
    let terms = 1 + joints + text.matches("&&").count() + text.matches("||").count();
    if text.len() > LONGEST_EXPRESSION || terms > MOST_TERMS {
        return Err(format!(
            "the expression has {terms} terms in {} bytes, and may have {MOST_TERMS} in {LONGEST_EXPRESSION}; \
             give long lists of hosts to --allow-from",
            text.len()
        ));
    }
    let text = CString::new(text).map_err(|_| "the expression has a zero byte; give text, not a binary file")?;
    let library = Library::load().ok_or(
        "a tcpdump expression needs libpcap; install the package libpcap0.8 (Debian, Ubuntu) or libpcap (others), \
         or give the program that `tcpdump -ddd` prints",
    )?;
    // Its optimiser has changed the meaning of expressions before, and a filter is a rule.
    library.compile(&text, false).map_err(|error| format!("libpcap says: {error}; `man pcap-filter` has the grammar"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_program_reads_the_same_however_it_is_laid_out() {
        for text in [
            "2\n40 0 0 12\n22 0 0 0\n",
            "2,40 0 0 12,22 0 0 0,",
            "2 40 0 0 12 22 0 0 0",
            "\u{feff}# The type\r\n2\r\n\r\n 40\t0 0 12 # ldh\r\n22 0 0 0",
        ] {
            assert_eq!(parse(text), Ok(vec![(40, 0, 0, 12), (22, 0, 0, 0)]), "{text}");
        }
    }

    #[test]
    fn so_does_an_expression() {
        assert_eq!(parse("\u{feff}TCP # only\r\n\r\n and Port 80\r\n").unwrap(), parse("tcp and port 80").unwrap());
        assert!(parse("100 < len").is_ok());
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            (" # nothing\n", "empty"),
            (",", "empty"),
            ("443", "announces 443 instructions, and 0 numbers"),
            ("2,6 0 0 1", "announces 2 instructions, and 4 numbers"),
            ("1,6 0 256 1", "instruction 0"),
            ("1,6 0 0 0x1", "decimal"),
            ("0", "does not end"),
            ("{ 0x6, 0, 0, 0x00040000 },", "-ddd"),
            ("(000) ret #262144", "-ddd"),
            ("tcp port", "syntax error"),
            ("tcp\0", "zero byte"),
            ("ip protochain 6", "protochain"),
            ("inbound", "inbound"),
            (&"(".repeat(40_000), "may have 256 in 32768"),
            (&("port 1 or ".repeat(256) + "tcp"), "has 257 terms"),
            (&("port 1 or ".repeat(90) + "tcp"), "may have 4096"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(cause), "{text:.40}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        /// No letters, which libpcap could take for a host and look up.
        #[test]
        fn any_text_gives_an_error_or_a_valid_program(text in "[0-3],([0-9]{1,3} [01] [01] [0-9]{1,11}[,\n#é-]){0,3}|[0-9 ,#{(\r\n\0é]{0,30}") {
            match parse(&text) {
                Ok(instructions) => prop_assert!(Program::new(&instructions).is_ok()),
                Err(error) => prop_assert!(!error.is_empty()),
            }
        }
    }
}
