//! As more of a proxy's answer comes, what was sent only grows, and an outcome stays.
#![no_main]

use netweir_flow::tunnel::{Kind, Outcome, Target, step};

libfuzzer_sys::fuzz_target!(|answer: &[u8]| {
    for (kind, credentials) in [(Kind::Http, None), (Kind::Socks5, None), (Kind::Socks5, Some(("me", "pw")))] {
        let mut before = (Outcome::Waiting, Vec::new());
        for end in (0..answer.len().min(48)).chain([answer.len()]) {
            let mut sent = Vec::new();
            let outcome = step(kind, Target::Name("a.test", 1), credentials, &answer[..end], &mut sent);
            assert!(sent.starts_with(&before.1) && [Outcome::Waiting, outcome].contains(&before.0));
            assert!(!matches!(outcome, Outcome::Open { consumed } if consumed > end));
            before = (outcome, sent);
        }
    }
});
