//! Names in DNS messages are plain text, and our own answers are about the name that was asked for.
#![no_main]

use netweir_flow::names::{Question, answered};
use std::net::Ipv4Addr;

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    if let Some((name, _)) = answered(message) {
        assert!(name.bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()));
    }
    if let Some(question) = Question::parse(message) {
        let address = Ipv4Addr::new(198, 18, 0, 1);
        assert_eq!(answered(&question.denial()), Some((question.name.clone(), Vec::new())));
        assert_eq!(answered(&question.answer(Some(address))), Some((question.name, vec![address.into()])));
    }
});
