//! What comes of a proxy's URL and of `NO_PROXY` is fit to be sent to a server.
#![no_main]

use netweir_control::proxies::{self, ProxyUrl};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(url) = text.parse::<ProxyUrl>() {
        assert!(url.port != 0 && !url.host.to_string().contains(['*', '/']));
        assert!(url.credentials.iter().all(|(user, password)| user.len().max(password.len()) <= 255));
    }
    for rule in proxies::exceptions(text).0 {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
});
