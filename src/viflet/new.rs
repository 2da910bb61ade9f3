//! `weir viflet new`. The project gets its own copy of the bindings, so it needs nothing of ours to build.

use crate::output;
use netweir_control::printable;
use netweir_server::guests::command::describe;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

/// Start a viflet of your own: a project in which `make` builds viflet.wasm, a plain queue
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  weir viflet new mine --lang rust\n  make -C mine\n  weir run --rate 20mbit --viflet mine/viflet.wasm -- curl -O URL"
)]
pub struct Options {
    /// A directory that is new or empty
    dir: PathBuf,
    /// The language to write it in
    #[arg(long)]
    lang: Language,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    C,
    Rust,
    Java,
}

/// Names in the project, with the text of these files of `plugins/`.
macro_rules! files {
    ($($name:literal: $source:literal,)*) => {
        &[$(($name, include_str!(concat!("../../plugins/", $source)))),*]
    };
}

impl Language {
    /// The first is the one to edit.
    fn files(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::C => files! {
                "viflet.c": "templates/c/viflet.c",
                "Makefile": "templates/c/Makefile",
                "weir.h": "c/weir.h",
            },
            Self::Rust => files! {
                "src/lib.rs": "templates/rust/lib.rs",
                "Makefile": "templates/rust/Makefile",
                "Cargo.toml": "templates/rust/manifest.toml",
                "sdk/Cargo.toml": "sdk/Cargo.toml",
                "sdk/src/exports.rs": "sdk/src/exports.rs",
                "sdk/src/host.rs": "sdk/src/host.rs",
                "sdk/src/lib.rs": "sdk/src/lib.rs",
                "sdk/src/packet.rs": "sdk/src/packet.rs",
                "sdk/src/settings.rs": "sdk/src/settings.rs",
            },
            Self::Java => files! {
                "src/Viflet.java": "templates/java/Viflet.java",
                "Makefile": "templates/java/Makefile",
                "pom.xml": "java/pom.xml",
                "src/weir/Exports.java": "java/weir/Exports.java",
                "src/weir/Weir.java": "java/weir/Weir.java",
            },
        }
    }
}

pub fn main(options: &Options) -> Result<(), String> {
    let directory = &options.dir;
    let shown = |path: &Path| {
        let text = printable(&path.to_string_lossy());
        shlex::try_quote(&text).map_or_else(|_| text.clone(), Into::into)
    };
    let failed = |path: &Path, error: std::io::Error| {
        format!("cannot create {}: {}; give a new directory where you can write", shown(path), describe(error))
    };
    match directory.read_dir().map(|mut entries| entries.next().is_some()) {
        Ok(true) => return Err(format!("{} is not empty; give a new or empty directory", shown(directory))),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(failed(directory, error)),
        _ => {}
    }
    let files = options.lang.files();
    for (name, text) in files.iter().chain(&[(".gitignore", "/target\n/viflet.wasm\n")]) {
        let path = directory.join(name);
        create(&path, text).map_err(|error| failed(&path, error))?;
    }
    output::print(&format!(
        "The queue is in {}. Build it and try it:\n  make -C {}\n  weir run --rate 20mbit --viflet {} -- COMMAND\n",
        shown(&directory.join(files[0].0)),
        shown(directory),
        shown(&directory.join("viflet.wasm")),
    ))
}

/// It replaces nothing, not even a file that has come since the directory was seen to be empty.
fn create(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    std::fs::File::create_new(path)?.write_all(text.as_bytes())
}
