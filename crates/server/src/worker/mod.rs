//! The worker does all packet work, in one loop that never blocks on a socket.
//!
//! It may die at any instruction. What must survive is in [`State`] or the kernel; every
//! field of [`Worker`] is a cache that `recovery` builds again.

mod aliases;
mod attached;
mod conversations;
mod datagrams_down;
mod datagrams_up;
mod detour;
mod diversions;
mod doors;
mod flows;
mod gates;
mod giving_way;
mod guests;
mod held;
mod inbound;
mod injection;
mod internal;
mod keepalive;
mod ledger;
mod lookups;
mod mappings;
mod meter;
mod names;
mod neighbours;
mod notes;
mod obey;
mod outbound;
mod outlets;
mod parcels;
mod parking;
mod pipes;
mod plugins;
mod ports;
mod published;
mod reading;
mod recovery;
mod rules;
mod screening;
mod shaping;
mod signals;
mod sleep;
mod splicing;
mod streams;
mod supply;
mod terms;
mod timers;
mod token;
mod tunnels;
mod twins;
mod watch;

pub use internal::ends;

use crate::guards::Store;
use crate::keeper::Shared;
use crate::policy::Policies;
use crate::roster::Roster;
use crate::scheduling::Scheduling;
use crate::state::{GuestId, Handle, Layer, State};
use crate::{confinement, fixed};
use netweir_control::{Remedy, ServerSettings};
use netweir_flow::commit;
use netweir_sys::datagram::Inbox;
use netweir_sys::epoll::{self, Epoll, Event};
use netweir_tree::{Direction, Scheduler};
use netweir_wire::{Device, Ip, build};
use token::Token;
use watch::Tag;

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
    policies: &'static Policies,
    roster: &'static Roster,
    settings: ServerSettings,
    remedies: Remedies,
    /// When this turn of the loop began.
    now: u64,
    meter: meter::Meter,
    sleep: sleep::Sleep,
    timers: timers::Timers,
    /// How many of the policy's changes we have followed.
    followed: u64,
    tree: [Scheduler<'static, shaping::Waiter>; 2],
    parcels: parcels::Parcels,
    giving_way: giving_way::GivingWay,
    guests: guests::Guests,
    supply: supply::Supply,
    pipes: pipes::Pipes,
    flows: flows::Flows,
    doors: doors::Doors,
    ports: ports::Ports,
    conversations: conversations::Conversations,
    ledger: ledger::Ledger,
    names: names::Names,
    notes: notes::Notes,
    watch: watch::Watch,
    outlets: outlets::Outlets,
    plugins: plugins::Plugins,
    lately: gates::Lately,
    /// Conversations to be forgotten at the end of the turn.
    refused: Vec<crate::orders::FlowRef>,
    inbox: Inbox,
    /// For the bytes of a stream that we peek at.
    window: Vec<u8>,
    /// Numbers the datagrams that we fragment.
    fragment_id: u32,
    /// The process that started the server is no longer there to bring a guest.
    alone: bool,
    stopped: bool,
    /// The controller is to be woken before we sleep.
    news: bool,
    /// Events are fresh from here on, not replayed.
    recovered: bool,
}

pub fn run(shared: Shared) -> Result<(), String> {
    let wanted = Scheduling::of(shared.policies.services().map(|(_, terms)| terms));
    let mut worker = Worker::new(shared, fixed::settings()?, Store::open()?);
    if let Err(why) = wanted.give(Scheduling::default(), 0) {
        shared.roster.log.write(&why);
    }
    confinement::enter(&confinement::WORKER)?;
    worker.recover();
    worker.serve();
    Ok(())
}

impl Worker {
    fn new(Shared { state, policies, roster, .. }: Shared, settings: ServerSettings, store: Store) -> Worker {
        let now = netweir_sys::now();
        Worker {
            state,
            policies,
            roster,
            remedies: Remedies {
                quiet: settings.uses(Remedy::Quiet),
                batch: settings.uses(Remedy::Batch),
                segments: crate::guests::segments_datagrams(settings.uses(Remedy::Batch)),
                cache: settings.uses(Remedy::Cache),
                splice: settings.uses(Remedy::Splice),
                template: settings.uses(Remedy::Template),
            },
            now,
            meter: meter::Meter::new(&state.counters),
            sleep: sleep::Sleep::new(settings.uses(Remedy::Poll), settings.uses(Remedy::Quiet)),
            timers: timers::Timers::default(),
            followed: 0,
            tree: Direction::BOTH.map(|direction| Scheduler::new(&state.vifs, direction)),
            parcels: parcels::Parcels::default(),
            giving_way: giving_way::GivingWay::default(),
            guests: guests::Guests::new(state, policies),
            supply: supply::Supply::new(state, roster),
            pipes: pipes::Pipes::new(state),
            flows: flows::Flows::new(state),
            doors: doors::Doors::new(state),
            ports: ports::Ports::new(state),
            conversations: conversations::Conversations::new(state),
            ledger: ledger::Ledger::new(state),
            names: names::Names::new(state),
            notes: notes::Notes::new(state),
            watch: watch::Watch::new(store),
            outlets: outlets::map_all(state),
            plugins: plugins::Plugins::default(),
            lately: gates::Lately::default(),
            refused: Vec::new(),
            window: Vec::new(),
            inbox: Inbox::default(),
            fragment_id: u32::try_from(now >> 10 & 0xffff_ffff).unwrap_or(0),
            alone: false,
            stopped: false,
            news: true,
            recovered: false,
            settings,
        }
    }

    /// Returns when there is nothing left to serve.
    fn serve(&mut self) {
        let events = &self.state.journal.events;
        loop {
            self.run_timers();
            self.serve_plugins();
            self.deliver_parcels();
            let next_turn = self.serve_turns();
            commit(&self.state.journal.flow, 0);
            self.end_refused_conversations();
            self.wake_clients(true);
            self.dismiss_guests();
            if self.stopped || (self.alone && !self.settings.shared && self.guests.count() == 0) {
                return;
            }
            if std::mem::take(&mut self.news) {
                fixed::ring(fixed::CONTROLLER_BELL);
            }
            let plugins = self.plugins.is_awake().then_some(self.now);
            let deadline =
                [next_turn, plugins, self.timers.next(), self.parcels.alarm(self.now)].into_iter().flatten().min();
            let count;
            (count, self.now) = self.sleep.wait(events, deadline, self.roster, &mut self.meter);
            self.follow_policy();
            for event in &events[..count] {
                self.dispatch(event.get());
            }
        }
    }

    fn dispatch(&mut self, event: Event) {
        commit(&self.state.journal.flow, 0);
        let hung_up = event.flags & epoll::HANGUP != 0;
        match Token::unpack(event.token) {
            Some(Token::Stream { flow, generation, side }) => self.stream_event(flow, generation, side, event.flags),
            Some(Token::Door(door)) => self.accept_at_door(door),
            Some(Token::Port(port)) => self.port_event(port, event.flags),
            Some(Token::Signals(guest, device)) => self.read_signals(guest, device),
            Some(Token::Datagrams(guest, device)) => drop(self.read_frames(guest, device)),
            Some(Token::Tap(guest, tap)) => drop(self.read_tap(guest, tap)),
            Some(Token::Notices(guest)) => self.guests[guest].alone |= hung_up,
            Some(Token::Outlet(row)) => self.outlet_event(row, event.flags),
            Some(Token::Orders) => self.obey(),
            Some(Token::Watcher) => self.close_watched(),
            Some(Token::Launcher) => self.alone |= hung_up,
            Some(Token::Service { row, connection }) => self.service_event(row, connection, event.flags),
            // Being edge-triggered, it needs no reading.
            Some(Token::Bell) => self.hear_bell(),
            None => {}
        }
    }

    /// The largest packet that we make for a guest.
    fn mtu(&self, guest: GuestId, device: Device) -> usize {
        let link = self.guests[guest].settings.link.as_ref().filter(|_| device == Device::Link);
        link.map_or(device.mtu(), |link| device.mtu().min(link.mtu.into()))
    }

    /// Sends one TCP, UDP or ICMP message on a packet socket.
    fn inject(&mut self, guest: GuestId, exit: Handle, device: Device, ip: &Ip, message: Vec<u8>) {
        let socket = self.state.guest(guest).fd(exit);
        self.fragment_id = self.fragment_id.wrapping_add(1);
        self.meter.enter(Layer::Guest);
        for mut frame in build::frames_within(self.mtu(guest, device), device, ip, message, self.fragment_id) {
            if let Some(mac) = self.mac(guest, device) {
                build::readdress(&mut frame, mac);
            }
            let _ = socket.send(&frame, libc::MSG_DONTWAIT);
            self.meter.frames(1, frame.len());
        }
        self.meter.enter(Layer::Flow);
    }

    /// For a message of our own.
    fn send_to_guest(&mut self, tag: Tag, device: Device, ip: &Ip, message: Vec<u8>) {
        let (tag, device) = self.addressee(tag, device, ip.destination);
        self.capture_down(tag, || build::whole(ip, message.clone()));
        self.inject(tag.guest, Handle::datagrams(device), device, ip, message);
    }

    fn tell(&self, guest: GuestId, message: &str) {
        self.roster.tell(self.state.guest(guest).fd(Handle::Notices), message);
    }

    fn tell_once(&self, guest: GuestId, notice: Notice, message: &str) {
        let (told, bit) = (&self.state.guest(guest).told, 1 << notice as u16);
        if told.replace(told.get() | bit) & bit == 0 {
            self.tell(guest, message);
        }
    }
}
