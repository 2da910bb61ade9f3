//! A program that has been checked: it ends, and touches only the packet and its scratch words.

use crate::operation::{Arithmetic, Operation, Source};
use crate::{Instruction, Scratch, interpret};

/// In instructions.
pub const LONGEST_PROGRAM: usize = 4096;
/// Linux gives loads from here on meanings of its own.
const EXTENSIONS: u32 = 0xffe0_0000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program(Vec<Instruction>);

impl Program {
    pub fn new(instructions: &[Instruction]) -> Result<Program, String> {
        let count = instructions.len();
        if count > LONGEST_PROGRAM {
            return Err(format!(
                "the filter has {count} instructions, and may have {LONGEST_PROGRAM}; \
                 give long lists of hosts to --allow-from"
            ));
        }
        for (index, &instruction) in instructions.iter().enumerate() {
            if let Some(fault) = fault(instruction, count - index - 1) {
                return Err(format!("instruction {index} of the filter {fault}"));
            }
        }
        match instructions.last().copied().and_then(Operation::decode) {
            Some(Operation::Return(_)) => Ok(Program(instructions.into())),
            _ => Err("the filter does not end in a return; end it with `6 0 0 0` to drop or `6 0 0 1` to pass".into()),
        }
    }

    pub fn instructions(&self) -> &[Instruction] {
        &self.0
    }

    /// Zero rejects the packet.
    pub fn interpret(&self, packet: &[u8], scratch: &mut Scratch) -> u32 {
        interpret::run(|index| self.0.get(index).copied(), packet, scratch).unwrap_or(0)
    }
}

/// What is wrong with an instruction that has so many after it.
fn fault(instruction: Instruction, following: usize) -> Option<&'static str> {
    const PAST_THE_END: &str = "jumps past the end; check that the program is whole";
    let Some(operation) = Operation::decode(instruction) else {
        return Some("is not classic BPF; write programs as `tcpdump -ddd` prints them");
    };
    Some(match operation {
        Operation::Load(_, Source::Scratch(16..)) | Operation::Store(_, 16..) => {
            "names a scratch word that does not exist; they are numbered 0 to 15"
        }
        Operation::Load(_, Source::Packet { offset: EXTENSIONS.., .. } | Source::HeaderSize(EXTENSIONS..)) => {
            "uses an extension of Linux, as `inbound`, `outbound` and `ifindex` do; test the packet's own bytes"
        }
        Operation::Compute(Arithmetic::Divide | Arithmetic::Remainder, Source::Constant(0)) => {
            "divides by zero; give it another operand"
        }
        Operation::Compute(Arithmetic::Left | Arithmetic::Right, Source::Constant(32..)) => {
            "shifts by more than 31 bits; give it another operand"
        }
        Operation::Jump(0x8000_0000..) => "jumps back, as `protochain` does; loops are not allowed, so use `proto`",
        Operation::Jump(distance) if distance as usize >= following => PAST_THE_END,
        Operation::Branch { yes, no, .. } if usize::from(yes.max(no)) >= following => PAST_THE_END,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASS: Instruction = (6, 0, 0, 1);

    #[test]
    fn each_fault_is_named_with_its_place() {
        for (instruction, cause) in [
            ((0x0e, 0, 0, 0), "not classic BPF"),
            ((0x106, 0, 0, 0), "not classic BPF"),
            ((0x60, 0, 0, 16), "0 to 15"),
            ((0x03, 0, 0, 16), "0 to 15"),
            ((0x28, 0, 0, 0xffff_f004), "extension of Linux"),
            ((0x34, 0, 0, 0), "divides by zero"),
            ((0x94, 0, 0, 0), "divides by zero"),
            ((0x64, 0, 0, 32), "31 bits"),
            ((0x05, 0, 0, u32::MAX), "jumps back"),
            ((0x05, 0, 0, 1), "past the end"),
            ((0x15, 0, 1, 0), "past the end"),
        ] {
            let error = Program::new(&[PASS, instruction, PASS]).unwrap_err();
            assert!(error.starts_with("instruction 1 ") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_program_ends_in_a_return_within_the_limit() {
        assert!(Program::new(&[]).unwrap_err().contains("does not end"));
        assert!(Program::new(&[PASS, (0, 0, 0, 0)]).unwrap_err().contains("does not end"));
        assert!(Program::new(&[PASS; LONGEST_PROGRAM]).is_ok());
        assert!(Program::new(&[PASS; LONGEST_PROGRAM + 1]).unwrap_err().contains("may have 4096"));
    }
}
