//! One module for each part of the report.

pub mod memory;
pub mod rate;
pub mod recovery;
pub mod remedies;
pub mod speed;

/// A section's results, for people and for programs.
pub struct Report {
    pub markdown: String,
    pub json: serde_json::Value,
}
