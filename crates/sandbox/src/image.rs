//! A program as it lies in the pool: a header, the machine code, and the instructions.
//! It holds no address, so it runs at any place that is aligned.

use crate::{Instruction, Program, Scratch, compile, interpret};
use netweir_sys::pool::{Pool, RUNS_CODE};

/// Of an image's place in the pool. The header is padded to this, so that the code is aligned too.
pub const ALIGNMENT: usize = 64;
/// The last byte is the version, of this layout and of how the code is called.
const MAGIC: [u8; 4] = *b"BPF\x01";

impl Program {
    /// Compiles it.
    pub fn image(&self) -> Result<Vec<u8>, String> {
        let code = if RUNS_CODE { compile::machine_code(self) } else { Ok(Vec::new()) };
        let code = code.map_err(|error| format!("cannot compile the filter: {error}; try a shorter one"))?;
        let sizes = [code.len(), self.instructions().len() * 8].map(|size| u32::try_from(size).unwrap_or(u32::MAX));
        let mut image = [MAGIC, sizes[0].to_le_bytes(), sizes[1].to_le_bytes()].concat();
        image.resize(ALIGNMENT, 0);
        image.extend(code);
        for &(code, yes, no, operand) in self.instructions() {
            image.extend([&code.to_le_bytes()[..], &[yes, no], &operand.to_le_bytes()].concat());
        }
        Ok(image)
    }

    /// Padding may follow the image.
    pub fn from_image(image: &[u8]) -> Option<Program> {
        Program::new(&Parts::of(image)?.instructions.iter().map(instruction).collect::<Vec<_>>()).ok()
    }
}

struct Parts<'a> {
    has_code: bool,
    instructions: &'a [[u8; 8]],
}

impl Parts<'_> {
    #[inline]
    fn of(image: &[u8]) -> Option<Parts<'_>> {
        let (header, rest) = image.split_first_chunk::<ALIGNMENT>()?;
        let &[MAGIC, code_size, program_size, ..] = header.as_chunks().0 else { return None };
        let (code, rest) = rest.split_at_checked(u32::from_le_bytes(code_size) as usize)?;
        let instructions = rest.get(..u32::from_le_bytes(program_size) as usize)?.as_chunks().0;
        Some(Parts { has_code: !code.is_empty(), instructions })
    }
}

fn instruction(&[low, high, yes, no, operand @ ..]: &[u8; 8]) -> Instruction {
    (u16::from_le_bytes([low, high]), yes, no, u32::from_le_bytes(operand))
}

/// Runs the image at this place. Zero rejects the packet, and so does a place that holds no image.
#[inline]
pub fn run(pool: &Pool, offset: usize, size: usize, packet: &[u8], scratch: &mut Scratch) -> u32 {
    let Some(parts) = Parts::of(pool.bytes(offset, size)) else { return 0 };
    let compiled = if parts.has_code { pool.call(offset + ALIGNMENT, packet, scratch) } else { None };
    compiled.unwrap_or_else(|| run_slowly(parts.instructions, packet, scratch))
}

#[cold]
fn run_slowly(instructions: &[[u8; 8]], packet: &[u8], scratch: &mut Scratch) -> u32 {
    interpret::run(|index| instructions.get(index).map(instruction), packet, scratch).unwrap_or(0)
}
