//! The worker does all packet work, in one loop that never blocks on a socket.
//!
//! It may die at any instruction. What must survive is in [`State`] or the kernel; every
//! field of [`Worker`] is a cache that `recovery` builds again.

mod confinement;
mod conversations;
mod datagrams_down;
mod datagrams_up;
mod doors;
mod flows;
mod inbound;
mod keepalive;
mod ledger;
mod mappings;
mod meter;
mod obey;
mod outbound;
mod pipes;
mod ports;
mod published;
mod recovery;
mod shaping;
mod signals;
mod sleep;
mod splicing;
mod streams;
mod supply;
mod timers;
mod token;
mod twins;

use crate::fixed;
use crate::keeper::Shared;
use crate::roster::Roster;
use crate::state::{Layer, State};
use crate::uplinks::{Pacing, Sockets};
use netweir_control::{Remedy, Settings};
use netweir_flow::commit;
use netweir_flow::reassembly::Reassembly;
use netweir_flow::refusals::Refusals;
use netweir_sys::datagram::Inbox;
use netweir_sys::epoll::{self, Epoll, Event};
use netweir_tree::Direction;
use netweir_wire::{Device, Ip, build};
use token::Token;

pub use confinement::has_landlock;

const EPOLL: Epoll = Epoll(fixed::EPOLL);

/// Which optimisations are in use: see [`Remedy`].
#[derive(Clone, Copy)]
struct Remedies {
    quiet: bool,
    batch: bool,
    /// Whether frames for the guest may stand for several datagrams.
    segments: bool,
    cache: bool,
    splice: bool,
    template: bool,
}

/// Things that the user is told once.
#[derive(Clone, Copy)]
enum Notice {
    Quota,
    Ping,
}

struct Worker {
    state: &'static State,
    roster: &'static Roster,
    settings: Settings,
    remedies: Remedies,
    uplink: Sockets,
    pacing: Pacing,
    /// When this turn of the loop began.
    now: u64,
    meter: meter::Meter,
    sleep: sleep::Sleep,
    timers: timers::Timers,
    lanes: [shaping::Lane; 2],
    supply: supply::Supply,
    pipes: pipes::Pipes,
    flows: flows::Flows,
    doors: doors::Doors,
    ports: ports::Ports,
    conversations: conversations::Conversations,
    ledger: ledger::Ledger,
    inbox: Inbox,
    reassembly: Reassembly,
    refusals: Refusals,
    /// Numbers the datagrams that we fragment.
    fragment_id: u32,
    /// `weir run` is no longer there to ask for a report.
    alone: bool,
    /// Events are fresh from here on, not replayed.
    recovered: bool,
}

pub fn run(shared: Shared) -> Result<(), String> {
    let mut worker = Worker::new(shared, fixed::settings()?);
    confinement::enter()?;
    worker.recover();
    worker.serve();
    Ok(())
}

impl Worker {
    fn new(Shared { state, roster, .. }: Shared, settings: Settings) -> Worker {
        let lanes = Direction::BOTH.map(|direction| shaping::Lane::new(state, direction));
        let now = netweir_sys::now();
        Worker {
            state,
            roster,
            remedies: Remedies {
                quiet: settings.uses(Remedy::Quiet),
                batch: settings.uses(Remedy::Batch),
                segments: crate::guests::segments_datagrams(&settings),
                cache: settings.uses(Remedy::Cache),
                splice: settings.uses(Remedy::Splice),
                template: settings.uses(Remedy::Template),
            },
            uplink: Sockets::new(&settings),
            pacing: Pacing { up: lanes[Direction::Up].path.rate(), down: lanes[Direction::Down].path.rate() },
            now,
            meter: meter::Meter::new(&state.counters),
            sleep: sleep::Sleep::new(settings.uses(Remedy::Poll), settings.uses(Remedy::Quiet)),
            timers: timers::Timers::default(),
            lanes,
            supply: supply::Supply::new(state, roster),
            pipes: pipes::Pipes::new(state),
            flows: flows::Flows::new(state),
            doors: doors::Doors::new(state),
            ports: ports::Ports::new(state),
            conversations: conversations::Conversations::new(state),
            ledger: ledger::Ledger::new(state),
            inbox: Inbox::default(),
            reassembly: Reassembly::default(),
            refusals: Refusals::default(),
            fragment_id: u32::try_from(now >> 10 & 0xffff_ffff).unwrap_or(0),
            alone: false,
            recovered: false,
            settings,
        }
    }

    /// Returns when there is nothing left to serve.
    fn serve(&mut self) {
        let events = &self.state.journal.events;
        loop {
            self.run_timers();
            let next_turn = self.serve_turns();
            commit(&self.state.journal.flow, 0);
            if self.state.guest_gone.get() && self.flows.live() == 0 && self.lanes[Direction::Up].backlog.is_empty() {
                self.state.drained.set(true);
                if self.alone {
                    return;
                }
            }
            let deadline = next_turn.into_iter().chain(self.timers.next()).min();
            let count;
            (count, self.now) = self.sleep.wait(events, deadline, self.roster, &mut self.meter);
            for event in &events[..count] {
                self.dispatch(event.get());
            }
        }
    }

    fn dispatch(&mut self, event: Event) {
        commit(&self.state.journal.flow, 0);
        match Token::unpack(event.token) {
            Some(Token::Stream { flow, generation, side }) => self.stream_event(flow, generation, side, event.flags),
            Some(Token::Door(door)) => self.accept_at_door(door),
            Some(Token::Port(port)) => self.port_event(port, event.flags),
            Some(Token::Signals(device)) => self.read_signals(device),
            Some(Token::Datagrams(device)) => drop(self.read_frames(device)),
            Some(Token::Orders) => self.obey(),
            Some(Token::Watcher) => self.close_watched(),
            Some(Token::Launcher) => self.alone |= event.flags & epoll::HANGUP != 0,
            None => {}
        }
    }

    /// Sends one TCP, UDP or ICMP message on a packet socket.
    fn inject(&mut self, socket: netweir_sys::Fd, device: Device, ip: &Ip, message: Vec<u8>) {
        self.fragment_id = self.fragment_id.wrapping_add(1);
        self.meter.enter(Layer::Guest);
        for frame in build::frames(device, ip, message, self.fragment_id) {
            let _ = socket.send(&frame, 0);
            self.meter.frames(1, frame.len());
        }
        self.meter.enter(Layer::Flow);
    }

    fn send_to_guest(&mut self, device: Device, ip: &Ip, message: Vec<u8>) {
        self.inject(datagram_socket(device), device, ip, message);
    }

    fn tell_once(&self, notice: Notice, message: &str) {
        let (told, bit) = (self.state.told.get(), 1 << notice as u16);
        if told & bit == 0 {
            self.state.told.set(told | bit);
            self.roster.tell(message);
        }
    }
}

fn datagram_socket(device: Device) -> netweir_sys::Fd {
    match device {
        Device::Link => fixed::LINK_DATAGRAMS,
        Device::Loopback => fixed::LOOPBACK_DATAGRAMS,
    }
}
