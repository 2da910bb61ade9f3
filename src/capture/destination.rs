//! The file or pipe that a capture goes to. It is opened first, and emptied only once the capture has begun.

use netweir_server::guests::command::describe;
use std::fs::{File, Permissions, TryLockError};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

const PRIVATE: u32 = 0o600;

pub struct Destination {
    pub file: File,
    pub name: String,
    pub is_regular: bool,
    is_standard_output: bool,
    /// It is removed again if the capture never begins.
    created: Option<PathBuf>,
}

fn failed(name: &str, error: io::Error) -> String {
    format!("cannot write the capture to {name}: {}; name a file of your own", describe(error))
}

impl Destination {
    /// `-` is standard output.
    pub fn open(path: &Path) -> Result<Destination, String> {
        let is_standard_output = path == Path::new("-");
        let name = if is_standard_output { "standard output".into() } else { path.display().to_string() };
        let created = (!is_standard_output && path.symlink_metadata().is_err()).then(|| path.into());
        let file = if is_standard_output {
            io::stdout().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(PRIVATE)
                .custom_flags(libc::O_NOCTTY)
                .open(path)
        };
        let file = file.map_err(|error| failed(&name, error))?;
        if file.is_terminal() {
            return Err(format!(
                "{name} is a terminal, and a capture is not text; name a file, or pipe it to `tcpdump -r -`"
            ));
        }
        let is_regular = file.metadata().is_ok_and(|data| data.is_file());
        if is_regular && !is_standard_output && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(format!("another capture is writing {name}; name another file"));
        }
        Ok(Destination { file, name, is_regular, is_standard_output, created })
    }

    pub fn begin(&mut self, has_secrets: bool) -> Result<(), String> {
        if self.is_regular && has_secrets {
            self.file.set_permissions(Permissions::from_mode(PRIVATE)).map_err(|error| failed(&self.name, error))?;
        }
        if self.is_regular && !self.is_standard_output {
            self.file.set_len(0).map_err(|error| failed(&self.name, error))?;
        }
        self.created = None;
        Ok(())
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if let Some(path) = &self.created {
            let _ = std::fs::remove_file(path);
        }
    }
}
