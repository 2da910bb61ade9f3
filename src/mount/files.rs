//! What a VIF's files hold, and what writing to one does.

use super::failure::{Failure, Outcome, fail};
use super::links::Attached;
use crate::subtree::{Subtree, plain};
use crate::{output, properties};
use fuser::Errno;
use netweir_control::plugins::Loaded;
use netweir_control::protocol::{Changed, Flow, Lane, LogEntry, Place, Request, Vif, VifChange};
use netweir_control::{Block, Limits, Plugin, Policy, Queue, printable, text, values};
use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

const READ_ONLY: [&str; 4] = ["counters", "flows", "type", "log"];
/// Only for those who may use or change the VIF.
const PRIVATE: [&str; 6] = ["allow", "deny", "viflet", "conf", "port", "log"];
const REMARKS: usize = 256;
const MOST_WAITING: usize = 1024;

type Settings = Vec<(String, String)>;

pub fn names() -> impl Iterator<Item = &'static str> {
    properties::names().chain(["conf", "procs", "port"]).chain(READ_ONLY)
}

/// Whether whoever mounted may read a file, and write it.
pub fn rights(name: &str, place: &Place) -> [bool; 2] {
    let may = if ["procs", "port"].contains(&name) { place.may_use } else { place.may_change };
    [may || !PRIVATE.contains(&name), may && !READ_ONLY.contains(&name)]
}

/// As a mode's bits for its owner, and for others.
pub fn mode(name: &str) -> [u16; 2] {
    [if READ_ONLY.contains(&name) { 4 } else { 6 }, if PRIVATE.contains(&name) { 0 } else { 4 }]
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Files {
    pub subtree: Subtree,
    /// By VIF: the settings for a viflet that it does not have yet.
    waiting: Mutex<HashMap<String, Settings>>,
    /// The latest refusals and warnings, each with its VIF.
    remarks: Mutex<VecDeque<(String, LogEntry)>>,
    appending: Mutex<()>,
}

impl Files {
    pub fn new(subtree: Subtree) -> Files {
        Files { subtree, waiting: Mutex::default(), remarks: Mutex::default(), appending: Mutex::default() }
    }

    /// An errno cannot name a cause and a fix, so the VIF's `log` does.
    pub fn remark(&self, path: &str, about: &str, message: &str) {
        let message = format!("{about}: {}", &message[..message.floor_char_boundary(1000)]);
        output::say(&format!("{path}: {message}"));
        let (mut remarks, time) = (lock(&self.remarks), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        if remarks.len() == REMARKS {
            remarks.pop_front();
        }
        remarks.push_back((path.into(), LogEntry { time, message }));
    }

    /// For a VIF that is new.
    pub fn forget(&self, path: &str) {
        lock(&self.waiting).remove(path);
        lock(&self.remarks).retain(|(of, _)| of != path);
    }

    pub fn read(&self, path: &str, name: &str) -> Outcome<Vec<u8>> {
        let (subtree, own) = (&self.subtree, path.to_owned());
        let vif = || subtree.describe(path, false).map(|place| place.vif);
        let lines: Vec<String> = match name {
            "viflet" => return Ok(self.viflet(path)?.map(|viflet| viflet.module.to_vec()).unwrap_or_default()),
            "conf" => self.settings(path)?.iter().map(|(key, value)| format!("{key}={value}")).collect(),
            "procs" => subtree.ask::<Vec<i32>>(Request::Members { path: own })?.iter().map(i32::to_string).collect(),
            "flows" => subtree.ask::<Vec<Flow>>(Request::Flows { path: Some(own) })?.iter().map(show_flow).collect(),
            "counters" => counters(&vif()?, self.loaded(path)?),
            "filter" => filter(&vif()?),
            "type" => vec![kind(&vif()?)],
            "log" => self.log(path)?,
            // It only sets other files, and `none` would clear them.
            "profile" => Vec::new(),
            _ => properties::read(subtree, path, name)?.lines().map(String::from).collect(),
        };
        Ok(lines.iter().flat_map(|line| (printable(line) + "\n").into_bytes()).collect())
    }

    fn viflet(&self, path: &str) -> Outcome<Option<Plugin>> {
        Ok(self.subtree.ask(Request::Viflet { path: path.into() })?)
    }

    fn settings(&self, path: &str) -> Outcome<Settings> {
        let waiting = || lock(&self.waiting).get(path).cloned().unwrap_or_default();
        Ok(self.viflet(path)?.map_or_else(waiting, |viflet| viflet.settings))
    }

    /// The VIF's own viflet and services.
    fn loaded(&self, path: &str) -> Outcome<Vec<Loaded>> {
        let all: Vec<Loaded> = self.subtree.ask(Request::Plugins { path: Some(path.into()) })?;
        Ok(all.into_iter().filter(|plugin| plain(&plugin.vif) == path).collect())
    }

    fn log(&self, path: &str) -> Outcome<Vec<String>> {
        let mut entries: Vec<_> = self.loaded(path)?.into_iter().flat_map(|plugin| plugin.log).collect();
        // Only the server's owner may read its log.
        let all: Vec<LogEntry> = self.subtree.ask(Request::Log).unwrap_or_default();
        let names_it = |word: &str| word.contains('/') && plain(word.trim_end_matches([':', ',', ';'])) == path;
        entries.extend(all.into_iter().filter(|entry| path == "/" || entry.message.split(' ').any(names_it)));
        entries.extend(lock(&self.remarks).iter().filter(|(of, _)| of == path).map(|(_, entry)| entry.clone()));
        entries.sort_by_key(|entry| entry.time);
        Ok(entries.iter().map(|entry| format!("{} {}", entry.time, entry.message)).collect())
    }

    /// Puts a change's warnings, or its failure, in a VIF's log.
    pub fn logged(&self, path: &str, about: &str, outcome: Outcome<Vec<String>>) -> Outcome<()> {
        let remark = |message: &String| self.remark(path, about, message);
        outcome.map(|warnings| warnings.iter().for_each(remark)).inspect_err(|failure| remark(&failure.message))
    }

    pub fn set(&self, path: &str, name: &str, bytes: &[u8], writer: u32) -> Outcome<()> {
        self.logged(path, name, self.write(path, name, bytes, Path::new(&format!("/proc/{writer}/cwd"))))
    }

    /// For a list.
    pub fn append(&self, path: &str, name: &str, bytes: &[u8]) -> Outcome<()> {
        let _one_at_a_time = lock(&self.appending);
        // The first rule ends the time without a list.
        let before = Some(self.read(path, name)?).filter(|before| before != b"all\n").unwrap_or_default();
        self.set(path, name, &[before, text::decode(bytes).into_bytes()].concat(), 0)
    }

    /// Returns the server's warnings. The names of files are relative to `directory`.
    fn write(&self, path: &str, name: &str, bytes: &[u8], directory: &Path) -> Outcome<Vec<String>> {
        let mut change = VifChange { path: path.into(), ..VifChange::default() };
        let changed: Changed = match name {
            "viflet" if bytes.starts_with(b"\0asm") => {
                let viflet = Plugin { name: "viflet".into(), module: bytes.into(), settings: self.settings(path)? };
                self.load(path, viflet).map_err(|failure| match failure.errno {
                    Errno::EINVAL => Failure { errno: Errno::ENOEXEC, ..failure },
                    _ => failure,
                })?
            }
            "viflet" => check_removal(bytes).and_then(|()| self.load(path, Plugin::default()))?,
            "conf" => match (parse_settings(&text::decode(bytes))?, self.viflet(path)?) {
                (settings, Some(viflet)) => self.load(path, Plugin { settings, ..viflet })?,
                (_, None) if lock(&self.waiting).len() >= MOST_WAITING => {
                    return fail(
                        Errno::ENOSPC,
                        format!("{MOST_WAITING} VIFs have settings and no viflet; mount again"),
                    );
                }
                (settings, None) => {
                    lock(&self.waiting).insert(path.into(), settings);
                    Changed::default()
                }
            },
            "trace" if names_a_stream(&text::decode(bytes), directory) => {
                return fail(Errno::EINVAL, "a trace must be a regular file with timestamps; save it first");
            }
            "procs" => {
                let attached = Attached::parse(text::decode(bytes).trim());
                attached
                    .ok_or("write one pid, like 4242, or a pid and a descriptor, like 4242:3".to_owned())?
                    .move_to(&self.subtree, path)?
            }
            _ => {
                properties::write(&mut change, name, text::decode(bytes).trim_end(), directory)?;
                self.subtree.ask(Request::SetVif(change))?
            }
        };
        Ok(changed.warnings)
    }

    fn load(&self, path: &str, viflet: Plugin) -> Outcome<Changed> {
        let policy = Policy { viflet: Some(viflet), ..Policy::default() };
        let changed =
            self.subtree.ask(Request::SetVif(VifChange { path: path.into(), policy, ..VifChange::default() }))?;
        lock(&self.waiting).remove(path);
        Ok(changed)
    }
}

/// Reading one could take for ever, and its writer could not be killed meanwhile.
fn names_a_stream(text: &str, directory: &Path) -> bool {
    let is_a_stream =
        |name: &str| directory.join(name.trim()).metadata().is_ok_and(|file| file.len() == 0 && !file.is_dir());
    text.split(',').chain([text]).any(is_a_stream)
}

pub fn check_removal(bytes: &[u8]) -> Outcome<()> {
    match values::is_none(&text::decode(bytes)) {
        true => Ok(()),
        false => fail(Errno::ENOEXEC, "that is no WebAssembly binary; copy a module here, or write none"),
    }
}

/// `KEY=VALUE`, one a line.
pub fn parse_settings(text: &str) -> Result<Settings, String> {
    let lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#') && !values::is_none(line));
    let setting = |line: &str| match line.split_once('=') {
        Some((key, value)) => Ok((key.trim().to_owned(), value.trim().to_owned())),
        None => Err(format!("the setting {line:?} has no value; write KEY=VALUE, one a line")),
    };
    let settings: Settings = lines.map(setting).collect::<Result<_, _>>()?;
    let probe = Plugin { name: "conf".into(), module: b"\0asm"[..].into(), settings };
    probe.check().and_then(|()| Limits::parse(&probe.settings, true)).map(|_| probe.settings)
}

fn show_flow(flow: &Flow) -> String {
    let Flow { protocol, local, remote, state, up_bytes, down_bytes, vif, guest, .. } = flow;
    let pid = flow.pid.map_or("-".into(), |pid| pid.to_string());
    format!("{protocol} {local} {remote} {state} {up_bytes} {down_bytes} {vif} {guest} {pid}")
}

fn lanes(vif: &Vif) -> [(&'static str, &Lane); 2] {
    [("up", &vif.up), ("down", &vif.down)]
}

fn counters(vif: &Vif, loaded: Vec<Loaded>) -> Vec<String> {
    let mut lines = vec![format!("guests {}", vif.guests), format!("flows {}", vif.flows)];
    for (way, lane) in lanes(vif) {
        let counts = [
            ("bytes", lane.bytes),
            ("packets", lane.packets),
            ("drops", lane.drops),
            ("queue_delay_us", lane.queue_delay_us),
        ];
        lines.extend(counts.map(|(name, count)| format!("{way}_{name} {count}")));
    }
    let own = loaded.into_iter().filter(|plugin| plugin.service.is_none()).flat_map(|viflet| viflet.counters);
    lines.extend(own.map(|(name, count)| format!("viflet.{name} {count}")));
    lines
}

/// The counters are comments, so that the file can be copied to another.
fn filter(vif: &Vif) -> Vec<String> {
    let text = |lane: &Lane| lane.filter.clone().unwrap_or("none".into());
    let mut lines = match vif.up.filter == vif.down.filter {
        true => vec![text(&vif.up)],
        false => lanes(vif).map(|(way, lane)| format!("# {way}.filter {}", text(lane))).into(),
    };
    for (way, lane) in lanes(vif).into_iter().filter(|(_, lane)| lane.filter.is_some()) {
        lines
            .push(lane.filter_counters.iter().fold(format!("# {way}.counters"), |line, word| format!("{line} {word}")));
    }
    lines
}

/// A word for each thing that the VIF does.
fn kind(vif: &Vif) -> String {
    let any = |has: fn(&Lane) -> bool| has(&vif.up) || has(&vif.down);
    let kinds = [
        ("rate", any(|lane| lane.rate.0.is_some() || lane.trace.is_some())),
        ("min", any(|lane| lane.min.0.is_some())),
        ("weight", any(|lane| lane.weight != 1)),
        ("priority", any(|lane| lane.priority != 0)),
        ("background", any(|lane| lane.background_us != 0)),
        ("block", any(|lane| lane.block != Block::None)),
        ("impaired", any(|lane| lane.delay_us + lane.jitter_us > 0 || lane.loss + lane.reorder > 0.0)),
        ("queue", any(|lane| lane.queue != Queue::None)),
        ("firewall", vif.allow.is_some() || vif.deny > 0),
        ("filter", any(|lane| lane.filter.is_some())),
        ("divert", vif.divert.is_some()),
        ("viflet", vif.viflet.is_some() && !vif.viflet_failed),
        ("viflet-failed", vif.viflet_failed),
    ];
    let words: Vec<_> = kinds.into_iter().filter(|(_, is)| *is).map(|(word, _)| word).collect();
    if words.is_empty() { "plain".into() } else { words.join(" ") }
}
