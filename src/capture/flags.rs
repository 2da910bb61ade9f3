//! `--capture`.

use super::Plan;
use super::destination::Destination;
use super::keys::{self, KeyLog};
use super::writer::Writer;
use netweir_control::protocol::Request;
use netweir_server::Running;
use std::path::{Path, PathBuf};

// (clap would show a doc comment as help.)
#[derive(clap::Args)]
pub struct CaptureFlags {
    /// Write the guest's packets to this file or pipe, as pcapng; for a command, it implies --pids
    #[arg(long, value_name = "FILE", help_heading = "Capture")]
    pub capture: Option<PathBuf>,
    /// Set SSLKEYLOGFILE, and put the TLS secrets in the capture, so that Wireshark decrypts it
    #[arg(long, requires = "capture", help_heading = "Capture")]
    pub capture_keys: bool,
}

/// A capture whose files are open, and whose guest is yet to come.
pub struct Prepared {
    destination: Destination,
    keys: Option<KeyLog>,
}

impl CaptureFlags {
    pub fn is_wanted(&self) -> bool {
        self.capture.is_some()
    }

    pub fn prepare(&self) -> Result<Option<Prepared>, String> {
        let Some(path) = &self.capture else { return Ok(None) };
        if path == Path::new("-") {
            return Err(
                "--capture -: standard output is the command's; name a file, or a pipe like >(tcpdump -r -)".into()
            );
        }
        Ok(Some(Prepared {
            destination: Destination::open(path)?,
            keys: self.capture_keys.then(KeyLog::create).transpose()?,
        }))
    }
}

impl Prepared {
    /// In the guest, before it becomes the command.
    pub fn set_variables(&self) {
        if let Some(log) = &self.keys {
            netweir_sys::process::set_variable(keys::VARIABLE, &log.path);
        }
    }

    pub fn start(self, server: &Running) -> Result<Writer, String> {
        let request = Request::Capture { path: String::new(), guest: Some(server.joined.guest.id), filter: None };
        Writer::start(&server.client, request, self.destination, Plan { keys: self.keys, count: None, is_quiet: true })
    }
}
