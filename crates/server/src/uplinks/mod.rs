//! What carries the traffic that leaves the root of the tree.

mod pacing;
mod sockets;

pub use pacing::{Pacing, Turn, set_first_window};
pub use sockets::{Sockets, kind_of, prepare_stream, unspecified};
