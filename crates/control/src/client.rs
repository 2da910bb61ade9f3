//! A client of one server.

use crate::plugins::COMPILE_SECONDS;
use crate::protocol::{Envelope, LONGEST_REQUEST, Request, Response, Server, VERSION};
use rustix::fs::{Mode, OFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(10);
/// A controller that dies with our request is replaced, so we ask again.
const ATTEMPTS: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the server is not running")]
    Gone,
    #[error("{0}")]
    Refused(String),
    #[error("the server does not answer: {0}")]
    Silent(io::Error),
    #[error("cannot read the server's answer: {0}")]
    Garbled(#[from] serde_json::Error),
}

/// Why a server refused, for programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    Denied,
    NoVif,
    NoProcess,
    NoFlow,
    Exists,
    HasChildren,
    InUse,
    Full,
    Invalid,
}

impl Fault {
    /// From the phrases that `docs/control.md` fixes. Each has a space, which no name of a VIF has.
    pub fn of(refusal: &str) -> Fault {
        let phrases = [
            ("permission denied", Fault::Denied),
            ("there is no VIF", Fault::NoVif),
            ("no guest has", Fault::NoProcess),
            ("no flow ", Fault::NoFlow),
            ("exists already", Fault::Exists),
            ("it has children", Fault::HasChildren),
            ("cannot remove ", Fault::InUse),
            ("at most; remove", Fault::Full),
        ];
        phrases.into_iter().find(|(phrase, _)| refusal.contains(phrase)).map_or(Fault::Invalid, |(_, fault)| fault)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::NotFound => Error::Gone,
            _ => Error::Silent(error),
        }
    }
}

pub struct Client {
    /// The socket's file, which keeps working if its path is long or is removed.
    file: OwnedFd,
}

impl Client {
    pub fn open(socket: &Path) -> Result<Client, Error> {
        let file = rustix::fs::open(socket, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Ok(Client { file: file.map_err(io::Error::from)? })
    }

    /// Whether the server runs as this process's user.
    pub fn is_own(&self) -> bool {
        rustix::fs::fstat(&self.file).is_ok_and(|file| file.st_uid == rustix::process::geteuid().as_raw())
    }

    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        self.ask_with(request, &[])
    }

    /// Sends descriptors along with the request.
    pub fn ask_with<T: DeserializeOwned>(&self, request: Request, fds: &[BorrowedFd]) -> Result<T, Error> {
        if request.revision() > 0 && self.ask::<Server>(Request::Status)?.revision < request.revision() {
            return Err(Error::Refused("the server is too old for this; run `weir upgrade`".into()));
        }
        let compiling = u32::try_from(request.plugins().len()).unwrap_or(0).min(4) * 2 * COMPILE_SECONDS;
        let patience = PATIENCE + Duration::from_secs(compiling.into());
        let mut line = serde_json::to_vec(&Envelope { version: VERSION, request })?;
        if line.len() > LONGEST_REQUEST {
            return Err(Error::Refused(format!(
                "the request has {} bytes, and may have {LONGEST_REQUEST}; use shorter or fewer traces, rules and modules",
                line.len()
            )));
        }
        line.push(b'\n');
        for _ in 0..ATTEMPTS {
            match self.exchange(&line, fds, patience) {
                Ok(answer) if answer.ends_with('\n') => {
                    return match serde_json::from_str(&answer)? {
                        Response::Ok(value) => Ok(value),
                        Response::Error(message) => Err(Error::Refused(message)),
                    };
                }
                Err(error) if !matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        Err(Error::Silent(ErrorKind::ConnectionReset.into()))
    }

    fn exchange(&self, mut request: &[u8], fds: &[BorrowedFd], patience: Duration) -> io::Result<String> {
        let mut stream = UnixStream::connect(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        stream.set_read_timeout(Some(patience))?;
        if !fds.is_empty() {
            let mut space = vec![MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(fds.len()))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(fds));
            request = &request[sendmsg(&stream, &[IoSlice::new(request)], &mut control, SendFlags::NOSIGNAL)?..];
        }
        stream.write_all(request)?;
        let mut answer = String::new();
        BufReader::new(stream).read_line(&mut answer)?;
        Ok(answer)
    }
}
