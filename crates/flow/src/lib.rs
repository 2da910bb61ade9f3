//! What happens to streams and datagrams between a guest and an uplink.
//! No I/O and no clock: the kernel is a trait, and times are nanoseconds, passed in.

pub mod backlog;
mod endpoint;
mod flag;
pub mod lan;
pub mod names;
pub mod quic;
pub mod reassembly;
pub mod recent;
pub mod refusals;
pub mod runs;
pub mod search;
pub mod sniff;
pub mod stand_ins;
pub mod stream;
pub mod tempo;
pub mod tunnel;

pub use endpoint::Endpoint;
pub use flag::{Flag, commit};
