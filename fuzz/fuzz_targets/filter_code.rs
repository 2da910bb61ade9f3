//! A program's machine code agrees with the interpreter, on the verdict and on the scratch words.
#![no_main]

use netweir_sandbox::{Program, run};
use netweir_sys::Fd;
use netweir_sys::pool::Pool;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// So many operands are small that few programs would be valid with random ones.
fn instruction(&[code, jumps, low, high]: &[u8; 4]) -> (u16, u8, u8, u32) {
    let operand = u32::from(low).rotate_left(high.into());
    (code.into(), jumps & 3, jumps >> 2 & 3, if jumps & 0x80 == 0 { operand } else { !operand })
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Those that would make the program invalid are left out.
    let mut instructions = vec![(0x16, 0, 0, 0)];
    for bytes in bytes.as_chunks().0.iter().take(64) {
        instructions.insert(0, instruction(bytes));
        if Program::new(&instructions).is_err() {
            instructions.remove(0);
        }
    }
    let program = Program::new(&instructions).unwrap();
    let image = program.image().unwrap();
    let file = File::from(rustix::fs::memfd_create("pool", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&image, 0).unwrap();
    let pool = Pool::map(Fd::of(&file)).unwrap();
    let (mut compiled, mut interpreted) = ([7; 16], [7; 16]);
    for packet in (0..=bytes.len().min(64)).map(|end| &bytes[..end]).chain([bytes]) {
        assert_eq!(run(&pool, 0, image.len(), packet, &mut compiled), program.interpret(packet, &mut interpreted));
        assert_eq!(compiled, interpreted);
    }
});
