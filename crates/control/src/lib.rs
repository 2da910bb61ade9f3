//! How one talks to a server: the control protocol, its client, and the settings
//! that a server starts with.

mod address;
mod client;
pub mod config;
mod filters;
pub mod limits;
pub mod link;
pub mod lists;
mod matching;
pub mod plugins;
pub mod policy;
mod ports;
pub mod profiles;
pub mod protocol;
pub mod proxies;
mod publish;
mod rate;
pub mod registry;
mod settings;
pub mod text;
mod trace;
pub mod values;
pub mod words;

pub use address::Address;
pub use client::{Client, Error, Fault};
pub use filters::Matching;
pub use limits::Limits;
pub use matching::{Facts, Match};
pub use netweir_tree::rules::{self, Rule};
pub use plugins::Plugin;
pub use policy::{Allow, Block, Filter, FlowPath, Policy, Queue, Trace, Way};
pub use ports::Ports;
pub use publish::{Publish, Transport};
pub use rate::Rate;
pub use settings::{Proxy, ProxyKind, Remedy, ServerSettings, Settings, Uplink};

/// Whether it may be in the name of a guest or a VIF.
pub fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || "._+-@".contains(c)
}

pub const LONGEST_NAME: usize = 64;

pub fn is_name(name: &str) -> bool {
    let fits = name.chars().all(is_name_character);
    fits && name.len() <= LONGEST_NAME && !name.starts_with('-') && !["", ".", ".."].contains(&name)
}

/// Text from a user or a peer, made safe for one line of a terminal or a log.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape = |c: char| if c.is_control() || reorders(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn controls_become_text() {
        assert_eq!(super::printable("é\n\x1b[2J\u{202e}"), "é\\n\\u{1b}[2J\\u{202e}");
    }
}
