//! As much of eBPF's instruction set (RFC 9669) as the policer needs. Registers are numbers, and have 64 bits.

use netweir_sys::ebpf::{Instruction, Map};

pub const ADD: u8 = 0x07;
pub const SUBTRACT: u8 = 0x17;
pub const MULTIPLY: u8 = 0x27;
pub const DIVIDE: u8 = 0x37;
pub const SHIFT_RIGHT: u8 = 0x77;
const MOVE: u8 = 0xb7;
const BY_REGISTER: u8 = 0x08;

/// Comparisons are signed.
pub const IS: u8 = 0x15;
pub const ABOVE: u8 = 0x65;
pub const AT_MOST: u8 = 0xd5;

/// The kernel's helpers, which take registers 1 to 5, spoil them, and answer in 0.
pub const KTIME_GET_NS: i32 = 5;
pub const SK_FULLSOCK: i32 = 95;
pub const SK_STORAGE_GET: i32 = 107;

pub struct Code<Label> {
    instructions: Vec<Instruction>,
    labels: Vec<(Label, usize)>,
    jumps: Vec<(Label, usize)>,
}

impl<Label: PartialEq> Code<Label> {
    pub fn new() -> Self {
        Code { instructions: Vec::new(), labels: Vec::new(), jumps: Vec::new() }
    }

    fn push(&mut self, code: u8, to: u8, from: u8, offset: usize, value: i32) -> &mut Self {
        let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        self.instructions.push(Instruction { code, registers, offset: offset.try_into().unwrap_or(i16::MAX), value });
        self
    }

    pub fn with(&mut self, operation: u8, to: u8, value: i32) -> &mut Self {
        self.push(operation, to, 0, 0, value)
    }

    pub fn apply(&mut self, operation: u8, to: u8, from: u8) -> &mut Self {
        self.push(operation | BY_REGISTER, to, from, 0, 0)
    }

    pub fn set(&mut self, to: u8, value: i32) -> &mut Self {
        self.with(MOVE, to, value)
    }

    pub fn copy(&mut self, to: u8, from: u8) -> &mut Self {
        self.apply(MOVE, to, from)
    }

    pub fn load(&mut self, to: u8, base: u8, offset: usize) -> &mut Self {
        self.push(0x79, to, base, offset, 0)
    }

    /// 32 bits.
    pub fn load_word(&mut self, to: u8, base: u8, offset: usize) -> &mut Self {
        self.push(0x61, to, base, offset, 0)
    }

    pub fn store(&mut self, base: u8, offset: usize, from: u8) -> &mut Self {
        self.push(0x7b, base, from, offset, 0)
    }

    /// Atomically.
    pub fn add_to(&mut self, base: u8, offset: usize, from: u8) -> &mut Self {
        self.push(0xdb, base, from, offset, 0)
    }

    pub fn map(&mut self, to: u8, map: &Map) -> &mut Self {
        self.push(0x18, to, 1, 0, map.fd().0).push(0, 0, 0, 0, 0)
    }

    /// The address of the value in an array of one.
    pub fn only_value(&mut self, to: u8, map: &Map) -> &mut Self {
        self.push(0x18, to, 2, 0, map.fd().0).push(0, 0, 0, 0, 0)
    }

    pub fn call(&mut self, helper: i32) -> &mut Self {
        self.push(0x85, 0, 0, 0, helper)
    }

    pub fn exit(&mut self, result: i32) -> &mut Self {
        self.set(0, result).push(0x95, 0, 0, 0, 0)
    }

    /// Forwards only.
    pub fn jump(&mut self, comparison: u8, register: u8, value: i32, to: Label) -> &mut Self {
        self.jumps.push((to, self.instructions.len()));
        self.with(comparison, register, value)
    }

    pub fn label(&mut self, label: Label) -> &mut Self {
        self.labels.push((label, self.instructions.len()));
        self
    }

    /// A jump to nowhere gets an offset that the kernel refuses.
    pub fn finish(mut self) -> Vec<Instruction> {
        for (wanted, at) in self.jumps {
            let place = self.labels.iter().find(|(label, _)| *label == wanted);
            let offset = place.and_then(|(_, place)| place.checked_sub(at + 1)?.try_into().ok());
            self.instructions[at].offset = offset.unwrap_or(i16::MAX);
        }
        self.instructions
    }
}
