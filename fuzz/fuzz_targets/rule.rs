//! A rule reads back from what is displayed.
#![no_main]

use netweir_control::Rule;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<Rule>() {
        Ok(rule) => assert_eq!(rule.to_string().parse(), Ok(rule)),
        Err(cause) => assert!(!cause.is_empty()),
    }
});
