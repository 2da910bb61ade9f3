//! `--learn`.

use crate::output;
use netweir_control::protocol::Traffic;
use netweir_control::{lists, printable};
use netweir_server::guests::command::describe;
use rustix::fs::Access;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Where the list goes. A file has its old text or all of the new, whatever happens.
pub enum Destination {
    File(PathBuf),
    /// A pipe, a device or one of our descriptors, which cannot be replaced.
    Stream(PathBuf, File),
}

fn failed(path: &Path, error: io::Error) -> String {
    format!("cannot write the allow-list {}: {}; name a file that you can write", path.display(), describe(error))
}

/// A new file beside `path`, whose name nobody can have taken in advance.
fn draft(path: &Path) -> io::Result<(PathBuf, File)> {
    let draft = path.with_file_name(format!(".weir-{}-{}", std::process::id(), netweir_sys::now()));
    File::create_new(&draft).map(|file| (draft, file))
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let (draft, mut file) = draft(path)?;
    let mut fill = || {
        if let Ok(old) = path.metadata() {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))
}

impl Destination {
    /// Leaves nothing for the command to find.
    pub fn check(path: &Path) -> Result<Destination, String> {
        if path == Path::new("-") {
            return Err("--learn -: standard output is the command's; name a file, or /dev/stderr".into());
        }
        Destination::open(path).map_err(|error| failed(path, error))
    }

    fn open(path: &Path) -> io::Result<Destination> {
        let is_special = path.metadata().is_ok_and(|data| !data.is_file()) || path.to_string_lossy().ends_with('/');
        if let Some(file) = super::report::standard_stream(path) {
            return Ok(Destination::Stream(path.into(), file?));
        }
        if is_special || super::report::is_a_descriptor(path) {
            return Ok(Destination::Stream(path.into(), File::options().append(true).open(path)?));
        }
        let path = match path.canonicalize() {
            Ok(target) => rustix::fs::access(&target, Access::WRITE_OK).map(|()| target)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => std::path::absolute(path)?,
            Err(error) => return Err(error),
        };
        fs::remove_file(draft(&path)?.0)?;
        Ok(Destination::File(path))
    }

    pub fn write(self, name: &str, traffic: &Traffic) -> Result<(), String> {
        let mut text = format!("# What {} needed, for `weir run --allow-from`.\n", printable(name));
        if traffic.needs_more {
            let warning = "the list is incomplete: more was needed than could be noted; add *.name or networks to it";
            output::say(warning);
            text += &format!("# Warning: {warning}.\n");
        }
        text += &lists::show(&traffic.needs);
        match self {
            Destination::File(path) => replace(&path, &text).map_err(|error| failed(&path, error)),
            Destination::Stream(path, mut file) => {
                file.write_all(text.as_bytes()).map_err(|error| failed(&path, error))
            }
        }
    }
}
