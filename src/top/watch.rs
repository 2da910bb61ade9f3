//! Asking the servers. Each has a thread, so that a silent one holds up neither the rest nor the keys.

use super::Event;
use netweir_control::protocol::{Changed, Flow, Guest, Request, Server, Vif, VifChange};
use netweir_control::{Client, Error, registry};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

pub struct Snapshot {
    /// When the VIFs' counters were read.
    pub time: Instant,
    /// False for one taken out of turn, after a change: rates over so short a time would jump.
    pub regular: bool,
    pub restarts: u32,
    pub guests: Vec<Guest>,
    pub vifs: Vec<Vif>,
    pub flows: Vec<Flow>,
}

pub enum News {
    Snapshot(Snapshot),
    /// Why there is no snapshot.
    Trouble(String),
    /// The answer to the oldest change. It follows a snapshot that shows the change.
    Answer(Result<Changed, String>),
    Gone,
}

pub struct Watchers {
    events: Sender<Event>,
    interval: Duration,
    next_search: Option<Instant>,
    orders: HashMap<PathBuf, Sender<VifChange>>,
}

impl Watchers {
    pub fn new(events: Sender<Event>, interval: Duration) -> Watchers {
        Watchers { events, interval, next_search: None, orders: HashMap::new() }
    }

    /// Starts to watch new servers if it is time to, and gives the next such time.
    pub fn search(&mut self, now: Instant) -> std::io::Result<Instant> {
        if let Some(next) = self.next_search.filter(|next| *next > now) {
            return Ok(next);
        }
        for socket in registry::selected().map_or_else(registry::sockets, |socket| vec![socket]) {
            if !self.orders.contains_key(&socket) {
                let (sender, orders) = mpsc::channel();
                self.orders.insert(socket.clone(), sender);
                let (events, interval) = (self.events.clone(), self.interval);
                std::thread::Builder::new().spawn(move || {
                    let tell = |news| drop(events.send(Event::Server(socket.clone(), news)));
                    watch(&socket, interval, &orders, tell);
                    tell(News::Gone);
                })?;
            }
        }
        Ok(*self.next_search.insert(now + self.interval.min(Duration::from_secs(1))))
    }

    pub fn forget(&mut self, socket: &Path) {
        self.orders.remove(socket);
    }

    pub fn order(&self, socket: &Path, change: VifChange) {
        // If the thread has ended, the news of that is on its way.
        if let Some(orders) = self.orders.get(socket) {
            let _ = orders.send(change);
        }
    }
}

/// Returns when the server has gone.
fn watch(socket: &Path, interval: Duration, orders: &Receiver<VifChange>, tell: impl Fn(News)) {
    let Ok(client) = Client::open(socket) else { return };
    let mut name = String::new();
    let mut due = Instant::now();
    // The second reading comes early, since there are no rates before it.
    let mut pause = interval.min(Duration::from_millis(250));
    loop {
        let first = match orders.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        let apply = |change: VifChange| {
            // A private server lists its VIFs as `NAME:/a`.
            let path = change.path.strip_prefix(&format!("{name}:")).unwrap_or(&change.path).into();
            client.ask(Request::SetVif(VifChange { path, ..change })).map_err(|error| error.to_string())
        };
        let answers: Vec<_> = first.into_iter().chain(orders.try_iter()).map(apply).collect();
        let start = Instant::now();
        let regular = start >= due;
        let snapshot = snapshot(&client, regular, &mut name);
        if regular {
            // However large the tree, the server spends at most half of its time on us.
            let effort = if snapshot.is_ok() { start.elapsed() } else { Duration::ZERO };
            due = start + std::mem::replace(&mut pause, interval).max(effort * 2);
        }
        match snapshot {
            Ok(snapshot) => tell(News::Snapshot(snapshot)),
            Err(Error::Gone) => return,
            Err(error) => tell(News::Trouble(error.to_string())),
        }
        answers.into_iter().for_each(|answer| tell(News::Answer(answer)));
    }
}

fn snapshot(client: &Client, regular: bool, server_name: &mut String) -> Result<Snapshot, Error> {
    let Server { name, restarts, guests, .. } = match client.ask(Request::Status) {
        // From inside a guest, the other servers are none of our business.
        Err(Error::Refused(_)) => return Err(Error::Gone),
        other => other?,
    };
    *server_name = name;
    let time = Instant::now();
    let vifs = client.ask(Request::Vifs { path: None })?;
    let flows = client.ask(Request::Flows { path: None })?;
    Ok(Snapshot { time, regular, restarts, guests, vifs, flows })
}
