//! Users' programs on the packet path: classic BPF, checked and compiled to machine code.
//!
//! A client reads a filter with [`source::parse`]. The controller checks it as a [`Program`] and
//! writes its [`Program::image`] to the pool. The worker calls [`run`] for each packet.

mod compile;
mod image;
mod interpret;
mod operation;
mod program;
pub mod source;

pub use image::{ALIGNMENT, run};
pub use program::{LONGEST_PROGRAM, Program};

/// As `tcpdump -ddd` prints it: the code, the distances to jump if true and if false, and the operand.
pub type Instruction = (u16, u8, u8, u32);

/// A program's memory. It is kept from one packet to the next, so it can count.
pub type Scratch = [u32; 16];
