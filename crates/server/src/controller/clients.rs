//! Connections to the control socket. None can make the controller wait.

use crate::fixed;
use netweir_control::protocol::LONGEST_REQUEST;
use netweir_sys::{Errno, Fd, Result, passing};
use rustix::event::PollFlags;
use rustix::net::{SocketFlags, accept_with};
use std::os::fd::OwnedFd;

/// For each guest and each user. A further one takes the place of the one that has been idle longest.
const MOST_ALIKE: usize = 32;
const MOST_CLIENTS: usize = 256;
/// Unanswered requests and unread answers together. Beyond it, the client with most is dropped.
const MOST_BUFFERED: usize = 8 * LONGEST_REQUEST;

/// Answers a request and takes its descriptors, or gives `None` if it is to be asked again later.
pub trait Answer: FnMut(&[u8], Peer, &mut Vec<OwnedFd>) -> Option<Vec<u8>> {}

impl<T: FnMut(&[u8], Peer, &mut Vec<OwnedFd>) -> Option<Vec<u8>>> Answer for T {}

/// What the kernel says about a client.
#[derive(Clone, Copy)]
pub struct Peer {
    /// The cookie of its network namespace.
    pub network: u64,
    pub pid: i32,
    pub user: u32,
    pub group: u32,
}

struct Client {
    socket: OwnedFd,
    peer: Peer,
    input: Vec<u8>,
    /// Where the first request in `input` ends, if it is whole.
    end: Option<usize>,
    /// Those that came with it.
    fds: Vec<OwnedFd>,
    output: Vec<u8>,
    sent: usize,
    last_active: u64,
    /// Its first request has been put aside.
    waits: bool,
}

pub struct Clients {
    all: Vec<Client>,
    buffer: Vec<u8>,
}

impl Clients {
    pub fn new() -> Result<Clients> {
        rustix::io::ioctl_fionbio(fixed::CONTROL, true)?;
        Ok(Clients { all: Vec::new(), buffer: vec![0; 64 << 10] })
    }

    /// The listener, then each client.
    pub fn sources(&self) -> impl Iterator<Item = (Fd, PollFlags)> {
        let wanted = |client: &Client| match client.waits {
            true => PollFlags::empty(),
            false if client.is_reading() => PollFlags::IN,
            false => PollFlags::OUT,
        };
        let clients = self.all.iter().map(move |client| (Fd::of(&client.socket), wanted(client)));
        [(fixed::CONTROL, PollFlags::IN)].into_iter().chain(clients)
    }

    /// `ready` is in the order of [`Clients::sources`]. Each client gets one answer at most.
    /// With `again`, requests that were put aside are asked again.
    pub fn serve(&mut self, ready: &[PollFlags], again: bool, mut answer: impl Answer) {
        let (mut flags, buffer) = (ready[1..].iter(), &mut self.buffer);
        self.all.retain_mut(|client| {
            match (flags.next().is_some_and(PollFlags::is_empty), client.waits) {
                // It has hung up.
                (false, true) => false,
                (true, waits) if !(waits && again) => true,
                _ => client.serve(buffer, &mut answer).is_ok(),
            }
        });
        let size = |client: &Client| client.input.len() + client.output.len();
        if self.all.iter().map(size).sum::<usize>() > MOST_BUFFERED
            && let Some(index) = (0..self.all.len()).max_by_key(|&index| size(&self.all[index]))
        {
            self.all.remove(index);
        }
        if !ready[0].is_empty()
            && let Ok(socket) = accept_with(fixed::CONTROL, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)
        {
            let _ = self.admit(socket);
        }
    }

    fn admit(&mut self, socket: OwnedFd) -> Result<()> {
        let [pid, user, group]: [u32; 3] = Fd::of(&socket).get(libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        // The accepted end of a Unix socket is made in the network namespace of the end that connects.
        let peer = Peer { network: Fd::of(&socket).namespace()?, pid: pid.cast_signed(), user, group };
        let alike = |one: Peer, other: Peer| (one.network, one.user) == (other.network, other.user);
        let count = |same: &dyn Fn(Peer) -> bool| self.all.iter().filter(|client| same(client.peer)).count();
        let idlest = |same: &dyn Fn(Peer) -> bool| {
            (0..self.all.len())
                .filter(|&index| same(self.all[index].peer))
                .min_by_key(|&index| self.all[index].last_active)
        };
        let victim = if count(&|other| alike(peer, other)) >= MOST_ALIKE {
            idlest(&|other| alike(peer, other))
        } else if self.all.len() >= MOST_CLIENTS {
            let users = self.all.iter().map(|client| client.peer.user);
            let greediest = users.max_by_key(|&user| count(&|other| other.user == user));
            idlest(&|other| Some(other.user) == greediest)
        } else {
            None
        };
        victim.map(|index| self.all.remove(index));
        let (input, fds, output) = Default::default();
        self.all.push(Client {
            socket,
            peer,
            input,
            end: None,
            fds,
            output,
            sent: 0,
            last_active: netweir_sys::now(),
            waits: false,
        });
        Ok(())
    }
}

impl Client {
    fn is_reading(&self) -> bool {
        self.output.is_empty() && self.end.is_none()
    }

    fn find_end(&mut self, from: usize) {
        self.end = self.input[from..].iter().position(|&byte| byte == b'\n').map(|at| from + at);
    }

    /// An error ends the connection.
    fn serve(&mut self, buffer: &mut [u8], answer: &mut impl Answer) -> Result<()> {
        let socket = Fd::of(&self.socket);
        self.last_active = netweir_sys::now();
        if self.is_reading() {
            let before = self.input.len();
            match passing::receive(socket, buffer) {
                Ok((0, _)) if self.input.is_empty() => return Err(Errno::PIPE),
                // A last request may lack its newline.
                Ok((0, _)) => self.input.push(b'\n'),
                Ok((size, fds)) => {
                    self.input.extend(&buffer[..size]);
                    if !fds.is_empty() {
                        self.fds = fds;
                    }
                }
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno),
            }
            self.find_end(before);
        }
        if self.output.is_empty() {
            if self.end.unwrap_or(self.input.len()) > LONGEST_REQUEST {
                socket.send(&answer(&self.input, self.peer, &mut Vec::new()).unwrap_or_default(), 0)?;
                return Err(Errno::MSGSIZE);
            }
            if let Some(end) = self.end {
                let line = self.input[..end].trim_ascii();
                let answered = if line.is_empty() { Some(Vec::new()) } else { answer(line, self.peer, &mut self.fds) };
                self.waits = answered.is_none();
                if let Some(output) = answered {
                    (self.output, self.input) = (output, self.input.split_off(end + 1));
                    self.find_end(0);
                }
            }
        }
        while self.sent < self.output.len() {
            match socket.send(&self.output[self.sent..], 0) {
                Err(Errno::AGAIN) => return Ok(()),
                result => self.sent += result?,
            }
        }
        (self.output, self.sent) = (Vec::new(), 0);
        Ok(())
    }
}
