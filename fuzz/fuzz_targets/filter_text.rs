//! What `tcpdump -ddd` prints gives an error or a valid program.
#![no_main]

use netweir_sandbox::{Program, source};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Anything else could go to libpcap, which would look up names.
    let mut words = text.split([',', ' ', '\n']).filter(|word| !word.is_empty()).take(2);
    if words.all(|word| word.bytes().all(|byte| byte.is_ascii_digit()))
        && let Ok(instructions) = source::parse(text)
    {
        assert!(Program::new(&instructions).is_ok());
    }
});
