//! The interpreter: the measure of the compiler, and its stand-in where code cannot be run.

use crate::operation::{Arithmetic, Operation, Register, Source, Test};
use crate::{Instruction, Scratch};

struct Machine<'a> {
    registers: [u32; 2],
    packet: &'a [u8],
    scratch: &'a mut Scratch,
}

impl Machine<'_> {
    fn get(&self, register: Register) -> u32 {
        self.registers[register as usize]
    }

    fn set(&mut self, register: Register, value: u32) {
        self.registers[register as usize] = value;
    }

    #[inline]
    fn read(&self, source: Source) -> Option<u32> {
        Some(match source {
            Source::Constant(value) => value,
            Source::Register(register) => self.get(register),
            Source::Scratch(word) => *self.scratch.get(word as usize)?,
            Source::Length => u32::try_from(self.packet.len()).ok()?,
            Source::Packet { offset, size, indexed } => {
                let start = offset.checked_add(if indexed { self.get(Register::X) } else { 0 })?;
                let bytes = self.packet.get(start as usize..)?.get(..size.into())?;
                bytes.iter().fold(0, |value, &byte| value << 8 | u32::from(byte))
            }
            Source::HeaderSize(offset) => u32::from(self.packet.get(offset as usize)? & 15) * 4,
        })
    }
}

/// `None` if it ends early. Whatever `fetch` gives, it only moves forward.
pub fn run(fetch: impl Fn(usize) -> Option<Instruction>, packet: &[u8], scratch: &mut Scratch) -> Option<u32> {
    let (mut machine, mut next) = (Machine { registers: [0; 2], packet, scratch }, 0);
    loop {
        let (operation, a) = (Operation::decode(fetch(next)?)?, machine.get(Register::A));
        next += 1;
        match operation {
            Operation::Load(register, source) => machine.set(register, machine.read(source)?),
            Operation::Store(register, word) => *machine.scratch.get_mut(word as usize)? = machine.get(register),
            Operation::Compute(arithmetic, with) => {
                machine.set(Register::A, compute(arithmetic, a, machine.read(with)?)?);
            }
            Operation::Negate => machine.set(Register::A, a.wrapping_neg()),
            Operation::Jump(distance) => next = next.checked_add(distance as usize)?,
            Operation::Branch { test, with, yes, no } => {
                next += usize::from(if holds(test, a, machine.read(with)?) { yes } else { no });
            }
            Operation::Return(source) => return machine.read(source),
        }
    }
}

fn compute(arithmetic: Arithmetic, a: u32, b: u32) -> Option<u32> {
    Some(match arithmetic {
        Arithmetic::Add => a.wrapping_add(b),
        Arithmetic::Subtract => a.wrapping_sub(b),
        Arithmetic::Multiply => a.wrapping_mul(b),
        Arithmetic::Divide => a.checked_div(b)?,
        Arithmetic::Remainder => a.checked_rem(b)?,
        Arithmetic::Or => a | b,
        Arithmetic::And => a & b,
        Arithmetic::Xor => a ^ b,
        Arithmetic::Left => a.unbounded_shl(b),
        Arithmetic::Right => a.unbounded_shr(b),
    })
}

fn holds(test: Test, a: u32, b: u32) -> bool {
    match test {
        Test::Equal => a == b,
        Test::Greater => a > b,
        Test::AtLeast => a >= b,
        Test::AnyBit => a & b != 0,
    }
}
