//! Which of a guest's processes has which socket. The kernel keeps no such index, so we look.

use netweir_control::Transport;
use netweir_flow::Endpoint;
use netweir_sys::procfs::numbers_in;
pub use netweir_sys::procfs::status_of;
use netweir_sys::{Fd, Result, process};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

/// Connections that may be under way at once before we must search for one.
const MOST_CLAIMS: usize = 256;
const MOST_LIKELY: usize = 4;
const NEAR: i32 = 16;

/// A socket, and a process that has it.
#[derive(Clone, Copy)]
pub struct Holder {
    pub pid: i32,
    /// The process's: see [`tag_of`].
    pub tag: u64,
    pub inode: u64,
    pub fd: i32,
}

#[derive(Clone, Copy)]
pub struct Ends {
    pub protocol: Transport,
    pub local: Endpoint,
    pub peer: Option<Endpoint>,
}

impl Ends {
    /// `None` for a socket that is not for TCP, UDP or ping in this network.
    pub fn of(socket: Fd, network: u64) -> Option<Ends> {
        let option = |name| socket.get::<i32>(libc::SOL_SOCKET, name).ok();
        if !matches!(option(libc::SO_DOMAIN)?, libc::AF_INET | libc::AF_INET6) || socket.namespace() != Ok(network) {
            return None;
        }
        let protocol = match (option(libc::SO_TYPE)?, option(libc::SO_PROTOCOL)?) {
            (libc::SOCK_STREAM, libc::IPPROTO_TCP | libc::IPPROTO_MPTCP) => Transport::Tcp,
            (libc::SOCK_DGRAM, libc::IPPROTO_UDP) => Transport::Udp,
            (libc::SOCK_DGRAM, libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6) => Transport::Icmp,
            _ => return None,
        };
        let peer = socket.peer_address().ok().filter(|_| protocol != Transport::Icmp).map(Endpoint::from);
        Some(Ends { protocol, local: socket.local_address().ok()?.into(), peer })
    }

    /// Whether this socket can be the one of a flow.
    fn serves(&self, flow: &Ends) -> bool {
        let ip = self.local.ip();
        (self.protocol, self.local.port()) == (flow.protocol, flow.local.port())
            && (ip.is_unspecified() || ip == flow.local.ip())
            && self.peer.is_none_or(|peer| Some(peer) == flow.peer)
    }
}

/// What says where a process was moved to. Its children inherit it.
pub fn tag_of(pid: i32) -> u64 {
    process::lock_limits(pid, None).map_or(0, |[soft, _]| soft)
}

/// A copy of a process's descriptor.
pub fn borrow(pid: i32, fd: i32) -> Result<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(pid.max(0)).ok_or(netweir_sys::Errno::SRCH)?, PidfdFlags::empty())?;
    pidfd_getfd(process, fd, PidfdGetfdFlags::empty())
}

/// The inode of a process's network namespace.
pub fn namespace_of(pid: i32) -> Option<u64> {
    rustix::fs::stat(format!("/proc/{pid}/ns/net")).ok().map(|link| link.st_ino)
}

/// Each with its inode.
fn sockets_of(pid: i32) -> impl Iterator<Item = (i32, u64)> {
    numbers_in(&format!("/proc/{pid}/fd")).filter_map(move |fd| {
        let link = std::fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?;
        Some((fd, link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?))
    })
}

pub struct Census {
    network: u64,
    /// The inode of the same namespace.
    pub namespace: u64,
    /// Under `--pids`: the latest `connect` calls, with their addresses.
    claims: VecDeque<(Holder, Option<Endpoint>)>,
    /// And who last sent from each datagram port. The socket may be closed before we are asked.
    senders: HashMap<(Transport, u16), Holder>,
    /// By inode, the connections that we have seen. Their ends never change.
    connected: HashMap<u64, Ends>,
    /// The processes that had the last sockets that we looked for, with the descriptors.
    likely: VecDeque<(i32, i32)>,
}

type PortAndPeer = (u16, Option<Endpoint>);

/// What one search has found so far.
#[derive(Default)]
pub struct Found {
    sockets: HashMap<PortAndPeer, Vec<(Holder, Ends)>>,
    /// The likely process has been looked at; then all have.
    stage: u8,
}

impl Found {
    /// Just this socket, as if the search were over.
    pub fn only(holder: Holder, ends: Ends) -> Found {
        // A listener that is moved takes only its future connections along.
        let listed = ends.protocol != Transport::Tcp || ends.peer.is_some();
        let sockets = listed.then(|| ((ends.local.port(), ends.peer), vec![(holder, ends)])).into_iter().collect();
        Found { sockets, stage: 2 }
    }

    pub fn has(&self, inode: u64) -> bool {
        self.sockets.values().flatten().any(|(holder, _)| holder.inode == inode)
    }
}

impl Census {
    pub fn new(network: u64, namespace: u64) -> Census {
        let (claims, senders, connected) = Default::default();
        Census { network, namespace, claims, senders, connected, likely: VecDeque::new() }
    }

    pub fn processes(&self) -> impl Iterator<Item = i32> + use<> {
        let namespace = self.namespace;
        numbers_in("/proc").filter(move |&pid| namespace_of(pid) == Some(namespace))
    }

    /// By inode: a process that has each of the guest's sockets, and its descriptor.
    pub fn all_sockets(&self) -> HashMap<u64, (i32, i32)> {
        self.processes().flat_map(|pid| sockets_of(pid).map(move |(fd, inode)| (inode, (pid, fd)))).collect()
    }

    /// A copy of a socket, from `likely` or else from any of the guest's processes.
    pub fn find(&self, likely: i32, inode: u64) -> Option<OwnedFd> {
        let is_it = |copy: &OwnedFd| rustix::fs::fstat(copy).is_ok_and(|file| file.st_ino == inode);
        let within = |pid| {
            sockets_of(pid).filter(|socket| socket.1 == inode).find_map(|(fd, _)| borrow(pid, fd).ok().filter(is_it))
        };
        within(likely).or_else(|| self.processes().find_map(within))
    }

    /// Notes that a process is about to connect or to send.
    pub fn claim(&mut self, pid: i32, fd: i32, socket: Fd, ends: Ends, to: Option<SocketAddr>) -> Result<()> {
        let holder = Holder { pid, fd, tag: tag_of(pid), inode: rustix::fs::fstat(socket)?.st_ino };
        if ends.protocol != Transport::Tcp {
            // As the call itself would.
            if ends.local.port() == 0 {
                let _ = socket.bind(socket.local_address()?);
            }
            self.senders.insert((ends.protocol, socket.local_address()?.port()), holder);
        } else if ends.peer.is_none() {
            self.claims.truncate(MOST_CLAIMS - 1);
            self.claims.push_front((holder, to.map(Endpoint::from)));
        }
        Ok(())
    }

    /// Who opened a new flow, if the calls that we saw tell.
    pub fn claimant(&mut self, flow: &Ends) -> Option<Holder> {
        if flow.protocol != Transport::Tcp {
            return self.senders.get(&(flow.protocol, flow.local.port())).copied();
        }
        let (mut closed, mut exact) = (None, None);
        for (index, (holder, _)) in
            self.claims.iter().enumerate().filter(|(_, claim)| claim.1.is_none() || claim.1 == flow.peer)
        {
            let copy = borrow(holder.pid, holder.fd).ok();
            let copy = copy.filter(|copy| rustix::fs::fstat(copy).is_ok_and(|file| file.st_ino == holder.inode));
            match copy.and_then(|copy| Ends::of(Fd::of(&copy), self.network)) {
                Some(ends) if ends.serves(flow) => exact = Some(index),
                Some(_) => continue,
                None => closed = closed.or(Some(index)),
            }
            if exact.is_some() {
                break;
            }
        }
        self.claims.remove(exact.or(closed)?).map(|claim| claim.0)
    }

    /// The processes that have a flow's socket; failing that, its listener.
    pub fn holders(&mut self, found: &mut Found, flow: &Ends) -> Vec<Holder> {
        loop {
            let serving = |peer| {
                let alike = found.sockets.get(&(flow.local.port(), peer)).into_iter().flatten();
                alike.filter(|(_, ends)| ends.serves(flow)).map(|(holder, _)| *holder).collect::<Vec<_>>()
            };
            let best = Some(serving(flow.peer)).filter(|exact| !exact.is_empty()).unwrap_or_else(|| serving(None));
            match (best.first(), found.stage) {
                (Some(holder), _) => self.remember(holder),
                (None, 0) => {
                    if let Some(holder) = self.guess(flow) {
                        self.remember(&holder);
                        return vec![holder];
                    }
                    found.stage = 1;
                    self.look_into(self.likely.front().map_or(0, |likely| likely.0), found);
                    continue;
                }
                (None, 1) => {
                    *found = self.everything();
                    continue;
                }
                (None, _) => {}
            }
            return best;
        }
    }

    fn remember(&mut self, holder: &Holder) {
        self.likely.retain(|likely| likely.0 != holder.pid);
        self.likely.truncate(MOST_LIKELY - 1);
        self.likely.push_front((holder.pid, holder.fd));
    }

    /// A new socket gets the lowest free number, which is seldom far from its process's last.
    fn guess(&self, flow: &Ends) -> Option<Holder> {
        let near = (0..NEAR).flat_map(|step| [-step, step + 1]);
        near.flat_map(|step| self.likely.iter().map(move |&(pid, fd)| (pid, fd + step))).find_map(|(pid, fd)| {
            let socket = borrow(pid, fd).ok()?;
            Ends::of(Fd::of(&socket), self.network).filter(|ends| ends.serves(flow))?;
            Some(Holder { pid, fd, tag: tag_of(pid), inode: rustix::fs::fstat(&socket).ok()?.st_ino })
        })
    }

    pub fn everything(&mut self) -> Found {
        let mut found = Found { stage: 2, ..Found::default() };
        self.processes().for_each(|pid| self.look_into(pid, &mut found));
        self.connected = found
            .sockets
            .values()
            .flatten()
            .filter(|(holder, _)| self.connected.contains_key(&holder.inode))
            .map(|(holder, ends)| (holder.inode, *ends))
            .collect();
        found
    }

    fn look_into(&mut self, pid: i32, found: &mut Found) {
        if self.connected.len() > 2 * crate::state::MOST_FLOWS {
            self.connected.clear();
        }
        let tag = tag_of(pid);
        for (fd, inode) in sockets_of(pid) {
            let look = || Ends::of(Fd::of(&borrow(pid, fd).ok()?), self.network);
            let Some(ends) = self.connected.get(&inode).copied().or_else(look) else { continue };
            if ends.protocol == Transport::Tcp && ends.peer.is_some() {
                self.connected.insert(inode, ends);
            }
            found
                .sockets
                .entry((ends.local.port(), ends.peer))
                .or_default()
                .push((Holder { pid, fd, tag, inode }, ends));
        }
    }
}
