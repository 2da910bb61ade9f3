//! Making sure that a guest is what its client says, before we act on its descriptors.
//! They may come from another user, and we may be root.

use super::census::namespace_of;
use super::clients::Peer;
use crate::state::{Handle, Handles};
use netweir_control::is_name;
use netweir_control::{Ports, Settings};
use netweir_sys::{Fd, process};
use std::fs::File;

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

/// What the client gave could be any file, also one that never answers.
fn reopen_tables(pid: i32, handles: Handles) -> std::io::Result<()> {
    for (handle, name) in [(Handle::Tcp, "tcp"), (Handle::Tcp6, "tcp6"), (Handle::Udp, "udp"), (Handle::Udp6, "udp6")] {
        let file = File::open(format!("/proc/{pid}/net/{name}")).or_else(|_| File::open("/dev/null"))?;
        Fd::of(&file).copy_to(handles[handle])?;
    }
    Ok(())
}

pub fn check(settings: &Settings, handles: Handles, peer: Peer, foreign: bool) -> Result<(), String> {
    if foreign && !rustix::process::geteuid().is_root() {
        return Err("only a server that root runs can take another user's guest: this one could not act as you; \
            use your own server, without WEIR_SOCKET"
            .into());
    }
    if foreign && settings.link.is_some() {
        return Err(
            "a server takes only its own user's containers and machines; use your own, without WEIR_SOCKET".into()
        );
    }
    if settings.sockets && (foreign || !settings.supervised) {
        return Err("only a guest of the server's own user can be handed sockets; use --path frames".into());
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
    let inode = |handle| rustix::fs::fstat(handles[handle]).map_or(0, |file| file.st_ino);
    let owned = |network| process::namespace_owner(handles[network]) == Ok((peer.user, inode(Handle::UserNamespace)));
    let calls = || std::fs::read_link(format!("/proc/self/fd/{}", handles[Handle::Calls].0)).unwrap_or_default();
    let genuine = || {
        SOCKETS.iter().all(socket)
            && [Handle::RelayNamespace, Handle::GuestNamespace].into_iter().all(owned)
            && option(Handle::Notices, libc::SO_DOMAIN) == Some(libc::AF_UNIX)
            && (!settings.supervised || calls().as_os_str() == "anon_inode:seccomp notify")
            && namespace_of(settings.pid) == Some(inode(Handle::GuestNamespace))
            && reopen_tables(settings.pid, handles).is_ok()
    };
    let complete = handles.open().count() == Handle::Calls as usize + usize::from(settings.supervised);
    let named = is_name(&settings.name) || [".", ".."].contains(&settings.name.as_str());
    if !complete {
        Err("the guest's descriptors did not all arrive; raise the server's `ulimit -Hn`, or use `weir run`".into())
    } else if !named || settings.loopback.0.len() > Ports::MOST_RANGES || (foreign && !genuine()) {
        Err("this is not a guest that `weir run` has made in the server's pid namespace".into())
    } else {
        Ok(())
    }
}
