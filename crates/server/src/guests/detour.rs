//! Switching a guest's packets onto the way through the worker, and back.

use super::command::describe;
use super::link::{self, LOOPBACK_INDEX, guest_index, relay_index};
use crate::netlink::Netlink;
use crate::porter::{enter_network, enter_user};
use crate::state::{Handle, Handles};
use netweir_control::Settings;
use netweir_sys::{Errno, Fd, Result, packet, passing, process};
use netweir_wire::detour::{Detour, Tap};
use std::os::fd::OwnedFd;

/// The hop may now be long, so it needs the host's buffers, and the host's caution after a pause.
const FROM_HOST: [&str; 3] = ["ipv4/tcp_rmem", "ipv4/tcp_wmem", "ipv4/tcp_slow_start_after_idle"];
/// The relay reads from the real link no faster than the emulated one carries.
const RELAY_UNSENT: (&str, &str) = ("ipv4/tcp_notsent_lowat", "131072");

/// A tap's namespace, its netlink socket and its interface.
fn place(tap: Tap, settings: &Settings) -> (Handle, Handle, u32) {
    match tap {
        Tap::Relay => (Handle::RelayNamespace, Handle::RelayNetlink, relay_index(settings)),
        Tap::Guest => (Handle::GuestNamespace, Handle::GuestNetlink, guest_index(settings)),
        Tap::Loopback => (Handle::GuestNamespace, Handle::GuestNetlink, LOOPBACK_INDEX),
    }
}

/// Makes the three taps, which capture nothing yet. A child does it, since it must enter the namespaces.
pub fn open_taps(settings: &Settings, handles: Handles) -> Result<Vec<OwnedFd>> {
    let values =
        FROM_HOST.map(|name| (name, std::fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap_or_default()));
    let open = |tap| {
        let (namespace, _, index) = place(tap, settings);
        enter_network(handles[namespace])?;
        let values = values.iter().map(|(name, value)| (*name, value.as_str()));
        for (name, value) in values.chain((tap == Tap::Relay).then_some(RELAY_UNSENT)) {
            let _ = link::set(name, value);
        }
        let socket = packet::open()?;
        packet::use_offloads(Fd::of(&socket))?;
        link::tap(Fd::of(&socket), index, Some(Detour { streams: false, ports: &[] }.capture(tap)), false)?;
        Ok(Fd::from(socket))
    };
    let (ours, theirs) = passing::pair()?;
    let child = process::fork(|| {
        let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        let taps = enter_user(handles[Handle::UserNamespace]).and_then(|()| Tap::ALL.into_iter().map(open).collect());
        let sent = taps.and_then(|taps: Vec<_>| passing::send(Fd::of(&theirs), b"!", &taps));
        sent.map_or_else(|errno| errno.raw_os_error(), |()| 0)
    })?;
    match process::wait(child, libc::WUNTRACED) {
        Some((_, process::Status::Exited(0))) => Ok(passing::receive(Fd::of(&ours), &mut [0])?.1),
        Some((_, process::Status::Exited(errno))) => Err(Errno::from_raw_os_error(errno)),
        _ => {
            netweir_sys::signal::send(child, libc::SIGKILL);
            Err(Errno::INTR)
        }
    }
}

/// No segment is lost meanwhile: the taps start to capture before the interfaces drop, and
/// stop afterwards. One may come twice, which TCP does not mind.
pub fn switch(settings: &Settings, handles: Handles, streams: bool) -> std::result::Result<(), String> {
    let detour = Detour { streams, ports: &settings.loopback.0 };
    let taps = || Tap::ALL.into_iter().filter(|&tap| tap != Tap::Loopback || settings.uses_loopback());
    let capture = || {
        let mut all =
            taps().map(|tap| (Handle::tap(tap), detour.capture(tap))).chain([(Handle::LinkSignals, detour.signals())]);
        all.try_for_each(|(socket, code)| packet::filter(handles[socket], &code)).map_err(describe)
    };
    if streams {
        capture()?;
    }
    for tap in taps() {
        let (_, netlink, index) = place(tap, settings);
        Netlink(handles[netlink]).drain();
        link::filter_ingress(Netlink(handles[netlink]), index, detour.ingress(tap)).map_err(|error| error.explain())?;
    }
    if streams { Ok(()) } else { capture() }
}
