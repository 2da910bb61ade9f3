//! Making sure that a guest is what its client says, before we act on its descriptors.
//! They may come from another user, and we may be root.

use super::catalog::is_name;
use super::clients::Peer;
use crate::state::{Handle, Handles};
use netweir_control::{Ports, Settings};
use netweir_sys::{Fd, process};

/// Each socket with its family, and one that is in the same namespace.
const SOCKETS: [(Handle, i32, Handle); 7] = [
    (Handle::RelayNetlink, libc::AF_NETLINK, Handle::LinkSignals),
    (Handle::GuestNetlink, libc::AF_NETLINK, Handle::LinkReplay),
    (Handle::LinkSignals, libc::AF_PACKET, Handle::LinkDatagrams),
    (Handle::LinkDatagrams, libc::AF_PACKET, Handle::LinkSignals),
    (Handle::LinkReplay, libc::AF_PACKET, Handle::LoopbackSignals),
    (Handle::LoopbackSignals, libc::AF_PACKET, Handle::LinkReplay),
    (Handle::LoopbackDatagrams, libc::AF_PACKET, Handle::LinkReplay),
];

pub fn check(settings: &Settings, handles: Handles, peer: Peer, foreign: bool) -> Result<(), String> {
    if foreign && !rustix::process::geteuid().is_root() {
        return Err("only a server that root runs can take another user's guest: this one could not act as you; \
            use your own server, without WEIR_SOCKET"
            .into());
    }
    let option = |handle, name| handles[handle].get::<i32>(libc::SOL_SOCKET, name).ok();
    // A packet socket shows that its maker had privileges in its namespace.
    let socket = |&(handle, family, other): &(Handle, i32, Handle)| {
        let network = handles[handle].namespace();
        option(handle, libc::SO_DOMAIN) == Some(family)
            && (family != libc::AF_NETLINK || option(handle, libc::SO_PROTOCOL) == Some(libc::NETLINK_ROUTE))
            && network == handles[other].namespace()
            && network != Ok(peer.network)
    };
    let is_own = |fd: Fd, target: &str| {
        std::fs::read_link(format!("/proc/self/fd/{}", fd.0))
            .is_ok_and(|link| link.to_string_lossy().starts_with(target))
    };
    let table = |handle| {
        rustix::fs::fstatfs(handles[handle]).is_ok_and(|system| system.f_type == rustix::fs::PROC_SUPER_MAGIC)
            || is_own(handles[handle], "/dev/null")
    };
    let genuine = || {
        SOCKETS.iter().all(socket)
            && process::namespace_owner(handles[Handle::UserNamespace]) == Ok(peer.user)
            && option(Handle::Notices, libc::SO_DOMAIN) == Some(libc::AF_UNIX)
            && [Handle::Tcp, Handle::Tcp6, Handle::Udp, Handle::Udp6].into_iter().all(table)
            && (!settings.supervised || is_own(handles[Handle::Calls], "anon_inode:seccomp notify"))
    };
    let complete = handles.open().count() == Handle::Calls as usize + usize::from(settings.supervised);
    let named = is_name(&settings.name) || [".", ".."].contains(&settings.name.as_str());
    if !complete {
        Err("the guest's descriptors did not all arrive; raise the server's `ulimit -Hn`, or use `weir run`".into())
    } else if !named || settings.loopback.0.len() > Ports::MOST_RANGES || (foreign && !genuine()) {
        Err("this is not a guest that `weir run` has made".into())
    } else {
        Ok(())
    }
}
