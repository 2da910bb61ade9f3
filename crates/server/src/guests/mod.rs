//! The kinds of guest, and what they have in common.

pub mod attached;
pub mod command;
pub(crate) mod detour;
mod link;
pub mod machine;
pub(crate) mod mirror;
mod refusal;

pub use link::is_inside;
pub(crate) use link::{guest_index, leave_loopback, relay_index, segments_datagrams};
pub use mirror::check_uplink;
pub use refusal::{Step, StepError};
