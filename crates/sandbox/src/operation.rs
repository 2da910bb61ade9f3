//! What each instruction of classic BPF means. The machine has an accumulator A and an index X.

use crate::Instruction;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    A,
    X,
}

/// Where a value comes from. A read past the packet's end makes the program return zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Constant(u32),
    Register(Register),
    Scratch(u32),
    Length,
    /// One, two or four bytes, big-endian. If `indexed`, X is added to the offset.
    Packet {
        offset: u32,
        size: u8,
        indexed: bool,
    },
    /// The size of the IPv4 header that starts here.
    HeaderSize(u32),
}

/// Division by zero makes the program return zero. A shift by 32 or more gives zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Or,
    And,
    Xor,
    Left,
    Right,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Equal,
    Greater,
    AtLeast,
    AnyBit,
}

/// Jumps give the number of instructions to skip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Load(Register, Source),
    Store(Register, u32),
    Compute(Arithmetic, Source),
    Negate,
    Jump(u32),
    Branch { test: Test, with: Source, yes: u8, no: u8 },
    Return(Source),
}

impl Operation {
    #[inline]
    pub fn decode((code, yes, no, k): Instruction) -> Option<Operation> {
        use Register::{A, X};
        let packet = |size| Operation::Load(A, Source::Packet { offset: k, size, indexed: code & 0x40 != 0 });
        let with = if code & 0x08 == 0 { Source::Constant(k) } else { Source::Register(X) };
        let compute = |arithmetic| Operation::Compute(arithmetic, with);
        let branch = |test| Operation::Branch { test, with, yes, no };
        Some(match code {
            0x00 => Operation::Load(A, Source::Constant(k)),
            0x20 | 0x40 => packet(4),
            0x28 | 0x48 => packet(2),
            0x30 | 0x50 => packet(1),
            0x60 => Operation::Load(A, Source::Scratch(k)),
            0x80 => Operation::Load(A, Source::Length),
            0x87 => Operation::Load(A, Source::Register(X)),
            0x01 => Operation::Load(X, Source::Constant(k)),
            0x61 => Operation::Load(X, Source::Scratch(k)),
            0x81 => Operation::Load(X, Source::Length),
            0xb1 => Operation::Load(X, Source::HeaderSize(k)),
            0x07 => Operation::Load(X, Source::Register(A)),
            0x02 => Operation::Store(A, k),
            0x03 => Operation::Store(X, k),
            0x04 | 0x0c => compute(Arithmetic::Add),
            0x14 | 0x1c => compute(Arithmetic::Subtract),
            0x24 | 0x2c => compute(Arithmetic::Multiply),
            0x34 | 0x3c => compute(Arithmetic::Divide),
            0x44 | 0x4c => compute(Arithmetic::Or),
            0x54 | 0x5c => compute(Arithmetic::And),
            0x64 | 0x6c => compute(Arithmetic::Left),
            0x74 | 0x7c => compute(Arithmetic::Right),
            0x94 | 0x9c => compute(Arithmetic::Remainder),
            0xa4 | 0xac => compute(Arithmetic::Xor),
            0x84 => Operation::Negate,
            0x05 => Operation::Jump(k),
            0x15 | 0x1d => branch(Test::Equal),
            0x25 | 0x2d => branch(Test::Greater),
            0x35 | 0x3d => branch(Test::AtLeast),
            0x45 | 0x4d => branch(Test::AnyBit),
            0x06 => Operation::Return(Source::Constant(k)),
            0x16 => Operation::Return(Source::Register(A)),
            _ => return None,
        })
    }
}
