//! Classic BPF to machine code, through Cranelift.
//!
//! The code is one function, `(packet, size, scratch) -> verdict`. It calls nothing and never traps:
//! a read past the packet's end and a division by zero are tested for, and return zero.

use crate::Program;
use crate::operation::{Arithmetic, Operation, Register, Source, Test};
use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I16, I32, I64};
use cranelift_codegen::ir::{AbiParam, Block, Function, InstBuilder, MemFlagsData, Signature, UserFuncName, Value};
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};

/// Access has been checked, and may be unaligned.
const CHECKED: MemFlagsData = MemFlagsData::new().with_notrap();

/// The baseline of the architecture: a filter has no use for more.
fn target() -> Result<OwnedTargetIsa, String> {
    let mut flags = settings::builder();
    for (name, value) in [("opt_level", "speed"), ("enable_verifier", "false")] {
        flags.set(name, value).map_err(|error| error.to_string())?;
    }
    let builder = isa::lookup_by_name("x86_64-unknown-linux-gnu").map_err(|error| error.to_string())?;
    builder.finish(settings::Flags::new(flags)).map_err(|error| error.to_string())
}

pub fn machine_code(program: &Program) -> Result<Vec<u8>, String> {
    let target = target()?;
    let mut signature = Signature::new(target.default_call_conv());
    signature.params = vec![AbiParam::new(I64); 3];
    signature.returns = vec![AbiParam::new(I32)];
    let mut context = Context::for_function(Function::with_name_signature(UserFuncName::default(), signature));
    let mut workspace = FunctionBuilderContext::new();
    let operations: Vec<_> = program.instructions().iter().copied().filter_map(Operation::decode).collect();
    let translator = Translator::new(FunctionBuilder::new(&mut context.func, &mut workspace), operations.len());
    translator.translate(&operations).finalize(target.frontend_config());

    let code = context.compile(&*target, &mut ControlPlane::default()).map_err(|error| error.inner.to_string())?;
    if !code.buffer.relocs().is_empty() {
        return Err("its code would depend on its place".into());
    }
    Ok(code.code_buffer().into())
}

/// An instruction that a jump leads to.
#[derive(Clone, Copy)]
struct Label {
    block: Block,
    /// The packet has at least so many bytes, on every way here.
    proven: u64,
}

struct Translator<'a> {
    builder: FunctionBuilder<'a>,
    packet: Value,
    size: Value,
    scratch: Value,
    registers: [Variable; 2],
    labels: Vec<Option<Label>>,
    reject: Block,
    /// As [`Label::proven`], at the instruction in hand.
    proven: u64,
}

impl<'a> Translator<'a> {
    fn new(mut builder: FunctionBuilder<'a>, count: usize) -> Translator<'a> {
        let (entry, reject) = (builder.create_block(), builder.create_block());
        let [packet, size, scratch] = [I64; 3].map(|kind| builder.append_block_param(entry, kind));
        builder.switch_to_block(entry);
        builder.seal_block(entry);
        builder.set_cold_block(reject);
        let zero = builder.ins().iconst(I32, 0);
        let registers = [I32; 2].map(|kind| builder.declare_var(kind));
        registers.iter().for_each(|&register| builder.def_var(register, zero));
        Translator { builder, packet, size, scratch, registers, labels: vec![None; count], reject, proven: 0 }
    }

    /// Jumps go forward, so all the ways to an instruction are known when it is reached.
    fn translate(mut self, operations: &[Operation]) -> FunctionBuilder<'a> {
        let mut falls_through = true;
        for (index, &operation) in operations.iter().enumerate() {
            if falls_through && self.labels[index].is_some() {
                self.jump(index);
            }
            match self.labels[index] {
                Some(label) => {
                    self.enter(label.block);
                    self.proven = label.proven;
                }
                None if !falls_through => continue,
                None => {}
            }
            self.emit(operation, index + 1);
            falls_through = !matches!(operation, Operation::Jump(_) | Operation::Branch { .. } | Operation::Return(_));
        }
        self.enter(self.reject);
        let zero = self.constant(0);
        self.builder.ins().return_(&[zero]);
        self.builder
    }

    fn emit(&mut self, operation: Operation, next: usize) {
        match operation {
            Operation::Load(register, source) => {
                let value = self.read(source);
                self.set(register, value);
            }
            Operation::Store(register, word) => {
                let value = self.get(register);
                self.builder.ins().store(CHECKED, value, self.scratch, word.cast_signed() * 4);
            }
            Operation::Compute(arithmetic, with) => {
                let value = self.compute(arithmetic, with);
                self.set(Register::A, value);
            }
            Operation::Negate => {
                let a = self.get(Register::A);
                let value = self.builder.ins().ineg(a);
                self.set(Register::A, value);
            }
            Operation::Jump(distance) => self.jump(next + distance as usize),
            Operation::Branch { yes, no, .. } if yes == no => self.jump(next + usize::from(yes)),
            Operation::Branch { test, with, yes, no } => {
                let holds = self.test(test, with);
                let [yes, no] = [yes, no].map(|distance| self.block_at(next + usize::from(distance)));
                self.builder.ins().brif(holds, yes, &[], no, &[]);
            }
            Operation::Return(source) => {
                let verdict = self.read(source);
                self.builder.ins().return_(&[verdict]);
            }
        }
    }

    fn get(&mut self, register: Register) -> Value {
        self.builder.use_var(self.registers[register as usize])
    }

    fn set(&mut self, register: Register, value: Value) {
        self.builder.def_var(self.registers[register as usize], value);
    }

    fn constant(&mut self, value: u32) -> Value {
        self.builder.ins().iconst(I32, i64::from(value))
    }

    fn wide_constant(&mut self, value: u64) -> Value {
        self.builder.ins().iconst(I64, value.cast_signed())
    }

    /// Notes a way from here to that instruction.
    fn block_at(&mut self, index: usize) -> Block {
        let label =
            self.labels[index].get_or_insert_with(|| Label { block: self.builder.create_block(), proven: u64::MAX });
        label.proven = label.proven.min(self.proven);
        label.block
    }

    fn jump(&mut self, index: usize) {
        let block = self.block_at(index);
        self.builder.ins().jump(block, &[]);
    }

    fn enter(&mut self, block: Block) {
        self.builder.switch_to_block(block);
        self.builder.seal_block(block);
    }

    /// Rejects the packet if this is zero.
    fn require(&mut self, condition: Value) {
        let onward = self.builder.create_block();
        self.builder.ins().brif(condition, onward, &[], self.reject, &[]);
        self.enter(onward);
    }

    fn read(&mut self, source: Source) -> Value {
        match source {
            Source::Constant(value) => self.constant(value),
            Source::Register(register) => self.get(register),
            Source::Scratch(word) => self.builder.ins().load(I32, CHECKED, self.scratch, word.cast_signed() * 4),
            Source::Length => self.builder.ins().ireduce(I32, self.size),
            Source::Packet { offset, size, indexed } => self.read_packet(offset, size, indexed),
            Source::HeaderSize(offset) => {
                let (byte, mask, two) = (self.read_packet(offset, 1, false), self.constant(15), self.constant(2));
                let words = self.builder.ins().band(byte, mask);
                self.builder.ins().ishl(words, two)
            }
        }
    }

    /// Offsets are added in 64 bits, where they cannot wrap.
    fn read_packet(&mut self, offset: u32, size: u8, indexed: bool) -> Value {
        let least = u64::from(offset) + u64::from(size);
        let (mut base, mut end) = (self.packet, self.wide_constant(least));
        if indexed {
            let x = self.get(Register::X);
            let x = self.builder.ins().uextend(I64, x);
            (base, end) = (self.builder.ins().iadd(base, x), self.builder.ins().iadd(end, x));
        }
        if indexed || least > self.proven {
            let fits = self.builder.ins().icmp(IntCC::UnsignedGreaterThanOrEqual, self.size, end);
            self.require(fits);
            self.proven = self.proven.max(least);
        }
        let offset = self.wide_constant(offset.into());
        let address = self.builder.ins().iadd(base, offset);
        if size == 1 {
            return self.builder.ins().uload8(I32, CHECKED, address, 0);
        }
        let raw = self.builder.ins().load(if size == 2 { I16 } else { I32 }, CHECKED, address, 0);
        let value = self.builder.ins().bswap(raw);
        if size == 2 { self.builder.ins().uextend(I32, value) } else { value }
    }

    fn compute(&mut self, arithmetic: Arithmetic, with: Source) -> Value {
        let (a, b) = (self.get(Register::A), self.read(with));
        // The constants have been checked.
        let varies = !matches!(with, Source::Constant(_));
        if varies && matches!(arithmetic, Arithmetic::Divide | Arithmetic::Remainder) {
            self.require(b);
        }
        let next = self.builder.ins();
        let value = match arithmetic {
            Arithmetic::Add => next.iadd(a, b),
            Arithmetic::Subtract => next.isub(a, b),
            Arithmetic::Multiply => next.imul(a, b),
            Arithmetic::Divide => next.udiv(a, b),
            Arithmetic::Remainder => next.urem(a, b),
            Arithmetic::Or => next.bor(a, b),
            Arithmetic::And => next.band(a, b),
            Arithmetic::Xor => next.bxor(a, b),
            Arithmetic::Left => next.ishl(a, b),
            Arithmetic::Right => next.ushr(a, b),
        };
        if !varies || !matches!(arithmetic, Arithmetic::Left | Arithmetic::Right) {
            return value;
        }
        let (width, zero) = (self.constant(32), self.constant(0));
        let leaves_bits = self.builder.ins().icmp(IntCC::UnsignedLessThan, b, width);
        self.builder.ins().select(leaves_bits, value, zero)
    }

    /// Not zero if it holds.
    fn test(&mut self, test: Test, with: Source) -> Value {
        let (a, b) = (self.get(Register::A), self.read(with));
        let next = self.builder.ins();
        match test {
            Test::Equal => next.icmp(IntCC::Equal, a, b),
            Test::Greater => next.icmp(IntCC::UnsignedGreaterThan, a, b),
            Test::AtLeast => next.icmp(IntCC::UnsignedGreaterThanOrEqual, a, b),
            Test::AnyBit => next.band(a, b),
        }
    }
}
