//! All that a script can do: the calls that the prelude makes, each a piece of JSON.

use super::tuples::Tuples;
use crate::subtree::{Subtree, plain};
use crate::{output, properties};
use netweir_control::protocol::{Changed, Event, Events, Request, VifChange};
use netweir_control::{Address, Error, Fault, Rate, printable};
use serde::Deserialize;
use serde_json::{Value, json};
use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Milliseconds between two requests for events.
const POLL: u16 = 50;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Call {
    Surroundings,
    Now,
    Print(String),
    Warn(String),
    Exit(u8),
    Bits(String),
    Top,
    /// A path and where it starts. Gives the whole path, or null if there is no such VIF.
    Find(String, String),
    Ask(Box<Request>),
    Read(String, String),
    /// With true, the VIF is made unless it exists.
    Write(String, BTreeMap<String, String>, bool),
    Listen,
    Tuple(String, super::tuples::Call),
}

pub struct Host {
    vif: Option<String>,
    /// Not before it is needed: a script may have only tuples.
    subtree: OnceCell<Subtree>,
    directory: PathBuf,
    arguments: Vec<String>,
    pub tuples: Tuples,
    /// The next event, and when to ask for it.
    cursor: Cell<Option<(u64, u64)>>,
    status: Cell<Option<u8>>,
}

fn words(error: Error) -> String {
    error.to_string()
}

impl Host {
    pub fn new(vif: Option<String>, directory: PathBuf, arguments: Vec<String>, tuples: Tuples) -> Host {
        Host {
            vif,
            subtree: OnceCell::new(),
            directory,
            arguments,
            tuples,
            cursor: Cell::new(None),
            status: Cell::new(None),
        }
    }

    /// Once the script has ended.
    pub fn status(&self) -> Option<u8> {
        self.status.get()
    }

    pub fn end(&self, status: u8) {
        self.status.set(self.status.get().or(Some(status)));
    }

    fn subtree(&self) -> Result<&Subtree, String> {
        match self.subtree.get() {
            Some(subtree) => Ok(subtree),
            None => Subtree::find(self.vif.as_deref()).map(|subtree| self.subtree.get_or_init(|| subtree)),
        }
    }

    pub fn call(&self, call: &str) -> Result<String, String> {
        if self.status().is_some() {
            return Err("the script has exited".into());
        }
        let answer = match serde_json::from_str(call).map_err(|error| format!("a wrong argument: {error}"))? {
            Call::Surroundings => {
                json!({"args": self.arguments, "member": self.tuples.member(), "properties": properties::names().collect::<Vec<_>>()})
            }
            Call::Now => json!(netweir_sys::now() as f64 / 1e6),
            Call::Print(text) => {
                json!(output::print(&text.split('\n').map(|line| printable(line) + "\n").collect::<String>())?)
            }
            Call::Warn(text) => json!(output::say(&text)),
            Call::Exit(status) => {
                self.end(status);
                return Err("the script has exited".into());
            }
            Call::Bits(text) => json!(text.parse::<Rate>().map_err(|why| format!("{text}: {why}"))?),
            Call::Top => json!(self.subtree()?.top),
            Call::Find(path, here) => self.find(&path, &here)?,
            Call::Ask(request) => self.subtree()?.ask(*request).map_err(words)?,
            Call::Read(path, name) => json!(properties::read(self.subtree()?, &path, &name).map_err(words)?),
            Call::Write(path, values, makes) => json!(self.write(path, values, makes)?),
            Call::Listen => json!(self.listen()?),
            Call::Tuple(name, call) => return self.tuples.call(&name, call),
        };
        Ok(answer.to_string())
    }

    fn find(&self, path: &str, here: &str) -> Result<Value, String> {
        let Address { path, .. } = Address::parse(path, Some(here))?;
        match self.subtree()?.describe(&path, false) {
            Err(Error::Refused(why)) if Fault::of(&why) == Fault::NoVif => Ok(Value::Null),
            other => other.map(|_| json!(path)).map_err(words),
        }
    }

    /// Returns the VIF's path.
    fn write(&self, path: String, mut values: BTreeMap<String, String>, makes: bool) -> Result<String, String> {
        let mut change = VifChange { path, ..VifChange::default() };
        for (name, text) in properties::names().filter_map(|name| values.remove_entry(name)) {
            properties::write(&mut change, &name, &text, &self.directory).map_err(|why| format!("{name}: {why}"))?;
        }
        if let Some(name) = values.keys().next() {
            return Err(format!(
                "a VIF has no property {name}; choose from {}",
                properties::names().collect::<Vec<_>>().join(", ")
            ));
        }
        let subtree = self.subtree()?;
        let changed: Changed = match makes {
            true => subtree.make_or_change(change).map_err(words)?.0,
            false => subtree.ask(Request::SetVif(change)).map_err(words)?,
        };
        changed.warnings.iter().for_each(|warning| output::say(warning));
        Ok(plain(&changed.path).into())
    }

    fn listen(&self) -> Result<(), String> {
        if self.cursor.get().is_none() {
            let Events { next, .. } = self.subtree()?.ask(Request::Events { from: None }).map_err(words)?;
            self.cursor.set(Some((next, 0)));
        }
        Ok(())
    }

    /// How many milliseconds may pass before `news` is called again.
    pub fn patience(&self) -> u16 {
        self.cursor.get().map_or(u16::MAX, |_| POLL)
    }

    /// What has happened, as the prelude reads it.
    pub fn news(&self) -> Result<String, String> {
        let (mut news, now) = (Vec::new(), netweir_sys::now());
        if let Some((from, _)) = self.cursor.get().filter(|&(_, due)| now >= due) {
            let subtree = self.subtree()?;
            let lost =
                |error| format!("cannot follow the server's events: {error}; start the script again once it runs");
            let Events { mut events, next, missed } =
                subtree.ask(Request::Events { from: Some(from) }).map_err(lost)?;
            self.cursor.set(Some((next, now + u64::from(POLL) * 1_000_000)));
            if missed {
                output::say(
                    "the script has missed events: too many came at once, or the server's controller was replaced",
                );
            }
            events.retain(|event| {
                let vif = match event {
                    Event::Guest(guest) | Event::GuestEnd(guest) => &guest.vif,
                    Event::Flow(flow) => &flow.vif,
                };
                Path::new(plain(vif)).starts_with(&subtree.top)
            });
            news = events;
        }
        Ok(json!({"events": news, "tuples": self.tuples.changed()}).to_string())
    }
}
