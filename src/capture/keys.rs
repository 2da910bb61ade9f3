//! The file to which a command logs its TLS secrets, for `--capture-keys`.

use netweir_control::registry;
use netweir_server::guests::command::describe;
use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

pub const VARIABLE: &str = "SSLKEYLOGFILE";
/// In one block. It is also the longest line.
const MOST_AT_ONCE: usize = 1 << 20;

/// It lies in the user's private directory, and is removed when this is dropped.
pub struct KeyLog {
    pub path: PathBuf,
    pub file: File,
    unfinished: Vec<u8>,
}

impl KeyLog {
    pub fn create() -> Result<KeyLog, String> {
        let name = format!("{:x}-{}.keys", netweir_sys::now(), std::process::id());
        KeyLog::at(registry::shared_socket()?.with_file_name(name))
    }

    fn at(path: PathBuf) -> Result<KeyLog, String> {
        let file =
            File::create_new(&path).and_then(|file| file.set_permissions(Permissions::from_mode(0o600)).map(|()| file));
        let fix = "set XDG_RUNTIME_DIR to a directory of your own";
        let file = file.map_err(|error| format!("cannot make {}: {}; {fix}", path.display(), describe(error)))?;
        Ok(KeyLog { path, file, unfinished: Vec::new() })
    }

    /// The whole lines that have been added since the last call.
    pub fn news(&mut self) -> Vec<u8> {
        if self.unfinished.len() >= MOST_AT_ONCE {
            self.unfinished.clear();
        }
        let _ = (&self.file).take(MOST_AT_ONCE as u64).read_to_end(&mut self.unfinished);
        let whole = self.unfinished.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        self.unfinished.drain(..whole).collect()
    }
}

impl Drop for KeyLog {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn lines_come_whole_and_once_and_the_file_goes() {
        let path = std::env::temp_dir().join(format!("weir-test-{}.keys", std::process::id()));
        let mut log = KeyLog::at(path.clone()).unwrap();
        let mut command = File::options().append(true).open(&path).unwrap();
        for (written, news) in [("A 1\nB", "A 1\n"), (" 2", ""), ("\nC 3\n", "B 2\nC 3\n"), ("", "")] {
            command.write_all(written.as_bytes()).unwrap();
            assert_eq!(log.news(), news.as_bytes());
        }
        drop(log);
        assert!(!path.exists());
    }
}
