//! Tables and figures as the docs show them.

use crate::stats::Summary;
use std::fmt;

/// Stands in a cell for which there is no figure.
pub const NONE: &str = "-";

pub struct Table {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { header: header.into_iter().map(Into::into).collect(), rows: Vec::new() }
    }

    /// Adds a row, filling it up if it is short.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let mut cells: Vec<_> = cells.into_iter().map(|cell| cell.replace('|', "\\|").replace('\n', " ")).collect();
        cells.resize(self.header.len(), NONE.into());
        self.rows.push(cells);
    }
}

/// Ends with a blank line. A table without rows shows as nothing.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        writeln!(f, "| {} |", self.header.join(" | "))?;
        writeln!(f, "|{}", "---|".repeat(self.header.len()))?;
        for row in &self.rows {
            writeln!(f, "| {} |", row.join(" | "))?;
        }
        writeln!(f)
    }
}

/// About three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

pub fn optional(value: Option<f64>) -> String {
    value.map_or(NONE.into(), figure)
}

/// The median, with the lowest and highest in brackets.
pub fn spread(Summary { median, min, max }: Summary) -> String {
    if min == max {
        return figure(median);
    }
    format!("{} ({}-{})", figure(median), figure(min), figure(max))
}

pub fn percent(fraction: Option<f64>) -> String {
    fraction.map_or(NONE.into(), |fraction| format!("{:.1} %", fraction * 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!([0.0, 1.234, 9.999, 56.78, 1234.6].map(figure), ["0", "1.23", "10.0", "56.8", "1235"]);
    }

    #[test]
    fn cells_cannot_break_the_table() {
        let mut table = Table::new(["a", "b"]);
        table.row(["x|y\nz".to_owned()]);
        assert_eq!(table.to_string(), "| a | b |\n|---|---|\n| x\\|y z | - |\n\n");
    }
}
