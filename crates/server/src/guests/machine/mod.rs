//! A virtual machine as a guest. The process that attached it takes its connection and keeps a
//! **pump** running: a confined child that carries frames between the machine and its link.
//!
//! A pump remembers nothing that its successor needs, so it is simply killed for every change.

mod memory;
mod packets;
mod port;
mod queue;
mod stream;
mod vhost;
mod virtio;

pub use netweir_flow::lan;

use super::command::describe;
use crate::{confinement, fixed};
use lan::Offer;
use netweir_control::protocol::MachineNews;
use netweir_sys::process::{self, Status};
use netweir_sys::signal::{self, Set};
use netweir_sys::spool::Spool;
use netweir_sys::{Errno, Fd, mapping, now};
use netweir_tree::{MILLISECOND, SECOND};
use port::{Port, Slate};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

/// A machine that has hung up may connect again for this long, and find its connections.
const GRACE: u64 = 10 * SECOND;
/// A machine must not keep the server busy with its news.
const NEWS_INTERVAL: u64 = 100 * MILLISECOND;
const BOOT_INTERVAL: u64 = 2 * SECOND;
/// Pumps that may die of their own fault for one connection.
const MOST_FAULTS: u32 = 3;

/// How a machine speaks on its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// QEMU's: each frame behind its length.
    Stream,
    VhostUser,
    /// User-Mode Linux's BESS transport: a frame a message.
    Packets,
}

/// Why a pump ends by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    HungUp = 10,
    BadLength,
    BadRing,
    Unconfined,
}

pub enum Event {
    Say(String),
    News(MachineNews),
    /// No more machines will come.
    Over,
}

enum Conversation {
    Stream(Spool, Spool),
    VhostUser(Box<vhost::Device>),
    Packets,
}

struct Connection {
    socket: OwnedFd,
    conversation: Conversation,
    faults: u32,
}

/// Ends the pump when it is dropped.
struct Pump {
    pid: i32,
    ended: OwnedFd,
}

impl Drop for Pump {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.ended, rustix::process::Signal::KILL);
        process::wait(self.pid, 0);
    }
}

/// Where machines come from.
pub enum Source {
    Listener { socket: OwnedFd, once: bool },
    Connected(OwnedFd),
}

pub struct Machine {
    dialect: Dialect,
    offer: Offer,
    sockets: Vec<OwnedFd>,
    listener: Option<OwnedFd>,
    once: bool,
    // Before the connection, whose memory it uses.
    pump: Option<Pump>,
    connection: Option<Connection>,
    slate: &'static Slate,
    bell: OwnedFd,
    events: Vec<Event>,
    /// What the server has been told, and when it may next be told of anything, and of a boot.
    told: MachineNews,
    quiet_until: [u64; 2],
    off_at: Option<u64>,
}

impl Machine {
    /// `sockets` are those of [`super::attached::Connected`].
    pub fn new(dialect: Dialect, source: Source, offer: Offer, sockets: Vec<OwnedFd>) -> Result<Machine, String> {
        let failed = |errno| format!("cannot serve a machine: {}; raise `ulimit -n`", describe(errno));
        let slate =
            mapping::create::<Slate>("weir-machine").and_then(|file| mapping::map(Fd::of(&file))).map_err(failed)?;
        let bell = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).map_err(failed)?;
        let (listener, pump, connection, events, told, quiet_until, off_at) = Default::default();
        let mut machine = Machine {
            dialect,
            offer,
            sockets,
            listener,
            once: true,
            pump,
            connection,
            slate,
            bell,
            events,
            told,
            quiet_until,
            off_at,
        };
        match source {
            Source::Listener { socket, once } => (machine.listener, machine.once) = (Some(socket), once),
            Source::Connected(socket) => machine.welcome(socket).map_err(failed)?,
        }
        Ok(machine)
    }

    /// What to wait for before [`Machine::tend`].
    pub fn sources(&self) -> Vec<Fd> {
        let socket = match &self.connection {
            Some(connection) => Some(&connection.socket).filter(|_| self.dialect == Dialect::VhostUser),
            None => self.listener.as_ref(),
        };
        let bell = (self.quiet_until[0] == 0).then_some(&self.bell);
        [socket, bell, self.pump.as_ref().map(|pump| &pump.ended)].into_iter().flatten().map(Fd::of).collect()
    }

    pub fn due(&self) -> Option<u64> {
        let boot = Some(self.quiet_until[1]).filter(|_| self.slate.booted.load(Relaxed) != 0);
        Some(self.quiet_until[0]).filter(|&time| time != 0).or(self.off_at.into_iter().chain(boot).min())
    }

    pub fn tend(&mut self) -> Vec<Event> {
        let is_ready = |fd: &OwnedFd| Fd::of(fd).poll(libc::POLLIN, 0) != 0;
        if let Some(pump) = self.pump.as_ref().filter(|pump| is_ready(&pump.ended)) {
            let status = process::wait(pump.pid, 0).map(|(_, status)| status);
            self.pump = None;
            self.pump_ended(status);
        }
        match &mut self.connection {
            Some(Connection { socket, conversation: Conversation::VhostUser(device), .. }) if is_ready(socket) => {
                self.pump = None;
                match device.obey(Fd::of(socket)) {
                    Ok(()) => self.start_pump(),
                    Err(why) => self.hang_up(why.as_deref()),
                }
            }
            Some(_) => {}
            None => {
                if let Some(Ok(socket)) = self.listener.as_ref().map(|it| accept_with(it, SocketFlags::CLOEXEC))
                    && let Err(errno) = self.welcome(socket)
                {
                    self.hang_up(Some(&describe(errno)));
                }
            }
        }
        self.gather_news();
        std::mem::take(&mut self.events)
    }

    fn welcome(&mut self, socket: OwnedFd) -> netweir_sys::Result<()> {
        let conversation = match self.dialect {
            Dialect::Stream => Conversation::Stream(Spool::new()?, Spool::new()?),
            Dialect::VhostUser => Conversation::VhostUser(Box::default()),
            Dialect::Packets => Conversation::Packets,
        };
        let _ = Fd::of(&socket).set(libc::SOL_SOCKET, libc::SO_SNDBUF, &(1i32 << 20));
        self.off_at = None;
        self.connection = Some(Connection { socket, conversation, faults: 0 });
        self.start_pump();
        Ok(())
    }

    fn hang_up(&mut self, why: Option<&str>) {
        (self.pump, self.connection) = (None, None);
        self.events.extend(why.map(|why| Event::Say(format!("dropped the machine's connection: {why}"))));
        self.off_at = Some(now() + GRACE);
        if self.once {
            self.quiet_until = [0; 2];
            self.gather_news();
            self.events.push(Event::Over);
        }
    }

    fn pump_ended(&mut self, status: Option<Status>) {
        let is = |stop: Stop| status == Some(Status::Exited(stop as i32));
        let Some(connection) = &mut self.connection else { return };
        connection.faults += u32::from(!matches!(status, Some(Status::Killed(libc::SIGKILL | libc::SIGTERM))));
        if is(Stop::HungUp) {
            self.hang_up(None);
        } else if is(Stop::BadLength) {
            self.hang_up(Some("it does not speak QEMU's stream protocol; for -netdev vhost-user, use --vhost-user"));
        } else if is(Stop::Unconfined) {
            self.hang_up(Some("its pump cannot confine itself; `weir doctor` may say why"));
        } else if is(Stop::BadRing) {
            connection.faults = 0;
            self.events.push(Event::Say(
                "the machine has corrupted its virtqueue, and has no network until it resets the device".into(),
            ));
        } else if connection.faults >= MOST_FAULTS {
            let cause = if self.dialect == Dialect::VhostUser {
                ", as it does if the machine's memory file shrinks"
            } else {
                ""
            };
            self.hang_up(Some(&format!("its pump keeps failing{cause}")));
        } else {
            self.start_pump();
        }
    }

    fn start_pump(&mut self) {
        let Some(Connection { socket, conversation, .. }) = &mut self.connection else { return };
        let mut kept: Vec<_> = self.sockets.iter().chain([&self.bell]).map(Fd::of).collect();
        match conversation {
            Conversation::VhostUser(device) if !device.is_ready() => return,
            Conversation::VhostUser(device) => kept.extend(device.descriptors()),
            _ => kept.push(Fd::of(socket)),
        }
        let (parent, sockets) = (std::process::id().cast_signed(), [kept[0], kept[1]]);
        let pid = process::fork(|| {
            crate::keeper::name_process("pump");
            // Signals for the whole group are the parent's to act on.
            Set::of(&[libc::SIGINT, libc::SIGHUP, libc::SIGQUIT, libc::SIGPIPE]).block_only();
            // Rust's own handlers would need calls that it may not make.
            [libc::SIGBUS, libc::SIGSEGV].into_iter().for_each(|number| signal::ignore(number, false));
            fixed::close_all_but(Fd(0), kept);
            let mut port = Port::new(sockets, &self.offer, self.slate, Fd::of(&self.bell));
            if !process::follow(parent, libc::SIGKILL) || confinement::enter(&confinement::PUMP).is_err() {
                return Stop::Unconfined as i32;
            }
            let Err(stop) = match conversation {
                Conversation::Stream(up, down) => stream::pump(&mut port, Fd::of(socket), up, down),
                Conversation::VhostUser(device) => virtio::pump(&mut port, device),
                Conversation::Packets => packets::pump(&mut port, Fd::of(socket)),
            };
            stop as i32
        });
        let watch = |pid| {
            let ended = Pid::from_raw(pid).ok_or(Errno::SRCH).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()));
            ended.map(|ended| Pump { pid, ended }).inspect_err(|_| signal::send(pid, libc::SIGKILL))
        };
        match pid.and_then(watch) {
            Ok(pump) => self.pump = Some(pump),
            Err(errno) => self.hang_up(Some(&format!("cannot start its pump: {}; raise `ulimit -u`", describe(errno)))),
        }
    }

    fn gather_news(&mut self) {
        let (slate, time) = (self.slate, now());
        if time < self.quiet_until[0] {
            return;
        }
        let _ = Fd::of(&self.bell).read(&mut [0; 8]);
        slate.rung.store(0, std::sync::atomic::Ordering::SeqCst);
        let off = self.off_at.take_if(|due| *due <= time).is_some();
        if off {
            slate.forget_machine();
        }
        let booted = time >= self.quiet_until[1] && slate.booted.swap(0, Relaxed) != 0;
        let (forged, malformed) = (slate.forged.load(Relaxed), slate.malformed.load(Relaxed));
        let news = MachineNews { address: slate.address(), forged, malformed, booted, off };
        if self.told.forged == 0 && forged > 0 {
            let source = slate.forgery.get().ip();
            self.events.push(Event::Say(format!(
                "dropping the machine's packets from {source}, which is not its address; have it use DHCP"
            )));
        }
        let is_new = news != self.told;
        self.events.extend(is_new.then_some(Event::News(news)));
        self.told = MachineNews { booted: false, off: false, ..news };
        self.quiet_until = [
            if is_new { time + NEWS_INTERVAL } else { 0 },
            if booted { time + BOOT_INTERVAL } else { self.quiet_until[1] },
        ];
    }
}
