//! Writing to the terminal.

use netweir_control::printable;
use netweir_sys::Fd;
use std::io::{ErrorKind, Write};

/// For one that was taken for a word of its own.
pub const BLOCK_NEEDS_EQUALS: &str = "; a kind of block is written with =, like --block=drop";

pub fn is_a_block(word: &str) -> bool {
    ["hold", "drop", "refuse"].contains(&word)
}

/// One line on standard error.
pub fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("weir: {}\n", printable(message)).as_bytes());
}

/// Points these standard descriptors at `/dev/null`, so that whoever reads our output sees its end.
pub fn let_go_of(standard: &[i32]) {
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        standard.iter().for_each(|&fd| _ = Fd::of(&null).copy_to(Fd(fd)));
    }
}

/// Writes to standard output. A reader that has had enough is no error.
pub fn print(text: &str) -> Result<(), String> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the output: {error}")),
        _ => Ok(()),
    }
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}

/// Aligned columns. A heading that starts with `>` aligns its column to the right.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut lines = vec![headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect::<Vec<_>>()];
    lines.extend(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let mut text = String::new();
    for line in &lines {
        let cells = line.iter().zip(&widths).zip(headings);
        let cells =
            cells.map(
                |((cell, &width), heading)| {
                    if heading.starts_with('>') { format!("{cell:>width$}") } else { format!("{cell:width$}") }
                },
            );
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text += "\n";
    }
    text
}

/// A number of bytes, in powers of 1000.
pub fn size(bytes: u64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.iter().find(|(unit, _)| bytes as f64 >= unit * 0.99995) {
        Some((unit, name)) => format!("{:.1} {name}", bytes as f64 / unit),
        None => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_line_up_and_stay_text() {
        let rows = [vec!["a\nb".into(), size(999_999)], vec!["c".into(), size(12)]];
        assert_eq!(table(&["NAME", ">UP"], rows), "NAME      UP\na\\nb  1.0 MB\nc       12 B\n");
    }
}
