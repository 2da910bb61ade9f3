//! Kernel filters that decide which frames the worker sees and which the kernel keeps.
//!
//! Each classifier ends in a number for each class of frame. On a packet socket,
//! that is how many bytes to capture; on an interface's ingress, whether to drop.

use crate::bpf::*;
use crate::{TCP, UDP, WORKER_ADDRESS, icmp, neighbours};

/// The mark on everything of ours inside a guest's namespace.
pub const OUR_MARK: u32 = 0x7765_6972;
/// The most ports that [`loopback`] can overlook.
pub const MOST_IGNORED_PORTS: usize = 64;

/// What a classifier returns for each class.
#[derive(Clone, Copy)]
pub struct Verdicts {
    /// TCP segments that the worker must judge before any socket sees them.
    signal: u32,
    /// The loopback's answer that nobody has a UDP port.
    refusal: u32,
    datagram: u32,
    /// Frames that the worker has no use for, and no stack should answer.
    unwanted: u32,
    /// Frames that are the kernel's business.
    rest: u32,
}

pub(crate) const ALL: u32 = u32::MAX;
pub(crate) const PASS: u32 = 0;
pub(crate) const DROP: u32 = 2;

impl Verdicts {
    pub const SIGNALS: Verdicts = Verdicts { signal: ALL, refusal: 0, datagram: 0, unwanted: 0, rest: 0 };
    pub const DATAGRAMS: Verdicts = Verdicts { signal: 0, refusal: ALL, datagram: ALL, unwanted: 0, rest: 0 };
    pub const LINK_INGRESS: Verdicts =
        Verdicts { signal: DROP, refusal: DROP, datagram: DROP, unwanted: DROP, rest: PASS };
    pub const LOOPBACK_INGRESS: Verdicts =
        Verdicts { signal: DROP, refusal: DROP, datagram: PASS, unwanted: PASS, rest: PASS };

    fn finish(self, code: &mut Assembler) -> Vec<u8> {
        code.label("rest").op(RETURN, self.rest);
        code.label("signal").op(RETURN, self.signal);
        code.label("refusal").op(RETURN, self.refusal);
        code.label("datagram").op(RETURN, self.datagram);
        code.label("unwanted").op(RETURN, self.unwanted).finish()
    }
}

pub(crate) const IP: u32 = 14;
pub(crate) const TCP_FLAGS: u32 = IP + 13;
pub(crate) const SYN: u32 = 0x02;
pub(crate) const RST: u32 = 0x04;
pub(crate) const ACK: u32 = 0x10;

/// Leaves the protocol in A and the IP header's size in X.
pub(crate) fn find_transport(code: &mut Assembler) {
    code.op(LOAD_HALF, 12).jump(IF_EQUAL, 0x0800, NEXT, "not v4");
    code.op(LOAD_HALF, IP + 6).jump(IF_ANY_BIT, 0x3fff, "datagram", NEXT);
    code.op(HEADER_SIZE_TO_X, IP).op(LOAD_BYTE, IP + 9).goto("transport");
    code.label("not v4").jump(IF_EQUAL, 0x86dd, NEXT, "unwanted");
    code.op(SET_X, 40).op(LOAD_BYTE, IP + 6).jump(IF_EQUAL, 44, "datagram", NEXT);
    code.label("transport");
}

/// Goes to `target` for a packet that is addressed to a guest by another.
pub(crate) fn if_neighbourly(code: &mut Assembler, target: Target) {
    code.op(LOAD_HALF, 12)
        .jump(IF_EQUAL, 0x0800, NEXT, "no neighbour")
        .op(LOAD_WORD, IP + 16)
        .op(AND, neighbours::MASK);
    code.jump(IF_EQUAL, neighbours::NETWORK.to_bits(), target, NEXT).label("no neighbour");
}

/// For frames from the guest on its link. Signals are SYNs and keep-alive probes.
///
/// Both ends stamp segments from one clock. A bare ACK whose stamp is far ahead of
/// the one it echoes answers nothing, so it is a probe or a window update.
/// That does not hold for what the guest forwards, from a namespace with another clock.
pub fn link(verdicts: Verdicts) -> Vec<u8> {
    const SHORTEST_SILENCE_MS: u32 = 900;
    const LONGEST_SILENCE_MS: u32 = 1 << 25;
    let [_, _, worker @ ..] = WORKER_ADDRESS;
    let code = &mut Assembler::default();
    code.op(LOAD_WORD, 8).jump(IF_EQUAL, u32::from_be_bytes(worker), "rest", NEXT);
    if_neighbourly(code, "datagram");
    find_transport(code);
    code.jump(IF_EQUAL, TCP.into(), NEXT, "datagram");
    code.op(LOAD_BYTE_X, TCP_FLAGS).jump(IF_EQUAL, ACK, "ack", NEXT);
    code.op(AND, SYN | RST | ACK).jump(IF_EQUAL, SYN, "signal", "rest");
    code.label("ack").op(LOAD_LENGTH, 0).op(SUBTRACT_X, 0).jump(IF_EQUAL, IP + 32, NEXT, "rest");
    code.op(LOAD_BYTE_X, IP + 12).jump(IF_EQUAL, 8 << 4, NEXT, "rest");
    code.op(LOAD_WORD_X, IP + 20).jump(IF_EQUAL, 0x0101_080a, NEXT, "rest");
    code.op(LOAD_WORD_X, IP + 24).op(STORE, 0).op(LOAD_WORD_X, IP + 28).op(A_TO_X, 0);
    code.op(FETCH, 0).op(SUBTRACT_X, 0).jump(IF_AT_LEAST, LONGEST_SILENCE_MS, "rest", NEXT);
    code.jump(IF_AT_LEAST, SHORTEST_SILENCE_MS, NEXT, "rest");
    code.op(LOAD_HALF, 12).jump(IF_EQUAL, 0x0800, NEXT, "v6 hops").op(LOAD_BYTE, IP + 8).goto("hops");
    code.label("v6 hops").op(LOAD_BYTE, IP + 7);
    // A few less than the usual 64.
    code.label("hops").op(AND, 0xfc).jump(IF_EQUAL, 60, "rest", "signal");
    verdicts.finish(code)
}

/// For frames on the guest's loopback. Signals are the resets that refuse a SYN.
/// Datagrams to the `ignored` ports, which the guest serves itself, are not captured.
pub fn loopback(verdicts: Verdicts, ignored: &[u16]) -> Vec<u8> {
    let code = &mut Assembler::default();
    code.op(LOAD_WORD, MARK).jump(IF_EQUAL, OUR_MARK, "rest", NEXT);
    find_transport(code);
    code.jump(IF_EQUAL, TCP.into(), NEXT, "not tcp");
    code.op(LOAD_BYTE_X, TCP_FLAGS).jump(IF_EQUAL, RST | ACK, NEXT, "rest");
    code.op(LOAD_WORD_X, IP + 4).jump(IF_EQUAL, 0, "signal", "rest");
    code.label("not tcp").jump(IF_EQUAL, icmp::V4.into(), NEXT, "not icmp");
    code.op(LOAD_HALF_X, IP).jump(IF_EQUAL, 0x0303, "refusal", "rest");
    code.label("not icmp").jump(IF_EQUAL, icmp::V6.into(), NEXT, "not icmpv6");
    code.op(LOAD_HALF_X, IP).jump(IF_EQUAL, 0x0104, "refusal", "rest");
    code.label("not icmpv6").jump(IF_EQUAL, UDP.into(), NEXT, "rest").op(LOAD_HALF_X, IP + 2);
    for &port in ignored.iter().take(MOST_IGNORED_PORTS) {
        code.jump(IF_EQUAL, port.into(), "rest", NEXT);
    }
    code.goto("datagram");
    verdicts.finish(code)
}

/// Captures what is sent to a DHCP server.
pub fn dhcp() -> Vec<u8> {
    let code = &mut Assembler::default();
    find_transport(code);
    code.jump(IF_EQUAL, UDP.into(), NEXT, "rest").op(LOAD_HALF_X, IP + 2).jump(IF_EQUAL, 67, "signal", "rest");
    Verdicts::SIGNALS.finish(code)
}
