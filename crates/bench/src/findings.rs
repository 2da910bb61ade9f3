//! A section's table, in which each case has its figures and a verdict, or the reason that it failed.

use crate::markdown::{NONE, Table};
use crate::sections::Report;
use crate::verdict::Verdict;
use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

pub struct Findings {
    table: Table,
    /// The columns before the verdict.
    columns: usize,
    json: Vec<Value>,
}

impl Findings {
    pub fn new(header: &[&str]) -> Self {
        Self { table: Table::new(header.iter().copied().chain(["verdict"])), columns: header.len(), json: Vec::new() }
    }

    /// `case` fills the first columns, and `judge` the rest.
    pub fn add<T: Serialize>(
        &mut self,
        case: &[&str],
        result: Result<T>,
        judge: impl FnOnce(&T) -> (Vec<String>, Option<Verdict>),
    ) {
        let result = result.map_err(|error| format!("{error:#}"));
        let (figures, verdict) = result.as_ref().map_or((Vec::new(), Some(Verdict::Unfinished)), judge);
        let mut cells: Vec<_> = case.iter().map(|cell| cell.to_string()).chain(figures).collect();
        cells.resize(self.columns, NONE.into());
        cells.push(match &result {
            Ok(_) => verdict.map_or(NONE, Verdict::text).into(),
            Err(error) => format!("fails: {error}"),
        });
        eprintln!("{}", cells.join(", "));
        self.table.row(cells);
        self.json.push(json!({"case": case, "result": result, "verdict": verdict}));
    }

    pub fn report(self, title: &str, method: &str) -> Report {
        Report { markdown: format!("## {title}\n\n{method}\n\n{}", self.table), json: self.json.into() }
    }
}
