//! One module for each part of the report.

pub mod background;
pub mod breadth;
pub mod capture;
pub mod contention;
pub mod control;
pub mod crowd;
pub mod delay;
pub mod depth;
pub mod divert;
pub mod example;
pub mod files;
pub mod filters;
pub mod fleet;
pub mod foreign;
pub mod goodput;
pub mod impaired;
pub mod injection;
pub mod limiters;
pub mod machines;
pub mod memory;
pub mod multitude;
pub mod neighbours;
pub mod podman;
pub mod priority;
pub mod rate;
pub mod recovery;
pub mod relays;
pub mod remedies;
pub mod rules;
pub mod shares;
pub mod sockets;
pub mod speed;
pub mod uml;
pub mod viflets;

/// A section's results, for people and for programs.
pub struct Report {
    pub markdown: String,
    pub json: serde_json::Value,
}
