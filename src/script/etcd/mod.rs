//! Keeping a script's tuples in step with etcd.
//!
//! A value is the key `/netweir/1/TUPLE/MEMBER`, held by the script's lease, so it goes when the script dies.
//! One thread keeps the lease and writes; one for each tuple that is read watches it. While etcd is out of
//! reach, the script's copy stays as it was.

mod gateway;

pub use gateway::{Endpoints, endpoints};

use super::tuples::{Board, Entry, LONGEST_VALUE, MOST_MEMBERS, Shared, Tuple};
use crate::output;
use gateway::{Gateway, decode, encode, number};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The number is the version of what we store.
const PREFIX: &str = "/netweir/1";
const RETRY: Duration = Duration::from_millis(500);

struct Keeper {
    shared: Arc<Shared>,
    gateway: Arc<Gateway>,
    length: Duration,
    lease: Value,
    renewal: Instant,
    /// No watch starts before this.
    calm: Instant,
    watched: BTreeSet<String>,
}

/// Fails if no endpoint answers now.
pub fn join(shared: Arc<Shared>, endpoints: Endpoints, length: Duration) -> Result<(), String> {
    let (gateway, now) = (Arc::new(Gateway::new(endpoints, (length / 2).max(Duration::from_secs(2)))?), Instant::now());
    let mut keeper =
        Keeper { shared, gateway, length, lease: Value::Null, renewal: now, calm: now, watched: BTreeSet::new() };
    for left in (0..keeper.gateway.count()).rev() {
        match keeper.take_a_lease() {
            Ok(()) => break,
            Err(why) if left == 0 => {
                let at = keeper.gateway.endpoint();
                return Err(format!("cannot use etcd at {at}: {why}; check --etcd with `etcdctl endpoint health`"));
            }
            Err(_) => keeper.gateway.try_another(),
        }
    }
    spawn(move || keeper.run())
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), String> {
    std::thread::Builder::new().spawn(work).map(drop).map_err(|error| format!("cannot start a thread: {error}"))
}

fn is_unstored(tuple: &Tuple) -> bool {
    tuple.stored.0 != tuple.edition
}

impl Keeper {
    fn run(mut self) {
        let mut is_lost = false;
        while !self.shared.lock().is_leaving {
            match self.tend() {
                Ok(()) if std::mem::take(&mut is_lost) => {
                    output::say(&format!("etcd answers again at {}", self.gateway.endpoint()))
                }
                Ok(()) => {}
                Err(why) => {
                    if !std::mem::replace(&mut is_lost, true) {
                        let at = self.gateway.endpoint();
                        output::say(&format!(
                            "cannot use etcd at {at}: {why}; the tuples stay as they are until it answers"
                        ));
                    }
                    self.freeze();
                    if self.renewal + self.length / 3 < Instant::now() {
                        self.await_the_others();
                    }
                    self.gateway.try_another();
                    self.renewal = self.renewal.min(Instant::now());
                    drop(self.shared.wait(RETRY, |board| board.is_leaving));
                }
            }
            let is_calm = Instant::now() >= self.calm;
            let has_work = |(name, tuple): (&String, &Tuple)| {
                is_unstored(tuple) || (is_calm && tuple.is_read && !self.watched.contains(name))
            };
            let due = if is_calm { self.renewal } else { self.renewal.min(self.calm) };
            let time = due.saturating_duration_since(Instant::now());
            drop(self.shared.wait(time, |board| board.is_leaving || board.tuples.iter().any(has_work)));
        }
        if !is_lost {
            let _ = self.gateway.ask("lease/revoke", &json!({"ID": self.lease}));
        }
        self.shared.lock().has_left = true;
        self.shared.stirred.notify_all();
    }

    fn take_a_lease(&mut self) -> Result<(), String> {
        let mut granted = self.gateway.ask("lease/grant", &json!({"TTL": self.length.as_secs()}))?;
        self.lease = granted.get_mut("ID").map(Value::take).ok_or("it is not etcd 3.4 or later")?;
        self.note_renewal();
        Ok(())
    }

    fn note_renewal(&mut self) {
        self.renewal = Instant::now() + self.length / 3;
        // Another's lease outlasts the start of an outage by two thirds of its length.
        self.shared.lock().trusted_until = Some(Instant::now() + self.length * 3 / 5);
    }

    fn freeze(&mut self) {
        let mut board = self.shared.lock();
        board.epoch += 1;
        for name in std::mem::take(&mut self.watched) {
            board.tuples.entry(name.clone()).or_default().is_current = false;
            self.shared.announce(&mut board, &name);
        }
    }

    /// They may have lost their leases too. Whoever returned first would take itself for alone.
    fn await_the_others(&mut self) {
        self.calm = Instant::now() + self.length.max(self.gateway.longest_round(RETRY));
    }

    fn renew(&mut self) -> Result<(), String> {
        if number(&self.gateway.ask("lease/keepalive", &json!({"ID": self.lease}))?["TTL"]) > 0 {
            self.note_renewal();
            return Ok(());
        }
        self.freeze();
        self.take_a_lease()?;
        self.await_the_others();
        self.shared.lock().tuples.values_mut().for_each(|tuple| tuple.edition += 1);
        Ok(())
    }

    fn tend(&mut self) -> Result<(), String> {
        if Instant::now() >= self.renewal {
            self.renew()?;
        }
        let board = self.shared.lock();
        let unstored = board.tuples.iter().filter(|(_, tuple)| is_unstored(tuple));
        let unstored: Vec<_> = unstored.map(|(name, tuple)| (name.clone(), tuple.edition, tuple.own.clone())).collect();
        let read: Vec<_> =
            board.tuples.iter().filter(|(_, tuple)| tuple.is_read).map(|(name, _)| name.clone()).collect();
        let epoch = board.epoch;
        drop(board);
        for (name, edition, value) in unstored {
            let key = encode(&format!("{PREFIX}/{name}/{}", self.shared.member));
            let answer = match value {
                Some(value) => {
                    self.gateway.ask("kv/put", &json!({"key": key, "value": encode(&value), "lease": self.lease}))
                }
                None => self.gateway.ask("kv/deleterange", &json!({"key": key})),
            }?;
            self.shared.lock().tuples.entry(name).or_default().stored =
                (edition, number(&answer["header"]["revision"]));
        }
        for name in read.into_iter().filter(|_| Instant::now() >= self.calm) {
            if self.watched.insert(name.clone()) {
                let watcher =
                    Watcher { shared: Arc::clone(&self.shared), gateway: Arc::clone(&self.gateway), name, epoch };
                spawn(move || watcher.run())?;
            }
        }
        Ok(())
    }
}

struct Watcher {
    shared: Arc<Shared>,
    gateway: Arc<Gateway>,
    name: String,
    epoch: u64,
}

impl Watcher {
    fn run(self) {
        let mut said = false;
        while self.shared.lock().epoch == self.epoch {
            // A watch that worked is simply begun again. If etcd has gone, that fails too.
            if let Err(why) = self.read().map(|revision| self.follow(revision)) {
                let was_current = self.update(|tuple| std::mem::take(&mut tuple.is_current));
                if was_current == Some(false) && why.starts_with("etcdserver") && !std::mem::replace(&mut said, true) {
                    output::say(&format!("cannot read the tuple {} in etcd: {why}; it stays as it is", self.name));
                }
            }
            std::thread::sleep(RETRY);
        }
    }

    /// `None` if another watcher has taken over.
    fn update<T>(&self, change: impl FnOnce(&mut Tuple) -> T) -> Option<T> {
        let mut board = self.shared.lock();
        let Board { tuples, epoch, .. } = &mut *board;
        let tuple = tuples.get_mut(&self.name).filter(|_| *epoch == self.epoch)?;
        let result = change(tuple);
        let was_stored = tuple.own.is_some() && !is_unstored(tuple) && tuple.stored.1 <= tuple.revision;
        if was_stored && tuple.entries.len() < MOST_MEMBERS && !tuple.entries.contains_key(&self.shared.member) {
            // Someone has deleted our key, and the others no longer count us.
            tuple.edition += 1;
            self.shared.stirred.notify_all();
        }
        self.shared.announce(&mut board, &self.name);
        Some(result)
    }

    fn range(&self) -> Value {
        // `0` follows `/`.
        json!({"key": encode(&format!("{PREFIX}/{}/", self.name)), "range_end": encode(&format!("{PREFIX}/{}0", self.name))})
    }

    /// Takes a key and its value. What is not ours to read counts as none.
    fn apply(&self, tuple: &mut Tuple, pair: &Value) {
        let Some(member) = decode(&pair["key"]).and_then(|key| Some(key.rsplit_once('/')?.1.to_owned())) else {
            return;
        };
        let is_json =
            |value: &String| value.len() <= LONGEST_VALUE && serde_json::from_str::<IgnoredAny>(value).is_ok();
        tuple.entries.remove(&member);
        if let Some(value) = decode(&pair["value"]).filter(is_json).filter(|_| tuple.entries.len() < MOST_MEMBERS) {
            tuple.entries.insert(member, Entry { value, joined: number(&pair["create_revision"]) });
        }
    }

    fn read(&self) -> Result<i64, String> {
        let answer = self.gateway.ask("kv/range", &self.range())?;
        let revision = number(&answer["header"]["revision"]);
        self.update(|tuple| {
            tuple.entries.clear();
            answer["kvs"].as_array().into_iter().flatten().for_each(|pair| self.apply(tuple, pair));
            (tuple.revision, tuple.is_current) = (revision, true);
        });
        self.shared.stirred.notify_all();
        Ok(revision)
    }

    /// Until the watch ends, for whatever reason.
    fn follow(&self, revision: i64) -> Option<()> {
        let mut request = self.range();
        request["start_revision"] = json!(revision + 1);
        let mut answers = self.gateway.watch(&request).ok()?;
        loop {
            let answer = answers.next().ok().filter(|answer| answer["canceled"] != true)?;
            // If only the way to etcd is cut, it still tells us that the others' leases end.
            self.shared.lock().trusted_until.filter(|&until| Instant::now() < until)?;
            let Some(events) = answer["events"].as_array() else { continue };
            // That of a deletion has no value.
            self.update(|tuple| {
                for pair in events.iter().map(|event| &event["kv"]) {
                    self.apply(tuple, pair);
                    tuple.revision = number(&pair["mod_revision"]);
                }
            })?;
        }
    }
}
