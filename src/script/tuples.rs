//! Tuples: under one name, each script has one value of its own and sees those of the others.
//!
//! A script only ever reads and writes this copy. Alone, that is all there is; with etcd, threads keep it in step.

use super::etcd::{self, Endpoints};
use netweir_server::guests::command::describe;
use netweir_sys::Fd;
use rustix::event::{EventfdFlags, eventfd};
use serde::Deserialize;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const MOST_TUPLES: usize = 64;
pub const MOST_MEMBERS: usize = 16384;
pub const LONGEST_VALUE: usize = 4096;
/// For the first reading of a tuple, and for leaving.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// JSON, or null to leave the tuple.
    Set(Option<String>),
    Get(String),
    Entries,
    Size,
    First,
    Connected,
    Revision,
    Written,
}

pub struct Entry {
    /// JSON.
    pub value: String,
    /// The revision at which its member joined.
    pub joined: i64,
}

#[derive(Default)]
pub struct Tuple {
    pub own: Option<String>,
    /// Counts the changes of `own`.
    pub edition: u64,
    /// The edition that the store has, and its revision there.
    pub stored: (u64, i64),
    /// What the store was last seen to have, and at which revision.
    pub entries: BTreeMap<String, Entry>,
    pub revision: i64,
    /// The script has looked at it. Until then its changes are not fetched.
    pub is_read: bool,
    /// The entries follow the store.
    pub is_current: bool,
}

#[derive(Default)]
pub struct Board {
    pub tuples: BTreeMap<String, Tuple>,
    /// The script has yet to hear of these.
    pub changed: BTreeSet<String>,
    /// Grows whenever the store is lost, so that what was on its way from there is ignored.
    pub epoch: u64,
    /// After this, the renewal of our lease is overdue.
    pub trusted_until: Option<Instant>,
    pub is_leaving: bool,
    pub has_left: bool,
}

pub struct Shared {
    pub member: String,
    board: Mutex<Board>,
    pub stirred: Condvar,
    /// Wakes the script.
    bell: OwnedFd,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until the board is `done`, or the time is up.
    pub fn wait(&self, time: Duration, done: impl Fn(&Board) -> bool) -> MutexGuard<'_, Board> {
        self.stirred
            .wait_timeout_while(self.lock(), time, |board| !done(board))
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }

    pub fn announce(&self, board: &mut Board, name: &str) {
        if board.changed.insert(name.into()) {
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}

pub struct Tuples {
    shared: Arc<Shared>,
    is_alone: bool,
}

pub fn name(text: &str) -> Result<String, String> {
    let refusal = || format!("{text:?} is no name; use up to 64 letters, digits or any of ._+-@");
    netweir_control::is_name(text).then(|| text.into()).ok_or_else(refusal)
}

fn unique_name() -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let host: String = host.chars().filter(|&c| netweir_control::is_name_character(c)).take(48).collect();
    format!("{host}-{:08x}", RandomState::new().hash_one(()) >> 32)
}

impl Tuple {
    /// Each member and its value, oldest first. The script's own is always the latest.
    fn view<'a>(&'a self, own: &'a str) -> impl Iterator<Item = (i64, &'a str, &'a str)> {
        let others = self.entries.iter().filter(move |(member, _)| *member != own);
        let joined = self.entries.get(own).map_or(i64::MAX, |entry| entry.joined);
        let others = others.map(|(member, entry)| (entry.joined, member.as_str(), entry.value.as_str()));
        others.chain(self.own.as_deref().map(|value| (joined, own, value)))
    }
}

impl Tuples {
    /// `etcd` comes with the length of the lease.
    pub fn open(member: Option<String>, etcd: Option<(Endpoints, Duration)>) -> Result<Tuples, String> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(describe)?;
        let member = member.unwrap_or_else(unique_name);
        let shared = Arc::new(Shared { member, board: Mutex::default(), stirred: Condvar::new(), bell });
        let is_alone =
            etcd.map(|(endpoints, lease)| etcd::join(Arc::clone(&shared), endpoints, lease)).transpose()?.is_none();
        Ok(Tuples { shared, is_alone })
    }

    pub fn member(&self) -> &str {
        &self.shared.member
    }

    pub fn bell(&self) -> Fd {
        Fd::of(&self.shared.bell)
    }

    pub fn changed(&self) -> BTreeSet<String> {
        let _ = self.bell().read(&mut [0; 8]);
        std::mem::take(&mut self.shared.lock().changed)
    }

    /// So that the others need not wait for the lease to end.
    pub fn leave(&self) {
        self.shared.lock().is_leaving = true;
        self.shared.stirred.notify_all();
        drop(self.shared.wait(PATIENCE, |board| self.is_alone || board.has_left));
    }

    fn set(&self, board: &mut Board, name: &str, value: Option<String>) -> Result<(), String> {
        if value.as_ref().is_some_and(|value| value.len() > LONGEST_VALUE) {
            return Err(format!("a tuple's value may have {LONGEST_VALUE} bytes as JSON; share less"));
        }
        let Some(tuple) = board.tuples.get_mut(name).filter(|tuple| tuple.own != value) else { return Ok(()) };
        (tuple.own, tuple.edition) = (value, tuple.edition + 1);
        if self.is_alone {
            tuple.revision += 1;
            tuple.stored = (tuple.edition, tuple.revision);
        }
        self.shared.announce(board, name);
        self.shared.stirred.notify_all();
        Ok(())
    }

    /// Answers in JSON.
    pub fn call(&self, name: &str, call: Call) -> Result<String, String> {
        let (mut board, own) = (self.shared.lock(), self.member());
        if !board.tuples.contains_key(name) && board.tuples.len() == MOST_TUPLES {
            return Err(format!("a script may have {MOST_TUPLES} tuples; put several things in one value"));
        }
        let tuple = board.tuples.entry(self::name(name)?).or_default();
        let is_about_others =
            !matches!(&call, Call::Set(_) | Call::Written) && !matches!(&call, Call::Get(it) if it == own);
        if is_about_others && !std::mem::replace(&mut tuple.is_read, true) && !self.is_alone {
            drop(board);
            self.shared.stirred.notify_all();
            board = self.shared.wait(PATIENCE, |board| board.tuples[name].is_current);
        }
        let tuple = &board.tuples[name];
        Ok(match call {
            Call::Set(value) => self.set(&mut board, name, value).map(|()| "null")?.into(),
            // In an array, since null is a value too.
            Call::Get(member) => format!("[{}]", tuple.view(own).find(|it| it.1 == member).map_or("", |it| it.2)),
            Call::Entries => {
                let mut all: Vec<_> = tuple.view(own).collect();
                all.sort_unstable();
                format!(
                    "[{}]",
                    all.iter().map(|it| format!("[{},{}]", json!(it.1), it.2)).collect::<Vec<_>>().join(",")
                )
            }
            Call::Size => tuple.view(own).count().to_string(),
            Call::First => json!(tuple.view(own).min().map(|it| it.1)).to_string(),
            Call::Connected => (self.is_alone || tuple.is_current).to_string(),
            Call::Revision => tuple.revision.to_string(),
            Call::Written => json!((tuple.stored.0 == tuple.edition).then_some(tuple.stored.1)).to_string(),
        })
    }
}
