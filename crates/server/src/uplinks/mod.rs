//! What carries the traffic that leaves the root of the tree.

mod pacing;
mod sockets;

pub use pacing::{Pacing, Turn};
pub use sockets::{Sockets, prepare_stream, unspecified};
