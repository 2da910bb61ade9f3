//! Plug-ins as the protocol carries them: a module with its settings, and what a service is bound to.

use crate::{Filter, is_name_character, printable, values};
use data_encoding::BASE64;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::BTreeMap;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

pub const LARGEST_MODULE: usize = 4 << 20;
pub const LONGEST_SETTINGS: usize = 4096;
/// For compiling a module and trying it.
pub const COMPILE_SECONDS: u32 = 30;

/// One without a module removes a viflet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plugin {
    /// For listings.
    #[serde(default)]
    pub name: String,
    #[serde(serialize_with = "encode", deserialize_with = "decode")]
    pub module: Arc<[u8]>,
    /// A key may be repeated. Some are limits: see [`Limits`](crate::Limits).
    #[serde(default)]
    pub settings: Vec<(String, String)>,
}

pub(crate) fn encode<S: Serializer>(bytes: &Arc<[u8]>, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&BASE64.encode(bytes))
}

pub(crate) fn decode<'a, D: Deserializer<'a>>(text: D) -> Result<Arc<[u8]>, D::Error> {
    let bytes = BASE64.decode(String::deserialize(text)?.as_bytes());
    bytes.map(Arc::from).map_err(|error| serde::de::Error::custom(format!("the bytes are not base64: {error}")))
}

impl Plugin {
    /// `FILE[:KEY=VALUE,...]`, or `none`. The file's path is relative to `directory`.
    pub fn parse(text: &str, directory: &Path) -> Result<Plugin, String> {
        if values::is_none(text) {
            return Ok(Plugin::default());
        }
        // A file's name may have colons too, and so may a value.
        let splits = || text.match_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..])).chain([(text, "")]);
        let (file, settings) =
            splits().find(|(file, _)| directory.join(file).exists()).or(splits().next()).unwrap_or_default();
        if file.is_empty() {
            return Err("name a WebAssembly module, like queue.wasm or queue.wasm:limit=100, or none".into());
        }
        let (path, mut module) = (directory.join(file), Vec::new());
        std::fs::File::open(&path)
            .and_then(|file| file.take(LARGEST_MODULE as u64 + 1).read_to_end(&mut module))
            .map_err(|error| format!("cannot read the module {}: {error}", path.display()))?;
        let setting = |pair: &str| match pair.split_once('=') {
            Some((key, value)) => Ok((key.trim().to_owned(), value.trim().to_owned())),
            None => Err(format!("the setting {pair:?} has no value; write FILE:KEY=VALUE,KEY=VALUE")),
        };
        let settings = settings.split(',').filter(|pair| !pair.trim().is_empty()).map(setting);
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let plugin = Plugin { name, module: module.into(), settings: settings.collect::<Result<_, _>>()? };
        plugin.check().and_then(|()| crate::Limits::parse(&plugin.settings, true).map(drop)).map(|()| plugin)
    }

    /// What can be told without compiling it.
    pub fn check(&self) -> Result<(), String> {
        let name = self.shown_name();
        let size: usize = self.settings.iter().map(|(key, value)| key.len() + value.len() + 2).sum();
        match self.settings.iter().find(|(key, _)| key.is_empty() || !key.chars().all(is_name_character)) {
            _ if self.module.len() > LARGEST_MODULE => Err(format!(
                "{name} is larger than {} MiB; build it optimised, and without debugging information",
                LARGEST_MODULE >> 20
            )),
            _ if !self.module.starts_with(b"\0asm") => {
                Err(format!("{name} is not a WebAssembly binary; `weir viflet new` shows how to build one"))
            }
            _ if size > LONGEST_SETTINGS => {
                Err(format!("{name}: settings may have {LONGEST_SETTINGS} bytes; use fewer"))
            }
            Some((key, _)) => Err(format!("{name}: {key:?} is no key; use letters, digits or any of ._+-@")),
            None => Ok(()),
        }
    }

    pub fn shown_name(&self) -> String {
        if self.name.is_empty() {
            "the module".into()
        } else {
            printable(&self.name[..self.name.floor_char_boundary(64)])
        }
    }
}

/// A port of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostPort {
    /// Every address, of both versions, if none.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl std::str::FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<HostPort, String> {
        let whole = text.trim().parse().map(|all: SocketAddr| HostPort { address: Some(all.ip()), port: all.port() });
        let read = whole.ok().or_else(|| Some(HostPort { address: None, port: text.trim().parse().ok()? }));
        read.filter(|read| read.port != 0)
            .ok_or("write a port from 1 to 65535, like 9000, 127.0.0.1:9000 or [::1]:9000".into())
    }
}

impl std::fmt::Display for HostPort {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.address {
            Some(ip) => SocketAddr::new(ip, self.port).fmt(out),
            None => self.port.fmt(out),
        }
    }
}

/// What a service gets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Binding {
    Udp(HostPort),
    Tcp(HostPort),
    /// Without a program, all of its VIF's.
    Packets(Filter),
}

impl std::fmt::Display for Binding {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Binding::Udp(port) => write!(out, "udp {port}"),
            Binding::Tcp(port) => write!(out, "tcp {port}"),
            Binding::Packets(filter) => write!(out, "packets {}", filter.text),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    /// No other service of its VIF has it.
    pub name: String,
    pub binding: Binding,
    /// The worker's priority under `SCHED_FIFO`, and its processor, while the service exists.
    pub realtime: Option<u8>,
    pub cpu: Option<u16>,
}

/// A viflet or a service, as listings show it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Loaded {
    pub vif: String,
    /// Null for a viflet.
    pub service: Option<Service>,
    pub module: String,
    /// These three are empty for one who may not change it.
    pub settings: Vec<(String, String)>,
    pub counters: BTreeMap<String, i64>,
    pub log: Vec<crate::protocol::LogEntry>,
    /// `running` or `failed`.
    pub state: String,
    pub failure: Option<String>,
    /// Packets that it was given, that it let go or sent, and that it or the host dropped.
    pub received: u64,
    pub sent: u64,
    pub dropped: u64,
    /// Those that it sent, and that were forged or against the rules.
    pub refused: u64,
    pub held: u64,
    pub cpu_us: u64,
    pub memory_bytes: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_ends_at_the_first_colon_that_names_one() {
        let directory = std::env::temp_dir().join(format!("netweir-plugins-{}", std::process::id()));
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::write(directory.join("a:b.wasm"), b"\0asm").unwrap();
        let read = ["a:b.wasm:to=[::1]:5, to = x=y,", "a:b.wasm:to", "c.wasm:a=b", "a:b.wasm:max-call=5"]
            .map(|text| Plugin::parse(text, &directory));
        std::fs::remove_dir_all(&directory).unwrap();
        let [good, bare, missing, limit] = read;
        assert_eq!(good.unwrap().settings, [("to".into(), "[::1]:5".into()), ("to".into(), "x=y".into())]);
        assert!(bare.unwrap_err().contains("has no value"));
        assert!(missing.unwrap_err().contains("/c.wasm: No such file"));
        assert!(limit.unwrap_err().starts_with("max-call: a time needs its unit"));
    }
}
