//! Which of a command's system calls wait for the controller, and which it may not make at all.
//!
//! A guest that is handed the host's sockets must not aim them elsewhere. Landlock forbids it to
//! connect or bind any TCP socket, so the controller does that. The filter closes what Landlock does not see.

use landlock::{
    AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError,
};
use netweir_sys::notify::Call;
use netweir_sys::{Errno, Result};
use netweir_wire::bpf::*;

/// The numbers of one system-call interface.
struct Abi {
    bind: u32,
    connect: u32,
    listen: u32,
    sendto: u32,
    sendmsg: u32,
    sendmmsg: u32,
    setsockopt: u32,
    seccomp: u32,
    socketcall: u32,
}

const fn abi([bind, connect, listen, sendto, sendmsg, sendmmsg, setsockopt, seccomp, socketcall]: [u32; 9]) -> Abi {
    Abi { bind, connect, listen, sendto, sendmsg, sendmmsg, setsockopt, seccomp, socketcall }
}

const NONE: u32 = u32::MAX;
/// The kernel's name for this architecture, its calls, and those of the 32-bit one that it can also run.
#[cfg(target_arch = "x86_64")]
const MACHINE: (u32, Abi, Abi) =
    (0xc000_003e, abi([49, 42, 50, 44, 46, 307, 54, 317, NONE]), abi([361, 362, 363, 369, 370, 345, 366, 354, 102]));
#[cfg(target_arch = "aarch64")]
const MACHINE: (u32, Abi, Abi) = (
    0xc000_00b7,
    abi([200, 203, 201, 206, 211, 269, 208, 277, NONE]),
    abi([282, 283, 284, 290, 296, 374, 294, 383, NONE]),
);
#[cfg(target_arch = "riscv64")]
const MACHINE: (u32, Abi, Abi) = (
    0xc000_00f3,
    abi([200, 203, 201, 206, 211, 269, 208, 277, NONE]),
    abi([200, 203, 201, 206, 211, 269, 208, 277, NONE]),
);

#[cfg(target_arch = "x86_64")]
const NEW_EPOLL: [libc::c_long; 2] = [libc::SYS_epoll_create1, libc::SYS_epoll_create];
#[cfg(not(target_arch = "x86_64"))]
const NEW_EPOLL: [libc::c_long; 1] = [libc::SYS_epoll_create1];

/// `socketcall`'s first argument.
const BIND: u32 = 2;
const CONNECT: u32 = 3;
const LISTEN: u32 = 4;
/// `sendto`, `setsockopt`, `sendmsg` and `sendmmsg`, whose flags are then in memory, where a filter cannot see them.
const UNSEEN: [u32; 4] = [11, 14, 16, 20];

/// The level of the socket option with which a program chooses a path.
pub const PATH_LEVEL: u32 = 0x7765;

const NUMBER: u32 = 0;
const ARCH: u32 = 4;

/// The lower half.
fn argument(index: u32) -> u32 {
    16 + 8 * index
}

fn number(call: libc::c_long) -> u32 {
    u32::try_from(call).unwrap_or(NONE)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Bind,
    Listen,
    Connect,
    /// It may be a datagram socket's first.
    Send,
    Accept,
    ChoosePath,
    NewEpoll,
    /// A call from a 32-bit program.
    Foreign,
}

pub fn kind(call: &Call) -> Kind {
    match libc::c_long::from(call.number) {
        _ if call.architecture != MACHINE.0 => Kind::Foreign,
        libc::SYS_bind => Kind::Bind,
        libc::SYS_listen => Kind::Listen,
        libc::SYS_connect => Kind::Connect,
        libc::SYS_accept | libc::SYS_accept4 => Kind::Accept,
        libc::SYS_setsockopt => Kind::ChoosePath,
        number if NEW_EPOLL.contains(&number) => Kind::NewEpoll,
        _ => Kind::Send,
    }
}

/// A 32-bit program's `bind`, `connect` or `listen`, as if it were of our kind. Other calls stay foreign.
pub fn translate(call: &Call) -> Result<Call> {
    let ((native, ours, theirs), mut translated) = (MACHINE, *call);
    if call.architecture == native {
        return Ok(translated);
    }
    let (number, mut words) = (call.number.cast_unsigned(), call.arguments.map(|word| word & 0xffff_ffff));
    let known =
        [(BIND, theirs.bind, ours.bind), (CONNECT, theirs.connect, ours.connect), (LISTEN, theirs.listen, ours.listen)];
    let is_it = |&(part, direct, _): &(u32, u32, u32)| {
        number == direct || (number == theirs.socketcall && words[0] == u64::from(part))
    };
    let Some((part, _, own)) = known.into_iter().find(is_it) else { return Ok(translated) };
    if number == theirs.socketcall {
        let mut bytes = [[0; 4]; 3];
        call.read(words[1], bytes[..if part == LISTEN { 2 } else { 3 }].as_flattened_mut())?;
        words[..3].copy_from_slice(&bytes.map(|word| u32::from_ne_bytes(word).into()));
    }
    (translated.architecture, translated.number, translated.arguments) = (native, own.cast_signed(), words);
    Ok(translated)
}

/// With `pids`, every call that can open a flow waits too.
pub fn filter(pids: bool, sockets: bool) -> Vec<u8> {
    let (native, ours, theirs) = MACHINE;
    let code = &mut Assembler::default();
    code.op(LOAD_WORD, ARCH).jump(IF_EQUAL, native, NEXT, "foreign").op(LOAD_WORD, NUMBER);
    if pids {
        code.jump(IF_EQUAL, ours.connect, "notify", NEXT).jump(IF_EQUAL, ours.sendmmsg, "notify", NEXT);
        // Not the call that hands the listener over, which nobody could answer.
        code.jump(IF_EQUAL, ours.sendmsg, NEXT, "not sendmsg").op(LOAD_WORD, argument(2));
        code.jump(IF_EQUAL, netweir_sys::passing::FLAGS, "allow", "notify");
        // Only with an address.
        code.label("not sendmsg").jump(IF_EQUAL, ours.sendto, NEXT, "not sendto");
        code.op(LOAD_WORD, argument(5)).jump(IF_EQUAL, 0, "allow", "notify").label("not sendto");
    }
    code.jump(IF_EQUAL, ours.bind, "notify", NEXT).jump(IF_EQUAL, ours.listen, "notify", "allow");
    code.label("foreign").op(LOAD_WORD, NUMBER);
    code.jump(IF_EQUAL, theirs.bind, "notify", NEXT).jump(IF_EQUAL, theirs.listen, "notify", NEXT);
    code.jump(IF_EQUAL, theirs.socketcall, NEXT, "allow").op(LOAD_WORD, argument(0));
    code.jump(IF_EQUAL, BIND, "notify", NEXT).jump(IF_EQUAL, LISTEN, "notify", "allow");
    code.label("notify").op(RETURN, libc::SECCOMP_RET_USER_NOTIF);
    let rest = code.label("allow").op(RETURN, libc::SECCOMP_RET_ALLOW).finish();
    if sockets { [confinement(&ours, true), confinement(&theirs, false), rest].concat() } else { rest }
}

/// For the calls of one interface. Those that it has no opinion on run on into the next program.
fn confinement(abi: &Abi, native: bool) -> Vec<u8> {
    const X32: u32 = 0x4000_0000;
    const NEW_LISTENER: u32 = 1 << 3;
    let fails = |errno: Errno| libc::SECCOMP_RET_ERRNO | errno.raw_os_error().cast_unsigned();
    let (same, other) = if native { (NEXT, "other") } else { ("other", NEXT) };
    let code = &mut Assembler::default();
    code.op(LOAD_WORD, ARCH).jump(IF_EQUAL, MACHINE.0, same, other).op(LOAD_WORD, NUMBER);
    code.jump(IF_AT_LEAST, X32, "missing", NEXT).jump(IF_EQUAL, abi.connect, "notify", NEXT);
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register] {
        code.jump(IF_EQUAL, number(call), "missing", NEXT);
    }
    for &call in [libc::SYS_accept, libc::SYS_accept4].iter().chain(&NEW_EPOLL).filter(|_| native) {
        code.jump(IF_EQUAL, number(call), "notify", NEXT);
    }
    code.jump(IF_EQUAL, abi.sendto, "fourth", NEXT).jump(IF_EQUAL, abi.sendmmsg, "fourth", NEXT);
    code.jump(IF_EQUAL, abi.sendmsg, "third", NEXT).jump(IF_EQUAL, abi.setsockopt, "option", NEXT);
    // With the server gone, a guest could otherwise answer its own calls.
    code.jump(IF_EQUAL, abi.seccomp, NEXT, "not seccomp").op(LOAD_WORD, argument(1));
    code.jump(IF_ANY_BIT, NEW_LISTENER, "busy", "other").label("not seccomp");
    code.jump(IF_EQUAL, abi.socketcall, NEXT, "other").op(LOAD_WORD, argument(0));
    for part in UNSEEN {
        code.jump(IF_EQUAL, part, "notify", NEXT);
    }
    code.jump(IF_EQUAL, CONNECT, "notify", "other");
    // Fast Open connects as it sends.
    code.label("third").op(LOAD_WORD, argument(2)).goto("flags").label("fourth").op(LOAD_WORD, argument(3));
    code.label("flags").jump(IF_ANY_BIT, libc::MSG_FASTOPEN.cast_unsigned(), "unsupported", "other");
    // A source route sends a connection's packets to another first hop.
    code.label("option").op(LOAD_WORD, argument(1)).jump(
        IF_EQUAL,
        PATH_LEVEL,
        if native { "notify" } else { "other" },
        NEXT,
    );
    code.jump(IF_EQUAL, libc::SOL_IP.cast_unsigned(), NEXT, "not IPv4").op(LOAD_WORD, argument(2));
    code.jump(IF_EQUAL, libc::IP_OPTIONS.cast_unsigned(), "forbidden", "other");
    // An upper layer can turn a socket into one of a protocol that Landlock overlooks.
    code.label("not IPv4").jump(IF_EQUAL, libc::SOL_TCP.cast_unsigned(), NEXT, "not TCP").op(LOAD_WORD, argument(2));
    code.jump(IF_EQUAL, libc::TCP_ULP.cast_unsigned(), "unknown", "other");
    code.label("not TCP").jump(IF_EQUAL, libc::SOL_IPV6.cast_unsigned(), NEXT, "other").op(LOAD_WORD, argument(2));
    for name in [libc::IPV6_RTHDR, libc::IPV6_2292RTHDR, libc::IPV6_2292PKTOPTIONS] {
        code.jump(IF_EQUAL, name.cast_unsigned(), "forbidden", NEXT);
    }
    code.goto("other").label("notify").op(RETURN, libc::SECCOMP_RET_USER_NOTIF);
    code.label("busy").op(RETURN, fails(Errno::BUSY)).label("unknown").op(RETURN, fails(Errno::NOENT));
    code.label("missing").op(RETURN, fails(Errno::NOSYS));
    code.label("unsupported").op(RETURN, fails(Errno::OPNOTSUPP));
    code.label("forbidden").op(RETURN, fails(Errno::PERM)).label("other").finish()
}

fn no_tcp() -> std::result::Result<RulesetCreated, RulesetError> {
    let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    rules.handle_access(AccessNet::BindTcp | AccessNet::ConnectTcp)?.create()
}

/// What the kernel lacks for handing sockets over.
pub fn lack() -> Option<&'static str> {
    match () {
        () if no_tcp().is_err() => Some("this kernel has no Landlock for networks, which came with Linux 6.7"),
        () if crate::diagnostics::Diagnostics::open().is_err() => {
            Some("this kernel cannot list sockets (`modprobe tcp_diag`)")
        }
        () => None,
    }
}

/// For a process that has privileges in its user namespace, so that `su` in a root guest goes on working.
pub fn forbid_tcp() -> bool {
    no_tcp().and_then(|rules| rules.no_new_privs(false).restrict_self()).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_numbers_are_the_c_librarys() {
        let Abi { bind, connect, listen, sendto, sendmsg, sendmmsg, setsockopt, seccomp, .. } = MACHINE.1;
        let known = [
            libc::SYS_bind,
            libc::SYS_connect,
            libc::SYS_listen,
            libc::SYS_sendto,
            libc::SYS_sendmsg,
            libc::SYS_sendmmsg,
            libc::SYS_setsockopt,
            libc::SYS_seccomp,
        ];
        assert_eq!([bind, connect, listen, sendto, sendmsg, sendmmsg, setsockopt, seccomp], known.map(number));
    }
}
