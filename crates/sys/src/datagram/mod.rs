//! Many datagrams or frames in one system call, with their ancillary data.

mod receive;
mod send;

pub use receive::{Inbox, NetworkError, Received};
pub use send::{Envelope, Outbox};

const UDP_SEGMENT: i32 = 103;
pub const UDP_GRO: i32 = 104;

/// Room for the ancillary data of one message.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Control([u8; 256]);

const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();
const WORD: usize = size_of::<usize>();

pub(crate) fn blank_header() -> libc::mmsghdr {
    // SAFETY: all zeroes is a header with null pointers and no lengths.
    unsafe { std::mem::zeroed() }
}
