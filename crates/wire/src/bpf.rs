//! A small assembler for classic BPF, with named jump targets.

/// Where a conditional jump goes: a label, or `NEXT`.
pub type Target = &'static str;
pub const NEXT: Target = "";
/// The instruction after the next.
pub const SKIP: Target = " ";

pub const LOAD_WORD: u16 = 0x20;
pub const LOAD_HALF: u16 = 0x28;
pub const LOAD_BYTE: u16 = 0x30;
/// The three loads again, at an offset from X.
pub const LOAD_WORD_X: u16 = 0x40;
pub const LOAD_HALF_X: u16 = 0x48;
pub const LOAD_BYTE_X: u16 = 0x50;
pub const LOAD_LENGTH: u16 = 0x80;
pub const SET_X: u16 = 0x01;
/// X = the size of the IPv4 header that starts at the offset.
pub const HEADER_SIZE_TO_X: u16 = 0xb1;
pub const STORE: u16 = 0x02;
pub const FETCH: u16 = 0x60;
pub const A_TO_X: u16 = 0x07;
pub const SUBTRACT_X: u16 = 0x1c;
pub const AND: u16 = 0x54;
pub const RETURN: u16 = 0x06;
pub const IF_EQUAL: u16 = 0x15;
pub const IF_AT_LEAST: u16 = 0x35;
pub const IF_ANY_BIT: u16 = 0x45;

/// The offset at which a load reads the packet's mark.
pub const MARK: u32 = 0xffff_f000 + 20;

#[derive(Default)]
pub struct Assembler {
    code: Vec<(u16, u32, Target, Target)>,
    labels: Vec<(Target, usize)>,
}

impl Assembler {
    pub fn op(&mut self, code: u16, operand: u32) -> &mut Self {
        self.jump(code, operand, NEXT, NEXT)
    }

    pub fn jump(&mut self, test: u16, operand: u32, yes: Target, no: Target) -> &mut Self {
        self.code.push((test, operand, yes, no));
        self
    }

    pub fn goto(&mut self, target: Target) -> &mut Self {
        self.jump(IF_EQUAL, 0, target, target)
    }

    pub fn label(&mut self, name: Target) -> &mut Self {
        self.labels.push((name, self.code.len()));
        self
    }

    /// The program in the kernel's layout, eight bytes an instruction.
    ///
    /// # Panics
    /// If a label is missing, behind its jump, or more than 255 instructions ahead.
    pub fn finish(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (index, &(code, operand, yes, no)) in self.code.iter().enumerate() {
            let distance = |target: Target| {
                if target == NEXT || target == SKIP {
                    return u8::from(target == SKIP);
                }
                let label = self.labels.iter().find(|label| label.0 == target);
                let steps = label.and_then(|label| label.1.checked_sub(index + 1));
                steps.and_then(|steps| u8::try_from(steps).ok()).expect("a label shortly ahead")
            };
            out.extend(code.to_ne_bytes());
            out.extend([distance(yes), distance(no)]);
            out.extend(operand.to_ne_bytes());
        }
        out
    }
}
