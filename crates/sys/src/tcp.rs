//! What the kernel knows about a TCP socket.

use crate::{Fd, Result};
use zerocopy::{FromBytes, IntoBytes};

/// The start of the kernel's `struct tcp_info`, the same in every C library.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct TcpInfo {
    state: u8,
    _flags: [u8; 7],
    _timers: [u32; 12],
    /// Milliseconds since the peer's last acknowledgement.
    pub last_ack_ms: u32,
    _path: [u32; 2],
    pub rtt_us: u32,
    _congestion: [u32; 5],
    /// The round trip as a receiver can tell it, to about a millisecond.
    pub receiver_rtt_us: u32,
    _totals: [u32; 2],
    _pacing: [u64; 2],
    /// Includes our SYN, if we connected, and our FIN.
    pub bytes_acked: u64,
    /// Includes the peer's FIN.
    pub bytes_received: u64,
    _segments: [u32; 3],
    pub min_rtt_us: u32,
}

impl TcpInfo {
    pub fn is_closed(&self) -> bool {
        self.state == 7
    }

    pub fn is_connecting(&self) -> bool {
        self.state == 2
    }

    pub fn is_listening(&self) -> bool {
        self.state == 10
    }
}

impl Fd {
    pub fn tcp_info(self) -> Result<TcpInfo> {
        self.get(libc::SOL_TCP, libc::TCP_INFO)
    }

    /// Bytes written and not yet acknowledged.
    pub fn unacknowledged(self) -> Result<usize> {
        self.ask(libc::TIOCOUTQ as _)
    }

    /// Bytes written and not yet sent.
    pub fn unsent(self) -> Result<usize> {
        const SIOCOUTQNSD: u32 = 0x894b;
        self.ask(SIOCOUTQNSD)
    }

    /// Whether the next byte to read is urgent.
    pub fn at_mark(self) -> bool {
        const SIOCATMARK: u32 = 0x8905;
        self.ask(SIOCATMARK) == Ok(1)
    }

    /// Free space in the send buffer, the kernel's overhead included.
    pub fn send_room(self) -> Result<usize> {
        const SO_MEMINFO: i32 = 55;
        let [_, _, _, size, _, queued]: [u32; 6] = self.get(libc::SOL_SOCKET, SO_MEMINFO)?;
        Ok(size.saturating_sub(queued) as usize)
    }

    /// Chooses whether closing the socket resets the connection or ends it cleanly.
    pub fn reset_on_close(self, reset: bool) -> Result<()> {
        self.set(libc::SOL_SOCKET, libc::SO_LINGER, &[i32::from(reset), 0])
    }
}
