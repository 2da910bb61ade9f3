//! `--proxy`: connections that leave through a proxy.
//!
//! The handshake keeps no state of its own. The proxy's words stay in the socket until they are
//! complete, and the kernel counts what we have sent.

use super::Worker;
use super::watch::Tag;
use crate::guests::command::describe;
use crate::state::{Cause, Flow, GuestId, Protocol, Topic};
use netweir_control::ProxyKind;
use netweir_flow::stream::{Kernel, Side};
use netweir_flow::tunnel::{self, Kind, Outcome, Target, Why};
use netweir_flow::{commit, stand_ins};
use netweir_sys::Errno;
use netweir_tree::rules::{Peer, RuleSet, Standing};

/// More than the longest head that a proxy may send.
const WINDOW: usize = 20 << 10;

/// A SOCKS proxy answers our first words without asking anybody. An HTTP proxy waits for the end of their line.
const GREETING_MS: u64 = 3000;

fn explain(why: Why) -> (Errno, &'static str) {
    match why {
        Why::Credentials => {
            (Errno::CONNREFUSED, "the proxy wants other credentials; give them as USER:PASSWORD@ in its URL")
        }
        Why::Forbidden => (Errno::CONNREFUSED, "the proxy forbids it"),
        Why::Unreachable => (Errno::HOSTUNREACH, "the proxy cannot reach it"),
        Why::ConnectionRefused => (Errno::CONNREFUSED, "it refused the proxy's connection"),
        Why::NotAProxy => (Errno::CONNREFUSED, "the proxy does not answer as one of its kind; check its URL"),
    }
}

impl Worker {
    /// Whether a name is looked up as usual: there is no proxy, or `NO_PROXY` has it.
    pub(super) fn is_direct(&self, guest: GuestId, name: &str) -> bool {
        self.guests[guest].settings.proxy.is_none() || RuleSet::new(&self.guests[guest].direct).knows(name)
    }

    pub(super) fn needs_proxy(&self, guest: GuestId, peer: &Peer) -> bool {
        let served = &self.guests[guest];
        match peer.standing {
            Standing::Own | Standing::Resolver | Standing::Neighbour => false,
            Standing::StandIn => true,
            Standing::Other => served.settings.proxy.is_some() && !RuleSet::new(&served.direct).covers(peer),
        }
    }

    pub(super) fn proxy_unreachable(&mut self, flow: &Flow, errno: Errno) {
        if let Some(proxy) = &self.guests[flow.guest_id()].settings.proxy {
            self.note_proxy(
                flow,
                &format!("the proxy at {}: {}; nothing goes direct instead", proxy.address, describe(errno)),
            );
        }
    }

    fn note_proxy(&mut self, flow: &Flow, why: &str) {
        let peer = self.peer_of_stream(flow);
        self.note_saying(Tag::of(&flow.berth), Topic::of_peer(Cause::PROXY, Protocol::TCP, &peer), why);
    }

    /// Takes the handshake as far as it can go.
    pub(super) fn tunnel(&mut self, id: u32) {
        let (flow, greeting) = (&self.state.flows[id], &self.state.annexes[id as usize].greeting);
        let mut heard = vec![0; WINDOW];
        if greeting.get() == 0 {
            match self.shake_hands(id, &mut heard) {
                Ok(Some(size)) => commit(greeting, size as u64),
                Ok(None) => return,
                Err((errno, why)) => {
                    self.note_proxy(flow, why);
                    return self.refuse(id, errno);
                }
            }
        }
        let (socket, size) = (flow.socket(Side::Host), usize::try_from(greeting.get()).unwrap_or(0).min(WINDOW));
        // One call takes all of it. Until then, at most a FIN counts as read.
        if super::splicing::bytes_read(socket) <= 1 {
            let _ = socket.receive(&mut heard[..size], 0);
        }
        flow.stream.from(Side::Host).readable.set(true);
        self.host_connected(id);
    }

    /// Returns the size of the proxy's part once the tunnel is open.
    fn shake_hands(&mut self, id: u32, heard: &mut [u8]) -> Result<Option<usize>, (Errno, &'static str)> {
        const CUT: (Errno, &str) = (Errno::CONNREFUSED, "the proxy hung up; check its URL and its kind");
        let flow = &self.state.flows[id];
        let (socket, remote, half) = (flow.socket(Side::Host), flow.remote.get(), flow.stream.from(Side::Host));
        let name = flow.berth.name.get().checked_sub(1).map(|row| self.state.names[row].text());
        let target = match &name {
            Some(name) => Target::Name(name, remote.port()),
            None if stand_ins::contains(remote.ip()) => {
                return Err((Errno::HOSTUNREACH, "no name has this stand-in address"));
            }
            None => Target::Address(remote.address()),
        };
        let size = socket.receive(heard, libc::MSG_PEEK).unwrap_or(0);
        // The SYN counts as one.
        let written =
            usize::try_from(self.splicer(id).write_position(Side::Host).saturating_sub(1)).unwrap_or(usize::MAX);
        let proxy = self.guests[flow.guest_id()].settings.proxy.as_ref().ok_or(CUT)?;
        let kind = if proxy.kind == ProxyKind::Http { Kind::Http } else { Kind::Socks5 };
        let credentials = proxy.credentials.as_ref().map(|(user, password)| (user.as_str(), password.as_str()));
        let mut ours = Vec::new();
        match tunnel::step(kind, target, credentials, &heard[..size], &mut ours) {
            Outcome::Refused(why) => Err(explain(why)),
            Outcome::Open { consumed } if written == ours.len() => Ok(Some(consumed)),
            Outcome::Open { .. } => Err(explain(Why::NotAProxy)),
            Outcome::Waiting
                if kind == Kind::Socks5
                    && size == 0
                    && socket.tcp_info().is_ok_and(|info| u64::from(info.last_ack_ms) > GREETING_MS) =>
            {
                Err(explain(Why::NotAProxy))
            }
            Outcome::Waiting if half.hung_up.get() || half.broken.get() => Err(CUT),
            Outcome::Waiting => {
                match ours.get(written..).filter(|rest| !rest.is_empty()).map(|rest| socket.send(rest, 0)) {
                    None | Some(Ok(_) | Err(Errno::AGAIN)) => Ok(None),
                    Some(Err(_)) => Err(CUT),
                }
            }
        }
    }
}
