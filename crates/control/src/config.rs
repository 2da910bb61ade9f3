//! The shared server's configuration file: a TOML table of policy words for each VIF.
//!
//! The client reads it, so the server opens no file on anyone's behalf.

use crate::address::tidy;
use crate::lists::{self, Entry};
use crate::policy::LONGEST_TRACE;
use crate::protocol::{Changed, Request, VifChange};
use crate::words::{self, WORDS};
use crate::{Client, Error, Matching, Plugin, Policy, Way, printable, proxies, text};
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MEGABYTES: u64 = 4;
const LONGEST_PATH: usize = 1024;
/// In all of a file's traces together.
const MOST_TIMESTAMPS: usize = 2 * LONGEST_TRACE;

/// Finds a user's id from a name or a number.
pub type Users = fn(&str) -> Result<u32, String>;

/// A file that has been checked as far as can be without a server.
pub struct Config {
    file: PathBuf,
    text: String,
    /// Parents first, and else in the file's order. Each has the offset of the table that declares it.
    vifs: Vec<(usize, VifChange)>,
}

/// An offset in the text, and what is wrong there.
type Mistake = (usize, String);
type Value<'a> = &'a Spanned<DeValue<'a>>;

/// Where the user's configuration is, if there is one.
pub fn default_file() -> Option<PathBuf> {
    let from = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let directory = from("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")))?;
    Some(directory.join("netweir/config.toml"))
}

impl Config {
    pub fn read(file: &Path, users: Users) -> Result<Config, String> {
        let text = text::read(file, MEGABYTES)
            .map_err(|error| format!("cannot read the configuration {}: {error}", file.display()))?;
        Config::parse(file, text, users)
    }

    fn parse(file: &Path, text: String, users: Users) -> Result<Config, String> {
        let mut config = Config { file: file.into(), text, vifs: Vec::new() };
        let mut reader = Reader { directory: file.parent().unwrap_or(file), users, timestamps: 0 };
        config.vifs = parents_first(reader.document(&config.text).map_err(|mistake| config.place(mistake))?);
        Ok(config)
    }

    /// Has the server take all of it or nothing. Returns the server's warnings.
    pub fn apply(&self, client: &Client) -> Result<Vec<String>, String> {
        let failed = |error: &dyn std::fmt::Display| format!("cannot apply {}: {error}", self.file.display());
        let file = std::path::absolute(&self.file).map_err(|error| failed(&error))?;
        let vifs = self.vifs.iter().map(|(_, vif)| vif.clone()).collect();
        match client.ask::<Changed>(Request::Configure { file, vifs }) {
            Ok(changed) => Ok(changed.warnings.into_iter().chain(self.warnings()).collect()),
            Err(Error::Refused(message)) => Err(self.place_by_path(&message).unwrap_or_else(|| failed(&message))),
            Err(error) => Err(failed(&error)),
        }
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        self.vifs.iter().filter_map(|(_, vif)| Some(format!("{}: {}", vif.path, proxies::warning(&vif.policy)?)))
    }

    fn place_by_path(&self, message: &str) -> Option<String> {
        // The server may have escaped the path.
        let shown = printable(message);
        let is_about = |path: &str| shown.starts_with(&format!("{}:", printable(path)));
        let about = self.vifs.iter().filter(|(_, vif)| is_about(&vif.path));
        about.max_by_key(|(_, vif)| vif.path.len()).map(|&(offset, _)| self.place((offset, message.into())))
    }

    fn place(&self, (offset, message): Mistake) -> String {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        format!("{}:{}:{column}: {message}", self.file.display(), before.matches('\n').count() + 1)
    }
}

fn parents_first(declared: Vec<(usize, VifChange)>) -> Vec<(usize, VifChange)> {
    let order: Vec<_> = declared.iter().map(|(_, vif)| vif.path.clone()).collect();
    let mut waiting: HashMap<_, _> = declared.into_iter().map(|entry| (entry.1.path.clone(), entry)).collect();
    let mut vifs = Vec::from_iter(waiting.remove("/"));
    let mut placed = HashSet::from(["", "/"]);
    for path in &order {
        let lineage = path.match_indices('/').map(|(end, _)| &path[..end]).chain([path.as_str()]);
        for path in lineage.filter(|path| placed.insert(path)) {
            vifs.extend(waiting.remove(path));
        }
    }
    vifs
}

struct Reader<'a> {
    /// Where relative paths start.
    directory: &'a Path,
    users: Users,
    timestamps: usize,
}

impl Reader<'_> {
    fn document(&mut self, text: &str) -> Result<Vec<(usize, VifChange)>, Mistake> {
        let document = DeTable::parse(text).map_err(|error| syntax(text, &error))?;
        let document = document.get_ref();
        // First, since another version may have other keys.
        if let Some(version) = document.get("version").filter(|&version| scalar(version).as_deref() != Ok("1")) {
            return Err((version.span().start, "this weir reads only `version = 1`; a newer one may read more".into()));
        }
        let (mut vifs, mut paths) = (Vec::new(), HashSet::new());
        for (offset, key, value) in entries(document) {
            match key {
                "version" => {}
                "vif" => {
                    for (offset, path, value) in entries(table(value)?) {
                        let vif = self.vif(whole_path(path).map_err(|cause| (offset, cause))?, table(value)?)?;
                        if !paths.insert(vif.path.clone()) {
                            return Err((offset, format!("{} is declared twice; join the tables", vif.path)));
                        }
                        vifs.push((offset, vif));
                    }
                }
                _ if key.starts_with('/') => return Err((offset, format!("a VIF's table is [vif.{key:?}]"))),
                _ if WORDS.contains(&key) || lists::WORDS.contains(&key) || key == "viflet" => {
                    return Err((offset, format!("{key} belongs to a VIF; put it below a line like [vif.\"/\"]")));
                }
                _ => return Err((offset, unknown(key, &["version", "vif"]))),
            }
        }
        Ok(vifs)
    }

    fn vif(&mut self, path: String, keys: &DeTable) -> Result<VifChange, Mistake> {
        let mut vif = VifChange { path, ..VifChange::default() };
        let (mut both, mut single) = (Vec::new(), Policy::default());
        let mut allowed = Vec::new();
        for (offset, key, value) in entries(keys) {
            let wrong = |cause| (value.span().start, format!("{key}: {cause}"));
            match (key, value.get_ref().as_table()) {
                ("match", _) => {
                    let Matching { text, program } =
                        scalar(value).and_then(|text| Matching::parse(&text)).map_err(wrong)?;
                    (vif.matching, vif.match_program) = (Some(text).filter(|text| !text.is_empty()), program);
                }
                ("allow" | "allow-from", _) => {
                    allowed.extend(self.list(key, value)?);
                    single.allow = Some(lists::allow(allowed.clone()).map_err(wrong)?);
                }
                ("deny", _) => single.deny = Some(lists::rules(self.list(key, value)?).map_err(wrong)?),
                ("path", _) => single.path = Some(scalar(value).and_then(|text| text.parse()).map_err(wrong)?),
                ("viflet", _) => {
                    single.viflet =
                        Some(scalar(value).and_then(|text| Plugin::parse(&text, self.directory)).map_err(wrong)?);
                }
                ("owner", _) => vif.owner = Some(scalar(value).and_then(|user| (self.users)(&user)).map_err(wrong)?),
                ("up", Some(keys)) => single.up = self.direction(keys, |policy| policy.up)?,
                ("down", Some(keys)) => single.down = self.direction(keys, |policy| policy.down)?,
                _ if WORDS.contains(&key) => both.push((key, self.word(key, value).map_err(wrong)?)),
                ("dir", _) => return Err((offset, "give one direction like `up.delay = \"50ms\"`".into())),
                _ => {
                    return Err((
                        offset,
                        unknown(key, &[&WORDS[..], &lists::WORDS, &["match", "owner", "path", "viflet"]].concat()),
                    ));
                }
            }
        }
        vif.policy = words::combine(ranked(both).chain([single]));
        Ok(vif)
    }

    /// One string, or an array of them.
    fn list(&self, key: &str, value: Value) -> Result<Vec<Entry>, Mistake> {
        let mut entries = Vec::new();
        for item in value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array) {
            let wrong = |cause| (item.span().start, format!("{key}: {cause}"));
            let text = scalar(item).map_err(wrong)?;
            match key {
                "allow-from" => entries.extend(lists::read(&self.directory.join(text)).map_err(wrong)?),
                _ => entries.push(text.parse().map_err(wrong)?),
            }
        }
        Ok(entries)
    }

    fn direction(&mut self, keys: &DeTable, pick: fn(Policy) -> Way) -> Result<Way, Mistake> {
        let known: Vec<_> = WORDS.into_iter().filter(|word| !["up", "down"].contains(word)).collect();
        let mut parts = Vec::new();
        for (offset, key, value) in entries(keys) {
            if key == "viflet" {
                return Err((
                    offset,
                    "a VIF has one viflet; put it in the VIF's own table, with the setting dir=up or dir=down".into(),
                ));
            }
            if lists::WORDS.contains(&key) {
                return Err((offset, format!("{key} holds for both directions; put it in the VIF's own table")));
            }
            if !known.contains(&key) {
                return Err((offset, unknown(key, &known)));
            }
            let wrong = |cause| (value.span().start, format!("{key}: {cause}"));
            let part = self.word(key, value).map_err(wrong)?;
            if part.up != part.down && key != "profile" {
                return Err(wrong("this is for one direction; give one value".into()));
            }
            parts.push((key, part));
        }
        Ok(pick(words::combine(ranked(parts))))
    }

    fn word(&mut self, word: &str, value: Value) -> Result<Policy, String> {
        let text = match (word, value.get_ref().as_bool()) {
            ("background", Some(true)) => words::USUAL_BACKGROUND.into(),
            ("block", Some(true)) => words::USUAL_BLOCK.into(),
            ("background" | "block", Some(false)) => "none".into(),
            _ => scalar(value)?,
        };
        let policy = words::parse(word, &text, self.directory)?;
        let traces = [&policy.up.trace, &policy.down.trace];
        self.timestamps += traces.into_iter().flatten().map(|trace| trace.gaps.len()).sum::<usize>();
        if self.timestamps > MOST_TIMESTAMPS {
            return Err(format!("all traces together may have {MOST_TIMESTAMPS} timestamps; shorten them"));
        }
        Ok(policy)
    }
}

/// In the order in which words override each other.
fn ranked(mut parts: Vec<(&str, Policy)>) -> impl Iterator<Item = Policy> {
    parts.sort_by_key(|part| WORDS.iter().position(|&word| word == part.0));
    parts.into_iter().map(|part| part.1)
}

/// In the file's order, each with its key's offset.
fn entries<'a>(table: &'a DeTable<'a>) -> Vec<(usize, &'a str, Value<'a>)> {
    let mut entries: Vec<_> = table.iter().map(|(key, value)| (key.span().start, &**key.get_ref(), value)).collect();
    entries.sort_by_key(|entry| entry.0);
    entries
}

fn table<'a>(value: Value<'a>) -> Result<&'a DeTable<'a>, Mistake> {
    let wrong = || (value.span().start, "each VIF is a table; start it with a line like [vif.\"/bulk\"]".into());
    value.get_ref().as_table().ok_or_else(wrong)
}

/// A string or a number, as a flag would have it.
fn scalar(value: Value) -> Result<String, String> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Float(number) => Ok(number.as_str().into()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|_| "the number is too large".into()),
        other => Err(format!("it takes no {}; write the flag's value, in quotes", other.type_str())),
    }
}

fn whole_path(text: &str) -> Result<String, String> {
    if text.len() > LONGEST_PATH {
        return Err("the path is too long; use fewer or shorter names".into());
    }
    if !text.starts_with('/') || text.split('/').any(|name| name == "..") {
        return Err(format!("{text:?} is not a whole path; write it like [vif.\"/bulk/apt\"]"));
    }
    Ok(tidy(text))
}

fn syntax(text: &str, error: &toml::de::Error) -> Mistake {
    let offset = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
    let start = text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next().unwrap_or_default().trim_start();
    let fix = match (line.starts_with('['), line.contains(['"', '\''])) {
        _ if error.message().contains("duplicate") => "; give it once",
        _ if line.contains(['\u{a0}', '“', '”', '‘', '’']) => {
            "; retype the line's no-break spaces or curly quotes"
        }
        (true, false) => "; write it like [vif.\"/bulk\"]",
        (false, false) => "; write it like rate = \"5mbit\"",
        (_, true) => "",
    };
    (offset, format!("{}{fix}", error.message().trim_end()))
}

fn unknown(key: &str, known: &[&str]) -> String {
    let key = &key[..key.floor_char_boundary(64)];
    let nearest = known.iter().map(|word| (distance(&key.to_ascii_lowercase(), word), word)).min();
    match nearest.filter(|&(distance, word)| distance <= 2 && distance < word.len()) {
        Some((_, word)) => format!("unknown key {key:?}; did you mean {word}?"),
        None => format!("unknown key {key:?}; the keys here are {}", known.join(", ")),
    }
}

/// Levenshtein's.
fn distance(one: &str, other: &str) -> usize {
    let mut row: Vec<_> = (0..=other.len()).collect();
    for (i, a) in one.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, b) in other.bytes().enumerate() {
            let best = (diagonal + usize::from(a != b)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[other.len()]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Allow, Block};

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(Path::new("c.toml"), text.into(), |user| user.parse().map_err(|_| "no such user".into()))
    }

    #[test]
    fn keys_are_read_like_flags() {
        let config = parse(
            r#"version = 1
               [vif."/a"]
               up = "1mbit"
               rate = "2mbit"
               profile = "3g"
               weight = 0x10
               background = true
               block = false
               loss = "1%,2%"
               match = "tcp port 80"
               owner = 1_000
               down.priority = -3
               down.delay = 0"#,
        );
        let [(_, VifChange { policy: Policy { up, down, .. }, matching, owner, .. })] = &config.unwrap().vifs[..]
        else {
            panic!("one VIF was declared");
        };
        assert_eq!((up.rate, down.rate), (Some(1_000_000), Some(2_000_000)));
        assert_eq!((up.weight, up.background_us, up.block), (Some(16), Some(15_000), Some(Block::None)));
        assert_eq!((up.loss, down.loss), (Some(1.0), Some(2.0)));
        assert_eq!((up.priority, down.priority), (None, Some(-3)));
        assert_eq!((up.delay_us, down.delay_us), (Some(150_000), Some(0)));
        assert_eq!((matching.as_deref(), *owner), (Some("tcp port 80"), Some(1000)));
    }

    #[test]
    fn lists_are_strings_or_arrays() {
        let config = parse(
            "[vif.'/a']\nallow = ['b.test', 'A.test:443']\nallow-from = '/dev/null'\ndeny = '*:25'\nup.filter = '1,6 0 0 1'
             [vif.'/b']\nallow = []\nmatch = '1,6 0 0 1'",
        );
        let [(_, a), (_, b)] = &config.unwrap().vifs[..] else { panic!("two VIFs were declared") };
        let rules = |text: &str| text.split_whitespace().map(|rule| rule.parse().unwrap()).collect::<Vec<_>>();
        assert_eq!(a.policy.allow, Some(Allow::Only(rules("a.test:443 b.test"))));
        assert_eq!(a.policy.deny, Some(rules("*:25")));
        assert!(a.policy.up.filter.is_some() && a.policy.down.filter.is_none());
        assert_eq!((&b.policy.allow, &b.match_program), (&Some(Allow::Only(Vec::new())), &Some(vec![(6, 0, 0, 1)])));
    }

    #[test]
    fn parents_come_first_and_siblings_keep_their_order() {
        let config = parse("[vif.'/z/y/x/']\n[vif.'/b']\n[vif.'/z']\nweight = 2\n[vif.'/']").unwrap();
        let paths: Vec<_> = config.vifs.iter().map(|(_, vif)| (&*vif.path, vif.policy.up.weight)).collect();
        assert_eq!(paths, [("/", None), ("/z", Some(2)), ("/z/y/x", None), ("/b", None)]);
        assert!(parse("# nothing yet").unwrap().vifs.is_empty());
    }

    #[test]
    fn the_servers_errors_get_their_tables_place() {
        let config = parse("[vif.'/a']\n\n[vif.'/ab/c']").unwrap();
        assert_eq!(config.place_by_path("/a: no").unwrap(), "c.toml:1:6: /a: no");
        assert_eq!(config.place_by_path("/ab/c: no").unwrap(), "c.toml:3:6: /ab/c: no");
        assert_eq!(config.place_by_path("permission denied: /a"), None);
    }

    #[test]
    fn mistakes_have_a_line_and_a_column() {
        for (text, place, cause) in [
            ("novelty = 1\nversion = 2", "2:11", "version = 1"),
            ("[vifs.'/a']", "1:2", "did you mean vif?"),
            ("rate = '1mbit'", "1:1", "belongs to a VIF"),
            ("['/a']", "1:2", "[vif.\"/a\"]"),
            ("[[vif]]", "1:1", "is a table"),
            ("[vif./a]", "1:6", "[vif.\"/bulk\"]"),
            ("[vif.a]", "1:6", "not a whole path"),
            ("[vif.'/a']\n[vif.'/a/']", "2:6", "declared twice"),
            ("[vif.'/a']\n[vif.'/a']", "2:6", "give it once"),
            ("[vif.'/a']\n  wieght = 2", "2:3", "did you mean weight?"),
            ("[vif.'/a']\ncolour = 2", "2:1", "the keys here are"),
            ("[vif.'/a']\nrate = 5mbit", "2:8", "rate = \"5mbit\""),
            ("version =\u{a0}1", "1:10", "no-break spaces"),
            ("[vif.'/a']\nrate = 5", "2:8", "bits or bytes"),
            ("[vif.'/a']\nloss = 0.5", "2:8", "0.5%"),
            ("[vif.'/a']\ndelay = ['1ms']", "2:9", "no array"),
            ("[vif.'/a']\nmatch = 'port'", "2:9", "ends too early"),
            ("[vif.'/a']\nowner = 'x'", "2:9", "no such user"),
            ("[vif.'/a']\ntrace = 'no such file'", "2:9", "cannot read the trace"),
            ("[vif.'/a'.up]\ndelay = '1ms,2ms'", "2:9", "one value"),
            ("[vif.'/a'.up]\nmatch = 'tcp'", "2:1", "unknown key"),
            ("[vif.'/a']\nallow = ['a',\n 'http://b']", "3:2", "write b:80"),
            ("[vif.'/a']\nallow_from = 'x'", "2:1", "did you mean allow-from?"),
            ("[vif.'/a']\nallow-from = 'no such file'", "2:14", "cannot read the allow-list"),
            ("[vif.'/a'.up]\ndeny = 'a'", "2:1", "both directions"),
            ("vif = { '/é' = { weight = 0 } }", "1:27", "from 1 to"),
        ] {
            let error = parse(text).err().unwrap();
            assert!(error.starts_with(&format!("c.toml:{place}: ")) && error.contains(cause), "{text}: {error}");
        }
        assert!(parse(&format!("a = {}", "[".repeat(100_000))).is_err());
    }
}
