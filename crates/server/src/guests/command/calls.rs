//! Which of a command's system calls wait for the controller.

use netweir_sys::notify::Call;
use netweir_wire::bpf::*;

/// The kernel's name for this architecture, and `bind`, `listen` and `socketcall` in the
/// 32-bit one that it can also run.
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: (u32, [u32; 3]) = (0xc000_003e, [361, 363, 102]);
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: (u32, [u32; 3]) = (0xc000_00b7, [282, 284, u32::MAX]);
#[cfg(target_arch = "riscv64")]
const ARCHITECTURE: (u32, [u32; 3]) = (0xc000_00f3, [200, 201, u32::MAX]);

pub enum Kind {
    Bind,
    Listen,
    Connect,
    /// It may be a datagram socket's first.
    Send,
    /// `bind` or `listen` from a 32-bit program.
    Foreign,
}

pub fn kind(call: &Call) -> Kind {
    match libc::c_long::from(call.number) {
        _ if call.architecture != ARCHITECTURE.0 => Kind::Foreign,
        libc::SYS_bind => Kind::Bind,
        libc::SYS_listen => Kind::Listen,
        libc::SYS_connect => Kind::Connect,
        _ => Kind::Send,
    }
}

/// With `pids`, every call that can open a flow waits too.
pub fn filter(pids: bool) -> Vec<u8> {
    const NUMBER: u32 = 0;
    const ARCH: u32 = 4;
    const FIRST_ARGUMENT: u32 = 16;
    let (native, [bind, listen, socketcall]) = ARCHITECTURE;
    let number = |call: libc::c_long| u32::try_from(call).unwrap_or(u32::MAX);
    let code = &mut Assembler::default();
    code.op(LOAD_WORD, ARCH).jump(IF_EQUAL, native, NEXT, "foreign").op(LOAD_WORD, NUMBER);
    if pids {
        code.jump(IF_EQUAL, number(libc::SYS_connect), "notify", NEXT);
        code.jump(IF_EQUAL, number(libc::SYS_sendmmsg), "notify", NEXT);
        // Not the call that hands the listener over, which nobody could answer.
        code.jump(IF_EQUAL, number(libc::SYS_sendmsg), NEXT, "not sendmsg").op(LOAD_WORD, FIRST_ARGUMENT + 2 * 8);
        code.jump(IF_EQUAL, netweir_sys::passing::FLAGS, "allow", "notify");
        // Only with an address.
        code.label("not sendmsg").jump(IF_EQUAL, number(libc::SYS_sendto), NEXT, "not sendto");
        code.op(LOAD_WORD, FIRST_ARGUMENT + 5 * 8).jump(IF_EQUAL, 0, "allow", "notify").label("not sendto");
    }
    code.jump(IF_EQUAL, number(libc::SYS_bind), "notify", NEXT).jump(
        IF_EQUAL,
        number(libc::SYS_listen),
        "notify",
        "allow",
    );
    code.label("foreign")
        .op(LOAD_WORD, NUMBER)
        .jump(IF_EQUAL, bind, "notify", NEXT)
        .jump(IF_EQUAL, listen, "notify", NEXT);
    code.jump(IF_EQUAL, socketcall, NEXT, "allow").op(LOAD_WORD, FIRST_ARGUMENT);
    code.jump(IF_EQUAL, 2, "notify", NEXT).jump(IF_EQUAL, 4, "notify", "allow");
    code.label("notify").op(RETURN, libc::SECCOMP_RET_USER_NOTIF);
    code.label("allow").op(RETURN, libc::SECCOMP_RET_ALLOW).finish()
}
