//! Kernel filters that send packets through the worker on their way, while a VIF needs them.
//!
//! One test picks the frames. On a packet socket it captures them, and on the interface's
//! ingress it drops them. The worker sends them again from [`PASSED_ADDRESS`].

use crate::bpf::*;
use crate::classify::{self, ACK, ALL, DROP, IP, PASS, RST, SYN, TCP_FLAGS, Verdicts, find_transport};
use crate::{PASSED_ADDRESS, TCP, UDP, WORKER_ADDRESS, icmp};

/// Where frames are taken aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tap {
    /// The relay's end of the link.
    Relay,
    /// The guest's end.
    Guest,
    Loopback,
}

impl Tap {
    pub const ALL: [Tap; 3] = [Tap::Relay, Tap::Guest, Tap::Loopback];
}

/// Which frames are.
#[derive(Clone, Copy)]
pub struct Detour<'a> {
    /// All TCP, but for what the worker must judge anyway.
    pub streams: bool,
    /// On the loopback, TCP and UDP from or to these ranges. Port zero stands for pings.
    pub ports: &'a [(u16, u16)],
}

impl Detour<'_> {
    /// For the packet socket that receives them.
    pub fn capture(self, tap: Tap) -> Vec<u8> {
        [self.pick(tap, ALL), Assembler::default().op(RETURN, 0).finish()].concat()
    }

    pub fn ingress(self, tap: Tap) -> Vec<u8> {
        let otherwise = match tap {
            Tap::Relay => classify::link(Verdicts::LINK_INGRESS),
            Tap::Guest => Assembler::default().op(RETURN, PASS).finish(),
            Tap::Loopback => classify::loopback(Verdicts::LOOPBACK_INGRESS, &[]),
        };
        [self.pick(tap, DROP), otherwise].concat()
    }

    /// For the link's signals: a keep-alive probe counts only once it has come through.
    pub fn signals(self) -> Vec<u8> {
        [self.pick(Tap::Relay, 0), classify::link(Verdicts::SIGNALS)].concat()
    }

    /// Returns `verdict` for a picked frame, and runs on into the next program for others.
    fn pick(self, tap: Tap, verdict: u32) -> Vec<u8> {
        let ports = if tap == Tap::Loopback { self.ports } else { &[] };
        if !self.streams && ports.is_empty() {
            return Vec::new();
        }
        let code = &mut Assembler::default();
        code.op(LOAD_WORD, 8);
        for [_, _, source @ ..] in [WORKER_ADDRESS, PASSED_ADDRESS] {
            code.jump(IF_EQUAL, u32::from_be_bytes(source), "other", NEXT);
        }
        if tap != Tap::Loopback {
            classify::if_neighbourly(code, "other");
        }
        find_transport(code);
        code.jump(IF_EQUAL, TCP.into(), NEXT, "not tcp").op(LOAD_BYTE_X, TCP_FLAGS);
        match tap {
            Tap::Relay => code.op(AND, SYN | RST | ACK).jump(IF_EQUAL, SYN, "other", NEXT),
            Tap::Guest => code,
            Tap::Loopback => {
                code.jump(IF_EQUAL, RST | ACK, NEXT, "tcp").op(LOAD_WORD_X, IP + 4).jump(IF_EQUAL, 0, "other", NEXT)
            }
        };
        code.label("tcp").goto(if self.streams { "picked" } else { "ports" });
        code.label("not tcp").jump(IF_EQUAL, UDP.into(), "ports", NEXT);
        if ports.iter().any(|range| range.0 == 0) {
            code.jump(IF_EQUAL, icmp::V4.into(), NEXT, "not icmp").op(LOAD_BYTE_X, IP);
            code.jump(IF_EQUAL, 8, "picked", NEXT).jump(IF_EQUAL, 0, "picked", "other");
            code.label("not icmp").jump(IF_EQUAL, icmp::V6.into(), NEXT, "other").op(LOAD_BYTE_X, IP);
            code.jump(IF_EQUAL, 128, "picked", NEXT).jump(IF_EQUAL, 129, "picked", NEXT);
        }
        code.goto("other").label("ports");
        for offset in [0, 2] {
            code.op(LOAD_HALF_X, IP + offset);
            for &(first, last) in ports {
                code.jump(IF_AT_LEAST, first.into(), NEXT, SKIP).jump(IF_AT_LEAST, u32::from(last) + 1, NEXT, "picked");
            }
        }
        code.goto("other").label("picked").op(RETURN, verdict);
        code.label("other").label("datagram").label("unwanted").finish()
    }
}
