//! The kinds of guest, and what they have in common.

pub mod command;
pub(crate) mod detour;
mod link;
pub(crate) mod mirror;
mod refusal;

pub use link::is_inside;
pub(crate) use link::{relay_index, segments_datagrams};
pub use mirror::check_uplink;
pub use refusal::{Step, StepError};
