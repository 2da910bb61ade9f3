//! The ways of giving a command a network that are compared.

use crate::options::{Options, Variant};
use crate::testbed::{self, bench_path};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The peers are fastest with the largest frames.
const PEER_MTU: &str = "65520";
/// Without port forwarding, as podman runs it: looking for ports costs pasta CPU time every second.
pub const PASTA_FLAGS: &str = "-q --config-net --no-map-gw -t none -u none -T none -U none";

#[derive(Clone)]
pub struct Contender {
    pub label: String,
    pub env: Vec<(String, String)>,
    launcher: Launcher,
}

#[derive(Clone)]
enum Launcher {
    Native,
    Pasta(String),
    Slirp,
    /// With its rate in KiB a second.
    Trickle(String),
    Weir {
        program: String,
        flags: Vec<String>,
    },
    /// A shell line that runs `"$@"` with the lab's programs for guests, and what root does first.
    Shell {
        line: String,
        preparation: String,
    },
}

impl Contender {
    fn new(label: impl Into<String>, launcher: Launcher) -> Self {
        Self { label: label.into(), env: Vec::new(), launcher }
    }

    pub fn native() -> Self {
        Self::new("native", Launcher::Native)
    }

    pub fn trickle(bits_per_second: f64) -> Self {
        Self::new("trickle", Launcher::Trickle(format!("{:.0}", bits_per_second / 8.0 / 1024.0)))
    }

    pub fn shell(label: impl Into<String>, line: impl Into<String>) -> Self {
        Self::new(label, Launcher::Shell { line: line.into(), preparation: String::new() })
    }

    /// This contender's label and environment, for another way to start it.
    pub fn as_shell(&self, suffix: &str, line: impl Into<String>) -> Self {
        Self { env: self.env.clone(), ..Self::shell(format!("{} {suffix}", self.label), line) }
    }

    pub fn labelled(self, label: &str) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Has root run this line before the contender starts.
    pub fn after(mut self, line: &str) -> Self {
        if let Launcher::Shell { preparation, .. } = &mut self.launcher {
            *preparation = line.into();
        }
        self
    }

    pub fn preparation(&self) -> Option<&str> {
        match &self.launcher {
            Launcher::Shell { preparation, .. } => Some(preparation),
            _ => None,
        }
    }

    pub fn pasta_program(&self) -> Option<&str> {
        match &self.launcher {
            Launcher::Pasta(program) => Some(program),
            _ => None,
        }
    }

    /// The same contender once more, to show the noise.
    pub fn again(&self) -> Self {
        Self { label: format!("{} again", self.label), ..self.clone() }
    }

    pub fn variant(&self, Variant { label, variable, value }: Variant) -> Self {
        let mut variant = Self { label, ..self.clone() };
        variant.env.push((variable, value));
        variant
    }

    /// Passes `--rate` to weir. The others have no such thing.
    pub fn limited_to(&self, rate: &str) -> Self {
        self.with(&format!("--rate {rate}"))
    }

    /// Passes these words to `weir run`.
    pub fn with(&self, words: &str) -> Self {
        let mut changed = self.clone();
        if let Launcher::Weir { flags, .. } = &mut changed.launcher {
            flags.extend(words.split_whitespace().map(String::from));
        }
        changed
    }

    /// Where the lab has the binary, if this is weir.
    pub fn weir_program(&self) -> Option<&str> {
        match &self.launcher {
            Launcher::Weir { program, .. } => Some(program),
            _ => None,
        }
    }

    /// The command line that runs `command` as this contender's guest.
    pub fn wrap(&self, command: &[&str]) -> Vec<String> {
        let bench = bench_path();
        let launcher = match &self.launcher {
            Launcher::Native => vec![],
            Launcher::Pasta(program) => {
                [program.as_str()].into_iter().chain(PASTA_FLAGS.split(' ')).chain(["--mtu", PEER_MTU, "--"]).collect()
            }
            Launcher::Shell { line, .. } => vec!["sh", "-c", line, "sh"],
            Launcher::Slirp => vec![&bench, "slirp", PEER_MTU, "--"],
            Launcher::Trickle(rate) => vec!["trickle", "-s", "-u", rate, "-d", rate],
            Launcher::Weir { program, flags } => {
                [program, "run"].into_iter().chain(flags.iter().map(String::as_str)).chain(["--"]).collect()
            }
        };
        launcher.iter().chain(command).map(|word| word.to_string()).collect()
    }
}

/// Everything that the command line asks to have measured.
pub struct Field {
    pub peers: Vec<Contender>,
    /// Each binary, then each variant. Never empty.
    pub weirs: Vec<Contender>,
    /// The weir binaries to put into each lab.
    pub binaries: Vec<PathBuf>,
}

impl Field {
    pub fn gather(options: &Options) -> Result<Self> {
        let peers = if options.no_peers { Vec::new() } else { peers(&options.pasta)? };
        let mut field = Self { peers, weirs: Vec::new(), binaries: Vec::new() };
        if options.weir.is_empty() {
            field.add_weir("weir", &std::env::current_exe()?.with_file_name("../weir").canonicalize()?)?;
        }
        for argument in &options.weir {
            let unnamed = if options.weir.len() == 1 { "weir" } else { argument };
            let (label, path) = argument.split_once('=').unwrap_or((unnamed, argument));
            field.add_weir(label, path.as_ref())?;
        }
        for variant in &options.variant {
            field.weirs.push(field.weirs[0].variant(variant.clone()));
        }
        Ok(field)
    }

    fn add_weir(&mut self, label: &str, path: &Path) -> Result<()> {
        ensure!(path.is_file(), "there is no binary at {}; build it, or name one with --weir", path.display());
        let program = testbed::weir_path(self.binaries.len());
        self.weirs.push(Contender::new(label, Launcher::Weir { program, flags: Vec::new() }));
        self.binaries.push(std::path::absolute(path)?);
        Ok(())
    }
}

fn peers(extra_pastas: &[PathBuf]) -> Result<Vec<Contender>> {
    let mut peers = Vec::new();
    for path in extra_pastas.iter().cloned().chain(installed("pasta")) {
        // Not resolved further: the program picks its mode by the name that it is called by.
        let path = std::path::absolute(path)?;
        let label = format!("pasta {}", version(&path)?);
        peers.push(Contender::new(label, Launcher::Pasta(path.to_string_lossy().into())));
    }
    if let Some(path) = installed("slirp4netns") {
        peers.push(Contender::new(format!("slirp4netns {}", version(&path)?), Launcher::Slirp));
    }
    Ok(peers)
}

pub fn installed(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|directory| directory.join(name)).find(|path| path.is_file());
    if found.is_none() {
        eprintln!("{name} is not in PATH, and is left out");
    }
    found
}

pub fn version(program: &Path) -> Result<String> {
    let output = Command::new(program).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    let own = version_in(&String::from_utf8_lossy(&output.stdout));
    Ok(own.or_else(|| package_version(program)).unwrap_or_else(|| program.display().to_string()))
}

/// Debian 12's pasta calls itself "unknown version".
fn package_version(program: &Path) -> Option<String> {
    let query = |command: &mut Command| String::from_utf8(command.output().ok()?.stdout).ok();
    let owner = query(Command::new("dpkg-query").arg("-S").arg(program.canonicalize().ok()?))?;
    version_in(&query(Command::new("dpkg-query").args(["-W", owner.split_once(':')?.0]))?)
}

/// The version in a first line, less any commit hash and Debian decoration.
fn version_in(text: &str) -> Option<String> {
    let word = text.lines().next()?.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
    let word = word.trim_start_matches("0.0~git");
    let date = word.split_once('.').map(|(date, _)| date).filter(|date| date.len() >= 8);
    Some(date.map_or(word.into(), |date| date.replace('_', "")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_short() {
        assert_eq!(version_in("pasta 2025_06_11.0293c6f\nCopyright").unwrap(), "20250611");
        assert_eq!(version_in("passt\t0.0~git20230309.7c7625d-1").unwrap(), "20230309");
        assert_eq!(version_in("slirp4netns version 1.2.0\ncommit: 656").unwrap(), "1.2.0");
        assert_eq!(version_in("pasta unknown version\nGPL version 3"), None);
    }
}
