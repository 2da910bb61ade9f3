//! Guests that we did not start: a network namespace that exists, or a machine, for which we make one.

mod interface;
mod routing;
mod template;

pub(super) use routing::lead_all_back;
pub use template::{Template, address_of, template};

use super::command::describe;
use super::{Step, StepError, link, mirror};
use crate::netlink::{self, Netlink};
use crate::porter::{enter_network, enter_user};
use crate::state::Handle;
use netweir_control::Settings;
use netweir_sys::{Errno, Fd, packet, passing, process};
use netweir_wire::classify;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

/// A network namespace, and the user namespace in which it can be changed.
pub struct Namespace {
    pub network: File,
    user: OwnedFd,
}

impl Namespace {
    pub fn open(path: &Path, user: Option<&Path>) -> Result<Namespace, String> {
        let name = path.display();
        let open = |path: &Path| {
            let flags = rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
            rustix::fs::open(path, flags, rustix::fs::Mode::empty()).map_err(|errno| {
                let fix =
                    if errno == Errno::NOENT { "`lsns -t net` lists namespaces" } else { "run weir as its owner" };
                format!("cannot open {}: {}; {fix}", path.display(), describe(errno))
            })
        };
        let network = open(path)?;
        let inode = |file: rustix::io::Result<rustix::fs::Stat>| file.map(|file| file.st_ino);
        if inode(rustix::fs::fstat(&network)) == inode(rustix::fs::stat("/proc/self/ns/net")) {
            return Err(format!(
                "{name} is the network that weir itself is in; name a namespace that `unshare -rn` or a container has made"
            ));
        }
        let owner = process::user_namespace_of(Fd::of(&network)).map_err(|errno| match errno {
            Errno::INVAL => {
                format!("{name} is not a network namespace here; for podman's, run weir under `podman unshare`")
            }
            _ => format!("{name} belongs to a user namespace outside ours; run weir as its owner"),
        })?;
        let copy = rustix::io::fcntl_dupfd_cloexec(owner, 3).map_err(describe);
        owner.close();
        Ok(Namespace { network: network.into(), user: user.map_or(copy, open)? })
    }
}

/// Where the guest's end of the link goes.
pub enum Home<'a> {
    /// If it is not `configured`, the guest sets its own IPv4 address, or asks for it.
    Namespace {
        namespace: &'a Namespace,
        interface: Option<&'a str>,
        configured: bool,
    },
    Machine,
}

pub struct Connected {
    /// For the server.
    pub descriptors: Vec<OwnedFd>,
    /// Packet sockets. A machine's are for its IPv4 and its IPv6; an unconfigured namespace's is for DHCP.
    pub sockets: Vec<OwnedFd>,
}

/// Makes the link that `settings` describe, and fills in its indexes.
pub fn connect(settings: &mut Settings, home: &Home) -> Result<Connected, String> {
    let failed = |errno: Errno| Step::Process.failed()(errno).explain();
    let (host_name, host_index) = mirror::primary_interface(&settings.uplink);
    settings.link_index = host_index;
    let (ours, theirs) = passing::pair().map_err(failed)?;
    // A child does it, since it can never come back from the user namespace.
    let child = process::fork(|| {
        let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        let (outcome, fds) = match set_up(settings, home, &host_name) {
            Ok(fds) => (Ok(link::guest_index(settings)), fds),
            Err(message) => (Err(message), Vec::new()),
        };
        let fds: Vec<_> = fds.into_iter().map(Fd::from).collect();
        i32::from(passing::send(Fd::of(&theirs), &serde_json::to_vec(&outcome).unwrap_or_default(), &fds).is_err())
    });
    drop(theirs);
    let mut buffer = [0; 4096];
    let received = child.and_then(|child| {
        let received = passing::receive(Fd::of(&ours), &mut buffer);
        process::wait(child, 0);
        received
    });
    let (size, mut descriptors) = received.map_err(failed)?;
    // Killed, as by a seccomp profile that kills rather than refuses.
    let killed = |_| Step::UserNamespace.failed()(Errno::PERM).explain();
    settings.link.get_or_insert_default().index =
        serde_json::from_slice::<Result<u32, String>>(&buffer[..size]).map_err(killed)??;
    let count = Handle::Calls as usize - 1;
    if descriptors.len() < count {
        return Err(failed(Errno::MFILE));
    }
    Ok(Connected { sockets: descriptors.split_off(count), descriptors })
}

/// Undoes what would outlive the link, for a guest that no server has taken.
pub fn abandon(home: &Home) {
    let Home::Namespace { namespace, .. } = home else { return };
    let child = process::fork(|| {
        let entered = enter_user(Fd::of(&namespace.user)).and_then(|()| enter_network(Fd::of(&namespace.network)));
        i32::from(
            entered
                .and_then(|()| netlink::open())
                .map(|socket| link::unfilter_loopback(Netlink(Fd::of(&socket))))
                .is_err(),
        )
    });
    let _ = child.map(|child| process::wait(child, 0));
}

fn set_up(settings: &mut Settings, home: &Home, host_name: &str) -> Result<Vec<OwnedFd>, String> {
    let Home::Namespace { namespace, interface, configured } = *home else {
        return set_up_machine(settings).map_err(StepError::explain);
    };
    let enter = || enter_network(Fd::of(&namespace.network)).map_err(Step::Enter.failed());
    enter_user(Fd::of(&namespace.user))
        .map_err(Step::Enter.failed())
        .and_then(|()| enter())
        .map_err(StepError::explain)?;
    let socket = netlink::open().map_err(|errno| Step::Veth.failed()(errno).explain())?;
    let (guest, name) = (Netlink(Fd::of(&socket)), interface.unwrap_or(host_name));
    let place = interface::make_room(guest, name, settings.link_index)?;
    settings.link.get_or_insert_default().index = place.index;
    let build = || {
        let mut asked = None;
        let mut fds = vec![File::open("/proc/self/ns/user").map_err(Step::Enter.failed())?.into()];
        fds.extend(link::build(settings, name, || {
            asked = (!configured).then(packet::open).transpose().map_err(Step::PacketSocket.failed())?;
            enter()?;
            link::configure(&[link::HOP, link::GUEST, if settings.uses_loopback() { link::LOOPBACK } else { &[] }])
        })?);
        if let Some(socket) = asked {
            let (fd, index) = (Fd::of(&socket), link::relay_index(settings));
            packet::filter(fd, &classify::dhcp())
                .and_then(|()| packet::bind(fd, index, true))
                .map_err(Step::PacketSocket.failed())?;
            fds.push(socket);
        }
        // No caller sets IPv6 up itself: they count on router advertisements.
        let networks = settings.layout().into_iter().flat_map(|layout| &layout.networks);
        networks.filter(|network| configured || network.address.is_ipv6()).try_for_each(|network| {
            match routing::configure(guest, network, place.index) {
                // The namespace has IPv6 turned off.
                Err(Errno::ACCESS | Errno::OPNOTSUPP) if network.address.is_ipv6() => Ok(()),
                outcome => outcome.map_err(Step::Routes.failed()),
            }
        })?;
        place.restore(guest);
        Ok(fds)
    };
    build().map_err(|error: StepError| {
        if settings.uses_loopback() {
            link::unfilter_loopback(guest);
        }
        error.explain()
    })
}

fn set_up_machine(settings: &mut Settings) -> Result<Vec<OwnedFd>, StepError> {
    const INDEX: u32 = 100;
    process::unshare(libc::CLONE_NEWUSER).map_err(Step::UserNamespace.failed())?;
    settings.link.get_or_insert_default().index = INDEX;
    let mut fds = vec![File::open("/proc/self/ns/user").map_err(Step::UserNamespace.failed())?.into()];
    fds.extend(link::build(settings, "machine", || link::enter_new(&[&[("ipv6/conf/default/disable_ipv6", "1")]]))?);
    for protocol in [0x0800, 0x86dd] {
        let open = || {
            let socket = packet::open()?;
            packet::use_offloads(Fd::of(&socket))?;
            Fd::of(&socket).set(libc::SOL_SOCKET, libc::SO_RCVBUF, &link::PACKET_BUFFER)?;
            packet::bind_to_protocol(Fd::of(&socket), INDEX, protocol).map(|()| socket)
        };
        fds.push(open().map_err(Step::PacketSocket.failed::<Errno>())?);
    }
    Ok(fds)
}
