//! A server: its processes, their shared state, and the guests and uplinks at its edges.
//! `docs/architecture.md` has the picture.

mod confinement;
mod controller;
mod diagnostics;
mod fixed;
mod guards;
pub mod guests;
mod handed;
pub mod keeper;
mod migration;
mod netlink;
mod orders;
mod plugins;
mod policy;
mod porter;
mod roster;
mod scheduling;
mod shelf;
mod socket_table;
mod start;
mod state;
mod uplinks;
mod worker;

pub use confinement::has_landlock;
pub use controller::host_resolvers;
pub use start::{Arrival, Reached, Running, join, reach_shared, start};
