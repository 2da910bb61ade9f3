//! A refusal, as an errno for the program and as words for the log.

use fuser::Errno;
use netweir_control::{Error, Fault};

#[derive(Clone, Debug)]
pub struct Failure {
    pub errno: Errno,
    pub message: String,
}

pub type Outcome<T> = Result<T, Failure>;

pub fn fail<T>(errno: Errno, message: impl Into<String>) -> Outcome<T> {
    Err(Failure { errno, message: message.into() })
}

/// For a value that cannot be read.
impl From<String> for Failure {
    fn from(message: String) -> Failure {
        Failure { errno: Errno::EINVAL, message }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let errno = match &error {
            Error::Refused(message) => match Fault::of(message) {
                Fault::Denied => Errno::EACCES,
                Fault::NoVif => Errno::ENOENT,
                Fault::NoProcess => Errno::ESRCH,
                Fault::NoFlow => Errno::EADDRNOTAVAIL,
                Fault::Exists => Errno::EEXIST,
                Fault::HasChildren => Errno::ENOTEMPTY,
                Fault::InUse => Errno::EBUSY,
                Fault::Full => Errno::ENOSPC,
                _ => Errno::EINVAL,
            },
            Error::Gone => Errno::ECONNREFUSED,
            Error::Silent(_) | Error::Garbled(_) => Errno::EIO,
        };
        Failure { errno, message: error.to_string() }
    }
}
