//! A guest's network namespace, the relay's, and the veth between them.
//!
//! In the relay every address is local, so its kernel can end any of the guest's TCP
//! connections. Filters keep from it what the worker must see first.

use super::{Step, StepError};
use crate::netlink::{self, Netlink};
use crate::state::{Handle, Handles};
use crate::uplinks::unspecified;
use netlink_packet_core::DefaultNla;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};
use netweir_control::{Remedy, Settings};
use netweir_sys::{Errno, Fd, ethtool, packet, process};
use netweir_wire::LINK_ADDRESS;
use netweir_wire::classify::{self, OUR_MARK, Verdicts};
use std::fs::File;
use std::os::fd::OwnedFd;

pub const LOOPBACK_INDEX: u32 = 1;
pub const LOCAL_TABLE: u8 = 255;
/// Marks a link that does not have our hardware address.
const ALIAS: &str = "weir";
/// Asked for; the host's `rmem_max` may give less.
pub const PACKET_BUFFER: i32 = 4 << 20;

/// For both ends of the link, also in a namespace that is not ours.
pub const HOP: &[(&str, &str)] = &[
    // The hop has no bottleneck, so pacing only slows it.
    ("ipv4/tcp_congestion_control", "reno"),
    ("ipv4/tcp_slow_start_after_idle", "0"),
    // Without random offsets both ends share a clock, which shows up keep-alive probes.
    ("ipv4/tcp_timestamps", "2"),
];

/// For the namespaces that we make. IPv6 settings may be missing.
const COMMON: &[(&str, &str)] = &[
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv6/conf/default/addr_gen_mode", "1"),
    ("ipv6/conf/default/accept_ra", "0"),
];

const RELAY: &[(&str, &str)] = &[
    ("ipv4/ip_unprivileged_port_start", "0"),
    // The guest may use a pair of addresses again as soon as the real peer lets it.
    ("ipv4/tcp_max_tw_buckets", "0"),
    ("ipv4/tcp_no_metrics_save", "1"),
    // The round trip is microseconds. Larger buffers only push bytes out of the cache.
    ("ipv4/tcp_rmem", "4096 131072 131072"),
    ("ipv4/tcp_wmem", "4096 16384 131072"),
    ("ipv6/ip_nonlocal_bind", "1"),
];

/// In place of the relay's usual ones.
const MACHINE_RELAY: &[(&str, &str)] = &[
    // A machine has a clock of its own, so stamps would make any ACK look like a keep-alive probe.
    ("ipv4/tcp_timestamps", "0"),
    // It answers only when it is next scheduled.
    ("ipv4/tcp_rmem", "4096 1048576 1048576"),
    ("ipv4/tcp_wmem", "4096 16384 1048576"),
];

pub const GUEST: &[(&str, &str)] = &[
    // As in the relay. A reader that pauses starts with the usual buffer all the same.
    ("ipv4/tcp_rmem", "4096 131072 262144"),
];

/// For a guest whose loopback leads to the host's.
pub const LOOPBACK: &[(&str, &str)] = &[
    // So that we can put the host's loopback datagrams on the guest's loopback.
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/lo/rp_filter", "0"),
    ("ipv4/conf/lo/accept_local", "1"),
    ("ipv4/conf/lo/route_localnet", "1"),
    // A refusal of something of ours carries our mark, and is let through.
    ("ipv4/fwmark_reflect", "1"),
    ("ipv6/fwmark_reflect", "1"),
];

/// Settings that programs notice, and that a new namespace would otherwise reset.
const FROM_HOST: &[&str] = &[
    "core/somaxconn",
    "ipv4/ip_local_port_range",
    "ipv4/ip_unprivileged_port_start",
    "ipv4/ip_nonlocal_bind",
    "ipv4/tcp_syn_retries",
    "ipv4/tcp_keepalive_time",
    "ipv4/tcp_keepalive_intvl",
    "ipv4/tcp_keepalive_probes",
    "ipv6/bindv6only",
    "ipv6/ip_nonlocal_bind",
];

pub fn kernel_version() -> (u32, u32) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Whether a packet socket can carry many datagrams in one frame.
pub fn segments_datagrams(batch: bool) -> bool {
    batch && kernel_version() >= (6, 2)
}

/// Whether this process is in a guest's network namespace.
pub fn is_inside() -> bool {
    let links =
        netlink::open().and_then(|socket| Netlink(Fd::of(&socket)).dump(Message::GetLink(LinkMessage::default())));
    links.unwrap_or_default().iter().any(|link| matches!(link, Message::NewLink(link) if is_ours(link)))
}

/// The relay's end differs in index from the guest's, or the kernel is slow to bring it up.
pub fn relay_index(settings: &Settings) -> u32 {
    match &settings.link {
        // Clear of the tunnel devices that some hosts put in every namespace.
        Some(link) => link.index + 1000,
        None if settings.link_index == 2 => 3,
        None => 2,
    }
}

pub fn guest_index(settings: &Settings) -> u32 {
    settings.link.as_ref().map_or(settings.link_index, |link| link.index)
}

/// Whether an interface is a guest's end of a link.
pub fn is_ours(link: &LinkMessage) -> bool {
    [LinkAttribute::Address(LINK_ADDRESS.into()), LinkAttribute::IfAlias(ALIAS.into())]
        .iter()
        .any(|mark| link.attributes.contains(mark))
}

pub fn set(name: &str, value: &str) -> std::io::Result<()> {
    use std::io::Write;
    File::options().write(true).open(format!("/proc/sys/net/{name}"))?.write_all(value.as_bytes())
}

pub fn configure(lists: &[&[(&str, &str)]]) -> Result<(), StepError> {
    for (name, value) in lists.concat() {
        match set(name, value) {
            Err(error) if !name.starts_with("ipv6") => return Err(Step::Sysctl.failed()(error)),
            _ => {}
        }
    }
    Ok(())
}

/// Moves this process into a new network namespace.
pub fn enter_new(lists: &[&[(&str, &str)]]) -> Result<(), StepError> {
    process::unshare(libc::CLONE_NEWNET).map_err(Step::NetworkNamespace.failed())?;
    configure(&[HOP, COMMON]).and_then(|()| configure(lists))
}

/// This process's network namespace, and a netlink socket in it.
fn here() -> Result<(OwnedFd, OwnedFd), StepError> {
    let namespace = File::open("/proc/self/ns/net").map_err(Step::NetworkNamespace.failed())?;
    Ok((namespace.into(), netlink::open().map_err(Step::Veth.failed())?))
}

/// As [`build`], with a new namespace for a command. `groups` may use ping sockets.
pub fn build_for_command(settings: &Settings, name: &str, groups: &str) -> Result<Vec<OwnedFd>, StepError> {
    let inherited: Vec<_> =
        FROM_HOST.iter().map(|name| (name, std::fs::read_to_string(format!("/proc/sys/net/{name}")))).collect();
    build(settings, name, || {
        enter_new(&[GUEST, LOOPBACK])?;
        for (name, value) in inherited {
            let _ = value.and_then(|value| set(name, &value));
        }
        let _ = set("ipv4/ping_group_range", groups);
        Ok(())
    })
}

/// Makes the relay, and leaves this process where `enter_guest` takes it, on an interface
/// called `name` that has no address yet.
///
/// Returns the descriptors from `Handle::RelayNamespace` to `Handle::Udp6`, in order.
pub fn build(
    settings: &Settings,
    name: &str,
    enter_guest: impl FnOnce() -> Result<(), StepError>,
) -> Result<Vec<OwnedFd>, StepError> {
    let open = || packet::open().map_err(Step::PacketSocket.failed());

    enter_new(&[RELAY, if settings.is_a_machine() { MACHINE_RELAY } else { &[] }])?;
    let (relay_namespace, relay_netlink) = here()?;
    let [link_signals, link_datagrams] = [open()?, open()?];
    enter_guest()?;
    let (guest_namespace, guest_netlink) = here()?;
    let [link_replay, loopback_signals, loopback_datagrams] = [open()?, open()?, open()?];

    let (relay, guest) = (Netlink(Fd::of(&relay_netlink)), Netlink(Fd::of(&guest_netlink)));
    let (relay_end, guest_end) = (relay_index(settings), guest_index(settings));
    guest.create(veth(settings, name, Fd::of(&relay_namespace))).map_err(Step::Veth.failed())?;
    if settings.link.as_ref().is_some_and(|link| link.mac.is_some()) {
        let mut marked = with_flags(guest_end, LinkFlags::empty());
        marked.attributes.push(LinkAttribute::IfAlias(ALIAS.into()));
        guest.ask(Message::SetLink(marked)).map_err(Step::Veth.failed())?;
    }
    if settings.link.is_some() && settings.layout().is_none() {
        let _ = set(&format!("ipv6/conf/{name}/addr_gen_mode"), "1");
    }
    for (netlink, index) in [(relay, LOOPBACK_INDEX), (guest, LOOPBACK_INDEX), (relay, relay_end), (guest, guest_end)] {
        netlink.ask(Message::SetLink(with_flags(index, LinkFlags::Up))).map_err(Step::Veth.failed())?;
    }
    if !segments_datagrams(settings.uses(Remedy::Batch)) {
        ethtool::turn_off(Fd::of(&link_replay), name, &["tx-udp-segmentation"]).map_err(Step::Veth.failed())?;
        if settings.uses_loopback() {
            ethtool::turn_off(Fd::of(&link_replay), "lo", &["tx-udp-segmentation"]).map_err(Step::Veth.failed())?;
        }
    }
    if let Some(link) = &settings.link {
        super::attached::lead_all_back(relay, link, relay_end).map_err(Step::Routes.failed())?;
    }
    relay.create(everything_is_local(false)).map_err(Step::Veth.failed())?;
    let _ = relay.create(everything_is_local(true));

    filter_ingress(relay, relay_end, classify::link(Verdicts::LINK_INGRESS))?;
    let on_loopback = |verdicts| settings.uses_loopback().then(|| classify::loopback(verdicts, &[]));
    for (socket, index, filter, sends) in [
        (&link_signals, relay_end, Some(classify::link(Verdicts::SIGNALS)), false),
        (&link_datagrams, relay_end, Some(classify::link(Verdicts::DATAGRAMS)), true),
        (&link_replay, guest_end, None, true),
        (&loopback_signals, LOOPBACK_INDEX, on_loopback(Verdicts::SIGNALS), false),
        (&loopback_datagrams, LOOPBACK_INDEX, on_loopback(Verdicts::DATAGRAMS), true),
    ] {
        tap(Fd::of(socket), index, filter, sends).map_err(Step::PacketSocket.failed())?;
    }
    for (netlink, index) in [(relay, relay_end), (guest, guest_end)] {
        await_carrier(netlink, index).map_err(Step::Veth.failed())?;
    }

    // Last, since it is all that would stay behind in a namespace that is not ours.
    if let Some(code) = on_loopback(Verdicts::LOOPBACK_INGRESS) {
        filter_ingress(guest, LOOPBACK_INDEX, code)?;
    }

    let mut all = vec![relay_namespace, guest_namespace, relay_netlink, guest_netlink];
    all.extend([link_signals, link_datagrams, link_replay, loopback_signals, loopback_datagrams]);
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        let file = File::open(format!("/proc/self/net/{table}")).or_else(|_| File::open("/dev/null"));
        all.push(file.map_err(Step::Sysctl.failed())?.into());
    }
    Ok(all)
}

pub fn with_flags(index: u32, flags: LinkFlags) -> LinkMessage {
    let mut link = LinkMessage::default();
    (link.header.index, link.header.flags, link.header.change_mask) = (index, flags, flags);
    link
}

fn veth(settings: &Settings, name: &str, relay_namespace: Fd) -> Message {
    let end = |index, name: &str| {
        let mut link = with_flags(index, LinkFlags::Noarp);
        link.attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Address(settings.link.as_ref().and_then(|link| link.mac).unwrap_or(LINK_ADDRESS).into()),
            LinkAttribute::NumTxQueues(1),
            LinkAttribute::NumRxQueues(1),
        ];
        if !settings.uses(Remedy::Batch) {
            link.attributes.push(LinkAttribute::GsoMaxSegs(1));
        }
        link
    };
    let (mut guest, mut relay) = (end(guest_index(settings), name), end(relay_index(settings), "guest"));
    if let Some(link) = &settings.link {
        guest.attributes.push(LinkAttribute::Mtu(if link.machine { u16::MAX } else { link.mtu }.into()));
        relay.attributes.push(LinkAttribute::Mtu(u16::MAX.into()));
    }
    relay.attributes.push(LinkAttribute::NetNsFd(relay_namespace.0));
    let peer = LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(relay)));
    guest.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), peer]));
    Message::NewLink(guest)
}

fn everything_is_local(v6: bool) -> Message {
    let mut route = RouteMessage::default();
    route.header.address_family = netlink::family(unspecified(v6));
    (route.header.table, route.header.kind, route.header.scope) = (LOCAL_TABLE, RouteType::Local, RouteScope::Host);
    route.attributes.push(RouteAttribute::Oif(LOOPBACK_INDEX));
    Message::NewRoute(route)
}

const INGRESS: TcHandle = TcHandle { major: 0xffff, minor: 0 };

fn ingress_queue(index: u32) -> TcMessage {
    let mut queue = TcMessage::with_index(index.cast_signed());
    (queue.header.handle, queue.header.parent) = (INGRESS, TcHandle::INGRESS);
    queue.attributes.push(TcAttribute::Kind("ingress".into()));
    queue
}

/// Takes our filter off the loopback of a namespace that outlives its link.
pub fn leave_loopback(settings: &Settings, handles: Handles) {
    if settings.uses_loopback() {
        let guest = Netlink(handles[Handle::GuestNetlink]);
        guest.drain();
        unfilter_loopback(guest);
    }
}

pub fn unfilter_loopback(guest: Netlink) {
    let _ = guest.ask(Message::DelQueueDiscipline(ingress_queue(LOOPBACK_INDEX)));
}

/// Runs classic BPF on all that an interface receives, after packet sockets have seen it.
/// It takes the place of the one before in a single step.
pub fn filter_ingress(netlink: Netlink, index: u32, code: Vec<u8>) -> Result<(), StepError> {
    const OPS_LEN: u16 = 4;
    const OPS: u16 = 5;
    const FLAGS: u16 = 8;
    const DIRECT_ACTION: u32 = 1;

    match netlink.create_once(Message::NewQueueDiscipline(ingress_queue(index))) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(errno) => return Err(Step::Filter.failed()(errno)),
    }

    let length = u16::try_from(code.len() / 8).unwrap_or(0);
    let options =
        [(OPS_LEN, length.to_ne_bytes().to_vec()), (OPS, code), (FLAGS, DIRECT_ACTION.to_ne_bytes().to_vec())];
    let mut filter = TcMessage::with_index(index.cast_signed());
    (filter.header.parent, filter.header.handle) = (INGRESS, 1.into());
    // Priority 1, and every protocol.
    filter.header.info = 1 << 16 | u32::from(3u16.to_be());
    filter.attributes.push(TcAttribute::Kind("bpf".into()));
    filter
        .attributes
        .push(TcAttribute::Options(options.map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value))).into()));
    netlink.replace(Message::NewTrafficFilter(filter)).map_err(Step::Filter.failed())
}

pub fn tap(socket: Fd, index: u32, filter: Option<Vec<u8>>, sends: bool) -> Result<(), Errno> {
    if let Some(code) = &filter {
        packet::filter(socket, code)?;
        socket.set(libc::SOL_SOCKET, libc::SO_RCVBUF, &PACKET_BUFFER)?;
    }
    if sends {
        packet::use_offloads(socket)?;
        socket.set(libc::SOL_SOCKET, libc::SO_MARK, &OUR_MARK)?;
    }
    packet::bind(socket, index, filter.is_some())
}

/// The kernel notices a veth's carrier a moment later, and drops frames until then.
fn await_carrier(netlink: Netlink, index: u32) -> Result<(), Errno> {
    for _ in 0..20_000 {
        let answers = netlink.ask(Message::GetLink(with_flags(index, LinkFlags::empty())))?;
        let flags =
            answers.first().and_then(|link| link.get(8..)?.first_chunk()).map(|flags| u32::from_ne_bytes(*flags));
        if flags.is_some_and(|flags| flags & LinkFlags::Running.bits() != 0) {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    Err(Errno::TIMEDOUT)
}
