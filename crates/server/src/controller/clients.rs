//! Connections to the control socket. None can make the controller wait.

use crate::fixed;
use netweir_control::protocol::LONGEST_REQUEST;
use netweir_sys::{Errno, Fd, Result};
use rustix::event::PollFlags;
use rustix::net::{SocketFlags, accept_with, sockopt};
use std::os::fd::OwnedFd;

/// For each kind of client. A further one takes the place of the one that has been idle longest.
const MOST_CLIENTS: usize = 32;

/// What a client may ask, by what the kernel says about it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rights {
    None,
    /// It is in the guest's network, and may only look.
    Guest,
    Owner,
}

struct Client {
    socket: OwnedFd,
    rights: Rights,
    input: Vec<u8>,
    output: Vec<u8>,
    sent: usize,
    last_active: u64,
}

pub struct Clients {
    all: Vec<Client>,
    host_network: u64,
    guest_network: u64,
}

impl Clients {
    pub fn new(guest_network: u64) -> Result<Clients> {
        rustix::io::ioctl_fionbio(fixed::CONTROL, true)?;
        Ok(Clients { all: Vec::new(), host_network: fixed::CONTROL.namespace()?, guest_network })
    }

    /// The listener, then each client.
    pub fn sources(&self) -> impl Iterator<Item = (Fd, PollFlags)> {
        let wanted = |client: &Client| {
            if client.output.is_empty() && !client.input.contains(&b'\n') { PollFlags::IN } else { PollFlags::OUT }
        };
        [(fixed::CONTROL, PollFlags::IN)]
            .into_iter()
            .chain(self.all.iter().map(move |client| (Fd::of(&client.socket), wanted(client))))
    }

    /// `ready` is in the order of [`Clients::sources`]. Each client gets one answer at most.
    pub fn serve(&mut self, ready: &[PollFlags], mut answer: impl FnMut(&[u8], Rights) -> Vec<u8>) {
        let mut flags = ready[1..].iter();
        self.all
            .retain_mut(|client| flags.next().is_some_and(PollFlags::is_empty) || client.serve(&mut answer).is_ok());
        if !ready[0].is_empty()
            && let Ok(socket) = accept_with(fixed::CONTROL, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)
        {
            self.admit(socket);
        }
    }

    fn admit(&mut self, socket: OwnedFd) {
        let same_user = sockopt::socket_peercred(&socket)
            .is_ok_and(|peer| peer.uid == rustix::process::geteuid() || peer.uid.is_root());
        // The accepted end of a Unix socket is made in the network namespace of the end that connects.
        let rights = match Fd::of(&socket).namespace() {
            Ok(network) if network == self.guest_network => Rights::Guest,
            Ok(network) if network == self.host_network && same_user => Rights::Owner,
            _ => Rights::None,
        };
        let alike = self.all.iter().enumerate().filter(|(_, client)| client.rights == rights);
        if alike.clone().count() >= MOST_CLIENTS
            && let Some((index, _)) = alike.min_by_key(|(_, client)| client.last_active)
        {
            self.all.remove(index);
        }
        self.all.push(Client {
            socket,
            rights,
            input: Vec::new(),
            output: Vec::new(),
            sent: 0,
            last_active: netweir_sys::now(),
        });
    }
}

impl Client {
    /// An error ends the connection.
    fn serve(&mut self, answer: &mut impl FnMut(&[u8], Rights) -> Vec<u8>) -> Result<()> {
        let socket = Fd::of(&self.socket);
        self.last_active = netweir_sys::now();
        if self.output.is_empty() && !self.input.contains(&b'\n') {
            let mut buffer = [0; 4096];
            match socket.receive(&mut buffer, 0) {
                Ok(0) if self.input.is_empty() => return Err(Errno::PIPE),
                // A last request may lack its newline.
                Ok(0) => self.input.push(b'\n'),
                Ok(size) => self.input.extend(&buffer[..size]),
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno),
            }
        }
        if self.output.is_empty() {
            let end = self.input.iter().position(|&byte| byte == b'\n');
            if end.unwrap_or(self.input.len()) > LONGEST_REQUEST {
                socket.send(&answer(&self.input, self.rights), 0)?;
                return Err(Errno::MSGSIZE);
            }
            if let Some(end) = end {
                let line: Vec<_> = self.input.drain(..=end).collect();
                let line = line.trim_ascii();
                if !line.is_empty() {
                    self.output = answer(line, self.rights);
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
