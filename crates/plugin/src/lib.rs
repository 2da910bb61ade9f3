//! Users' WebAssembly on the packet path: viflets and services. `docs/plugin-interface.md` has what they can call.
//!
//! [`compile`] makes an image of a module, [`Code`] runs it where it lies, and a [`Machine`] is one instance with
//! the packets that it holds. Packets stay outside the module's memory, so passing one on copies nothing.
//! There is no I/O and no clock: times are passed in, and what a plug-in wants done is handed back.

mod budget;
mod code;
mod headers;
mod holding;
mod host;
mod imports;
mod machine;
mod packet;
mod service;
mod thread;
mod viflet;
mod wasi;

pub use code::{Code, compile};
pub use host::{Kind, MOST_COUNTERS, Report};
pub use machine::{Machine, Terms};
pub use packet::{Buffer, Bytes, Origin, Packet, Vetted};
pub use service::{Action, Event, MOST_CONNECTIONS, Target};
pub use thread::{Outcome, Thread};
pub use viflet::Outflow;

/// Why a plug-in cannot go on, in words that follow its name.
pub type Failure = String;
