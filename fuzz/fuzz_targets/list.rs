//! A file never lifts the allow-list, reads back from what is written, and has its errors on its own lines.
#![no_main]

use netweir_control::{Allow, lists};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match lists::parse(text) {
        Ok(entries) => {
            let Ok(Allow::Only(rules)) = lists::allow(entries) else { panic!("a file is a list") };
            assert_eq!(lists::rules(lists::parse(&lists::show(&rules)).unwrap()), Ok(rules));
        }
        Err((line, _)) => assert!((1..=text.lines().count()).contains(&line)),
    }
});
