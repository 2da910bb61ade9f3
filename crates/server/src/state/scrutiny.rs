//! What the worker keeps in order to hold flows to the rules, and to say what came of it.

use super::Protocol;
use crate::policy::{Row, Text};
use netweir_control::Rule;
use netweir_flow::sniff::Sniffer;
use netweir_flow::{Endpoint, Flag};
use netweir_tree::rules::Reason;
use std::cell::Cell;
use zerocopy::FromBytes;

/// What the rules have said to a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct Verdict(u8);

impl Verdict {
    pub const NONE: Verdict = Verdict(0);
    pub const PASS: Verdict = Verdict(1);
    pub const PASS_BUT_QUIC: Verdict = Verdict(2);
    /// Each datagram is a lookup, to be judged.
    pub const LOOKUPS: Verdict = Verdict(3);
    /// It is forgotten at the end of the turn, so that the next datagram is judged afresh.
    pub const REFUSE: Verdict = Verdict(4);
}

/// What is looked for in a stream before its bytes may pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct Reading(u8);

impl Reading {
    pub const NONE: Reading = Reading(0);
    pub const HOSTS: Reading = Reading(1);
    pub const LOOKUPS: Reading = Reading(2);
    /// No more hosts can come.
    pub const DONE: Reading = Reading(3);
    /// Nothing passes for a moment, since the guest may be given the host socket itself.
    pub const PARKED: Reading = Reading(4);

    pub fn goes_on(self) -> bool {
        matches!(self, Reading::HOSTS | Reading::LOOKUPS)
    }
}

/// How far a stream has been read.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Sight {
    /// By side: so many bytes may pass.
    pub cleared: [u64; 2],
    /// When we began to wait for the rest of a message, or zero.
    pub waiting_since: u64,
    pub sniffer: Sniffer,
}

/// More about a stream that is read, or goes through a proxy.
#[derive(FromBytes)]
#[repr(C)]
pub struct Annex {
    /// How much of what the host socket received was the proxy's own; zero until that is known.
    pub greeting: Cell<u64>,
    pub sight: Row<Sight>,
    /// The last that it named.
    pub host: Row<Text<256>>,
}

/// The start of an unsorted conversation's first datagram, for matches that are programs.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Opening {
    /// The conversation's, plus one.
    pub generation: u32,
    pub size: u32,
    pub bytes: [u8; 96],
}

/// Why something is noted: a reason for refusing it, or that it was needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes)]
#[repr(transparent)]
pub struct Cause(u8);

impl Cause {
    pub const NEEDED: Cause = Cause(0);
    pub const NOT_ALLOWED: Cause = Cause(1);
    pub const PRIVATE: Cause = Cause(2);
    pub const UNREADABLE: Cause = Cause(3);
    pub const DENIED: Cause = Cause(4);
    pub const QUIC: Cause = Cause(5);
    pub const RETRY: Cause = Cause(6);
    pub const REVERSE: Cause = Cause(7);
    pub const INBOUND: Cause = Cause(8);
    pub const FILTER: Cause = Cause(9);
    pub const PROXY: Cause = Cause(10);

    pub fn word(self) -> &'static str {
        let words = [
            "needed",
            "not-allowed",
            "private",
            "unreadable",
            "denied",
            "quic",
            "retry",
            "reverse",
            "inbound",
            "filter",
        ];
        words.get(usize::from(self.0)).unwrap_or(&"proxy")
    }

    /// Whether it counts for `--fail-on-refusal`.
    pub fn fails(self) -> bool {
        matches!(self, Cause::NOT_ALLOWED | Cause::PRIVATE | Cause::UNREADABLE)
    }
}

impl From<Reason> for Cause {
    fn from(reason: Reason) -> Cause {
        match reason {
            Reason::Denied => Cause::DENIED,
            Reason::NotAllowed => Cause::NOT_ALLOWED,
            Reason::Private => Cause::PRIVATE,
            Reason::Quic => Cause::QUIC,
            Reason::Inbound => Cause::INBOUND,
        }
    }
}

/// A destination, with what became of it. One with neither name nor address stands for those that did not fit.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes)]
#[repr(C)]
pub struct Topic {
    /// The address is unspecified if the name says enough.
    pub endpoint: Endpoint,
    pub protocol: Protocol,
    pub cause: Cause,
    /// One if the name was only looked up.
    pub lookup: u8,
    pub name: Text<255>,
}

impl Topic {
    pub fn is_overflow(&self) -> bool {
        self.name.is_empty() && self.endpoint.ip().is_unspecified()
    }

    pub fn host(&self) -> String {
        match self.name.as_str() {
            _ if self.is_overflow() => "(others)".into(),
            "" => self.endpoint.ip().to_string(),
            name => name.into(),
        }
    }

    /// As a rule spells it: by its address if it has one.
    pub fn spelling(&self, by_name: bool) -> String {
        let (ip, port) = (self.endpoint.ip(), self.endpoint.port());
        let host = match ip {
            _ if ip.is_unspecified() || (by_name && !self.name.is_empty()) => self.host(),
            _ if ip.is_loopback() => "localhost".into(),
            _ if ip.is_ipv6() && self.protocol != Protocol::PING => format!("[{ip}]"),
            _ => ip.to_string(),
        };
        match self.protocol {
            _ if self.lookup != 0 && self.cause == Cause::NEEDED => format!("{host}/dns"),
            _ if self.lookup != 0 => host,
            Protocol::TCP => format!("{host}:{port}"),
            Protocol::UDP => format!("{host}:{port}/udp"),
            _ => format!("{host}/icmp"),
        }
    }

    /// What an allow-list needs to let it pass.
    pub fn rule(&self) -> Option<Rule> {
        let helps = [Cause::NEEDED, Cause::NOT_ALLOWED, Cause::PRIVATE, Cause::QUIC, Cause::RETRY, Cause::REVERSE];
        // A guest could otherwise have a wider rule suggested, or learnt, than it has used.
        let plain = self.name.bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
            && !["all", "none"].contains(&self.name.as_str());
        self.spelling(false).parse().ok().filter(|_| helps.contains(&self.cause) && plain)
    }
}

/// How often one guest has met with a topic.
#[derive(FromBytes)]
#[repr(C)]
pub struct Note {
    pub count: Cell<u64>,
    /// The guest's serial number; zero in a free row.
    pub guest: Cell<u32>,
    /// The VIF that refused.
    pub vif: Cell<netweir_tree::VifId>,
    pub topic: Cell<Topic>,
    /// Its line is still to be printed.
    pub untold: Flag,
}
