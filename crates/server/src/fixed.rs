//! The descriptors that every server has, at fixed numbers so that an upgraded
//! keeper finds them. The numbers are part of the state format.

use netweir_sys::Fd;

/// `/dev/null`, as are 0, 1 and every unused number below [`FIRST_FREE`].
pub const NULL: Fd = Fd(2);
pub const STATE: Fd = Fd(3);
pub const ROSTER: Fd = Fd(4);
pub const SETTINGS: Fd = Fd(5);
pub const CONTROL: Fd = Fd(6);
pub const EPOLL: Fd = Fd(7);
pub const SIGNALS: Fd = Fd(8);
/// An eventfd that wakes the keeper.
pub const DOORBELL: Fd = Fd(9);
/// Lines for the process that started the server. Each end learns from it that the other has gone.
pub const NOTICES: Fd = Fd(10);

// Socket pairs: the end that asks, then the end that answers.
pub const TO_WORKER: Fd = Fd(11);
pub const ORDERS: Fd = Fd(12);
pub const TO_PORTER: Fd = Fd(13);
pub const PORTER: Fd = Fd(14);
pub const TO_SHELF: Fd = Fd(15);
pub const SHELF: Fd = Fd(16);

pub const POLICY: Fd = Fd(17);
/// Eventfds: the policy has changed, and the worker has something for the controller.
pub const WORKER_BELL: Fd = Fd(18);
pub const CONTROLLER_BELL: Fd = Fd(19);
/// Rules and compiled filters, where the policy says.
pub const POOL: Fd = Fd(20);

/// In the controller's table only: the binary to upgrade to.
pub const NEW_BINARY: Fd = Fd(32);

/// From here on, the records in the state own the descriptors.
pub const FIRST_FREE: Fd = Fd(48);

/// Closes every descriptor but these and the standard three. For a process with a table of its own.
pub fn keep_only(kept: &[Fd]) {
    close_all_but(Fd(3), kept.to_vec());
}

/// Closes every descriptor from `first` on that is not in `kept`.
pub fn close_all_but(first: Fd, mut kept: Vec<Fd>) {
    kept.sort_unstable();
    let mut next = first.0;
    for fd in kept {
        netweir_sys::close_range(next, fd.0 - 1);
        next = next.max(fd.0 + 1);
    }
    netweir_sys::close_range(next, i32::MAX);
}

/// The whole of a file that is read again and again.
pub fn contents(file: Fd, mut enough: impl FnMut(&[u8]) -> bool) -> Vec<u8> {
    let (mut all, mut part) = (Vec::new(), [0; 4096]);
    while let Ok(size @ 1..) = rustix::io::pread(file, &mut part, all.len() as u64) {
        all.extend(&part[..size]);
        if enough(&part[..size]) {
            break;
        }
    }
    all
}

pub fn settings() -> Result<netweir_control::ServerSettings, String> {
    serde_json::from_slice(&contents(SETTINGS, |_| false)).map_err(|error| format!("cannot read the settings: {error}"))
}

pub fn ring(bell: Fd) {
    let _ = bell.write(&1u64.to_ne_bytes());
}
